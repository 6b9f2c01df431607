"""The column encoders of formats 1 and 2."""

from kfc_dask.schema import preprocessing  # noqa: F401
