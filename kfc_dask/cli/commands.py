"""The commands as one application."""

from collections.abc import Sequence
from importlib import import_module

import typer

NAMES = ("fit", "update", "predict", "explain", "score", "inspect", "tune-chunks", "demo")


def _about() -> None:
    """Prediction-space ensembles on millions of rows."""


def application(names: Sequence[str] = NAMES) -> typer.Typer:
    """With these commands alone, so that the others need not be imported."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_about)
    for name in (name.replace("-", "_") for name in names):
        app.command()(getattr(import_module(f"kfc_dask.cli.{name}"), name))
    return app
