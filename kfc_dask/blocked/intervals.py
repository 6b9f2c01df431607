"""Prediction intervals: a local spread from the kernel sums, scaled on held-out rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kfc_dask.blocked.calibration import POINT, TARGET, Operands
from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.graph import call
from kfc_dask.blocked.pairs import over_parts
from kfc_dask.blocked.validation import Validation
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.registry import positive
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.sums import Sums

Engine = Callable[[np.ndarray, np.ndarray, Weighting, Operands], Sums]


@dataclass(frozen=True)
class Spread:
    """Sums at the fitted scales, and at those times each of ``factors``, and what they say.

    ``unit`` takes a point's predictions, from column ``split`` on, back to the targets' unit.
    """

    factors: tuple[float, ...]
    split: int
    unit: float

    def sums(
        self,
        engine: Engine,
        queries: np.ndarray,
        block: Any,
        weighting: Weighting,
        operands: Operands,
    ) -> Sums:
        operands, found = replace(operands, squares=True), {}
        for factor in dict.fromkeys((1.0, *self.factors)):
            scaled = weighting.scaled(*np.multiply(weighting.scales, factor))
            found[factor] = engine(queries, block, scaled, operands)
        return side_by_side([found[factor] for factor in (1.0, *self.factors)])

    def parts(self, sums: Sums, queries: np.ndarray, aggregator: Aggregator) -> np.ndarray:
        """The prediction, the models' disagreement with it, the mass and the local variance."""
        guess, near = aggregator.finalize(sums[:, 0], queries), sums[:, 1:]
        disagreement = ((queries[:, self.split :] * self.unit - guess[:, None]) ** 2).mean(axis=1)
        totals, offset = near.totals, aggregator.ratios(sums[:, 0], 1)[:, None]
        squares = totals[..., 2] - 2 * offset * totals[..., 1] + offset**2 * totals[..., 0]
        variance = np.maximum(squares, 0) / np.maximum(totals[..., 0], 1e-300)
        mass = totals[..., 0] * np.exp2(-near.shift)
        return np.array(np.broadcast_arrays(guess[:, None], disagreement[:, None], mass, variance))


def _widths(parts: np.ndarray, squared_error: float) -> np.ndarray:
    """Beside the neighbours stands one imagined row, as far off as the models are."""
    _, disagreement, mass, variance = parts
    spread = (mass * variance + 2 * squared_error + disagreement) / (mass + 1)
    return np.sqrt(np.maximum(spread, 1e-300))


@dataclass(frozen=True, eq=False)
class Conformal:
    """``scores`` has the held-out rows' errors over their spreads, sorted."""

    spread: Spread
    squared_error: float
    scores: np.ndarray

    def multiple(self, coverage: float) -> float:
        if positive("coverage", coverage) >= 1:
            raise ValueError(f"coverage must lie between 0 and 1, got {coverage!r}.")
        count = len(self.scores)
        place = math.ceil((count + 1) * coverage - 1e-9)
        if place > count:
            raise ValueError(
                f"{count:,} held-out rows allow a coverage of at most {count / (count + 1):.5g}."
            )
        return float(self.scores[max(place, 1) - 1])

    def bounds(
        self, sums: Sums, queries: np.ndarray, aggregator: Aggregator, sides: np.ndarray
    ) -> np.ndarray:
        """The prediction plus each of ``sides`` times the spread."""
        parts = self.spread.parts(sums, queries, aggregator)
        return parts[0] + _widths(parts, self.squared_error) * sides


def _held_sums(held: np.ndarray, block: Any, spread: Spread, engine: Engine, *rest: Any) -> Sums:
    return spread.sums(engine, held[:, POINT], block, *rest)


def _held_parts(sums: Sums, held: np.ndarray, spread: Spread, aggregator: Aggregator) -> np.ndarray:
    parts = spread.parts(sums, held[:, POINT], aggregator)
    parts[0] -= held[:, TARGET, None]
    return parts


def _scores(
    validation: Validation, spread: Spread, engine: Engine, weighting: Weighting
) -> tuple[np.ndarray, np.ndarray, float]:
    """The held-out rows' errors and spreads, a column a factor, and their squared error."""
    work = []
    for block in validation.blocks:
        arguments = spread, engine, weighting, block.operands
        sums = over_parts(_held_sums, block.rows, validation.parts, *arguments)
        work.append(call(_held_parts, sums, block.rows, spread, block.operands.aggregator))
    parts = np.concatenate(compute(work, "calibrating intervals", here=validation.here), axis=1)
    squared_error = float(np.mean(parts[0] ** 2))
    return np.abs(parts[0]), _widths(parts, squared_error), squared_error


def best_factor(
    validation: Validation, spread: Spread, engine: Engine, weighting: Weighting
) -> Spread:
    """The factor whose spreads explain the errors best, by Laplace likelihood."""
    errors, widths, _ = _scores(validation, spread, engine, weighting)
    misfit = np.log((errors / widths).mean(axis=0) + 1e-300) + np.log(widths).mean(axis=0)
    return replace(spread, factors=(spread.factors[np.argmax(misfit <= misfit.min() + 1e-6)],))


def conformalise(
    validation: Validation, spread: Spread, engine: Engine, weighting: Weighting
) -> Conformal:
    errors, widths, squared_error = _scores(validation, spread, engine, weighting)
    return Conformal(spread, squared_error, np.sort((errors / widths)[:, 0]))
