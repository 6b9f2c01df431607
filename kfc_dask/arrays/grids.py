"""An ``xarray.DataArray`` of any number of dimensions as a table, and results back on its grid."""

import sys
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np


def is_data_array(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("xarray"), "DataArray", ()))


def _flat(values: Any, dims: int) -> Any:
    """The first ``dims`` axes as one, in the order of NumPy's ``reshape`` whatever the chunks."""
    if isinstance(values, da.Array):
        values = values.rechunk(dict.fromkeys(range(dims, values.ndim), -1), method="tasks")
    return values.reshape(-1, *values.shape[dims:])


@dataclass(frozen=True)
class Grid:
    """``array`` has the dimension of the columns last. Each cell of the others is a row."""

    array: Any

    @classmethod
    def of(cls, X: Any, dim: Any) -> "Grid":
        if not is_data_array(X):
            raise TypeError(f"X must be an xarray.DataArray, and it is a {type(X).__name__}.")
        if dim not in X.dims or X.ndim < 2:
            raise ValueError(
                f"dim must be one of two or more dimensions of X, {X.dims}; got {dim!r}."
            )
        return cls(X.transpose(..., dim))

    @property
    def cells(self) -> Any:
        """An array with the rows' dimensions and coordinates."""
        dim = self.array.dims[-1]
        along = [name for name, values in self.array.coords.items() if dim in values.dims]
        return self.array.drop_vars(along).isel({dim: 0})

    def table(self) -> Any:
        """A 2-D ``DataArray``, whose columns keep their labels."""
        dim = self.array.dims[-1]
        values = _flat(self.array.data, self.array.ndim - 1)
        labels = {dim: self.array.indexes[dim]} if dim in self.array.indexes else {}
        return type(self.array)(values, labels, (f"rows beside {dim}", dim))

    def column(self, given: Any, name: str) -> Any:
        """A value for each row, from an array on some or all of the rows' dimensions."""
        if not is_data_array(given):
            on_the_grid = np.shape(given) == self.cells.shape
            return (
                _flat(given if hasattr(given, "reshape") else np.asarray(given), self.cells.ndim)
                if on_the_grid
                else given
            )
        if extra := set(given.dims) - set(self.cells.dims):
            raise ValueError(f"{name} has the dimension {extra.pop()!r}, which X's rows lack.")
        try:
            sys.modules["xarray"].align(self.cells, given, join="exact", copy=False)
        except ValueError as error:
            raise ValueError(f"{name} is not on the grid of X: {error}") from None
        spread = given.variable.set_dims(dict(self.cells.sizes)).transpose(*self.cells.dims)
        return _flat(spread.data, spread.ndim)

    def dataset(self, columns: dict[str, da.Array]) -> Any:
        cells = self.cells
        variables = {
            name: (cells.dims, values.reshape(cells.shape)) for name, values in columns.items()
        }
        return sys.modules["xarray"].Dataset(variables, cells.coords)
