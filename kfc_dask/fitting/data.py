"""What ``fit`` was given: X, y, and the weights, groups, ids and times of the rows."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any

import dask
import numpy as np
import pandas as pd
from dask.base import tokenize

from kfc_dask.arrays.blocks import SparseRows, for_estimators
from kfc_dask.arrays.grids import Grid, is_data_array
from kfc_dask.arrays.inputs import (
    aligned,
    as_column,
    as_labelled,
    as_table,
    column_names,
    from_memory,
)
from kfc_dask.arrays.numbers import as_numbers, first_fault, raise_first
from kfc_dask.arrays.ranking import hashed_labels
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.io.store.fingerprints import content_hash
from kfc_dask.schema.names import as_text
from kfc_dask.schema.schema import Schema
from kfc_dask.smoother.calibration import RowBookkeeping


def _column(given: Any, name: str, tables: dict[str, Rows]) -> Rows:
    rows = as_column(given, name)
    wanted = sum(map(len, tables.values()))
    if len(rows) != wanted:
        raise ValueError(
            f"{name} has {len(rows):,} values, and needs {wanted:,}: one for each row of "
            f"{' and then of '.join(tables)}."
        )
    return rows


def _weight_fault(weights: np.ndarray, positions: np.ndarray) -> str | None:
    if (negative := weights < 0).any():
        return f"Found a negative sample_weight, first at row {positions[negative.argmax()]}."
    return first_fault(weights, positions, ["sample_weight"])


def _missing_fault(labels: np.ndarray, positions: np.ndarray, name: str) -> str | None:
    if (missing := pd.isna(labels)).any():
        return f"Found a missing label in {name}, first at row {positions[missing.argmax()]}."
    return None


def _id_labels(ids: np.ndarray) -> np.ndarray:
    if ids.dtype.kind in "iu":
        return np.array(ids)
    return as_text(pd.Series(ids)).fillna("").to_numpy(object)


def weight_column(given: Any, tables: dict[str, Rows]) -> Rows:
    if isinstance(given, Real):  # as scikit-learn takes it
        given = from_memory(np.full(sum(map(len, tables.values())), given))
    rows = _column(given, "sample_weight", tables)
    rows = rows.map(as_numbers, ["sample_weight"], like=np.empty(0))
    raise_first(rows.per_block(_weight_fault, rows.positions(), stage="checking weights"))
    return rows


def group_column(given: Any, tables: dict[str, Rows]) -> Rows:
    """The labels' hashes."""
    rows = _column(given, "groups", tables)
    if rows.like.dtype.kind not in "iub":
        faults = rows.per_block(_missing_fault, rows.positions(), "groups", stage="checking groups")
        raise_first(faults)
    return rows.map(hashed_labels, like=np.empty(0, np.uint64))


def id_column(given: Any, tables: dict[str, Rows]) -> Rows:
    """Integers as they are, and anything else as text."""
    rows = _column(given, "row_ids", tables)
    return rows.map(_id_labels, like=_id_labels(rows.like))


def time_kind(rows: Rows) -> str | None:
    """``"date"`` or ``"number"``, or None for a column that holds neither."""
    first = rows.window(0, 1).gather("checking times") if rows.like.dtype.kind == "O" else rows.like
    kind = pd.api.types.infer_dtype(first)
    if kind in ("datetime64", "datetime", "date", "period"):
        return "date"
    return "number" if kind in ("integer", "floating") else None


def _as_times(values: np.ndarray, kind: str) -> np.ndarray:
    """Numbers as they are, and dates as microseconds in UTC."""
    if kind == "number":
        return as_numbers(values, ["the times"])
    if pd.api.types.infer_dtype(values) == "period":
        values = pd.PeriodIndex(values).to_timestamp()
    moments = pd.to_datetime(values, utc=True).as_unit("us")
    return np.where(moments.isna(), np.nan, moments.asi8)


def _time_fault(times: np.ndarray, positions: np.ndarray) -> str | None:
    return first_fault(times, positions, ["the times"])


def _ends_if_ascending(values: np.ndarray, kind: str) -> tuple[float, float]:
    if kind == "number" and pd.api.types.infer_dtype(values) not in ("integer", "floating"):
        return np.nan, np.nan
    times = _as_times(values, kind)
    return (times[0], times[-1]) if (times[1:] >= times[:-1]).all() else (np.nan, np.nan)


def _are_ascending(rows: Rows, kind: str) -> bool:
    ends = np.ravel(rows.per_block(_ends_if_ascending, kind, stage="checking times"))
    return bool((ends[1:] >= ends[:-1]).all())


