"""``kfc-dask score``: a model beside each of its members, on a table with targets."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from sklearn.base import is_classifier

from kfc_dask.cli import options
from kfc_dask.cli.check import flagged_columns
from kfc_dask.cli.console import say, show, warn_if_long
from kfc_dask.components.ranked import TooFewRows, check_coverage
from kfc_dask.displays import (
    BaseModelsDisplay,
    CoverageDisplay,
    ImportanceDisplay,
    MetricDisplay,
    PredictionDisplay,
    ReliabilityDisplay,
    TuningDisplay,
)
from kfc_dask.displays.base import pyplot
from kfc_dask.estimators.auto import AutoCOBRA
from kfc_dask.evaluation import SCORED_ROWS, check_threshold, score_tables, score_uncertainty
from kfc_dask.io.tables.discovery import refuse_overlap
from kfc_dask.io.tables.roles import Labelled, find_roles
from kfc_dask.io.tables.selection import find_columns, model_input, wanted_names
from kfc_dask.loading import load
from kfc_dask.schema.spelling import ReadingError

_DRAWN_COVERAGES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
# Tuning a distribution costs about as much as this many queries.
_TUNING_ROWS = 30_000


def _check_picture(file: Path) -> None:
    pyplot()
    if file.suffix.lower() not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
        raise ValueError(
            f"--plot takes a .png, .svg or .pdf file in an existing folder, not {file}."
        )


def _warn_of_long_scoring(model: Any, rows: int) -> None:
    """Announce the exact sums that a classic regressor's quantiles take."""
    smoother = model.fitted_model().smoother
    calibration, needs_tuning = smoother.calibration.rows, smoother.distribution.value is None
    queries = min(rows, SCORED_ROWS) + needs_tuning * min(len(calibration), _TUNING_ROWS)
    if not smoother.walked_or_exact(queries).walks:
        pairs, advice = queries * len(calibration), "--no-uncertainty leaves that out."
        warn_if_long("Scoring quantiles", pairs, calibration.width, model, advice=advice)


def _uncertainty(
    model: Any, X: Any, y: Any, coverages: list[float], arguments: dict[str, Any]
) -> Any:
    """The scores of intervals or sets; None for a model with no calibration rows, or too few."""
    if not model.smooths():
        return None
    if not (is_classifier(model) or isinstance(model, AutoCOBRA)):
        _warn_of_long_scoring(model, len(X))
    try:
        return score_uncertainty(model, X, y, coverages, **arguments)
    except TooFewRows as refusal:
        say(f"Coverage is not scored. {refusal}")
        return None


def _draw(model: Any, X: Any, y: Any, scores: Any, covered: Any, file: Path) -> None:
    answers = ReliabilityDisplay if is_classifier(model) else PredictionDisplay
    panels: list[Any] = [
        BaseModelsDisplay(scores).plot,
        partial(answers.from_estimator, model, X, y),
    ]
    more: list[Any] = [
        TuningDisplay,
        ImportanceDisplay if ImportanceDisplay.suits(model) else MetricDisplay,
    ]
    panels += [partial(kind.from_estimator, model) for kind in more if kind.suits(model)]
    panels += [] if covered is None else [CoverageDisplay(covered).plot]
    down, across = (2, 2) if len(panels) == 4 else (1, len(panels))
    _, axes = pyplot().subplots(
        down, across, figsize=(5.4 * across, 4.2 * down), layout="constrained"
    )
    for panel, ax in zip(panels, axes.flat, strict=True):
        figure = panel(ax=ax).figure_
    figure.savefig(file)


def score(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    target: Annotated[str | None, typer.Option(help="By default the fit's target.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the model into this picture.")] = None,
    trust: options.Trust = None,
    as_json: options.Json = False,
    weight: options.Weight = None,
    coverage: Annotated[float, typer.Option(help="Of the intervals or sets to score.")] = 0.9,
    interval_method: options.IntervalMethod = None,
    per_class: options.PerClass = True,
    uncertainty: Annotated[bool, typer.Option(help="Score intervals or sets too.")] = True,
    threshold: options.Threshold = None,
) -> None:
    """Score a model, its base models and its intervals or sets on a table with targets."""
    check_coverage(coverage)
    if plot:
        _check_picture(plot)
        refuse_overlap([plot], data, model, setting.cluster)
    ensemble = load(model, trust or ())
    if threshold is not None:
        check_threshold(ensemble, threshold, "--threshold")
    usual = ensemble.preprocessing_.target if hasattr(ensemble, "preprocessing_") else "y"
    with setting.opened(data, [target or usual, *wanted_names(ensemble)]) as (table, _):
        (target,) = find_columns(table, [target or usual])
        roles = find_roles(table, {"weight": weight})
        reading = setting.reading(table)
        whole = model_input(table, ensemble, reading, unused=[target, *roles.values()])
        flagged = flagged_columns(ensemble, whole)
        rows = Labelled.for_model(table, whole, ensemble, target, roles, reading)
        X, y = rows.X, rows.y
        weights = rows.columns.get("weight")
        try:
            scores, by_class = score_tables(ensemble, X, y, weights, threshold)
        except ReadingError as error:  # whose row counts among those that have a target
            error.row = int(rows.numbers.window(error.row, error.row + 1).gather()[0])
            raise
        arguments = {"method": interval_method, "per_class": per_class, "sample_weight": weights}
        coverages = [*(each for each in _DRAWN_COVERAGES if plot and each < coverage), coverage]
        covered = _uncertainty(ensemble, X, y, coverages, arguments) if uncertainty else None
        if plot:
            _draw(ensemble, X, y, scores, covered, plot)
    counts = {"rows": len(X), "rows_without_target": len(whole) - len(X)} | scores.attrs
    result = counts | flagged | {"scores": scores.reset_index()}
    if by_class is not None:
        if covered is not None:
            own = [f"coverage_{label}" for label in ensemble.classes_]
            by_class["coverage"], covered = covered[own].iloc[-1].values, covered.drop(columns=own)
        result["classes"] = by_class.reset_index()
    if covered is not None:
        result["uncertainty"] = covered.iloc[-1:].reset_index().assign(**covered.attrs)
    show(result, as_json)
