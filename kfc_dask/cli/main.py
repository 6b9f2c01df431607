"""Running a command, and how its failures reach the user."""

import gc
import json
import logging
import os
import signal
import sys
import warnings
from typing import Any, NoReturn

from kfc_dask.cli.commands import NAMES, application

_INTERRUPTED = 130  # the shell's status for Ctrl-C, which Typer also exits with


def __getattr__(name: str) -> Any:
    """``app`` has all the commands."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return application()


def _interrupt(*_: object) -> None:
    error = sys.exception()
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            return  # a second Ctrl-C must not cut the cleaning up short
        error = error.__context__
    logging.disable()  # Dask reports each task that the closing cluster drops
    warnings.simplefilter("ignore")
    raise KeyboardInterrupt


def _fail(line: str, message: str, status: int) -> NoReturn:
    print(line, file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    sys.exit(status)


def _run() -> None:
    # Imports make many lasting objects, which each collection would walk through again.
    gc.disable()
    try:
        app = application([name for name in sys.argv[1:2] if name in NAMES] or NAMES)
        from distributed import KilledWorker

        from kfc_dask.cli.console import err
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()
    warnings.showwarning = lambda message, *_, **__: err.print(f"Warning: {message}")
    try:
        app()
    except (ValueError, TypeError, OSError, ImportError, MemoryError, KilledWorker) as error:
        if os.environ.get("KFC_DASK_TRACEBACK"):
            raise
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        _fail(f"Error: {message}", message, 1)


def main() -> None:
    # A batch queue ends a job with SIGTERM: close the cluster and clear the scratch folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, _interrupt)
    try:
        _run()
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != _INTERRUPTED:
            raise
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _fail("Interrupted.", "Interrupted.", _INTERRUPTED)
