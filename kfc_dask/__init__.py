"""Prediction-space ensembles on millions of rows, with Dask and Zarr."""

from importlib import import_module

import lazy_loader

from kfc_dask.old_modules import register_old_modules

__version__ = "0.3.0"

# The public names are in __init__.pyi. Each is imported at its first use, so that a command or a
# worker pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_old_modules(
    lambda name: import_module(f"{__name__}.io.migrations.format_1").class_for(name)
)
