"""Paths and URLs."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import fsspec


@dataclass(frozen=True)
class Location:
    """An absolute path or an fsspec URL, which means the same on every worker."""

    url: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path).removeprefix("file://")
        remote = "://" in text
        return cls(text.rstrip("/") if remote else os.path.abspath(os.path.expanduser(text)))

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

    def _resolve(self) -> tuple[Any, str]:
        filesystem, path = fsspec.url_to_fs(self.url)
        filesystem.invalidate_cache()  # other processes write here too
        return filesystem, path

    def is_file(self) -> bool:
        filesystem, path = self._resolve()
        return bool(filesystem.isfile(path))

    def files(self) -> list[str]:
        """All files below, relative to here; a file that stands here itself is listed as ''."""
        filesystem, path = self._resolve()
        if not filesystem.exists(path):
            return []
        return [name[len(path) :].lstrip("/") for name in filesystem.find(path)]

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
        if "w" in mode and "://" not in self.url:
            filesystem.makedirs(self.parent.url, exist_ok=True)
        return fsspec.core.OpenFile(filesystem, path, mode, **options)

    @contextmanager
    def replacing(self) -> Iterator[Any]:
        """Write so that a reader sees the old file or the new one, never a part."""
        partial = Location(f"{self.url}.{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
                if "://" not in self.url:
                    stream.flush()
                    os.fsync(stream.fileno())
            filesystem, path = self._resolve()
            filesystem.mv(partial._resolve()[1], path)
        finally:
            partial.remove()

    def write_bytes(self, data: bytes) -> None:
        with self.replacing() as stream:
            stream.write(data)

    def remove(self) -> None:
        filesystem, path = self._resolve()
        if filesystem.exists(path):
            filesystem.rm(path, recursive=True)
