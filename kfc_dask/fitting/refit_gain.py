"""How much the final pool gains over the pools of cross-fitting, which saw fewer rows.

Intervals are calibrated on out-of-fold errors, and would be too wide without this allowance.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, sample_of
from kfc_dask.fitting.calibrating import Calibrating
from kfc_dask.fitting.data import Part
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.tuning.validation import RefitComparison

# With fewer rows the measurement is noisier than what it measures.
_FEWEST_ROWS, _MOST_ROWS = 400, 4000


def _in_memory(data: Calibrating, pick: Callable[[Rows], Rows]) -> tuple[Rows, dict[str, Any]]:
    """X of the picked rows, and their other fields as ``Records`` names them."""
    X, y, folds, weights = (
        None if rows is None else pick(rows).gather("sampling")
        for rows in (data.part.X, data.y, data.folds.rows, data.part.weights)
    )
    return from_memory(X), {"target": y, "fold": np.array(folds, np.int32), "weight": weights}


def _embedded(embedding: Embedding, X: Rows, P: Rows, columns: dict[str, Any]) -> Records:
    features = embedding.spread_features_of(X, P)
    spread_features = features and features.gather("predicting").points
    return replace(
        embedding.transform(X, P).gather("predicting"), spread_features=spread_features, **columns
    )


@staged("probing")
def refit_comparison(
    data: Calibrating,
    training: Part,
    fit: Callable[[Part], Pool],
    count: int,
    embedding: Embedding,
    seed: int,
) -> RefitComparison | None:
    """One fold's rows, as predicted out of fold and by a pool that lacks a second fold too.

    The gain from that fold is extrapolated, as if errors fell with a power of the rows.
    """
    assert training.folds is not None and data.part.folds is not None
    inside = Subset.where(data.part.folds.map(np.equal, 0))
    if count < 3 or sum(inside.counts) < _FEWEST_ROWS:
        return None

    def pick(rows: Rows) -> Rows:
        return sample_of(inside.of(rows), _MOST_ROWS, seed, "probes")

    X, columns = _in_memory(data, pick)
    P = from_memory(pick(data.P).gather("sampling"))
    smaller = fit(training.subset(Subset.where(training.folds.map(np.greater, 1))))
    better, worse = (_embedded(embedding, X, each, columns) for each in (P, smaller.predict(X)))
    return RefitComparison(
        better, worse, math.log(count / (count - 1)) / math.log((count - 1) / (count - 2))
    )
