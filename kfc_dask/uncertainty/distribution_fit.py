"""A distribution's bins, neighbourhoods and tails, from held-out calibration rows."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import one_blas_thread
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of, shuffled_ranks
from kfc_dask.components.aggregators import Aggregator, LocalCorrection, ResidualMean
from kfc_dask.components.histogram import Bins, Domain
from kfc_dask.components.losses import Loss
from kfc_dask.components.ranked import Ranked
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import BlockSums, Summands
from kfc_dask.io.store.scratch import hold
from kfc_dask.metric.learning import Learnable, MetricSearch, broad_scales
from kfc_dask.metric.neighbors import Visibility
from kfc_dask.metric.objective import Objective, Thresholds
from kfc_dask.smoother.smoother import HELD_OUT_ROWS, Smoother
from kfc_dask.smoother.spread_features import DERIVED, SpreadMetric
from kfc_dask.tuning.validation import Validation
from kfc_dask.uncertainty.distribution import Distribution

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
    rows, seed = smoother.calibration.on_spread_features(np.asarray), smoother.holdout.seed
    ranks = shuffled_ranks(rows, seed, "folds")
    how = distribution, smoother.aggregator
    rows, ranks = (sample_of(each, _MOST_ROWS, seed, "folds") for each in (rows, ranks))
    rows, ranks = (hold(each, "learning the metric").recut(_BLOCK_ROWS) for each in (rows, ranks))
    return rows.map(_for_learning, ranks, *how, like=_for_learning(rows.like, ranks.like, *how))


def learn_spread_metric(smoother: Smoother, distribution: Distribution) -> SpreadMetric:
    spread_features = smoother.embedding.spread_features
    assert spread_features is not None
    by_stack = SpreadMetric(np.eye(len(spread_features.columns) + DERIVED)[-DERIVED:][:1], 1.0)
    if len(smoother.calibration) < _FEWEST_ROWS or len(distribution.bins) < 2:
        return by_stack
    rows = _shuffled(smoother, distribution)
    objective = Objective(
        smoother.weighting.kernel, Loss("mse"), thresholds=_thresholds(distribution.bins)
    )
    cuts, learnable = objective.thresholds, Learnable(1.0, True, False, np.zeros(rows.width))
    assert cuts is not None
    objective = replace(objective, unit=float(cuts.widths @ (cuts.overall * (1 - cuts.overall))))
    visibility, seed = Visibility(splits=smoother.holdout.splits), smoother.holdout.seed
    with one_blas_thread:
        search = MetricSearch(
            rows, objective, learnable, seed, visibility, untrained_rows(smoother)
        )
        z = search.held.points
        # The mean's metric is one start, since a descent cannot find its finest scales from afar.
        start = np.maximum(np.append(spread_features.lengths, [1.0] * DERIVED), broad_scales(z) / 3)
        best = search.run("auto", _EFFORT, start)
        if best.kind == "none":
            return by_stack
        return SpreadMetric(best.whole_matrix(z.astype(np.float64)), best.local_fit.prior)


_BINNED_ROWS, _BINNED_CELLS = 200_000, 8_000_000
# Each search has its rows, and its factors on the scales. Ties go to the first.
_COARSE = 1000, 4.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -4, 4])
_FINE = 3000, 1.5 ** np.array([0, -1, 1])
_PRIOR_FACTORS = 3.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -5, -8])
_TUNED_LEVELS = np.array([0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975])
_GOLDEN = (5**0.5 - 1) / 2


def _binned(smoother: Smoother) -> Distribution:
    rows, aggregator = smoother.calibration.rows, smoother.aggregator
    count = min(_BINNED_ROWS, max(_BINNED_CELLS // rows.width, 5000))
    sample = sample_of(rows, count, smoother.holdout.seed, "bins").gather("sampling")
    domain, scales = Domain.of(sample.target, sample.weights), smoother.weighting.scales
    if domain.is_lumpy or not isinstance(aggregator, ResidualMean | LocalCorrection):
        return Distribution(domain, None, scales)
    residuals = sample.target - aggregator.stack(sample.features)
    margin = float(np.average(np.abs(residuals), weights=sample.weights))
    bins = Bins.of(residuals + margin * domain.side(sample.target), sample.weights)
    return Distribution(domain, bins, scales, margin)


def _sums_by_factor(
    held: Records,
    block: Records,
    summands: Summands,
    histograms: BlockSums,
    weighting: Weighting,
    factors: np.ndarray,
) -> Sums:
    each = (weighting.scaled(*np.multiply(weighting.scales, factor)) for factor in factors)
    return side_by_side([histograms(held, block, scaled, summands) for scaled in each])


def _pinball_totals(
    sums: Sums, held: Records, aggregator: Aggregator, distribution: Distribution
) -> np.ndarray:
    """Shape (factor, prior)."""
    totals = np.empty((sums.shift.shape[1], len(_PRIOR_FACTORS)))
    for factor, prior in np.ndindex(totals.shape):
        trial = replace(distribution, prior=distribution.prior * _PRIOR_FACTORS[prior])
        gaps = held.target[:, None] - trial.quantiles(
            sums[:, factor], held, aggregator, _TUNED_LEVELS
        )
        totals[factor, prior] = held.weight @ (gaps * (_TUNED_LEVELS - (gaps < 0))).mean(axis=1)
    return totals


def _tuned(
    distribution: Distribution, validation: Validation, weighting: Weighting, factors: np.ndarray
) -> Distribution:
    """With the scales and the prior of least pinball loss."""
    histograms, weighting = validation.summation.block_sums, weighting.scaled(*distribution.scales)
    sums = validation.reduce(_sums_by_factor, histograms, weighting, factors)
    losses = validation.mean(sums, _pinball_totals, distribution)
    factor, prior = np.argwhere(losses <= losses.min() * (1 + 1e-6))[0]
    return replace(
        distribution,
        scales=tuple(float(scale * factors[factor]) for scale in distribution.scales),
        prior=float(distribution.prior * _PRIOR_FACTORS[prior]),
    )


def _held_levels(
    sums: Sums, held: Records, aggregator: Aggregator, distribution: Distribution
) -> np.ndarray:
    numbers = np.zeros(len(held)) if held.number is None else held.number
    return np.column_stack(
        [distribution.levels_of(sums[:, 0], held, aggregator), held.weight, numbers]
    )


def _levels(distribution: Distribution, validation: Validation, weighting: Weighting) -> np.ndarray:
    """The held-out rows' two levels, weights and numbers, as four lines."""
    weighting = weighting.scaled(*distribution.scales)
    sums = validation.reduce(
        _sums_by_factor, validation.summation.block_sums, weighting, np.ones(1)
    )
    found = validation.results(sums, _held_levels, distribution, stage="calibrating quantiles")
    return np.concatenate(found).T


