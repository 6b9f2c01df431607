"""Keeping Ctrl-C for the process that owns a cluster, so that it can close it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any


def _handler() -> Any:
    """The handler of Ctrl-C, where this thread could set it again."""
    in_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if in_main else None


@contextmanager
def keeping_handler() -> Iterator[None]:
    """Importing dask-jobqueue would make Ctrl-C end the process with status 0."""
    handler = _handler()
    try:
        yield
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


@contextmanager
def starting_workers() -> Iterator[None]:
    """Processes started within never get Ctrl-C. This one gets it on leaving.

    A terminal sends it to local workers too, and a cluster that is half started cannot be closed.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows
        yield
        return
    resource_tracker.ensure_running()  # starting it later would unblock the signal
    with ExitStack() as undo:
        if callable(handler := _handler()):
            arrived: list[int] = []
            undo.callback(lambda: signal.raise_signal(signal.SIGINT) if arrived else None)
            undo.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
        # New threads inherit the mask, and pass it to the processes that they start.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield
