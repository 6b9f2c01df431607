"""``kfc-dask score``: the aggregate beside each base model."""

from typing import Annotated

import typer
from sklearn.base import is_classifier

from kfc_dask.cli import options
from kfc_dask.cli.console import show
from kfc_dask.evaluation import compare_with_base_models
from kfc_dask.loading import load
from kfc_dask.tables.selection import find_columns, labelled, model_input, wanted_names


def score(
    model: options.Model,
    data: options.Data,
    target: Annotated[str | None, typer.Option(help="By default the fit's target.")] = None,
    trust: options.Trust = None,
    as_json: options.Json = False,
    cluster: options.Cluster = None,
    scheduler: options.Scheduler = None,
    scratch: options.Scratch = None,
    encoding: options.Encoding = "utf-8-sig",
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    missing: options.Missing = None,
) -> None:
    """Score a model and its base models on a table with targets."""
    ensemble = load(model, trust or ())
    usual = ensemble.preprocessing_.target if hasattr(ensemble, "preprocessing_") else "y"
    setting = options.Setting(cluster, scheduler, scratch, encoding, decimal, dates, missing)
    with setting.opened(data, [target or usual, *wanted_names(ensemble)]) as (table, _):
        (target,) = find_columns(table, [target or usual])
        whole, classes = model_input(table, ensemble, [target]), is_classifier(ensemble)
        kind = "text" if classes and ensemble.classes_.dtype.kind in "OU" else "number"
        X, y = labelled(table, whole, target, kind, classes)
        scores = compare_with_base_models(ensemble, X, y)
    counts = {"rows": len(X), "rows_without_target": len(whole) - len(X)}
    show(counts | {"scores": scores.reset_index()}, as_json)