def time_column(given: Any, tables: dict[str, Rows]) -> Rows:
    rows = _column(given, "times", tables)
    if (kind := time_kind(rows)) is None:
        raise ValueError("The rows' times must be dates or numbers.")
    rows = rows.map(_as_times, kind, like=np.empty(0))
    raise_first(rows.per_block(_time_fault, rows.positions(), stage="checking times"))
    return rows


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
    times: Rows | None = None  # as numbers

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
    bookkeeping: RowBookkeeping = field(default_factory=lambda: RowBookkeeping(0))
    schema: Schema | None = None  # where a command has already fitted it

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
    """The arguments of ``fit``, unread.

    ``numbers`` says where the rows stood among the ``total`` of a table. ``times`` has a date or a
    number for each row, by which ``keep_last`` knows the latest.
    """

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
    times: Any = None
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
        whole, calibration = self._with_columns(whole, calibration)
        bookkeeping = RowBookkeeping(
            self.total or len((calibration or whole).X),
            grouped=self.groups is not None,
            time_kind=None if self.times is None else time_kind(as_column(self.times, "times")),
            groups_are_times=self.times is not None and self.times is self.groups,
        )
        return Tables(
            whole,
            calibration,
            as_predictions=bool(self.as_predictions),
            split_ratio=self.split_ratio,
            overlap=self.overlap,
            costly=dask.is_dask_collection(self.X),
            bookkeeping=bookkeeping,
        )

    def with_groups_as_times(self, if_ascending: bool = False) -> "FitData":
        """With ``groups`` for its times, if it has no others and they are dates or numbers.

        Numbers that go back at some point may be mere labels, which ``if_ascending`` leaves alone.
        """
        if self.times is not None or self.groups is None:
            return self
        groups = as_column(self.groups, "groups")
        if not len(groups) or (kind := time_kind(groups)) is None:
            return self
        if if_ascending and not _are_ascending(groups, kind):
            return self
        return replace(self, times=self.groups)

    def _with_columns(self, whole: Part, calibration: Part | None) -> tuple[Part, Part | None]:
        """Weights, groups and times go on from X's rows to X_l's. Ids are for X_l alone."""
        tables = {"X": whole.X} | ({"X_l": calibration.X} if calibration else {})
        columns: dict[str, Any] = {}
        if self.sample_weight is not None:
            columns["weights"] = weight_column(self.sample_weight, tables)
        if self.groups is not None:
            columns["groups"] = group_column(self.groups, tables)
        if self.times is not None:
            columns["times"] = time_column(self.times, tables)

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


def _grid(X: Any, y: Any) -> Grid | None:
    """The columns are along the one dimension that y lacks. A plain table stays as it is."""
    if not is_data_array(X) or (X.ndim <= 2 and getattr(y, "dims", None) != X.dims[1:]):
        return None
    lacking = [dim for dim in X.dims if dim not in getattr(y, "dims", ())]
    if len(lacking) != 1:
        raise ValueError(
            f"X has the dimensions {X.dims}, so y must be a DataArray with all of them but the one "
            "that holds the columns."
        )
    return Grid.of(X, lacking[0])


def flattened(data: FitData) -> FitData:
    """With a row for each cell of the grid."""
    if grid := _grid(data.X_l, data.y_l):
        data = replace(data, X_l=grid.table(), y_l=grid.column(data.y_l, "y_l"))
    if not (grid := _grid(data.X, data.y)):
        return data
    names = ("y", "sample_weight", "groups", "row_ids", "times")
    given = {name: getattr(data, name) for name in names}
    columns = {name: grid.column(each, name) for name, each in given.items() if each is not None}
    return replace(data, X=grid.table(), **columns)


_ARGUMENTS = {
    "X": "X",
    "y": "y",
    "P": "pred_features",
    "weights": "sample_weight",
    "groups": "groups",
    "ids": "row_ids",
    "times": "the rows' times",
    "numbers": "the rows' numbers",
}


def data_fingerprints(tables: Tables) -> dict[str, str]:
    """By the name of each argument, so that a checkpoint can say in what another fit differs."""
    found = {
        name: str(getattr(tables, name)) for name in ("as_predictions", "split_ratio", "overlap")
    }
    for suffix, part in tables.parts.items():
        for attribute, name in _ARGUMENTS.items():
            rows = getattr(part, attribute)
            if rows is not None and not (attribute == "P" and tables.as_predictions):
                found[name + suffix] = f"{content_hash(rows)} {tokenize(column_names(rows))}"
    return found
