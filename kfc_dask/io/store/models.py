"""Saved models: ``model.json`` and the folder of parts that it names.

A save writes a new folder, then replaces ``model.json`` in one step, then removes older parts.
Chunks of tables stay where they are if the new model has them too.
"""

import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from typing import Any

import pandas as pd
from numcodecs import Zstd

from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store import records
from kfc_dask.io.store.arrays import DamagedError, read_rows, write_whole
from kfc_dask.io.store.encoding import Decoder, Encoder
from kfc_dask.io.store.foreign import dump_objects, load_objects
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.records import Piece, are_held, checked_bytes, digest, remember, rows_of
from kfc_dask.io.store.writers import (
    PARTS_FOLDER,
    WRITERS_FILE,
    Writer,
    check_not_nested,
    reachable,
    sole_writer,
    turn_of,
)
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
_PLAIN_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
# An estimator's attribute with a `_Revision` for each folder that it was loaded from or saved to.
# Like other fitted attributes it passes to copies and through updates, and a new fit drops it.
_REVISIONS = "_revisions_"
# And one with the `store` that its file named.
_LOADED_STORE = "_loaded_store_"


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


def _as_scalar(value: Any) -> Any:
    return value if isinstance(value, int | float | str) or pd.isna(value) else str(value)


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
    if hasattr(estimator, "input_schema_"):
        table = estimator.schema_.reset_index().astype(object).map(_as_scalar)
        found["schema"] = json.loads(table.to_json(orient="records", double_precision=15))
    if estimator.smooths():
        found["calibration_rows"] = len(estimator.model_.calibration)
    values = {name.rstrip("_"): getattr(estimator, name, None) for name in SUMMARISED}
    values["classes"] = None if values["classes"] is None else values["classes"].tolist()
    values["cv_score"] = getattr(estimator, "optimization_outputs_", {}).get("score")
    if hasattr(estimator, "neighborhoods_"):
        values |= {name: getattr(estimator, name, None) for name in ("effort", "exposure")}
        values["objective"] = estimator.objective_.name
        values["neighborhoods"] = json.loads(estimator.neighborhoods_.to_json(orient="records"))
        if estimator.metric_kind_ in ("keyed", "none"):  # there is no kernel that these describe
            values |= dict.fromkeys(["bandwidth", "algorithm_reason"])
    plain = {k: v for k, v in values.items() if isinstance(v, str | int | float | list | dict)}
    return Encoder(inline=True)(found | plain)


def _current_classes() -> dict[str, Any]:
    return {name: kind.from_state for name, kind in STORED_CLASSES.items()}


def confined(folder: Location, path: Any) -> Location:
    """A path that a model names, once it is known to lead nowhere but into ``folder``."""
    if not (isinstance(path, str) and _PLAIN_PATH.fullmatch(path)):
        raise DamagedError(f"The model names the path {path!r}, which is outside {folder}.")
    # A file may be a link, as in version control for data. It is only read, and is checksummed.
    place = folder / path
    if place.is_local and not place.is_file() and not place.is_within(folder):
        raise DamagedError(f"The model has the link {place}, which leads outside {folder}.")
    return place


def _pieces(where: Location, layouts: list[dict[str, Any]]) -> list[Piece]:
    for layout in layouts:
        group = confined(where, layout["where"])
        for name in (*layout["files"], *layout["dtypes"]):
            confined(group, name)
    return [Piece.described(where, layout) for layout in layouts]


@dataclass(frozen=True)
class _Revision:
    """What a folder held when an estimator last saw it.

    Models of one ``lineage`` come from one first save there, by updates.
    """

    checksum: str
    lineage: str
    was_loaded: bool


def _lineage(manifest: dict[str, Any]) -> str:
    """The name of the parts folder of the first save."""
    return manifest["contents"].get("lineage", manifest["contents"]["folder"])


def _note_revision(model: Any, where: Location, manifest: dict[str, Any], was_loaded: bool) -> None:
    revision = _Revision(manifest["checksum"], _lineage(manifest), was_loaded)
    setattr(model, _REVISIONS, getattr(model, _REVISIONS, {}) | {where.canonical().url: revision})


