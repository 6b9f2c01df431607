"""``kfc-dask demo``: from the flights table to predictions in Zarr."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import dask.array as da
import typer
from rich.table import Table

from kfc_dask.cli.console import duration, out, showing_progress
from kfc_dask.cluster.connect import connect
from kfc_dask.cobra import GradientCOBRA
from kfc_dask.flights import load_flights
from kfc_dask.store.locations import Location
from kfc_dask.store.outputs import existing_output

_BLOCK_ROWS = 16_384


def demo(
    output: Annotated[Path, typer.Option(help="Where the predictions go.")] = Path(
        "demo-output/flights.zarr"
    ),
    rows: Annotated[int | None, typer.Option(min=100, help="Use only this many flights.")] = None,
    overwrite: Annotated[bool, typer.Option(help="Replace an earlier output.")] = False,
) -> None:
    """Predict the arrival delays of New York's 2013 flights on a local cluster."""
    existing_output(Location.of(output), False, overwrite)
    times = Table("Stage", "Time")

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        times.add_row(name, duration(time.perf_counter() - started))

    with stage("read the flights"):
        X, y = (
            da.from_array(array[:rows], (_BLOCK_ROWS, -1)[: array.ndim]) for array in load_flights()
        )
    cut = int(0.8 * len(y))
    with ExitStack() as stack:
        with stage("start the cluster"):
            stack.enter_context(connect())
        stack.enter_context(showing_progress())
        with stage("fit, calibrate and tune"):
            model = GradientCOBRA(random_state=0).fit(X[:cut], y[:cut])
        with stage("predict into Zarr"):
            stored = model.predict_to_zarr(X[cut:], output, overwrite=overwrite)
        with stage("score the base models"), tempfile.TemporaryDirectory() as scratch:
            P = da.from_zarr(model.predict_to_zarr(X[cut:], scratch, "prediction_space"))
            guesses = da.concatenate([P, da.from_zarr(stored)[:, None]], axis=1)
            rmse = da.sqrt(((guesses - y[cut:, None]) ** 2).mean(axis=0)).compute()

    scores = Table("Model", "Training rows", "Test RMSE (minutes)")
    for (name, seen), error in zip(model.train_rows_.items(), rmse, strict=False):
        scores.add_row(name, f"{seen:,}", f"{error:.2f}")
    scores.add_row(
        "GradientCOBRA", f"{len(model.y_l_):,} calibrate", f"{rmse[-1]:.2f}", style="bold"
    )
    out.print(f"{len(y):,} flights: {cut:,} to fit on, {len(y) - cut:,} to test.")
    out.print(scores, times)
    out.print(f"Bandwidth {model.bandwidth_:.4g}. Predictions are in {output.resolve()}")
