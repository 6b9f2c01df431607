"""Paths and URLs."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import fsspec
from dask.base import tokenize

REQUESTS_AT_ONCE = 32
_SIGNS_OF_CHANGE = ("size", "mtime", "ino", "ETag", "etag", "LastModified", "updated")


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _with_slashes(path: str) -> str:
    return path.replace(os.sep, "/")


@dataclass(frozen=True)
class Location:
    """An absolute path or an fsspec URL, which means the same on every worker.

    Its separator is the slash on every system. A path that may not be read raises an error, and
    never counts as absent.
    """

    url: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path).removeprefix("file://")
        remote = "://" in text
        if remote:
            return cls(text.rstrip("/"))
        return cls(_with_slashes(os.path.abspath(os.path.expanduser(text))))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def canonical(self) -> "Location":
        """The one name of this place, with links followed."""
        if self.is_local:
            return Location(_with_slashes(os.path.realpath(self.url)))
        filesystem, path = self._resolve()
        return Location.of(filesystem.unstrip_protocol(path))

    def ancestors(self) -> Iterator["Location"]:
        """The folders above, nearest first, with links followed."""
        here = self.canonical()
        while "/" in here.url.rpartition("://")[2].strip("/"):
            yield (here := here.parent)

    def is_within(self, other: "Location") -> bool:
        """Whether this is ``other`` or lies below it, under whatever names."""
        line = [self.canonical(), *self.ancestors()]
        other = other.canonical()
        if line[0].is_local and os.path.exists(other.url):
            return any(os.path.exists(a.url) and os.path.samefile(a.url, other.url) for a in line)
        return other in line

    def _resolve(self) -> tuple[Any, str]:
        filesystem, path = fsspec.url_to_fs(self.url)
        filesystem.invalidate_cache()  # other processes write here too
        return filesystem, path

    def _kind(self) -> str | None:
        """``"file"``, ``"directory"``, or None. fsspec's ``isfile`` would swallow any error."""
        filesystem, path = self._resolve()
        try:
            return filesystem.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def files(self) -> list[str]:
        """All files below, relative to here; a file that stands here itself is listed as ''."""
        filesystem, path = self._resolve()
        if (kind := self._kind()) is None:
            return []
        if self.is_local:
            # Unlike fsspec's, this walk is not upset by a file that goes while it is listed.
            walk = () if kind == "file" else os.walk(path, onerror=_raise_unless_gone)
            below = (os.path.join(top, name) for top, _, names in walk for name in names)
            relative = sorted(_with_slashes(name[len(path) + 1 :]) for name in below)
            return [""] if kind == "file" else relative
        # An object store marks a folder with an empty object whose name ends in a slash.
        found = filesystem.find(path, detail=True)
        names = (n for n in found if found[n]["type"] != "directory" and not n.endswith("/"))
        return [name[len(path) :].lstrip("/") for name in names]

    def names(self) -> list[str]:
        """The files and folders directly in this folder."""
        filesystem, path = self._resolve()
        try:
            found = os.listdir(path) if self.is_local else filesystem.ls(path, detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found if name.rstrip("/") != path]

    def version(self) -> str:
        """What changes when any file below is written, added or removed."""
        filesystem, path = self._resolve()
        found = filesystem.find(path, detail=True)
        # Not the time of a change of status, which a copy by hard links or a backup also moves.
        return tokenize([(name, *map(found[name].get, _SIGNS_OF_CHANGE)) for name in sorted(found)])

    def size(self) -> int:
        """The bytes of all files below."""
        filesystem, path = self._resolve()
        return int(filesystem.du(path))

    def read_bytes(self) -> bytes:
        filesystem, path = self._resolve()
        return filesystem.cat_file(path)

    def read_json(self) -> dict[str, Any]:
        """The JSON object here, or an empty one if there is none."""
        try:
            found = json.loads(self.read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}

    def matches(self) -> list["Location"]:
        """The files that this path matches as a glob."""
        filesystem, path = self._resolve()
        found = filesystem.glob(path)
        return [Location.of(filesystem.unstrip_protocol(name)) for name in found]

    def open(self, mode: str = "rb", **options: Any) -> Any:
        """A context manager for the file. Writing makes the folders above it."""
        filesystem, path = self._resolve()
        if "w" in mode and self.is_local:
            filesystem.makedirs(self.parent.url, exist_ok=True)
        return fsspec.core.OpenFile(filesystem, path, mode, **options)

    @contextmanager
    def replacing(self) -> Iterator[Any]:
        """Write so that a reader sees the old file or the new one, never a part."""
        partial = Location(f"{self.url}.{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.sync()
            partial.move_to(self)
        finally:
            partial.remove_file()

    def move_to(self, target: "Location") -> None:
        """Replace a file in one step. fsspec's ``mv`` would take the paths for globs."""
        if self.is_local:
            os.makedirs(target.parent.url, exist_ok=True)
            os.replace(self.url, target.url)
        else:
            filesystem, path = self._resolve()
            filesystem.cp_file(path, target._resolve()[1])
            self.remove_file()

    def copy_to(self, target: "Location") -> None:
        """Copy a file that never changes to a new name, by a hard link where there are any."""
        if not self.is_local:
            filesystem, path = self._resolve()
            filesystem.cp_file(path, target._resolve()[1])
            return
        try:
            os.link(self.url, target.url)
        except OSError:  # as on FAT and many FUSE mounts
            shutil.copyfile(self.url, target.url)
            target.sync()

    def sync(self, below: bool = False) -> None:
        """Wait until this file or folder is on the disk, and with ``below`` all that it holds."""
        if not self.is_local:
            return
        for name in self.names() if below and os.path.isdir(self.url) else ():
            (self / name).sync(below)
        if os.name == "posix" or os.path.isfile(self.url):  # Windows opens no folder
            descriptor = os.open(self.url, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
                    raise
            finally:
                os.close(descriptor)

    def write_bytes(self, data: bytes) -> None:
        with self.replacing() as stream:
            stream.write(data)

    def remove_file(self) -> None:
        filesystem, path = self._resolve()
        with suppress(FileNotFoundError):
            filesystem.rm_file(path)

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove these files below, several at a time, as an object store needs."""
        with ThreadPoolExecutor(1 if self.is_local else REQUESTS_AT_ONCE) as pool:
            list(pool.map(Location.remove_file, [self / name for name in names]))

    def remove(self) -> None:
        """Remove a file or a folder. A link goes, and what it points to stays."""
        filesystem, path = self._resolve()
        if not self.is_local:
            # One by one, because fsspec's `rm` takes [, * and ? in a name for a glob.
            with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
                list(pool.map(filesystem.rm_file, filesystem.find(path)))
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            self.remove_file()
