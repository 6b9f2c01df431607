"""The sign of rows that belong together and were not given as groups: each has a near-twin."""

import warnings

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.rows import Rows

_MOST_ROWS, _MOST_CELLS, _FEWEST_ROWS, _PROBES = 20_000, 400_000, 200, 100
# A row's neighbours of these ranks show how dense the rows around it are.
_NEAR, _FAR = 32, 64
# A twin is nearer than this share of rows have their nearest by chance.
_BY_CHANCE, _MANY = 1e-3, 0.2


def twin_share(X: np.ndarray, y: np.ndarray) -> float:
    """The share of rows with a twin, or 0 if the twins' targets agree no better than others'."""
    X = (X - X.mean(axis=0)) / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)
    probes = np.linspace(0, len(X) - 1, _PROBES).astype(np.intp)
    squares = cdist(X[probes], X, "sqeuclidean")
    squares[np.arange(_PROBES), probes] = np.inf
    nearest = np.argpartition(squares, _FAR, axis=1)[:, :_FAR]
    order = np.argsort(np.take_along_axis(squares, nearest, 1), axis=1)
    nearest = np.take_along_axis(nearest, order, 1)
    first, near, far = np.take_along_axis(squares, nearest, 1)[:, [0, _NEAR - 1, -1]].T
    # Rows among very many equal ones are a coarse table's, and no twins.
    if not (spaced := near > 0).any() or not (growth := np.log(far[spaced] / near[spaced]).mean()):
        return 0.0
    expected = _NEAR * (first[spaced] / near[spaced]) ** (np.log(_FAR / _NEAR) / growth)
    twins = np.flatnonzero(spaced)[expected < _BY_CHANCE]
    gaps = (y[nearest[twins]] - y[probes[twins], None]) ** 2
    agree = len(twins) and gaps[:, 0].mean() < gaps[:, _NEAR:].mean() / 2
    return len(twins) / _PROBES if agree else 0.0


def _numbers(block: Block) -> np.ndarray:
    frame = pd.DataFrame(block).infer_objects().select_dtypes(["number", "bool"])
    return np.nan_to_num(frame.to_numpy(np.float64, na_value=0.0), posinf=0.0, neginf=0.0)


def warn_of_twins(X: Rows, y: Rows) -> None:
    """From the numeric columns of the first rows, so that the cost does not grow with the table."""
    count = min(len(X), _MOST_ROWS, max(_MOST_CELLS // X.width, _FEWEST_ROWS))
    if count < _FEWEST_ROWS:
        return
    block, targets = (rows.window(0, count).gather("looking for twins") for rows in (X, y))
    with np.errstate(all="ignore"):
        share = twin_share(numbers, targets) if (numbers := _numbers(block)).size else 0.0
    if share >= _MANY:
        warnings.warn(
            f"About {share:.0%} of the calibration rows have a twin or near-twin with a similar "
            "target. If those are rows of one customer, patient or the like, pass groups= "
            "(--groups): without it, scores and intervals are too good for new groups.",
            stacklevel=2,
        )
