"""The targets and weights of a fit, checked and brought to the form that it works on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import compute_class_weight

from kfc_dask.arrays.labels import encode, find_classes
from kfc_dask.arrays.numbers import advising_on_raw_tables, as_numbers, largest_magnitude
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.smoother.calibration import RowBookkeeping


@dataclass(frozen=True, eq=False)
class Targets:
    """What a fit must know of its data beforehand.

    A classifier has its ``classes``, and a regressor the ``largest`` magnitude of y. Where X is
    part of the space, ``largest_input`` is that of X.
    """

    classes: np.ndarray | None = None
    largest: float = 0.0
    largest_input: float = 0.0

    @classmethod
    def of(cls, tables: Tables, classifier: bool, numeric: bool = False) -> "Targets":
        """Check y, and with ``numeric`` also X, before any base estimator meets them."""
        parts = tables.parts.items()
        if classifier:
            found = cls(classes=find_classes([part.y for _, part in parts]))
        else:
            largest, *_ = [largest_magnitude(part.y, f"y{end}") for end, part in parts]
            found = cls(largest=largest)
        with advising_on_raw_tables():
            inputs = [largest_magnitude(part.X, f"X{end}") for end, part in parts if numeric]
        return replace(found, largest_input=inputs[0]) if inputs else found

    def coded(self, y: Rows) -> Rows:
        """y in float64: its numbers, or each label's index among the classes."""
        if self.classes is None:
            return y.map(as_numbers, ["y"], like=np.empty(0))
        return y.map(encode, self.classes, like=np.empty(0))


def _logarithms(y: np.ndarray, numbers: np.ndarray, offset: float) -> np.ndarray:
    values = as_numbers(y, ["y"])
    if (outside := (values < 0) | (values + offset == 0)).any():
        raise ValueError(
            f"The target of row {numbers[outside.argmax()]} is {values[outside.argmax()]:g}, and "
            "--log-target cannot take its logarithm."
        )
    return np.log(values + offset)


def log_offset(y: Rows) -> float:
    """What is added to y before its logarithm: 0 if it is positive, and 1 if it has zeros."""
    return float(min(y.per_block(np.min, stage="checking y")) <= 0)


def logged(part: Part, offset: float | None) -> Part:
    """The part with log(y + offset) as its target, or unchanged if there is no offset."""
    if offset is None:
        return part
    return replace(part, y=part.y.map(_logarithms, part.numbers, offset, like=np.empty(0)))


def _class_totals(y: np.ndarray, weights: np.ndarray | None, classes: np.ndarray) -> np.ndarray:
    return np.bincount(encode(y, classes).astype(np.intp), weights, len(classes))


def _row_weights(
    y: np.ndarray, weights: Any, classes: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    """Each row's weight times its class's factor, which is 1 for an unknown class."""
    codes = np.nan_to_num(encode(y, classes), nan=-1).astype(np.intp)
    return np.append(factors, 1.0)[codes] * (1.0 if weights is None else weights)


def _class_weights(tables: Tables, class_weight: Any) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and the factor by which ``class_weight`` multiplies each one's weights."""
    if not (isinstance(class_weight, dict) or str(class_weight) == "balanced"):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, got {class_weight!r}.")
    parts = tables.parts.values()
    classes = find_classes([part.y for part in parts])
    totals = sum(
        sum(part.y.per_block(_class_totals, part.weights, classes, stage="checking y"))
        for part in parts
    )
    factors = compute_class_weight(class_weight, classes=classes, y=classes, sample_weight=totals)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative, got {class_weight!r}.")
    return classes, factors


def _without_zero_weights(part: Part) -> Part:
    if part.weights is None:
        return part
    present = Subset.where(part.weights.map(np.greater, 0))
    if not sum(present.counts):
        raise ValueError("Every weight is zero: at least one row must count.")
    return part.subset(present)


def _with_class_weights(part: Part, bookkeeping: RowBookkeeping) -> Part:
    if bookkeeping.class_weights is None:
        return part
    weights = part.y.map(
        _row_weights, part.weights, bookkeeping.classes, bookkeeping.class_weights, like=np.empty(0)
    )
    return _without_zero_weights(replace(part, weights=weights))


def _with_weights_divided(part: Part, unit: float) -> Part:
    if part.weights is None and unit != 1:
        part = replace(part, weights=part.y.map(np.ones_like, float, like=np.empty(0)))
    return replace(part, weights=part.weights and part.weights.map(np.divide, unit))


def _range_and_share(weights: np.ndarray, rows: int) -> tuple[float, float, float]:
    return weights.min(), weights.max(), (weights / rows).sum()


def weighted(tables: Tables, class_weight: Any = None) -> Tables:
    """The data of a fit, with class weights applied and the weights scaled to a mean of one.

    Rows of weight zero are dropped, and so are weights that are all equal.
    """
    tables, bookkeeping = tables.with_parts(_without_zero_weights), tables.bookkeeping
    if class_weight is not None:
        classes, factors = _class_weights(tables, class_weight)
        bookkeeping = replace(bookkeeping, classes=classes, class_weights=factors)
        tables = tables.with_parts(lambda part: _with_class_weights(part, bookkeeping))
    columns = [part.weights for part in tables.parts.values() if part.weights is not None]
    if not columns:
        return tables
    rows, stage = sum(map(len, columns)), "checking weights"
    found = [
        each for column in columns for each in column.per_block(_range_and_share, rows, stage=stage)
    ]
    lows, highs, shares = np.array(found).T
    equal = lows.min() == highs.max()
    unit = float(lows[0] if equal else shares.sum())
    tables = tables.with_parts(
        lambda part: replace(part, weights=None) if equal else _with_weights_divided(part, unit)
    )
    return replace(tables, bookkeeping=replace(bookkeeping, weight_unit=unit))


def weighted_like(part: Part, bookkeeping: RowBookkeeping) -> Part:
    """The rows of an update, on the scale of the fit's. Without weights each has weight one."""
    return _with_weights_divided(
        _with_class_weights(_without_zero_weights(part), bookkeeping), bookkeeping.weight_unit
    )
