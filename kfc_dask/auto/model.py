"""A fitted Auto model: pool, stack, corrections and link, one after the other."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.labels import decode
from kfc_dask.arrays.layers import Shared
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.corrections import Correction, Estimates, Level
from kfc_dask.auto.folds import column_of
from kfc_dask.auto.keyed import KeyedCorrection
from kfc_dask.auto.metric import MetricCorrection
from kfc_dask.auto.neighborhoods import Neighborhood
from kfc_dask.auto.neighbors import KeyedNeighbors, MetricNeighbors
from kfc_dask.auto.new_classes import NewClasses
from kfc_dask.auto.stack import Stack
from kfc_dask.components.histogram import Domain
from kfc_dask.components.objectives import Objective
from kfc_dask.components.ranked import Ranked, TooFewRows
from kfc_dask.model.frames import around_prediction
from kfc_dask.model.model import Model
from kfc_dask.pool.booster import TreeEncoding
from kfc_dask.schema.columns import Feature
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.smoother.smoother import Deferred
from kfc_dask.state import stored
from kfc_dask.uncertainty.residuals import Levels, Novelty, ResidualDistribution
from kfc_dask.uncertainty.sets import ranked_doubts

_FEWEST_HELD_OUT = 4
# The column of `bagging_ratios` that has all the corrections.
CORRECTED = "corrected"


@stored("feature", "name", "unit")
@dataclass(frozen=True)
class Exposure:
    """The feature that multiplies the mean.

    Every step works on the target per exposure, with the exposure over ``unit`` as a weight.
    """

    feature: int
    name: str
    unit: float = 1.0

    def of(self, X: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        exposures = X[:, self.feature]
        if (wrong := ~(exposures >= 0)).any():
            value = exposures[row := wrong.argmax()]
            raise ValueError(
                f"The exposure {self.name!r} must be zero or more, and in row {numbers[row]} it is "
                f"{'missing' if np.isnan(value) else format(value, 'g')}."
            )
        return exposures

    def applied(self, rates: np.ndarray, X: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return (rates.T * self.of(X, numbers)).T

    def undone(self, rows: Records) -> Records:
        """Calibration rows with the targets and weights that the user gave."""
        exposures = rows.points[:, self.feature]
        weights = rows.weights * self.unit / exposures
        targets = rows.target * exposures
        # A count over its exposure, times that exposure, may miss the count by a last bit.
        is_whole = np.isclose(targets, whole := targets.round(), rtol=1e-15, atol=0.0)
        return replace(rows, target=np.where(is_whole, whole, targets), weight=weights)


@stored("stack", "corrections", "non_negative", "exposure", "new_classes")
@dataclass(frozen=True, eq=False)
class CorrectedStack:
    """From the members' predictions to the answers. ``non_negative`` says that no target was."""

    stack: Stack
    corrections: list[Correction]
    non_negative: bool = False
    exposure: Exposure | None = None
    new_classes: NewClasses | None = None

    @property
    def objective(self) -> Objective:
        return self.stack.objective

    @property
    def level(self) -> Level:
        return next(each for each in self.corrections if isinstance(each, Level))

    @property
    def metrics(self) -> list[MetricCorrection]:
        return [each for each in self.corrections if isinstance(each, MetricCorrection)]

    def optimism(self, rows: int) -> float:
        """How much larger new rows' errors are than those of so many rows that tuned the steps.

        This is the root of Akaike's final prediction error. A member counts twice, for its weight
        and for where its training stopped, and a neighbourhood for its weight, width and prior.
        A learned metric also has a scale for each column.
        """
        neighborhoods = sum(len(correction.described()) for correction in self.corrections)
        members = int(np.count_nonzero(self.stack.weights))
        scales = sum(each.metric.matrix.shape[1] for each in self.metrics)
        tuned = min(1 + 2 * members + 3 * neighborhoods + scales, rows / 3)
        return float(np.sqrt((rows + tuned) / (rows - tuned)))

    def stacked(self, queries: Queries) -> Estimates:
        outputs = self.objective.outputs
        scores = queries.predictions.map(self.stack.scores, like=np.empty((0, outputs)))
        return Estimates(queries, scores, np.zeros(outputs))

    def estimates(self, queries: Queries) -> Estimates:
        estimates = self.stacked(queries)
        for correction in self.corrections:
            estimates = correction.corrected(estimates)
        return estimates

    def means(self, scores: np.ndarray) -> np.ndarray:
        """One column of means per exposure, or the probabilities of the fit's classes."""
        means = self.objective.means(scores)
        return np.maximum(means, 0.0) if self.non_negative else means

    def answers(self, means: np.ndarray, X: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """What users get: with the exposure, or with the classes that came after the fit."""
        if self.new_classes:
            return self.new_classes.probabilities(means, X)
        if means.shape[1] > 1:
            return means
        return self.exposure.applied(means[:, 0], X, numbers) if self.exposure else means[:, 0]

    def predict(self, queries: Queries, like: np.ndarray) -> Answers:
        X, scores = queries.inputs, self.estimates(queries).scores
        last_steps = replace(self, corrections=[])  # those are too large to travel with each task
        values = scores.map(_answers, X, X.positions(), last_steps, like=like, label="answers")
        return Answers.of(values.with_sizes(queries.predictions.sizes))

    def rescaled(self, **scales: Any) -> "CorrectedStack":
        """With another bandwidth under each learned metric."""
        corrections = [
            replace(c, smoother=c.smoother.rescaled(**scales)) if c in self.metrics else c
            for c in self.corrections
        ]
        return replace(self, corrections=corrections)


def _answers(
    scores: np.ndarray, X: np.ndarray, numbers: np.ndarray, steps: CorrectedStack
) -> np.ndarray:
    return steps.answers(steps.means(scores), X, numbers)


def _described_rows(
    X: np.ndarray,
    P: np.ndarray,
    scores: np.ndarray,
    *evidence: np.ndarray,
    steps: CorrectedStack,
    horizon: "Horizon | None",
) -> Records:
    return Records(
        X,
        base=steps.means(scores),
        predictions=P,
        evidence=np.hstack([np.empty((len(X), 0)), *evidence]),
        place=np.zeros(len(X)) if horizon is None else horizon.of(X),
    )


def in_users_units(rows: Records, numbers: np.ndarray, exposure: Exposure | None) -> Records:
    """Described rows whose answers are no longer per exposure."""
    if exposure is None:
        return rows
    sizes = exposure.of(rows.points, numbers)[:, None]
    return replace(rows, base=rows.base * sizes, predictions=rows.predictions * sizes)


def _range_columns(
    rows: Records,
    numbers: np.ndarray,
    distribution: ResidualDistribution,
    *,
    exposure: Exposure | None,
    wanted: Levels,
    intervals: int,
    with_prediction: bool,
) -> np.ndarray:
    rows = in_users_units(rows, numbers, exposure)
    columns = np.hstack([rows.base, distribution.values(rows, wanted)])
    if exposure:  # with no exposure nothing can happen
        columns[rows.points[:, exposure.feature] == 0] = 0.0
    return around_prediction(columns, intervals, with_prediction)


@stored("feature", "latest")
@dataclass(frozen=True)
class Horizon:
    """In time order: the feature that holds the time, and its ``latest`` value among the rows."""

    feature: int
    latest: float

    def of(self, X: np.ndarray) -> np.ndarray:
        return np.maximum(np.nan_to_num(X[:, self.feature] - self.latest), 0.0)


@stored(
    *("pool", "space", "combiner", "classes", "imputer", "bookkeeping", "features"),
    *("calibration_set", "held_out", "horizon", "ordered", "bagging_ratios", "uncertainty"),
)
@dataclass(frozen=True, eq=False, kw_only=True)
class AutoModel(Model):
    """What an Auto estimator leaves in ``model_``. Its rows are those of the coded table.

    Attributes
    ----------
    combiner : CorrectedStack
    features : list of Feature
        The coded table's columns.
    calibration_set : CalibrationSet
        All rows that count. A class is its place in ``class_codes``.
    held_out : Rows
        A sample of those rows as ``described`` gives queries, with their ``target``, ``weight``,
        ``number`` and ``fold``. No step saw a row's own target, or in time order a later one. The
        rows of an update have the answers that they got before it.
    bagging_ratios : DataFrame
        For each member, the stack, and last any corrected stack: the scores of the folds' mean over
        those of one fold's model. Queries are predicted by the mean, and most held-out rows by one
        model.
    uncertainty : Deferred
        What intervals, quantiles and sets have learned from the held-out rows.
    """

    combiner: CorrectedStack
    features: list[Feature]
    calibration_set: CalibrationSet
    held_out: Rows
    horizon: Horizon | None
    ordered: bool
    bagging_ratios: pd.DataFrame
    interval_method: str = "quantile"
    uncertainty: Deferred = field(default_factory=Deferred)

    @property
    def calibration(self) -> CalibrationSet:
        return self.calibration_set

    @property
    def class_codes(self) -> np.ndarray | None:
        """The classes of the fit, and then those of updates in the order of their coming."""
        new = self.combiner.new_classes
        return self.classes if new is None or self.classes is None else self.classes[new.places]

    @property
    def has_rows(self) -> bool:
        return True

    def rescaled(self, **scales: Any) -> CorrectedStack:
        return self.combiner.rescaled(**scales)

    def leading_neighborhood(self, **scales: Any) -> KeyedNeighbors | MetricNeighbors:
        """The first learned metric, or else the one of largest gain, or else all rows alike."""
        steps, rows = self.rescaled(**scales) if scales else self.combiner, self.calibration.rows
        for at, correction in enumerate(steps.corrections):
            if isinstance(correction, MetricCorrection):
                earlier = replace(steps, corrections=steps.corrections[:at])
                return MetricNeighbors(correction, earlier.estimates, rows)
        keyed = [each.summing for each in steps.corrections if isinstance(each, KeyedCorrection)]
        found = [each for summing in keyed for each in summing.neighborhoods]
        best = max(found, key=lambda each: each.gain, default=Neighborhood(key=()))
        return KeyedNeighbors(best, rows, getattr(steps.objective, "classes", 0))

    def users_rows(self, rows: Rows) -> Rows:
        """Calibration rows with the targets and weights that the user gave."""
        return rows.converted(self.combiner.exposure.undone) if self.combiner.exposure else rows

    def targets(self) -> Rows:
        y, codes = column_of(self.users_rows(self.calibration.rows), "target"), self.class_codes
        return y if codes is None else y.map(decode, codes, like=codes[:0])

    def described(self, queries: Queries, estimates: Estimates | None = None) -> Rows:
        """Each query with all that the model knows of it, as ``Records``.

        ``points`` has its features, ``predictions`` the members', ``base`` its ``combiner.means``,
        ``evidence`` a column for each neighbourhood, and ``place`` how far it lies in the future.
        """
        estimates = estimates or self.combiner.estimates(queries)
        columns = [queries.predictions, estimates.scores, *estimates.evidence]
        steps = replace(self.combiner, corrections=[], new_classes=None)
        describe = partial(_described_rows, steps=steps, horizon=self.horizon)
        X = queries.inputs.with_sizes(estimates.scores.sizes)
        return X.map(describe, *columns, like=describe(X.like, *(each.like for each in columns)))

    def distribution(self) -> ResidualDistribution:  # type: ignore[override]
        """Fitted on the held-out rows at its first use, and then kept."""
        return self.uncertainty.get(self._fitted_distribution)

    def _fitted_distribution(self) -> ResidualDistribution:
        rows, exposure = self.held_out.gather("reading the model"), self.combiner.exposure
        if len(rows) < _FEWEST_HELD_OUT:
            raise TooFewRows(f"Intervals need held-out rows, and there are {len(rows)} in all.")
        rows = in_users_units(exposure.undone(rows) if exposure else rows, rows.number, exposure)
        # The horizon stands for the time, since no query's time is like a held-out row's.
        times = [self.horizon.feature] if self.horizon else []
        times += [at for at, each in enumerate(self.features) if self.ordered and each.is_sorted]
        columns = [at for at in range(len(self.features)) if at not in times]
        counts = np.array([self.features[at].categories for at in columns], np.intp)
        keys = [at for at in columns if self.features[at].categories]
        found = self.neighborhoods()["key"]
        names = [self.features[at].name for at in keys]
        keyed_by = np.array([[name in key for name in names] for key in found], float)
        distribution = ResidualDistribution.fitted(
            rows,
            Domain.of(rows.target, rows.weights, has_negative=not self.combiner.non_negative),
            TreeEncoding.of_columns(columns, counts, len(rows)),
            Novelty.of(rows, columns, keys, keyed_by.reshape(len(found), len(keys))),
            self.ordered,
        )
        factor = distribution.factor * self.combiner.optimism(len(rows))
        if len(self.bagging_ratios):
            # Bagging may help the hard rows less than the usual ones, and those set the bounds.
            factor *= float(self.bagging_ratios.iloc[:, -1].filter(["mae", "rmse"]).max())
        return replace(distribution.with_key_factors(rows, self._described_anew), factor=factor)

    def _described_anew(self, X: np.ndarray) -> Records:
        rows = self.described(self.queries(from_memory(X))).gather("calibrating intervals")
        return in_users_units(rows, np.arange(len(X)), self.combiner.exposure)

    def _ranges(
        self,
        queries: Queries,
        coverages: list[float],
        levels: Sequence[float],
        with_prediction: bool,
        by_spread: bool,
    ) -> Answers:
        if not coverages and not levels:
            return Answers.beside([self.combiner.predict(queries, np.empty(0))])
        distribution = self.distribution()
        columns = partial(
            _range_columns,
            exposure=self.combiner.exposure,
            wanted=distribution.levels_for(coverages, levels, by_spread=by_spread),
            intervals=len(coverages),
            with_prediction=with_prediction,
        )
        rows = self.described(queries)
        like = np.empty((0, with_prediction + 2 * len(coverages) + len(levels)))
        shared = Shared(distribution, "distribution")
        values = rows.map(columns, rows.positions(), shared, like=like, label="ranges")
        return Answers.of(values.with_sizes(queries.predictions.sizes))

    def doubts(self, per_class: bool) -> list[Ranked]:
        overall, *by_class = self.uncertainty.get(self._ranked_doubts)
        return by_class if per_class else [overall]

    def _ranked_doubts(self) -> list[Ranked]:
        rows, new = self.held_out.gather("reading the model"), self.combiner.new_classes
        shares, codes = rows.base, rows.target.astype(np.intp)
        if new:
            shares = new.held_out_probabilities(rows)
            codes = new.places[codes]
        factors = self.class_weights()
        doubts, weights = -shares[np.arange(len(rows)), codes], rows.weights / factors[codes]
        return [
            *ranked_doubts(doubts, weights, codes, classes=None),
            *ranked_doubts(doubts, weights, codes, classes=len(factors)),
        ]

    def calibrate(self) -> None:
        with suppress(TooFewRows):
            self.uncertainty.get(
                self._fitted_distribution if self.classes is None else self._ranked_doubts
            )

    def member_answers(self, queries: Queries) -> Rows:
        P, exposure = self.presented(queries), self.combiner.exposure
        return P.map(exposure.applied, queries.inputs, P.positions()) if exposure else P

    def neighborhoods(self) -> pd.DataFrame:
        found = [row for correction in self.combiner.corrections for row in correction.described()]
        return pd.DataFrame(found, columns=["key", "axis", "width", "gain"]).astype(
            {"axis": object, "width": float, "gain": float}
        )
