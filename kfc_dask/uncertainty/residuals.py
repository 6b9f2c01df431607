"""An Auto model's quantiles: its prediction, plus a size times a shape of held-out errors.

Rows are ``Records`` in the user's units: the coded features as ``points``, the answer as ``base``,
the members' ``predictions``, each neighbourhood's ``evidence``, and as ``place`` the horizon.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.histogram import Domain
from kfc_dask.components.objectives import Gamma
from kfc_dask.components.ranked import Ranked
from kfc_dask.components.weighting import spans
from kfc_dask.pool.booster import Booster, Boosting, TreeEncoding
from kfc_dask.schema.names import UNKNOWN
from kfc_dask.state import stored
from kfc_dask.uncertainty.shapes import ShapeForest

_FOLDS, _FEWEST_BOOSTED_ROWS, _ROWS_A_CALL = 4, 150, 4096
_TREES = {
    "num_leaves": 15,
    "learning_rate": 0.1,
    "num_iterations": 300,
    "min_data_in_leaf": 30,
    "feature_fraction": 0.6,
    "lambda_l2": 10.0,
    "max_bin": 63,
}
_POWERS, _LEAST_HEIGHT, _SPELLS = np.linspace(0, 1.2, 13), 0.05, 12
# A booster that stops early tells sizes apart too little, or by chance. These factors on its scores
# are tried.
_STRETCHES = np.linspace(0, 1.5, 16)
# No error counts as less than this share of the mean one, so that no size is zero.
_LEAST_ERROR = 0.01
# By how much errors may have grown at the longest held-out horizon. They always grow a little.
_GROWTHS = np.geomspace(0.1, 30, 18)
# Where many rows cannot be missed, such as those on a floor, the others' tails may together
# take this many times their share of the misses, and no more.
_MOST_TAIL = 3.0
_UNSEEN_QUERIES, _FEWEST_UNSEEN, _MOST_UNSEEN = 4000, 50, 500
# The rows that measure a key's worth are in the model, which makes it look smaller than it is.
_LEAST_KEY_FACTOR = 1.1


@stored("columns", "low", "high", "effects", "keys", "key_factors", "keyed_by")
@dataclass(frozen=True, eq=False)
class Novelty:
    """How much less is known of a query that is unlike the held-out rows.

    Attributes
    ----------
    columns, low, high, effects : ndarray
        The features that are numbers, their ranges, and how far the answer moves along each.
    keys, key_factors : ndarray
        The features that are categories, and by what factor errors grow where one is unseen.
    keyed_by : ndarray of shape (neighbourhoods, keys)
        Whether a neighbourhood has that key. Its evidence says that an update brought the value.
    """

    columns: np.ndarray
    low: np.ndarray
    high: np.ndarray
    effects: np.ndarray
    keys: np.ndarray
    key_factors: np.ndarray
    keyed_by: np.ndarray

    @classmethod
    def of(cls, rows: Records, features: list[int], keys: list[int], keyed_by: np.ndarray) -> Self:
        """Of these ``features``, some of which are ``keys``. No key's factor is measured yet."""
        columns = np.array([at for at in features if at not in keys], np.intp)
        X, answers = rows.points[:, columns], rows.base[:, 0]
        low, high = np.fmin.reduce(X), np.fmax.reduce(X)
        varies, fifths = high > low, min(5, len(rows))
        effects = [
            np.ptp([answers[part].mean() for part in np.array_split(np.argsort(column), fifths)])
            for column in X.T[varies]
        ]
        ranges = columns[varies], low[varies], high[varies], np.array(effects)
        return cls(*ranges, np.array(keys, np.intp), np.ones(len(keys)), keyed_by)

    def widened(self, sizes: np.ndarray, rows: Records) -> np.ndarray:
        X = rows.points[:, self.columns]
        outside = np.fmax(np.fmax(X - self.high, self.low - X), 0.0) / (self.high - self.low)
        # As if each effect went on at the same slope, and ever less so far out.
        outside = np.arcsinh(np.minimum(outside, 1e9))
        unseen = (rows.points[:, self.keys] >= UNKNOWN) & (rows.evidence @ self.keyed_by == 0)
        growth = 1 + unseen @ (self.key_factors**2 - 1) + (outside**2).sum(axis=1)
        return np.sqrt(sizes**2 * growth + ((outside * self.effects) ** 2).sum(axis=1))


