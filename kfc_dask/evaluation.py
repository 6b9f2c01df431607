"""Scores on test rows: of a model beside its base models, and of its intervals and sets."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from kfc_dask.arrays.inputs import aligned, as_labelled
from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.numbers import as_finite
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.components.objectives import Objective, SquaredError
from kfc_dask.components.ranked import check_coverage
from kfc_dask.fitting.data import FitData, flattened, weight_column
from kfc_dask.model.model import Model
from kfc_dask.smoother.embedding import InputSpace, LabelSpace
from kfc_dask.uncertainty.sets import sets_of

SCORED_ROWS = 20_000
# The curves of all models and classes have at most this many points together.
_CURVE_POINTS, _LARGEST_ODDS = 1_000_000, 20.0
_AREAS = "roc_auc", "average_precision"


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


@dataclass(frozen=True)
class _Totals:
    """Sums over test rows, which add up over blocks.

    ``sums`` has the shape (measure, model), and a classifier's ``counts`` has for each class the
    weights of its rows, of the rows that were predicted as it, and of those that are both.
    ``curves`` has the weights of the positive and of all rows, by curve and probability.
    """

    weight: float
    fell_back: int
    sums: np.ndarray
    counts: Any = 0
    curves: Any = None

    def __add__(self, other: "_Totals") -> "_Totals":
        return _Totals(
            self.weight + other.weight,
            self.fell_back + other.fell_back,
            self.sums + other.sums,
            self.counts + other.counts,
            None if self.curves is None else _summed(pd.concat([self.curves, other.curves])),
        )


def _summed(curves: pd.DataFrame) -> pd.DataFrame:
    return curves.groupby(["curve", "score"], as_index=False).sum()


def _regression_totals(
    guess: np.ndarray,
    fell_back: int,
    weights: np.ndarray | None,
    P: np.ndarray,
    y: np.ndarray,
    positions: np.ndarray,
    objective: Objective,
) -> _Totals:
    y, weights = as_finite(y, positions, ["y"]), np.ones(len(y)) if weights is None else weights
    guesses = np.column_stack([P, guess]).astype(np.float64)
    errors = guesses - y[:, None]
    with np.errstate(all="ignore"):  # a target that the objective rules out has no deviance
        deviances = np.transpose([objective.losses(y, each[:, None]) for each in guesses.T])
        measures = [errors**2, np.abs(errors), deviances, guesses, y[:, None] + 0 * guesses]
        sums = weights[weights > 0] @ np.array(measures)[:, weights > 0]
    return _Totals(weights.sum(), fell_back, sums)


@dataclass(frozen=True)
class _Classification:
    """Members that give probabilities do so for the ``known`` classes.

    With a ``step``, log-odds are rounded to its multiples, so that the curves stay small.
    """

    classes: np.ndarray
    known: np.ndarray | None
    step: float
    threshold: float | None

    def totals(
        self, shares: np.ndarray, fell_back: int, weights: Any, P: np.ndarray, y: np.ndarray
    ) -> _Totals:
        codes, classes = np.arange(len(self.classes)), self.classes
        weights = np.ones(len(y)) if weights is None else weights
        if self.known is None:
            base = encode(P, classes)[..., None] == codes
        else:
            places = encode(self.known, classes)[:, None] == codes
            base = P.reshape(len(P), -1, len(self.known)) @ places
        every = np.concatenate([base, shares[:, None]], axis=1)  # (row, model, class)
        is_true = encode(y, classes)[:, None, None] == codes
        guesses = (
            every.argmax(axis=2) if self.threshold is None else every[..., 1] >= self.threshold
        )
        is_guessed = (guesses[..., None] == codes) & every.any(axis=2, keepdims=True)
        right = (is_guessed & is_true).any(axis=2)
        squares = ((every - is_true) ** 2).sum(axis=2)
        counts = np.array([is_true[:, 0], is_guessed[:, -1], (is_true & is_guessed)[:, -1]])
        curves = self._curves(every, is_true, weights)
        sums = weights @ np.array([right, squares])
        return _Totals(weights.sum(), fell_back, sums, weights @ counts, curves)

    def _curves(self, every: np.ndarray, is_true: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
        if self.step:
            odds = np.clip(logit(every.clip(0, 1)), -_LARGEST_ODDS, _LARGEST_ODDS)
            every = np.round(odds / self.step)
        columns = {
            "curve": np.arange(every[0].size).reshape(every[0].shape),
            "score": every,
            "positive": weights[:, None, None] * is_true,
            "weight": weights[:, None, None],
        }
        flat = {name: np.broadcast_to(each, every.shape).ravel() for name, each in columns.items()}
        return _summed(pd.DataFrame(flat))


def _areas(curve: pd.DataFrame) -> tuple[float, float]:
    """The ROC AUC and the average precision, from the weights at each rising score."""
    positive, weight = curve.loc[curve["weight"] > 0, ["positive", "weight"]].to_numpy()[::-1].T
    found, negative = positive.cumsum(), weight - positive
    if not (found[-1] > 0 and negative.sum() > 0):
        return np.nan, np.nan
    area = negative @ (found - positive / 2) / (found[-1] * negative.sum())
    return area, positive @ (found / weight.cumsum()) / found[-1]


def _class_scores(totals: _Totals, classes: np.ndarray) -> tuple[dict[str, Any], pd.DataFrame]:
    table = np.array([_areas(curve) for _, curve in totals.curves.groupby("curve")])
    areas = dict(zip(_AREAS, table.T.reshape(2, -1, len(classes)), strict=True))
    scores = dict(zip(("accuracy", "brier"), totals.sums / totals.weight, strict=True))
    for name, each in areas.items():
        scores[name] = pd.DataFrame(each[:, 1:] if len(classes) == 2 else each).mean(axis=1).values
    true, guessed, both = totals.counts
    with np.errstate(invalid="ignore"):
        own = {"share": true / totals.weight, "precision": both / guessed, "recall": both / true}
    own |= {name: each[-1] for name, each in areas.items()}
    return scores, pd.DataFrame(own, pd.Index(classes, name="class"))


def _regression_scores(totals: _Totals) -> dict[str, Any]:
    squares, absolute, deviance, predicted, observed = totals.sums / totals.weight
    return {
        "rmse": np.sqrt(squares),
        "mae": absolute,
        "deviance": deviance,
        "predicted_over_observed": predicted / np.where(observed != 0, observed, np.nan),
    }


def check_threshold(model: Any, threshold: float, name: str = "threshold") -> None:
    if len(getattr(model, "classes_", ())) != 2:
        raise ValueError(f"{name} needs a classifier of two classes.")
    if not 0 <= threshold <= 1:
        raise ValueError(f"{name} takes a probability from 0 to 1, got {threshold}.")


def score_tables(
    model: Any, X: Any, y: Any, sample_weight: Any = None, threshold: float | None = None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """What ``compare_with_base_models`` and, for classes, ``score_classes`` give, from one pass."""
    fitted = model.fitted_model()
    data = flattened(FitData(X, y, sample_weight=sample_weight))
    if threshold is not None:
        check_threshold(model, threshold)
    queries, classes = fitted.queries(model.model_input(data.X)), fitted.classes
    answers, P = fitted.combine(queries), fitted.member_answers(queries)
    y = aligned(model.model_targets(data.y), "y", P, "X")
    weights = None if sample_weight is None else weight_column(data.sample_weight, {"X": P})
    blocks = answers.fallbacks() or 0, weights, P, y
    if classes is None:
        objective = getattr(model, "objective_", None) if fitted.log_offset is None else None
        parts = answers.values.map(
            _regression_totals, *blocks, y.positions(), objective or SquaredError(), like=OPAQUE
        )
    else:
        known = fitted.bookkeeping.classes if fitted.bookkeeping else classes
        known = None if isinstance(fitted.space, LabelSpace) else known
        curves = len(classes) * (1 + P.width // (1 if known is None else len(known)))
        step = 2 * _LARGEST_ODDS * curves / _CURVE_POINTS * (len(P) * curves > _CURVE_POINTS)
        classification = _Classification(classes, known, step, threshold)
        parts = answers.values.map(classification.totals, *blocks, like=OPAQUE)
    totals = parts.total(operator.add, "scoring")
    if not totals.weight:
        raise ValueError("Every weight is zero: at least one row must count.")
    scores, by_class = (
        (_regression_scores(totals), None) if classes is None else _class_scores(totals, classes)
    )
    names = list(fitted.pool.members if fitted.pool else getattr(model, "feature_names_in_", []))
    count = totals.sums.shape[1] - 1
    names = names if len(names) == count else [f"column {i}" for i in range(count)]
    table = pd.DataFrame(scores, index=pd.Index([*names, type(model).__name__], name="model"))
    table = table[-1:] if isinstance(fitted.space, InputSpace) else table  # X holds no models
    table.attrs["fell_back"] = totals.fell_back
    return table, by_class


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
        A row for each base model and last the aggregate. ``attrs["fell_back"]`` counts the rows
        that no weight reached.

        A regressor has ``rmse``, ``mae``, the mean ``deviance`` of its objective (the squared error
        if it has none), and its total ``predicted_over_observed``.

        A classifier has ``accuracy``, ``brier`` (the squared error summed over the classes),
        ``roc_auc`` and ``average_precision``. The last two are of the second class of two, and else
        the mean over the classes that occur. On a large table they come from rounded log-odds.
    """
    return score_tables(model, X, y, sample_weight)[0]


