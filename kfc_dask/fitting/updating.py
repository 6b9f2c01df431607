"""New calibration rows for a fitted model, at a cost that follows the rows that come and go.

``checked_update`` holds the guards for every kind of model, and ``update_model`` adds the rows to
one that has a smoother.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.labels import MOST_CLASSES, distinct_labels, encode, find_classes
from kfc_dask.arrays.numbers import as_numbers, finite_rows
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
    kept_times,
    summarise,
)
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.searching import tune, with_safe_precision
from kfc_dask.fitting.targets import Targets, weighted_like
from kfc_dask.io.store.fingerprints import unordered_hash
from kfc_dask.io.store.scratch import kept
from kfc_dask.model.model import Model
from kfc_dask.smoother.calibration import CalibrationSet, Recoding, RowBookkeeping, Segment
from kfc_dask.smoother.embedding import LabelSpace, LearnedMetric
from kfc_dask.smoother.smoother import Deferred, Smoother
from kfc_dask.tuning.validation import RefitComparison

# New rows are compared with this many of the latest first, and with all only if they look wrong.
_LATEST_ROWS = 10_000
# With fewer rows, a range or a mean says little.
_FEWEST_ROWS = 50
# A target is wild if it lies this many times the model's range beyond that range.
_WILD = 20.0
# Weights are in another unit if their mean is this many times the model's, or as many times less.
_OTHER_UNIT = 30.0
_OTHER_UNIT_THAN_ONE = 10.0


def _latest(column: Rows) -> np.ndarray:
    return column.window(max(len(column) - _LATEST_ROWS, 0), len(column)).gather("checking rows")


def _ends(values: np.ndarray) -> tuple[float, float]:
    return values.min(), values.max()


def _range_of(column: Rows) -> tuple[float, float]:
    return _ends(np.array(column.per_block(_ends, stage="checking rows")))


def _farthest(
    y: np.ndarray, numbers: np.ndarray, low: float, high: float
) -> tuple[float, float, int]:
    """How far a target lies outside the range at most, with that target and its row."""
    y = as_numbers(y, ["y"])
    beyond = np.where(np.isfinite(y), np.maximum(y - high, low - y), 0.0)
    return beyond.max(), y[beyond.argmax()], numbers[beyond.argmax()]


def check_targets(part: Part, known: Rows) -> None:
    """Refuse a new target that would outweigh the ``known`` ones in every mean that it enters."""

    def wild(low: float, high: float) -> tuple[float, float, int] | None:
        found = max(part.y.per_block(_farthest, part.numbers, low, high, stage="checking y"))
        return found if found[0] > _WILD * (high - low) else None

    if len(known) < _FEWEST_ROWS or not wild(*_ends(_latest(known))):
        return
    low, high = _range_of(known)
    if high > low and (found := wild(low, high)):
        beyond, target, row = found
        raise ValueError(
            f"The target of the new row {row}, {target:.6g}, lies {beyond / (high - low):.3g} "
            f"times the range of the model's targets ({low:.6g} to {high:.6g}) beyond them, and "
            "would outweigh them. Mend or drop the row; if it is real, fit the model anew."
        )


def check_weights(part: Part, rows: Rows, bookkeeping: RowBookkeeping, were_given: bool) -> None:
    """Refuse new weights, already in the model's unit, that are on another scale than its own."""
    has_weights = rows.like.weight is not None
    if part.weights is None and not has_weights:
        return
    known = rows.converted(getattr, "weight") if has_weights else from_memory(np.ones(1))
    mean = 1.0
    if part.weights is not None:
        mean = sum(part.weights.per_block(np.sum, stage="checking weights")) / len(part.weights)
    ratio = mean / _latest(known).mean()
    factor = _OTHER_UNIT if were_given else _OTHER_UNIT_THAN_ONE
    if 1 / factor <= ratio <= factor:
        return
    # A few rows, or the rows of a rare class, may well have weights that are rare in the model.
    if (were_given and len(part.y) < _FEWEST_ROWS) or bookkeeping.class_weights is not None:
        low, high = _range_of(known)
        if low / 2 <= mean <= high * 2:
            return
    what = "The new rows' weights are" if were_given else "Without sample_weight the new rows weigh"
    raise ValueError(
        f"{what} {mean * bookkeeping.weight_unit:.3g} on average, and the model's rows weigh "
        f"{mean * bookkeeping.weight_unit / ratio:.3g}, so that one side would hardly count. Pass "
        "sample_weight (--weight) in the unit of the fit."
    )


def _with_times(part: Part, calibration: CalibrationSet) -> Part:
    """Rows that come without times count as the latest."""
    if part.times is not None or (known := calibration.times()) is None:
        return part
    latest = _range_of(known)[1]
    return replace(part, times=part.numbers.map(np.full_like, latest, float, like=np.empty(0)))


