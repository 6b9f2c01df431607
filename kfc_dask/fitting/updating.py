"""New calibration rows for a fitted model, at a cost that follows the rows that come and go."""

from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.labels import MOST_CLASSES, distinct_labels, encode, find_classes
from kfc_dask.arrays.numbers import finite_rows
from kfc_dask.arrays.ranking import GroupRanks
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, shuffled_ranks
from kfc_dask.components.aggregators import ResidualMean
from kfc_dask.engines.exact import PatternEngine
from kfc_dask.fitting.calibrating import (
    calibration_rows,
    check_rows,
    kept_ids,
    kept_spread_features,
    summarise,
)
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.searching import tune, with_safe_precision
from kfc_dask.fitting.targets import Targets, weighted_like
from kfc_dask.io.store.scratch import kept
from kfc_dask.model.model import Model
from kfc_dask.smoother.calibration import Recoding, RowBookkeeping, Segment
from kfc_dask.smoother.embedding import LabelSpace, LearnedMetric
from kfc_dask.smoother.smoother import Deferred, Smoother


def with_classes_of(model: Model, y: Rows) -> Model:
    """The model with every class of ``y``. Its stored rows keep their codes, and are read anew."""
    if model.classes is None:
        return model
    labels = distinct_labels(y, "y")
    if (encode(labels, model.classes) >= 0).all():
        return model
    classes = find_classes([from_memory(labels), from_memory(model.classes)])
    recoding, smoother = (
        Recoding(encode(model.classes, classes).astype(np.intp), len(classes)),
        model.smoother,
    )
    engine, embedding = smoother.engine, smoother.embedding
    smoother = replace(
        smoother,
        embedding=replace(embedding, recoding=recoding.after(embedding.recoding)),
        calibration=smoother.calibration.recoded(recoding),
        aggregator=smoother.aggregator.for_classes(len(classes)),
        engine=PatternEngine(recoding.records(engine.patterns))
        if isinstance(engine, PatternEngine)
        else engine.exact(),  # a tree's rows have the old codes
    )
    return replace(model, classes=classes, combiner=smoother)


def with_labels_of(model: Model, P: Rows) -> Model:
    """New labels among given predictions get codes after the known ones, which so keep theirs."""
    space = model.space
    if model.pool or not isinstance(space, LabelSpace) or space.known is None:
        return model
    assert model.classes is not None
    found = {*distinct_labels(P, "X").tolist(), *model.classes.tolist()}
    known = [*space.known, *sorted(found - set(space.known), key=str)]
    if len(known) > 2 * MOST_CLASSES:
        raise ValueError(f"X and y have more than {2 * MOST_CLASSES:,} labels, which is the limit.")
    space, smoother = replace(space, known=np.array(known, object)), model.smoother
    embedding = replace(smoother.embedding, predictions=space)
    return replace(model, space=space, combiner=replace(smoother, embedding=embedding))


# In time order each update is a period of its own, unless the last one has fewer rows than this.
_FEWEST_IN_A_PERIOD = 200
# Statistics are summed anew where taking the dropped rows' away would cost more than two digits.
_MOST_CANCELLED = 100.0


def _last_row(smoother: Smoother) -> Any:
    rows = smoother.calibration.segments[-1].rows
    return rows.window(len(rows) - 1, len(rows)).gather("reading the model")


def _recounted(smoother: Smoother) -> Smoother:
    """With each fold's statistics and rows, from a pass over all of them."""
    holdout = smoother.holdout
    found = summarise(smoother.calibration.rows, smoother.aggregator, len(holdout.statistics))
    splits = replace(holdout.splits, counts=found.counts)
    return replace(smoother, holdout=replace(holdout, statistics=found.statistics, splits=splits))


def _new_folds(smoother: Smoother, part: Part, bookkeeping: RowBookkeeping) -> tuple[Rows, int]:
    """The new rows' folds, and how many folds there are then."""
    splits, seed = smoother.holdout.splits, smoother.holdout.seed
    count, numbers = len(splits.counts), part.numbers
    if part.groups is not None and not splits.ordered:
        group_ranks = bookkeeping.group_ranks or GroupRanks(
            seed, np.empty(0, np.uint64), np.empty(0, np.int64)
        )
        return part.groups.map(group_ranks.__call__, like=numbers.like).map(
            np.remainder, count
        ), count
    if splits.roles is not None:  # the splitter is not asked again, so they join its latest rows
        return numbers.map(np.full_like, int(_last_row(smoother).fold[0])), count
    if splits.ordered:
        count += bool(splits.counts[-1] >= _FEWEST_IN_A_PERIOD)
        return numbers.map(np.full_like, count - 1), count
    ranks = shuffled_ranks(numbers, seed, f"folds from {bookkeeping.rows}")
    return ranks.map(np.add, bookkeeping.rows).map(np.remainder, count), count


