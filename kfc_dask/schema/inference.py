"""Deciding a table's schema: kinds from a sample, and then categories and ranges from all rows."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfc_dask.arrays.blocks import Block, concatenate, take
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import shuffled_ranks
from kfc_dask.schema.cells import Cells, column_at
from kfc_dask.schema.checking import COMPARED_CATEGORIES, Profile
from kfc_dask.schema.columns import DATE_PARTS, KINDS, Column, Feature
from kfc_dask.schema.names import Vocabulary, hashes_of, is_coded_missing, match_columns
from kfc_dask.schema.spelling import MISSING, Reading, flags, matches

_SAMPLE_CELLS, _SAMPLE_ROWS, _LEAK_ROWS = 4_000_000, 100_000, 5000
# Counts of more spellings than the first number are kept in so many parts.
_SUMMED_WHOLE, _PARTS = 500_000, 32
# Fewer rows than this show too little to call a column an id, a counter or a leak.
_FEWEST_ROWS = 20
_ONE_A_ROW = "has a different value in nearly every row"
_ID_WORDS = {
    "id",
    "idx",
    "index",
    "key",
    "pk",
    "row",
    "rowid",
    "rownames",
    "rownum",
    "serial",
    "unnamed",
}
_NUMBER_WORDS = {"no", "nr", "num", "number"}


@dataclass(frozen=True)
class Sample:
    """Uniformly drawn rows in their order, their numbers, and their targets if those were given."""

    X: Block
    positions: np.ndarray
    y: np.ndarray | None

    @classmethod
    def drawn(cls, X: Rows, seed: int, positions: Rows, y: Rows | None = None) -> Self:
        size = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // X.width, 1000))
        ranks = shuffled_ranks(X, seed, "preprocessing") if size < len(X) else None
        pieces = X.per_block(_drawn, positions, y, ranks, size, stage="sampling")
        tables, numbers, targets = zip(*pieces, strict=True)
        return cls(
            concatenate(*tables),
            concatenate(*numbers),
            None if y is None else concatenate(*targets),
        )


def _drawn(X: Block, positions: np.ndarray, y: Any, ranks: Any, size: int) -> tuple[Any, ...]:
    rows = slice(None) if ranks is None else np.flatnonzero(ranks < size)
    return take(X, rows), positions[rows], None if y is None else y[rows]


# One pass over all rows.


@dataclass(frozen=True)
class _Range:
    """Of a column's values, and then of each of its features: the least, the greatest, and more."""

    missing: int
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray

    @classmethod
    def of(cls, column: Column, values: np.ndarray) -> Self:
        known = values[~np.isnan(values)]
        each = [known, *column.features_of(known)]
        return cls(
            len(values) - len(known),
            np.array([part.min(initial=np.inf) for part in each]),
            np.array([part.max(initial=-np.inf) for part in each]),
            np.array([(part == np.floor(part)).all() for part in each]),
        )

    def __add__(self, other: "_Range") -> "_Range":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Range(self.missing + other.missing, low, high, self.whole & other.whole)


def _summed(counts: pa.Table) -> pa.Table:
    # Arrow's group_by takes several times as long for large strings.
    encoded = counts["spelling"].combine_chunks().dictionary_encode()
    rows = np.bincount(encoded.indices.to_numpy(), counts["rows"].to_numpy())
    rows = rows.astype(np.min_scalar_type(int(rows.max(initial=0))))
    return pa.table({"spelling": encoded.dictionary, "rows": rows})


