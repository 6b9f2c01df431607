"""The commands, and how their failures reach the user."""

import json
import logging
import os
import signal
import sys
import warnings
from typing import NoReturn

import typer
from distributed import KilledWorker

from kfc_dask.cli.console import err
from kfc_dask.cli.demo import demo
from kfc_dask.cli.explain import explain
from kfc_dask.cli.fit import fit
from kfc_dask.cli.inspect import inspect
from kfc_dask.cli.predict import predict
from kfc_dask.cli.score import score
from kfc_dask.cli.tune_chunks import tune_chunks
from kfc_dask.cli.update import update

_INTERRUPTED = 130  # the shell's status for Ctrl-C, which Typer also exits with

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (fit, update, predict, explain, score, inspect, tune_chunks, demo):
    app.command()(command)


@app.callback()
def _about() -> None:
    """Prediction-space ensembles on millions of rows."""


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
    err.print(line)
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    sys.exit(status)


def main() -> None:
    # A batch queue ends a job with SIGTERM: close the cluster and clear the scratch folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, _interrupt)
    warnings.showwarning = lambda message, *_, **__: err.print(f"Warning: {message}")
    try:
        app()
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != _INTERRUPTED:
            raise
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _fail("Interrupted.", "Interrupted.", _INTERRUPTED)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, KilledWorker) as error:
        if os.environ.get("KFC_DASK_TRACEBACK"):
            raise
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        _fail(f"Error: {message}", message, 1)
