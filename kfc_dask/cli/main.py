"""The commands as one application: running one, and how its failures reach the user."""

import gc
import inspect
import json
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, NoReturn

import typer

NAMES = (
    "fit",
    "update",
    "check",
    "predict",
    "explain",
    "score",
    "inspect",
    "tune-chunks",
    "demo",
    "upgrade",
)
_INTERRUPTED = 130  # the shell's status for Ctrl-C, which Typer also exits with


def _about() -> None:
    """Prediction-space ensembles on millions of rows."""


def _with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command with a flag for each field of its ``setting``, if it takes one."""
    parameters = dict(inspect.signature(command).parameters)
    if "setting" not in parameters:
        return command
    setting = parameters.pop("setting").annotation
    shared = inspect.signature(setting).parameters

    @wraps(command)
    def with_flags(**given: Any) -> None:
        flags = {name: given.pop(name) for name in shared}
        command(**given, setting=setting(**flags))

    every = [each.replace(kind=each.KEYWORD_ONLY) for each in (parameters | dict(shared)).values()]
    with_flags.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in every}
    return with_flags


def application(names: Sequence[str] = NAMES) -> typer.Typer:
    """The application with these commands alone, so that the others need not be imported."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_about)
    for name in (name.replace("-", "_") for name in names):
        app.command()(_with_shared_flags(getattr(import_module(f"kfc_dask.cli.{name}"), name)))
    return app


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

        from kfc_dask.cli.console import debugging, one_line, showing_warnings
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()
    try:
        with showing_warnings():
            app()
    except (ValueError, TypeError, OSError, ImportError, MemoryError, KilledWorker) as error:
        if debugging():
            raise
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        _fail(f"Error: {one_line(message)}", message, 1)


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
