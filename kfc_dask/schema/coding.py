"""A raw table as numbers: coded for boosters, with gaps and categories, and dense for the rest."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.inputs import block_rows
from kfc_dask.arrays.numbers import as_numbers
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.schema.preprocessing import as_text
from kfc_dask.state import stored

_SAMPLE_CELLS, _SAMPLE_ROWS = 4_000_000, 100_000
# Rarer values are one category together, so an identifier column becomes constant and is dropped.
_FEWEST_A_CATEGORY, _MOST_CATEGORIES = 3, 1000
# The most that scikit-learn's booster takes.
_MOST_FRAME_CATEGORIES = 255
_MOST_INDICATORS, _RAREST_INDICATOR = 32, 0.002
_DATE_PARTS = ("", " (month)", " (weekday)", " (hour)")
_ISO_DATE = r"\s*\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?\s*"
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "complex")


def _kind(column: pd.Series) -> str:
    values = column.dropna()
    found = pd.api.types.infer_dtype(values)
    if found in _NUMBERS:
        return "number"
    if found.startswith("timedelta"):
        return "duration"
    spelled = found == "string" and len(values) and values.str.fullmatch(_ISO_DATE).all()
    return "date" if spelled or found.startswith("date") else "text"


def _category_text(column: pd.Series) -> pd.Series:
    return as_text(column).str.strip().str.lower()


@stored("place", "name", "kind", "categories")
@dataclass(frozen=True)
class Column:
    """The table's column at ``place``. A text column lists its categories, commonest first."""

    place: int
    name: str
    kind: str
    categories: list[str]

    @classmethod
    def of(cls, place: int, name: str, sample: pd.Series) -> Self:
        kind, categories = _kind(sample), []
        if kind == "text":
            counts = (
                _category_text(sample)
                .value_counts()
                .sort_index()
                .sort_values(ascending=False, kind="stable")
            )
            categories = counts[counts >= _FEWEST_A_CATEGORY].index[:_MOST_CATEGORIES].tolist()
        return cls(place, name, kind, categories)

    @property
    def names(self) -> list[str]:
        return [self.name + part for part in (_DATE_PARTS if self.kind == "date" else [""])]

    def coded(self, values: pd.Series) -> np.ndarray:
        """Shape (rows, names), with NaN for gaps. Unlisted text gets the last code."""
        if values.isna().all():  # of whatever type
            return np.full((len(values), len(self.names)), np.nan)
        if self.kind == "text":
            text = _category_text(values)
            codes = pd.Index(self.categories, dtype="str").get_indexer(text) % (
                len(self.categories) + 1
            )
            return np.where(text.isna() | (text == ""), np.nan, codes)[:, None]
        if self.kind == "number":
            return as_numbers(values.to_frame(), [f"the column {self.name!r}"])
        try:
            if self.kind == "duration":
                return pd.to_timedelta(values).dt.total_seconds().to_numpy(np.float64)[:, None]
            if values.dtype.kind in "iuf":
                raise ValueError("it holds plain numbers")
            moments = pd.to_datetime(values, utc=True, format="ISO8601").dt
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Expected a {self.kind} in the column {self.name!r}: {error}"
            ) from None
        seconds = (moments.tz_localize(None) - pd.Timestamp(0).as_unit("s")).dt.total_seconds()
        return np.column_stack([seconds / 86_400, moments.month, moments.day_of_week, moments.hour])


