"""Tuning through the trees, and tightening them until they keep their promise."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kfc_dask.blocked.calibration import POINT, Operands
from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.forest import Forest
from kfc_dask.blocked.graph import Lazy, call, share
from kfc_dask.blocked.pairs import block_sums, over_parts
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.scoring import Scorer, total_losses
from kfc_dask.blocked.validation import HeldOut, Validation
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums

_ORDINARY_PROBES, _TAIL_PROBES = 1500, 256
# The probes are few beside the queries to come, so they must stay well inside the promise.
_RMS_MARGIN, _WORST_MARGIN = 0.7, 0.4
_SHARES_A_PASS, _MOST_PASSES = 3, 6
# Past this share of the exact sum's cost the tree is not worth its error.
_WORTHWHILE = 0.4


def _add_pairs(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    return a[0] + b[0], a[1] + b[1]


def _trials(held: np.ndarray, block: np.ndarray, forest: Forest, *arguments: Any) -> Any:
    return forest.trials(held[:, POINT], block, *arguments)


def _losses(trials: tuple[Sums, Any], held: np.ndarray, operands: Operands, loss: Loss) -> Any:
    return total_losses(trials[0], held, operands.aggregator, loss)


class TreeScorer(Scorer):
    """Scores through the trees: each bandwidth costs a walk, and no pass over all pairs is made."""

    def __init__(
        self, validation: Validation, weighting: Weighting, loss: Loss, forest: Forest
    ) -> None:
        super().__init__(validation, weighting, loss)
        self.forest = forest

    @property
    def candidates_are_free(self) -> bool:
        return False

    def along(self, bandwidths: np.ndarray, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        settings = [(bandwidth, self.forest.share) for bandwidth in bandwidths]

        def totals(block: HeldOut) -> Lazy:
            arguments = self.forest, self.weighting, block.operands, settings
            trials = over_parts(
                _trials, block.rows, self.validation.parts, *arguments, merge=_add_pairs
            )
            return call(_losses, trials, block.rows, block.operands, self.loss)

        return self.validation.mean(totals)


def _farthest(block: np.ndarray, forest: Forest, spreads: np.ndarray) -> np.ndarray:
    reach = ((forest.turned(block[:, POINT]) / spreads) ** 2).sum(axis=1)
    return block[np.argsort(reach)[-_TAIL_PROBES:]]


def probe_rows(rows: Rows, sample: np.ndarray, forest: Forest) -> list[np.ndarray]:
    """Ordinary rows; and the most outlying ones, as they are and moved beyond all rows."""
    spreads = np.maximum(forest.turned(sample[:, POINT]).std(axis=0), 1e-300)
    spreads = np.maximum(spreads, 1e-9 * spreads.max())
    found = rows.survey(_farthest, forest, spreads, stage="sampling")
    tails = _farthest(np.concatenate(found), forest, spreads)
    ordinary = sample[:: -(-len(sample) // _ORDINARY_PROBES)]
    outside = np.concatenate([tails[::2], ordinary[:: -(-len(ordinary) * 2 // _TAIL_PROBES)]])
    outside[:, POINT] += 2 * (outside[:, POINT] - forest.centre)
    return [ordinary, np.concatenate([tails, outside])]


def _exact(held: np.ndarray, block: np.ndarray, weighting: Weighting, operands: Operands) -> Sums:
    return block_sums(held[:, POINT], block, weighting, operands)


def _answers(sums: Sums, held: np.ndarray, operands: Operands) -> np.ndarray:
    return operands.aggregator.finalize(sums, held[:, POINT])


def _answers_and_costs(trials: tuple[Sums, np.ndarray], *arguments: Any) -> Any:
    return _answers(trials[0], *arguments), trials[1]


@dataclass(frozen=True)
class Measured:
    """A forest that keeps the promise, or the reason why there is none. Errors are in RMSEs."""

    forest: Forest | None
    reason: str | None = None
    rms: float = 0.0
    worst: float = 0.0
    cost: float = 0.0


def tighten(
    groups: list[Validation], forest: Forest, weighting: Weighting, tolerance: float, rmse: float
) -> Measured:
    """The loosest share at which each group of held-out probes is within the tolerance.

    The first group has ordinary rows, whose error and cost are the ones reported.
    """
    blocks = [(group, block) for group in groups for block in group.blocks]
    exact = compute(
        [
            call(
                _answers,
                over_parts(_exact, b.rows, g.parts, weighting, b.operands),
                b.rows,
                b.operands,
            )
            for g, b in blocks
        ],
        "measuring the tree",
    )
    in_group = np.concatenate(
        [
            np.full(len(answers), groups.index(g))
            for (g, _), answers in zip(blocks, exact, strict=True)
        ]
    )
    size, rmse = len(groups[0].calibration.rows), max(rmse, 1e-300)
    for step in range(_MOST_PASSES):
        shares = 8 * forest.share / 2.0 ** (step * _SHARES_A_PASS + np.arange(_SHARES_A_PASS))
        settings, work = [(weighting.scales[0], each) for each in shares], []
        for group, block in blocks:
            arguments = forest, weighting, block.operands, settings, True
            trials = over_parts(_trials, block.rows, group.parts, *arguments, merge=_add_pairs)
            work.append(
                call(_answers_and_costs, share(trials, "pairs"), block.rows, block.operands)
            )
        answers, costs = zip(*compute(work, "measuring the tree"), strict=True)
        errors = np.abs(np.concatenate(answers) - np.concatenate(exact)[:, None]) / rmse
        rms = np.sqrt([(errors[in_group == i] ** 2).mean(axis=0) for i in range(len(groups))])
        for i, cost in enumerate(np.mean(costs[: len(groups[0].blocks)], axis=0)):
            if cost > _WORTHWHILE * size:
                return Measured(None, f"within approx_tol the tree costs {cost / size:.0%} of it")
            worst = errors[:, i].max()
            if (
                rms[:, i].max() <= _RMS_MARGIN * tolerance
                and worst <= _WORST_MARGIN * 10 * tolerance
            ):
                chosen = replace(forest, share=float(shares[i]))
                return Measured(chosen, None, float(rms[0, i]), float(worst), float(cost))
    return Measured(None, "the tree cannot reach approx_tol")
