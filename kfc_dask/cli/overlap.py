"""Refusing an output that would replace an input, or be read as one by the next run."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from fsspec.utils import glob_translate

from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.discovery import arrow_path, glob_root, list_files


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
