"""What ``fit`` was given."""

from dataclasses import dataclass, field, replace
from typing import Any

import dask

from kfc_dask.arrays.inputs import aligned, as_labelled, as_table
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset


@dataclass(frozen=True)
class Part:
    """Some rows, their numbers in the user's data, and their predictions where those are given."""

    X: Rows
    y: Rows
    numbers: Rows
    P: Rows | None = None
    folds: Rows | None = None  # of cross-fitting

    def subset(self, chosen: Subset) -> "Part":
        present = {name: rows for name, rows in vars(self).items() if rows is not None}
        return Part(**{name: chosen.of(rows) for name, rows in present.items()})


@dataclass(frozen=True)
class Tables:
    """The data as rows: ``whole`` is (X, y), and ``calibration`` is (X_l, y_l) if they were given.

    ``costly`` says that X is the user's own Dask graph, which a fit should not compute often.
    """

    whole: Part
    calibration: Part | None = None
    as_predictions: bool = False
    split_ratio: float = 0.5
    overlap: float = 0.0
    costly: bool = False

    @property
    def parts(self) -> dict[str, Part]:
        """By the suffix of their names in messages."""
        return {"": self.whole} | ({"_l": self.calibration} if self.calibration else {})

    @property
    def is_lazy(self) -> bool:
        return not all(part.X.eager and part.y.eager for part in self.parts.values())

    def view(self, rows: Rows | None) -> Any:
        """Rows in the form that the data came in: in memory, or lazy."""
        if rows is None:
            return None
        return rows.to_dask() if self.is_lazy else rows.gather()


@dataclass(frozen=True)
class FitData:
    """The arguments of ``fit``, unread. ``numbers`` says where rows stood in a larger table."""

    X: Any
    y: Any
    X_l: Any = None
    y_l: Any = None
    split_ratio: float = 0.5
    overlap: float = 0.0
    pred_features: Any = None
    as_predictions: bool = False
    numbers: Rows | None = field(default=None, kw_only=True)

    def opened(self) -> Tables:
        if (self.X_l is None) != (self.y_l is None):
            raise ValueError("Both 'X_l' and 'y_l' must be provided together.")
        one_way(
            X_l=self.X_l is not None,
            pred_features=self.pred_features is not None,
            as_predictions=self.as_predictions,
        )
        X, y = as_labelled(self.X, self.y)
        whole, calibration = Part(X, y, self.numbers or X.positions()), None
        if self.as_predictions:
            whole = replace(whole, P=X)
        elif self.pred_features is not None:
            P = as_table(self.pred_features, "pred_features")
            whole = replace(whole, P=aligned(P, "pred_features", X, "X"))
        elif self.X_l is not None:
            X_l, y_l = as_labelled(self.X_l, self.y_l, ("X_l", "y_l"))
            calibration = Part(X_l, y_l, X_l.positions())
        shares = self.split_ratio, self.overlap
        costly = dask.is_dask_collection(self.X)
        return Tables(whole, calibration, bool(self.as_predictions), *shares, costly)


def one_way(**used: bool) -> None:
    if len(chosen := [name for name, is_used in used.items() if is_used]) > 1:
        raise ValueError(f"{' and '.join(chosen)} are different ways to fit: pass only one.")
