"""Prediction-space ensembles on millions of rows, with Dask and Zarr."""

from kfc_dask.cobra import CombinedClassifier, GradientCOBRA, MixCOBRARegressor
from kfc_dask.cobra.context import TrainingContext
from kfc_dask.helpers import (
    compute_normalization_constant,
    fit_estimators,
    pairwise_distances,
    predict_estimators,
    resolve_training_context,
)

__version__ = "0.1.0"
__all__ = [
    "CombinedClassifier",
    "GradientCOBRA",
    "MixCOBRARegressor",
    "TrainingContext",
    "compute_normalization_constant",
    "fit_estimators",
    "pairwise_distances",
    "predict_estimators",
    "resolve_training_context",
]
