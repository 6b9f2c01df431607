"""Handing the rows' weights to base estimators."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter


def weight_keyword(estimator: Any) -> str | None:
    """The argument of ``fit`` by which weights reach the model inside, if there is one."""
    if isinstance(estimator, Pipeline):
        name, step = estimator.steps[-1]
        inner = weight_keyword(step)
        return inner and f"{name}__{inner}"
    if isinstance(estimator, TransformedTargetRegressor):
        return weight_keyword(estimator.regressor) if estimator.regressor else "sample_weight"
    if isinstance(estimator, GridSearchCV | RandomizedSearchCV):
        return weight_keyword(estimator.estimator)
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def fit_weighted(estimator: Any, X: Any, y: np.ndarray, weights: np.ndarray | None) -> None:
    if weights is None or (keyword := weight_keyword(estimator)) is None:
        estimator.fit(X, y)
        return
    # With routing on, each step of a pipeline would have to ask for the weights first.
    with config_context(enable_metadata_routing=False):
        estimator.fit(X, y, **{keyword: np.array(weights)})


def warn_of_unweighted(estimators: Mapping[str, Any]) -> None:
    names = [
        repr(name)
        for name, estimator in estimators.items()
        if not isinstance(estimator, FrozenEstimator) and weight_keyword(estimator) is None
    ]
    if names:
        warnings.warn(
            f"These base estimators take no sample_weight, and are fitted without the weights: "
            f"{', '.join(names)}.",
            stacklevel=2,
        )
