"""Prediction-space ensembles on millions of rows, with Dask and Zarr."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kfc_dask.old_modules import register_old_modules

if TYPE_CHECKING:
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
# Imported at their first use, so that a command or a worker pays only for what it needs.
_HOMES = {
    "cluster.connect": "connect",
    "cluster.tuner": "ChunkTuning tune_chunks",
    "cobra": "CombinedClassifier GradientCOBRA MixCOBRARegressor SuperLearner",
    "displays": "BaseModelsDisplay CoverageDisplay DistributionDisplay MetricDisplay "
    "PredictionDisplay ReliabilityDisplay TuningDisplay",
    "estimators.auto": "AutoCOBRAClassifier AutoCOBRARegressor",
    "estimators.kernel_smoother": "KernelSmoother",
    "evaluation": "compare_with_base_models format_score",
    "helpers": "TrainingContext compute_normalization_constant fit_estimators pairwise_distances "
    "predict_estimators resolve_training_context",
    "kfc": "KFCClassifier KFCProcedure KFCRegressor",
    "loading": "load open_predictions",
    "store.arrays": "DamagedError",
    "uncertainty": "score_uncertainty",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{home}"), name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_old_modules(lambda name: import_module(f"{__name__}.format_1").class_for(name))
