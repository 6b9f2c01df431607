"""From the calibration rows' predictions to a model: embed, calibrate, tune."""

from dataclasses import dataclass, replace

import numpy as np

from kfc_dask.arrays.inputs import column_names
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.components.aggregators import ResidualMean
from kfc_dask.engines.exact import patterns_if_repeating
from kfc_dask.fitting.calibrating import (
    calibration_rows,
    check_rows,
    kept_ids,
    kept_spread_features,
    kept_times,
    summarise,
)
from kfc_dask.fitting.data import Part
from kfc_dask.fitting.learned import Learned, learn_embedding
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.fitting.searching import tune
from kfc_dask.io.store.records import StoredRecords
from kfc_dask.io.store.scratch import Scratch, kept
from kfc_dask.model.model import Model, Tuning
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.calibration import CalibrationSet, RowBookkeeping
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.tuning.folds import Folds
from kfc_dask.tuning.validation import HoldOut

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
    plain, regression = replace(plain, projection=None), data.classes is None
    rows = data.rows(plain)
    check_rows(rows, plain, regression, isinstance(recipe.aggregator, ResidualMean), rescaled=True)
    names, classes = data.column_names(plain), 0 if data.classes is None else len(data.classes)
    return learn_embedding(plain, rows, data.folds, names, classes, _METRIC_ROUNDS, recipe, scratch)


def calibrated_smoother(
    recipe: Recipe,
    data: Calibrating,
    embedding: Embedding,
    scratch: Scratch,
    learned: Learned | None,
) -> tuple[Smoother, Tuning]:
    """Keep the rows under this embedding, which is the ``learned`` one if there is one, and tune."""
    aggregator, classes = (learned or recipe).aggregator, data.classes
    rows = kept(data.rows(embedding), recipe.store, "calibrating")
    spread_features = kept_spread_features(
        embedding.spread_features_of(data.part.X, data.P), recipe.store
    )
    scratch.last_as_long_as(rows)
    scratch.last_as_long_as(spread_features or rows)
    if not learned:
        stacked, rescaled = isinstance(aggregator, ResidualMean), embedding.projection is not None
        check_rows(rows, embedding, classes is None, stacked, rescaled)

    first = rows.window(0, min(len(rows), _ANCHOR_ROWS)).gather("calibrating")
    anchor = np.median(first.points, axis=0), float(np.median(first.target))
    aggregator = aggregator.anchored(*anchor, embedding.split)
    aggregator = aggregator if classes is None else aggregator.for_classes(len(classes))
    statistics, counts, _ = summarise(rows, aggregator, len(data.folds.splits.counts))
    splits = replace(data.folds.splits, counts=counts)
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
        HoldOut(recipe.seed, statistics, recipe.max_validation_rows, splits),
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
    model = Model(data.pool, embedding.predictions, smoother, [], data.classes, tuning)
    return replace(model, store_path=stored_at), learned
