"""What ``fit`` was given."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import dask

from kfc_dask.arrays.inputs import aligned, as_labelled, as_table
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.arrays.sparse import SparseRows, for_estimators
from kfc_dask.fitting.row_columns import group_column, id_column, weight_column
from kfc_dask.model.intake import Intake


@dataclass(frozen=True)
class Part:
    """Some rows, their numbers in the user's data, and what else was given for each of them."""

    X: Rows
    y: Rows
    numbers: Rows
    P: Rows | None = None
    folds: Rows | None = None  # of cross-fitting
    weights: Rows | None = None
    groups: Rows | None = None  # the labels' hashes
    ids: Rows | None = None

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
    intake: Intake = field(default_factory=lambda: Intake(0))

    def with_parts(self, change: Callable[[Part], Part]) -> "Tables":
        calibration = self.calibration and change(self.calibration)
        return replace(self, whole=change(self.whole), calibration=calibration)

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
        if isinstance(rows.like, SparseRows):  # whose blocks no Dask array of ours describes
            return for_estimators(rows.gather()) if rows.eager else None
        return rows.to_dask() if self.is_lazy else rows.gather()


@dataclass(frozen=True)
class FitData:
    """The arguments of ``fit``, unread. ``numbers`` says where rows stood among ``total``."""

    X: Any
    y: Any
    X_l: Any = None
    y_l: Any = None
    split_ratio: float = 0.5
    overlap: float = 0.0
    pred_features: Any = None
    as_predictions: bool = False
    _: KW_ONLY
    sample_weight: Any = None
    groups: Any = None
    row_ids: Any = None
    checkpoint: Any = None
    numbers: Rows | None = None
    total: int | None = None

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
        intake = Intake(
            self.total or len((calibration or whole).X), grouped=self.groups is not None
        )
        parts = self._with_columns(whole, calibration)
        return Tables(*parts, bool(self.as_predictions), *shares, costly, intake)

    def _with_columns(self, whole: Part, calibration: Part | None) -> tuple[Part, Part | None]:
        """With X_l, weights and groups go on from X's rows to its rows. Ids are its alone."""
        tables = {"X": whole.X} | ({"X_l": calibration.X} if calibration else {})
        columns: dict[str, Any] = {}
        if self.sample_weight is not None:
            columns["weights"] = weight_column(self.sample_weight, tables)
        if self.groups is not None:
            columns["groups"] = group_column(self.groups, tables)

        def filled(part: Part, start: int) -> Part:
            stop = start + len(part.X)
            own = {n: r.window(start, stop) if calibration else r for n, r in columns.items()}
            return replace(part, **{n: rows.with_sizes(part.X.sizes) for n, rows in own.items()})

        last = filled(calibration, len(whole.X)) if calibration else filled(whole, 0)
        if self.row_ids is not None:
            ids = id_column(self.row_ids, {"X_l" if calibration else "X": last.X})
            last = replace(last, ids=ids.with_sizes(last.X.sizes))
        return (filled(whole, 0), last) if calibration else (last, None)


def one_way(**used: bool) -> None:
    if len(chosen := [name for name, is_used in used.items() if is_used]) > 1:
        raise ValueError(f"{' and '.join(chosen)} are different ways to fit: pass only one.")
