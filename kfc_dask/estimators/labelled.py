"""Several results at once, as named columns on the labels of the queries."""

import sys
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
import pandas as pd

from kfc_dask.arrays.grids import Grid
from kfc_dask.arrays.inputs import block_rows
from kfc_dask.arrays.labels import decode
from kfc_dask.model.frames import Wanted, set_columns
from kfc_dask.model.model import Model


def _labelled(frame: pd.DataFrame, classes: np.ndarray | None) -> pd.DataFrame:
    if classes is None:
        return frame
    # Of one type in every partition, even an empty one.
    labels = pd.Series(classes).array.take(frame["prediction"].to_numpy(np.intp))
    return frame.assign(prediction=labels).astype(dict.fromkeys(set_columns(frame), bool))


def _lazy_frame(values: Any, names: list[str], classes: np.ndarray | None, X: Any) -> Any:
    import dask.dataframe as dd  # slow to import, and workers need it only with such input

    index = X.index if hasattr(X, "divisions") else None
    frame = dd.from_dask_array(values, names, index)
    return frame.map_partitions(_labelled, classes, meta=_labelled(frame._meta, classes))


class LabelledResults:
    answer: Callable[..., Any]
    fitted_model: Callable[[], Model]

    def predict_frame(
        self,
        X: Any,
        *,
        interval: float | None = None,
        quantiles: Any = None,
        proba: bool = False,
        support: bool = False,
        sets: float | None = None,
        per_class: bool = True,
        interval_method: str | None = None,
        pred_X: Any = None,
    ) -> Any:
        """Several results as named columns, from one pass over X and the base estimators.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        interval : float, optional
            Adds ``lower`` and ``upper``, the bounds of this coverage.
        quantiles : list of float, optional
            Adds a column such as ``q0.05`` for each.
        proba : bool, default=False
            Adds ``proba_<class>`` for each class.
        support : bool, default=False
            Adds ``support``, the effective number of neighbours.
        sets : float, optional
            Adds ``set_<class>`` for each class: whether it is in the set of this coverage.
        per_class : bool, default=True
            As for ``predict_set``.
        interval_method : {"spread", "quantile"}, optional
            The ``method`` of ``predict_interval``.
        pred_X : optional
            For MixCOBRA, as in its ``predict``.

        Returns
        -------
        DataFrame
            ``prediction`` and those columns. pandas with the index of X, or Polars for Polars.
            Lazy input gives a Dask DataFrame, with the partitions and index of X if it has any.
        """
        wanted = vars(Wanted(interval, quantiles, proba, support, sets, per_class, interval_method))
        model = self.fitted_model()
        names = model.frame_columns(**wanted)
        values = self.answer(Model.predict_frame, X, pred_X=pred_X, **wanted)
        if dask.is_dask_collection(values):
            return _lazy_frame(values, names, model.classes, X)
        index = X.index if isinstance(X, pd.DataFrame | pd.Series) else None
        frame = _labelled(pd.DataFrame(values, index, names), model.classes)
        is_polars = type(X).__module__.startswith("polars.")
        return sys.modules["polars"].from_pandas(frame) if is_polars else frame

    def predict_dataset(
        self,
        X: Any,
        dim: str,
        *,
        interval: float | None = None,
        quantiles: Any = None,
        proba: bool = False,
        support: bool = False,
        sets: float | None = None,
        per_class: bool = True,
        interval_method: str | None = None,
    ) -> Any:
        """``predict_frame`` for a labelled array of any number of dimensions.

        Parameters
        ----------
        X : xarray.DataArray
        dim : str
            The dimension that holds the columns, such as an ensemble's members.
        interval, quantiles, proba, support, sets, per_class, interval_method
            As for ``predict_frame``.

        Returns
        -------
        xarray.Dataset
            Lazy, with a variable for each result on the other dimensions and their coordinates.
        """
        model, grid = self.fitted_model(), Grid.of(X, dim)
        wanted = vars(Wanted(interval, quantiles, proba, support, sets, per_class, interval_method))
        names, table = model.frame_columns(**wanted), grid.table()
        values = self.answer(
            Model.predict_frame,
            table if table.chunks else table.chunk({table.dims[0]: block_rows(table.shape[1])}),
            **wanted,
        )
        columns = {name: values[:, at] for at, name in enumerate(names)}
        columns |= {name: columns[name].astype(bool) for name in set_columns(names)}
        if (classes := model.classes) is not None:
            columns["prediction"] = values[:, 0].map_blocks(decode, known=classes, meta=classes[:0])
        return grid.dataset(columns)
