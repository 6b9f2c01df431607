"""Saved models: ``model.json`` and the folder of parts that it names.

A save writes a new folder, then replaces ``model.json`` in one step, then removes older parts.
Tables stay where they are if the new model has them too, or if loaded models still read them.
"""

import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.arrays import DamagedError, read_rows, write_whole
from kfc_dask.io.store.encoding import Decoder, Encoder
from kfc_dask.io.store.foreign import dump_objects, load_objects
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.overlap import PARTS_FOLDER, check_not_nested
from kfc_dask.io.store.records import SavedTable, are_held, checked_bytes, digest, saved_in
from kfc_dask.io.store.writers import WRITERS_FILE, Writer, sole_writer
from kfc_dask.state import STORED_CLASSES, is_stored

FORMAT = 3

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


def _checksum(contents: Any) -> str:
    return digest(json.dumps(contents, sort_keys=True).encode())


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
        found |= {
            f"{role}_column": name for role, name in (estimator.preprocessing_.roles or {}).items()
        }
        found["log_offset"] = estimator.preprocessing_.log_offset
        found = {name: value for name, value in found.items() if value is not None}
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


def _tables_here(where: Location) -> tuple[list[dict[str, Any]], set[str]]:
    """The tables of the model that is here, and the paths that loaded models still read."""
    try:
        contents = read_manifest(where)["contents"]
    except (FileNotFoundError, ValueError):
        return [], set()
    layouts = contents["tables"]
    in_use = {each.get("where", contents["folder"]) for each in layouts}
    return layouts, set() if are_held(layouts) else in_use


def _remove_unused(where: Location, old: set[str], used: set[str]) -> None:
    for name in old - used:
        with suppress(OSError):  # a killed save's tasks may still write there; the next tries
            if not any(path.startswith(f"{name}/") for path in used):
                (where / name).remove()
                continue
            for part in (where / name).names():
                if f"{name}/{part}" not in used:
                    (where / name / part).remove()


def save_model(model: Any, where: Location) -> Any:
    """Save, and if the model's rows were in files that are replaced, give it anew."""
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
        old, (layouts, in_use) = (
            set(filter(_LEFTOVER.fullmatch, where.names())),
            _tables_here(where),
        )
        staying = [saved_in(rows, where, layouts) for rows in encoder.tables]
        pairs = zip(encoder.tables, staying, strict=True)
        is_moved = any(_is_stored_in(rows, where) and not table for rows, table in pairs)
        tables = _write_model(writer, encoder, staying, objects, _summary(model), state)
        _remove_unused(where, old, in_use | {table.layout["where"] for table in tables})
        if not is_moved:
            for table, rows in zip(tables, encoder.tables, strict=True):
                table.stands_for(rows)
            return None
        held = are_held([table.layout for table in tables])
        lists: dict[str, list[Any]] = {
            "table": [table.rows(held) for table in tables],
            "zarr": encoder.arrays,
            "skops": encoder.foreign,
        }
    return Decoder(_current_classes(), {k: items.__getitem__ for k, items in lists.items()})(state)


def _write_model(
    writer: Writer,
    encoder: Encoder,
    staying: list[SavedTable | None],
    objects: bytes | None,
    summary: Any,
    state: Any,
) -> list[SavedTable]:
    where, folder = writer.folder, f"parts-{uuid.uuid4().hex}"
    parts = where / folder
    try:
        tables = [
            staying[i] or SavedTable.write(rows, parts / f"table-{i}.zarr")
            for i, rows in enumerate(encoder.tables)
        ]
        for i, array in enumerate(encoder.arrays):
            write_whole(array, parts / f"array-{i}.zarr")
        if objects is not None:
            (parts / _OBJECTS).write_bytes(objects)
        files = (name for name in parts.files() if not name.startswith("table-"))
        unchecked = [name for name in files if name.endswith(("zarr.json", _OBJECTS))]
        contents = {
            "folder": folder,
            "files": {name: digest((parts / name).read_bytes()) for name in unchecked},
            "tables": [table.layout for table in tables],
            "summary": summary,
            "model": state,
        }
        if parts.names():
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


def load_model(
    where: Location,
    manifest: dict[str, Any],
    trusted: Iterable[Any],
    classes: dict[str, Any] | None = None,
    open_table: Callable[[Location, int, dict[str, Any]], Any] | None = None,
) -> Any:
    """An older format brings its own ``classes`` and ``open_table``."""
    another = _is_another_scikit_learn(manifest["versions"]["scikit-learn"])
    contents = manifest["contents"]
    parts = where / contents["folder"]
    files = {name: checked_bytes(parts / name, sha) for name, sha in contents["files"].items()}
    objects = load_objects(files[_OBJECTS], trusted, another) if _OBJECTS in files else []
    layouts, held = contents["tables"], are_held(contents["tables"])

    def table(index: int) -> Any:
        if open_table:
            return open_table(parts, index, layouts[index])
        return SavedTable.open(where, layouts[index]).rows(held)

    stored: dict[str, Any] = {
        "table": table,
        "zarr": lambda i: read_rows(parts / f"array-{i}.zarr"),
        "skops": objects.__getitem__,
    }
    return Decoder(classes or _current_classes(), stored)(contents["model"])
