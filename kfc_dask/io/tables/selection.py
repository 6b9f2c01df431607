"""The columns of a table that a model is fitted on or asked about."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kfc_dask.arrays.rows import Rows
from kfc_dask.io.tables.sources import Table, ZarrTable
from kfc_dask.schema.columns import Column
from kfc_dask.schema.inference import Sample, settled_reading
from kfc_dask.schema.names import match_columns, positional_names
from kfc_dask.schema.schema import Schema
from kfc_dask.schema.spelling import NUMBER, Reading, matches

logger = logging.getLogger("kfc_dask")
_SETTLING_ROWS = 2000


def find_columns(table: Table, names: Sequence[str]) -> list[str]:
    """The named columns; a name that is no column may list several, with commas."""
    listed = [part for n in names for part in ([n] if n in table.names else n.split(","))]
    return list(dict.fromkeys(match_columns(listed, table.names, "The table")))


def _offered(table: Table) -> list[str]:
    return table.features if isinstance(table, ZarrTable) else table.names


def _read(table: Table, names: list[str]) -> Rows:
    if not len(rows := table.read(names)):
        raise ValueError("The table has no rows.")
    return rows


def choose_features(
    table: Table, target: str, features: Sequence[str], roles: Mapping[str, str]
) -> list[str]:
    """The columns of X. Of those with ``roles``, only the time is one unless it is asked for."""
    if target in features:
        raise ValueError(f"The target {target!r} cannot also be a feature.")
    unused = {target, *(name for role, name in roles.items() if role != "time")}
    return list(features) or [name for name in _offered(table) if name not in unused]


def fit_input(table: Table, kinds: Mapping[str, str | None]) -> Rows:
    """These columns. The ignored ones are left unread, and are there only by their names."""
    if not (read := [name for name, kind in kinds.items() if kind != "ignore"]):
        raise ValueError("No feature columns are left beside the target.")
    rows = _read(table, read)
    return rows if len(read) == len(kinds) else rows.converted(_with_columns, list(kinds))


def _with_columns(block: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return block.reindex(columns=names)


def _renamed(block: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return block.set_axis(names, axis=1)


def reading_of(table: Table, names: list[str], reading: Reading) -> Reading:
    """With the decimal mark and the order of dates on which a CSV's first rows agree.

    The target is read apart from the features, and either may be the one that shows them.
    """
    if not table.separators:
        return reading
    return settled_reading(_first_rows(_read(table, names)), reading)


def _first_rows(rows: Rows) -> pd.DataFrame:
    return rows.window(0, min(len(rows), _SETTLING_ROWS)).gather("reading")


def _with_own_decimal(text: Rows, schema: Schema, reading: Reading) -> Reading:
    """The reading with the other decimal mark than the fit's, if the fit's plainly cannot be meant.

    That is so if no number needs the fit's mark, and most of those with a mark need the other.
    """
    if reading.decimal or not (fitted := schema.reading.decimal):
        return reading
    other = "," if fitted == "." else "."
    first = _first_rows(text)
    names = [column.name for column in schema.columns if column.used and column.kind == "number"]
    cells = pa.array(first[names].to_numpy(object).ravel(), pa.string())
    cells = cells.filter(matches(cells, "[.,]"))
    fits, fits_other = matches(cells, NUMBER[fitted]), matches(cells, NUMBER[other])
    if (fits & ~fits_other).any() or (fits_other & ~fits).sum() <= fits.sum():
        return reading
    logger.info(
        "Reading the decimal mark %r, since the fit's %r does not suit this file", other, fitted
    )
    return replace(reading, decimal=other)


def wanted_names(model: Any) -> list[str]:
    """The columns that a model needs, if it knows them by name."""
    if (schema := getattr(model, "input_schema_", None)) is None:
        return list(getattr(model, "feature_names_in_", []))
    return schema.used if schema.named else []


def _input_columns(table: Table, model: Any, unused: Sequence[str]) -> dict[str, str]:
    """From the table's names to the model's: by name, or by position where either has none."""
    wanted = wanted_names(model)
    offered = [name for name in _offered(table) if name not in unused]
    if not wanted:
        if len(offered) != model.n_features_in_:
            raise ValueError(
                f"The model was fitted on {model.n_features_in_} columns without names, and the "
                f"table has {len(offered)}: {offered[:30]}."
            )
        return dict(zip(offered, positional_names(len(offered)), strict=True))
    is_nameless = isinstance(table, ZarrTable) and offered == positional_names(len(offered))
    if is_nameless and set(wanted) - set(offered):
        every = wanted
        if schema := getattr(model, "input_schema_", None):
            every = [column.name for column in schema.columns if column.kind != "ignore"]
            every = schema.names if len(schema.names) == len(offered) else every
        if len(every) == len(offered):
            return dict(zip(offered, every, strict=True))
    return dict(zip(match_columns(wanted, table.names, "The table"), wanted, strict=True))


def model_input(table: Table, model: Any, reading: Reading, unused: Sequence[str] = ()) -> Rows:
    """The model's columns of the table. Its schema is set to read them as ``reading`` says."""
    names = _input_columns(table, model, unused)
    rows = _read(table, list(names))
    if hasattr(model, "input_schema_"):
        rows = rows.converted(_renamed, list(names.values()))
        if table.separators:
            reading = _with_own_decimal(rows, model.input_schema_, reading)
        model.input_schema_ = model.input_schema_.with_reading(reading, rows)
        return rows
    rows = _typed(rows, reading) if table.separators else rows.converted(_decoded)
    if wanted_names(model):
        return rows.map(_renamed, list(names.values()), like=_renamed(rows.like, [*names.values()]))
    return rows.map(np.asarray, like=np.asarray(rows.like))


def _decoded(block: pd.DataFrame) -> pd.DataFrame:
    """Base estimators take text, but not Arrow's dictionaries of it."""
    coded = [name for name, dtype in block.dtypes.items() if str(dtype).startswith("dictionary")]
    return block.astype(dict.fromkeys(coded, "str")) if coded else block


def _typed(text: Rows, reading: Reading) -> Rows:
    """A CSV's columns for a model without a schema, whose base estimators take them as they are."""
    sample = Sample.drawn(text, 0, text.positions()).X
    columns = [Column.inferred(str(name), values, reading) for name, values in sample.items()]
    reading = reading.completed(columns)
    like = _typed_block(text.like, np.empty(0, np.int64), columns, reading)
    return text.map(_typed_block, text.positions(), columns, reading, like=like)


def _typed_block(
    block: pd.DataFrame, positions: np.ndarray, columns: list[Column], reading: Reading
) -> pd.DataFrame:
    typed: dict[str, Any] = {}
    for column in columns:
        text = block[column.name]
        values = column.read(text, positions, reading)
        if column.kind == "date":
            typed[column.name] = values.astype("M8[us]")
        elif column.kind == "duration":
            typed[column.name] = pd.to_timedelta(values, unit="s")
        elif column.kind in ("category", "time"):
            typed[column.name] = text.mask(np.isnan(values)).array
        else:
            typed[column.name] = values
    return pd.DataFrame(typed)
