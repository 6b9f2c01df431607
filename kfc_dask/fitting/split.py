"""Which rows train the base estimators and which calibrate, for each way of calling ``fit``."""

from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_scalar

from kfc_dask.arrays.ranking import Ranking
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, lowest_ranks, shuffled_ranks
from kfc_dask.fitting.data import Part, Tables, one_way

_NO_RANKS = np.empty(0, np.int64)


class Split(NamedTuple):
    """The rows that train the pool, if any do, and the rows that calibrate."""

    training: Part | None
    calibration: Part

    def views(self, tables: Tables) -> list[Any]:
        """X_k, y_k and X_l, in the form that the data came in."""
        training = [self.training.X, self.training.y] if self.training else [None, None]
        return [tables.view(rows) for rows in (*training, self.calibration.X)]


def _split_points(ranking: Ranking, split_ratio: float, overlap: float) -> tuple[int, int]:
    """Where in the shuffle the training part ends, and where the calibration part starts."""
    check_scalar(
        split_ratio, "split_ratio", Real, min_val=0, max_val=1, include_boundaries="neither"
    )
    rows, widest = ranking.size, 2 * min(split_ratio, 1 - split_ratio)
    check_scalar(overlap, "overlap", Real, min_val=0, max_val=widest + 1e-12)
    end, start = int(rows * (split_ratio + overlap / 2)), int(rows * (split_ratio - overlap / 2))
    if not end or start >= rows:
        found = (
            f"groups to split: {rows}" if ranking.grouped else f"rows to split: n_samples={rows}"
        )
        raise ValueError(f"Too few {found} with split_ratio={split_ratio} leaves a part empty.")
    return end, start


def _first_and_last_rows(labels: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The label and rank of each class's first and last row in this block."""
    both = np.concatenate([lowest_ranks(labels, ranks), lowest_ranks(labels, -ranks)])
    return labels[both], ranks[both]


def _first_and_last_ranks(y: Rows, ranks: Rows) -> list[np.ndarray]:
    """The rank of each class's first row in the shuffle, and of its last."""
    found = y.per_block(_first_and_last_rows, ranks, stage="sampling")
    labels, places = (np.concatenate(part) for part in zip(*found, strict=True))
    return [places[lowest_ranks(labels, sign * places)] for sign in (1, -1)]


def _in_part(
    ranks: np.ndarray, low: int, high: int, always: np.ndarray, never: np.ndarray
) -> np.ndarray:
    """Whether each rank lies from low to high, with the exceptions ``always`` and ``never``."""
    inside = (ranks >= low) & (ranks < high)
    return inside & ~np.isin(ranks, never) | np.isin(ranks, always) if len(always) else inside


def _cross_fitted(whole: Part, folds: int, ordered: bool, seed: int) -> Split:
    """Every row trains and calibrates, but in time order the first period only trains."""
    # The shuffle of the tuning folds: a validation row and its neighbours then come from
    # different base models, as a query and its neighbours will.
    ranking = Ranking.of(whole.X, whole.groups, ordered, seed, "folds")
    ranking.require(folds, f"cross_fit={folds}")
    whole = replace(whole, folds=(numbers := ranking.folds(folds)))
    return Split(
        whole, whole.subset(Subset.where(numbers.map(np.greater, 0))) if ordered else whole
    )


def _capped(part: Part, most: int | None, seed: int) -> Part:
    """A uniform sample of at most ``most`` of the part's rows."""
    size = len(part.X)
    if size <= (most or size):
        return part
    return part.subset(
        Subset.ranked(shuffled_ranks(part.X, seed, "split"), size - (most or 0), size)
    )


def split_rows(
    tables: Tables,
    seed: int,
    *,
    most: int | None = None,
    cross_fit: int | None = None,
    every_class: bool = False,
    ordered: bool = False,
) -> Split:
    """Apply the fit mode, and sample the calibration part down to ``most`` rows.

    With ``every_class``, a class's first row in the shuffle trains and its last calibrates; a
    lone row does both. The same then holds for those rows' groups.
    """
    whole, given = tables.whole, "as_predictions" if tables.as_predictions else "pred_features"
    one_way(**{given: bool(whole.P)}, X_l=bool(tables.calibration), cross_fit=bool(cross_fit))
    if cross_fit is not None:
        training, calibration = _cross_fitted(whole, cross_fit, ordered, seed)
        return Split(training, _capped(calibration, most, seed))
    if whole.P or tables.calibration:
        return Split(None if whole.P else whole, _capped(tables.calibration or whole, most, seed))

    ranking = Ranking.of(whole.X, whole.groups, ordered, seed, "split")
    ranks, size, by_row = ranking.ranks, ranking.size, not (ordered or ranking.grouped)
    end, start = _split_points(ranking, tables.split_ratio, tables.overlap)
    firsts, lasts = _first_and_last_ranks(whole.y, ranks) if every_class else (_NO_RANKS, _NO_RANKS)
    training = whole.subset(Subset.where(ranks.map(_in_part, 0, end, firsts, lasts)))
    start = max(start, size - (most or size)) if by_row else start
    calibration = whole.subset(Subset.where(ranks.map(_in_part, start, size, lasts, firsts)))
    return Split(training, calibration if by_row else _capped(calibration, most, seed))