@stored("columns", "kept", "sizes", "numbers", "indicators")
@dataclass(frozen=True, eq=False)
class TableCoder:
    """Codes a table's ``columns``, and keeps those of the results that are not constant.

    ``sizes`` has each kept column's number of categories, or 0. The dense form has ``numbers``,
    rows of (column, median, centre, spread, least, greatest), and then ``indicators``, rows of
    (column, value) where the value is a category's code, or NaN to mark the column's gaps.
    """

    columns: list[Column]
    kept: np.ndarray
    sizes: np.ndarray
    numbers: np.ndarray
    indicators: np.ndarray

    @classmethod
    def fitted(cls, X: Rows, seed: int) -> Self:
        """From a uniform sample of the rows."""
        size = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // X.width, 1000))
        sample = pd.DataFrame(sample_of(X, size, seed, "preprocessing").gather("sampling"))
        names = (
            list(map(str, sample))
            if isinstance(X.like, pd.DataFrame)
            else [f"x{i}" for i in sample]
        )
        columns = [Column.of(i, name, sample.iloc[:, i]) for i, name in enumerate(names)]
        coded = _coded(sample, columns)
        coded[np.isinf(coded)] = np.nan  # named with its row when the whole table is coded
        sizes = np.array(
            [len(c.categories) + 1 if c.kind == "text" else 0 for c in columns for _ in c.names]
        )
        varies = pd.DataFrame(coded).nunique(dropna=False).to_numpy() > 1
        kept = np.flatnonzero(varies) if varies.any() else np.zeros(1, np.int64)
        numbers, indicators = [], []
        for at, (values, size) in enumerate(zip(coded[:, kept].T, sizes[kept], strict=True)):
            known = values[~np.isnan(values)]
            if size:
                shares = np.bincount(known.astype(np.intp), minlength=size) / len(values)
                common = np.flatnonzero(shares >= _RAREST_INDICATOR)[:_MOST_INDICATORS]
                indicators += [(at, code) for code in common[: 1 if len(common) == 2 else None]]
            elif len(known):
                centre, spread = known.mean(), known.std() or 1.0
                numbers.append((at, np.median(known), centre, spread, known.min(), known.max()))
            if len(known) <= (1 - _RAREST_INDICATOR) * len(values):
                indicators.append((at, np.nan))
        return cls(
            columns,
            kept,
            sizes[kept],
            np.reshape(numbers, (-1, 6)),
            np.reshape(indicators, (-1, 2)),
        )

    @property
    def names(self) -> list[str]:
        every = [name for column in self.columns for name in column.names]
        return [every[at] for at in self.kept]

    @property
    def dense_names(self) -> list[str]:
        names, owners = self.names, [c for c in self.columns for _ in c.names]
        found = [names[int(at)] for at in self.numbers[:, 0]]
        for at, code in self.indicators:
            values = [*owners[self.kept[int(at)]].categories, "(other)"]
            found.append(
                f"{names[int(at)]} = {'(missing)' if np.isnan(code) else values[int(code)]}"
            )
        return found

    def apply(self, X: Rows) -> Rows:
        """The coded table."""
        X = X.limit(block_rows(max(X.width, len(self.numbers) + len(self.indicators))))
        return X.map(self._code, X.positions(), like=np.empty((0, len(self.kept))), label="code")

    def _code(self, block: Block, positions: np.ndarray) -> np.ndarray:
        plain = isinstance(block, np.ndarray) and block.dtype.kind in "fiub"
        plain = plain and all(column.kind == "number" for column in self.columns)
        coded = (block.astype(np.float64) if plain else _coded(pd.DataFrame(block), self.columns))[
            :, self.kept
        ]
        if (infinite := np.isinf(coded)).any():
            row, column = np.argwhere(infinite)[0]
            raise ValueError(
                f"Found infinity in the column {self.names[column]!r}, "
                f"first at row {positions[row]}."
            )
        return coded

    def dense(self, coded: np.ndarray) -> np.ndarray:
        """Finite numbers near 1 in size, with the tails drawn in."""
        at, median, centre, spread, least, greatest = self.numbers.T
        values = coded[:, at.astype(np.intp)]
        # A trend may go on a little beyond the rows that were seen, but not without bound.
        reach = (greatest - least) / 2
        values = np.clip(
            np.where(np.isnan(values), median, values), least - reach, greatest + reach
        )
        codes, wanted = coded[:, self.indicators[:, 0].astype(np.intp)], self.indicators[:, 1]
        marks = (codes == wanted) | np.isnan(codes) & np.isnan(wanted)
        return np.hstack([2 * np.arcsinh((values - centre) / (2 * spread)), marks])

    def frame(self, coded: np.ndarray) -> pd.DataFrame:
        """The coded table with pandas categories, as other people's boosters take it."""
        columns: dict[str, Any] = {}
        for at, (values, size) in enumerate(zip(coded.T, self.sizes, strict=True)):
            size = min(size, _MOST_FRAME_CATEGORIES)
            codes = (
                np.minimum(np.nan_to_num(values, nan=-1), size - 1).astype(np.intp)
                if size
                else None
            )
            columns[f"x{at}"] = pd.Categorical.from_codes(codes, range(size)) if size else values
        return pd.DataFrame(columns)


def _coded(frame: pd.DataFrame, columns: list[Column]) -> np.ndarray:
    parts = [column.coded(frame.iloc[:, column.place]) for column in columns]
    return np.hstack(parts).astype(np.float64)
