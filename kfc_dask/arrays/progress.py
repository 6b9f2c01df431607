"""Who hears how far a computation has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int], None]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_to(callback: Listener | None) -> Iterator[None]:
    """Call ``callback(stage, done, total)`` as work on a distributed client advances."""
    token = listener.set(callback)
    try:
        yield
    finally:
        listener.reset(token)
