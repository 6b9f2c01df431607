"""Which calibration rows stand behind a prediction, and how many: two more exact sums."""

from dataclasses import dataclass, replace

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.distances import Metric
from kfc_dask.compute.neighbors import merge_nearest, nearest_rows
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Summands
from kfc_dask.engines.exact import exact_sums


def plain_and_squared(
    queries: Records, block: Records, weighting: Weighting, summands: Summands
) -> Sums:
    # A numbered row is one row whatever its weight; a pattern's weight counts its copies.
    weighted = block.weight is not None and block.number is not None
    squares = replace(block, weight=block.weight**2) if weighted else block
    both = (block, weighting), (squares, replace(weighting, squared=True))
    return side_by_side([exact_sums(queries, *each, summands) for each in both])


def effective_rows(sums: Sums, queries: Records, aggregator: Aggregator) -> np.ndarray:
    support = np.zeros(len(queries))
    reached = aggregator.reached(sums[:, 0])
    mass = aggregator.mass(sums)[reached]
    shift = sums.shift[reached]
    support[reached] = mass[:, 0] ** 2 / mass[:, 1] * np.exp2(shift[:, 1] - 2 * shift[:, 0])
    return support


@dataclass(frozen=True)
class Nearest(Sums):
    """The usual sums, and each query's nearest ``rows`` as (distance, number, weight, ...)."""

    rows: np.ndarray

    def __add__(self, later: "Nearest") -> "Nearest":  # type: ignore[override]
        sums = super().__add__(later)
        return Nearest(sums.totals, sums.shift, merge_nearest(self.rows, later.rows))


def nearest_sums(
    queries: Records,
    block: Records,
    weighting: Weighting,
    summands: Summands,
    k: int,
    details: bool = False,
) -> Nearest:
    """With ``details`` each row also has its target, and then its values."""

    def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> np.ndarray:
        return nearest_rows(metric, k, *arrays)

    positions = np.arange(len(block))[:, None]
    found = np.concatenate(
        weighting.run(routine, queries.points, block.points, positions, merge_nearest)
    )
    near = block[found[..., 1].astype(np.intp).ravel()]
    columns = [found[..., 0].ravel(), near.number, near.weights]
    if details:
        columns += [near.target, summands.aggregator.values(near.features, near.target)]
    sums = exact_sums(queries, block, weighting, summands)
    return Nearest(sums.totals, sums.shift, np.column_stack(columns).reshape(len(queries), k, -1))


def numbers_and_shares(
    nearest: Nearest, queries: Records, aggregator: Aggregator, weighting: Weighting
) -> np.ndarray:
    """The k rows' numbers, and then their shares of the weight."""
    return np.hstack([nearest.rows[..., 1], shares_of(nearest, aggregator, weighting)])


def shares_of(nearest: Nearest, aggregator: Aggregator, weighting: Weighting) -> np.ndarray:
    reached = aggregator.reached(nearest)
    logs = weighting.kernel.log2(nearest.rows[reached, :, 0]) + nearest.shift[reached, None]
    shares = np.zeros(nearest.rows.shape[:2])
    shares[reached] = np.exp2(logs) / aggregator.mass(nearest)[reached, None]
    return shares * nearest.rows[..., 2]
