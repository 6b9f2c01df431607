"""Progress reports, and the listener that receives them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, Self

_SECONDS_BETWEEN_LINES = 5.0

Listener = Callable[[str, int, int], None]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(callback: Listener | None) -> Iterator[None]:
    """Call ``callback(stage, done, total)`` as work advances."""
    token = listener.set(callback)
    try:
        yield
    finally:
        listener.reset(token)


class Steps:
    """A context for a loop that reports its own steps, and silences the computations within."""

    def __init__(self, stage: str, total: int) -> None:
        self.stage, self.total, self.done = stage, total, 0
        self.report = listener.get()
        self.silence = reporting_to(None)

    def __enter__(self) -> Self:
        self.silence.__enter__()
        self.advance(0)
        return self

    def __exit__(self, *_: object) -> None:
        self.silence.__exit__(None, None, None)

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        if self.report:
            self.report(self.stage, self.done, self.total)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 90 else str(timedelta(seconds=round(seconds)))


class Lines:
    """A listener that writes a line when a stage starts or ends, and now and then between."""

    def __init__(self, write: Callable[[str], Any]) -> None:
        self.write = write
        self.stage, self.done, self.first, self.started, self.printed = "", 0, 0, 0.0, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self.stage or done < self.done:
            self.stage, self.first, self.started, self.printed = stage, done, now, now
            self.write(f"{stage}: {done}/{total}")
        elif done > self.done and (done == total or now - self.printed > _SECONDS_BETWEEN_LINES):
            elapsed, self.printed = now - self.started, now
            left = duration(elapsed * (total - done) / (done - self.first))
            status = f"took {duration(elapsed)}" if done == total else f"{left} remaining"
            self.write(f"{stage}: {done}/{total}, {status}")
        self.done = done
