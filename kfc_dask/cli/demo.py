"""``kfc-dask demo``: from the flights table to predictions in Zarr."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from rich.table import Table

from kfc_dask.arrays.progress import duration
from kfc_dask.cli.console import out, print_table, printable, showing_progress
from kfc_dask.cluster.connect import connect
from kfc_dask.estimators.auto import AutoCOBRARegressor
from kfc_dask.evaluation import format_score
from kfc_dask.flights import raw_flights
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.outputs import existing_output


def demo(
    output: Annotated[Path, typer.Option(help="Where the predictions go.")] = Path(
        "demo-output/flights.zarr"
    ),
    rows: Annotated[int | None, typer.Option(min=100, help="Use only this many flights.")] = None,
    overwrite: Annotated[bool, typer.Option(help="Replace an earlier output.")] = False,
    effort: Annotated[
        Literal["fast", "normal", "best"], typer.Option(help="How much the fit tries.")
    ] = "fast",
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
        X, y = raw_flights()
        order = np.random.default_rng(0).permutation(len(y))[:rows]
        train, test = np.split(order, [int(0.8 * len(order))])
        (X, queries), (y, truth) = ((table.iloc[train], table.iloc[test]) for table in (X, y))
    with ExitStack() as stack:
        with stage("start the cluster"):
            stack.enter_context(connect())
        stack.enter_context(showing_progress())
        with stage("fit the pool and find the neighbourhoods"):
            model = AutoCOBRARegressor(effort=effort, random_state=0).fit(X, y)
        with stage("predict into Zarr"):
            stored = model.predict_to_zarr(queries, output, overwrite=overwrite)
        with stage("score the members"):
            P = model.prediction_space(queries)
    guesses = np.column_stack([P, model.stack_(P), stored[:]])
    rmse = np.sqrt(((guesses - truth.to_numpy()[:, None]) ** 2).mean(axis=0))

    scores = Table("Model", "Test RMSE (minutes)", "Against LightGBM")
    for name, error in zip([*model.train_rows_, "stack", type(model).__name__], rmse, strict=True):
        scores.add_row(name, format_score(error), f"{error / rmse[0] - 1:+.1%}")
    out.print(
        f"{len(order):,} raw flights: {len(y):,} to fit on with effort={effort!r}, and "
        f"{len(truth):,} to test."
    )
    out.print(scores, times)
    if len(model.neighborhoods_):
        out.print("The stack is corrected by the flights of these neighbourhoods:")
        print_table(model.neighborhoods_)
    out.print(f"Predictions are in {printable(output.resolve())}")
