"""Signs that the answers would be wrong without an error: wild values, and duplicated rows."""

import warnings
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from kfc_dask.arrays.blocks import Block, Records
from kfc_dask.arrays.rows import Rows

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
        both = np.array([-by_column, by_column])
        kept = min(count + 1, len(block))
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
    """Refuse or warn of outliers in the target and the predictions, which ``labels`` names.

    A ``stacked`` model fits a linear stack, and a ``rescaled`` space ignores units.
    """
    if rows < _FEWEST_ROWS:
        return
    if stacked:
        _refuse_wild_predictions(tails, labels)
    _warn_of_a_wild_target(tails)
    if not rescaled:
        _warn_of_a_wrong_scale(tails, labels)


_MOST_ROWS, _MOST_CELLS, _FEWEST_COMPARED_ROWS = 20_000, 400_000, 200
_EXAMINED_ROWS = 100
# Ranks among an examined row's neighbours. A trend is fitted to enough of them to span many groups.
_CLOSE, _NEAR, _FAR, _TREND = 16, 32, 64, 192
# A duplicate is nearer than this share of independent rows have their nearest neighbour.
_BY_CHANCE = 1e-3
_WARNED_SHARE = 0.2


def _chance_of_so_near(offsets: np.ndarray) -> np.ndarray:
    """For each row, the chance that its nearest neighbour is so near if rows are independent.

    ``offsets`` has the neighbours' differences from the row, nearest first, in the shape (row,
    neighbour, column). The number of rows within a radius grows as its power, the dimension.
    """
    first, near, far = (offsets[:, [0, _NEAR - 1, _FAR - 1]] ** 2).sum(axis=2).T
    dimension = 2 * np.log(_FAR / _NEAR) / np.log(far / near).mean()
    # A column of few values varies among the far neighbours, but adds no dimension close by.
    varying = np.maximum((offsets[:, :_CLOSE] != 0).any(axis=1).sum(axis=1), 1)
    return _NEAR * (first / near) ** (np.minimum(dimension, varying) / 2)


def _unexplained_square(offsets: np.ndarray, differences: np.ndarray) -> float:
    """How far a row's target lies from its far neighbours', squared, beyond a linear trend."""
    design = np.column_stack([offsets, np.ones(len(offsets))])
    slopes, _, rank, _ = np.linalg.lstsq(design, differences)
    if 4 * rank > len(design):  # a plane in so many columns would fit the noise too
        return float(np.mean(differences[_NEAR:_FAR] ** 2))
    return float(np.mean((differences - offsets @ slopes[:-1])[_NEAR:_FAR] ** 2))


def duplicate_share(X: np.ndarray, y: np.ndarray) -> float:
    """The share of rows that have a duplicate or near-duplicate in X.

    It is zero unless the duplicates also share their noise: their targets must agree better than
    those of other neighbours do, after allowing for the local trend.
    """
    X = (X - X.mean(axis=0)) / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)
    examined = np.linspace(0, len(X) - 1, _EXAMINED_ROWS).astype(np.intp)
    squares = cdist(X[examined], X, "sqeuclidean")
    squares[np.arange(_EXAMINED_ROWS), examined] = np.inf
    nearest = np.argpartition(squares, _TREND, axis=1)[:, :_TREND]
    order = np.argsort(np.take_along_axis(squares, nearest, 1), axis=1)
    nearest = np.take_along_axis(nearest, order, 1)
    offsets, differences = X[nearest] - X[examined, None], y[nearest] - y[examined, None]
    # Very many equal rows are the mark of coarse columns, and not of duplicates.
    if not (spaced := offsets[:, _NEAR - 1].any(axis=1)).any():
        return 0.0
    suspects = np.flatnonzero(spaced)[_chance_of_so_near(offsets[spaced]) < _BY_CHANCE]
    if not len(suspects):
        return 0.0
    others = np.mean([_unexplained_square(offsets[i], differences[i]) for i in suspects])
    beyond_rounding = others > 1e-12 * np.var(y)
    agree = beyond_rounding and np.mean(differences[suspects, 0] ** 2) < others / 2
    return len(suspects) / _EXAMINED_ROWS if agree else 0.0


def _numbers(block: Block) -> np.ndarray:
    frame = pd.DataFrame(block).infer_objects().select_dtypes(["number", "bool"])
    return np.nan_to_num(frame.to_numpy(np.float64, na_value=0.0), posinf=0.0, neginf=0.0)


def warn_of_duplicates(X: Rows, y: Rows) -> None:
    """Warn if many rows have duplicates, judging by the numeric columns of the first rows."""
    count = min(len(X), _MOST_ROWS, max(_MOST_CELLS // X.width, _FEWEST_COMPARED_ROWS))
    if count < _FEWEST_COMPARED_ROWS:
        return
    block, targets = (rows.window(0, count).gather("looking for duplicates") for rows in (X, y))
    with np.errstate(all="ignore"):
        share = duplicate_share(numbers, targets) if (numbers := _numbers(block)).size else 0.0
    if share >= _WARNED_SHARE:
        warnings.warn(
            f"About {share:.0%} of the calibration rows have a duplicate or near-duplicate with a "
            "similar target. If those are rows of one customer, patient or the like, pass groups= "
            "(--groups): without it, scores and intervals are too good for new groups.",
            stacklevel=2,
        )
