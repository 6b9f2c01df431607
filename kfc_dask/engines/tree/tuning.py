"""Tuning through the tree, and tightening it until it keeps its promise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.losses import Loss
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Summands
from kfc_dask.engines.exact import exact_sums
from kfc_dask.engines.tree.cells import Frame
from kfc_dask.engines.tree.engine import TreeEngine, TreeWalks
from kfc_dask.io.store.checkpoints import are_kept, staged
from kfc_dask.tuning.scoring import Scorer, total_losses
from kfc_dask.tuning.validation import Validation

_ORDINARY_PROBES, _TAIL_PROBES, _PROBES_A_STAGE = 1500, 256, 400
# The probes are few beside the queries to come, so they must stay well inside the promise.
_RMS_MARGIN, _WORST_MARGIN = 0.7, 0.4
# Shares are tried from this many tolerances down, each this many times smaller than the last.
_LOOSEST, _STEP = 64.0, 2**0.5
_SHARES_A_PASS, _MOST_PASSES = 10, 5
# Past this share of the exact sum's cost the tree is not worth its error.
_WORTHWHILE = 0.4
_STAGE = "measuring the tree"


def _add_pairs(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    return a[0] + b[0], a[1] + b[1]


def _losses(trials: tuple[Sums, Any], *arguments: Any) -> np.ndarray:
    return total_losses(trials[0], *arguments)


def _costs(trials: tuple[Sums, Any], *_: Any) -> np.ndarray:
    return trials[1]


class TreeScorer(Scorer):
    """Scores through the tree: each candidate costs a walk, and no pass over all pairs is made."""

    def __init__(
        self, validation: Validation, weighting: Weighting, loss: Loss, walks: TreeWalks
    ) -> None:
        super().__init__(validation, weighting, loss)
        self.walks = walks

    @property
    def candidates_are_free(self) -> bool:
        return False

    def _trials(self, candidates: np.ndarray) -> Rows:
        settings = [(self.weighting.scaled(*scales), self.walks.share) for scales in candidates]
        return self.validation.reduce(self.walks.trials, settings, merge=_add_pairs)

    def along(self, bandwidths: np.ndarray, direction: tuple[float, ...] = (1.0,)) -> np.ndarray:
        return self.at(np.outer(bandwidths, direction))

    @staged("scoring")
    def at(self, candidates: np.ndarray) -> np.ndarray:
        return self.validation.mean(self._trials(candidates), _losses, self.loss)

    @staged("costing")
    def passes(self, candidates: np.ndarray) -> float:
        """What these candidates cost in all, in exact passes over the pairs."""
        costs = self.validation.results(self._trials(candidates), _costs, stage=_STAGE)
        return float(np.sum(costs)) / self.pairs


def _farthest(block: Records, frame: Frame, spreads: np.ndarray) -> Records:
    places = frame.turned(block.points) / spreads
    reach = np.einsum("ij,ij->i", places, places)
    least = np.partition(reach, at := max(len(reach) - _TAIL_PROBES, 0))[at]
    far = np.flatnonzero(reach >= least)
    return block[far[np.lexsort((block.number[far], reach[far]))[-_TAIL_PROBES:]]]


@staged("choosing probes")
def probe_rows(rows: Rows, sample: Records, frame: Frame) -> Records:
    """Ordinary rows, numbered 0; and the most outlying, as they are and moved further out."""
    spreads = np.maximum(frame.turned(sample.points).std(axis=0), 1e-300)
    spreads = np.maximum(spreads, 1e-9 * spreads.max())
    found = rows.per_block(_farthest, frame, spreads, stage="sampling")
    tails = _farthest(concatenate(*found), frame, spreads)
    ordinary = sample[:: -(-len(sample) // _ORDINARY_PROBES)]
    inside = concatenate(tails[::2], ordinary[:: -(-len(ordinary) * 2 // _TAIL_PROBES)])
    outside = replace(inside, points=inside.points + 2 * (inside.points - frame.centre))
    probes = concatenate(ordinary, tails, outside)
    return replace(probes, number=1 * (np.arange(len(probes)) >= len(ordinary)))


def _exact(held: Records, block: Records, summands: Summands, weighting: Weighting) -> Sums:
    return exact_sums(held, block, weighting, summands)


def _answers(sums: Sums, held: Records, aggregator: Aggregator) -> tuple[np.ndarray, np.ndarray]:
    """Shape (probe, setting, class), and whether each probe is an ordinary one."""
    answers = aggregator.finalize(sums, held.features)
    return answers.reshape(len(held), sums.shift[0].size, -1), held.number == 0


def _answers_and_costs(trials: tuple[Sums, np.ndarray], *arguments: Any) -> Any:
    return _answers(trials[0], *arguments)[0], trials[1]


@staged("exact probes")
def _exact_part(probes: Validation, weighting: Weighting) -> list[Any]:
    return probes.results(probes.reduce(_exact, weighting), _answers, stage=_STAGE)


def _exact_answers(probes: Validation, weighting: Weighting) -> list[np.ndarray]:
    """A fit's longest pass. A checkpoint keeps it in parts, though each reads all rows."""
    parts = probes.parts(_PROBES_A_STAGE) if are_kept() else [probes]
    found = [each for part in parts for each in _exact_part(part, weighting)]
    return list(map(np.concatenate, zip(*found, strict=True)))


@staged("walked probes")
def _walked_answers(probes: Validation, walks: TreeWalks, settings: list[Any]) -> list[Any]:
    trials = probes.reduce(walks.trials, settings, merge=_add_pairs)
    return probes.results(trials, _answers_and_costs, stage=_STAGE)


def tighten(
    probes: Callable[[bool], Validation], tree: TreeEngine, weighting: Weighting, rmse: float
) -> TreeEngine | str:
    """The loosest tree that keeps both kinds of probes within the tolerance, or why there is none.

    ``probes(exactly)`` pairs them with the plain rows, or with the tree's.
    """
    plain, walked, tolerance = probes(True), probes(False), tree.walks.tolerance
    expected, ordinary = _exact_answers(plain, weighting)
    size, rmse = len(walked.calibration), max(rmse, 1e-300)
    for step in range(_MOST_PASSES):
        shares = _LOOSEST * tolerance / _STEP ** (step * _SHARES_A_PASS + np.arange(_SHARES_A_PASS))
        settings = [(weighting, share) for share in shares]
        answers, costs = zip(*_walked_answers(walked, tree.walks, settings), strict=True)
        errors = np.linalg.norm((np.concatenate(answers) - expected) / rmse, axis=2)
        rms = np.sqrt(
            [(errors[kind] ** 2).mean(axis=0) for kind in (ordinary, ~ordinary) if kind.any()]
        )
        worst = errors.max(axis=0)
        kept = (rms.max(axis=0) <= _RMS_MARGIN * tolerance) & (
            worst <= _WORST_MARGIN * 10 * tolerance
        )
        for i, cost in enumerate(np.sum(costs, axis=0) / len(errors)):
            if cost > _WORTHWHILE * size:
                return f"within approx_tol the tree costs {cost / size:.0%} of it"
            if kept[i]:
                measured = float(cost), float(rms[0, i]), float(worst[i])
                walks = replace(tree.walks, share=float(shares[i]))
                return TreeEngine(walks, tree.top, tree.rows, *measured)
    return "the tree cannot reach approx_tol"