def checked_update(tables: Tables, model: Model) -> Tables:
    """Refuse rows that the model has already, or that would harm it.

    The result has the rows' hash in its bookkeeping, and times if the model's rows have them.
    """
    part, kind = tables.whole, tables.bookkeeping.time_kind
    calibration, bookkeeping = model.calibration, model.bookkeeping
    assert bookkeeping is not None
    if kind and bookkeeping.time_kind and kind != bookkeeping.time_kind:
        raise ValueError(
            f"The model's times are {bookkeeping.time_kind}s, and the new rows' are {kind}s."
        )
    beside = [rows for rows in (part.y, part.groups, part.ids, part.times) if rows is not None]
    if (hashed := unordered_hash(part.X, *beside)) == bookkeeping.last_update:
        raise ValueError(
            "The model's last update added these very rows, so they would count twice. If they "
            "are new rows with the same values, give them row_ids (--id) of their own."
        )
    counting = weighted_like(part, bookkeeping)
    if counting.ids is not None and (known := calibration.known_id(counting.ids)) is not None:
        raise ValueError(
            f"The model already has a row with the id {str(known)!r}, which would count twice. "
            "Leave out the rows that it has, or give each row an id of its own."
        )
    rows = model.users_rows(calibration.rows)
    check_weights(counting, rows, bookkeeping, were_given=part.weights is not None)
    if model.classes is None:
        check_targets(counting, model.targets())
    return replace(
        tables,
        whole=_with_times(part, calibration),
        bookkeeping=replace(tables.bookkeeping, last_update=hashed),
    )


def with_classes_of(model: Model, y: Rows) -> Model:
    """The model with every class of ``y``. Its stored rows keep their codes, and are read anew."""
    if model.classes is None:
        return model
    labels = distinct_labels(y, "y")
    if (encode(labels, model.classes) >= 0).all():
        return model
    classes = find_classes([from_memory(labels), from_memory(model.classes)])
    recoding = Recoding(encode(model.classes, classes).astype(np.intp), len(classes))
    smoother = model.smoother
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
# The fewest rows that a comparison of refits is kept with.
_FEWEST_COMPARED_ROWS = 100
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
        part = part.subset(present)
        y = present.of(y)
        points = present.of(points)
        spread_features = spread_features and present.of(spread_features)
    folds, count = _new_folds(smoother, part, bookkeeping)
    rows = calibration_rows(
        points, y, folds.with_sizes(points.sizes), _renumbered(part, bookkeeping)
    )
    return model, part, Segment(rows, spread_features=spread_features), count


def _renumbered(part: Part, bookkeeping: RowBookkeeping) -> Part:
    return replace(part, numbers=part.numbers.map(np.add, bookkeeping.rows))


def _has_target(block: Records, targets: np.ndarray) -> np.ndarray:
    return np.isin(targets, block.target)


def comparison_without(comparison: RefitComparison | None, dropped: Rows) -> RefitComparison | None:
    """Its rows have no numbers, so every row goes that has the target of a dropped one."""
    if comparison is None:
        return None
    targets = np.unique(comparison.better.target)
    gone = targets[np.any(dropped.per_block(_has_target, targets, stage="dropping rows"), axis=0)]
    better, worse = (
        rows[~np.isin(rows.target, gone)] for rows in (comparison.better, comparison.worse)
    )
    if len(gone) and len(better) < _FEWEST_COMPARED_ROWS:
        return None
    return replace(comparison, better=better, worse=worse)


def _with_rows(
    smoother: Smoother,
    added: Segment | None,
    dropped: Rows | None,
    calibration: CalibrationSet,
    folds: int,
) -> Smoother:
    """The smoother on this ``calibration``, which is its own with some rows added and dropped."""
    holdout, aggregator, exact = smoother.holdout, smoother.aggregator, True
    statistics, counts = holdout.statistics, holdout.splits.counts
    if added is not None:
        found = summarise(added.rows, aggregator, folds)
        known = slice(len(statistics))
        found.statistics[known] += statistics
        found.counts[known] += counts
        statistics, counts = found.statistics, found.counts
    if dropped is not None:
        holdout = replace(holdout, comparison=comparison_without(holdout.comparison, dropped))
        if exact := len(dropped) < len(calibration):
            gone = summarise(dropped, aggregator, folds)
            statistics, counts = statistics - gone.statistics, counts - gone.counts
            statistics[counts == 0] = 0.0
            exact = np.abs(gone.statistics).max() <= _MOST_CANCELLED * np.abs(statistics).max()
    holdout = replace(holdout, statistics=statistics, splits=replace(holdout.splits, counts=counts))
    new_rows = added.rows if added else calibration.rows.with_sizes([])
    engine = smoother.engine.updated(new_rows, dropped, lambda: calibration.rows)
    smoother = replace(smoother, calibration=calibration, holdout=holdout, engine=engine)
    smoother = smoother if exact else _recounted(smoother)
    aggregator = aggregator.learn(smoother.holdout.statistics.sum(axis=0))
    return replace(smoother.uncalibrated(), aggregator=aggregator)


def with_rows_changed(
    smoother: Smoother, added: Segment | None, numbers: Rows | None, store: Any
) -> Smoother | None:
    """With these rows added, and without the rows of these ``numbers``. None if none is left."""
    calibration, dropped = smoother.calibration, None
    calibration = calibration.appended(added) if added else calibration
    if numbers is not None:
        calibration, dropped = calibration.without(numbers, store)
    folds = len(smoother.holdout.statistics)
    return _with_rows(smoother, added, dropped, calibration, folds) if calibration else None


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
    assert bookkeeping is not None
    if model.smoother.holdout.splits.counts.sum() != len(model.smoother.calibration):
        model = replace(model, combiner=_recounted(model.smoother))  # the folds' sizes are unknown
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
    segment = Segment(
        rows,
        ids=kept_ids(_renumbered(part, bookkeeping), store),
        spread_features=kept_spread_features(new.spread_features, store),
        times=kept_times(part, store),
    )
    calibration, dropped = smoother.calibration.appended(segment).latest(keep_last, store)
    smoother = _with_rows(smoother, segment, dropped, calibration, folds)
    if retuning:
        return _retuned(replace(model, combiner=smoother), retuning)
    return replace(model, combiner=with_safe_precision(smoother))
