"""Scores of a fitted model beside those of its base models, from sums over blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kfc_dask.blocked.inputs import aligned, as_column, as_table
from kfc_dask.blocked.job import untallied
from kfc_dask.blocked.labels import encode
from kfc_dask.blocked.numbers import as_finite
from kfc_dask.blocked.rows import Rows


def _errors(guess: np.ndarray, P: np.ndarray, y: np.ndarray, positions: np.ndarray) -> np.ndarray:
    errors = np.column_stack([P, guess]) - as_finite(y, positions, ["y"])[:, None]
    return np.array([(errors**2).sum(axis=0), np.abs(errors).sum(axis=0)])


def _hits(shares: np.ndarray, P: np.ndarray, y: np.ndarray, classes: np.ndarray, soft: bool) -> Any:
    codes = np.arange(len(classes))
    base = P.reshape(len(P), -1, len(codes)) if soft else encode(P, classes)[..., None] == codes
    every, truth = np.concatenate([base, shares[:, None]], axis=1), encode(y, classes)[:, None]
    right = (every.argmax(axis=2) == truth) & every.any(axis=2)
    return np.array([right.sum(axis=0), ((every - (truth[..., None] == codes)) ** 2).sum((0, 2))])


def _tallying(block: Any, function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    return function(untallied(block), *arguments), getattr(block, "fell_back", 0)


def _summed(ours: Rows, *work: Any) -> tuple[np.ndarray, int]:
    """The mean of a function's totals over the rows, and how many the fallback answered."""
    totals, counts = zip(*ours.survey(_tallying, *work, stage="scoring"), strict=True)
    return np.sum(totals, axis=0) / len(ours), int(sum(counts))


def _answers(model: Any, X: Any, y: Any) -> tuple[Rows, Rows, Rows]:
    """The model's predictions (class shares for a classifier), P and y, in the same blocks."""
    X = as_table(X)
    ours = model._job("predict_proba" if is_classifier(model) else "predict", X).rows()
    P = aligned(model._job("prediction_space", X).rows(), "P", ours, "X")
    return ours, P, aligned(as_column(y), "y", ours, "X")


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
    ours, P, y = _answers(model, X, y)
    if is_classifier(model):
        soft = getattr(model, "_soft", False)
        totals, fell_back = _summed(ours, _hits, P, y, model.classes_, soft)
        scores = dict(zip(("accuracy", "brier"), totals, strict=True))
    else:
        (squared, absolute), fell_back = _summed(ours, _errors, P, y, y.positions())
        scores = {"rmse": np.sqrt(squared), "mae": absolute}
    count = len(next(iter(scores.values()))) - 1
    names = model._estimator_names or list(getattr(model, "feature_names_in_", []))
    names = names if len(names) == count else [f"column {i}" for i in range(count)]
    table = pd.DataFrame(scores, index=pd.Index([*names, type(model).__name__], name="model"))
    table.attrs["fell_back"] = fell_back
    return table
