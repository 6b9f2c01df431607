"""Tuning through the trees, and tightening them until they keep their promise."""

from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Terms
from kfc_dask.engines.exact import exact_sums
from kfc_dask.engines.tree import TreeEngine, TreeSums
from kfc_dask.tuning.scoring import Scorer, total_losses
from kfc_dask.tuning.validation import Validation

_ORDINARY_PROBES, _TAIL_PROBES = 1500, 256
# The probes are few beside the queries to come, so they must stay well inside the promise.
_RMS_MARGIN, _WORST_MARGIN = 0.7, 0.4
_SHARES_A_PASS, _MOST_PASSES = 3, 6
# Past this share of the exact sum's cost the tree is not worth its error.
_WORTHWHILE = 0.4
_STAGE = "measuring the tree"


def _add_pairs(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    return a[0] + b[0], a[1] + b[1]


def _trials(
    held: Records, block: Records, terms: Terms, sums: TreeSums, weighting: Weighting, *how: Any
) -> Any:
    return sums.trials(held, block, weighting, terms, *how)


def _losses(trials: tuple[Sums, Any], *arguments: Any) -> np.ndarray:
    return total_losses(trials[0], *arguments)


class TreeScorer(Scorer):
    """Scores through the trees: each bandwidth costs a walk, and no pass over all pairs is made."""

    def __init__(
        self, validation: Validation, weighting: Weighting, loss: Loss, sums: TreeSums
    ) -> None:
        super().__init__(validation, weighting, loss)
        self.sums = sums

    @property
    def candidates_are_free(self) -> bool:
        return False

    def along(self, bandwidths: np.ndarray, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        settings = [(bandwidth, self.sums.share) for bandwidth in bandwidths]
        arguments = self.sums, self.weighting, settings
        trials = self.validation.reduce(_trials, *arguments, merge=_add_pairs)
        return self.validation.mean(trials, _losses, self.loss)


def _farthest(block: Records, sums: TreeSums, spreads: np.ndarray) -> Records:
    reach = ((sums.turned(block.points) / spreads) ** 2).sum(axis=1)
    return block[np.argsort(reach)[-_TAIL_PROBES:]]


def probe_rows(rows: Rows, sample: Records, sums: TreeSums) -> list[Records]:
    """Ordinary rows; and the most outlying ones, as they are and moved beyond all rows."""
    spreads = np.maximum(sums.turned(sample.points).std(axis=0), 1e-300)
    spreads = np.maximum(spreads, 1e-9 * spreads.max())
    found = rows.survey(_farthest, sums, spreads, stage="sampling")
    tails = _farthest(concatenate(*found), sums, spreads)
    ordinary = sample[:: -(-len(sample) // _ORDINARY_PROBES)]
    inside = concatenate(tails[::2], ordinary[:: -(-len(ordinary) * 2 // _TAIL_PROBES)])
    outside = replace(inside, points=inside.points + 2 * (inside.points - sums.centre))
    return [ordinary, concatenate(tails, outside)]


def _exact(held: Records, block: Records, terms: Terms, weighting: Weighting) -> Sums:
    return exact_sums(held, block, weighting, terms)


def _answers(sums: Sums, held: Records, aggregator: Aggregator) -> np.ndarray:
    return aggregator.finalize(sums, held.features)


def _answers_and_costs(trials: tuple[Sums, np.ndarray], *arguments: Any) -> Any:
    return _answers(trials[0], *arguments), trials[1]


def tighten(
    groups: list[Validation], tree: TreeEngine, weighting: Weighting, tolerance: float, rmse: float
) -> TreeEngine | str:
    """The loosest tree that keeps each group of probes within the tolerance, or why there is none.

    The first group has ordinary rows, whose error and cost are the ones reported.
    """
    exact = [
        np.concatenate(group.results(group.reduce(_exact, weighting), _answers, stage=_STAGE))
        for group in groups
    ]
    size, rmse = len(tree.rows), max(rmse, 1e-300)
    for step in range(_MOST_PASSES):
        shares = 8 * tree.sums.share / 2.0 ** (step * _SHARES_A_PASS + np.arange(_SHARES_A_PASS))
        settings, errors, costs = [(weighting.scales[0], share) for share in shares], [], []
        for group, expected in zip(groups, exact, strict=True):
            trials = group.reduce(_trials, tree.sums, weighting, settings, True, merge=_add_pairs)
            found = group.results(trials, _answers_and_costs, stage=_STAGE)
            answers = np.concatenate([answers for answers, _ in found])
            errors.append(np.abs(answers - expected[:, None]) / rmse)
            costs.append(np.mean([cost for _, cost in found], axis=0))
        rms = np.sqrt([(each**2).mean(axis=0) for each in errors])
        worst = np.concatenate(errors).max(axis=0)
        kept = (rms.max(axis=0) <= _RMS_MARGIN * tolerance) & (
            worst <= _WORST_MARGIN * 10 * tolerance
        )
        for i, cost in enumerate(costs[0]):
            if cost > _WORTHWHILE * size:
                return f"within approx_tol the tree costs {cost / size:.0%} of it"
            if kept[i]:
                sums = replace(tree.sums, share=float(shares[i]))
                measured = float(cost), float(rms[0, i]), float(worst[i])
                return TreeEngine(sums, tree.rows, tree.chunk, *measured)
    return "the tree cannot reach approx_tol"
