"""Which rows train the base estimators and which calibrate, for each way of calling ``fit``."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from kfc_dask.blocked.folds import fold_ranks
from kfc_dask.blocked.inputs import aligned, as_labelled, as_table
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.sampling import Subset, shuffled_ranks


@dataclass
class TrainingContext:
    """The two parts of the data given to ``fit``.

    Attributes
    ----------
    X_k, y_k : array or None
        The rows that train the base estimators; None when predictions were given.
    X_l, y_l : array
        The calibration rows.
    as_predictions : bool
        Whether ``X_l`` is the prediction matrix itself.
    pred_features : array or None
        The calibration rows' predictions, when they were given beside ``X``.
    """

    X_k: Any
    y_k: Any
    X_l: Any
    y_l: Any
    as_predictions: bool = False
    pred_features: Any = None


@dataclass(frozen=True)
class Part:
    """Some rows, their numbers in the user's data, and their predictions where those are given."""

    X: Rows
    y: Rows
    sources: Rows
    P: Rows | None = None
    folds: Rows | None = None  # of cross-fitting

    def subset(self, chosen: Subset) -> "Part":
        present = {name: rows for name, rows in vars(self).items() if rows is not None}
        return Part(**{name: chosen.of(rows) for name, rows in present.items()})


@dataclass(frozen=True)
class Division:
    """``given`` holds the tables as passed to ``fit``: (X, y), then (X_l, y_l) if there are any."""

    given: list[Part]
    training: Part | None
    calibration: Part
    as_predictions: bool = False

    @property
    def is_lazy(self) -> bool:
        return not all(table.X.local and table.y.local for table in self.given)

    def view(self, rows: Rows | None, label: str) -> Any:
        """Rows in the form that the data came in: in memory, or lazy."""
        if rows is None:
            return None
        return rows.to_dask(label) if self.is_lazy else rows.gather()

    def context(self) -> TrainingContext:
        training, calibration, view = self.training, self.calibration, self.view
        return TrainingContext(
            view(training.X if training else None, "X_k"),
            view(training.y if training else None, "y_k"),
            view(calibration.X, "X_l"),
            view(calibration.y, "y_l"),
            self.as_predictions,
            None if self.as_predictions else view(calibration.P, "pred_features"),
        )


def _whole(X: Any, y: Any, names: tuple[str, str] = ("X", "y")) -> Part:
    table, targets = as_labelled(X, y, names)
    numbers = y.numbers if isinstance(y, Rows) else None
    return Part(table, targets, table.positions() if numbers is None else numbers)


def split_points(rows: int, split_ratio: float, overlap: float) -> tuple[int, int]:
    """Where in the shuffle the training part ends, and where the calibration part starts."""
    check_scalar(
        split_ratio, "split_ratio", Real, min_val=0, max_val=1, include_boundaries="neither"
    )
    widest = 2 * min(split_ratio, 1 - split_ratio)
    check_scalar(overlap, "overlap", Real, min_val=0, max_val=widest + 1e-12)
    end, start = int(rows * (split_ratio + overlap / 2)), int(rows * (split_ratio - overlap / 2))
    if not end or start >= rows:
        raise ValueError(
            f"Too few rows to split: n_samples={rows} with split_ratio={split_ratio} leaves "
            "a part empty."
        )
    return end, start


def divide_rows(
    X: Any,
    y: Any,
    X_l: Any = None,
    y_l: Any = None,
    split_ratio: float = 0.5,
    overlap: float = 0.0,
    pred_features: Any = None,
    as_predictions: bool = False,
    *,
    seed: int,
    most: int | None = None,
    cross_fit: int | None = None,
) -> Division:
    """Apply the fit mode, and sample the calibration part down to ``most`` rows."""
    if (X_l is None) != (y_l is None):
        raise ValueError("Both 'X_l' and 'y_l' must be provided together.")
    modes = {"X_l": X_l is not None, "pred_features": pred_features is not None}
    chosen = [
        name
        for name, used in (
            modes | {"as_predictions": as_predictions, "cross_fit": cross_fit is not None}
        ).items()
        if used
    ]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(chosen)} are different ways to fit: pass only one.")

    whole = _whole(X, y)
    given, training, calibration, start = [whole], None, whole, 0
    if as_predictions:
        calibration = replace(whole, P=whole.X)
    elif pred_features is not None:
        P = aligned(as_table(pred_features, "pred_features"), "pred_features", whole.X, "X")
        calibration = replace(whole, P=P)
    elif X_l is not None:
        training, calibration = whole, _whole(X_l, y_l, ("X_l", "y_l"))
        given.append(calibration)
    elif cross_fit is not None:
        if len(whole.X) < cross_fit:
            raise ValueError(f"Too few rows: n_samples={len(whole.X)} and cross_fit={cross_fit}.")
        # The shuffle of the tuning folds: a validation row and its neighbours then come from
        # different base models, as a query and its neighbours will.
        folds = fold_ranks(whole.X, seed).map(np.remainder, cross_fit)
        training = calibration = replace(whole, folds=folds)
    else:
        end, start = split_points(len(whole.X), split_ratio, overlap)
        training = whole.subset(Subset.ranked(shuffled_ranks(whole.X, seed, "split"), 0, end))

    size = len(calibration.X)
    start = max(start, size - (most or size))
    if start:
        ranks = shuffled_ranks(calibration.X, seed, "split")
        calibration = calibration.subset(Subset.ranked(ranks, start, size))
    return Division(given, training, calibration, bool(as_predictions))
