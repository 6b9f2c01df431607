"""Prediction-space ensembles on millions of rows, with Dask and Zarr."""

from kfc_dask.cluster.connect import connect
from kfc_dask.cluster.tuner import ChunkTuning, tune_chunks
from kfc_dask.cobra import CombinedClassifier, GradientCOBRA, MixCOBRARegressor, SuperLearner
from kfc_dask.displays import (
    BaseModelsDisplay,
    CoverageDisplay,
    DistributionDisplay,
    MetricDisplay,
    PredictionDisplay,
    ReliabilityDisplay,
    TuningDisplay,
)
from kfc_dask.estimators.auto import AutoCOBRAClassifier, AutoCOBRARegressor
from kfc_dask.estimators.kernel_smoother import KernelSmoother
from kfc_dask.evaluation import compare_with_base_models, format_score
from kfc_dask.format_1 import register_old_modules
from kfc_dask.helpers import (
    TrainingContext,
    compute_normalization_constant,
    fit_estimators,
    pairwise_distances,
    predict_estimators,
    resolve_training_context,
)
from kfc_dask.kfc import KFCClassifier, KFCProcedure, KFCRegressor
from kfc_dask.loading import load, open_predictions
from kfc_dask.store.arrays import DamagedError
from kfc_dask.uncertainty import score_uncertainty

register_old_modules()

__version__ = "0.1.0"
__all__ = [
    "AutoCOBRAClassifier",
    "AutoCOBRARegressor",
    "BaseModelsDisplay",
    "ChunkTuning",
    "CombinedClassifier",
    "CoverageDisplay",
    "DamagedError",
    "DistributionDisplay",
    "GradientCOBRA",
    "KFCClassifier",
    "KFCProcedure",
    "KFCRegressor",
    "KernelSmoother",
    "MetricDisplay",
    "MixCOBRARegressor",
    "PredictionDisplay",
    "ReliabilityDisplay",
    "SuperLearner",
    "TrainingContext",
    "TuningDisplay",
    "compare_with_base_models",
    "compute_normalization_constant",
    "connect",
    "fit_estimators",
    "format_score",
    "load",
    "open_predictions",
    "pairwise_distances",
    "predict_estimators",
    "resolve_training_context",
    "score_uncertainty",
    "tune_chunks",
]
