"""Learning a metric on the rows' traits, by the CRPS of each row's neighbours' distribution."""

from dataclasses import replace

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of, shuffled_ranks
from kfc_dask.arrays.threads import one_blas_thread
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.histogram import Bins
from kfc_dask.components.losses import Loss
from kfc_dask.metric.learning import Freedom, MetricSearch
from kfc_dask.metric.neighbors import Sight
from kfc_dask.metric.objective import Objective, Thresholds
from kfc_dask.metric.starts import broad_scales
from kfc_dask.model.distribution import Distribution
from kfc_dask.model.smoother import HELD_OUT_ROWS, Smoother
from kfc_dask.model.traits import DERIVED, TraitMetric
from kfc_dask.store.scratch import hold

# With fewer rows a matrix would learn their noise, and the stack's prediction alone is used.
_FEWEST_ROWS, _MOST_ROWS, _BLOCK_ROWS = 1000, 500_000, 250_000
_LEVELS = np.array([0.005, 0.02, 0.05, 0.1, 0.2, 0.35])
_LEVELS = np.r_[_LEVELS, 0.5, 1 - _LEVELS[::-1]]
_EFFORT = 2


def untrained_rows(smoother: Smoother) -> int:
    """How many of the held-out rows the descent leaves alone, so that they can calibrate."""
    count = len(smoother.calibration)
    return count if count < _FEWEST_ROWS else min(count // 3, HELD_OUT_ROWS)


def _thresholds(bins: Bins) -> Thresholds:
    # Borders between bins, and by the levels of what is left beside a large point mass too.
    rest = np.where(bins.overall > 0.2, 0.0, bins.overall)
    ends = [np.searchsorted(np.cumsum(s), _LEVELS * s.sum() - 1e-12) for s in (bins.overall, rest)]
    below = np.unique(np.minimum(np.concatenate(ends), len(bins) - 2))
    at = bins.high[below] / 2 + bins.low[below + 1] / 2
    widths = np.gradient(at) if len(at) > 1 else np.ones(1)
    return Thresholds(at, np.cumsum(bins.overall)[below], widths)


def _for_learning(
    block: Records, ranks: np.ndarray, distribution: Distribution, aggregator: Aggregator
) -> Records:
    values = distribution.values(block, aggregator)
    base = np.zeros((len(block), 1), np.float32)
    rows = Records(block.points, values, block.fold, ranks, block.weight, base=base)
    return rows[np.argsort(ranks)]


def _shuffled(smoother: Smoother, distribution: Distribution) -> Rows:
    """In the order of the shuffle whose first rows are the held-out ones."""
    rows, seed = smoother.calibration.on_traits(np.asarray), smoother.holdout.seed
    ranks, how = shuffled_ranks(rows, seed, "folds"), (distribution, smoother.aggregator)
    rows, ranks = (sample_of(each, _MOST_ROWS, seed, "folds") for each in (rows, ranks))
    rows, ranks = (hold(each, "learning the metric").recut(_BLOCK_ROWS) for each in (rows, ranks))
    return rows.map(_for_learning, ranks, *how, like=_for_learning(rows.like, ranks.like, *how))


def learn_trait_metric(smoother: Smoother, distribution: Distribution) -> TraitMetric:
    traits = smoother.embedding.traits
    assert traits is not None
    by_stack = TraitMetric(np.eye(len(traits.columns) + DERIVED)[-DERIVED:][:1], 1.0)
    if len(smoother.calibration) < _FEWEST_ROWS or len(distribution.bins) < 2:
        return by_stack
    rows = _shuffled(smoother, distribution)
    objective = Objective(
        smoother.weighting.kernel, Loss("mse"), thresholds=_thresholds(distribution.bins)
    )
    cuts, freedom = objective.thresholds, Freedom(1.0, True, False, np.zeros(rows.width))
    assert cuts is not None
    objective = replace(objective, unit=float(cuts.widths @ (cuts.overall * (1 - cuts.overall))))
    sight, seed = Sight(splits=smoother.holdout.splits), smoother.holdout.seed
    with one_blas_thread:
        search = MetricSearch(rows, objective, freedom, seed, sight, untrained_rows(smoother))
        z = search.held.points
        # The mean's metric is one start, since a descent cannot find its finest scales from afar.
        start = np.maximum(np.append(traits.lengths, [1.0] * DERIVED), broad_scales(z) / 3)
        best = search.run("auto", _EFFORT, start)
        if best.kind == "none":
            return by_stack
        return TraitMetric(best.whole_matrix(z.astype(np.float64)), best.smoothing.prior)
