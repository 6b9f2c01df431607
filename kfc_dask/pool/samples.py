"""The rows that base estimators are fitted on, gathered from the blocks."""

from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof

from kfc_dask.arrays.blocks import Block, concatenate, take
from kfc_dask.arrays.execute import active_client
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import lowest_ranks


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their ``ranks`` in a shuffle, and their weights and folds where they have any."""

    X: Block
    y: np.ndarray
    ranks: np.ndarray
    weights: Any = None
    folds: Any = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(**{n: take(part, rows) for n, part in vars(self).items() if part is not None})

    def __sizeof__(self) -> int:
        return sum(map(sizeof, vars(self).values()))

    def candidates(self, below: int, classes: bool) -> "Sample":
        """The rows that a smaller sample may need: the lowest ranks, and each class's first."""
        wanted = self.ranks < below
        if classes:
            wanted[lowest_ranks(self.y, self.ranks)] = True
        return self[wanted]


def _join(*samples: Sample) -> Sample:
    names = [name for name, part in vars(samples[0]).items() if part is not None]
    return Sample(**{name: concatenate(*(vars(each)[name] for each in samples)) for name in names})


def joined(parts: Rows, keep: bool = False) -> Any:
    """One sample from each block's part of it. It is delayed unless it can be had at once.

    With ``keep`` the parts are computed once, however many fits follow.
    """
    if parts.eager and active_client() is None:
        return _join(*parts.blocks("sampling"))
    parts = parts.scheduled().persisted() if keep else parts
    return dask.delayed(_join)(*parts.array().to_delayed(optimize_graph=False))
