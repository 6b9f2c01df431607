"""Results streamed into a Zarr array, which a later run can finish."""

import json
import re
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import dask
import dask.array as da
import numpy as np
from dask.layers import ArrayBlockIdDep

from kfc_dask.arrays.execute import compute, keys_of, stream
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.arrays import (
    array_metadata,
    chunk_name,
    encoded_chunk,
    intact_chunks,
    open_array,
    present_chunks,
)
from kfc_dask.io.store.fingerprints import same_model
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.overlap import check_not_nested, check_not_read_by
from kfc_dask.io.store.writers import WRITERS_FILE, Writer, sole_writer

Place: TypeAlias = tuple[int, ...]

_CHECKED_A_TASK = 32


class Receipt(NamedTuple):
    """``input`` is a hash, and ``fell_back`` counts the rows that the fallback answered."""

    input: str
    rows: int
    fell_back: int


def _receipt_name(place: Place) -> str:
    return "receipts/" + ".".join(map(str, place))


@dataclass(frozen=True)
class Chunks:
    """Writes and checks the chunks of the array that the ``zarr.json`` in ``metadata`` describes.

    ``generation`` tells them from those of an output that was here before.
    """

    writer: Writer
    metadata: bytes
    generation: str

    def write(self, block: np.ndarray, place: Place, hashed: str, fell_back: int) -> Receipt:
        data = encoded_chunk(self.metadata, place, block)
        receipt = Receipt(hashed, len(block), fell_back)
        # The receipt goes first, so that a chunk which is there never has to be made again.
        self._put_receipt(place, receipt, data)
        self.writer.put(chunk_name(place), data)
        return receipt

    def _seal(self, data: bytes) -> str:
        return f"{self.generation}-{zlib.crc32(data):08x}"

    def _put_receipt(self, place: Place, receipt: Receipt, data: bytes) -> None:
        text = json.dumps(receipt._asdict() | {"chunk": self._seal(data)})
        self.writer.put(_receipt_name(place), text.encode(), durable=False)

    def _verified(self, places: Sequence[Place]) -> dict[Place, Receipt]:
        folder, found = self.writer.folder, {}
        for place in places:
            fields = (folder / _receipt_name(place)).read_json()
            with suppress(TypeError):  # a damaged receipt
                data = (folder / chunk_name(place)).read_bytes()
                if fields.pop("chunk", None) == self._seal(data):
                    found[place] = Receipt(**fields)
        return found

    def _adopted(self, places: Sequence[Place], hashes: Sequence[str]) -> dict[Place, Receipt]:
        folder, found = self.writer.folder, {}
        intact = intact_chunks(folder, places)
        for place, hashed in zip(places, hashes, strict=True):
            if place in intact:
                found[place] = Receipt(hashed, 0, 0)  # no row of it was counted
                self._put_receipt(place, found[place], (folder / chunk_name(place)).read_bytes())
        return found

    def receipts(self, places: Sequence[Place]) -> dict[Place, Receipt]:
        """The receipts of those chunks that are intact."""
        return _in_groups(self._verified, places)

    def adopt(self, places: Sequence[Place], hashes: Sequence[str]) -> dict[Place, Receipt]:
        """Give receipts to the intact chunks of format 1, which has none."""
        return _in_groups(self._adopted, places, hashes)


def _in_groups(check: Any, *lists: Sequence[Any]) -> dict[Place, Receipt]:
    tasks = [
        dask.delayed(check)(*(items[i : i + _CHECKED_A_TASK] for items in lists))
        for i in range(0, len(lists[0]), _CHECKED_A_TASK)
    ]
    groups = compute(tasks, "checking finished chunks") if tasks else []
    return {place: receipt for group in groups for place, receipt in group.items()}


FORMAT = 2
# Format 1 let Zarr write each file under a temporary name, which a killed process left behind.
_OUR_FILE = re.compile(r"(zarr(\.json)?|c(/\d+)+|receipts/[\d.]+)(\.[0-9a-f]+\.partial)?")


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
    check_not_nested(where)
    files = [name for name in where.files() if not WRITERS_FILE.fullmatch(name)]
    record = read_record(where)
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


def _mark(writer: Writer, **changes: Any) -> None:
    metadata = json.loads((writer.folder / "zarr.json").read_bytes())
    record = metadata["attributes"]["kfc_dask"]
    if (changed := record | changes) != record:
        metadata["attributes"]["kfc_dask"] = changed
        writer.put("zarr.json", json.dumps(metadata, indent=2).encode())
        writer.folder.sync()


def check_same_origin(where: Location, record: dict[str, Any], origin: dict[str, Any]) -> None:
    others = [key for key in ("method", "input", "arguments") if record[key] != origin[key]]
    if not same_model(record["model"], origin["model"]):
        others.insert(0, "model")
    if others:
        what = "other arguments" if others[0] == "arguments" else f"another {others[0]}"
        raise ValueError(
            f"Cannot resume {where}: it was made with {what}. Overwrite it, or choose another path."
        )