@stored("encoding", "usual", "growth", "origin", "unit", "power", "boosters")
@dataclass(frozen=True, eq=False)
class ErrorSize:
    """The mean absolute error that a query can expect. It is the product of these factors.

    Attributes
    ----------
    usual : float
    growth : float
        The factor is 1 plus this times the horizon.
    origin, unit, power : float
        The factor is the answer's height above ``origin``, in that ``unit``, to that ``power``.
        Unlike a tree's, it goes on growing beyond the answers that were seen.
    boosters : list of Booster
        The factor is their geometric mean.
    """

    encoding: TreeEncoding
    usual: float
    growth: float = 0.0
    origin: float = 0.0
    unit: float = 1.0
    power: float = 0.0
    boosters: list[Booster] = field(default_factory=list)

    def inputs(self, rows: Records) -> np.ndarray:
        gaps = rows.predictions - rows.base
        derived = np.column_stack([rows.base, gaps.std(axis=1), gaps.mean(axis=1)]) / self.usual
        # In single precision, so that the rounding of a sum does not decide a split.
        derived = np.hstack([derived, rows.evidence], dtype=np.float32)
        return np.hstack([self.encoding(rows.points), derived])

    def scores(self, inputs: np.ndarray) -> np.ndarray:
        """The logarithm of the boosters' factor."""
        totals = sum((each.scores(inputs)[:, 0] for each in self.boosters), np.zeros(len(inputs)))
        return totals / max(len(self.boosters), 1)

    def sizes(self, scores: np.ndarray | float, rows: Records) -> np.ndarray:
        heights = np.maximum((rows.base[:, 0] - self.origin) / self.unit, 0.0) + _LEAST_HEIGHT
        return self.usual * (1 + self.growth * rows.place) * heights**self.power * np.exp(scores)


