"""Results streamed into a Zarr array, which a later run can finish.

An output that replaces another is written beside it, in the same folder. Zarr allows two ways to
name a chunk, ``c/0/1`` and ``c.0.1``. The output uses the first, and its replacement the second,
with its metadata in ``replacement.json``. Once that is whole, one write of ``zarr.json`` switches
from the old result to the new, on any storage. The chunks then get their usual names.
"""

import json
import re
import uuid
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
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
    open_array,
    present_chunks,
)
from kfc_dask.io.store.fingerprints import same_model
from kfc_dask.io.store.locations import REQUESTS_AT_ONCE, Location
from kfc_dask.io.store.writers import (
    WRITERS_FILE,
    Writer,
    check_not_nested,
    check_not_read_by,
    sole_writer,
)

Place: TypeAlias = tuple[int, ...]

FORMAT = 3
_CHECKED_A_TASK = 32
_METADATA, _REPLACEMENT = "zarr.json", "replacement.json"
# Zarr itself writes a file under a name that ends in `.partial`, which a killed process leaves.
_OUR_FILE = re.compile(
    r"(zarr(\.json)?|replacement\.json|c([/.]\d+)+|receipts/(new)?[\d.]+)(\.[0-9a-f]+\.partial)?"
)


@dataclass(frozen=True, eq=False)
class Layout:
    """An output or its replacement, as the Zarr ``metadata`` describes it."""

    metadata: dict[str, Any]

    @classmethod
    def new(cls, result: da.Array, origin: dict[str, Any]) -> "Layout":
        """Its ``generation`` tells its chunks from those of an output that was there before."""
        record = {"kind": "output", "format": FORMAT, "complete": False}
        metadata = array_metadata(
            result.shape,
            result.chunksize,
            result.dtype,
            attributes={"kfc_dask": record | {"generation": uuid.uuid4().hex} | origin},
            dimension_names=["row", "column"][: result.ndim],
        )
        return cls(metadata)

    @classmethod
    def read(cls, file: Location) -> "Layout | None":
        """None if the file is not the metadata of an output of ours."""
        metadata = file.read_json()
        record = metadata.get("attributes", {}).get("kfc_dask")
        if not (isinstance(record, dict) and record.get("kind") == "output"):
            return None
        if record["format"] > FORMAT:
            raise ValueError(
                f"The output {file.parent} has the newer format {record['format']}: upgrade."
            )
        return cls(metadata)

    @property
    def record(self) -> dict[str, Any]:
        """What the output says of itself."""
        return self.metadata["attributes"]["kfc_dask"]

    @property
    def separator(self) -> str:
        return self.metadata["chunk_key_encoding"]["configuration"]["separator"]

    @property
    def is_replacement(self) -> bool:
        return self.separator == "."

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    @property
    def places(self) -> list[Place]:
        sizes = zip(self.metadata["shape"], self.chunk_shape, strict=True)
        return list(product(*(range(-(-size // chunk)) for size, chunk in sizes)))

    def chunk_name(self, place: Place) -> str:
        return chunk_name(place, self.separator)

    def receipt_name(self, place: Place) -> str:
        return "receipts/" + "new." * self.is_replacement + ".".join(map(str, place))

    def with_separator(self, separator: str) -> "Layout":
        encoding = {"name": "default", "configuration": {"separator": separator}}
        return Layout(self.metadata | {"chunk_key_encoding": encoding})

    def marked(self, writer: Writer, **changes: Any) -> "Layout":
        """With these changes to its record, which are also written."""
        attributes = self.metadata["attributes"] | {"kfc_dask": self.record | changes}
        changed = Layout(self.metadata | {"attributes": attributes})
        if changed.record != self.record:
            changed.put(writer, _REPLACEMENT if self.is_replacement else _METADATA)
        return changed

    def put(self, writer: Writer, name: str) -> None:
        writer.put(name, json.dumps(self.metadata, indent=2).encode())
        writer.folder.sync()


class Receipt(NamedTuple):
    """``input`` is a hash, and ``fell_back`` counts the rows that the fallback answered."""

    input: str
    rows: int
    fell_back: int


@dataclass(frozen=True)
class Chunks:
    """Writes and checks an output's chunks, each with a receipt."""

    writer: Writer
    layout: Layout

    def write(self, block: np.ndarray, place: Place, hashed: str, fell_back: int) -> Receipt:
        data = encoded_chunk(self.layout.metadata, place, block)
        receipt = Receipt(hashed, len(block), fell_back)
        # The receipt goes first, so that a chunk which is there never has to be made again.
        text = json.dumps(receipt._asdict() | {"chunk": self._seal(data)})
        self.writer.put(self.layout.receipt_name(place), text.encode(), durable=False)
        self.writer.put(self.layout.chunk_name(place), data)
        return receipt

    def adopt(self, output: Layout, places: Iterable[Place]) -> None:
        """Take these intact chunks of the output into its replacement."""
        for place in places:
            receipt = (self.writer.folder / output.receipt_name(place)).read_json()
            receipt["chunk"] = receipt["chunk"].replace(
                output.record["generation"], self.layout.record["generation"]
            )
            name = self.layout.receipt_name(place)
            self.writer.put(name, json.dumps(receipt).encode(), durable=False)
            self.writer.copy(output.chunk_name(place), self.layout.chunk_name(place))

    def _seal(self, data: bytes) -> str:
        return f"{self.layout.record['generation']}-{zlib.crc32(data):08x}"

    def _verified(self, places: Sequence[Place]) -> dict[Place, Receipt]:
        folder, found = self.writer.folder, {}
        for place in places:
            fields = (folder / self.layout.receipt_name(place)).read_json()
            with suppress(TypeError):  # a damaged receipt
                data = (folder / self.layout.chunk_name(place)).read_bytes()
                if fields.pop("chunk", None) == self._seal(data):
                    found[place] = Receipt(**fields)
        return found

    def receipts(self, places: Sequence[Place]) -> dict[Place, Receipt]:
        """The receipts of those chunks that are intact."""
        tasks = [
            dask.delayed(self._verified)(places[start : start + _CHECKED_A_TASK])
            for start in range(0, len(places), _CHECKED_A_TASK)
        ]
        groups = compute(tasks, "checking finished chunks") if tasks else []
        return {place: receipt for group in groups for place, receipt in group.items()}


# What is in a folder.


def read_record(where: Location) -> dict[str, Any] | None:
    """What an output says of itself, or None if there is no output of ours here."""
    layout = Layout.read(where / _METADATA)
    return layout.record if layout else None


def _unfinished_replacement(where: Location) -> Layout | None:
    """One that has not yet taken the output's place."""
    replacement = Layout.read(where / _REPLACEMENT)
    record = read_record(where) or {}
    is_switched = replacement and replacement.record["generation"] == record.get("generation")
    return None if is_switched else replacement


def foreign_files(where: Location) -> list[str]:
    """The files here that no output of ours has."""
    return [n for n in where.files() if not (_OUR_FILE.fullmatch(n) or WRITERS_FILE.fullmatch(n))]


def fallback_counts(record: dict[str, Any]) -> dict[str, int]:
    return {name: record[name] for name in ("fell_back", "fell_back_of") if name in record}


def describe_output(where: Location) -> dict[str, Any]:
    if (layout := Layout.read(where / _METADATA)) is None:
        raise FileNotFoundError(f"There is no output of kfc_dask at {where}.")
    written = len(present_chunks(where, layout.separator))
    chunks = len(layout.places)
    found = {
        "method": layout.record["method"],
        "complete": layout.record["complete"] and written == chunks,
        "chunks_written": written,
        "chunks": chunks,
        "shape": layout.metadata["shape"],
        "dtype": str(open_array(where).dtype),
    }
    if replacement := _unfinished_replacement(where):
        found["replacement_chunks_written"] = len(present_chunks(where, replacement.separator))
        found["replacement_chunks"] = len(replacement.places)
    return found | fallback_counts(layout.record)


def existing_output(where: Location, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """The record of an output here that may be resumed or replaced. Anything else is an error."""
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other: choose one.")
    check_not_nested(where)
    files = [name for name in where.files() if not WRITERS_FILE.fullmatch(name)]
    record, foreign = read_record(where), foreign_files(where)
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


def _difference(record: dict[str, Any], origin: dict[str, Any]) -> str | None:
    """Why an output with this record cannot be resumed by a job of this origin."""
    if "generation" not in record:
        return "by an early release, which kept no receipts of its chunks"
    if not same_model(record["model"], origin["model"]):
        return "with another model"
    names = {"method": "another method", "input": "another input", "arguments": "other arguments"}
    return next((f"with {name}" for key, name in names.items() if record[key] != origin[key]), None)


def resumable(where: Location, origin: dict[str, Any]) -> Layout:
    """What a job of this origin goes on with: an interrupted overwrite, or else the output."""
    layouts = list(filter(None, [_unfinished_replacement(where), Layout.read(where / _METADATA)]))
    for layout in layouts:
        if _difference(layout.record, origin) is None:
            return layout
    raise ValueError(
        f"Cannot resume {where}: it was made {_difference(layouts[0].record, origin)}. "
        "Overwrite it, or choose another path."
    )


# Replacing an output.


def discard_replacement(writer: Writer) -> None:
    folder = writer.folder
    writer.check()
    (folder / _REPLACEMENT).remove_file()
    receipts = [name for name in (folder / "receipts").names() if name.startswith("new.")]
    (folder / "receipts").remove_files(receipts)
    folder.remove_files(chunk_name(place, ".") for place in present_chunks(folder, "."))


def switch_to(writer: Writer, replacement: Layout) -> Layout:
    """Make a whole replacement the output. A kill at any point leaves a whole array.

    Its chunks also keep their names as a replacement, until ``discard_replacement``.
    """
    folder, output = writer.folder, replacement.with_separator("/")
    replacement.put(writer, _METADATA)
    places, old = output.places, present_chunks(folder)
    writer.check()
    if old.isdisjoint(places):  # with other dimensions, a chunk's name may be a folder's
        (folder / "c").remove()
    else:
        folder.remove_files(map(output.chunk_name, old.difference(places)))
    stale = {f"receipts/{name}" for name in (folder / "receipts").names()}
    stale -= {layout.receipt_name(place) for layout in (output, replacement) for place in places}
    folder.remove_files(stale)

    def copy(place: Place) -> None:
        writer.copy(replacement.chunk_name(place), output.chunk_name(place))
        with suppress(FileNotFoundError):  # receipts may not outlast a power cut
            writer.copy(replacement.receipt_name(place), output.receipt_name(place))

    with ThreadPoolExecutor(1 if folder.is_local else REQUESTS_AT_ONCE) as pool:
        list(pool.map(copy, places))
    (folder / "c").sync(below=True)
    output.put(writer, _METADATA)
    return output


def _finish_switch(writer: Writer) -> None:
    """Do what a writer left undone who was killed after its replacement was whole."""
    layout = Layout.read(writer.folder / _METADATA)
    if layout and layout.is_replacement:
        switch_to(writer, layout)
    if not _unfinished_replacement(writer.folder):
        discard_replacement(writer)


# Writing.


def _hashes_at(hashes: Rows | None, places: list[Place]) -> list[str]:
    if hashes is None or not places:
        return [""] * len(places)
    array = hashes.array()
    blocks = sorted({place[0] for place in places})
    found = stream(array, "checking X", [(array.name, block) for block in blocks])
    by_block = dict(zip(blocks, found, strict=True))
    return [by_block[place[0]] for place in places]


def _finished_chunks(chunks: Chunks, hashes: Rows | None) -> dict[Place, Receipt]:
    """Those that are intact and were made from the same input. Damaged ones are removed."""
    writer, layout = chunks.writer, chunks.layout
    present = sorted(present_chunks(writer.folder, layout.separator))
    intact = chunks.receipts(present)
    now = zip(intact.items(), _hashes_at(hashes, list(intact)), strict=True)
    finished = {place: receipt for (place, receipt), hashed in now if receipt.input == hashed}
    # Without a receipt a chunk is damaged, or is left from an output of perhaps another shape.
    writer.check()
    writer.folder.remove_files(layout.chunk_name(place) for place in present if place not in intact)
    if not (intact or layout.is_replacement):
        (writer.folder / "c").remove()
    return finished


@dataclass(frozen=True)
class _Job:
    """A result, and for each block of its rows the hash of the input and the fallback's count."""

    result: da.Array
    hashes: Rows | None = None
    fallbacks: Rows | None = None

    def run(self, writer: Writer, layout: Layout, finished: dict[Place, Receipt]) -> Layout:
        """Write the chunks that are not finished, and mark the array as complete."""
        if len(finished) < len(layout.places):
            layout = layout.marked(writer, complete=False)
        receipts = [*finished.values(), *self._write_missing(Chunks(writer, layout), finished)]
        counts, folder = {}, writer.folder
        if self.fallbacks and (rows := sum(receipt.rows for receipt in receipts)):
            counts = {"fell_back": sum(r.fell_back for r in receipts), "fell_back_of": rows}
        folder.remove_files(name for name in folder.files() if name.endswith(".partial"))
        (folder if layout.is_replacement else folder / "c").sync()
        return layout.marked(writer, complete=True, **counts)

    def _write_missing(self, chunks: Chunks, finished: dict[Place, Receipt]) -> list[Receipt]:
        result, axes = self.result, "ij"[: self.result.ndim]
        operands = [result, axes, ArrayBlockIdDep(result.chunks), axes]
        for item in (self.hashes or "", self.fallbacks or 0):
            operands += (item.array(), "i") if isinstance(item, Rows) else (item, None)
        name = f"write-{uuid.uuid4().hex}"
        writes = da.blockwise(
            chunks.write, axes, *operands, name=name, meta=result, align_arrays=False
        )
        missing = [key for key in keys_of(writes) if key[1:] not in finished]
        return stream(writes, "predicting", missing) if missing else []

    def resume(self, writer: Writer, origin: dict[str, Any]) -> Layout:
        layout = resumable(writer.folder, origin)
        if layout.chunk_shape[1:] != self.result.chunksize[1:]:
            raise ValueError(
                f"Cannot resume {writer.folder} with other chunks than {layout.chunk_shape}."
            )
        finished = _finished_chunks(Chunks(writer, layout), self.hashes)
        chunks = len(layout.places)
        is_whole = layout.record["complete"] and len(present_chunks(writer.folder)) == chunks
        if layout.is_replacement or not is_whole or len(finished) == chunks:
            return self.run(writer, layout, finished)
        # The input of a finished output has changed. That stays until the new result is whole.
        replacement = self._new_replacement(writer, origin)
        Chunks(writer, replacement).adopt(layout, finished)
        return self.run(writer, replacement, finished)

    def _new_replacement(self, writer: Writer, origin: dict[str, Any]) -> Layout:
        discard_replacement(writer)
        layout = Layout.new(self.result, origin).with_separator(".")
        layout.put(writer, _REPLACEMENT)
        return layout

    def write_replacement(self, writer: Writer, origin: dict[str, Any]) -> Layout:
        layout = self._new_replacement(writer, origin)
        try:
            return self.run(writer, layout, {})
        except Exception:
            if not present_chunks(writer.folder, "."):  # there is nothing to resume
                discard_replacement(writer)
            raise


def write_replacement(writer: Writer, result: da.Array, origin: dict[str, Any]) -> Layout:
    """Write a whole result beside the folder's output, which stays as it is until ``switch_to``."""
    return _Job(result).write_replacement(writer, origin)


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

    ``hashes`` has the hash of the input of each block of rows.
    """
    existing_output(where, resume, overwrite)  # not even a lock goes into a stranger's folder
    job = _Job(result, hashes, fallbacks)
    with sole_writer(where) as writer:
        if existing_output(where, resume, overwrite) is None:
            layout = Layout.new(result, origin)
            layout.put(writer, _METADATA)
            job.run(writer, layout, {})
            return
        check_not_read_by(result.dask, where)
        _finish_switch(writer)
        layout = job.resume(writer, origin) if resume else job.write_replacement(writer, origin)
        if layout.is_replacement:
            switch_to(writer, layout)
            discard_replacement(writer)
