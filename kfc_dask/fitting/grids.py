"""The arguments of ``fit`` and ``update``, where X is a labelled array on a grid."""

from dataclasses import replace
from typing import Any

from kfc_dask.arrays.grids import Grid, is_data_array
from kfc_dask.fitting.data import FitData


def _grid(X: Any, y: Any) -> Grid | None:
    """The columns are along the one dimension that y lacks. A plain table stays as it is."""
    if not is_data_array(X) or (X.ndim <= 2 and getattr(y, "dims", None) != X.dims[1:]):
        return None
    lacking = [dim for dim in X.dims if dim not in getattr(y, "dims", ())]
    if len(lacking) != 1:
        raise ValueError(
            f"X has the dimensions {X.dims}, so y must be a DataArray with all of them but the one "
            "that holds the columns."
        )
    return Grid.of(X, lacking[0])


def flattened(data: FitData) -> FitData:
    """With a row for each cell of the grid."""
    if grid := _grid(data.X_l, data.y_l):
        data = replace(data, X_l=grid.table(), y_l=grid.column(data.y_l, "y_l"))
    if not (grid := _grid(data.X, data.y)):
        return data
    given = {name: getattr(data, name) for name in ("y", "sample_weight", "groups", "row_ids")}
    columns = {name: grid.column(each, name) for name, each in given.items() if each is not None}
    return replace(data, X=grid.table(), **columns)