def score_classes(
    model: Any, X: Any, y: Any, *, sample_weight: Any = None, threshold: float | None = None
) -> pd.DataFrame:
    """Score a fitted classifier on each class, in one pass and without gathering rows.

    Parameters
    ----------
    model : fitted classifier of this package
    X, y : array-like, Dask collection or Zarr array
        Test rows.
    sample_weight : array-like, Dask collection or Zarr array, optional
        How much each of them counts.
    threshold : float, optional
        Of two classes, the second counts as predicted from this probability on.

    Returns
    -------
    DataFrame
        A row for each class: its ``share`` of the rows, ``precision``, ``recall``, and its
        ``roc_auc`` and ``average_precision`` against all others. What has no rows to be measured on
        is missing.
    """
    if model.fitted_model().classes is None:
        raise ValueError(f"score_classes needs a classifier, and this is {type(model).__name__}.")
    return score_tables(model, X, y, sample_weight, threshold)[1]


def _of_intervals(model: Model, X: Rows, y: np.ndarray, coverages: list[float], method: Any) -> Any:
    levels = np.array([[(1 - each) / 2, 0.5, (1 + each) / 2] for each in coverages])
    found = model.ranges(model.queries(X), coverages, levels.ravel().tolist(), method=method)
    bounds, quantiles = np.hsplit(found.values.gather("scoring"), [2 * len(coverages)])
    y = as_finite(y, np.arange(len(y)), ["y"])[:, None]
    low = bounds[:, ::2]
    high = bounds[:, 1::2]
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
    scores = {"coverage": np.transpose(found), "set_size": np.transpose(sizes)}
    return scores | {
        f"coverage_{label}": np.where(own[:, None], scores["coverage"], np.nan)
        for label, own in zip(model.classes, true.T, strict=True)
    }


