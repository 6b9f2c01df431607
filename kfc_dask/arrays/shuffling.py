"""Moving rows between blocks, by the shuffle of Dask's DataFrames."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import partitions_as_blocks
from kfc_dask.arrays.rows import Rows


def _as_matrix(block: Records, targets: np.ndarray) -> np.ndarray:
    """A column after the other in memory, as a DataFrame has them."""
    return np.vstack([targets, *(array.T for array in block.arrays.values())], dtype=np.float64).T


def _as_records(frame: pd.DataFrame, like: Records) -> Records:
    ends = np.cumsum([math.prod(empty.shape[1:]) for empty in like.arrays.values()])
    parts = zip(like.arrays.items(), np.split(frame.to_numpy(), ends[:-1], axis=1), strict=True)
    arrays = {
        name: np.ascontiguousarray(part if empty.ndim == 2 else part[:, 0], empty.dtype)
        for (name, empty), part in parts
    }
    return Records(**arrays).taken(np.argsort(arrays["number"], kind="stable"))


def shuffled(rows: Rows, targets: Rows, sizes: Sequence[int]) -> Rows:
    """Block i has the ``sizes[i]`` numeric ``Records`` whose target is i, by rising ``number``."""
    import dask.dataframe as dd  # slow to import, and only large jobs come here

    like = _as_matrix(rows.like, targets.like)
    matrix = rows.scheduled().map(_as_matrix, targets, like=like).array()
    table = dd.from_dask_array(matrix, columns=list(map(str, range(like.shape[1]))))
    moved = table.set_index("0", divisions=[*map(float, range(len(sizes))), len(sizes) - 1.0])
    return partitions_as_blocks(moved, rows.like, sizes).map(_as_records, rows.like)
