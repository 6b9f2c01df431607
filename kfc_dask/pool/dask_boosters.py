"""LightGBM's and XGBoost's Dask estimators, which train on the workers that hold the rows."""

from typing import Any

import dask
import pandas as pd
from distributed import Client
from distributed.comm import get_address_host
from sklearn.base import is_classifier

from kfc_dask.arrays.execute import active_client
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sparse import SparseRows


def _library(estimator: Any) -> str | None:
    modules = (kind.__module__.split(".")[:2] for kind in type(estimator).__mro__)
    return next((m[0] for m in modules if m in (["lightgbm", "dask"], ["xgboost", "dask"])), None)


def is_dask_booster(estimator: Any) -> bool:
    return _library(estimator) is not None


def _collection(X: Rows) -> Any:
    if isinstance(X.like, SparseRows):
        raise TypeError("A Dask booster takes no sparse matrix here: use its plain estimator.")
    if not isinstance(X.like, pd.DataFrame):
        return X.to_dask()
    import dask.dataframe as dd  # slow to import

    return dd.from_delayed(list(X.array().to_delayed()), meta=X.like, verify_meta=False)


def _tracker_beside(client: Client) -> dict[str, str]:
    """XGBoost's tracker would listen on the machine's own address, even beside loopback."""
    host, key = get_address_host(client.scheduler.address), "xgboost.scheduler_address"
    return {key: dask.config.get(key, host)} if host == "127.0.0.1" else {}


def _plain_xgboost(fitted: Any) -> Any:
    import xgboost

    kind = xgboost.XGBClassifier if is_classifier(fitted) else xgboost.XGBRegressor
    plain = kind(**fitted.get_params())
    plain.load_model(fitted.get_booster().save_raw())
    return plain


def trained_on_cluster(estimator: Any, X: Rows, y: Rows, weights: Rows | None) -> Any:
    """The fitted booster as its library's plain estimator, which needs no cluster."""
    if (client := active_client()) is None:
        raise ValueError(
            f"{type(estimator).__name__} trains on a cluster, and there is none: fit within "
            "kfc_dask.connect() or a distributed.Client."
        )
    # A worker without a block would take no part.
    X = X.limit(-(-len(X) // len(client.nthreads() or [0]))).scheduled()
    y, given = y.with_sizes(X.sizes), {}
    if weights is not None:
        given["sample_weight"] = weights.with_sizes(X.sizes).to_dask()
    with dask.config.set(_tracker_beside(client)):
        estimator.fit(_collection(X), y.to_dask(), **given)
    return estimator.to_local() if _library(estimator) == "lightgbm" else _plain_xgboost(estimator)
