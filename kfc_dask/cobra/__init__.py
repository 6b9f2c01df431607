"""The COBRA estimators."""

from kfc_dask.estimators.classifier import CombinedClassifier
from kfc_dask.estimators.gradient import GradientCOBRA
from kfc_dask.estimators.mix import MixCOBRARegressor
from kfc_dask.estimators.super_learner import SuperLearner

__all__ = ["CombinedClassifier", "GradientCOBRA", "MixCOBRARegressor", "SuperLearner"]
