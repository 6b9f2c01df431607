"""A fitted model's state as JSON, with its large values and foreign objects set aside.

Anything but a JSON scalar or list becomes a one-key object whose key says what it is.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.rows import Rows
from kfc_dask.state import is_stored

_INLINE_ITEMS, _INLINE_CHARACTERS = 64, 4096
_JSON_SCALARS = {str, int, float, bool, type(None)}


def _is_long_json(value: Any) -> bool:
    """Whether this is a long text, or a long list that JSON holds as it is."""
    if type(value) is list:
        return len(value) > _INLINE_ITEMS and set(map(type, value)) <= _JSON_SCALARS
    return type(value) is str and len(value) > _INLINE_CHARACTERS


@dataclass
class Encoder:
    """Collects what is stored beside the JSON, which refers to each by its place in a list.

    With ``inline``, long texts and lists stay in the JSON.
    """

    inline: bool = False
    tables: list[Rows] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)
    blobs: list[bytes] = field(default_factory=list)
    foreign: list[Any] = field(default_factory=list)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": self(np.array([value]))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if not self.inline and _is_long_json(value):
            return {"json": self(json.dumps(value, separators=(",", ":")).encode())}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is bytes:
            return {"bytes": _appended(self.blobs, value)}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if type(value) is list:
            return list(map(self, value))
        if type(value) is tuple:
            return {"tuple": self(list(value))}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: self(item) for key, item in value.items()}}
        if type(value) is dict:
            return {"pairs": [self(list(value)), self(list(value.values()))]}
        if isinstance(value, pd.DataFrame) and value.index.inferred_type == "string":
            return {"named_rows": self([value.reset_index(drop=True), value.index.tolist()])}
        if isinstance(value, pd.DataFrame):
            return {"frame": self({name: np.asarray(value[name]) for name in value})}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufmMUOT":
            return self._array(value)
        if isinstance(value, Rows):
            return {"table": _appended(self.tables, value)}
        if is_stored(value):
            state = {name: self(item) for name, item in value.to_state().items()}
            return {"object": {"class": type(value).__name__, "state": state}}
        return {"skops": _appended(self.foreign, value)}

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        kind = array.dtype.kind
        if kind in "mM":
            return {"times": {"dtype": array.dtype.str, "ticks": self(array.astype(np.int64))}}
        if kind in "UOT" or array.size <= _INLINE_ITEMS:
            dtype = "T" if kind == "T" else array.dtype.str
            items = array.reshape(-1).tolist()
            return {"array": {"dtype": dtype, "shape": array.shape, "items": self(items)}}
        return {"zarr": _appended(self.arrays, array)}


def _appended(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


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
            case "json":
                return json.loads(self(body))
            case "tuple":
                return tuple(self(body))
            case "dict":
                return {key: self(item) for key, item in body.items()}
            case "pairs":
                return dict(zip(*self(body), strict=True))
            case "frame":
                return pd.DataFrame(self(body))
            case "named_rows":
                frame, names = self(body)
                return frame.set_axis(names)
            case "times":
                return self(body["ticks"]).astype(body["dtype"])
            case "array":
                items = self(body["items"])
                if np.dtype(body["dtype"]).kind == "O":  # whose items may be sequences
                    return np.fromiter(items, object, len(items)).reshape(body["shape"])
                return np.array(items, body["dtype"]).reshape(body["shape"])
            case "object":
                return self.classes[body["class"]](self({"dict": body["state"]}))
        # The place becomes part of a file's name.
        if type(body) is not int:
            raise ValueError(f"The model refers to the {kind} {body!r}, which is not a number.")
        return self.stored[kind](body)
