"""Bins of a target or of residuals, and what is known of the targets' own values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import expit

from kfc_dask.compute.sums import Sums, binned_quantiles
from kfc_dask.state import stored

# Where bins end, as shares of all rows: evenly in the middle, and ever finer in the tails.
_LEVELS = np.union1d(np.linspace(0, 1, 129)[1:], expit(np.linspace(-9, 9, 129)))
# A value with this share of the rows has a bin to itself.
_POINT_MASS = 0.002
_MOST_DISCRETE_VALUES, _FEWEST_IN_A_PILE = 2000, 5


def _distinct(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The values that differ beyond rounding, in rising order, with their shares and counts."""
    order = np.argsort(values)
    values, typical = values[order], np.median(np.abs(values - np.median(values)))
    firsts = np.flatnonzero(np.diff(values, prepend=-np.inf) > 1e-9 * typical)
    shares = np.add.reduceat(weights[order], firsts) / weights.sum()
    return values[firsts], shares, np.diff(firsts, append=len(values))


@stored("low", "high", "overall")
@dataclass(frozen=True, eq=False)
class Bins:
    """Each bin's lowest and highest value, and its share of all rows."""

    low: np.ndarray
    high: np.ndarray
    overall: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> Self:
        """Few values, and values that many rows have, are kept exactly."""
        values, shares, counts = _distinct(values, weights)
        ends = np.arange(len(values))
        if len(values) > len(_LEVELS):
            heavy = np.flatnonzero((shares >= _POINT_MASS) & (counts > 1))
            ends = np.searchsorted(np.cumsum(shares), _LEVELS - 1e-12)
            ends = np.unique(np.r_[ends, heavy, heavy - 1, len(values)].clip(0, len(values) - 1))
        starts = np.append(0, ends[:-1] + 1)
        return cls(values[starts], values[ends], np.add.reduceat(shares, starts))

    def __len__(self) -> int:
        return len(self.low)

    def place(self, values: np.ndarray) -> np.ndarray:
        # The borders lie between the values, so that rounding moves no row across one.
        return np.searchsorted(self.high[:-1] / 2 + self.low[1:] / 2, values)

    def shares(self, sums: Sums, prior: float) -> np.ndarray:
        """Each bin's share of a query's weight, with ``prior`` rows of the overall kind added."""
        mass = sums.totals[:, :1]
        with np.errstate(divide="ignore"):
            trust = expit(np.log(mass) - np.log(2) * sums.shift[:, None] - np.log(prior))
        return sums.totals[:, 1:] * (trust / np.maximum(mass, 1e-300)) + (1 - trust) * self.overall

    def quantiles(self, shares: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return binned_quantiles(shares, self.low, self.high, levels)

    def overall_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self.quantiles(self.overall[None], levels)[0]

    def share_below(self, shares: np.ndarray, values: np.ndarray, or_at: bool) -> np.ndarray:
        """Each query's probability of less than its value, or of at most that."""
        column, widths = values[:, None], self.high - self.low
        passed = column >= self.high if or_at else column > self.high
        inside = np.clip(column - self.low, 0, widths) / np.where(widths > 0, widths, 1)
        return (shares * np.where(passed, 1.0, inside)).sum(axis=1)


@stored("bins", "floor", "cap", "grid", "is_lumpy")
@dataclass(frozen=True, eq=False)
class Domain:
    """The targets' distribution, any ``floor`` or ``cap``, and all their values if they are few.

    Adding a stack's prediction to residuals would blur the point masses of a target that
    ``is_lumpy``.
    """

    bins: Bins
    floor: float | None
    cap: float | None
    grid: np.ndarray | None
    is_lumpy: bool

    @classmethod
    def of(cls, targets: np.ndarray, weights: np.ndarray, has_negative: bool = False) -> Self:
        """From a sample of the targets. ``has_negative`` tells of those that it leaves out."""
        values, shares, counts = _distinct(targets, weights)
        # A little under a hundredth, since the targets may be a sample.
        piled = (np.maximum(shares, counts / len(targets)) > 0.009) & (counts >= _FEWEST_IN_A_PILE)
        # The last of some whole numbers that get ever rarer is no pile.
        piled[[0, -1]] &= 2 * counts[[0, -1]] > counts.take([1, len(counts) - 2], mode="clip")
        floor, cap = (float(values[end]) if piled[end] else None for end in (0, -1))
        if floor is None and values[0] >= 0 and not has_negative:
            floor = 0.0
        discrete = len(values) <= _MOST_DISCRETE_VALUES and (counts == 1).sum() < len(targets) / 100
        masses = shares * (counts >= _FEWEST_IN_A_PILE)
        lumpy = masses.max() >= 0.2 or (not discrete and masses[1:-1].max(initial=0) >= 0.05)
        return cls(Bins.of(targets, weights), floor, cap, values if discrete else None, bool(lumpy))

    def side(self, targets: np.ndarray) -> np.ndarray:
        """-1 on the floor, 1 on the cap, and else 0."""
        return 1.0 * (targets == self.cap) - (targets == self.floor)

    @cached_property
    def step(self) -> float:
        """The usual distance between the grid's values, or zero."""
        if self.grid is None or len(self.grid) < 2:
            return 0.0
        return float(np.median(np.diff(self.grid)))

    def _on_grid(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nearest value of the grid, and from where to where that one is nearest.

        Beyond its ends the grid goes on in its usual step.
        """
        grid, step = self.grid, self.step
        if grid is None or not step:
            return values, values, values
        borders = np.r_[grid[0] - step / 2, grid[:-1] / 2 + grid[1:] / 2, grid[-1] + step / 2]
        at = np.searchsorted(borders[1:-1], values)
        beyond = step * np.round((values - values.clip(grid[0], grid[-1])) / step)
        return grid[at] + beyond, borders[at] + beyond, borders[at + 1] + beyond

    def clipped(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.floor, self.cap)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The nearest values that a target can have."""
        return self.clipped(self._on_grid(values)[0])

    def span(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values that ``nearest`` takes to each target."""
        _, low, high = self._on_grid(targets)
        sides = self.side(targets)
        return np.where(sides < 0, -np.inf, low), np.where(sides > 0, np.inf, high)
