"""Refusing a destination that would harm what is being read."""

import gc
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from distributed import Client, Future
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from kfc_dask.io.store.locations import Location

T = TypeVar("T")
PARTS_FOLDER = re.compile(r"parts-[0-9a-f]{32}")
# These lead to everything in the process, and not to a graph's input.
_NOT_FOLLOWED = (type, ModuleType, FrameType, Client, Future, logging.Logger, str, int, float)


def reachable(start: Any, kind: type[T]) -> Iterator[T]:
    """The objects of a type that ``start`` refers to. Dask has no list of what a graph reads."""
    seen, waiting = {}, [start]
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or issubclass(type(thing), _NOT_FOLLOWED):
            continue
        seen[id(thing)] = thing
        if type(thing) is kind:
            yield thing
        elif type(thing) is FunctionType:
            waiting += [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
        else:
            waiting += gc.get_referents(thing)


def _location_of(path: StorePath) -> Location | None:
    store = path.store
    while isinstance(store, WrapperStore):
        store = store._store
    if isinstance(store, LocalStore):
        return Location.of(store.root / path.path)
    if isinstance(store, FsspecStore):
        filesystem = getattr(store.fs, "sync_fs", store.fs)
        return Location.of(filesystem.unstrip_protocol(f"{store.path}/{path.path}"))
    return None


def check_not_read_by(graph: Any, where: Location) -> None:
    for source in set(map(_location_of, reachable(graph, StorePath))):
        if source and source.is_within(where):
            raise ValueError(
                f"{where} is among the input, which is read as the output is written: "
                "choose another path for the output."
            )


def check_not_nested(where: Location) -> None:
    """Nothing goes inside a Zarr array or a model's parts, which own all that is below them."""
    for above in where.ancestors():
        with suppress(OSError):  # the folders above may be closed to us
            if (above / "zarr.json").read_json().get("node_type") == "array" or (
                PARTS_FOLDER.fullmatch(above.name) and (above.parent / "model.json").is_file()
            ):
                raise ValueError(f"{where} is inside the stored data {above}: choose another path.")
