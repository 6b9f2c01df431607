"""Prediction-space ensembles on millions of rows, with Dask and Zarr."""

import lazy_loader

__version__ = "0.3.0"

# The public names are in __init__.pyi. Each is imported at its first use, so that a command or a
# worker pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
