"""Named columns as a Zarr group that ``xarray.open_zarr`` opens."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import zarr

from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.outputs import FORMAT, existing_output, write_output
from kfc_dask.io.store.overlap import check_not_nested


def read_dataset_record(where: Location) -> dict[str, Any] | None:
    record = (where / "zarr.json").read_json().get("attributes", {}).get("kfc_dask")
    return record if isinstance(record, dict) and record.get("kind") == "dataset" else None


def existing_dataset(where: Location) -> dict[str, Any] | None:
    """The record of a dataset here that holds only what was written. Anything else is an error."""
    check_not_nested(where)
    record = read_dataset_record(where)
    ours = {"zarr.json", *(record["columns"] if record else ())}
    names = {name.split("/")[0] for name in where.files() if not name.endswith(".partial")}
    if names and (record is None or names - ours):
        raise FileExistsError(
            f"{where} exists and is not a dataset of kfc_dask. It is never overwritten; choose "
            "another path."
        )
    for name in names - {"zarr.json"}:
        existing_output(where / name, False, True)
    return record


def _mark(where: Location, columns: list[str], complete: bool) -> None:
    record = {"kind": "dataset", "format": FORMAT, "complete": complete, "columns": columns}
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"kfc_dask": record}}
    (where / "zarr.json").write_bytes(json.dumps(group).encode())


def array_name(column: str) -> str:
    return column.replace("/", "_").replace("\\", "_").lstrip("._") or "column"


def write_dataset(columns: Mapping[str, Rows], where: Location, origin: dict[str, Any]) -> None:
    """An array along ``row`` for each column. The group's record says when it is whole."""
    old = (existing_dataset(where) or {}).get("columns", [])
    _mark(where, sorted({*old, *columns}), False)
    for name in old:
        (where / name).remove()
    for name, rows in columns.items():
        write_output(rows.recut(max(rows.sizes)).to_dask(), where / name, origin, False, True)
    _mark(where, list(columns), True)
    with warnings.catch_warnings(action="ignore"):  # Zarr 3 has not yet made this a standard
        zarr.consolidate_metadata(where.url)
