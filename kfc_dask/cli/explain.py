"""``kfc-dask explain``: the columns, models and rows that moved one row's prediction."""

from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import typer
from rich.table import Column, Table

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.auto.model import AutoModel
from kfc_dask.cli import options
from kfc_dask.cli.console import out, printable, show
from kfc_dask.evaluation import format_score
from kfc_dask.explain.columns import largest_contributions, value_text
from kfc_dask.io.tables.selection import model_input, wanted_names
from kfc_dask.loading import load
from kfc_dask.smoother.smoother import MOST_NEIGHBORS

_CALLED = {
    "intercept": "a usual row",
    "member": "model {}",
    "neighbor": "row {}",
    "others": "all other rows",
}
_SHOWN_COLUMNS = 20


def _text(value: Any) -> str:
    if pd.isna(value):
        return ""
    return format_score(value) if isinstance(value, float) else printable(value)


def _table(kind: str, parts: pd.DataFrame, headings: list[str]) -> Table:
    """Print the title, and give an empty table that ends with the two columns of ``_steps``."""
    what = f", for the probability of {_text(parts['label'].iloc[0])}" if "label" in parts else ""
    out.print(f"By {kind}{what}:")
    numbers = (
        Column(printable(name), justify="right") for name in [*headings, "moves it by", "to"]
    )
    return Table("from", *numbers)


def _steps(parts: pd.DataFrame) -> list[tuple[str, str]]:
    """How far each part moves the answer, and where to."""
    moves = ["+" * (move > 0) + _text(move) for move in parts["contribution"].tolist()[1:]]
    return list(zip(["", *moves], map(_text, parts["contribution"].cumsum()), strict=True))


def _print_columns(parts: pd.DataFrame) -> None:
    parts = largest_contributions(parts, _SHOWN_COLUMNS)
    table = _table("column", parts, ["value"])
    for part, step in zip(parts.itertuples(), _steps(parts), strict=True):
        name = _CALLED["intercept"] if part.part == "intercept" else part.name
        value = value_text(part.value) if part.part == "column" else ""
        table.add_row(printable(name), printable(value), *step)
    out.print(table)


def _print_rows(parts: pd.DataFrame, target: str) -> None:
    if "neighborhood" not in parts:  # a classic model has one, and it has no name
        has_rows = (parts["part"] == "neighbor").any()
        note = "" if has_rows else "No single row moves it: the model has no local correction."
        parts = parts.assign(neighborhood="", note=np.where(parts["part"] == "others", note, ""))
    table, neighborhood = _table("row", parts, [target, "share of the weight"]), ""
    for part, step in zip(parts.itertuples(), _steps(parts), strict=True):
        if part.neighborhood != neighborhood:
            table.add_section()
            table.add_row(printable(neighborhood := part.neighborhood), style="bold")
        name = printable(part.note or _CALLED[part.part].format(part.name))
        share = "" if pd.isna(part.share) or part.note else f"{part.share:.1%}"
        table.add_row("  " * bool(neighborhood) + name, _text(part.target), share, *step)
    out.print(table)


def explain(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    row: Annotated[int, typer.Option(min=0, help="The data row to explain, from 0.")],
    neighbors: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MOST_NEIGHBORS,
            help="The rows that each neighbourhood lists: 10, or 3 if there are several.",
        ),
    ] = None,
    trust: options.Trust = None,
    as_json: options.Json = False,
    by: Annotated[
        Literal["column", "row"] | None, typer.Option(help="Only this kind of reasons.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="The class whose probability is explained.")
    ] = None,
) -> None:
    """Show which columns, models and rows moved one row's prediction, and by how much."""
    ensemble = load(model, trust or ())
    if not ensemble.smooths():
        raise ValueError(f"This {type(ensemble).__name__} has no calibration rows to explain by.")
    kinds = [by] if by else ["column", "row"] if isinstance(ensemble.model_, AutoModel) else ["row"]
    k = neighbors or (3 if len(getattr(ensemble, "neighborhoods_", ())) > 1 else 10)
    with setting.opened(data, wanted_names(ensemble)) as (table, _):
        X = model_input(table, ensemble, setting.reading(table))
        if row >= len(X):
            raise ValueError(f"The table has the rows 0 to {len(X) - 1:,}, and no row {row:,}.")
        query = from_memory(X.window(row, row + 1).gather("reading"))
        ensemble.model_input(query, from_memory(np.array([row]))).gather()  # errors name this row
        answer = {"prediction": ensemble.predict(query).tolist()[0]}
        if hasattr(ensemble, "classes_"):
            answer["probability"] = float(ensemble.predict_proba(query).max())
        reasons = {
            kind: ensemble.explain(query, k, by=kind, label=label).drop(columns="query")
            for kind in kinds
        }
    if as_json:
        names = {"column": "columns", "row": "parts"}
        show({"row": row} | answer | {names[kind]: reasons[kind] for kind in kinds}, as_json)
        return
    sure = f", with a probability of {answer['probability']:.1%}" if "probability" in answer else ""
    out.print(f"Row {row} is predicted as {_text(answer['prediction'])}{sure}.")
    if "column" in reasons:
        _print_columns(reasons["column"])
    if "row" in reasons:
        known = hasattr(ensemble, "preprocessing_")
        _print_rows(reasons["row"], ensemble.preprocessing_.target if known else "target")
