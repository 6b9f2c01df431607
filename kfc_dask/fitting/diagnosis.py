"""Signs in the calibration rows that a regressor's answers would be wrong without an error."""

import warnings
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kfc_dask.arrays.blocks import Records

# A value is wild if it lies this many times the others' range beyond them.
_WILD = 20.0
# With fewer rows, "the others" have no range to speak of.
_FEWEST_ROWS = 50
_OVER_THE_OTHERS, _OVER_THE_TARGET = 10.0, 5.0


def trimmed_rows(rows: int) -> int:
    """How many rows at each end of a column are not counted among "the others"."""
    return min(max(rows // 1000, 2), 200)


@dataclass(frozen=True)
class Tails:
    """The most extreme rows of each column, shape (end, rank, column). The last is the target.

    The values of the low end are negated, so that rank 0 is the largest at both ends.
    """

    values: np.ndarray
    numbers: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, block: Records, columns: np.ndarray, count: int) -> "Tails":
        by_column = np.vstack([columns.T, block.target])
        both, kept = np.array([-by_column, by_column]), min(count + 1, len(block))
        rows = np.argpartition(both, -kept)[..., -kept:]
        found = np.take_along_axis(both, rows, 2), block.number[rows], block.target[rows]
        return cls(*(array.transpose(0, 2, 1) for array in found))

    @classmethod
    def merged(cls, parts: list["Tails"], count: int) -> "Tails":
        def merge(a: Tails, b: Tails) -> Tails:
            arrays = [
                np.hstack(pair) for pair in zip(vars(a).values(), vars(b).values(), strict=True)
            ]
            order = np.lexsort((arrays[1], -arrays[0]), axis=1)[:, : count + 1]
            return cls(*(np.take_along_axis(array, order, 1) for array in arrays))

        return reduce(merge, parts, cls(*(array[:, :0] for array in vars(parts[0]).values())))

    @property
    def ranges(self) -> np.ndarray:
        """Each column's range without its most extreme rows."""
        return self.values[:, -1].sum(axis=0)

    @property
    def excess(self) -> np.ndarray:
        """How far each value lies beyond that range, in ranges; zero where there is no range."""
        return (self.values - self.values[:, -1:]) / np.where(self.ranges > 0, self.ranges, np.inf)


def _refuse_wild_predictions(tails: Tails, labels: list[str]) -> None:
    """A row whose prediction is wild and whose target is not would decide a linear stack alone."""
    low, high = -tails.values[0, -1, -1], tails.values[1, -1, -1]
    target_excess = np.maximum(tails.targets - high, low - tails.targets) / ((high - low) or np.inf)
    excess = tails.excess[..., :-1]
    wild = excess > _WILD * np.maximum(target_excess[..., :-1], 1.0)
    if wild.any():
        at = np.unravel_index(np.argmax(excess * wild), excess.shape)
        raise ValueError(
            f"Row {tails.numbers[at]} has a wild value in {labels[at[2]]}: {excess[at]:.3g} times "
            "the other rows' range beyond them, unlike its target. It alone would decide the stack "
            "of residual_mean. Mend or drop the row, or use aggregator='weighted_mean'."
        )


def _warn_of_a_wild_target(tails: Tails) -> None:
    end = int(tails.excess[:, 0, -1].argmax())
    if (excess := tails.excess[end, 0, -1]) > _WILD:
        warnings.warn(
            f"The target of row {tails.numbers[end, 0, -1]}, {tails.targets[end, 0, -1]:.6g}, lies "
            f"{excess:.3g} times the other rows' range beyond them. It outweighs them in the "
            "squared error and in every mean that it enters: check that it is real.",
            stacklevel=2,
        )


def _warn_of_a_wrong_scale(tails: Tails, labels: list[str]) -> None:
    ranges, target = tails.ranges[:-1], tails.ranges[-1]
    # Beside the target too, since a weak model's predictions hardly vary.
    others = ranges[ranges <= _OVER_THE_TARGET * target]
    for column in np.flatnonzero((ranges > _OVER_THE_TARGET * target) & (target > 0)):
        if len(others) and ranges[column] > _OVER_THE_OTHERS * others.max():
            warnings.warn(
                f"The range of {labels[column]} is {ranges[column] / target:.3g} times the "
                "target's, unlike the other models'. It decides the distance: check its unit.",
                stacklevel=2,
            )


def diagnose(tails: Tails, rows: int, labels: list[str], stacked: bool, rescaled: bool) -> None:
    """``labels`` names the predictions. A ``rescaled`` space does not care for their units."""
    if rows < _FEWEST_ROWS:
        return
    if stacked:
        _refuse_wild_predictions(tails, labels)
    _warn_of_a_wild_target(tails)
    if not rescaled:
        _warn_of_a_wrong_scale(tails, labels)
