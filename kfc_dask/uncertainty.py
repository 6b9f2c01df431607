"""How well a model's intervals, quantiles and sets hold on test rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.inputs import as_labelled
from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.numbers import as_finite
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.grids import flattened
from kfc_dask.fitting.row_columns import weight_column
from kfc_dask.model.model import Model
from kfc_dask.model.ranked import check_coverage

SCORED_ROWS = 20_000


def _of_intervals(model: Model, X: Rows, y: np.ndarray, coverages: list[float], method: Any) -> Any:
    levels = np.array([[(1 - each) / 2, 0.5, (1 + each) / 2] for each in coverages])
    found = model.ranges(model.queries(X), coverages, levels.ravel().tolist(), method=method)
    bounds, quantiles = np.hsplit(found.values.gather("scoring"), [2 * len(coverages)])
    y, low, high = as_finite(y, np.arange(len(y)), ["y"])[:, None], bounds[:, ::2], bounds[:, 1::2]
    gaps = y[..., None] - quantiles.reshape(len(y), -1, 3)
    return {
        "coverage": (low <= y) & (y <= high),
        "below": y < low,
        "above": y > high,
        "width": high - low,
        "pinball": (gaps * (levels - (gaps < 0))).mean(axis=2),
    }


def _of_sets(model: Model, X: Rows, y: np.ndarray, coverages: list[float], per_class: bool) -> Any:
    assert model.classes is not None
    least = [model.least_probabilities(each, per_class) for each in coverages]
    shares = model.predict_proba(X).values.gather("scoring")
    true = encode(y, model.classes)[:, None] == np.arange(len(model.classes))
    found = [((shares >= each) & true).any(axis=1) for each in least]
    sizes = [(shares >= each).sum(axis=1) for each in least]
    return {"coverage": np.transpose(found), "set_size": np.transpose(sizes)}


def score_uncertainty(
    model: Any,
    X: Any,
    y: Any,
    coverages: Sequence[float] = (0.9,),
    *,
    method: str | None = None,
    per_class: bool = False,
    sample_weight: Any = None,
    subsample: int = SCORED_ROWS,
) -> pd.DataFrame:
    """Score a regressor's intervals and quantiles, or a classifier's sets.

    Parameters
    ----------
    model : fitted estimator of this package, with calibration rows
    X, y : array-like, Dask collection or Zarr array
        Test rows.
    coverages : list of float, default=(0.9,)
    method, per_class
        As for ``predict_interval`` and ``predict_set``.
    sample_weight : array-like, Dask collection or Zarr array, optional
        How much each row counts.
    subsample : int, default=20_000
        Only a uniform sample of this many rows is predicted. ``attrs["rows"]`` has their number.

    Returns
    -------
    DataFrame
        A row for each ``nominal`` coverage, with the ``coverage`` found. A regressor also has the
        shares missed ``below`` and ``above``, the mean ``width``, and the mean ``pinball`` loss of
        the median and of the quantiles at the two ends. A classifier has the mean ``set_size``.
    """
    fitted, data = model.fitted_model(), flattened(FitData(X, y, sample_weight=sample_weight))
    if not (coverages := list(map(check_coverage, coverages))):
        raise ValueError("coverages is empty: list at least one, such as 0.9.")
    X, y = as_labelled(data.X, data.y)
    weights = None if sample_weight is None else weight_column(data.sample_weight, {"X": X})
    X, y, weights = (rows and sample_of(rows, subsample, 0, "scores") for rows in (X, y, weights))
    X, y = model.model_input(X), y.gather("sampling")
    counts = None if weights is None else weights.gather("sampling")
    if fitted.classes is None:
        each = _of_intervals(fitted, X, y, coverages, method)
    else:
        each = _of_sets(fitted, X, y, coverages, per_class)
    means = {name: np.average(values, axis=0, weights=counts) for name, values in each.items()}
    table = pd.DataFrame(means, pd.Index(coverages, name="nominal"))
    table.attrs["rows"] = len(y)
    return table