def _embedded(
    model: Model, part: Part, given_P: bool, bookkeeping: RowBookkeeping
) -> tuple[Model, Part, Segment, int]:
    """The model with any new labels, and the part's rows that calibrate, as ``Records``."""
    queries = model.queries(part.X, part.P if given_P else None)
    model = with_labels_of(with_classes_of(model, part.y), queries.predictions)
    smoother, P = model.smoother, queries.predictions
    y = (
        Targets(model.classes).coded(part.y)
        if model.classes is not None
        else finite_rows(part.y, "y")
    )
    points = smoother.embedding.transform(queries.inputs, P, P.positions())
    spread_features = smoother.embedding.spread_features_of(queries.inputs, P)
    if queries.blank is not None:
        present = Subset.where(queries.blank.map(np.logical_not))
        if not sum(present.counts):
            raise ValueError("No row has any prediction: there is nothing to add.")
        part, y, points = part.subset(present), present.of(y), present.of(points)
        spread_features = spread_features and present.of(spread_features)
    folds, count = _new_folds(smoother, part, bookkeeping)
    rows = calibration_rows(
        points, y, folds.with_sizes(points.sizes), _renumbered(part, bookkeeping)
    )
    return model, part, Segment(rows, spread_features=spread_features), count


def _renumbered(part: Part, bookkeeping: RowBookkeeping) -> Part:
    return replace(part, numbers=part.numbers.map(np.add, bookkeeping.rows))


def _with_rows(
    smoother: Smoother, segment: Segment, folds: int, keep_last: int | None
) -> tuple[Smoother, list[float]]:
    """The smoother with these rows added and the oldest dropped, and the new rows' checksums."""
    holdout, aggregator = smoother.holdout, smoother.aggregator
    statistics, counts, checksums = summarise(segment.rows, aggregator, folds)
    known = slice(len(holdout.statistics))
    statistics[known] += holdout.statistics
    counts[known] += holdout.splits.counts
    calibration, dropped, exact = smoother.calibration.appended(segment), None, True
    if surplus := max(len(calibration) - (keep_last or len(calibration)), 0):
        dropped, calibration = calibration.first(surplus).rows, calibration.without_first(surplus)
        if exact := surplus < len(calibration):
            gone = summarise(dropped, aggregator, folds)
            statistics, counts = statistics - gone.statistics, counts - gone.counts
            statistics[counts == 0] = 0.0
            exact = np.abs(gone.statistics).max() <= _MOST_CANCELLED * np.abs(statistics).max()
    holdout = replace(holdout, statistics=statistics, splits=replace(holdout.splits, counts=counts))
    engine = smoother.engine.updated(segment.rows, dropped, lambda: calibration.rows)
    smoother = replace(smoother, calibration=calibration, holdout=holdout, engine=engine)
    smoother = smoother if exact else _recounted(smoother)
    aggregator = aggregator.learn(smoother.holdout.statistics.sum(axis=0))
    return replace(smoother.uncalibrated(), aggregator=aggregator), checksums


def _retuned(model: Model, recipe: Recipe) -> Model:
    model = replace(model, combiner=replace(model.smoother, spread_metric=Deferred()))
    smoother, metric = model.smoother, model.smoother.embedding.projection
    if isinstance(metric, LearnedMetric) and metric.kind == "none":
        return model
    if not smoother.holdout.splits.usable:
        raise ValueError(f"Too few rows to tune on: {len(smoother.calibration)} are left.")
    if (
        isinstance(metric, LearnedMetric)
        and recipe.is_fixed
        and recipe.candidates["bandwidth"] == 1
    ):
        recipe = replace(recipe, candidates={"bandwidth": None})  # a factor on the whole metric
    engine = smoother.engine.exact()
    weighting = replace(smoother.weighting, dtype=recipe.weighting.dtype)
    smoother, tuning = tune(replace(smoother, engine=engine, weighting=weighting), recipe)
    return replace(model, combiner=smoother, tuning=tuning)


def update_model(
    model: Model, tables: Tables, keep_last: int | None, store: Any, retuning: Recipe | None
) -> Model:
    """Members, scaling and metric stay. Intervals are calibrated again at their first use."""
    part, bookkeeping, before = tables.whole, model.bookkeeping, model.classes
    if bookkeeping is None:  # format 1 knows neither the next row's number nor its folds' sizes
        bookkeeping = RowBookkeeping(
            int(_last_row(model.smoother).number[0]) + 1, classes=model.classes
        )
        model = replace(model, combiner=_recounted(model.smoother))
    if bookkeeping.grouped and part.groups is None and not model.smoother.holdout.splits.ordered:
        raise ValueError("This model was fitted with groups: pass the new rows' groups too.")
    if model.needs_P and part.P is None:
        raise ValueError("This model was fitted with pred_features: pass the new rows' too.")
    model, part, new, folds = _embedded(
        model, weighted_like(part, bookkeeping), part.P is not None, bookkeeping
    )
    smoother = model.smoother if model.classes is before else _recounted(model.smoother)
    rows, embedding = kept(new.rows, store, "calibrating"), smoother.embedding
    if model.classes is None and not isinstance(embedding.projection, LearnedMetric):
        stacked = isinstance(smoother.aggregator, ResidualMean)
        check_rows(rows, embedding, True, stacked, rescaled=True)
    ids = kept_ids(_renumbered(part, bookkeeping), store)
    segment = Segment(rows, ids, spread_features=kept_spread_features(new.spread_features, store))
    smoother, checksums = _with_rows(smoother, segment, folds, keep_last)
    bookkeeping = replace(bookkeeping, rows=bookkeeping.rows + tables.bookkeeping.rows)
    model = replace(model, combiner=smoother, bookkeeping=bookkeeping)
    model = (
        _retuned(model, retuning)
        if retuning
        else replace(model, combiner=with_safe_precision(smoother))
    )
    earlier = float(np.sum(model.checksums)), len(smoother.calibration)
    return replace(model, checksums=[*model.smoother.weighting.scales, *earlier, *checksums])
