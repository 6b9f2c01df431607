"""Results streamed into a Zarr array, which a later run can finish."""

import re
import uuid
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.layers import ArrayBlockIdDep

from kfc_dask.arrays.execute import compute, keys_of, stream
from kfc_dask.arrays.rows import Rows
from kfc_dask.store.arrays import (
    create_array,
    intact_chunks,
    open_array,
    present_chunks,
    write_chunk,
)
from kfc_dask.store.fingerprints import same_model
from kfc_dask.store.locations import Location

FORMAT = 2
# Zarr writes a file under a temporary name first, which a killed process leaves behind.
_OUR_FILE = re.compile(r"(zarr(\.json)?|c(/\d+)+)(\.[0-9a-f]+\.partial)?")
_CHECKED_A_TASK = 32


def read_record(where: Location) -> dict[str, Any] | None:
    """What an output says of itself, or None if there is no output of ours here."""
    record = (where / "zarr.json").read_json().get("attributes", {}).get("kfc_dask")
    if not (isinstance(record, dict) and record.get("kind") == "output"):
        return None
    if record["format"] > FORMAT:
        raise ValueError(f"The output {where} has the newer format {record['format']}: upgrade.")
    return record


def fallback_counts(record: dict[str, Any]) -> dict[str, int]:
    return {name: record[name] for name in ("fell_back", "fell_back_of") if name in record}


def describe_output(where: Location) -> dict[str, Any]:
    record = read_record(where)
    if record is None:
        raise FileNotFoundError(f"There is no output of kfc_dask at {where}.")
    array, written = open_array(where), len(present_chunks(where))
    return {
        "method": record["method"],
        "complete": record["complete"] and written == array.nchunks,
        "chunks_written": written,
        "chunks": array.nchunks,
        "shape": list(array.shape),
        "dtype": str(array.dtype),
    } | fallback_counts(record)


def existing_output(where: Location, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """The record of an output here that may be resumed or replaced. Anything else is an error."""
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other: choose one.")
    files, record = where.files(), read_record(where)
    foreign = [name for name in files if not _OUR_FILE.fullmatch(name)]
    if not foreign and all(name.endswith(".partial") for name in files):
        return None
    if record is None or foreign:
        held = f": it holds {foreign[0]!r}" if foreign and foreign[0] else ""
        raise FileExistsError(
            f"{where} exists and is not an output of kfc_dask{held}. It is never overwritten; "
            "choose another path."
        )
    if not (resume or overwrite):
        raise FileExistsError(
            f"{where} already holds an output. Pass overwrite=True (--overwrite) to replace it, "
            "or resume=True (--resume) to finish it."
        )
    return record


def _clear(where: Location) -> None:
    # In this order, whatever an interruption leaves is still ours, and unfinished.
    _mark(where, complete=False)
    (where / "c").remove()
    for name in sorted(where.files(), key="zarr.json".__eq__):
        (where / name).remove()


def _mark(where: Location, **changes: Any) -> None:
    open_array(where, "r+").update_attributes({"kfc_dask": (read_record(where) or {}) | changes})


def _check_same_origin(where: Location, record: dict[str, Any], origin: dict[str, Any]) -> None:
    others = [key for key in ("method", "input", "arguments") if record[key] != origin[key]]
    if not same_model(record["model"], origin["model"]):
        others.insert(0, "model")
    if others:
        what = "other arguments" if others[0] == "arguments" else f"another {others[0]}"
        raise ValueError(
            f"Cannot resume {where}: it was made with {what}. Overwrite it, or choose another path."
        )


def _finished_chunks(where: Location) -> set[tuple[int, ...]]:
    present = sorted(present_chunks(where))
    groups = [present[i : i + _CHECKED_A_TASK] for i in range(0, len(present), _CHECKED_A_TASK)]
    checks = [dask.delayed(intact_chunks)(where, group) for group in groups]
    return set().union(*compute(checks, "checking finished chunks") if checks else ())


def _write(block: np.ndarray, place: tuple[int, ...], fell_back: int, where: Location) -> Any:
    """How many rows were written, and how many of them the fallback answered."""
    write_chunk(block, where, place)
    return len(block), fell_back


def resumed_chunk(
    where: Location, origin: dict[str, Any], resume: bool, overwrite: bool
) -> int | None:
    """The rows a chunk of the output that this job goes on with, if it does."""
    record = existing_output(where, resume, overwrite)
    if record is None or not resume:
        return None
    _check_same_origin(where, record, origin)
    return open_array(where).chunks[0]


def write_output(
    result: da.Array,
    where: Location,
    origin: dict[str, Any],
    resume: bool,
    overwrite: bool,
    fallbacks: Rows | None = None,
) -> None:
    """Write each block as a chunk. ``origin`` has the method, and fingerprints of what it got."""
    record, finished = existing_output(where, resume, overwrite), set()
    if record is not None and resume:
        if (chunks := open_array(where).chunks)[1:] != result.chunksize[1:]:
            raise ValueError(f"Cannot resume {where} with other chunks than {chunks}.")
        finished = _finished_chunks(where)
    else:
        if record is not None:
            # Input that fails from the start should not cost the old output.
            compute([result.blocks[(0,) * result.ndim].map_blocks(len, meta=result)], "checking X")
            _clear(where)
        record = {"kind": "output", "format": FORMAT, "complete": False} | origin
        names = ["row", "column"][: result.ndim]
        options = {"attributes": {"kfc_dask": record}, "dimension_names": names}
        create_array(where, result.shape, result.chunksize, result.dtype, **options)

    axes, counts = "ij"[: result.ndim], (fallbacks.array(), "i") if fallbacks else (0, None)
    operands = result, axes, ArrayBlockIdDep(result.chunks), axes, *counts
    name = f"write-{uuid.uuid4().hex}"
    writes = da.blockwise(
        partial(_write, where=where), axes, *operands, name=name, meta=result, align_arrays=False
    )
    if missing := [key for key in keys_of(writes) if key[1:] not in finished]:
        if record["complete"]:
            _mark(where, complete=False)
        rows, fell_back = np.sum(stream(writes, "predicting", missing), axis=0).tolist()
        if fallbacks:  # an interrupted run's counts are lost with it
            _mark(where, fell_back=fell_back, fell_back_of=rows)
    for name in where.files():
        if name.endswith(".partial"):
            (where / name).remove()
    _mark(where, complete=True)
