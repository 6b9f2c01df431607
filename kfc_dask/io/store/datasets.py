"""Named columns as a Zarr group that ``xarray.open_zarr`` opens.

The group's ``zarr.json`` holds the metadata of all its arrays, and readers go by that. So one write
of it switches every column from the old dataset to the new.
"""

import json
from collections.abc import Mapping
from typing import Any

from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.outputs import (
    FORMAT,
    Layout,
    discard_replacement,
    foreign_files,
    switch_to,
    write_replacement,
)
from kfc_dask.io.store.writers import WRITERS_FILE, Writer, check_not_nested, sole_writer


def read_dataset_record(where: Location) -> dict[str, Any] | None:
    record = (where / "zarr.json").read_json().get("attributes", {}).get("kfc_dask")
    return record if isinstance(record, dict) and record.get("kind") == "dataset" else None


def existing_dataset(where: Location) -> dict[str, Any] | None:
    """The record of a dataset here that holds only what was written. Anything else is an error."""
    check_not_nested(where)
    record = read_dataset_record(where)
    ours = {"zarr.json", *(_own_folders(record) if record else ())}
    files = [name for name in where.files() if not name.endswith(".partial")]
    names = {name.split("/")[0] for name in files if not WRITERS_FILE.fullmatch(name)}
    is_foreign = record is None or names - ours
    if names and (is_foreign or any(foreign_files(where / name) for name in names - {"zarr.json"})):
        raise FileExistsError(
            f"{where} exists and is not a dataset of kfc_dask. It is never overwritten; choose "
            "another path."
        )
    return record


def _own_folders(record: dict[str, Any]) -> list[str]:
    """Its columns, and those of another dataset that are being written or removed."""
    return sorted({*record["columns"], *record.get("others", ())})


def array_name(column: str) -> str:
    return column.replace("/", "_").replace("\\", "_").lstrip("._") or "column"


def _arrays(where: Location) -> dict[str, Layout]:
    """The columns as the group's readers see them."""
    listed = (where / "zarr.json").read_json().get("consolidated_metadata") or {}
    found = listed.get("metadata", {})
    return {name: Layout(found[name]) for name in where.names() if name in found}


def _put_group(writer: Writer, arrays: dict[str, Layout], record: dict[str, Any]) -> None:
    metadata = {name: layout.metadata for name, layout in arrays.items()}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {"kfc_dask": record | {"kind": "dataset", "format": FORMAT}},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": metadata},
    }
    writer.put("zarr.json", json.dumps(group).encode())
    writer.folder.sync()


def _finish_switch(writer: Writer, record: dict[str, Any]) -> None:
    """Give the columns' chunks their usual names, and remove what no column needs."""
    where, arrays = writer.folder, _arrays(writer.folder)
    for name in set(where.names()) & set(record.get("others", ())) - set(record["columns"]):
        writer.check()
        (where / name).remove()
    for name, layout in arrays.items():
        if layout.is_replacement:
            with sole_writer(where / name) as column:
                arrays[name] = switch_to(column, layout)
    _put_group(writer, arrays, record | {"others": []})
    for name in arrays:
        with sole_writer(where / name) as column:
            discard_replacement(column)


def write_dataset(columns: Mapping[str, Rows], where: Location, origin: dict[str, Any]) -> None:
    """An array along ``row`` for each column. An older dataset stays until all are whole."""
    existing_dataset(where)  # not even a lock goes into a stranger's folder
    with sole_writer(where) as writer:
        old = existing_dataset(where) or {"complete": False, "columns": []}
        _finish_switch(writer, old)
        _put_group(writer, _arrays(where), old | {"others": list(columns)})
        arrays = {}
        for name, rows in columns.items():
            with sole_writer(where / name) as column:
                result = rows.recut(max(rows.sizes)).to_dask()
                arrays[name] = write_replacement(column, result, origin)
        new = {"complete": True, "columns": list(columns), "others": old["columns"]}
        _put_group(writer, arrays, new)
        _finish_switch(writer, new)
