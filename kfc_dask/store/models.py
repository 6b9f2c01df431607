"""Saved models: ``model.json`` and the folder of parts that it names.

A save writes a new folder, then replaces ``model.json`` in one step, then removes older folders.
"""

import hashlib
import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from kfc_dask.arrays.rows import Rows
from kfc_dask.state import STORED_CLASSES, is_stored
from kfc_dask.store.arrays import DamagedError, read_rows, write_whole
from kfc_dask.store.encoding import Decoder, Encoder
from kfc_dask.store.foreign import dump_objects, load_objects
from kfc_dask.store.locations import Location
from kfc_dask.store.records import StoredRecords

FORMAT = 2

# The attributes that `kfc-dask inspect` shows without loading the model.
SUMMARISED = (
    "random_state",
    "classes_",
    "train_rows_",
    "bandwidth_",
    "alpha_",
    "beta_",
    "algorithm_",
    "algorithm_reason_",
    "approximation_error_",
)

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
    return getattr(rows.source, "where", where).url.startswith(f"{where}/")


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

    folder = f"parts-{uuid.uuid4().hex}"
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
            "summary": _summary(model),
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
    for name in filter(_LEFTOVER.fullmatch, old):
        (where / name).remove()
    if not any(_is_stored_in(rows, where) for rows in encoder.tables):
        return None
    lists: dict[str, list[Any]] = {
        "table": [t.rows() for t in tables],
        "zarr": encoder.arrays,
        "skops": encoder.foreign,
    }
    return Decoder(_current_classes(), {k: items.__getitem__ for k, items in lists.items()})(state)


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
    return table.rows()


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
