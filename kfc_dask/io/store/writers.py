"""Guards on a destination: one writer at a time, and none that would harm what is being read.

A lock keeps a second writer out, and ends with its process. But object stores have no locks, and a
killed client's tasks run on for a while. So a writer also leaves a claim, which the next one
removes, and a file is put in place only while its writer's claim stands.

The ``filelock`` package could replace only ``_locked``, and not the claims. It does not suit that
either: where a file system has no locks it falls back to a marker file, which outlives a killed
writer, or raises an error. We go on with the claims alone there.
"""

import errno
import gc
import logging
import os
import re
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from distributed import Client, Future
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore

from kfc_dask.io.store.locations import Location

if sys.platform != "win32":
    import fcntl

_LOCK = ".lock"
WRITERS_FILE = re.compile(r"\.lock|\.(claim|staged)-[0-9a-f]{32}")
# Some cluster file systems pass on the kernel's own ENOTSUPP, for which Python has no name.
_ENOTSUPP = 524
_WITHOUT_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)


@dataclass(frozen=True)
class Writer:
    """The right to change a folder. Tasks take it with them to the workers."""

    folder: Location
    claim: Location

    def put(self, name: str, data: bytes, durable: bool = True) -> None:
        """Replace a file in one step, unless another writer has taken over."""
        with self._replacing(name) as staged:
            with staged.open("wb") as stream:
                stream.write(data)
            if durable:
                staged.sync()

    def copy(self, source: str, name: str) -> None:
        """``put`` the contents of another file of the folder."""
        with self._replacing(name) as staged:
            (self.folder / source).copy_to(staged)
        staged.remove_file()  # a move leaves it if both names are links to one file already

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Location]:
        # The next writer removes the claim and then the staged files, so either the check or
        # the move fails.
        staged = self.folder / f".staged-{uuid.uuid4().hex}"
        try:
            yield staged
            self.check()
            staged.move_to(self.folder / name)
        except BaseException as error:
            staged.remove_file()
            if isinstance(error, FileNotFoundError):
                self.check()
            raise

    def check(self) -> None:
        if not self.claim.is_file():
            raise BlockingIOError(f"Another writer has taken over {self.folder}.")


_held: ContextVar[tuple[Writer, ...]] = ContextVar("writers", default=())


def _is_still_there(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False


def _take_lock(descriptor: int, folder: Path, wait: bool) -> None:
    try:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise BlockingIOError(
            f"Another writer is at work on {folder}. Wait for it, or choose another path."
        ) from None
    except OSError as error:
        if error.errno not in _WITHOUT_LOCKS:
            raise


@contextmanager
def _locked(where: Location, wait: bool) -> Iterator[None]:
    if not where.is_local:
        yield
        return
    folder = Path(os.path.realpath(where.url))
    file, is_new = folder / _LOCK, not folder.exists()
    while True:  # the last holder removes the file, and a lock on a removed file is worthless
        folder.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue
        try:
            _take_lock(descriptor, folder, wait)
            if not _is_still_there(descriptor, file):
                continue
            try:
                yield
                return
            finally:
                with suppress(OSError):
                    if _is_still_there(descriptor, file):
                        file.unlink()
                    if is_new:
                        folder.rmdir()  # only if nothing was written
        finally:
            os.close(descriptor)


def _dismiss(folder: Location, but: Location) -> None:
    for prefix in (".claim-", ".staged-"):
        for name in filter(WRITERS_FILE.fullmatch, folder.names()):
            if name.startswith(prefix) and folder / name != but:
                (folder / name).remove_file()


@contextmanager
def sole_writer(folder: Location, wait: bool = False) -> Iterator[Writer]:
    """Hold a folder. If another does, wait or raise ``BlockingIOError``. The holder may nest."""
    if writer := next((held for held in _held.get() if held.folder == folder), None):
        yield writer
        return
    with _locked(folder, wait):
        writer = Writer(folder, folder / f".claim-{uuid.uuid4().hex}")
        token = _held.set((*_held.get(), writer))
        try:
            with writer.claim.open("wb"):
                pass
            _dismiss(folder, but=writer.claim)
            yield writer
        finally:
            _held.reset(token)
            writer.claim.remove_file()


_turns: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()


def turn_of(estimator: object) -> threading.RLock:
    """The lock by which threads that update or save one estimator take turns."""
    return _turns.setdefault(estimator, threading.RLock())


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
