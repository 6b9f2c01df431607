"""The files that a path, a folder or a glob stands for, and whether an output is among them."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
from fsspec.utils import glob_translate, infer_compression

from kfc_dask.io.store.locations import Location

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|br|brotli|lz4))?$", re.I)
_CSV = (".csv", ".tsv", ".txt")
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".json", ".jsonl")
_WILDCARD = re.compile(r"[*?\[]")
_HIDDEN = re.compile(r"(^|/)[_.]")
# These formats keep deleted rows in their files, and list the live ones in a log.
_LOGS = {"Delta Lake": "_delta_log", "Apache Hudi": ".hoodie", "Apache Iceberg": "metadata"}


def arrow_path(where: Location) -> tuple[pyarrow.fs.FileSystem, str]:
    if "://" not in where.url:
        return pyarrow.fs.LocalFileSystem(), where.url
    filesystem, path = fsspec.url_to_fs(where.url)
    filesystem.invalidate_cache()
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), path


def _is_folder(where: Location) -> bool:
    # Some programs mark a folder of an object store with an empty object of the same name, which
    # looks like a file. So a folder there is whatever has something below it.
    with _naming_a_refusal(where):
        return os.path.isdir(where.url) if where.is_local else bool(where.names())


@contextmanager
def _naming_a_refusal(where: Location) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:  # an object store's own message names no path
        raise PermissionError(f"Access to {where} was denied: {error}") from error


def is_zarr(where: Location) -> bool:
    with _naming_a_refusal(where):
        return any((where / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def glob_root(where: Location) -> Location | None:
    """The folder above a glob's first wildcard. A path that exists is no glob."""
    if not _WILDCARD.search(where.url) or where.is_file() or _is_folder(where):
        return None
    return Location(_WILDCARD.split(where.url)[0].rpartition("/")[0])


def _below(where: Location) -> list[Location]:
    if not _is_folder(where):
        return [where] if where.is_file() else []
    if not where.is_local:
        return [where / name for name in where.files() if name and not _HIDDEN.search(name)]
    filesystem, path = arrow_path(where)
    # Given a schema, the dataset lists its files and opens none.
    names = ds.dataset(path, pa.schema([]), "parquet", filesystem).files
    return [where / name.removeprefix(path).lstrip("/") for name in names]


def _natural_order(file: Location) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", file.url))]


def _matches(pattern: Location) -> list[Location]:
    if "://" in pattern.url:
        return pattern.matches()
    # fsspec's glob does not enter linked folders.
    return list(map(Location.of, glob.glob(pattern.url, recursive=True)))


def list_files(where: Location) -> list[Location]:
    """Every file but those under a name that starts with _ or a dot, part 2 before part 10."""
    root, tops = glob_root(where), [where]
    if root is not None:
        spelled = where.url.split("/")
        tops = [
            match
            for match in _matches(where)
            if not any(
                name.startswith(("_", ".")) and name not in spelled
                for name in match.url.removeprefix(root.url).split("/")
            )
        ]
    return sorted({file for top in tops for file in _below(top)}, key=_natural_order)


def _suffix(file: Location) -> str:
    name = file.name.lower()
    return os.path.splitext(name.rpartition(".")[0] if infer_compression(name) else name)[1]


def _is_parquet(file: Location, alone: bool) -> bool:
    if _PARQUET.search(file.name):
        return True
    if "." in file.name and not alone:  # such as a backup, or a part that is being written
        return False
    with file.open() as stream:
        return stream.read(4) == b"PAR1"


def _refuse_table_formats(files: list[Location], root: Location) -> None:
    while "=" in root.name or root.name == "data":  # a part of a table can be named too
        root = root.parent
    folders = set()
    for folder in {file.parent for file in files}:
        while len(folder.url) > len(root.url) and folder.name:
            folders.add(folder)
            folder = folder.parent
    for folder in {root, *(folder for folder in folders if "=" not in folder.name)}:
        for name, log in _LOGS.items():
            if _is_folder(folder / log) and (
                log != "metadata" or any(".metadata.json" in n for n in (folder / log).files())
            ):
                raise ValueError(
                    f"{folder} is a table of {name}, whose files also hold deleted and replaced "
                    "rows. Export its current rows as plain Parquet."
                )


