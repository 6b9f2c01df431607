"""Opening what was stored: models and outputs."""

import os
from collections.abc import Iterable
from typing import Any

import dask.array as da

from kfc_dask.arrays.inputs import from_zarr
from kfc_dask.estimators import auto, kernel_smoother  # noqa: F401 (registers stored classes)
from kfc_dask.io.migrations import format_1, format_2
from kfc_dask.io.migrations.schemas import attach_schema
from kfc_dask.io.store.arrays import DamagedError, open_array
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import load_model, read_manifest
from kfc_dask.io.store.outputs import describe_output
from kfc_dask.state import FORMAT_1_CLASSES


def load(path: str | os.PathLike[str], trusted: Iterable[Any] = ()) -> Any:
    """Open a model that ``save`` wrote. Calibration rows of over 64 MB stay in storage.

    Load only models whose source you trust: a crafted file can misuse even the known types.

    Parameters
    ----------
    path : str or path-like
        A directory or an fsspec URL that every worker can reach.
    trusted : list of str or type, optional
        Types and functions beyond scikit-learn's that the model may hold. The error for a missing
        one lists them.

    Returns
    -------
    estimator
    """
    where = Location.of(path)
    manifest, trusted = read_manifest(where), list(trusted or ())
    while True:
        try:
            if manifest["format"] == 1:
                return attach_schema(
                    load_model(where, manifest, trusted, FORMAT_1_CLASSES, format_1.open_table)
                )
            if manifest["format"] == 2:
                return attach_schema(load_model(where, manifest, trusted, format_2.classes()))
            return load_model(where, manifest, trusted)
        except (DamagedError, FileNotFoundError):
            # A save may have replaced the model while it was being read.
            tried, manifest = manifest, read_manifest(where)
            if manifest == tried:
                raise


def open_predictions(path: str | os.PathLike[str]) -> da.Array:
    """Open an output of ``predict_to_zarr``, refusing one that is not finished.

    Parameters
    ----------
    path : str or path-like
        A directory or an fsspec URL.

    Returns
    -------
    dask.array.Array
    """
    where = Location.of(path)
    found = describe_output(where)
    if not found["complete"]:
        raise ValueError(
            f"The output {where} is unfinished: {found['chunks_written']:,} of {found['chunks']:,} "
            "chunks are written. Run the job again with resume=True (--resume)."
        )
    return from_zarr(open_array(where)).to_dask()