def _started(writer: Writer, result: da.Array, origin: dict[str, Any]) -> Chunks:
    """One step turns an old output into the new, unfinished one."""
    generation = uuid.uuid4().hex
    record = {"kind": "output", "format": FORMAT, "complete": False, "generation": generation}
    metadata = array_metadata(
        result.shape,
        result.chunksize,
        result.dtype,
        attributes={"kfc_dask": record | origin},
        dimension_names=["row", "column"][: result.ndim],
    )
    writer.put("zarr.json", metadata)
    writer.folder.sync()
    for name in ("c", "receipts"):
        writer.check()
        (writer.folder / name).remove()
    return Chunks(writer, metadata, generation)


def _hashes_at(hashes: Rows | None, places: list[Place]) -> list[str]:
    if hashes is None or not places:
        return [""] * len(places)
    array, blocks = hashes.array(), sorted({place[0] for place in places})
    found = stream(array, "checking X", [(array.name, block) for block in blocks])
    by_block = dict(zip(blocks, found, strict=True))
    return [by_block[place[0]] for place in places]


def _resumed(
    writer: Writer, record: dict[str, Any], origin: dict[str, Any], hashes: Rows | None
) -> tuple[Chunks, dict[Place, Receipt]]:
    """The output that is there, and its chunks that were made from the same input."""
    where, generation = writer.folder, record.get("generation", uuid.uuid4().hex)
    chunks = Chunks(writer, (where / "zarr.json").read_bytes(), generation)
    present = sorted(present_chunks(where))
    if record["format"] == 1:
        finished = intact = chunks.adopt(present, _hashes_at(hashes, present))
        _mark(writer, format=FORMAT, generation=generation, **origin)
    else:
        intact = chunks.receipts(present)
        now = zip(intact.items(), _hashes_at(hashes, list(intact)), strict=True)
        finished = {place: receipt for (place, receipt), hashed in now if receipt.input == hashed}
    if len(finished) < open_array(where).nchunks:
        _mark(writer, complete=False)
    # Without a receipt a chunk is damaged, or is left from an output of perhaps another shape.
    writer.check()
    for place in set(present) - set(intact) if intact else ():
        (where / chunk_name(place)).remove_file()
    if not intact:
        (where / "c").remove()
    return chunks, finished


def _write_missing(
    chunks: Chunks, result: da.Array, finished: dict[Place, Receipt], *beside: Any
) -> list[Receipt]:
    axes = "ij"[: result.ndim]
    operands = [result, axes, ArrayBlockIdDep(result.chunks), axes]
    for item in beside:
        operands += (item.array(), "i") if isinstance(item, Rows) else (item, None)
    name = f"write-{uuid.uuid4().hex}"
    writes = da.blockwise(chunks.write, axes, *operands, name=name, meta=result, align_arrays=False)
    missing = [key for key in keys_of(writes) if key[1:] not in finished]
    return stream(writes, "predicting", missing) if missing else []


def write_output(
    result: da.Array,
    where: Location,
    origin: dict[str, Any],
    resume: bool,
    overwrite: bool,
    fallbacks: Rows | None = None,
    hashes: Rows | None = None,
) -> None:
    """Write each block as a chunk. ``origin`` has the method, and fingerprints of what it got.

    ``hashes`` has the hash of the input of each block of rows. Whoever resumes checks the origin.
    """
    existing_output(where, resume, overwrite)  # not even a lock goes into a stranger's folder
    with sole_writer(where) as writer:
        record = existing_output(where, resume, overwrite)
        finished: dict[Place, Receipt] = {}
        if record is not None:
            check_not_read_by(result.dask, where)
        if record is not None and resume:
            if (sizes := open_array(where).chunks)[1:] != result.chunksize[1:]:
                raise ValueError(f"Cannot resume {where} with other chunks than {sizes}.")
            chunks, finished = _resumed(writer, record, origin, hashes)
        else:
            if record is not None:
                # Input that fails from the start should not cost the old output.
                first = result.blocks[(0,) * result.ndim]
                compute([first.map_blocks(len, meta=result)], "checking X")
            chunks = _started(writer, result, origin)

        written = _write_missing(chunks, result, finished, hashes or "", fallbacks or 0)
        receipts, counts = [*finished.values(), *written], {}
        if fallbacks and (rows := sum(receipt.rows for receipt in receipts)):
            counts = {"fell_back": sum(r.fell_back for r in receipts), "fell_back_of": rows}
        for name in where.files():
            if name.endswith(".partial"):
                (where / name).remove_file()
        (where / "c").sync()
        _mark(writer, complete=True, **counts)
