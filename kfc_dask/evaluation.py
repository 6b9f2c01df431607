"""Scores of a fitted model beside those of its base models, from sums over blocks."""

from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.inputs import aligned, as_column
from kfc_dask.arrays.labels import encode
from kfc_dask.arrays.numbers import as_finite
from kfc_dask.model.embedding import InputSpace, LabelSpace


def _errors(guess: np.ndarray, P: np.ndarray, y: np.ndarray, positions: np.ndarray) -> np.ndarray:
    errors = np.column_stack([P, guess]) - as_finite(y, positions, ["y"])[:, None]
    return np.array([(errors**2).sum(axis=0), np.abs(errors).sum(axis=0)])


def _hits(shares: np.ndarray, P: np.ndarray, y: np.ndarray, classes: np.ndarray, soft: bool) -> Any:
    codes = np.arange(len(classes))
    base = P.reshape(len(P), -1, len(codes)) if soft else encode(P, classes)[..., None] == codes
    every, truth = np.concatenate([base, shares[:, None]], axis=1), encode(y, classes)[:, None]
    right = (every.argmax(axis=2) == truth) & every.any(axis=2)
    return np.array([right.sum(axis=0), ((every - (truth[..., None] == codes)) ** 2).sum((0, 2))])


def _with_count(values: np.ndarray, fell_back: int, function: Any, *arguments: Any) -> Any:
    return function(values, *arguments), fell_back


def compare_with_base_models(model: Any, X: Any, y: Any) -> pd.DataFrame:
    """Score a fitted model and each of its base models, in one pass and without gathering rows.

    Parameters
    ----------
    model : fitted estimator of this package
    X, y : array-like, Dask collection or Zarr array
        Test rows.

    Returns
    -------
    DataFrame
        A row for each base model and last the aggregate: ``rmse`` and ``mae``, or ``accuracy``
        and ``brier`` (the squared error summed over the classes). ``attrs["fell_back"]`` counts the
        rows that no weight reached.
    """
    fitted = model.fitted_model()
    queries = fitted.queries(model.model_input(X))
    answers, P = fitted.combine(queries), fitted.presented(queries)
    y = aligned(as_column(y), "y", P, "X")
    if fitted.classes is None:
        work: tuple[Any, ...] = _errors, P, y, y.positions()
    else:
        work = _hits, P, y, fitted.classes, not isinstance(fitted.space, LabelSpace)
    found = answers.values.survey(_with_count, answers.fallbacks() or 0, *work, stage="scoring")
    first, second = np.sum([totals for totals, _ in found], axis=0) / len(P)
    scores = {"accuracy": first, "brier": second}
    if fitted.classes is None:
        scores = {"rmse": np.sqrt(first), "mae": second}
    names = list(fitted.pool.members if fitted.pool else getattr(model, "feature_names_in_", []))
    names = (
        names if len(names) == len(first) - 1 else [f"column {i}" for i in range(len(first) - 1)]
    )
    table = pd.DataFrame(scores, index=pd.Index([*names, type(model).__name__], name="model"))
    table = table[-1:] if isinstance(fitted.space, InputSpace) else table  # X holds no models
    table.attrs["fell_back"] = sum(count for _, count in found)
    return table
