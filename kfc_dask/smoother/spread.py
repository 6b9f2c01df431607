"""Prediction intervals: a local spread from the kernel sums, scaled on held-out rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.ranked import Ranked
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import BlockSums, Summands, answers_of
from kfc_dask.state import stored
from kfc_dask.tuning.validation import Validation


@stored("factors", "split", "unit")
@dataclass(frozen=True)
class Spread:
    """Sums at the fitted scales, and at those times each of ``factors``, and what they say.

    ``unit`` takes a point's predictions, from column ``split`` on, back to the targets' unit. It
    is None where the points hold no predictions. A blank query is ``blank_variance`` less certain.
    """

    factors: tuple[float, ...]
    split: int
    unit: float | None
    blank_variance: float = 0.0

    def sums(
        self,
        engine: BlockSums,
        queries: Records,
        block: Records,
        weighting: Weighting,
        summands: Summands,
    ) -> Sums:
        summands, found = replace(summands, squares=True), {}
        for factor in dict.fromkeys((1.0, *self.factors)):
            scaled = weighting.scaled(*np.multiply(weighting.scales, factor))
            found[factor] = engine(queries, block, scaled, summands)
        return side_by_side([found[factor] for factor in (1.0, *self.factors)])

    def parts(self, sums: Sums, queries: Records, aggregator: Aggregator) -> np.ndarray:
        """The prediction, the models' disagreement with it, the mass and the local variance."""
        guess = answers_of(sums[:, 0], queries, aggregator)[:, None]
        near = sums[:, 1:]
        members = guess if self.unit is None else queries.points[:, self.split :] * self.unit
        disagreement = ((members - guess) ** 2).mean(axis=1, keepdims=True)
        if queries.blank is not None:
            disagreement[queries.blank] += self.blank_variance
        totals, offset = near.totals, aggregator.ratios(sums[:, 0], 1)[:, None]
        squares = totals[..., 2] - 2 * offset * totals[..., 1] + offset**2 * totals[..., 0]
        variance = np.maximum(squares, 0) / np.maximum(totals[..., 0], 1e-300)
        mass = totals[..., 0] * np.exp2(-near.shift)
        return np.array(np.broadcast_arrays(guess, disagreement, mass, variance))


def _widths(parts: np.ndarray, squared_error: float) -> np.ndarray:
    """The neighbours' spread, with one imagined row added that is as far off as the models are."""
    _, disagreement, mass, variance = parts
    spread = (mass * variance + 2 * squared_error + disagreement) / (mass + 1)
    return np.sqrt(np.maximum(spread, 1e-300))


@stored("spread", "squared_error", "scores", "weights", "floor", "cap")
@dataclass(frozen=True, eq=False)
class Conformal:
    """``scores`` has the held-out rows' errors over their spreads, sorted, with ``weights``.

    ``floor`` and ``cap`` are the targets', if they have any.
    """

    spread: Spread
    squared_error: float
    scores: np.ndarray
    weights: np.ndarray | None = None
    floor: float | None = None
    cap: float | None = None

    def multiple(self, coverage: float) -> float:
        return Ranked(self.scores, self.weights).bound(coverage)

    def bounds(
        self, sums: Sums, queries: Records, aggregator: Aggregator, sides: np.ndarray
    ) -> np.ndarray:
        """The prediction plus each of ``sides`` times the spread."""
        parts = self.spread.parts(sums, queries, aggregator)
        return parts[0] + _widths(parts, self.squared_error) * sides


def _held_sums(
    held: Records,
    block: Records,
    summands: Summands,
    spread: Spread,
    engine: BlockSums,
    w: Weighting,
) -> Sums:
    return spread.sums(engine, held, block, w, summands)


def _held_parts(sums: Sums, held: Records, aggregator: Aggregator, spread: Spread) -> np.ndarray:
    parts = spread.parts(sums, held, aggregator)
    parts[0] -= held.target[:, None]
    return np.concatenate([parts, np.broadcast_to(held.weight[:, None], parts[:1].shape)])


class _Scores(NamedTuple):
    """The held-out rows' errors and spreads, a column a factor, and their squared error."""

    errors: np.ndarray
    widths: np.ndarray
    weights: np.ndarray
    squared_error: float

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.average(values, axis=0, weights=self.weights)


def _scores(
    validation: Validation, spread: Spread, weighting: Weighting, squared_error: float | None = None
) -> _Scores:
    sums = validation.reduce(_held_sums, spread, validation.summation.block_sums, weighting)
    found = validation.results(sums, _held_parts, spread, stage="calibrating intervals")
    parts, (weights,) = np.split(np.concatenate(found, axis=1), [-1])
    if squared_error is None:
        squared_error = float(np.average(parts[0] ** 2, weights=weights))
    return _Scores(np.abs(parts[0]), _widths(parts, squared_error), weights[:, 0], squared_error)


def best_factor(validation: Validation, spread: Spread, weighting: Weighting) -> Spread:
    """The factor whose spreads explain the errors best, by Laplace likelihood."""
    held = _scores(validation, spread, weighting)
    misfit = np.log(held.mean(held.errors / held.widths) + 1e-300) + held.mean(np.log(held.widths))
    return replace(spread, factors=(spread.factors[np.argmax(misfit <= misfit.min() + 1e-6)],))


def conformalise(validation: Validation, spread: Spread, weighting: Weighting) -> Conformal:
    held = _scores(validation, spread, weighting)
    ranked = Ranked.of((held.errors / held.widths)[:, 0], held.weights)
    return Conformal(spread, held.squared_error, ranked.scores, ranked.weights)


def mean_score(conformal: Conformal, validation: Validation, weighting: Weighting) -> float:
    held = _scores(validation, conformal.spread, weighting, conformal.squared_error)
    return float(held.mean(held.errors / held.widths).mean())
