"""Models of format 2, converted object by object as they are read.

A class whose meaning changed registers a conversion with ``@migrates``. One that only got another
name, or other names for its fields, is listed here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from kfc_dask.state import STORED_CLASSES

State = dict[str, Any]
Conversion = Callable[[State], Any]

_CLASS_NAMES = {
    "Intake": "RowBookkeeping",
    "Probes": "RefitComparison",
    "Traits": "SpreadFeatures",
    "TraitMetric": "SpreadMetric",
}
_FIELD_NAMES = {
    "clocks": "time_columns",
    "dealer": "group_ranks",
    "intake": "bookkeeping",
    "probes": "comparison",
    "traits": "spread_features",
    "trait_metric": "spread_metric",
}
_CONVERSIONS: dict[str, Conversion] = {}


def migrates(name: str) -> Callable[[Conversion], Conversion]:
    """Register the function that makes today's object from the fields of an old class."""
    return partial(_CONVERSIONS.setdefault, name)


def converted(name: str, state: State) -> Any:
    """Today's object for one of format 2, whose parts are already converted."""
    state = {_FIELD_NAMES.get(field, field): value for field, value in state.items()}
    if name in _CONVERSIONS:
        return _CONVERSIONS[name](state)
    return STORED_CLASSES[_CLASS_NAMES.get(name, name)].from_state(state)


def classes() -> dict[str, Conversion]:
    """The conversion for each class name that format 2 may hold."""
    names = (*STORED_CLASSES, *_CLASS_NAMES, *_CONVERSIONS)
    return {name: partial(converted, name) for name in names}
