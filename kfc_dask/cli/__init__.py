"""The ``kfc-dask`` command."""
