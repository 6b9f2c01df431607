"""A fitted model's state as JSON, with its big arrays and foreign objects set aside.

Anything but a JSON scalar or list becomes a one-key object whose key says what it is.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.rows import Rows
from kfc_dask.state import is_stored

_INLINE_ITEMS = 64


@dataclass
class Encoder:
    """Collects what is stored beside the JSON, which refers to each by its place in a list."""

    tables: list[Rows] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)
    foreign: list[Any] = field(default_factory=list)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": self(np.array([value]))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if type(value) is list:
            return list(map(self, value))
        if type(value) is tuple:
            return {"tuple": list(map(self, value))}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: self(item) for key, item in value.items()}}
        if isinstance(value, pd.DataFrame):
            return {"frame": self({name: np.asarray(value[name]) for name in value})}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufUO":
            return self._array(value)
        if isinstance(value, Rows):
            self.tables.append(value)
            return {"table": len(self.tables) - 1}
        if is_stored(value):
            state = {name: self(item) for name, item in value.to_state().items()}
            return {"object": {"class": type(value).__name__, "state": state}}
        self.foreign.append(value)
        return {"skops": len(self.foreign) - 1}

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind in "UO" or array.size <= _INLINE_ITEMS:
            items = self(array.reshape(-1).tolist())
            return {"array": {"dtype": array.dtype.str, "shape": array.shape, "items": items}}
        self.arrays.append(array)
        return {"zarr": len(self.arrays) - 1}


@dataclass
class Decoder:
    """``classes`` make objects from their states, and ``stored`` reads what was set aside."""

    classes: Mapping[str, Callable[[dict[str, Any]], Any]]
    stored: Mapping[str, Callable[[int], Any]]

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, dict):
            return value
        ((kind, body),) = value.items()
        match kind:
            case "scalar":
                return self(body)[0]
            case "float":
                return float(body)
            case "tuple":
                return tuple(self(body))
            case "dict":
                return {key: self(item) for key, item in body.items()}
            case "frame":
                return pd.DataFrame(self(body))
            case "array":
                return np.array(self(body["items"]), body["dtype"]).reshape(body["shape"])
            case "object":
                return self.classes[body["class"]](self({"dict": body["state"]}))
        return self.stored[kind](body)
