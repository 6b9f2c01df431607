"""Paths and URLs."""

import json
import os
import uuid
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

    def write_bytes(self, data: bytes) -> None:
        """Write so that a reader sees the old file or the new one, never a part."""
        filesystem, path = self._resolve()
        if "://" in self.url:  # object stores replace an object in one step
            filesystem.pipe_file(path, data)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = f"{path}.{uuid.uuid4().hex}.partial"
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)

    def remove(self) -> None:
        filesystem, path = self._resolve()
        if filesystem.exists(path):
            filesystem.rm(path, recursive=True)
