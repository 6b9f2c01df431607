"""The columns of a table that a model is fitted on, scored on or asked about."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kfc_dask.arrays.inputs import aligned
from kfc_dask.arrays.numbers import as_numbers
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.io.tables.sources import Table, ZarrTable
from kfc_dask.schema.names import as_text, match_columns, positional_names

logger = logging.getLogger("kfc_dask")


def find_columns(table: Table, names: Sequence[str]) -> list[str]:
    """The named columns; a name that is no column may list several, with commas."""
    listed = [part for n in names for part in ([n] if n in table.kinds else n.split(","))]
    return list(dict.fromkeys(match_columns(listed, table.kinds, "The table")))


def choose_features(
    table: Table,
    target: str,
    features: Sequence[str],
    drop: Sequence[str],
    text: Sequence[str],
    roles: Mapping[str, str],
) -> dict[str, str]:
    """The features and their kinds. Of the columns with ``roles``, only the time is one unasked."""
    chosen, unused = find_columns(table, features), {target, *find_columns(table, drop)}
    unused |= {name for role, name in roles.items() if role != "time"} - set(chosen)
    if target in chosen:
        raise ValueError(f"The target {target!r} cannot also be a feature.")
    names = chosen or (table.features if isinstance(table, ZarrTable) else table.kinds)
    kinds = table.kinds | dict.fromkeys(find_columns(table, text), "text")
    if not set(names) - unused:
        raise ValueError("No feature columns are left beside the target.")
    return {name: kinds[name] for name in names if name not in unused}


def wanted_names(model: Any) -> list[str]:
    """The columns that a model knows by name."""
    if hasattr(model, "preprocessing_"):
        return list(model.preprocessing_.columns)
    return list(getattr(model, "feature_names_in_", []))


def model_input(table: Table, model: Any, unused: Sequence[str] = ()) -> Rows:
    """The model's columns: by name, or by position where either side has no names."""
    names, nameless = wanted_names(model), isinstance(table, ZarrTable)
    found = (
        table.features
        if isinstance(table, ZarrTable)
        else [n for n in table.kinds if n not in unused]
    )
    if names and not (
        nameless and found == positional_names(len(names)) and set(names) - set(found)
    ):
        found = match_columns(names, table.kinds, "The table")
    elif not names and len(found) != model.n_features_in_:
        raise ValueError(
            f"The model was fitted on {model.n_features_in_} columns without names, and the table "
            f"has {len(found)}: {found[:30]}."
        )
    kinds = [table.kinds[name] for name in found]
    if hasattr(model, "preprocessing_"):
        kinds = [kind.replace("category", "text") for kind in model.preprocessing_.columns.values()]
    rows = with_rows(table.typed(dict(zip(found, kinds, strict=True))))
    if not names:
        return rows.map(np.asarray, like=np.asarray(rows.like))
    return rows.map(_named, names, like=_named(rows.like, names))


def unseen_categories(table: Table, model: Any) -> dict[str, dict[str, int]]:
    """For a command's result: by column, how many values are categories that the fit never saw."""
    if not hasattr(model, "preprocessing_") or model.input_schema_.verbatim:
        return {}
    X = model_input(table, model)
    counts = {name: round(n * len(X)) for name, n in model.check(X)["unseen"].items() if n}
    return {"unseen_categories": counts} if counts else {}


def with_rows(rows: Rows) -> Rows:
    if not len(rows):
        raise ValueError("The table has no rows.")
    return rows


def _named(block: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return block.set_axis(names, axis=1)


def _has_value(block: pd.DataFrame) -> np.ndarray:
    return block.iloc[:, 0].notna().to_numpy()


def _targets(block: pd.DataFrame, kind: str, classes: bool) -> np.ndarray:
    column = block.iloc[:, 0]
    if kind == "text":
        return as_text(column).to_numpy(object)
    if classes and column.dtype.kind in "iub":
        return column.to_numpy(np.int64)
    numbers = as_numbers(block, [f"the target {column.name!r}"])[:, 0]
    if classes and (numbers % 1).any():
        raise ValueError(f"The target {column.name!r} is continuous: a classifier needs labels.")
    return numbers.astype(np.int64) if classes else numbers


def target_kind(model: Any) -> str:
    return "text" if is_classifier(model) and model.classes_.dtype.kind in "OU" else "number"


def labelled_rows(
    table: Table, X: Rows, target: str, kind: str, classes: bool
) -> tuple[Subset, Rows]:
    """The rows of X that have a target, and their targets."""
    column = aligned(table.typed({target: kind}), target, X, "X")
    known = Subset.where(column.map(_has_value))
    if not sum(known.counts):
        raise ValueError(f"No row has a value for the target {target!r}.")
    if dropped := len(X) - sum(known.counts):
        logger.info("Dropped %s rows without a target", f"{dropped:,}")
    like = _targets(column.like, kind, classes)
    return known, known.of(column).map(_targets, kind, classes, like=like)
