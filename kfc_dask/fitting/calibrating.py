"""From the calibration rows' predictions to a model: impute, embed, calibrate, tune."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import column_names
from kfc_dask.arrays.numbers import column_labels, first_fault, raise_first
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, sample_of
from kfc_dask.components.aggregators import Aggregator, ResidualMean
from kfc_dask.engines.exact import patterns_if_repeating
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.diagnosis import Tails, diagnose, trimmed_rows
from kfc_dask.fitting.learned import Learned, learn_embedding
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.searching import tune
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.io.store.records import StoredRecords
from kfc_dask.io.store.scratch import Scratch, kept
from kfc_dask.model.imputers import Imputer, LinearImputer, VoteImputer, is_blank
from kfc_dask.model.model import Model, Tuning
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.calibration import CalibrationSet, RowBookkeeping
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.tuning.folds import Folds
from kfc_dask.tuning.validation import HoldOut


def _labelled(
    block: Records, target: np.ndarray, fold: np.ndarray, number: np.ndarray, weight: Any
) -> Records:
    # Copies, so that the model does not change with the user's arrays.
    return replace(
        block,
        points=np.array(block.points, order="C"),
        target=np.array(target),
        fold=fold.astype(np.int32),
        number=np.array(number),
        weight=None if weight is None else np.array(weight),
    )


def calibration_rows(points: Rows, targets: Rows, folds: Rows, part: Part) -> Rows:
    columns = targets, folds, part.numbers, part.weights
    weight = None if part.weights is None else part.weights.like
    like = _labelled(points.like, targets.like, folds.like, part.numbers.like, weight)
    return points.map(_labelled, *columns, like=like, label="calibration")


def _numbered(ids: np.ndarray, numbers: np.ndarray) -> Records:
    return Records(numbers[:, None], label=ids)


def kept_ids(part: Part, store: Any) -> Rows | None:
    """Apart from the calibration rows, so that no prediction has to read them."""
    if part.ids is None:
        return None
    like = _numbered(part.ids.like, part.numbers.like)
    return kept(part.ids.map(_numbered, part.numbers, like=like), store, "keeping the ids")


def _as_table(times: np.ndarray) -> Records:
    return Records(np.array(times)[:, None])


def kept_times(part: Part, store: Any) -> Rows | None:
    """The table that ``CalibrationSet.latest`` goes by."""
    if part.times is None:
        return None
    table = part.times.map(_as_table, like=_as_table(part.times.like))
    return kept(table, store, "keeping the times")


def kept_spread_features(spread_features: Rows | None, store: Any) -> Rows | None:
    return spread_features and kept(spread_features, store, "keeping the spread features")


def _inspected(block: Records, embedding: Embedding, tail: int) -> tuple[str | None, Tails | None]:
    fault = first_fault(block.points, block.number, embedding.labels)
    predictions = block.points[:, embedding.split :] / embedding.predictions.scale
    return fault, Tails.of(block, predictions, tail) if tail and not fault else None


def check_rows(
    rows: Rows, embedding: Embedding, regression: bool, stacked: bool, rescaled: bool
) -> None:
    """Refuse values that are not finite, and report a regressor's wild rows and wrong units."""
    tail = trimmed_rows(len(rows)) if regression else 0
    faults, tails = zip(
        *rows.per_block(_inspected, embedding, tail, stage="checking predictions"), strict=True
    )
    raise_first(faults)
    if regression:
        diagnose(
            Tails.merged(list(tails), tail),
            len(rows),
            embedding.predictions.labels,
            stacked,
            rescaled,
        )


class Summary(NamedTuple):
    """Each fold's statistics and number of rows."""

    statistics: np.ndarray
    counts: np.ndarray


def _summary(block: Records, aggregator: Aggregator) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(block.fold, kind="stable")
    folds, statistics = [], []
    for rows in np.split(order, np.flatnonzero(np.diff(block.fold[order])) + 1):
        fold = block[rows]
        given = {} if fold.weight is None else {"weights": fold.weight}
        statistics.append(aggregator.statistics(fold.features, fold.target, **given))
        folds.append((fold.fold[0], len(fold)))
    return np.array(folds), np.array(statistics)


@staged("summarising")
def summarise(rows: Rows, aggregator: Aggregator, folds: int) -> Summary:
    found = rows.per_block(_summary, aggregator, stage="summarising")
    statistics = np.zeros((folds, *found[0][1].shape[1:]))
    counts = np.zeros(folds, np.int64)
    for present, totals in found:
        statistics[present[:, 0]] += totals
        counts[present[:, 0]] += present[:, 1]
    return Summary(statistics, counts)


# Their median is a point amid the data, even if one of them is wild.
_ANCHOR_ROWS = 101
_METRIC_ROUNDS = 2


@dataclass(frozen=True)
class Calibrating:
    """The calibration part with its predictions, coded targets and tuning folds."""

    part: Part
    P: Rows
    y: Rows
    folds: Folds
    classes: np.ndarray | None
    pool: Pool | None

    def rows(self, embedding: Embedding) -> Rows:
        points = embedding.transform(self.part.X, self.P)
        return calibration_rows(points, self.y, self.folds.rows, self.part)

    def subset(self, chosen: Subset) -> "Calibrating":
        part, folds = self.part.subset(chosen), self.folds.subset(chosen)
        return replace(self, part=part, P=chosen.of(self.P), y=chosen.of(self.y), folds=folds)

    def bookkeeping(self, given: RowBookkeeping) -> RowBookkeeping:
        classes = self.classes if given.classes is None else given.classes
        return replace(given, classes=classes, group_ranks=self.folds.group_ranks)

    def column_names(self, embedding: Embedding) -> list[str]:
        """Of the inputs and the predictions side by side, as users know them."""

        def own(rows: Rows, letter: str) -> list[str]:
            return column_names(rows) or [f"{letter}{i}" for i in range(rows.width)]

        inputs = own(self.part.X, "x") if embedding.inputs else []
        return inputs + (
            self.pool.column_names if self.pool else own(self.P, "p" if inputs else "x")
        )


