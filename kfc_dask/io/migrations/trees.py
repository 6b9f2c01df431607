"""Trees as formats 1 and 2 stored them.

Format 1 had a tree for each block of calibration rows, and format 2 could still hold those. Their
order is of no use to today's walk, so such a model gets a tree without a table of its own, which
orders the calibration rows as it opens them. ``update(retune=True)`` grows and stores a new one.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from kfc_dask.engines.tree.cells import Frame, Outline
from kfc_dask.engines.tree.engine import TreeEngine, TreeWalks
from kfc_dask.io.migrations.format_2 import State, migrates, prepares
from kfc_dask.tuning.search import tied

# No fit measured this share for today's walk, so it is a cautious one, in tolerances.
_CAUTIOUS_SHARE = 5.0
# Old trees knew the range of the values only from a sample, or just a typical error. Today's takes
# it to be this many times that, which costs little as kernels fall steeply.
_SPAN_MARGIN = 1000.0
# Format 1 accepted a tree whose measured RMS error was at most this share of its tolerance, and
# whose own share was at most this many tolerances.
_OLD_RMS_MARGIN, _OLD_LOOSEST = 0.7, 2.0
# For a loss that says nothing of the RMSE: the share of a linear fit's error that stands for it.
_UNKNOWN_RMSE = 0.01
_MEASURED = ("cost", "rms_error", "worst_error")


def _least_rmse(loss: str, score: float, linear_error: float) -> float:
    """The cross-validated RMSE, or a lower bound on it. Old trees knew only a linear fit's."""
    if loss in ("mse", "brier", "huber") and score > 0:
        return float(np.sqrt(score))
    if loss in ("mae", "quantile") and score > 0:
        return score
    return _UNKNOWN_RMSE * linear_error


def _of_block_trees(forest: Any, tolerance: float, measured: State) -> TreeEngine:
    frame = Frame(forest.centre, np.ascontiguousarray(forest.axes.T), np.ones(len(forest.centre)))
    walks = TreeWalks(
        frame, forest.unit, _SPAN_MARGIN * forest.unit, tolerance, _CAUTIOUS_SHARE * tolerance
    )
    return TreeEngine(walks, **measured)


def _with_rmse(tree: TreeEngine, loss: str, score: float) -> TreeEngine:
    unit = max(_least_rmse(loss, score, tree.walks.unit), 1e-300)
    return replace(tree, walks=replace(tree.walks, unit=unit))


def of_format_1(old: State, table: Any = None) -> TreeEngine:
    """The tree of an estimator with these attributes."""
    measured = {
        "cost": old["_tree_cost"],
        "rms_error": old["approximation_error_"],
        "worst_error": old["approximation_max_error_"],
    }
    tree = _of_block_trees(old["_forest"], old["approx_tol"], measured)
    return _with_rmse(tree, old["loss_"].name, old["optimization_outputs_"]["score"])


@migrates("BlockTreeSums")
def _block_tree_sums(state: State) -> SimpleNamespace:
    return SimpleNamespace(**state)


@migrates("BlockTreeEngine")
def _block_tree_engine(state: State) -> TreeEngine:
    forest = state["sums"]
    # It did not store its tolerance, which was at least each of these.
    tolerance = max(state["rms_error"] / _OLD_RMS_MARGIN, forest.share / _OLD_LOOSEST)
    measured = {name: state[name] for name in _MEASURED}
    return _of_block_trees(forest, tolerance, measured)


@migrates("TreeEngine")
def _tree_engine(state: State) -> TreeEngine:
    old, top = state["walks"], state["top"]
    walks = replace(old, span=_SPAN_MARGIN * old.span, share=_CAUTIOUS_SHARE * old.tolerance)
    measured = {name: state[name] for name in _MEASURED}
    # Dropped rows stayed in the table, which did not always know the right ones: all of it goes.
    if top is None or state["dropped"]:
        return TreeEngine(walks, **measured)
    boxes = np.nan_to_num(top.boxes, posinf=0, neginf=0)[:, None]
    outline = Outline(boxes, top.weights[:, None], sizes=np.full(len(boxes), np.inf))
    return TreeEngine(walks, top, outline, state["rows"], **measured)


@prepares("Model")
def _with_rmse_in_its_tree(state: State) -> State:
    combiner, tuning = state["combiner"], state["tuning"]
    tree = getattr(combiner, "engine", None)
    if tuning is None or not isinstance(tree, TreeEngine):
        return state
    score = float(tied(tuning.search.scores)[tuning.search.best])
    return state | {"combiner": replace(combiner, engine=_with_rmse(tree, tuning.loss.name, score))}
