"""The fit of the COBRA estimators, and those estimators under their documented names."""

from typing import Any

import kfc_dask

__all__ = ["CombinedClassifier", "GradientCOBRA", "MixCOBRARegressor", "SuperLearner"]


def __getattr__(name: str) -> Any:
    # The classes import this package for their fit, so they can only be fetched on demand.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(kfc_dask, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
