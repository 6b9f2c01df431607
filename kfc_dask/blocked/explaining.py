"""Which calibration rows stand behind a prediction, and how many."""

from dataclasses import dataclass, replace

import numpy as np

from kfc_dask.blocked.calibration import POINT, SOURCE, Operands
from kfc_dask.blocked.pairs import block_sums
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting, side_by_side
from kfc_dask.compute.distances import Metric
from kfc_dask.compute.nearest import merge_nearest, nearest_rows
from kfc_dask.compute.sums import Sums


def plain_and_squared(
    queries: np.ndarray, block: np.ndarray, weighting: Weighting, operands: Operands
) -> Sums:
    both = weighting, replace(weighting, squared=True)
    return side_by_side([block_sums(queries, block, each, operands) for each in both])


def effective_rows(sums: Sums, queries: np.ndarray, aggregator: Aggregator) -> np.ndarray:
    support, reached = np.zeros(len(queries)), aggregator.reached(sums[:, 0])
    mass, shift = aggregator.mass(sums)[reached], sums.shift[reached]
    support[reached] = mass[:, 0] ** 2 / mass[:, 1] * np.exp2(shift[:, 1] - 2 * shift[:, 0])
    return support


@dataclass(frozen=True)
class Nearest:
    sums: Sums
    rows: np.ndarray

    def __add__(self, later: "Nearest") -> "Nearest":
        return Nearest(self.sums + later.sums, merge_nearest(self.rows, later.rows))


def block_nearest(
    queries: np.ndarray, block: np.ndarray, weighting: Weighting, operands: Operands, k: int
) -> Nearest:
    def routine(_: slice, metric: Metric, *arrays: np.ndarray) -> np.ndarray:
        return nearest_rows(metric, k, *arrays)

    found = weighting.run(routine, queries, block[:, POINT], block[:, SOURCE:], merge_nearest)
    return Nearest(block_sums(queries, block, weighting, operands), np.concatenate(found))


def numbers_and_shares(
    nearest: Nearest, queries: np.ndarray, aggregator: Aggregator, weighting: Weighting
) -> np.ndarray:
    """The k rows' numbers, and then their shares of the weight."""
    sums, reached = nearest.sums, aggregator.reached(nearest.sums)
    logs = weighting.kernel.log2(nearest.rows[reached, :, 0]) + sums.shift[reached, None]
    shares = np.zeros(nearest.rows.shape[:2])
    shares[reached] = np.exp2(logs) / aggregator.mass(sums)[reached, None]
    return np.hstack([nearest.rows[..., 1], shares])