def _revision_to_follow(
    model: Any, where: Location, present: dict[str, Any] | None
) -> _Revision | None:
    """The revision that is here, if the model comes from it. Refuses to undo another's work."""
    seen = getattr(model, _REVISIONS, {}).get(where.canonical().url)
    if seen is None or present is None:
        return None
    if seen.checksum == present["checksum"]:
        return seen
    if seen.was_loaded or seen.lineage == _lineage(present):
        raise FileExistsError(
            f"The model at {where} has changed since this one was loaded or saved, and saving "
            "would undo that change. Load it again and repeat your update, or save to another path."
        )
    return None


def own_store(estimator: Any) -> Any:
    """Its ``store``, unless a model's file chose that: no file decides where new rows are put."""
    return None if estimator.store == getattr(estimator, _LOADED_STORE, None) else estimator.store


def _drops(model: Any) -> int:
    """How many of the model's updates have dropped rows."""
    return getattr(model.model_.bookkeeping, "drops", 0)


def _still_read(where: Location, present: dict[str, Any] | None) -> set[str]:
    """The paths of the model here that those who have loaded it go on reading."""
    if present is None:
        return set()
    if present["format"] == FORMAT:
        tables = [_pieces(where, layouts) for layouts in present["contents"]["tables"]]
        held = are_held(list(map(rows_of, tables)))
        return set() if held else {piece.place for pieces in tables for piece in pieces}
    # Without its layout, a model is judged by its size on the disk, where rows are compressed.
    is_large = where.size() > records.LOADED_BYTES / 16
    return set(filter(PARTS_FOLDER.fullmatch, where.names())) if is_large else set()


def _remove_unused(where: Location, old: set[str], used: set[str]) -> None:
    for name in old - used:
        with suppress(OSError):  # a killed save's tasks may still write there; the next tries
            if not any(path.startswith(f"{name}/") for path in used):
                (where / name).remove()
                continue
            for part in (where / name).names():
                if f"{name}/{part}" not in used:
                    (where / name / part).remove()


def _loses_files(rows: Rows, pieces: list[Piece], where: Location, new_folder: str) -> bool:
    """Whether these rows read files of the folder that their saved pieces do not keep."""
    is_rewritten = any(piece.place.startswith(new_folder) for piece in pieces)
    if rows.eager or not is_rewritten:
        return False
    return any(source.is_within(where) for source in set(reachable(rows.source, Location)))


def save_model(model: Any, where: Location) -> None:
    """Save an estimator. If it read files that the save removes, it then reads the new ones."""
    if not is_stored(model):
        raise ValueError(
            f"Cannot save the subclass {type(model).__name__}: load would not know it."
        )
    check_destination(where)
    with turn_of(model):
        encoder = Encoder()
        state = encoder(model)
        objects = dump_objects(encoder.foreign) if encoder.foreign else None
        with sole_writer(where, wait=True) as writer:
            _replace_model(writer, model, state, encoder, objects)


def _replace_model(
    writer: Writer, model: Any, state: Any, encoder: Encoder, objects: bytes | None
) -> None:
    where = writer.folder
    folder = f"parts-{uuid.uuid4().hex}"
    present = None
    spared = set()
    # Listed now, so that the parts of a writer who takes over later are not among them.
    old = set(filter(_LEFTOVER.fullmatch, where.names()))
    with suppress(FileNotFoundError, ValueError):  # a damaged model is replaced as a whole
        present = read_manifest(where)
        spared = _still_read(where, present)
    followed = _revision_to_follow(model, where, present)
    # A large model that is being served outlives one save, but rows that were dropped do not.
    if present and _drops(model) > (present["contents"].get("drops", 0) if followed else 0):
        spared = set()

    tables, files = _write_parts(writer, where / folder, encoder, objects)
    contents = {
        "folder": folder,
        "lineage": followed.lineage if followed else folder,
        "drops": _drops(model),
        "files": files,
        "tables": [[piece.layout for piece in pieces] for pieces in tables],
        "summary": _summary(model),
        "model": state,
    }
    manifest = {
        "kind": "kfc_dask model",
        "format": FORMAT,
        "versions": {name: version(name) for name in _LIBRARIES},
        "checksum": _checksum(contents),
        "contents": contents,
    }
    writer.put(_MANIFEST, json.dumps(manifest, indent=1, allow_nan=False).encode())
    _note_revision(model, where, manifest, was_loaded=bool(followed and followed.was_loaded))
    where.sync()

    all_pieces = [piece for pieces in tables for piece in pieces]
    _remove_unused(where, old, spared | {piece.place for piece in all_pieces})
    records.remove_other_chunks(all_pieces)
    tables = [[piece.stamped() for piece in pieces] for pieces in tables]
    saved = list(zip(encoder.tables, tables, strict=True))
    for rows, pieces in saved:
        remember(rows, pieces)
    if any(_loses_files(rows, pieces, where, folder) for rows, pieces in saved):
        stored: dict[str, Any] = {
            "table": _opened(tables).__getitem__,
            "zarr": encoder.arrays.__getitem__,
            "bytes": encoder.blobs.__getitem__,
            "skops": encoder.foreign.__getitem__,
        }
        reopened = Decoder(_current_classes(), stored)(state)
        for name in (_REVISIONS, _LOADED_STORE):
            setattr(reopened, name, getattr(model, name, None))
        model.take_over(reopened)


