"""Saved models: ``model.json`` and the folder of parts that it names.

A save writes a new folder, then replaces ``model.json`` in one step, then removes older folders.
The previous folder stays if loaded models still read from it.
"""

import hashlib
import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from kfc_dask.arrays.rows import Rows
from kfc_dask.state import STORED_CLASSES, is_stored
from kfc_dask.store.arrays import DamagedError, read_rows, write_whole
from kfc_dask.store.encoding import Decoder, Encoder
from kfc_dask.store.foreign import dump_objects, load_objects
from kfc_dask.store.locations import Location
from kfc_dask.store.overlap import PARTS_FOLDER, check_not_nested
from kfc_dask.store.records import StoredRecords, held_if_small, is_small
from kfc_dask.store.writers import WRITERS_FILE, Writer, sole_writer

FORMAT = 2

# The attributes that `kfc-dask inspect` shows without loading the model.
SUMMARISED = (
    "random_state",
    "classes_",
    "train_rows_",
    "bandwidth_",
    "alpha_",
    "beta_",
    "metric_kind_",
    "algorithm_",
    "algorithm_reason_",
    "approximation_error_",
)

_MANIFEST, _OBJECTS = "model.json", "objects.skops"
_LEFTOVER = re.compile(rf"{PARTS_FOLDER.pattern}|model\.json\.[0-9a-f]{{32}}\.partial")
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


def _is_ours(where: Location) -> bool:
    return (where / _MANIFEST).read_json().get("kind") == "kfc_dask model"


def check_destination(where: Location) -> None:
    """A model goes into a new or empty folder, or over another model."""
    check_not_nested(where)
    if _is_ours(where):
        return
    for name in {name.split("/")[0] for name in where.files()}:
        # Another save may have finished since the first look.
        if not (_LEFTOVER.fullmatch(name) or WRITERS_FILE.fullmatch(name) or _is_ours(where)):
            raise FileExistsError(
                f"{where} exists and is not a saved model. It is never overwritten; "
                "choose another path."
            )


def _summary(estimator: Any) -> dict[str, Any]:
    found = {}
    if hasattr(estimator, "preprocessing_"):
        found = {
            "target": estimator.preprocessing_.target,
            "features": estimator.preprocessing_.columns,
        }
    if estimator.smooths():
        found["calibration_rows"] = len(estimator.model_.smoother.calibration)
    values = {name.rstrip("_"): getattr(estimator, name, None) for name in SUMMARISED}
    values["classes"] = None if values["classes"] is None else values["classes"].tolist()
    values["cv_score"] = getattr(estimator, "optimization_outputs_", {}).get("score")
    plain = {k: v for k, v in values.items() if isinstance(v, str | int | float | list | dict)}
    return Encoder()(found | plain)


def _current_classes() -> dict[str, Any]:
    return {name: kind.from_state for name, kind in STORED_CLASSES.items()}


def _is_stored_in(rows: Rows, where: Location) -> bool:
    return hasattr(rows.source, "where") and rows.source.where.is_within(where)


def _folder_in_use(where: Location) -> str | None:
    """The parts of the model here, if they are too large for a loaded model to hold."""
    try:
        contents = read_manifest(where)["contents"]
    except (FileNotFoundError, ValueError):
        return None
    for table in contents["tables"]:
        if "shape" in table:  # format 1 has three more columns beside the points
            length, width = table["shape"][0], table["shape"][1] - 3
        else:
            length, width = table["length"], table["widths"]["points"]
        if not is_small(length, width):
            return contents["folder"]
    return None


def save_model(model: Any, where: Location) -> Any:
    """Save, and if the model's rows were in the directory that is replaced, give it anew."""
    if not is_stored(model):
        raise ValueError(
            f"Cannot save the subclass {type(model).__name__}: load would not know it."
        )
    check_destination(where)
    encoder = Encoder()
    state = encoder(model)
    objects = dump_objects(encoder.foreign) if encoder.foreign else None

    with sole_writer(where, wait=True) as writer:
        # Listed now, so that the parts of a writer who takes over later are not among them.
        old = set(filter(_LEFTOVER.fullmatch, where.names())) - {_folder_in_use(where)}
        is_moved = any(_is_stored_in(rows, where) for rows in encoder.tables)
        tables = _write_model(writer, encoder, objects, _summary(model), state)
        for name in old:
            with suppress(OSError):  # a killed save's tasks may still write there; the next tries
                (where / name).remove()
        if not is_moved:
            return None
        lists: dict[str, list[Any]] = {
            "table": [held_if_small(table.rows()) for table in tables],
            "zarr": encoder.arrays,
            "skops": encoder.foreign,
        }
    return Decoder(_current_classes(), {k: items.__getitem__ for k, items in lists.items()})(state)


def _write_model(
    writer: Writer, encoder: Encoder, objects: bytes | None, summary: Any, state: Any
) -> list[StoredRecords]:
    where, folder = writer.folder, f"parts-{uuid.uuid4().hex}"
    parts = where / folder
    try:
        tables = [
            StoredRecords.write(rows, parts / f"table-{i}.zarr", "saving")
            for i, rows in enumerate(encoder.tables)
        ]
        for i, array in enumerate(encoder.arrays):
            write_whole(array, parts / f"array-{i}.zarr")
        if objects is not None:
            (parts / _OBJECTS).write_bytes(objects)
        unchecked = [name for name in parts.files() if name.endswith(("zarr.json", _OBJECTS))]
        contents = {
            "folder": folder,
            "files": {name: _digest((parts / name).read_bytes()) for name in unchecked},
            "tables": [asdict(table) | {"where": table.where.name} for table in tables],
            "summary": summary,
            "model": state,
        }
        parts.sync(below=True)
        where.sync()
    except Exception:
        with suppress(OSError):
            parts.remove()
        writer.check()
        raise
    manifest = {
        "kind": "kfc_dask model",
        "format": FORMAT,
        "versions": {name: version(name) for name in _LIBRARIES},
        "checksum": _checksum(contents),
        "contents": contents,
    }
    writer.put(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
    where.sync()
    return tables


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


def _open_table(parts: Location, index: int, layout: dict[str, Any]) -> Rows:
    table = StoredRecords(**layout | {"where": parts / layout["where"]})
    table.check_present()
    return held_if_small(table.rows())


def load_model(
    where: Location,
    manifest: dict[str, Any],
    trusted: Iterable[Any],
    classes: dict[str, Any] | None = None,
    open_table: Callable[[Location, int, dict[str, Any]], Any] = _open_table,
) -> Any:
    """An older format brings its own ``classes`` and ``open_table``."""
    another = _is_another_scikit_learn(manifest["versions"]["scikit-learn"])
    contents = manifest["contents"]
    parts = where / contents["folder"]
    files = {name: _checked_bytes(parts / name, sha) for name, sha in contents["files"].items()}
    objects = load_objects(files[_OBJECTS], trusted, another) if _OBJECTS in files else []
    stored: dict[str, Any] = {
        "table": lambda i: open_table(parts, i, contents["tables"][i]),
        "zarr": lambda i: read_rows(parts / f"array-{i}.zarr"),
        "skops": objects.__getitem__,
    }
    return Decoder(classes or _current_classes(), stored)(contents["model"])
