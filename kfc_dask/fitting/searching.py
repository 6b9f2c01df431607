"""Choosing a smoother's scales, and the engine that will sum with them."""

import logging
from dataclasses import replace

import numpy as np

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.plan import ChunkSetting, tree_chunk
from kfc_dask.components.losses import Loss
from kfc_dask.engines.tree import TreeEngine, TreeSums, ordered_for_trees, why_no_tree
from kfc_dask.fitting.calibrating import kept
from kfc_dask.fitting.precision import with_safe_precision
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.model.embedding import LearnedMetric
from kfc_dask.model.model import Tuning
from kfc_dask.model.smoother import Smoother
from kfc_dask.tuning.descent import descend
from kfc_dask.tuning.plane_search import search_plane
from kfc_dask.tuning.scoring import Scorer
from kfc_dask.tuning.search import Search, search_bandwidth, tied
from kfc_dask.tuning.trees import TreeScorer, probe_rows, tighten
from kfc_dask.tuning.validation import Validation

logger = logging.getLogger("kfc_dask")

# Up to here the exact pass over the pairs tunes faster than a walk for each bandwidth.
_TUNED_EXACTLY = 50_000
_SAMPLE_ROWS = 10_000
_TREE_PAYS = 300_000
# Each split summarises every tree anew, in each pass that measures them.
_PROBED_SPLITS = 5


def exact_scorer(smoother: Smoother, loss: Loss, chunk: ChunkSetting = "auto") -> Scorer:
    summation = smoother.engine.exact().summation(smoother.calibration.rows, 0)
    validation = smoother.validation(summation, chunk, whole_folds=loss.function is not None)
    return Scorer(validation, replace(smoother.weighting, dtype="float64"), loss)


def _tree_scorer(smoother: Smoother, tree: TreeEngine, loss: Loss) -> TreeScorer:
    validation = smoother.validation(tree.trees(), "auto", whole_folds=True)
    return TreeScorer(validation, smoother.weighting, loss, tree.sums)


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
        return replace(search, scores=_tree_scorer(smoother, tree, recipe.loss).along(lists[0]))
    # Listed candidates are promised their exact scores, and a descent needs gradients.
    if tree and not lists and not recipe.optimizer and len(tree.rows) > _TUNED_EXACTLY:
        return _search(_tree_scorer(smoother, tree, recipe.loss), recipe)
    return _search(exact_scorer(smoother, recipe.loss, recipe.chunks.calibration), recipe)


def _why_exact(smoother: Smoother, recipe: Recipe) -> str | None:
    rows, metric = smoother.calibration.rows, smoother.embedding.projection
    if recipe.classifier:
        return "the tree is for regression"
    if isinstance(metric, LearnedMetric) and metric.kind == "none":
        return "there is no local correction to sum"
    if recipe.algorithm == "auto" and len(rows) < _TREE_PAYS:
        return f"under {_TREE_PAYS:,} calibration rows, growing and measuring a tree hardly pays"
    return why_no_tree(smoother.weighting, len(rows))


def tune(smoother: Smoother, recipe: Recipe, score: float | None = None) -> tuple[Smoother, Tuning]:
    """The smoother at its best scales, with a tree if one is wanted and keeps its promise.

    A learned metric brings its held-out ``score``, and needs no bandwidth beside it.
    """
    rows, tolerance, tree, reason = smoother.calibration.rows, recipe.approx_tol, None, None
    if recipe.algorithm != "exact" and not (reason := _why_exact(smoother, recipe)):
        sample = replace(smoother.holdout, most=_SAMPLE_ROWS).sample(rows).gather("sampling")
        sums = TreeSums.planned(sample, tolerance / 4)
        chunk = tree_chunk(len(rows), rows.width, recipe.chunks.calibration)
        ordered = kept(ordered_for_trees(rows, sums, chunk), recipe.store, "growing trees")
        tree = TreeEngine(sums, ordered, chunk)

    if score is not None and recipe.is_fixed and recipe.candidates["bandwidth"] == 1:
        search = Search("metric", np.ones((1, 1)), np.array([score]))
    else:
        search = _choose_scales(smoother, recipe, tree)
    scales = search.candidates[search.best]
    smoother = with_safe_precision(replace(smoother, weighting=smoother.weighting.scaled(*scales)))

    if tree:
        squared = tied(search.scores)[search.best]
        if recipe.loss.name != "mse":
            (squared,) = _tree_scorer(smoother, tree, Loss("mse")).along(scales)
        terms = smoother.holdout.terms(smoother.aggregator)
        terms = replace(terms, splits=terms.splits.merged(_PROBED_SPLITS))
        probes = probe_rows(rows, sample, tree.sums)
        groups = [Validation(from_memory(group), tree.trees(), terms, "auto") for group in probes]
        found = tighten(groups, tree, smoother.weighting, tolerance, np.sqrt(squared))
        if isinstance(found, str):
            reason = found
        else:
            smoother = replace(smoother, engine=found)
    if reason and recipe.algorithm == "tree":
        logger.warning("Using the exact sum: %s", reason)
    return smoother, Tuning(list(recipe.candidates), search, recipe.loss, reason)
