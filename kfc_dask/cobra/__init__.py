"""The COBRA estimators."""

from kfc_dask.estimators.classifier import CombinedClassifier
from kfc_dask.estimators.gradient import GradientCOBRA
from kfc_dask.estimators.mix import MixCOBRARegressor

__all__ = ["CombinedClassifier", "GradientCOBRA", "MixCOBRARegressor"]
