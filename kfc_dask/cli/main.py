"""The commands, and how their failures reach the user."""

import sys

import typer

from kfc_dask.cli.console import err
from kfc_dask.cli.demo import demo

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback()
def _about() -> None:
    """Prediction-space ensembles on millions of rows."""


def main() -> None:
    try:
        app()
    except (ValueError, OSError) as error:
        err.print(f"Error: {error}")
        sys.exit(1)
