"""The COBRA estimators."""

from kfc_dask.cobra.classifier import CombinedClassifier
from kfc_dask.cobra.gradient import GradientCOBRA
from kfc_dask.cobra.mix import MixCOBRARegressor

__all__ = ["CombinedClassifier", "GradientCOBRA", "MixCOBRARegressor"]
