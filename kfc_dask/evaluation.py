"""Scores on test rows: of a model beside its base models, and of its intervals and sets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.inputs import aligned, as_column, as_labelled
from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.numbers import as_finite
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.components.ranked import check_coverage
from kfc_dask.fitting.data import FitData, flattened, weight_column
from kfc_dask.model.model import Model
from kfc_dask.smoother.embedding import InputSpace, LabelSpace
from kfc_dask.uncertainty.sets import sets_of


def format_score(value: float) -> str:
    """A score as the commands, pictures and examples print it: to four significant digits.

    Parameters
    ----------
    value : float

    Returns
    -------
    str

    Examples
    --------
    >>> [format_score(value) for value in (0.5, 12.3456, 104_430.2)]
    ['0.5000', '12.35', '104,430']
    """
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e15 else f"{value:#.4g}"


def _errors(guess: np.ndarray, P: np.ndarray, y: np.ndarray, positions: np.ndarray) -> np.ndarray:
    errors = np.column_stack([P, guess]) - as_finite(y, positions, ["y"])[:, None]
    return np.array([errors**2, np.abs(errors)])


def _hits(shares: np.ndarray, P: np.ndarray, y: np.ndarray, classes: np.ndarray, known: Any) -> Any:
    """Members that give probabilities do so for the ``known`` classes."""
    codes = np.arange(len(classes))
    if known is None:
        base = encode(P, classes)[..., None] == codes
    else:
        base = P.reshape(len(P), -1, len(known)) @ (encode(known, classes)[:, None] == codes)
    every, truth = np.concatenate([base, shares[:, None]], axis=1), encode(y, classes)[:, None]
    right = (every.argmax(axis=2) == truth) & every.any(axis=2)
    return np.array([right, ((every - (truth[..., None] == codes)) ** 2).sum(axis=2)])


def _totals(values: np.ndarray, fell_back: int, weights: Any, losses: Any, *arguments: Any) -> Any:
    weights = np.ones(len(values)) if weights is None else weights
    return weights @ losses(values, *arguments), weights.sum(), fell_back


def compare_with_base_models(
    model: Any, X: Any, y: Any, *, sample_weight: Any = None
) -> pd.DataFrame:
    """Score a fitted model and each of its base models, in one pass and without gathering rows.

    Parameters
    ----------
    model : fitted estimator of this package
    X, y : array-like, Dask collection or Zarr array
        Test rows.
    sample_weight : array-like, Dask collection or Zarr array, optional
        How much each of them counts.

    Returns
    -------
    DataFrame
        A row for each base model and last the aggregate: ``rmse`` and ``mae``, or ``accuracy``
        and ``brier`` (the squared error summed over the classes). ``attrs["fell_back"]`` counts the
        rows that no weight reached.
    """
    fitted, data = model.fitted_model(), flattened(FitData(X, y, sample_weight=sample_weight))
    X, y = data.X, data.y
    queries = fitted.queries(model.model_input(X))
    answers, P = fitted.combine(queries), fitted.member_answers(queries)
    y = aligned(as_column(y), "y", P, "X")
    if fitted.classes is None:
        work: tuple[Any, ...] = _errors, P, y, y.positions()
    else:
        known = fitted.bookkeeping.classes if fitted.bookkeeping else fitted.classes
        work = _hits, P, y, fitted.classes, None if isinstance(fitted.space, LabelSpace) else known
    weights = None if sample_weight is None else weight_column(data.sample_weight, {"X": P})
    found = answers.values.per_block(
        _totals, answers.fallbacks() or 0, weights, *work, stage="scoring"
    )
    totals, weight, fell_back = map(sum, zip(*found, strict=True))
    if not weight:
        raise ValueError("Every weight is zero: at least one row must count.")
    first, second = np.divide(totals, weight)
    scores = {"accuracy": first, "brier": second}
    if fitted.classes is None:
        scores = {"rmse": np.sqrt(first), "mae": second}
    names = list(fitted.pool.members if fitted.pool else getattr(model, "feature_names_in_", []))
    names = (
        names if len(names) == len(first) - 1 else [f"column {i}" for i in range(len(first) - 1)]
    )
    table = pd.DataFrame(scores, index=pd.Index([*names, type(model).__name__], name="model"))
    table = table[-1:] if isinstance(fitted.space, InputSpace) else table  # X holds no models
    table.attrs["fell_back"] = fell_back
    return table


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
    found = [(sets_of(shares, each) & true).any(axis=1) for each in least]
    sizes = [sets_of(shares, each).sum(axis=1) for each in least]
    return {"coverage": np.transpose(found), "set_size": np.transpose(sizes)}


def score_uncertainty(
    model: Any,
    X: Any,
    y: Any,
    coverages: Sequence[float] = (0.9,),
    *,
    method: str | None = None,
    per_class: bool = True,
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
