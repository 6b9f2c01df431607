"""An embedding whose metric, and with residuals its stack too, is learned from the rows."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import active_client, one_blas_thread
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of, shuffled_ranks
from kfc_dask.components.aggregators import (
    Aggregator,
    LocalCorrection,
    WeightedMean,
    as_probabilities,
)
from kfc_dask.components.losses import Loss
from kfc_dask.components.stack import LinearStack, LogisticStack
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.metric.learning import Learnable, MetricSearch, fine_scales
from kfc_dask.metric.neighbors import Visibility
from kfc_dask.metric.objective import Objective
from kfc_dask.smoother.embedding import Embedding, LearnedMetric
from kfc_dask.smoother.spread_features import SpreadFeatures
from kfc_dask.tuning.folds import Folds

_SAMPLE_CELLS, _SAMPLE_ROWS = 8_000_000, 200_000
# The first step of a slope, in standard deviations of the stack's residuals.
_SLOPE_STEP = 0.12
_BLOCK_ROWS = 250_000


@dataclass(frozen=True)
class Learned:
    """The held-out loss is ``score``, which is the share ``gain`` less than with no metric."""

    embedding: Embedding
    aggregator: Aggregator
    kind: str
    score: float
    gain: float


def _for_learning(
    block: Records,
    ranks: np.ndarray,
    units: Any,
    centre: np.ndarray,
    spreads: np.ndarray,
    stack: Any,
    split: int,
    own_folds: bool,
) -> Records:
    """Standardised, in single precision, and sorted by rank. Without folds each row is its own."""
    z = ((block.points - centre) / spreads).astype(np.float32)
    fold = block.fold.astype(np.int64) if own_folds else ranks
    base = stack(block.points[:, split:])
    rows = Records(z, block.target, fold, ranks, block.weight, base=base, group=units)
    return rows[np.argsort(ranks)]


@staged("learning the metric")
def learn_embedding(
    plain: Embedding,
    rows: Rows,
    folds: Folds,
    names: list[str],
    classes: int,
    effort: int,
    recipe: Recipe,
    scratch: Scratch,
    stack: Any = None,
) -> Learned:
    """``rows`` are the calibration rows under the ``plain`` embedding, whose columns are z.

    Residuals are those of ``stack``, which is fitted here unless it is given.
    """
    size, split = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // rows.width, 2000)), plain.split
    sample = sample_of(rows, size, recipe.seed, "metric").gather("sampling")
    centre = sample.points[0] + (sample.points - sample.points[0]).mean(axis=0)
    spreads = np.where(np.ptp(sample.points, axis=0) > 0, sample.points.std(axis=0), 1.0)

    P = sample.points[:, split:]
    y = sample.target
    residual = not isinstance(recipe.aggregator, WeightedMean)
    weights, has_own_stack = sample.weight, stack is None
    if has_own_stack and classes:
        stack = LogisticStack.fitted(P, y, classes, weights)
    elif has_own_stack and residual:
        stack = LinearStack.fitted(P, y, weights)
    elif has_own_stack:
        stack = LinearStack(
            centre[split:], np.zeros(P.shape[1]), np.average(y, weights=weights).item()
        )
    objective = Objective(recipe.weighting.kernel, Loss("mse") if classes else recipe.loss, classes)
    truth, base = objective.truth(sample), stack(P)
    objective = replace(objective, unit=float(objective.losses(truth, base).mean()) or 1.0)
    slopes = np.zeros(rows.width)
    if residual and not classes and P.shape[1] <= 16:
        slopes[split:] = _SLOPE_STEP * (truth - base).std()
    learns = residual and not recipe.metric_keeps_prior
    learnable = Learnable(getattr(recipe.aggregator, "prior", 0.0), learns, residual, slopes)

    z = (sample.points - centre) / spreads
    ranks = shuffled_ranks(rows, recipe.seed, "metric")
    # In the shuffle's order, so that equal values do not stand in the file's.
    order = np.argsort(sample_of(ranks, size, recipe.seed, "metric").gather("sampling"))
    fine = fine_scales(z[order].astype(np.float32), (truth - base)[order])

    prepared = partial(
        _for_learning, centre=centre, spreads=spreads, stack=stack, split=split, own_folds=folds.own
    )
    rows = rows.recut(_BLOCK_ROWS) if rows.eager or max(rows.sizes) < _BLOCK_ROWS // 8 else rows
    like = prepared(rows.like, ranks.like, folds.units and folds.units.like)
    shuffled = rows.map(prepared, ranks, folds.units, like=like)
    shuffled = scratch.keep(
        shuffled.scheduled() if active_client() else shuffled, "learning the metric"
    )
    with one_blas_thread:  # so that the sums, and with them every step, are the same anywhere
        visibility = Visibility(recipe.ordered, folds.splits if folds.own else None)
        search = MetricSearch(shuffled, objective, learnable, recipe.seed, visibility)
        held = search.held
        best = search.run(recipe.metric, effort, fine)

    matrix = best.whole_matrix(z)
    metric, found = LearnedMetric(centre, spreads, matrix, best.kind, names), best.local_fit
    aggregator, guesses = recipe.aggregator, best.guesses
    if residual:
        aggregator = LocalCorrection(aggregator.min_weight, prior=found.prior, gain=found.gain)
    if classes:
        guesses = as_probabilities(held.base, guesses)
    elif residual:  # the slopes join the stack, which has the same centre
        slopes[:], slopes[best.columns] = 0.0, found.slopes[:, 0]
        stack = replace(stack, coefficients=stack.coefficients + (slopes / spreads)[split:])
    spread_features = (
        SpreadFeatures.fitted(sample, split, centre, spreads, matrix)
        if has_own_stack and not classes
        else None
    )
    embedding = replace(
        plain, projection=metric, stack=stack if residual else None, spread_features=spread_features
    )
    score, alone = (float(search.losses(each).mean()) for each in (guesses, held.base))
    return Learned(embedding, aggregator, best.kind, score, 1 - score / alone if alone else 0.0)
