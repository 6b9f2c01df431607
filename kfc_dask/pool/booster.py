"""Gradient boosting: LightGBM grows the trees, and compiled code of our own walks them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from kfc_dask.compute.boosted_trees import BY_EQUALITY, GAPS_GO_LEFT, Trees, tree_totals
from kfc_dask.compute.tiles import plain
from kfc_dask.state import stored

_LEAVES = 63
# Past this many rows, longer steps cost hardly any accuracy.
_MANY_ROWS = 400_000
# In log loss, summed over the rows that stop the boosting.
_LEAST_GAIN = 0.05
# In LightGBM's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _KNOWS_GAPS = 1, 2, 8
_READ = {"threshold", "decision_type", "split_feature", "left_child", "right_child", "leaf_value"}
_READ |= {"cat_boundaries", "cat_threshold"}


@stored("arrays", "classes", "centre", "spread")
@dataclass(frozen=True, eq=False)
class Booster:
    """``arrays`` are those of ``Trees``. For regression ``classes`` is 0, and y is standardised."""

    arrays: list[np.ndarray]
    classes: int
    centre: float = 0.0
    spread: float = 1.0

    @property
    def tree_count(self) -> int:
        return len(self.arrays[0])

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities."""
        trees = Trees(*(plain(array, array.dtype) for array in self.arrays))
        totals = tree_totals(trees, plain(X), self.classes if self.classes > 2 else 1).T
        if self.classes == 2:
            return expit(totals * [-1, 1])
        return softmax(totals, axis=1) if self.classes else self.centre + self.spread * totals


def trees_of(model_text: str) -> list[np.ndarray]:
    """From LightGBM's text format, where each split on categories singles out one."""
    blocks = model_text.partition("\nend of trees")[0].split("\nTree=")[1:]
    shape = len(blocks), _LEAVES
    # A tree without splits sends every row to its first leaf.
    children = np.full((*shape, 2), ~0, np.int16)
    trees = Trees(
        np.zeros(shape, np.int32),
        np.zeros(shape),
        np.zeros(shape, np.uint8),
        children,
        np.zeros(shape),
    )
    for t, block in enumerate(blocks):
        lines = (line.partition("=") for line in block.splitlines()[1:])
        found = {
            name: np.array(values.split(), float) for name, _, values in lines if name in _READ
        }
        limits, kinds = found["threshold"], found["decision_type"].astype(np.uint8)
        categorical, nodes = kinds & _CATEGORICAL > 0, slice(len(limits))
        if categorical.any():  # the threshold numbers a set of bits, whose last word has the one
            edges = found["cat_boundaries"].astype(np.intp)
            codes = 32 * (np.diff(edges) - 1) + np.log2(found["cat_threshold"][edges[1:] - 1])
            limits[categorical] = codes[limits[categorical].astype(np.intp)]
        # A column without gaps in training takes a gap as zero.
        gaps_left = np.where(kinds & _KNOWS_GAPS, kinds & _DEFAULT_LEFT > 0, limits >= 0)
        trees.flags[t, nodes] = np.where(categorical, BY_EQUALITY, GAPS_GO_LEFT * gaps_left)
        trees.features[t, nodes], trees.thresholds[t, nodes] = found["split_feature"], limits
        children[t, nodes] = np.column_stack([found["left_child"], found["right_child"]])
        trees.leaves[t, : len(limits) + 1] = found["leaf_value"]
    return list(trees)


def fit_booster(
    train: tuple[Any, ...],
    stop: tuple[Any, ...] | int,
    classes: int,
    categorical: list[int],
    seed: int,
    threads: int,
) -> Booster:
    """Boost until the loss on the ``stop`` rows no longer falls, or for that many rounds.

    Rows are X and y, and then their weights if they have any.
    """
    import lightgbm  # only a fit pays for the import

    (X, y, *weights), many = train, len(train[1]) > _MANY_ROWS
    # LightGBM keeps targets in single precision, which a large offset would swamp.
    centre, spread = (0.0, 1.0) if classes else (float(y.mean()), float(y.std()) or 1.0)
    task = {"objective": {0: "l2", 2: "binary"}.get(classes, "multiclass")}
    settings = task | {
        "num_class": classes if classes > 2 else 1,
        "learning_rate": 0.1 if many else 0.05,
        "num_leaves": _LEAVES,
        "min_data_in_leaf": min(max(len(y) // 10, 2), 20),
        "bagging_fraction": 0.8 if len(y) > 20 else 1.0,
        "bagging_freq": 1,
        "feature_fraction": 0.8,
        "lambda_l2": 1.0 if classes else 0.0,
        # One category against the rest: free subsets of many categories overfit.
        "max_cat_to_onehot": 2000,
        "seed": seed,
        "num_threads": threads,
        # Column by column, the sums do not depend on the number of threads.
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
    }
    rows = lightgbm.Dataset(
        X,
        (y - centre) / spread,
        weight=next(iter(weights), None),
        categorical_feature=categorical,
        params=settings,
    )
    if isinstance(stop, int):
        trees = lightgbm.train(settings, rows, stop)
    else:
        held = rows.create_valid(stop[0], (stop[1] - centre) / spread, (*stop, None)[2])
        # Classes that are told apart without error would go on gaining crumbs to the last round.
        least = _LEAST_GAIN / len(stop[1]) if classes else 0.0
        stopping = lightgbm.early_stopping(50, verbose=False, min_delta=least)
        trees = lightgbm.train(settings, rows, 1500 if many else 3000, [held], callbacks=[stopping])
    return Booster(trees_of(trees.model_to_string()), classes, centre, spread)
