"""What a command says on standard error: progress, and a word before a long sum."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Table

from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.progress import Lines, duration, reporting_to
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.weighting import Weighting
from kfc_dask.evaluation import format_score

# Without markup, a column called "[red]" is printed as it is.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _plain(value: Any) -> Any:
    """The value in JSON's types, with null for NaN."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} ({_text(item)})" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, float):
        return format_score(value)
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def show(result: dict[str, Any], as_json: bool) -> None:
    """A command's result, on standard output."""
    if as_json:
        print(json.dumps(_plain(result), indent=1))
        return
    for name, value in result.items():
        if isinstance(value, pd.DataFrame):
            table = Table(*value.columns)
            for row in _plain(value):
                table.add_row(*map(_text, row.values()))
            out.print(table)
        else:
            text = str(value) if name == "random_state" else _text(_plain(value))
            out.print(f"{name.replace('_', ' ')}: {text}")


class _Bars:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.tasks: dict[str, TaskID] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage not in self.tasks:
            self.tasks[stage] = self.progress.add_task(stage, total=total, completed=done)
        elif done == 0:
            self.progress.reset(self.tasks[stage], total=total)
        self.progress.update(self.tasks[stage], completed=done)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage())


@contextmanager
def showing_progress() -> Iterator[None]:
    logger, notes = logging.getLogger("kfc_dask"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        if err.is_terminal:
            columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
            with Progress(*columns, console=err) as progress, reporting_to(_Bars(progress)):
                yield
        else:
            with reporting_to(Lines(err.print)):
                yield
    finally:
        logger.removeHandler(notes)


_LONG_SECONDS = 60.0
_ADVICE = {
    True: "A model fitted with --algorithm tree is often 10 to 100 times faster.",
    False: "--algorithm tree, for the COBRA estimators, is often 10 to 100 times faster.",
}


def warn_if_long(
    what: str, pairs: float, width: int, model: Any, passes: int = 1, advice: str | None = None
) -> None:
    """Project from this machine's speed on a small block; base estimators come on top."""
    weighting = Weighting(resolve_distance("euclidean"), resolve_kernel("rbf"))
    points = np.random.default_rng(0).random((4096, width))
    weighting.sums(points[:1], points, points[:, :1])
    started = time.perf_counter()
    weighting.sums(points[:512], points, np.ones((4096, 2)))
    seconds = (
        passes * pairs * (time.perf_counter() - started) / (512 * 4096) / Workers.current().cores
    )
    if seconds > _LONG_SECONDS:
        algorithm = getattr(getattr(model, "cstep_", model), "algorithm", None)
        if advice is None:
            advice = "" if algorithm in ("tree", "auto") else _ADVICE[algorithm is not None]
        err.print(
            f"{what} sums over {pairs:.1e} pairs exactly: about {duration(seconds)}. {advice}"
        )
