"""``kfc-dask explain``: what moved one row's prediction, as a small table."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from rich.table import Column, Table

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.cli import options
from kfc_dask.cli.console import out, printable, show
from kfc_dask.evaluation import format_score
from kfc_dask.io.tables.selection import model_input, wanted_names
from kfc_dask.loading import load
from kfc_dask.smoother.smoother import MOST_NEIGHBORS

_CALLED = {
    "intercept": "a usual row",
    "member": "model {}",
    "neighbor": "row {}",
    "others": "all other rows",
}


def _text(value: Any) -> str:
    if pd.isna(value):
        return ""
    return format_score(value) if isinstance(value, float) else printable(value)


def _print(row: int, answer: dict[str, Any], parts: pd.DataFrame, target: str) -> None:
    sure = f", with a probability of {answer['probability']:.1%}" if "probability" in answer else ""
    out.print(f"Row {row} is predicted as {_text(answer['prediction'])}{sure}.")
    numbers = (printable(target), "share of the weight", "moves it by", "to")
    table = Table("from", *(Column(name, justify="right") for name in numbers))
    has_rows = (parts["part"] == "neighbor").any()
    for part in parts.assign(total=parts["contribution"].cumsum()).itertuples():
        moved = (
            ""
            if part.part == "intercept"
            else "+" * (part.contribution > 0) + _text(part.contribution)
        )
        share = "" if pd.isna(part.share) else f"{part.share:.1%}"
        if has_rows or part.part != "others":
            table.add_row(
                _CALLED[part.part].format(printable(part.name)),
                _text(part.target),
                share,
                moved,
                _text(part.total),
            )
    out.print(table)
    if not has_rows:
        out.print("No single row moved it: this model found no local correction worth making.")


def explain(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    row: Annotated[int, typer.Option(min=0, help="The data row to explain, from 0.")],
    neighbors: Annotated[
        int, typer.Option(min=1, max=MOST_NEIGHBORS, help="The rows that are listed one by one.")
    ] = 10,
    trust: options.Trust = None,
    as_json: options.Json = False,
) -> None:
    """Show which models and rows moved one row's prediction, and by how much."""
    ensemble = load(model, trust or ())
    if not ensemble.smooths():
        raise ValueError(f"This {type(ensemble).__name__} has no calibration rows to explain by.")
    with setting.opened(data, wanted_names(ensemble)) as (table, _):
        X = model_input(table, ensemble, setting.reading(table))
        if row >= len(X):
            raise ValueError(f"The table has the rows 0 to {len(X) - 1:,}, and no row {row:,}.")
        query = from_memory(X.window(row, row + 1).gather("reading"))
        ensemble.model_input(query, from_memory(np.array([row]))).gather()  # errors name this row
        parts = ensemble.explain(query, neighbors).drop(columns="query")
        answer = {"prediction": ensemble.predict(query).tolist()[0]}
    if hasattr(ensemble, "classes_"):
        answer["probability"] = float(parts["contribution"].sum())
    if as_json:
        show({"row": row} | answer | {"parts": parts}, as_json)
    else:
        known = hasattr(ensemble, "preprocessing_")
        _print(row, answer, parts, ensemble.preprocessing_.target if known else "target")
