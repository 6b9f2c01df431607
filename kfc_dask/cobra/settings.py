"""Checks of constructor arguments, made before any data is touched."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from kfc_dask.components.registry import positive


def check_chunk(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "auto":
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be 'auto' or a positive number of rows, got {value!r}.")
    return int(value)


def check_candidates(name: str, given: Any, *, or_zero: bool = False) -> np.ndarray | None:
    if given is None:
        return None
    values = np.atleast_1d(given)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must be a flat list of at least one number, got {given!r}.")
    return np.array([positive(f"Each of {name}", v, or_zero=or_zero) for v in values.tolist()])


def check_settings(model: Any) -> None:
    check_scalar(model.max_iter, "max_iter", Integral, min_val=1)
    check_scalar(model.n_cv, "n_cv", Integral, min_val=2)
    if model.cross_fit is not None:
        check_scalar(model.cross_fit, "cross_fit", Integral, min_val=2)
    positive("min_weight", model.min_weight, or_zero=True)
    for name in ("max_calibration_rows", "max_validation_rows"):
        if getattr(model, name) is not None:
            check_scalar(getattr(model, name), name, Integral, min_val=1)
    for name in ("norm_constant", "norm_constant_x", "norm_constant_y"):
        if getattr(model, name, None) is not None:
            positive(name, getattr(model, name))
    for name in ("query_chunk", "calibration_chunk"):
        check_chunk(name, getattr(model, name))
