"""scikit-learn's config is kept a thread, so tasks must carry their caller's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sklearn
from dask.base import normalize_token
from dask.utils import funcname


@dataclass(frozen=True)
class Configured:
    """A function that runs under the config that held when it was wrapped, wherever it runs."""

    function: Callable[..., Any]
    config: dict[str, Any] = field(default_factory=sklearn.get_config)

    def __call__(self, *arguments: Any) -> Any:
        with sklearn.config_context(**self.config):
            return self.function(*arguments)

    @property
    def __name__(self) -> str:
        """What Dask calls its tasks."""
        return funcname(self.function)

    def __dask_tokenize__(self) -> Any:
        return normalize_token(self.function), sorted(self.config.items())
