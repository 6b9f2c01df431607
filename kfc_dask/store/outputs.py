"""Results streamed into a Zarr array, which a later run can finish."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.blocked.execute import compute, keep, stream
from kfc_dask.blocked.graph import Lazy, call
from kfc_dask.blocked.job import Job, untallied
from kfc_dask.store.arrays import (
    TASKS_A_BATCH,
    create_array,
    intact_chunks,
    open_array,
    present_chunks,
    write_chunk,
)
from kfc_dask.store.fingerprints import same_model
from kfc_dask.store.locations import Location

FORMAT = 1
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
    checks = (call(intact_chunks, where, group) for group in groups)
    return set().union(*stream(checks, len(groups), TASKS_A_BATCH, "checking finished chunks"))


def _write(block: Any, where: Location, place: tuple[int, ...]) -> tuple[int, int]:
    """How many rows were written, and how many of them the fallback answered."""
    write_chunk(untallied(block), where, place)
    return len(untallied(block)), getattr(block, "fell_back", 0)


def write_output(
    job: Job, where: Location, origin: dict[str, Any], resume: bool, overwrite: bool
) -> None:
    """``origin`` has the method, and fingerprints of the model, the input and the arguments."""
    record, finished = existing_output(where, resume, overwrite), set()
    if record is not None and resume:
        _check_same_origin(where, record, origin)
        rows, *columns = open_array(where).chunks
        if tuple(columns) != job.columns[:1]:
            raise ValueError(f"Cannot resume {where} with other chunks than {(rows, *columns)}.")
        job, finished = replace(job, chunk=rows), _finished_chunks(where)
    else:
        if record is not None:
            # Input that fails from the start should not cost the old output.
            compute([call(len, job.queries.read(0, job.queries.sizes[0]))], "checking X")
            _clear(where)
        record = {"kind": "output", "format": FORMAT, "complete": False} | origin
        names = ["row", "column"][: len(job.shape)]
        options = {"attributes": {"kfc_dask": record}, "dimension_names": names}
        create_array(where, job.shape, (job.chunk, *job.columns[:1]), job.dtype, **options)

    spans, across = list(job.queries.recut(job.chunk).spans()), max(len(job.columns), 1)

    def writes() -> Iterator[Lazy]:
        for i, span in enumerate(spans):
            places = [(i, *j) for j in np.ndindex(*[across] * bool(job.columns))]
            if not finished.issuperset(places):
                for place, block in zip(places, job.run(job.queries.read(*span)), strict=True):
                    if place not in finished:
                        yield call(_write, block, where, place)

    if len(finished) < len(spans) * across:
        if record["complete"]:
            _mark(where, complete=False)
        keep(job.shipped)
        batch = max(TASKS_A_BATCH // job.tasks_a_block, 8) * across
        counts = stream(writes(), len(spans) * across, batch, "predicting", len(finished))
        if job.tallied:  # an interrupted run's counts are lost with it
            rows, fell_back = np.sum(counts, axis=0).tolist()
            _mark(where, fell_back=fell_back, fell_back_of=rows)
    for name in where.files():
        if name.endswith(".partial"):
            (where / name).remove()
    _mark(where, complete=True)
