"""The shape of each query's errors: a forest whose leaves hold histograms of held-out errors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.tree import ExtraTreeRegressor

from kfc_dask.components.histogram import Bins
from kfc_dask.compute.boosted_trees import Trees, tree_totals
from kfc_dask.compute.tiles import plain
from kfc_dask.state import stored

_TREES, _MOST_LEAVES, _FEWEST_IN_A_LEAF, _ROWS_A_TREE = 24, 96, 25, 15_000
_CANDIDATES_A_SPLIT = 24
# The trees tell rows apart by whether their errors lie below these quantiles of all errors.
_SPLIT_LEVELS = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])
_TUNED_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# Some of the overall histogram is always kept, since no leaf has seen the far tails.
_TRUSTS, _TUNING_ROWS = (0.0, 0.3, 0.6, 0.8, 0.97), 8000


def _trees_of(fitted: list[Any], ordered_inputs: np.ndarray) -> list[np.ndarray]:
    """From trees that split on ranks. A leaf's value is its number in the whole forest."""
    shape, first_leaf = (len(fitted), max(tree.node_count for tree in fitted)), 0
    features = np.zeros(shape, np.int32)
    thresholds = np.zeros(shape)
    leaves = np.zeros(shape)
    children = np.full((*shape, 2), ~0, np.int16)
    for t, tree in enumerate(fitted):
        is_leaf = tree.children_left < 0
        splits = np.flatnonzero(~is_leaf)
        pairs = np.column_stack([tree.children_left, tree.children_right])[splits]
        children[t, splits] = np.where(is_leaf[pairs], ~pairs, pairs)
        features[t, splits] = tree.feature[splits]
        thresholds[t, splits] = ordered_inputs[
            tree.threshold[splits].astype(np.intp), tree.feature[splits]
        ]
        leaves[t, : len(is_leaf)] = first_leaf + np.cumsum(is_leaf) - 1
        first_leaf += is_leaf.sum()
    return [features, thresholds, np.zeros(shape, np.uint8), children, leaves]


def _leaves_of(trees: list[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """Shape (rows, trees)."""
    arrays = Trees(*(plain(array, array.dtype) for array in trees))
    return tree_totals(arrays, plain(inputs), len(trees[0])).T.astype(np.intp)


@stored("bins", "trees", "histograms", "trust")
@dataclass(frozen=True, eq=False)
class ShapeForest:
    """Extremely randomised ``trees``, with a row of ``histograms`` for each leaf.

    A query gets the mean of its leaves' histograms with the weight ``trust``, and the overall
    histogram with the rest.
    """

    bins: Bins
    trees: list[np.ndarray]
    histograms: np.ndarray
    trust: float

    @classmethod
    def fitted(
        cls, inputs: np.ndarray, errors: np.ndarray, weights: np.ndarray, folds: np.ndarray
    ) -> Self:
        """Tree t leaves out the fold t modulo their number. ``folds`` count from zero."""
        bins = Bins.of(errors, weights)
        rng = np.random.default_rng(0)
        ordered = np.sort(inputs, axis=0)
        # Thresholds are drawn among ranks, so that a skewed column is split where it is dense.
        ranks = np.column_stack(list(map(np.searchsorted, ordered.T, inputs.T))).astype(np.float32)
        below = errors[:, None] <= bins.overall_quantiles(_SPLIT_LEVELS)
        below = below / np.sqrt(_SPLIT_LEVELS * (1 - _SPLIT_LEVELS))
        learns = folds[:, None] != np.arange(_TREES) % (folds.max() + 1)
        learns[:, ~learns.any(axis=0)] = True
        fitted = []
        for t in range(_TREES):
            rows = rng.permutation(np.flatnonzero(learns[:, t]))[:_ROWS_A_TREE]
            tree = ExtraTreeRegressor(
                max_leaf_nodes=_MOST_LEAVES,
                min_samples_leaf=_FEWEST_IN_A_LEAF,
                max_features=min(inputs.shape[1], _CANDIDATES_A_SPLIT),
                random_state=t,
            )
            fitted.append(tree.fit(ranks[rows], below[rows], weights[rows]).tree_)
        trees = _trees_of(fitted, ordered)
        cells = _leaves_of(trees, inputs) * len(bins) + bins.place(errors)[:, None]
        size = sum(tree.n_leaves for tree in fitted) * len(bins)
        totals = np.bincount(cells.ravel(), (weights[:, None] * learns).ravel(), size)
        totals = totals.reshape(-1, len(bins))
        histograms = totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300)
        return cls(bins, trees, histograms.astype(np.float32), 1.0)

    def shares(self, inputs: np.ndarray, folds: np.ndarray | None = None, of: int = 1) -> Any:
        """Each bin's share. A row in one ``of`` so many ``folds`` gets the trees without it."""
        if not self.trust:
            return np.tile(self.bins.overall, (len(inputs), 1))
        leaves = _leaves_of(self.trees, inputs)
        if folds is not None:
            own = folds[:, None] + np.arange(0, leaves.shape[1] - of + 1, of)
            leaves = np.take_along_axis(leaves, own, axis=1)
        starts = np.arange(0, leaves.size + 1, leaves.shape[1])
        chosen = sparse.csr_array(
            (np.ones(leaves.size, np.float32), leaves.ravel(), starts),
            shape=(len(leaves), len(self.histograms)),
        )
        local = (chosen @ self.histograms).astype(np.float64)
        local *= self.trust / local.sum(axis=1, keepdims=True)
        return local + (1 - self.trust) * self.bins.overall

    def tuned(
        self, inputs: np.ndarray, errors: np.ndarray, weights: np.ndarray, folds: np.ndarray
    ) -> Self:
        """With the trust that gives the rows of its fit the least held-out pinball loss."""
        some = slice(None, None, len(errors) // _TUNING_ROWS + 1)
        local = replace(self, trust=1.0).shares(inputs[some], folds[some], folds.max() + 1)

        def pinball(trust: float) -> float:
            shares = trust * local + (1 - trust) * self.bins.overall
            gaps = errors[some, None] - self.bins.quantiles(shares, _TUNED_LEVELS)
            return float(weights[some] @ (gaps * (_TUNED_LEVELS - (gaps < 0))).sum(axis=1))

        if trust := min(_TRUSTS, key=pinball):
            return replace(self, trust=trust)
        return replace(self, trust=0.0, trees=[], histograms=self.histograms[:0])
