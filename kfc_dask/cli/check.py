"""``kfc-dask check``: whether a table's columns look like those that a model was fitted on."""

import logging
from typing import Any

import typer

from kfc_dask.arrays.rows import Rows
from kfc_dask.cli import options
from kfc_dask.cli.console import show
from kfc_dask.io.tables.selection import model_input, wanted_names
from kfc_dask.loading import load

logger = logging.getLogger("kfc_dask")
FLAGGED_STATUS = 3


def flagged_columns(model: Any, X: Rows) -> dict[str, Any]:
    """Warn of the columns that ``check`` flags, and give what a command's result says of them."""
    if not hasattr(model, "input_schema_"):
        return {}
    report = model.check(X)
    result: dict[str, Any] = {}
    if unseen := {name: round(share * len(X)) for name, share in report["unseen"].items() if share}:
        result["unseen_categories"] = unseen
    if flagged := report.index[report["flagged"]].tolist():
        result["flagged_columns"] = flagged
        logger.warning(
            "These columns differ from the rows of the fit: %s. kfc-dask check shows how.",
            ", ".join(map(repr, flagged)),
        )
    return result


def check(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    trust: options.Trust = None,
    as_json: options.Json = False,
) -> None:
    """Compare a table's columns with the fit's. The exit status is 3 if one is flagged."""
    ensemble = load(model, trust or ())
    if not hasattr(ensemble, "input_schema_"):
        raise ValueError(
            f"This {type(ensemble).__name__} keeps no record of its columns. Only the Auto "
            "estimators, and models that kfc-dask fit made, can check a table."
        )
    with setting.opened(data, wanted_names(ensemble)) as (table, _):
        X = model_input(table, ensemble, setting.reading(table))
        report = ensemble.check(X)
    flagged = report.index[report["flagged"]].tolist()
    show({"rows": len(X), "columns": report.reset_index(), "flagged_columns": flagged}, as_json)
    if flagged:
        raise typer.Exit(FLAGGED_STATUS)
