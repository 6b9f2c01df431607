"""The columns of ``predict_frame``: which were asked for, their names, and their order."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kfc_dask.uncertainty.distribution import check_quantiles
from kfc_dask.uncertainty.sets import sets_of


@dataclass(frozen=True)
class Wanted:
    """``interval`` and ``sets`` are coverages."""

    interval: float | None = None
    quantiles: Any = None
    proba: bool = False
    support: bool = False
    sets: float | None = None
    per_class: bool = True
    interval_method: str | None = None

    @property
    def levels(self) -> list[float]:
        return [] if self.quantiles is None else check_quantiles(self.quantiles).tolist()

    def names(self, classes: np.ndarray | None, has_rows: bool) -> list[str]:
        """For a model with these classes, which ``has_rows`` to calibrate on or not."""
        bounded, in_sets = self.interval is not None, self.sets is not None
        if (bounded or self.levels) and classes is not None:
            what = "An interval needs" if bounded else "Quantiles need"
            raise ValueError(f"{what} a regressor, and this is a classifier.")
        if (self.proba or in_sets) and classes is None:
            what = "Probabilities" if self.proba else "Sets"
            raise ValueError(f"{what} need a classifier, and this is a regressor.")
        if (self.support or bounded or in_sets or self.levels) and not has_rows:
            raise ValueError(
                "Intervals, quantiles, sets and support need a model that has calibration rows."
            )
        if len(set(self.levels)) < len(self.levels):
            raise ValueError("A quantile is listed twice, and two columns cannot have one name.")
        labels = [] if classes is None else classes.tolist()
        return [
            "prediction",
            *["lower", "upper"] * bounded,
            *(f"q{level:.12g}" for level in self.levels),
            *(f"proba_{label}" for label in labels if self.proba),
            *(f"set_{label}" for label in labels if in_sets),
            *["support"] * bool(self.support),
        ]


def around_prediction(
    columns: np.ndarray,
    intervals: int,
    with_prediction: bool,
    limits: tuple[float | None, float | None] = (None, None),
) -> np.ndarray:
    """Stretch intervals until they hold the prediction, but not beyond the ``limits``.

    Their bounds follow the prediction in pairs.
    """
    columns, end = columns.copy(), 1 + 2 * intervals
    columns[:, 1:end:2] = np.minimum(columns[:, 1:end:2], columns[:, :1]).clip(*limits)
    columns[:, 2:end:2] = np.maximum(columns[:, 2:end:2], columns[:, :1]).clip(*limits)
    return columns if with_prediction else columns[:, 1:]


def class_columns(shares: np.ndarray, proba: bool, least: np.ndarray | None) -> np.ndarray:
    """The likeliest class's place, any probabilities, and any set."""
    sets = [] if least is None else [sets_of(shares, least)]
    return np.column_stack([shares.argmax(axis=1), *[shares] * bool(proba), *sets]).astype(float)


def set_columns(names: Iterable[str]) -> list[str]:
    """Those that say yes or no."""
    return [name for name in names if name.startswith("set_")]
