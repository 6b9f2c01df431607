"""From named columns of numbers, dates and text to the numeric table that a model is fitted on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from kfc_dask.arrays.inputs import block_rows
from kfc_dask.arrays.numbers import as_numbers
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.schema.names import match_columns
from kfc_dask.state import stored

_SAMPLE_CELLS, _SAMPLE_ROWS = 4_000_000, 100_000
# Rarer categories share one column, so that identifiers cannot swamp the table.
_MOST_CATEGORIES, _RAREST_SHARE = 32, 0.002


def as_text(column: pd.Series) -> pd.Series:
    """Values as a CSV would spell them; a whole number has no ".0"."""
    text = column.astype("str")
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def _categories(column: pd.Series) -> pd.Series:
    return as_text(column).str.strip().str.lower().fillna("")


def _numbers(block: pd.DataFrame, positions: np.ndarray) -> np.ndarray:
    # All floats at once: a wide table has many blocks, so work for each column would be quadratic.
    numbers = np.empty(block.shape, order="F")
    floats = np.array([dtype.kind == "f" for dtype in block.dtypes], bool)
    numbers[:, floats] = block.loc[:, floats].to_numpy(np.float64, na_value=np.nan)
    for at in np.flatnonzero(~floats).tolist():
        column = block.iloc[:, at]
        column = column.dt.total_seconds() if column.dtype.kind == "m" else column
        numbers[:, at] = as_numbers(column.to_frame(), [f"the column {column.name!r}"])[:, 0]
    if np.isinf(numbers).any():
        row, at = np.argwhere(np.isinf(numbers))[0]
        raise ValueError(
            f"Found infinity in the column {block.columns[at]!r}, "
            f"at data row {positions[row] + 1:,}."
        )
    return numbers


def _count_unseen(block: pd.DataFrame, known: list[np.ndarray]) -> list[int]:
    columns = (_categories(column) for _, column in block.items())
    return [(~c.isin([*seen, ""])).sum() for c, seen in zip(columns, known, strict=True)]


def _date_parts(column: pd.Series) -> list[pd.Series]:
    moments = pd.to_datetime(column, utc=True, format="ISO8601")
    days = (moments - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds() / 86_400
    return [days, moments.dt.month, moments.dt.day_of_week, moments.dt.hour]


@stored("columns", "target", "transformer", "raw", "roles", "log_offset")
@dataclass(frozen=True)
class Preprocessing:
    """What ``kfc-dask fit`` puts before a model.

    Attributes
    ----------
    columns : dict
        The features by name, each a ``"number"``, a ``"date"`` or ``"text"``.
    target : str
    transformer : ColumnTransformer or None
        Imputes, encodes and scales. None when the columns are predictions.
    raw : bool
        The model prepares the columns itself, so they are only picked by name.
    roles : dict
        The columns that held the rows' ``weight``, ``groups``, ``id`` and ``time``.
    log_offset : float or None
        The model was fitted on log(target + log_offset).
    """

    columns: dict[str, str]
    target: str
    transformer: Any = None
    raw: bool = False
    roles: Any = None
    log_offset: float | None = None

    def fitted(self, rows: Rows, seed: int) -> "Preprocessing":
        """With a transformer fitted on a uniform sample of the rows."""
        size = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // rows.width, 1000))
        expanded = rows.map(self._expanded, rows.positions())
        sample = sample_of(expanded, size, seed, "preprocessing").gather("sampling")
        from sklearn.impute import SimpleImputer  # slow to import

        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        encoder = OneHotEncoder(
            max_categories=_MOST_CATEGORIES,
            min_frequency=max(int(_RAREST_SHARE * len(sample)), 2),
            handle_unknown="infrequent_if_exist",
            sparse_output=False,
        )
        numeric = sample.select_dtypes("number").columns
        transformer = make_column_transformer(
            (make_pipeline(imputer, StandardScaler()), list(numeric)),
            (encoder, [name for name in sample.columns if name not in numeric]),
        )
        return replace(self, transformer=transformer.fit(sample))

    def apply(self, rows: Rows) -> Rows:
        if not isinstance(rows.like, pd.DataFrame):
            if rows.width != len(self.columns):
                raise ValueError(
                    f"X has {rows.width} columns; the model needs {list(self.columns)}."
                )
            rows = rows.map(pd.DataFrame, None, list(self.columns))
        else:
            names = match_columns(self.columns, rows.like.columns, "X")
            rows = rows.map(_renamed, names, list(self.columns))
        if self.raw:
            return rows.map(self._as_declared, like=pd.DataFrame(columns=list(self.columns)))
        if self.transformer is None:
            return rows.map(self._plain, like=self._plain(pd.DataFrame(columns=list(self.columns))))
        width = max(part.stop for part in self.transformer.output_indices_.values())
        rows = rows.limit(block_rows(width))
        rows = rows.scheduled() if len(rows.sizes) > 1 else rows  # so that blocks do not pile up
        return rows.map(self._transformed, rows.positions(), like=np.empty((0, width)))

    def unseen(self, text: Rows) -> list[int]:
        """For each text column, given in order, its values that the fit's sample did not hold."""
        known = self.transformer.named_transformers_["onehotencoder"].categories_
        return np.sum(text.per_block(_count_unseen, known, stage="checking categories"), 0).tolist()

    def _as_declared(self, block: pd.DataFrame) -> pd.DataFrame:
        text = [name for name, kind in self.columns.items() if kind == "text"]
        return block.assign(**{name: as_text(block[name]) for name in text})

    def _plain(self, block: pd.DataFrame) -> pd.DataFrame:
        if "text" in self.columns.values():
            return pd.DataFrame({name: as_text(block[name]) for name in self.columns})
        labels = [f"the column {name!r}" for name in self.columns]
        return pd.DataFrame(as_numbers(block, labels), columns=list(self.columns))

    def _expanded(self, block: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
        places: list[str] = []
        others: dict[str, Any] = {}
        for name, kind in self.columns.items():
            at = len(places) + len(others)
            if kind == "number":
                places.append(str(at))
            elif kind == "date":
                for i, part in enumerate(_date_parts(block[name])):
                    others[str(at + i)] = part.to_numpy(np.float64)
            else:
                others[str(at)] = _categories(block[name]).array
        numbers = block[[name for name, kind in self.columns.items() if kind == "number"]]
        frame = pd.DataFrame(_numbers(numbers, positions), columns=places, copy=False)
        if not others:
            return frame
        frame = pd.concat([frame, pd.DataFrame(others, copy=False)], axis=1)
        return frame[list(map(str, range(frame.shape[1])))]

    def _transformed(self, block: pd.DataFrame, positions: np.ndarray) -> np.ndarray:
        return self.transformer.transform(self._expanded(block, positions))


def _renamed(block: pd.DataFrame, names: list[str], ours: list[str]) -> pd.DataFrame:
    return block[names].set_axis(ours, axis=1)
