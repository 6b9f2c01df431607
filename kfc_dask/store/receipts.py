"""An output's chunks, each with a receipt that says which input it was made from."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import dask
import numpy as np

from kfc_dask.arrays.execute import compute
from kfc_dask.store.arrays import chunk_name, encoded_chunk, intact_chunks
from kfc_dask.store.writers import Writer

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
