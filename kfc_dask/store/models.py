"""Saved models: ``model.json`` and the folder of parts that it names.

A save writes a new folder, then replaces ``model.json`` in one step, then removes older folders.
"""

import hashlib
import json
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

from kfc_dask.blocked.calibration import rows_of
from kfc_dask.store.arrays import DamagedError, StoredTable, read_whole, write_whole
from kfc_dask.store.encoding import Decoder, Encoder, is_ours
from kfc_dask.store.foreign import dump_objects, load_objects
from kfc_dask.store.locations import Location

FORMAT = 1
_MANIFEST, _OBJECTS = "model.json", "objects.skops"
_LEFTOVER = re.compile(r"parts-[0-9a-f]{32}|model\.json\.[0-9a-f]{32}\.partial")
_LIBRARIES = ("kfc-dask", "scikit-learn", "skops", "numpy", "zarr", "dask")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(contents: Any) -> str:
    return _digest(json.dumps(contents, sort_keys=True).encode())


def holds_model(where: Location) -> bool:
    return (where / _MANIFEST).is_file()


def read_manifest(where: Location) -> dict[str, Any]:
    if not holds_model(where):
        raise FileNotFoundError(f"There is no saved model at {where}: {_MANIFEST} is missing.")
    manifest = (where / _MANIFEST).read_json()
    if manifest.get("kind") == "kfc_dask model" and manifest.get("format", 0) > FORMAT:
        raise ValueError(
            f"The model at {where} has format {manifest['format']}, and this kfc_dask reads up to "
            f"format {FORMAT}. Upgrade kfc_dask."
        )
    if manifest.get("checksum") != _checksum(manifest.get("contents")):
        raise DamagedError(f"{where / _MANIFEST} is damaged, or not from kfc_dask.")
    return manifest


def check_destination(where: Location) -> None:
    """A model goes into a new or empty folder, or over another model."""
    if (where / _MANIFEST).read_json().get("kind") == "kfc_dask model":
        return
    for name in where.files():
        if not _LEFTOVER.fullmatch(name.split("/")[0]):
            raise FileExistsError(
                f"{where} exists and is not a saved model. It is never overwritten; "
                "choose another path."
            )


def save_model(model: Any, where: Location) -> None:
    if not is_ours(model):
        raise ValueError(
            f"Cannot save the subclass {type(model).__name__}: load would not know it."
        )
    check_destination(where)
    encoder = Encoder()
    state = encoder(model)
    objects = dump_objects(encoder.foreign) if encoder.foreign else None

    folder = f"parts-{uuid.uuid4().hex}"
    parts = where / folder
    try:
        tables = [
            StoredTable.write(rows_of(getattr(*place)), parts / f"table-{i}.zarr", "saving")
            for i, place in enumerate(encoder.tables)
        ]
        for i, array in enumerate(encoder.arrays):
            write_whole(array, parts / f"array-{i}.zarr")
        if objects is not None:
            (parts / _OBJECTS).write_bytes(objects)
        unchecked = [name for name in parts.files() if name.endswith(("zarr.json", _OBJECTS))]
        contents = {
            "folder": folder,
            "files": {name: _digest((parts / name).read_bytes()) for name in unchecked},
            "tables": [{"shape": table.shape, "chunk": table.chunk} for table in tables],
            "model": state,
        }
    except Exception:
        parts.remove()
        raise
    manifest = {
        "kind": "kfc_dask model",
        "format": FORMAT,
        "versions": {name: version(name) for name in _LIBRARIES},
        "checksum": _checksum(contents),
        "contents": contents,
    }
    (where / _MANIFEST).write_bytes(json.dumps(manifest, indent=1, allow_nan=False).encode())

    old = {name.split("/")[0] for name in where.files()} - {folder}
    removed = [where / name for name in old if _LEFTOVER.fullmatch(name)]
    for (owner, name), table in zip(encoder.tables, tables, strict=True):
        source = getattr(owner, name)
        if isinstance(source, StoredTable) and source.where.parent.name in old:
            setattr(owner, name, table)  # it was loaded from here, and its rows have moved
    for leftover in removed:
        leftover.remove()


def _is_another_scikit_learn(recorded: str) -> bool:
    """Warns if so."""
    running = version("scikit-learn")
    another = recorded.split(".")[:2] != running.split(".")[:2]
    if another:
        warnings.warn(
            f"The model was saved with scikit-learn {recorded} and is loaded with {running}. "
            "Its base estimators may answer differently.",
            stacklevel=4,
        )
    return another


def _checked_bytes(file: Location, digest: str) -> bytes:
    if not file.is_file():
        raise DamagedError(f"The file {file} is missing.")
    data = file.read_bytes()
    if _digest(data) != digest:
        raise DamagedError(f"The file {file} is damaged: its checksum does not match.")
    return data


def load_model(where: Location, classes: Mapping[str, type], trusted: Iterable[Any]) -> Any:
    manifest = read_manifest(where)
    another = _is_another_scikit_learn(manifest["versions"]["scikit-learn"])
    contents = manifest["contents"]
    parts = where / contents["folder"]
    files = {name: _checked_bytes(parts / name, sha) for name, sha in contents["files"].items()}
    objects = load_objects(files[_OBJECTS], trusted, another) if _OBJECTS in files else []

    def table(i: int) -> StoredTable:
        layout = contents["tables"][i]
        stored = StoredTable(parts / f"table-{i}.zarr", tuple(layout["shape"]), layout["chunk"])
        stored.check_present()
        return stored

    def array(i: int) -> Any:
        return read_whole(parts / f"array-{i}.zarr")

    stored: dict[str, Any] = {"table": table, "zarr": array, "skops": objects.__getitem__}
    return Decoder(classes, stored)(contents["model"])