def _refuse_broken_links(folders: set[Location]) -> None:
    # Listings leave them out, so their rows would vanish.
    for folder in folders:
        for entry in os.scandir(folder.url) if os.path.isdir(folder.url) else ():
            table = _PARQUET.search(entry.name) or _suffix(folder / entry.name) in _CSV
            if table and entry.name[0] not in "._" and not os.path.exists(entry.path):
                raise FileNotFoundError(f"{entry.path} is a link to nothing: mend or remove it.")


def _refuse_second_names(files: list[Location]) -> None:
    seen: dict[str, Location] = {}
    for file in files:
        real = file.url if "://" in file.url else os.path.realpath(file.url)
        if seen.setdefault(real, file) != file:
            raise ValueError(
                f"{seen[real]} and {file} are one file, whose rows would count twice. "
                "Remove the link, or pick the files with a glob."
            )


@dataclass(frozen=True)
class Found:
    """The files of one table, and those beside them that are no tables."""

    files: list[Location]
    parquet: bool
    skipped: list[Location]


def find_files(where: Location) -> Found:
    """The table at a file, a folder or a glob."""
    if where.is_file() and not _is_folder(where):
        if _suffix(where) in _OTHER_TABLES:
            raise ValueError(f"{where} is not Parquet, CSV or Zarr: save it as one of those.")
        return Found([where], _is_parquet(where, alone=True), [])
    listed = list_files(where)
    if glob_root(where) is None:
        _refuse_broken_links({where, *(file.parent for file in listed)})
    parquet = [file for file in listed if _is_parquet(file, alone=False)]
    text = [file for file in listed if _suffix(file) in _CSV]
    if parquet:
        _refuse_table_formats(parquet, glob_root(where) or where)
    if parquet and text:
        raise ValueError(f"{where} has both Parquet and CSV files: pick one kind with a glob.")
    if not (files := parquet or text):
        raise FileNotFoundError(f"There is no Parquet, CSV or Zarr table at {where}.")
    _refuse_second_names(files)
    return Found(files, bool(parquet), sorted(set(listed) - set(files), key=_natural_order))


# Refusing an output that would replace an input, or be read as one by the next run.


def _real(where: Location) -> str:
    if "://" in where.url:
        return f"{where.url.partition('://')[0].replace('s3a', 's3')}://{arrow_path(where)[1]}"
    return os.path.realpath(where.url)


def _and_above(paths: Iterable[str]) -> set[str]:
    parts = [path.split("/") for path in paths]
    return {"/".join(names[: i + 1]) for names in parts for i in range(len(names))}


def _inodes(paths: Iterable[str]) -> set[tuple[int, int]]:
    found = (os.stat(path) for path in paths if "://" not in path and os.path.exists(path))
    return {(status.st_dev, status.st_ino) for status in found if status.st_ino}


def _overlaps(out: Location, source: Location, files: list[Location]) -> bool:
    # A link is replaced by some writers and followed by others, so both of its ends count.
    names = {out.url, _real(out), f"{_real(out.parent)}/{out.name}"}
    places, root = _and_above(names), glob_root(source)
    held, folders = {_real(file) for file in files}, set()
    if root is None:
        held.add(_real(source))
        folders = {source.url, _real(source)}
        if not source.is_file():
            folders |= set(map(_real, {file.parent for file in files}))
    else:
        # The glob may reach the output's folder through a link, under another name.
        here = _real(out.parent)
        twins = [at for at in {root, *(file.parent for file in files)} if _real(at) == here]
        places |= {(at / out.name).url for at in twins}
        top = _real(root)
        places |= {root.url + at[len(top) :] for at in places if at.startswith(f"{top}/")}
        if any(map(re.compile(glob_translate(source.url)).match, places)):
            return True
    holders = _and_above(held)
    return bool(
        places & folders
        or names & holders
        or _inodes(names) & _inodes(holders)
        or _inodes(places) & _inodes(folders)
    )


def refuse_overlap(outputs: Iterable[str | Path], *inputs: str | Path | None) -> None:
    """No output may be, hold or lie in an input, under any of their names."""
    written = list(map(Location.of, outputs))
    for source in map(Location.of, filter(None, inputs)):
        files = list_files(source)
        for out in written:
            if _overlaps(out, source, files):
                raise ValueError(
                    f"{out} is among the input {source}, which it would replace or add to: "
                    "choose another path for the output."
                )
