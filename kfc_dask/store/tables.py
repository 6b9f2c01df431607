"""A saved model's tables of rows. One that a save finds unchanged in its folder stays there."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kfc_dask.arrays.rows import Rows
from kfc_dask.store.arrays import DamagedError
from kfc_dask.store.locations import Location
from kfc_dask.store.records import StoredRecords, held_if_small, is_small

# A model's tables are held in memory together or not at all, up to this many small ones' size.
_HELD_TABLES = 3


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checked_bytes(file: Location, expected: str) -> bytes:
    if not file.is_file():
        raise DamagedError(f"The file {file} is missing.")
    data = file.read_bytes()
    if digest(data) != expected:
        raise DamagedError(f"The file {file} is damaged: its checksum does not match.")
    return data


@dataclass(frozen=True)
class SavedTable:
    """``layout`` is its entry in ``model.json``, and ``version`` changes with any of its files."""

    records: StoredRecords
    layout: dict[str, Any]
    version: str

    @classmethod
    def write(cls, rows: Rows, where: Location) -> "SavedTable":
        records = StoredRecords.write(rows, where, "saving")
        names = ["zarr.json", *(f"{name}/zarr.json" for name in records.dtypes)]
        files = {name: digest((where / name).read_bytes()) for name in names}
        place = f"{where.parent.name}/{where.name}"
        return cls(records, asdict(records) | {"where": place, "files": files}, where.version())

    @classmethod
    def open(cls, model: Location, layout: dict[str, Any]) -> "SavedTable":
        where = model / layout["where"]
        version, fields = where.version(), dict(layout, where=where)
        for name, expected in fields.pop("files").items():
            checked_bytes(where / name, expected)
        (records := StoredRecords(**fields)).check_present()
        return cls(records, layout, version)

    def rows(self, held: bool) -> Rows:
        rows = self.records.rows()
        return self.stands_for(held_if_small(rows) if held else rows)

    def stands_for(self, rows: Rows) -> Rows:
        _SAVED[rows] = self
        return rows


# Rows never change, so each can remember where it was last saved or loaded from.
_SAVED: WeakKeyDictionary[Rows, SavedTable] = WeakKeyDictionary()


def saved_in(rows: Rows, model: Location, layouts: list[dict[str, Any]]) -> SavedTable | None:
    """The table with these rows among those of the ``model``, if no file of it has changed."""
    table = _SAVED.get(rows)
    if table is None or table.layout not in layouts:
        return None
    here = model / table.layout["where"]
    return (
        table
        if here.is_within(table.records.where) and table.records.where.version() == table.version
        else None
    )


def are_held(layouts: list[dict[str, Any]]) -> bool:
    """Whether a loaded model has these tables in its memory, and so needs their files no more."""
    shapes = [
        # Format 1 has three more columns beside the points.
        (each["shape"][0], each["shape"][1] - 3)
        if "shape" in each
        else (
            each["length"],
            each["widths"]["points"] * np.dtype(each["dtypes"]["points"]).itemsize // 8,
        )
        for each in layouts
    ]
    rows, widest = sum(length for length, _ in shapes), max((w for _, w in shapes), default=0)
    return all(is_small(*shape) for shape in shapes) and is_small(rows // _HELD_TABLES, widest)