def _mean(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Of the rows that have a value."""
    weights = np.ones(len(values)) if weights is None else weights
    with np.errstate(invalid="ignore"):
        return weights @ np.where(np.isnan(values), 0, values) / (weights @ ~np.isnan(values))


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
        the median and of the quantiles at the two ends. A classifier has the mean ``set_size``,
        and the coverage within each class as ``coverage_<class>``.
    """
    fitted = model.fitted_model()
    data = flattened(FitData(X, y, sample_weight=sample_weight))
    if not (coverages := list(map(check_coverage, coverages))):
        raise ValueError("coverages is empty: list at least one, such as 0.9.")
    X, y = as_labelled(data.X, model.model_targets(data.y))
    weights = None if sample_weight is None else weight_column(data.sample_weight, {"X": X})
    X, y, weights = (rows and sample_of(rows, subsample, 0, "scores") for rows in (X, y, weights))
    X, y = model.model_input(X), y.gather("sampling")
    counts = None if weights is None else weights.gather("sampling")
    if fitted.classes is None:
        each = _of_intervals(fitted, X, y, coverages, method)
    else:
        each = _of_sets(fitted, X, y, coverages, per_class)
    means = {name: _mean(values, counts) for name, values in each.items()}
    table = pd.DataFrame(means, pd.Index(coverages, name="nominal"))
    table.attrs["rows"] = len(y)
    return table
