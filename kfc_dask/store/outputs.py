"""Results streamed into a Zarr array."""

import re
from collections.abc import Iterator
from typing import Any

from kfc_dask.blocked.execute import compute, keep, stream
from kfc_dask.blocked.graph import Lazy, call
from kfc_dask.blocked.job import Job
from kfc_dask.store.arrays import TASKS_A_BATCH, create_array, open_array, write_chunk
from kfc_dask.store.locations import Location

FORMAT = 1
# Zarr writes a file under a temporary name first, which a killed process leaves behind.
_OUR_FILE = re.compile(r"(zarr(\.json)?|c(/\d+)+)(\.[0-9a-f]+\.partial)?")


def read_record(where: Location) -> dict[str, Any] | None:
    """What an output says of itself, or None if there is no output of ours here."""
    record = (where / "zarr.json").read_json().get("attributes", {}).get("kfc_dask")
    return record if isinstance(record, dict) and record.get("kind") == "output" else None


def check_replaceable(where: Location, overwrite: bool) -> bool:
    """Whether an output stands here that may be replaced. Anything else here is an error."""
    files = where.files()
    if not files:
        return False
    foreign = [name for name in files if not _OUR_FILE.fullmatch(name)]
    if read_record(where) is None or foreign:
        held = f": it holds {foreign[0]!r}" if foreign and foreign[0] else ""
        raise FileExistsError(
            f"{where} exists and is not an output of kfc_dask{held}. It is never overwritten; "
            "choose another path."
        )
    if not overwrite:
        raise FileExistsError(
            f"{where} already holds an output. Pass overwrite=True to replace it."
        )
    return True


def _clear(where: Location) -> None:
    # In this order, whatever an interruption leaves is still ours, and unfinished.
    _mark(where, complete=False)
    (where / "c").remove()
    for name in sorted(where.files(), key="zarr.json".__eq__):
        (where / name).remove()


def _mark(where: Location, **changes: Any) -> None:
    open_array(where, "r+").update_attributes({"kfc_dask": (read_record(where) or {}) | changes})


def write_output(job: Job, where: Location, method: str, overwrite: bool) -> None:
    if check_replaceable(where, overwrite):
        # Input that fails from the start should not cost the old output.
        compute([call(len, job.queries.read(0, job.queries.sizes[0]))], "checking X")
        _clear(where)
    record = {"kind": "output", "format": FORMAT, "method": method, "complete": False}
    create_array(
        where,
        job.shape,
        (job.chunk, *job.columns[:1]),
        job.dtype,
        attributes={"kfc_dask": record},
        dimension_names=["row", "column"][: len(job.shape)],
    )
    spans = list(job.queries.recut(job.chunk).spans())
    across = max(len(job.columns), 1)

    def writes() -> Iterator[Lazy]:
        for i, span in enumerate(spans):
            for j, block in enumerate(job.run(job.queries.read(*span))):
                yield call(write_chunk, block, where, (i, j)[: len(job.shape)])

    keep(job.shipped)
    batch = max(TASKS_A_BATCH // job.tasks_a_block, 8) * across
    stream(writes(), len(spans) * across, batch, "predicting")
    _mark(where, complete=True)
