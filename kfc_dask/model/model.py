"""A fitted model: a pool that makes P, and a combiner that turns P into answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import dask.array as da
import numpy as np

from kfc_dask.arrays.inputs import aligned, as_table, column_names
from kfc_dask.arrays.labels import decode, encode, most_likely
from kfc_dask.arrays.numbers import checked_finite
from kfc_dask.arrays.plan import ChunkSettings
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.losses import Loss
from kfc_dask.components.ranked import Ranked, TooFewRows, check_coverage
from kfc_dask.components.registry import look_up
from kfc_dask.model.frames import Wanted, around_prediction, class_columns
from kfc_dask.model.imputers import Imputer, LinearImputer, is_blank
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.calibration import CalibrationSet, RowBookkeeping
from kfc_dask.smoother.embedding import InputSpace, Space
from kfc_dask.smoother.queries import Answers, Queries, Result
from kfc_dask.smoother.smoother import Smoother
from kfc_dask.state import stored
from kfc_dask.tuning.search import Search
from kfc_dask.tuning.validation import RefitComparison
from kfc_dask.uncertainty.distribution import Distribution, check_quantiles
from kfc_dask.uncertainty.distribution_fit import distribution_of
from kfc_dask.uncertainty.sets import doubts_of, least_probabilities, sets_of

# Calibrating sums over all rows, so that beyond this many a save leaves it to the first request.
_MOST_ROWS_CALIBRATED_AT_SAVE = 1_000_000


def unlogged(values: np.ndarray, offset: float) -> np.ndarray:
    return np.maximum(np.exp(values) - offset, 0.0)


class Combiner(Protocol):
    def predict(self, queries: Queries, like: np.ndarray) -> Answers:
        """A number for each query, or its class shares, as the empty block ``like`` shows."""


class Neighbors(Protocol):
    """Which calibration rows are near a query, as a ``Smoother`` tells it."""

    def support(self, queries: Queries) -> Answers: ...

    def neighbors(self, queries: Queries, k: int) -> Answers: ...

    def distances(self, queries: Queries, chunks: Any, space: str | None = None) -> da.Array: ...

    def kernel_weights(self, queries: Queries, chunks: Any) -> da.Array: ...


@stored("names", "search", "loss", "why_exact")
@dataclass(frozen=True)
class Tuning:
    """What was tried for the parameters ``names``, and why a wanted tree is not used."""

    names: list[str]
    search: Search
    loss: Loss
    why_exact: str | None = None


@stored(
    "pool",
    "space",
    "combiner",
    "classes",
    "tuning",
    "numeric",
    "needs_P",
    "P_names",
    "imputer",
    "bookkeeping",
    "interval_method",
)
@dataclass(frozen=True, eq=False)
class Model:
    """What ``fit`` leaves in ``model_``. Each result is a method from rows to rows.

    Without a pool X is P itself, unless the model ``needs_P`` beside X. A ``numeric`` model takes
    finite numbers alone. An ``imputer`` fills gaps in P, and ``bookkeeping`` serves updates.
    """

    pool: Pool | None
    space: Space
    combiner: Combiner
    classes: np.ndarray | None = None
    tuning: Tuning | None = None
    numeric: bool = False
    needs_P: bool = False
    P_names: list[str] | None = None
    imputer: Imputer | None = None
    bookkeeping: RowBookkeeping | None = None
    interval_method: str = "spread"
    # These belong to this process, and are not saved.
    chunks: ChunkSettings = field(default_factory=ChunkSettings)
    lazy_views: bool = True
    store_path: str | None = None
    # The model was fitted on log(y + log_offset), and answers in the units of y.
    log_offset: float | None = None

    @property
    def smoother(self) -> Smoother:
        if not isinstance(self.combiner, Smoother):
            raise ValueError("This model combines its predictions without calibration rows.")
        return self.combiner

    @property
    def has_rows(self) -> bool:
        """Whether the answers are sums over calibration rows."""
        return isinstance(self.combiner, Smoother)

    @property
    def calibration(self) -> CalibrationSet:
        return self.smoother.calibration

    def users_rows(self, rows: Rows) -> Rows:
        """Calibration rows with the targets and weights that the user gave."""
        return rows

    def targets(self) -> Rows:
        """The calibration rows' targets, as the user gave them."""
        y, classes = self.calibration.column("target"), self.classes
        return y if classes is None else y.map(decode, classes, like=classes[:0])

    def rescaled(self, **scales: Any) -> Combiner:
        """The combiner with other scales than the fitted ones."""
        return self.smoother.rescaled(**scales)

    def leading_neighborhood(self, **scales: Any) -> Neighbors:
        """The one that ``support``, ``neighbors`` and the two matrices describe."""
        return self.smoother.rescaled(**scales)

    def with_refit_comparison(self, comparison: RefitComparison | None) -> "Model":
        holdout = replace(self.smoother.holdout, comparison=comparison)
        return replace(self, combiner=replace(self.smoother, holdout=holdout))

    def with_chunks(self, **sizes: Any) -> "Model":
        return replace(self, chunks=self.chunks._replace(**sizes))

    def result_named(self, name: object) -> Callable[..., Result]:
        """The method that a user named, as a function of a model and rows."""
        methods: list[Callable[..., Result]] = [Model.predict, Model.prediction_space]
        methods += [Model.predict_frame]
        methods += [Model.predict_proba] * (self.classes is not None)
        if self.has_rows:
            methods += [Model.support, Model.neighbors, Model.distances, Model.kernel_weights]
            regression: list[Any] = [Model.predict_interval, Model.predict_quantiles]
            methods += regression if self.classes is None else [Model.predict_set]
        return look_up("method", {method.__name__: method for method in methods}, name)

    def queries(self, X: Rows, pred_X: Any = None) -> Queries:
        if self.chunks.query != "auto":
            X = X.recut(self.chunks.query)
        if not (self.pool or self.needs_P or pred_X is not None):
            P, blank = self._filled(X)
            P = checked_finite(P, "X") if self.numeric else P
            return Queries(P, P, None, self.chunks, blank)
        if self.numeric:  # before a base estimator complains without naming the column
            X = checked_finite(X, "X")
        if pred_X is not None:
            pool, P = None, self._given_predictions(X, pred_X)
        elif pool := self.pool:
            P = pool.predict(X, self.chunks.query, self.space.like.dtype)
        else:
            raise ValueError(
                "This model was fitted with pred_features and has no base estimators: "
                "pass the queries' predictions as pred_X."
            )
        P, blank = self._filled(P)
        return Queries(X, P, pool, self.chunks, blank)

    def _filled(self, P: Rows) -> tuple[Rows, Rows | None]:
        if self.imputer is None:
            return P, None
        filled = P.map(self.imputer.__call__, like=self.imputer(P.like), label="impute")
        return filled, P.map(is_blank, like=np.empty(0, bool))

    def _given_predictions(self, X: Rows, pred_X: Any) -> Rows:
        if not self.smoother.embedding.inputs:
            raise TypeError("pred_X is for MixCOBRA, which has an input space beside P.")
        P = as_table(pred_X, "pred_X")
        width = len(self.space.labels)
        if P.width != width:
            raise ValueError(f"pred_X has {P.width} columns, but the model was fitted on {width}.")
        if self.P_names and column_names(P) not in (None, self.P_names):
            raise ValueError(
                f"pred_X has the columns {column_names(P)}, but fit saw {self.P_names}."
            )
        return aligned(P, "pred_X", X, "X")

    def combine(self, queries: Queries, **scales: Any) -> Answers:
        """Predictions, or for a classifier its class shares."""
        like = np.empty(0 if self.classes is None else (0, len(self.classes)))
        combiner = self.rescaled(**scales) if scales else self.combiner
        return self._in_own_units(combiner.predict(queries, like))

    def _in_own_units(self, answers: Answers) -> Answers:
        if self.log_offset is None:
            return answers
        return replace(answers, values=answers.values.map(unlogged, self.log_offset))

    def distribution(self) -> Distribution:
        return distribution_of(self.smoother, self.chunks.calibration)

    def ranges(
        self,
        queries: Queries,
        coverages: Sequence[float] = (),
        levels: Sequence[float] = (),
        with_prediction: bool = False,
        method: str | None = None,
    ) -> Answers:
        """Any prediction, then the two bounds of each coverage, then the quantiles."""
        method = self.interval_method if method is None else method
        by_spread = look_up("interval method", {"spread": True, "quantile": False}, method)
        checked = list(map(check_coverage, coverages))
        found = self._ranges(queries, checked, levels, with_prediction, by_spread)
        return self._in_own_units(found)

    def _ranges(
        self,
        queries: Queries,
        coverages: list[float],
        levels: Sequence[float],
        with_prediction: bool,
        by_spread: bool,
    ) -> Answers:
        needs_prediction, parts = with_prediction or bool(coverages), []
        if coverages and by_spread:
            unknown = self.imputer.variance if isinstance(self.imputer, LinearImputer) else 0.0
            parts.append(self.smoother.interval(queries, coverages, unknown))
        elif needs_prediction:
            parts.append(self.combiner.predict(queries, np.empty(0)))
            ends = [at for each in coverages for at in self.distribution().bounds(each)]
            levels = [*ends, *levels]
        if levels:
            parts.append(self.distribution().answers(self.smoother, queries, np.array(levels)))
        found = Answers.beside(parts)
        if not coverages:
            return found
        chunk = self.chunks.calibration
        known = self.smoother.calibrated_spread(chunk) if by_spread else self.distribution().domain
        finish = partial(
            around_prediction,
            intervals=len(coverages),
            with_prediction=with_prediction,
            limits=(known.floor, known.cap),
        )
        return replace(found, values=found.values.map(finish, like=finish(found.values.like)))

    def class_weights(self) -> np.ndarray:
        """The factor that ``class_weight`` put on the rows of each of ``classes``."""
        assert self.classes is not None
        factors, kept = np.ones(len(self.classes)), self.bookkeeping
        if kept and kept.classes is not None and kept.class_weights is not None:
            factors[encode(kept.classes, self.classes).astype(np.intp)] = kept.class_weights
        return factors

    def doubts(self, per_class: bool) -> list[Ranked]:
        """What sets are calibrated on."""
        return doubts_of(self.smoother, self.class_weights(), per_class, self.chunks.calibration)

    def least_probabilities(self, coverage: float, per_class: bool) -> np.ndarray:
        coverage = check_coverage(coverage)
        return least_probabilities(self.doubts(bool(per_class)), coverage, bool(per_class))

    def calibrate(self) -> None:
        """Make now what the default intervals or sets would make at their first use."""
        if not self.has_rows or len(self.calibration) > _MOST_ROWS_CALIBRATED_AT_SAVE:
            return
        with suppress(TooFewRows):
            if self.classes is not None:
                self.doubts(per_class=True)
            elif self.interval_method == "spread":
                self.smoother.calibrated_spread(self.chunks.calibration)
            else:
                self.distribution()

    def member_names(self, given: Sequence[str] = ()) -> list[str]:
        """The pool's, or else those that the columns of P were ``given``."""
        if self.pool:
            return list(self.pool.members)
        width = len(self.space.labels)
        names = self.P_names or list(given)
        return names if len(names) == width else [f"column {i}" for i in range(width)]

    def presented(self, queries: Queries) -> Rows:
        """P as users see it: checked, unscaled, and of the labels' own type."""
        P = queries.predictions
        P = P.map(self.space.unscaled, P.positions(), like=self.space.like)
        return P if isinstance(self.space, InputSpace) else self._in_own_units(Answers.of(P)).values

    def member_answers(self, queries: Queries) -> Rows:
        """What each member alone would answer."""
        return self.presented(queries)

    # Results.

    def predict(self, X: Rows, pred_X: Any = None, **scales: Any) -> Answers:
        answers = self.combine(self.queries(X, pred_X), **scales)
        if self.classes is None:
            return answers
        labels = answers.values.map(most_likely, self.classes, like=self.classes[:0])
        return replace(answers, values=labels)

    def predict_proba(self, X: Rows, pred_X: Any = None, **scales: Any) -> Answers:
        return self.combine(self.queries(X, pred_X), **scales)

    def predict_interval(
        self,
        X: Rows,
        coverage: float = 0.9,
        with_prediction: bool = False,
        pred_X: Any = None,
        interval_method: str | None = None,
        **scales: Any,
    ) -> Answers:
        if scales:
            raise ValueError("Intervals are calibrated for the fitted parameters, and no others.")
        return self.ranges(
            self.queries(X, pred_X), [coverage], (), with_prediction, interval_method
        )

    def predict_quantiles(self, X: Rows, quantiles: Any = (), pred_X: Any = None) -> Answers:
        levels = check_quantiles(quantiles).tolist()
        return self.ranges(self.queries(X, pred_X), levels=levels)

    def predict_set(self, X: Rows, coverage: float = 0.9, per_class: bool = True) -> Answers:
        least = self.least_probabilities(coverage, per_class)
        shares = self.predict_proba(X)
        like = shares.values.like.astype(bool)
        return replace(shares, values=shares.values.map(sets_of, least, like=like))

    def frame_columns(self, **wanted: Any) -> list[str]:
        """The names of the columns of ``predict_frame``."""
        return Wanted(**wanted).names(self.classes, self.has_rows)

    def predict_frame(self, X: Rows, pred_X: Any = None, **columns: Any) -> Answers:
        """Several results from one pass of the pool. A class is its place in ``classes``."""
        width = len(self.frame_columns(**columns))
        wanted = Wanted(**columns)
        queries = self.queries(X, pred_X)
        if self.classes is None:
            coverages = [] if wanted.interval is None else [wanted.interval]
            first = self.ranges(queries, coverages, wanted.levels, True, wanted.interval_method)
        else:
            sets, like = wanted.sets, np.empty((0, width - bool(wanted.support)))
            least = None if sets is None else self.least_probabilities(sets, wanted.per_class)
            first = self.combine(queries)
            first = replace(
                first, values=first.values.map(class_columns, wanted.proba, least, like=like)
            )
        return Answers.beside(
            [first, self.leading_neighborhood().support(queries)] if wanted.support else [first]
        )

    def support(self, X: Rows, pred_X: Any = None, **scales: Any) -> Answers:
        return self.leading_neighborhood(**scales).support(self.queries(X, pred_X))

    def neighbors(self, X: Rows, k: int = 10, pred_X: Any = None, **scales: Any) -> Answers:
        return self.leading_neighborhood(**scales).neighbors(self.queries(X, pred_X), k)

    def prediction_space(self, X: Rows) -> Answers:
        if self.needs_P:
            raise ValueError("This model was fitted with pred_features: it predicts no P itself.")
        return Answers.of(self.presented(self.queries(X)))

    def distances(
        self, X: Rows, chunks: Any = "auto", pred_X: Any = None, space: str | None = None
    ) -> da.Array:
        return self.leading_neighborhood().distances(self.queries(X, pred_X), chunks, space)

    def kernel_weights(
        self, X: Rows, chunks: Any = "auto", pred_X: Any = None, **scales: Any
    ) -> da.Array:
        return self.leading_neighborhood(**scales).kernel_weights(self.queries(X, pred_X), chunks)
