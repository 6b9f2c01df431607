"""LightGBM's and XGBoost's Dask estimators, which train on the workers that hold the rows."""

import warnings
from typing import Any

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


def _fit_lightgbm(estimator: Any, client: Client, *rows: Any, **given: Any) -> Any:
    # It warns of n_jobs even where that was left unset.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parameter n_jobs will be ignored")
        return estimator.fit(*rows, **given).to_local()


def _fit_xgboost(estimator: Any, client: Client, *rows: Any, **given: Any) -> Any:
    import xgboost

    # Its tracker would listen on the machine's own address, even for a cluster on loopback.
    host = get_address_host(client.scheduler.address)
    if estimator.coll_cfg is None and host == "127.0.0.1":
        estimator.coll_cfg = xgboost.collective.Config(tracker_host_ip=host)
    estimator.fit(*rows, **given)
    kind = xgboost.XGBClassifier if is_classifier(estimator) else xgboost.XGBRegressor
    plain = kind(**{k: v for k, v in estimator.get_params().items() if k != "coll_cfg"})
    plain.load_model(estimator.get_booster().save_raw())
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
    fit = _fit_lightgbm if _library(estimator) == "lightgbm" else _fit_xgboost
    return fit(estimator, client, _collection(X), y.to_dask(), **given)
