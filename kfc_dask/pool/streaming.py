"""Members with ``partial_fit``, which learn from all rows a few blocks at a time."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from kfc_dask.arrays.blocks import Block, take
from kfc_dask.arrays.progress import Steps
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sparse import for_estimators
from kfc_dask.arrays.threads import one_thread
from kfc_dask.pool.config import Configured
from kfc_dask.store.scratch import Scratch
from kfc_dask.store.stages import Stage

# A step takes pieces from all over the table, so that sorted rows teach as shuffled ones do.
_STEP_CELLS, _PIECES_A_STEP = 2_000_000, 32
# An iterative learner passes over a smaller table until it has seen this many rows.
_ROWS_TO_SEE = 1_000_000


def can_stream(estimator: Any) -> bool:
    """scikit-learn's ``partial_fit`` refuses the settings that need all rows at once."""
    balanced = getattr(estimator, "class_weight", None) == "balanced"
    stops_early = getattr(estimator, "early_stopping", False)
    return hasattr(estimator, "partial_fit") and not (balanced or stops_early)


def _taught(
    X: Block, y: np.ndarray, weights: Any, estimator: Any, classes: Any, seed: Any, passes: int
) -> Any:
    # A task that Dask runs again must start from the same state.
    estimator, rng = deepcopy(estimator), np.random.default_rng(seed)
    for _ in range(passes):
        order = rng.permutation(len(y))
        given = {} if classes is None else {"classes": classes}
        if weights is not None:
            given["sample_weight"] = weights[order]
        with one_thread():
            estimator.partial_fit(for_estimators(take(X, order)), y[order], **given)
    return estimator


def _step(columns: list[Any], starts: np.ndarray, piece: int, *how: Any) -> Any:
    X, y, weights = (
        rows and chain([rows.window(at, min(at + piece, len(rows))) for at in starts.tolist()])
        for rows in columns
    )
    return X.recut(len(X)).survey(Configured(_taught), y, weights, *how, stage="fitting")[0]


def streamed(
    estimator: Any, X: Rows, y: Rows, weights: Rows | None, classes: np.ndarray | None, seed: int
) -> Any:
    """The estimator after it has seen every row. The steps depend on the seed, not the blocks."""
    piece = max(_STEP_CELLS // (X.cells * _PIECES_A_STEP), 1)
    starts, rng = np.arange(0, len(X), piece), np.random.default_rng(seed)
    steps = -(-len(starts) // _PIECES_A_STEP)
    passes = min(-(-_ROWS_TO_SEE // len(X)), getattr(estimator, "max_iter", None) or 1)
    outer, inner = (1, passes) if steps == 1 else (passes, 1)
    weights = weights if has_fit_parameter(estimator, "sample_weight") else None
    with Scratch() as scratch:
        columns = [
            rows and scratch.keep(rows.recut(piece).scheduled(), "reading the training rows")
            for rows in (X, y, weights)
        ]
        with Steps("fitting on all rows", outer * steps) as progress:
            for _ in range(outer):
                order = rng.permutation(starts)
                for step in range(steps):
                    how = estimator, classes, int(rng.integers(2**31)), inner
                    work = partial(_step, columns, np.sort(order[step::steps]), piece, *how)
                    estimator = Stage.next("step").result(work)
                    progress.advance()
    return estimator
