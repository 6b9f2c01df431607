"""Pictures of a fitted model, in scikit-learn's Display style. They need the plot extra."""

from kfc_dask.displays.accuracy import BaseModelsDisplay, PredictionDisplay
from kfc_dask.displays.reasons import ContributionDisplay, ImportanceDisplay
from kfc_dask.displays.tuning import MetricDisplay, TuningDisplay
from kfc_dask.displays.uncertainty import CoverageDisplay, DistributionDisplay, ReliabilityDisplay

__all__ = [
    "BaseModelsDisplay",
    "ContributionDisplay",
    "CoverageDisplay",
    "DistributionDisplay",
    "ImportanceDisplay",
    "MetricDisplay",
    "PredictionDisplay",
    "ReliabilityDisplay",
    "TuningDisplay",
]
