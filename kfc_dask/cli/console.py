"""What a command prints: results on standard output, and progress and warnings on standard error.

Everything goes through ``printable``, since column names, labels and paths are the user's text.
"""

import inspect
import json
import logging
import math
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, Literal

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table

from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.progress import duration, reporting_to
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.weighting import Weighting
from kfc_dask.evaluation import format_score

# Without markup, a column called "[red]" is printed as it is.
_LITERAL: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
# A file or a pipe has no width that a table would have to be folded into.
out = Console(width=None if sys.stdout.isatty() else 10_000, **_LITERAL)
err = Console(stderr=True, **_LITERAL)

# Control characters, line separators, marks that reverse the text, and bytes that are no text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 5.0, 30.0


def printable(text: object) -> str:
    """The text with each character that would steer a terminal spelled out, as in ``\\x1b``."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def one_line(message: object) -> str:
    """A message as one printable line."""
    return printable(re.sub(r" *\n\s*", " ", str(message).strip()))


def say(message: object) -> None:
    """Write one line on standard error."""
    err.print(one_line(message))


# Results.


def _plain(value: Any) -> Any:
    """The value in JSON's types, with null for a missing one."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if pd.isna(value):
        return None
    return value if isinstance(value, int | str) else str(value)


def cell_text(value: Any) -> str:
    """A value as it is printed for people."""
    value = _plain(value)
    if isinstance(value, dict):
        return ", ".join(f"{printable(key)} ({cell_text(item)})" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(cell_text, value))
    if isinstance(value, float):
        return format_score(value)
    return "-" if value is None else f"{value:,}" if type(value) is int else printable(value)


def print_table(frame: pd.DataFrame, numbers: Literal["left", "right"] = "left") -> None:
    """Print a table, whose long cells are folded and never cut."""
    columns = [
        Column(printable(name), justify=numbers if at else "left", overflow="fold")
        for at, name in enumerate(frame.columns)
    ]
    table = Table(*columns)
    for row in frame.itertuples(index=False):
        table.add_row(*map(cell_text, row))
    out.print(table)


# Their integers are names, which take no thousands separators.
_IDENTIFIERS = ("random_state", "classes")


def show(result: dict[str, Any], as_json: bool) -> None:
    """Print a command's result on standard output."""
    if as_json:
        print(json.dumps(_plain(result), indent=1))
        return
    for name, value in result.items():
        title = printable(name.replace("_", " "))
        if isinstance(value, pd.DataFrame) and len(value):
            out.print(f"{title}:")
            print_table(value)
        elif name in _IDENTIFIERS:
            out.print(f"{title}: {printable(', '.join(map(str, np.atleast_1d(value))))}")
        else:
            out.print(f"{title}: {cell_text(value) or 'none'}")


# Progress.


class _Bars:
    """Shows a bar for each stage, on a terminal."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.tasks: dict[str, TaskID] = {}

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage not in self.tasks:
            self.tasks[stage] = self.progress.add_task(printable(stage), total=total)
        elif done == 0:
            self.progress.reset(self.tasks[stage], total=total)
        self.progress.update(self.tasks[stage], completed=done)


class LongStages:
    """Writes a line for a stage that has run for some seconds, then now and then, and at its end.

    A timer writes the first line, since a stage of one long task reports nothing until it is over.
    """

    def __init__(self) -> None:
        self.stage: str | None = None
        self.done = self.done_at_start = self.total = 0
        self.started = 0.0
        self.printed: float | None = None
        self.timer: threading.Timer | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        now, advanced = time.monotonic(), done > self.done
        if stage != self.stage or done < self.done:
            self.close()
            self.stage, self.done_at_start, self.started, self.printed = stage, done, now, None
            self.timer = threading.Timer(_QUIET_SECONDS, self._write)
            self.timer.daemon = True
            self.timer.start()
        self.done, self.total = done, total
        if done == total:
            self.close()
        if self.printed is None or not advanced:
            return
        if done == total or now - self.printed > _SECONDS_BETWEEN_LINES:
            self._write()

    def _write(self) -> None:
        self.printed = time.monotonic()
        elapsed = self.printed - self.started
        line = f"{self.stage}: {self.done}/{self.total}"
        if self.done == self.total:
            line += f", took {duration(elapsed)}"
        elif steps := self.done - self.done_at_start:
            line += f", {duration(elapsed * (self.total - self.done) / steps)} remaining"
        say(line)

    def close(self) -> None:
        """Write nothing more unasked."""
        if self.timer:
            self.timer.cancel()


@contextmanager
def showing_progress() -> Iterator[None]:
    """Report progress, and keep standard output free of whatever a base estimator prints."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        # Compiled code and local workers write to the descriptor itself.
        results = os.dup(1)
        stack.callback(os.close, results)
        os.dup2(2, 1)
        stack.callback(os.dup2, results, 1)
        if err.is_terminal:
            bars = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
                TimeRemainingColumn(),
                console=err,
                transient=True,
            )
            stack.enter_context(reporting_to(_Bars(stack.enter_context(bars))))
        else:
            lines = LongStages()
            stack.callback(lines.close)
            stack.enter_context(reporting_to(lines))
        yield


# Warnings.


class _Notes(logging.Handler):
    """Prints the package's log records and warnings, each one once."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def _say_once(self, line: str) -> None:
        if line not in self.said:
            self.said.add(line)
            say(line)

    def emit(self, record: logging.LogRecord) -> None:
        self._say_once("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())

    def show_warning(self, message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        # A warning's file name is that of some caller, so the stack has to tell who raised it.
        frames = inspect.stack(context=0)
        packages = (str(each.frame.f_globals.get("__name__")).split(".")[0] for each in frames[1:])
        origin = next(name for name in packages if not name.endswith("warnings"))
        # NumPy's RuntimeWarnings also come from this package's frames.
        if (origin == "kfc_dask" and issubclass(category, UserWarning)) or debugging():
            self._say_once(f"Warning: {message}")


def debugging() -> bool:
    """Whether the user asked for tracebacks, and for other libraries' warnings."""
    return bool(os.environ.get("KFC_DASK_TRACEBACK"))


@contextmanager
def showing_warnings() -> Iterator[None]:
    """Print this package's notes and warnings, one line each, and no other library's."""
    logger, notes = logging.getLogger("kfc_dask"), _Notes()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = notes.show_warning
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        logger.addHandler(notes)
        stack.callback(logger.removeHandler, notes)
        if not debugging():
            # Without any handler, Python prints the log records of every library.
            logging.root.addHandler(silent := logging.NullHandler())
            stack.callback(logging.root.removeHandler, silent)
            if "PYTHONWARNINGS" not in os.environ:  # for the workers that the command starts
                os.environ["PYTHONWARNINGS"] = "ignore"
                stack.callback(os.environ.pop, "PYTHONWARNINGS")
        yield


_LONG_SECONDS = 60.0
_ADVICE = {
    True: "A model fitted with --algorithm tree is often 10 to 100 times faster.",
    False: "--algorithm tree, for the COBRA estimators, is often 10 to 100 times faster.",
}


def warn_if_long(
    what: str, pairs: float, width: int, model: Any, passes: int = 1, advice: str | None = None
) -> None:
    """Announce an exact sum that would take long, by this machine's speed on a small block."""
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
        say(f"{what} sums over {pairs:.1e} pairs exactly: about {duration(seconds)}. {advice}")