def _tails(distribution: Distribution, levels: np.ndarray) -> list[Ranked]:
    below, at_most, weights, numbers = levels
    if not distribution.residuals:
        # Rows on a point mass are spread over it. At its ends they would turn an interval around.
        below = at_most = below + (at_most - below) * ((numbers + 0.5) * _GOLDEN % 1)
    return [Ranked.of(-at_most, weights), Ranked.of(below, weights)]


def _sharpness(distribution: Distribution, view: Smoother, chunk: ChunkSetting) -> float:
    if (comparison := view.holdout.comparison) is None:
        return 1.0
    summation, sizes = distribution.summation(view), []
    for rows in (comparison.better, comparison.worse):
        rows = (
            replace(rows, points=distribution.metric(rows.spread_features))
            if distribution.metric
            else rows
        )
        validation = Validation(
            from_memory(rows), summation, view.holdout.summands(view.aggregator), chunk
        )
        below, at_most, weights, _ = _levels(distribution, validation, view.weighting)
        scores = ndtri(np.clip((below + at_most) / 2, 0.005, 0.995))
        sizes.append(np.sqrt(np.average(scores**2, weights=weights)))
    return float((sizes[0] / sizes[1]) ** comparison.power) if all(sizes) else 1.0


def _fitted(smoother: Smoother, chunk: ChunkSetting) -> Distribution:
    distribution = _binned(smoother)
    searches = [_COARSE, _FINE]
    most = None
    if not smoother.holdout.splits.usable:  # too few rows to tune on, or to calibrate by
        return replace(distribution, tails=[Ranked(np.empty(0))] * 2)
    if smoother.embedding.spread_features:
        metric = smoother.spread_metric.get(partial(learn_spread_metric, smoother, distribution))
        distribution = replace(distribution, scales=(1.0,), prior=metric.prior, metric=metric)
        searches = searches[len(metric.matrix) > 1 :]
        most = untrained_rows(smoother)
    view = distribution.view_of(smoother)
    if distribution.metric:  # each fold's few rows would put all others in order anew
        view = replace(view, engine=view.engine.exact())
    held_out = partial(view.held_out, distribution.summation(view), chunk)
    for rows, factors in searches:
        distribution = _tuned(
            distribution, held_out(min(rows, most or rows)), view.weighting, factors
        )
    tails = _tails(distribution, _levels(distribution, held_out(most), view.weighting))
    return replace(distribution, sharpness=_sharpness(distribution, view, chunk), tails=tails)


def distribution_of(smoother: Smoother, chunk: ChunkSetting) -> Distribution:
    """Fitted at its first use, and then kept with the smoother."""
    return smoother.distribution.get(partial(_fitted, smoother, chunk))
