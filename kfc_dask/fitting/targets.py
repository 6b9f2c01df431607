"""The targets of a fit, checked: numbers, or labels with their classes."""

from dataclasses import dataclass, replace

import numpy as np

from kfc_dask.arrays.labels import encode, find_classes
from kfc_dask.arrays.numbers import advising_on_raw_tables, as_numbers, largest_magnitude
from kfc_dask.arrays.rows import Rows
from kfc_dask.fitting.data import Part, Tables


@dataclass(frozen=True, eq=False)
class Targets:
    """A classifier's ``classes``, or else max |y|; and max |X| where X is part of the space."""

    classes: np.ndarray | None = None
    largest: float = 0.0
    largest_input: float = 0.0

    @classmethod
    def of(cls, tables: Tables, classifier: bool, numeric: bool = False) -> "Targets":
        """With ``numeric``, X is checked too: before a base estimator meets it."""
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
        """As float64: the numbers, or each label's place among the classes."""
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
    """0 for a positive target, and 1 for one that has zeros."""
    return float(min(y.survey(np.min, stage="checking y")) <= 0)


def logged(part: Part, offset: float | None) -> Part:
    if offset is None:
        return part
    return replace(part, y=part.y.map(_logarithms, part.numbers, offset, like=np.empty(0)))
