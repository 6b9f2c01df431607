"""The commands, and how their failures reach the user."""

import json
import os
import signal
import sys
import warnings

import typer
from distributed import KilledWorker

from kfc_dask.cli.console import err
from kfc_dask.cli.demo import demo
from kfc_dask.cli.fit import fit
from kfc_dask.cli.inspect import inspect
from kfc_dask.cli.predict import predict
from kfc_dask.cli.score import score
from kfc_dask.cli.tune_chunks import tune_chunks

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (fit, predict, score, inspect, tune_chunks, demo):
    app.command()(command)


@app.callback()
def _about() -> None:
    """Prediction-space ensembles on millions of rows."""


def main() -> None:
    # A batch queue ends a job with SIGTERM: close the cluster and clear the scratch folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    warnings.showwarning = lambda message, *_, **__: err.print(f"Warning: {message}")
    try:
        app()
    except (ValueError, TypeError, OSError, ImportError, MemoryError, KilledWorker) as error:
        if os.environ.get("KFC_DASK_TRACEBACK"):
            raise
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        err.print(f"Error: {message}")
        if "--json" in sys.argv:
            print(json.dumps({"error": message}))
        sys.exit(1)
