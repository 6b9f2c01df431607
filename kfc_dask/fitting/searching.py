"""Choosing a smoother's scales, and the engine that will sum with them."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.plan import ChunkSetting
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting
from kfc_dask.engines.exact import PatternEngine
from kfc_dask.engines.tree.engine import TreeEngine, TreeWalks, why_no_tree
from kfc_dask.engines.tree.fitting import (
    TreeScorer,
    check_rows_of,
    grown,
    planned,
    tighten,
    tree_sample,
)
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.model.model import Tuning
from kfc_dask.smoother.embedding import LearnedMetric
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.tuning.scoring import Scorer
from kfc_dask.tuning.search import (
    Search,
    descend,
    placed_range,
    search_bandwidth,
    search_plane,
    tied,
)
from kfc_dask.tuning.validation import Validation

_SAMPLE_ROWS = 1000
# The rounding of a coordinate, and of a run of summed values.
_COORDINATE_ERROR, _SUM_ERROR = 2.0**-24, 2.0**-20
# The most that they may move a weight, and an answer beside the gap between neighbours' targets.
_WEIGHT_TOLERANCE, _ANSWER_TOLERANCE = 2e-3, 1e-2


def _extremes(block: Records, aggregator: Aggregator) -> tuple[np.ndarray, np.ndarray, float]:
    largest = np.abs(aggregator.values(block.features, block.target)).max()
    return block.points.min(axis=0), block.points.max(axis=0), float(largest)


def with_safe_precision(smoother: Smoother) -> Smoother:
    """In float64 where float32 would blur rows, as it does within clusters that lie far apart."""
    weighting, rows = smoother.weighting, smoother.calibration.rows
    if weighting.dtype == "float64":
        return smoother
    lows, highs, values = zip(
        *rows.per_block(_extremes, smoother.aggregator, stage="checking precision"), strict=True
    )
    rounding = _COORDINATE_ERROR * (np.max(highs, axis=0) - np.min(lows, axis=0))
    blur = weighting.matrix(rounding[None], np.zeros((1, len(rounding))))[0, 0]
    if weighting.distance.name == "sqeuclidean":
        blur = np.sqrt(blur)

    sample = replace(smoother.holdout, most=_SAMPLE_ROWS).sample(rows).gather("sampling")
    distances = weighting.matrix(sample.points, sample.points)
    np.fill_diagonal(distances, np.inf)
    gaps = np.abs(sample.target - sample.target[distances.argmin(axis=1)])
    noise = np.median(gaps[gaps > 0]) if gaps.any() else np.inf
    if blur <= _WEIGHT_TOLERANCE and _SUM_ERROR * max(values) <= _ANSWER_TOLERANCE * noise:
        return smoother
    return replace(smoother, weighting=replace(weighting, dtype="float64"))


logger = logging.getLogger("kfc_dask")

# Up to here the exact pass over the pairs tunes faster than a walk for each bandwidth.
_TUNED_EXACTLY = 50_000
_TREE_PAYS = 100_000
# In more columns than this, a walk for each bandwidth may cost more than the exact search's passes.
_NARROW, _PILOT_ROWS, _EXACT_PASSES = 8, 100, 4.0
_ALIKE = 0.5
# Each split summarises every tree anew, in each pass that measures them.
_MEASURED_SPLITS = 5


def exact_scorer(smoother: Smoother, loss: Loss, chunk: ChunkSetting = "auto") -> Scorer:
    summation = smoother.engine.exact().summation(smoother.calibration.rows, 0)
    validation = smoother.validation(summation, chunk, whole_folds=loss.function is not None)
    return Scorer(validation, replace(smoother.weighting, dtype="float64"), loss)


def _tree_scorer(smoother: Smoother, tree: TreeEngine, loss: Loss) -> TreeScorer:
    summation = tree.summation(smoother.calibration.rows, 0)
    validation = smoother.validation(summation, "auto", whole_folds=loss.function is not None)
    return TreeScorer(validation, smoother.weighting, loss)


def _walks_pay(smoother: Smoother, tree: TreeEngine, loss: Loss) -> bool:
    """Whether a search through the tree costs less than the exact one, as counted on some rows."""
    if smoother.calibration.rows.width <= _NARROW:
        return True
    few = replace(smoother, holdout=replace(smoother.holdout, most=_PILOT_ROWS))
    scorer, direction = _tree_scorer(few, tree, loss), smoother.weighting.scales
    bandwidths = placed_range(scorer.pilot_distances(direction), 1)
    return scorer.passes(np.outer(bandwidths, direction)) < _EXACT_PASSES


def _search(scorer: Scorer, recipe: Recipe) -> Search:
    def on_a_grid(max_steps: int) -> Search:
        lists = list(recipe.candidates.values())
        if len(lists) == 1:
            return search_bandwidth(scorer, lists[0], max_steps)
        return search_plane(scorer, lists[0], lists[1], max_steps)

    if not (recipe.optimizer and scorer.weighting.kernel.has_gradient and scorer.loss.has_gradient):
        return on_a_grid(recipe.max_iter)
    # The score has plateaus on both sides, where a descent from a fixed start would stay.
    coarse = on_a_grid(1)
    start = coarse.candidates[coarse.best]
    return descend(scorer.with_gradient, start, recipe.optimizer, recipe.max_iter)


def _choose_scales(smoother: Smoother, recipe: Recipe, tree: TreeEngine | None) -> Search:
    lists = [values for values in recipe.candidates.values() if values is not None]
    if recipe.is_fixed:
        search = Search.fixed(*(values[0] for values in lists))
        if tree is None:
            return search
        return replace(
            search, scores=_tree_scorer(smoother, tree, recipe.loss).at(search.candidates)
        )
    # Listed candidates are promised their exact scores, and a descent needs gradients.
    free = not lists and not recipe.optimizer and len(smoother.calibration) > _TUNED_EXACTLY
    if tree and free and _walks_pay(smoother, tree, recipe.loss):
        return _search(_tree_scorer(smoother, tree, recipe.loss), recipe)
    return _search(exact_scorer(smoother, recipe.loss, recipe.chunks.calibration), recipe)


def _why_exact(smoother: Smoother, recipe: Recipe) -> str | None:
    rows, metric = smoother.calibration.rows, smoother.embedding.projection
    if isinstance(smoother.engine, PatternEngine):
        return "the rows repeat, and each distinct one is summed once"
    if isinstance(metric, LearnedMetric) and metric.kind == "none":
        return "there is no local correction to sum"
    if recipe.algorithm == "auto" and len(rows) < _TREE_PAYS:
        return f"under {_TREE_PAYS:,} calibration rows, growing and measuring a tree hardly pays"
    return why_no_tree(smoother.weighting, len(rows))


def _measured(smoother: Smoother, tree: TreeEngine, sample: Records, squared_error: float) -> Any:
    rows, summands = smoother.calibration.rows, smoother.holdout.summands(smoother.aggregator)
    summands = replace(summands, splits=summands.splits.merged(_MEASURED_SPLITS))
    splits, one_fold = summands.splits, smoother.holdout.one_fold
    folds = splits.scored(splits.usable[0]) if one_fold else np.ones(len(splits.counts), bool)
    checks = from_memory(check_rows_of(rows, sample, tree.walks.frame, folds))

    def paired(exactly: bool) -> Validation:
        summation = (tree.exact() if exactly else tree).summation(rows, 0)
        return Validation(checks, summation, summands, "auto", whole_folds=True)

    return tighten(paired, tree, smoother.weighting, np.sqrt(squared_error))


def tune(smoother: Smoother, recipe: Recipe, score: float | None = None) -> tuple[Smoother, Tuning]:
    """The smoother at its best scales, with a tree if one is wanted and keeps its promise.

    A learned metric brings its held-out ``score``, and needs no bandwidth beside it.
    """
    rows, tree, reason = smoother.calibration.rows, None, None
    ones = np.ones(len(recipe.candidates))
    smoother = replace(smoother, weighting=smoother.weighting.scaled(*ones))

    def walks_for(weighting: Weighting) -> TreeWalks:
        return planned(sample, weighting, recipe.approx_tol, recipe.classifier)

    if recipe.algorithm != "exact" and not (reason := _why_exact(smoother, recipe)):
        sample = tree_sample(rows, smoother.holdout.seed)
        tree = grown(rows, sample, walks_for(smoother.weighting), smoother.aggregator, recipe.store)

    if score is not None and recipe.is_fixed and recipe.candidates["bandwidth"] == 1:
        search = Search("metric", np.ones((1, 1)), np.array([score]))
    else:
        search = _choose_scales(smoother, recipe, tree)
    scales = search.candidates[search.best]
    smoother = with_safe_precision(replace(smoother, weighting=smoother.weighting.scaled(*scales)))

    if tree:
        # Two spaces were cut as if they counted alike.
        if (walks := walks_for(smoother.weighting)).frame.stretch.min() < _ALIKE:
            tree = grown(rows, sample, walks, smoother.aggregator, recipe.store)
        squared = tied(search.scores)[search.best]
        loss = "brier" if recipe.classifier else "mse"
        if recipe.loss.name != loss:
            (squared,) = _tree_scorer(smoother, tree, Loss(loss)).at(scales[None])
        found = _measured(smoother, tree, sample, squared)
        if isinstance(found, str):
            reason = found
        else:
            smoother = replace(smoother, engine=found)
    if reason and recipe.algorithm == "tree":
        logger.warning("Using the exact sum: %s", reason)
    return smoother, Tuning(list(recipe.candidates), search, recipe.loss, reason)
