"""``kfc-dask score``: the aggregate beside each base model."""

from pathlib import Path
from typing import Annotated, Any

import typer
from sklearn.base import is_classifier

from kfc_dask.cli import options
from kfc_dask.cli.console import show
from kfc_dask.cli.overlap import refuse_overlap
from kfc_dask.displays import (
    BaseModelsDisplay,
    MetricDisplay,
    PredictionDisplay,
    ReliabilityDisplay,
    TuningDisplay,
)
from kfc_dask.displays.base import pyplot
from kfc_dask.evaluation import compare_with_base_models
from kfc_dask.loading import load
from kfc_dask.tables.roles import Labelled, find_roles
from kfc_dask.tables.selection import (
    find_columns,
    model_input,
    target_kind,
    unseen_categories,
    wanted_names,
)


def _check_picture(file: Path) -> None:
    pyplot()
    if file.suffix.lower() not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
        raise ValueError(
            f"--plot takes a .png, .svg or .pdf file in an existing folder, not {file}."
        )


def _draw(model: Any, X: Any, y: Any, scores: Any, file: Path) -> None:
    more: list[Any] = [kind for kind in (TuningDisplay, MetricDisplay) if kind.suits(model)]
    count = 2 + len(more)
    figure, axes = pyplot().subplots(1, count, figsize=(5.4 * count, 4.2), layout="constrained")
    BaseModelsDisplay(scores).plot(axes[0])
    answers = ReliabilityDisplay if is_classifier(model) else PredictionDisplay
    answers.from_estimator(model, X, y, ax=axes[1])
    for kind, ax in zip(more, axes[2:], strict=True):
        kind.from_estimator(model, ax=ax)
    figure.savefig(file)


def score(
    model: options.Model,
    data: options.Data,
    target: Annotated[str | None, typer.Option(help="By default the fit's target.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the model into this picture.")] = None,
    trust: options.Trust = None,
    as_json: options.Json = False,
    cluster: options.Cluster = None,
    scheduler: options.Scheduler = None,
    scratch: options.Scratch = None,
    encoding: options.Encoding = "utf-8-sig",
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    missing: options.Missing = None,
    sep: options.Sep = None,
    header_row: options.HeaderRow = None,
    weight: options.Weight = None,
) -> None:
    """Score a model and its base models on a table with targets."""
    if plot:
        _check_picture(plot)
        refuse_overlap([plot], data, model, cluster)
    ensemble = load(model, trust or ())
    usual = ensemble.preprocessing_.target if hasattr(ensemble, "preprocessing_") else "y"
    setting = options.Setting(
        cluster, scheduler, scratch, encoding, decimal, dates, missing, sep, header_row
    )
    with setting.opened(data, [target or usual, *wanted_names(ensemble)]) as (table, _):
        (target,) = find_columns(table, [target or usual])
        roles, kind = find_roles(table, {"weight": weight}), target_kind(ensemble)
        whole = model_input(table, ensemble, [target, *roles.values()])
        rows = Labelled.read(table, whole, target, kind, is_classifier(ensemble), roles)
        X, y = rows.X, rows.y
        scores = compare_with_base_models(ensemble, X, y, sample_weight=rows.columns.get("weight"))
        unseen = unseen_categories(table, ensemble)
        if plot:
            _draw(ensemble, X, y, scores, plot)
    counts = {"rows": len(X), "rows_without_target": len(whole) - len(X)} | scores.attrs
    show(counts | unseen | {"scores": scores.reset_index()}, as_json)