def _joined(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _in_parts(counts: pa.Table) -> list[pa.Table]:
    """Spellings that differ in case alone share a part."""
    parts = hashes_of(pc.utf8_lower(counts["spelling"].combine_chunks())) % _PARTS
    return [counts.filter(parts == part) for part in range(_PARTS)]


def _added(first: pa.Table, second: pa.Table) -> pa.Table:
    table = _joined([first, second])
    # Summing only when the table has grown by half keeps a long chain of merges linear.
    longest = max(map(len, table["rows"].chunks), default=0)
    return _summed(table) if len(table) > 1.5 * longest else table


@dataclass(frozen=True)
class _Counts:
    """Tables of the ``rows`` of each ``spelling``. One may be listed more than once, in one part.

    Summing takes many times a table's memory, so a large one is summed in ``parts``.
    """

    parts: list[pa.Table]

    @classmethod
    def of(cls, column: Column, values: Any, positions: np.ndarray) -> Self:
        cells = Cells.of(values, column.name, positions, "category").distinct()
        rows = cells.counts().astype(np.min_scalar_type(len(values)))
        table = pa.table({"spelling": column.spellings(cells), "rows": rows})
        table = table.filter(rows > 0)
        return cls(_in_parts(table) if len(table) > _SUMMED_WHOLE else [table])

    def __sizeof__(self) -> int:
        """So that Dask can spill those that wait for a merge."""
        return sum(part.nbytes for part in self.parts)

    def _split(self) -> list[pa.Table]:
        return _in_parts(self.parts[0]) if len(self.parts) == 1 else self.parts

    def __add__(self, other: "_Counts") -> "_Counts":
        both = self.parts + other.parts
        if len(both) == 2 and sum(map(len, both)) <= _SUMMED_WHOLE:
            return _Counts([_added(*both)])
        return _Counts(list(map(_added, self._split(), other._split())))


def _survey(
    block: Block, positions: np.ndarray, columns: list[Column], reading: Reading
) -> list[Any]:
    found: list[Any] = []
    for place, column in enumerate(columns):
        if not column.used:
            found.append(None)
        elif column.kind == "category":
            found.append(_Counts.of(column, column_at(block, place), positions))
        else:
            found.append(
                _Range.of(column, column.read(column_at(block, place), positions, reading))
            )
    return found


def _merged(first: list[Any], second: list[Any]) -> list[Any]:
    return [a and a + b for a, b in zip(first, second, strict=True)]


# From what was found to the decisions.


@dataclass(frozen=True)
class Decided:
    """A column with its profile and its features, and the sample's values of the first feature."""

    column: Column
    profile: Profile
    features: list[Feature]
    values: np.ndarray

    def left_out(self, reason: str) -> "Decided":
        return replace(self, column=replace(self.column, reason=reason))


def _marks_of_missing(counts: pa.Table, rows: int) -> list[str]:
    """Those of the usual marks of a missing value that are no category of this column."""
    spellings = counts["spelling"]
    is_mark = pc.is_in(spellings, pa.array(MISSING, spellings.type))
    if not (marks := spellings.filter(is_mark).to_pylist()):
        return []
    others = spellings.filter(pc.invert(is_mark)).combine_chunks()
    # "NA" is North America or Namibia among codes like it, or if missing values are just blank.
    among_codes = len(others) and matches(others, "^[A-Z]{2,5}$").mean() > 0.8
    kept = ["NA"] * bool(among_codes or (marks == ["NA"] and pc.sum(counts["rows"]).as_py() < rows))
    # Case is ignored, so where "Nan" is a place, "nan" is that place too.
    labels = pc.utf8_lower(others)
    kept += [mark for mark in marks if pc.index(labels, mark.lower()).as_py() >= 0]
    return [mark for mark in marks if mark not in kept]


def _without_codes(counts: pa.Table, reading: Reading) -> pa.Table:
    return counts.filter(~is_coded_missing(counts["spelling"].combine_chunks(), reading.missing))


def _without_marks(counts: pa.Table, marks: list[str]) -> pa.Table:
    spellings = counts["spelling"].combine_chunks()
    return counts.filter(~flags(pc.is_in(spellings, pa.array(marks, spellings.type))))


def _without_case(counts: pa.Table) -> pa.Table:
    """One row for each ``key``, which shows the commonest of its spellings."""
    counts = counts.append_column("key", pc.utf8_lower(counts["spelling"]))
    if pc.count_distinct(counts["key"]).as_py() == len(counts):
        return counts
    by_rows = counts.sort_by([("rows", "descending"), ("spelling", "ascending")])
    groups = by_rows.group_by("key", use_threads=False)
    counts = groups.aggregate([("spelling", "first"), ("rows", "sum")])
    return counts.rename_columns({"spelling_first": "spelling", "rows_sum": "rows"})


def _categories(
    column: Column, found: _Counts, rows: int, reading: Reading
) -> tuple[Column, np.ndarray]:
    """The column with its vocabulary, and each category's rows."""
    parts = [_without_codes(_summed(part), reading) for part in found.parts]
    if marks := _marks_of_missing(_joined(parts), rows):
        parts = [_without_marks(part, marks) for part in parts]
    spellings, counts = sum(map(len, parts)), _joined(map(_without_case, parts))
    order = pc.sort_indices(
        counts.select(["rows", "key"]).combine_chunks(),
        [("rows", "descending"), ("key", "ascending")],
    )
    counts = counts.drop_columns("key")
    vocabulary = Vocabulary.of(counts["spelling"].take(order).combine_chunks())
    column = replace(column, vocabulary=vocabulary, merged=spellings - len(counts))
    return column, counts["rows"].take(order).to_numpy().astype(np.int64)


def _decided_category(column: Column, counts: np.ndarray, rows: int, values: np.ndarray) -> Decided:
    present = int(counts.sum())
    top = counts[:COMPARED_CATEGORIES]
    profile = Profile(
        "category",
        rows,
        missing=1 - present / rows,
        unseen=float(np.count_nonzero(counts == 1) / max(present, 1)),  # Good and Turing's estimate
        counts=np.append(top, present - top.sum()),
    )
    feature = Feature(
        column.name,
        column.name,
        "category",
        categories=len(counts),
        had_missing=present < rows,
        distinct=len(counts),
        whole=True,
        common=column.vocabulary.spellings[:COMPARED_CATEGORIES].to_pylist(),
    )
    return Decided(column, profile, [feature], values)


def _rises(values: np.ndarray) -> bool:
    if len(values) < 3 or values[0] >= values[-1]:
        return False
    if (np.diff(values) >= 0).all():
        return True
    some = values[:: len(values) // 2000 + 1]
    return bool(np.ptp(some) and np.corrcoef(_ranks(some), np.arange(len(some)))[0, 1] > 0.99)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places]


def _estimated_distinct(sample: np.ndarray, rows: int) -> int:
    """Haas and Stokes's first-order jackknife, which is exact when the sample is the table."""
    counts = np.unique(sample, return_counts=True)[1]
    unsampled = 1 - len(sample) / max(rows, 1)
    return round(
        len(counts) / (1 - unsampled * np.count_nonzero(counts == 1) / max(len(sample), 1))
    )


def _decided_numbers(column: Column, found: _Range, rows: int, values: np.ndarray) -> Decided:
    known, features = values[~np.isnan(values)], []
    for part, coded in zip(column.parts, column.features_of(known), strict=True):
        if part == 0 or found.low[1 + part] < found.high[1 + part]:
            feature = Feature(
                column.name + DATE_PARTS[part],
                column.name,
                "time" if column.kind == "date" and part == 0 else "number",
                usual=float(np.quantile(coded, 0.5, method="lower")) if len(coded) else 0.0,
                had_missing=found.missing > 0,
                distinct=_estimated_distinct(coded, rows - found.missing),
                whole=bool(found.whole[1 + part]),
                is_sorted=part == 0 and _rises(coded),
            )
            features.append((part, feature))
    low, high = (
        float(end[0]) if found.missing < rows else np.nan for end in (found.low, found.high)
    )
    profile = Profile.of_numbers(
        known,
        kind=column.kind,
        rows=rows,
        missing=found.missing / rows,
        low=low,
        high=high,
        is_sorted=features[0][1].is_sorted,
    )
    column = replace(column, parts=[part for part, _ in features])
    return Decided(column, profile, [feature for _, feature in features], values)


def _is_one_a_row(values: Any, rows: int) -> bool:
    """Whether a sample already shows that the rows are not worth counting.

    If a row's value is shared by r others, a sample of s has about r s² / (2 rows) equal pairs.
    """
    counts = Cells.of(values, kind="category").distinct().counts().astype(np.float64)
    pairs = (counts * (counts - 1) / 2).sum()
    present = counts.sum()
    return len(values) < rows and 2 * (pairs + 5) * rows / len(values) < 0.05 * present


def _shows_no_kind(values: Any, rows: int, reading: Reading) -> bool:
    """Whether a sample of text has no value at all, while other rows may have any."""
    if len(values) == rows or values.dtype.kind not in "OU":
        return False
    cells = Cells.of(values).distinct()
    return cells.is_text and not len(cells.text(reading).drop_null())


def _is_named_as_id(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    words = [word.lower() for word in words]
    if not words:
        return name.strip() in ("", "#")
    ends_so = words[-1] in _ID_WORDS | _NUMBER_WORDS and words[-1] != "index"
    is_joined = re.fullmatch(r"(record|customer|user|order|case|sample|item|obs)id", words[-1])
    return ends_so or bool(is_joined) or words[0] in ("id", "index", "row", "unnamed")


def _is_running_number(found: Decided, rows: int, in_any_order: bool) -> bool:
    """Whole numbers, each once, that count the rows; or ``in_any_order`` a part of such a count."""
    values = found.values
    if found.column.kind != "number" or not found.features[0].whole or found.profile.missing:
        return False
    steps = np.diff(values)
    is_monotonic = bool((steps > 0).all() or (steps < 0).all())
    span = found.profile.high - found.profile.low + 1
    if in_any_order:
        return is_monotonic or (span <= 20 * rows and len(np.unique(values)) == len(values))
    return is_monotonic and span <= 2 * rows


def _why_left_out(found: Decided, rows: int, is_declared: bool) -> str | None:
    column, profile = found.column, found.profile
    if profile.missing == 1:
        return "has no values"
    is_constant = len(column.vocabulary) == 1 or profile.low == profile.high
    if is_constant and not profile.missing:
        return "is constant"
    if is_declared:
        return None
    if column.kind == "category" and profile.unseen >= 0.9:
        return _ONE_A_ROW
    if (
        rows >= _FEWEST_ROWS
        and _is_named_as_id(column.name)
        and _is_running_number(found, rows, True)
    ):
        return "is a running id"
    return None


def _gives_target_away(
    values: np.ndarray, is_category: bool, y: np.ndarray, has_classes: bool
) -> bool:
    """For rows in a random order. ``y`` is class numbers, or else ranks."""
    if not (has_classes or is_category):
        known = ~np.isnan(values)
        if known.mean() < 0.9 or not np.ptp(values[known]) or not np.ptp(y[known]):
            return False
        return abs(np.corrcoef(_ranks(values[known]), y[known])[0, 1]) > 0.9995
    order = np.argsort(values, kind="stable")
    values, y = np.nan_to_num(values[order], nan=-1), y[order]
    pairs = values[1:] == values[:-1] if is_category else np.ones(len(y) - 1, bool)
    if pairs.mean() < 0.5:
        return False
    if not has_classes:
        return bool(np.mean(np.diff(y)[pairs] ** 2) < 0.002 * y.var())
    shares = np.bincount(y) / len(y)
    by_chance = (1 - (shares**2).sum()) * pairs.sum()
    changes = np.count_nonzero(np.diff(y)[pairs]) - (0 if is_category else len(shares) - 1)
    return bool(by_chance >= _FEWEST_ROWS and changes <= 0.01 * by_chance)


def _warn_of_suspects(
    used: list[Decided], y: np.ndarray | None, rows: int, ordered: bool, seed: int
) -> None:
    counters = (
        [] if ordered else [found for found in used if _is_running_number(found, rows, False)]
    )
    for found in counters:
        warnings.warn(
            f"The column {found.column.name!r} only counts the rows, so the model may learn their "
            "order. Leave it out, or fit the rows as ordered if it is their time.",
            stacklevel=2,
        )
    if y is None or len(used) < 2:
        return
    some = np.random.default_rng(seed).permutation(len(y))[:_LEAK_ROWS]
    some = some[~pd.isna(y[some])]
    places, labels = pd.factorize(y[some])
    has_classes = y.dtype.kind not in "fiu" or len(labels) <= 20
    if len(labels) < 2:
        return
    target = places if has_classes else _ranks(y[some])
    for found in used:
        is_time = ordered and found.features[0].is_sorted
        is_category = found.column.kind == "category"
        if not is_time and _gives_target_away(found.values[some], is_category, target, has_classes):
            warnings.warn(
                f"The column {found.column.name!r} alone gives the target away. Leave it out "
                "unless it is known at the time of a prediction.",
                stacklevel=2,
            )


def settled_reading(sample: pd.DataFrame, reading: Reading) -> Reading:
    """With the decimal mark and the order of dates that the sample's columns agree on."""
    columns = (Column.inferred(str(name), values, reading) for name, values in sample.items())
    return reading.completed(columns)


def _declared_kinds(columns: Mapping[Any, str] | None, names: list[str]) -> dict[str, str]:
    if not isinstance(columns := {} if columns is None else columns, Mapping):
        raise TypeError(f"columns must be a dict from names to kinds, got {columns!r}.")
    for name, kind in columns.items():
        if kind not in KINDS:
            raise ValueError(
                f"Unknown kind {kind!r} for the column {name!r}: use one of {', '.join(KINDS)}."
            )
    # The columns of an array are called x0, x1 and so on, and may be given by their place.
    given = [f"x{n}" if isinstance(n, int) and str(n) not in names else str(n) for n in columns]
    return dict(zip(match_columns(given, names, "X"), columns.values(), strict=True))


def decide(
    X: Rows,
    names: list[str],
    *,
    kinds: Mapping[Any, str] | None,
    reading: Reading,
    positions: Rows,
    y: Rows | None,
    ordered: bool,
    keep_all: bool,
    seed: int,
) -> tuple[list[Decided], Reading]:
    """Each column of X, and the reading as the table settled it."""
    declared, rows = _declared_kinds(kinds, names), len(X)
    sample, columns = Sample.drawn(X, seed, positions, y), []
    for place, name in enumerate(names):
        values = column_at(sample.X, place)
        if values.dtype.kind == "c" and declared.get(name) != "ignore":
            Cells.of(values, name, sample.positions, "number")  # which refuses it
        column = Column.inferred(name, values, reading, declared.get(name))
        if column.kind == "category" and name not in declared and _is_one_a_row(values, rows):
            column = replace(column, reason=_ONE_A_ROW)
        elif name not in declared and _shows_no_kind(values, rows, reading):
            column = replace(column, reason="has hardly any values")
        columns.append(replace(column, parts=[0, 1, 2, 3]) if column.kind == "date" else column)
    reading = reading.completed(columns)
    if len(sample.positions) == rows:
        surveys = _survey(sample.X, sample.positions, columns, reading)
    else:
        surveys = X.map(_survey, positions, columns, reading, like=OPAQUE, label="survey").total(
            _merged, "reading the columns"
        )
    decided = []
    for place, (column, found) in enumerate(zip(columns, surveys, strict=True)):
        if found is None:
            decided.append(Decided(column, Profile(column.kind), [], np.empty(0)))
            continue
        if column.kind == "category":
            column, counts = _categories(column, found, rows, reading)
        values = column.read(column_at(sample.X, place), sample.positions, reading)
        if column.kind == "category":
            one = _decided_category(column, counts, rows, values)
        else:
            one = _decided_numbers(column, found, rows, values)
        reason = None if keep_all else _why_left_out(one, rows, column.name in declared)
        decided.append(one.left_out(reason) if reason else one)
    # Millions of categories leave Arrow with many times their size, which NumPy cannot reuse.
    del surveys
    pa.default_memory_pool().release_unused()
    decided = _with_a_feature(decided)
    if rows >= _FEWEST_ROWS and not keep_all:
        _warn_of_suspects(
            [one for one in decided if one.column.used], sample.y, rows, ordered, seed
        )
    return decided, reading


def _with_a_feature(decided: list[Decided]) -> list[Decided]:
    """A table with nothing to learn from still gets a model, which needs one column."""
    if any(one.column.used for one in decided):
        return decided
    for place, one in enumerate(decided):
        if one.features:
            kept = replace(one, column=replace(one.column, reason=None))
            return [*decided[:place], kept, *decided[place + 1 :]]
    reasons = "; ".join(f"{one.column.name!r} {one.column.reason}" for one in decided[:10])
    raise ValueError(f"No column of X is left to learn from: {reasons}.")
