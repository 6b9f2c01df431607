"""Opening what was stored: models and outputs."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import dask.array as da

from kfc_dask.arrays.inputs import from_zarr
from kfc_dask.estimators import auto, kernel_smoother  # noqa: F401 (registers stored classes)
from kfc_dask.io.migrations import format_1, format_2, pickles
from kfc_dask.io.migrations.schemas import attach_schema
from kfc_dask.io.store.arrays import DamagedError, open_array
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import load_model, read_manifest
from kfc_dask.io.store.outputs import describe_output

_MIGRATIONS: dict[int, Any] = {1: format_1, 2: format_2}


def _load(where: Location, manifest: dict[str, Any], trusted: list[Any]) -> Any:
    if (migration := _MIGRATIONS.get(manifest["format"])) is None:
        return load_model(where, manifest, trusted)
    estimator = load_model(
        where,
        manifest,
        trusted,
        tables=migration.tables(where, manifest["contents"]),
        classes=migration.classes(),
        renamed=partial(pickles.renamed, manifest["format"]),
    )
    return attach_schema(estimator)


def load(path: str | os.PathLike[str], trusted: Iterable[Any] = ()) -> Any:
    """Open a model that ``save`` wrote. Calibration rows of over 64 MB stay in storage.

    Loading runs no code that the files choose, and reads nothing outside their folder. Even so,
    use only models whose source you trust: their base estimators run when you predict.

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
    manifest = read_manifest(where)
    trusted = list(trusted or ())
    while True:
        try:
            return _load(where, manifest, trusted)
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
