"""An Auto model's quantiles: its prediction, plus a size times a shape of held-out errors.

Rows are ``Records`` in the user's units: the coded features as ``points``, the answer as ``base``,
the members' ``predictions``, each neighbourhood's ``evidence``, and as ``place`` the horizon.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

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


@stored("encoding", "boosters", "usual", "growth")
@dataclass(frozen=True, eq=False)
class ErrorSize:
    """The mean absolute error that a query can expect.

    It is ``usual`` times the ``boosters``' geometric mean, times 1 + ``growth`` x the horizon.
    """

    encoding: TreeEncoding
    boosters: list[Booster]
    usual: float
    growth: float

    def inputs(self, rows: Records) -> np.ndarray:
        gaps = rows.predictions - rows.base
        derived = [rows.base, gaps.std(axis=1), gaps.mean(axis=1), rows.evidence]
        # In single precision, so that the rounding of a sum does not decide a split.
        scaled = np.column_stack(derived)
        scaled[:, :3] /= self.usual
        return np.hstack([self.encoding(rows.points), scaled.astype(np.float32)])

    def sizes(self, scores: np.ndarray, rows: Records) -> np.ndarray:
        return self.usual * np.exp(scores) * (1 + self.growth * rows.place)

    def scores(self, inputs: np.ndarray) -> np.ndarray:
        totals = sum((each.scores(inputs)[:, 0] for each in self.boosters), np.zeros(len(inputs)))
        return totals / max(len(self.boosters), 1)


def _growth(rows: Records, errors: np.ndarray) -> float:
    """The slope of the errors' size along the horizon, by Laplace likelihood."""
    if not (longest := rows.place.max()):
        return 0.0

    def misfit(growth: float) -> float:
        factors = 1 + growth * rows.place
        usual = np.average(errors / factors, weights=rows.weight)
        return float(np.log(usual) + np.average(np.log(factors), weights=rows.weight))

    return float(min(_GROWTHS / longest, key=misfit))


def _fitted_size(rows: Records, encoding: TreeEncoding) -> tuple[ErrorSize, np.ndarray]:
    """Also gives each row's score by the booster that did not learn from it."""
    errors = np.abs(rows.target - rows.base[:, 0])
    errors = errors + (_LEAST_ERROR * errors.mean() or 1e-12 * (np.abs(rows.target).max() or 1.0))
    growth = _growth(rows, errors)
    errors = errors / (1 + growth * rows.place)
    size = ErrorSize(encoding, [], float(np.average(errors, weights=rows.weight)), growth)
    scores, boosters = np.zeros(len(rows)), []
    if len(rows) < _FEWEST_BOOSTED_ROWS:
        return size, scores
    table = Records(size.inputs(rows), errors / size.usual, weight=rows.weight)
    boosting = Boosting(Gamma(), encoding.categorical, 0, 1, _TREES)
    for fold in np.unique(rows.fold):
        own = rows.fold == fold
        boosters.append(boosting.fit(table[~own], table[own]))
        scores[own] = boosters[-1].scores(table.points[own])[:, 0]
    return replace(size, boosters=boosters), scores


def _folds_of(rows: Records) -> np.ndarray:
    """The members' own folds keep groups and periods together, so they serve where they can."""
    folds = np.unique(rows.fold, return_inverse=True)[1] % _FOLDS
    if np.bincount(folds).max() > 0.8 * len(rows):
        folds = np.arange(len(rows)) % _FOLDS
    return folds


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
        cls, rows: Records, domain: Domain, encoding: TreeEncoding, novelty: Novelty
    ) -> Self:
        """Every row is judged by boosters and trees that did not learn from its fold."""
        rows = replace(rows, fold=_folds_of(rows), weight=rows.weights / rows.weights.mean())
        size, scores = _fitted_size(rows, encoding)
        sizes, guesses = size.sizes(scores, rows), rows.base[:, 0]
        inputs = np.column_stack([size.inputs(rows), scores])
        plain_errors = (rows.target - guesses) / sizes
        # A row on a floor or cap counts as beyond it, and so stays there under another prediction.
        errors = plain_errors + domain.side(rows.target)
        shape = ShapeForest.fitted(inputs, errors, rows.weight, rows.fold)
        shape = shape.tuned(inputs, errors, rows.weight * sizes, rows.fold)

        low, high = ((end - guesses) / sizes for end in domain.span(rows.target))
        below, at_most = np.empty((2, len(rows)))
        for some in spans(len(rows), _ROWS_A_CALL):
            shares = shape.shares(inputs[some], rows.fold[some], rows.fold.max() + 1)
            below[some] = shape.bins.share_below(shares, low[some], or_at=False)
            at_most[some] = shape.bins.share_below(shares, high[some], or_at=True)
        # An interval holds the prediction, so a row can only be missed on its own side of that.
        below[plain_errors <= 0], at_most[plain_errors >= 0] = 0.0, 1.0
        tails = [Ranked.of(-at_most, rows.weight), Ranked.of(below, rows.weight)]
        return cls(
            domain, size, shape, novelty, tails, Ranked.of(np.abs(plain_errors), rows.weight)
        )

    def bounds(self, coverage: float) -> list[float]:
        """The levels beyond each of which half of the misses lie."""
        lower, upper = (tail.bound(coverage, tails=2) for tail in self.tails)
        most = min(_MOST_TAIL * (1 - coverage) / 2, 0.5)
        return [min(max(-lower - 1e-9, 0.0), most), min(max(upper + 1e-9, 1 - most), 1.0)]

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

        unseen = replace(describe(np.vstack(X)), place=np.tile(rows.place, len(keys)))
        factors = np.maximum(errors(unseen) / errors(rows), _LEAST_KEY_FACTOR)
        return replace(self, novelty=replace(self.novelty, key_factors=factors))

    def values(self, rows: Records, multiples: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """The prediction plus each of ``multiples`` times the size, and then the quantiles."""
        found = np.empty((len(rows), len(multiples) + len(levels)))
        for some in spans(len(rows), _ROWS_A_CALL):
            inputs = self.size.inputs(part := rows[some])
            scores = self.size.scores(inputs)
            sizes = self.novelty.widened(self.factor * self.size.sizes(scores, part), part)[:, None]
            found[some, : len(multiples)] = self.domain.clipped(part.base + sizes * multiples)
            if len(levels):
                shares = self.shape.shares(np.column_stack([inputs, scores]))
                errors = self.shape.bins.quantiles(shares, levels)
                found[some, len(multiples) :] = self.domain.nearest(part.base + sizes * errors)
        return found