def _misfit(errors: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> float:
    """Laplace's negative log likelihood, for the best multiple of the sizes."""
    ratio = np.average(errors / sizes, weights=weights)
    return float(np.log(ratio) + np.average(np.log(sizes), weights=weights))


def _smooth_size(
    rows: Records, errors: np.ndarray, encoding: TreeEncoding, floor: float | None
) -> ErrorSize:
    """Without boosters."""

    def misfit(size: ErrorSize) -> float:
        return _misfit(errors, size.sizes(0.0, rows), rows.weight)

    size = ErrorSize(encoding, usual=1.0)
    if longest := rows.place.max():
        size = min((replace(size, growth=float(each / longest)) for each in _GROWTHS), key=misfit)
    if floor is not None and (height := float(rows.base.mean()) - floor) > 0:
        size = replace(size, origin=floor, unit=height)
        size = min((replace(size, power=float(each)) for each in _POWERS), key=misfit)
    usual = np.average(errors / size.sizes(0.0, rows), weights=rows.weight)
    return replace(size, usual=float(usual))


def _fitted_size(
    rows: Records, encoding: TreeEncoding, floor: float | None
) -> tuple[ErrorSize, np.ndarray]:
    """Also gives each row's score by the booster that did not learn from it."""
    errors = np.abs(rows.target - rows.base[:, 0])
    errors = errors + (_LEAST_ERROR * errors.mean() or 1e-12 * (np.abs(rows.target).max() or 1.0))
    size = _smooth_size(rows, errors, encoding, floor)
    scores = np.zeros(len(rows))
    boosters = []
    if len(rows) < _FEWEST_BOOSTED_ROWS:
        return size, scores
    table = Records(size.inputs(rows), errors / size.sizes(0.0, rows), weight=rows.weight)
    boosting = Boosting(Gamma(), encoding.categorical, seed=0, threads=1, settings=_TREES)
    for fold in np.unique(rows.fold):
        own = rows.fold == fold
        boosters.append(boosting.fit(table[~own], table[own]))
        scores[own] = boosters[-1].scores(table.points[own])[:, 0]
    stretch = min(
        _STRETCHES, key=lambda by: _misfit(table.target, np.exp(by * scores), rows.weight)
    )
    boosters = [replace(each, spread=float(stretch)) for each in boosters if stretch]
    return replace(size, boosters=boosters), stretch * scores


def _drift(rows: Records, errors: np.ndarray) -> float:
    """In time order, the factor by which a spell's errors lie one deviation above the usual.

    A spell's rows err together, so bounds that hold over all spells fail in many a single one.
    What sampling alone would make the spells differ by does not count.
    """
    spells = np.array_split(np.abs(errors)[np.argsort(rows.number)], min(_SPELLS, len(rows) // 2))
    between = np.var([spell.mean() for spell in spells], ddof=1)
    by_chance = np.mean([spell.var(ddof=1) / len(spell) for spell in spells])
    return float(1 + np.sqrt(max(between - by_chance, 0.0)) / (np.abs(errors).mean() or 1.0))


def _inward(domain: Domain, sizes: np.ndarray) -> np.ndarray:
    """How far a bound moves towards the prediction before it is rounded to the targets' grid.

    Rounding alone would add half a step at each end, which helps the narrow intervals most, and
    calibration would then take it from the wide ones.
    """
    return np.minimum(sizes, domain.step) / 2


def _folds_of(rows: Records) -> np.ndarray:
    """The members' own folds keep groups and periods together, so they serve where they can."""
    folds = np.unique(rows.fold, return_inverse=True)[1] % _FOLDS
    if np.bincount(folds).max() > 0.8 * len(rows):
        folds = np.arange(len(rows)) % _FOLDS
    return folds


class Levels(NamedTuple):
    """What to compute: some ``multiples`` of the size, and the quantiles at some ``levels``.

    ``sides`` has -1 for the level of a lower bound, 1 for that of an upper bound, and else 0.
    """

    multiples: np.ndarray
    levels: np.ndarray
    sides: np.ndarray


@stored("domain", "size", "shape", "novelty", "tails", "spreads", "factor")
@dataclass(frozen=True, eq=False)
class ResidualDistribution:
    """Each query's distribution around its prediction.

    Attributes
    ----------
    tails : list of Ranked
        The held-out rows' levels in their own distributions: negated for the lower tail, and then
        for the upper.
    spreads : Ranked
        Their absolute errors over their sizes.
    factor : float
        Queries err this many times as much as the held-out rows.
    """

    domain: Domain
    size: ErrorSize
    shape: ShapeForest
    novelty: Novelty
    tails: list[Ranked]
    spreads: Ranked
    factor: float = 1.0

    @classmethod
    def fitted(
        cls, rows: Records, domain: Domain, encoding: TreeEncoding, novelty: Novelty, ordered: bool
    ) -> Self:
        """Every row is judged by boosters and trees that did not learn from its fold."""
        rows = replace(rows, fold=_folds_of(rows), weight=rows.weights / rows.weights.mean())
        size, scores = _fitted_size(rows, encoding, domain.floor)
        sizes, guesses = size.sizes(scores, rows), rows.base[:, 0]
        inputs = np.column_stack([size.inputs(rows), scores])
        plain_errors = (rows.target - guesses) / sizes
        # A row on a floor or cap counts as beyond it, and so stays there under another prediction.
        errors = plain_errors + domain.side(rows.target)
        shape = ShapeForest.fitted(inputs, errors, rows.weight, rows.fold)
        shape = shape.tuned(inputs, errors, rows.weight * sizes, rows.fold)

        low, high = domain.span(rows.target)
        inward = _inward(domain, sizes)
        low = (low + inward - guesses) / sizes
        high = (high - inward - guesses) / sizes
        below, at_most = np.empty((2, len(rows)))
        for some in spans(len(rows), _ROWS_A_CALL):
            shares = shape.shares(inputs[some], rows.fold[some], rows.fold.max() + 1)
            below[some] = shape.bins.share_below(shares, low[some], or_at=False)
            at_most[some] = shape.bins.share_below(shares, high[some], or_at=True)
        # An interval holds the prediction, so a row can only be missed on its own side of that.
        below[plain_errors <= 0], at_most[plain_errors >= 0] = 0.0, 1.0
        tails = [Ranked.of(-at_most, rows.weight), Ranked.of(below, rows.weight)]
        spreads = Ranked.of(np.abs(plain_errors), rows.weight)
        factor = _drift(rows, plain_errors) if ordered else 1.0
        return cls(domain, size, shape, novelty, tails, spreads, factor)

    def bounds(self, coverage: float) -> list[float]:
        """The levels beyond each of which half of the misses lie."""
        lower, upper = (tail.bound(coverage, tails=2) for tail in self.tails)
        most = min(_MOST_TAIL * (1 - coverage) / 2, 0.5)
        return [min(max(-lower - 1e-9, 0.0), most), min(max(upper + 1e-9, 1 - most), 1.0)]

    def levels_for(
        self, coverages: Sequence[float], quantiles: Sequence[float], *, by_spread: bool
    ) -> Levels:
        """For intervals of these coverages, and these quantiles."""
        sides = np.tile([-1, 1], len(coverages))
        plain = np.zeros(len(quantiles))
        if by_spread:
            multiples = sides * np.repeat([self.spreads.bound(each) for each in coverages], 2)
            return Levels(multiples, np.array(quantiles, float), plain)
        ends = [level for each in coverages for level in self.bounds(each)]
        return Levels(np.empty(0), np.array([*ends, *quantiles]), np.r_[sides, plain])

    def with_key_factors(self, rows: Records, describe: Callable[[np.ndarray], Records]) -> Self:
        """Measure what each key is worth: ``describe`` some held-out rows with an unseen one."""
        if not len(keys := self.novelty.keys):
            return self
        count = np.clip(_UNSEEN_QUERIES // len(keys), _FEWEST_UNSEEN, _MOST_UNSEEN)
        rows = rows[:: -(-len(rows) // count)]
        X = np.tile(rows.points, (len(keys), 1, 1))
        X[np.arange(len(keys)), :, keys] = UNKNOWN

        def errors(described: Records) -> np.ndarray:
            sizes = self.size.sizes(self.size.scores(self.size.inputs(described)), described)
            guesses, sizes = (each.reshape(-1, len(rows)) for each in (described.base, sizes))
            return (np.abs(guesses - rows.target) / sizes + _LEAST_ERROR) @ rows.weights

        unseen = replace(describe(np.vstack(list(X))), place=np.tile(rows.place, len(keys)))
        factors = np.maximum(errors(unseen) / errors(rows), _LEAST_KEY_FACTOR)
        return replace(self, novelty=replace(self.novelty, key_factors=factors))

    def values(self, rows: Records, wanted: Levels) -> np.ndarray:
        """The two bounds of each interval, and then the quantiles."""
        parts = []
        for some in spans(len(rows), _ROWS_A_CALL):
            inputs = self.size.inputs(part := rows[some])
            scores = self.size.scores(inputs)
            sizes = self.novelty.widened(self.factor * self.size.sizes(scores, part), part)[:, None]
            found = self.domain.clipped(part.base + sizes * wanted.multiples)
            if len(wanted.levels):
                shares = self.shape.shares(np.column_stack([inputs, scores]))
                errors = sizes * self.shape.bins.quantiles(shares, wanted.levels)
                errors -= wanted.sides * _inward(self.domain, sizes)
                found = np.hstack([found, self.domain.nearest(part.base + errors)])
            parts.append(found)
        return np.vstack(parts)