def _write_parts(
    writer: Writer, parts: Location, encoder: Encoder, objects: bytes | None
) -> tuple[list[list[Piece]], dict[str, str]]:
    """Gives each table's pieces, and the checksums of the files that do not carry their own."""
    groups = (parts / f"table-{i}.zarr" for i in count())
    try:
        tables = [
            records.save_table(rows, writer.folder, groups.__next__) for rows in encoder.tables
        ]
        for i, array in enumerate(encoder.arrays):
            write_whole(array, parts / f"array-{i}.zarr")
        for i, blob in enumerate(encoder.blobs):
            (parts / f"bytes-{i}.zst").write_bytes(Zstd().encode(blob) if blob else blob)
        if objects is not None:
            (parts / _OBJECTS).write_bytes(objects)
        names = (name for name in parts.files() if not name.startswith("table-"))
        unchecked = [name for name in names if name.endswith(("zarr.json", ".zst", _OBJECTS))]
        files = {name: digest((parts / name).read_bytes()) for name in unchecked}
        if parts.names():
            parts.sync(below=True)
        writer.folder.sync()
    except Exception:
        with suppress(OSError):
            parts.remove()
        writer.check()
        raise
    return tables, files


def _opened(tables: list[list[Piece]]) -> list[Rows]:
    opened = list(map(rows_of, tables))
    if are_held(opened):
        opened = list(map(records.held_if_small, opened))
    return list(map(remember, opened, tables))


def open_tables(where: Location, tables: list[list[dict[str, Any]]]) -> list[Rows]:
    """The tables that ``model.json`` lists, checked. Small ones are read into memory."""
    return _opened([[piece.checked() for piece in _pieces(where, each)] for each in tables])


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
    tables: list[Any] | None = None,
    classes: Mapping[str, Callable[[dict[str, Any]], Any]] | None = None,
    renamed: Callable[[str, str], tuple[str, str]] | None = None,
) -> Any:
    """An older format brings its own ``tables``, ``classes``, and ``renamed`` for skops's types."""
    another = _is_another_scikit_learn(manifest["versions"]["scikit-learn"])
    contents = manifest["contents"]
    parts = confined(where, contents["folder"])
    files = {
        name: checked_bytes(confined(parts, name), checksum)
        for name, checksum in contents["files"].items()
    }
    objects = load_objects(files[_OBJECTS], trusted, another, renamed) if _OBJECTS in files else []
    tables = open_tables(where, contents["tables"]) if tables is None else tables

    def blob(index: int) -> bytes:
        data = files[f"bytes-{index}.zst"]
        return bytes(Zstd().decode(data)) if data else data

    stored: dict[str, Any] = {
        "table": tables.__getitem__,
        "zarr": lambda index: read_rows(confined(parts, f"array-{index}.zarr")),
        "bytes": blob,
        "skops": objects.__getitem__,
    }
    model = Decoder(classes or _current_classes(), stored)(contents["model"])
    _note_revision(model, where, manifest, was_loaded=True)
    setattr(model, _LOADED_STORE, getattr(model, "store", None))
    return model
