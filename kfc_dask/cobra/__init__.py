"""The COBRA estimators."""

from kfc_dask.cobra.gradient import GradientCOBRA

__all__ = ["GradientCOBRA"]
