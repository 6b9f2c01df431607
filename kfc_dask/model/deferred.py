"""Parts of a model that many users never need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from kfc_dask.state import stored

T = TypeVar("T")


@stored("value")
@dataclass(eq=False)
class Deferred:
    """A result that costs passes over the pairs: made at its first use, and then kept."""

    value: Any = None

    def get(self, make: Callable[[], T]) -> T:
        if self.value is None:
            self.value = make()
        return self.value
