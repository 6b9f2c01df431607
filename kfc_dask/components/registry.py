"""Components by name."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

T = TypeVar("T")


def look_up(kind: str, known: Mapping[str, T], name: object) -> T:
    if not isinstance(name, str) or name.lower() not in known:
        raise ValueError(f"Unknown {kind} {name!r}. Known: {', '.join(sorted(known))}.")
    return known[name.lower()]


def build(
    kind: str, known: Mapping[str, Callable[..., T]], name: object, params: Mapping[str, Any] | None
) -> T:
    """Call the named factory; its arguments are the parameters that the component takes."""
    factory = look_up(kind, known, name)
    if params:
        accepted = inspect.signature(factory).parameters
        for key in params:
            if key not in accepted:
                raise ValueError(
                    f"Unknown parameter {key!r} for the {kind} {name!r}. "
                    f"It takes: {', '.join(accepted) or 'none'}."
                )
    return factory(**(params or {}))


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """The value as a float, or an error that names the argument unless it is positive."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        wanted = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be {wanted} and finite, got {value!r}.")
    return number
