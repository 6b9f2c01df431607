"""The KFC procedure: cluster (K), fit local models (F), combine (C)."""

from kfc_dask.estimators.kfc import KFCClassifier, KFCProcedure, KFCRegressor

__all__ = ["KFCClassifier", "KFCProcedure", "KFCRegressor"]