def _learn(recipe: Recipe, data: Calibrating, plain: Embedding, scratch: Scratch) -> Learned:
    plain = replace(plain, projection=None)
    regression = data.classes is None
    rows = data.rows(plain)
    check_rows(rows, plain, regression, isinstance(recipe.aggregator, ResidualMean), rescaled=True)
    names = data.column_names(plain)
    classes = 0 if data.classes is None else len(data.classes)
    return learn_embedding(plain, rows, data.folds, names, classes, _METRIC_ROUNDS, recipe, scratch)


def calibrated_smoother(
    recipe: Recipe,
    data: Calibrating,
    embedding: Embedding,
    scratch: Scratch,
    learned: Learned | None,
) -> tuple[Smoother, Tuning]:
    """Keep the rows under this embedding, which may be the ``learned`` one, and tune."""
    aggregator, classes = (learned or recipe).aggregator, data.classes
    rows = kept(data.rows(embedding), recipe.store, "calibrating")
    spread_features = kept_spread_features(
        embedding.spread_features_of(data.part.X, data.P), recipe.store
    )
    scratch.last_as_long_as(rows)
    scratch.last_as_long_as(spread_features or rows)
    if not learned:
        stacked = isinstance(aggregator, ResidualMean)
        rescaled = embedding.projection is not None
        check_rows(rows, embedding, classes is None, stacked, rescaled)

    first = rows.window(0, min(len(rows), _ANCHOR_ROWS)).gather("calibrating")
    anchor = np.median(first.points, axis=0), float(np.median(first.target))
    aggregator = aggregator.anchored(*anchor, embedding.split)
    aggregator = aggregator if classes is None else aggregator.for_classes(len(classes))
    statistics, counts = summarise(rows, aggregator, len(data.folds.splits.counts))
    folds = replace(data.folds, splits=replace(data.folds.splits, counts=counts))
    smoother = Smoother(
        embedding,
        CalibrationSet.of(
            rows,
            kept_ids(data.part, recipe.store),
            spread_features,
            kept_times(data.part, recipe.store),
        ),
        replace(recipe.weighting, split=embedding.split),
        aggregator.learn(statistics.sum(axis=0)),
        HoldOut.of(recipe.seed, statistics, recipe.max_validation_rows, folds),
    )
    if recipe.classifier and not learned:
        smoother = replace(smoother, engine=patterns_if_repeating(rows))
    return tune(smoother, recipe, learned.score if learned else None)


def fit_smoother(
    recipe: Recipe, data: Calibrating, embedding: Embedding, scratch: Scratch
) -> tuple[Model, Learned | None]:
    learned = None
    if recipe.metric != "fixed":
        data = replace(data, P=scratch.keep_like(data.P, data.part.X, "predicting"))
        learned = _learn(recipe, data, embedding, scratch)
        embedding = learned.embedding
    smoother, tuning = calibrated_smoother(recipe, data, embedding, scratch, learned)
    source = smoother.calibration.segments[0].rows.source
    stored_at = source.where.url if isinstance(source, StoredRecords) else None
    model = Model(data.pool, embedding.predictions, smoother, data.classes, tuning)
    return replace(model, store_path=stored_at), learned


_SAMPLE_CELLS = 200_000


def learned_imputer(P: Rows, labels: list[str], recipe: Recipe) -> Imputer:
    size = max(_SAMPLE_CELLS // P.width, 20 * P.width)
    sample = sample_of(P, size, recipe.seed, "gaps").gather("sampling")
    if recipe.classifier and not recipe.pool.soft:
        return VoteImputer.fitted(sample, labels)
    return LinearImputer.fitted(sample, labels)


def filled(P: Rows, imputer: Imputer) -> tuple[Rows, Subset]:
    """P with its missing values imputed, and the rows that had at least one prediction."""
    present = Subset.where(P.map(is_blank).map(np.logical_not))
    if not sum(present.counts):
        raise ValueError("No row has any prediction: there is nothing to impute from.")
    return P.map(imputer.__call__, like=imputer(P.like), label="impute"), present


def filled_part(part: Part, as_predictions: bool, imputer: Imputer) -> Part:
    """The part with its given predictions imputed, and without the rows that had none."""
    assert part.P is not None
    P, present = filled(part.P, imputer)
    return replace(part, X=P if as_predictions else part.X, P=P).subset(present)


def given_gaps_filled(tables: Tables, recipe: Recipe) -> tuple[Tables, Imputer | None]:
    """Impute the predictions that the user gave. Without any, the tables stay as they are."""
    if not recipe.imputes or (P := tables.whole.P) is None:
        return tables, None
    imputer = learned_imputer(
        P, column_labels(P, "X" if tables.as_predictions else "pred_features"), recipe
    )
    return replace(tables, whole=filled_part(tables.whole, tables.as_predictions, imputer)), imputer


def members_gaps_filled(
    data: Calibrating, recipe: Recipe, scratch: Scratch
) -> tuple[Calibrating, Subset, Imputer]:
    """Impute the pool's own predictions. Also returns the rows that are kept, and the imputer."""
    assert data.pool is not None
    P = scratch.keep_like(data.P, data.part.X, "predicting")
    imputer = learned_imputer(P, data.pool.labels, recipe)
    P, present = filled(P, imputer)
    return replace(data, P=P).subset(present), present, imputer
