"""A fitted Auto model: pool, stack, corrections and link, one after the other."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.labels import decode
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.corrections import Correction, Estimates, Level
from kfc_dask.auto.folds import column_of
from kfc_dask.auto.metric import MetricCorrection
from kfc_dask.auto.new_classes import NewClasses
from kfc_dask.auto.stack import Stack
from kfc_dask.components.objectives import Objective
from kfc_dask.model.model import Model
from kfc_dask.schema.columns import Feature
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.queries import Answers, Queries
from kfc_dask.smoother.smoother import Deferred
from kfc_dask.state import stored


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
        return replace(rows, target=rows.target * exposures, weight=weights)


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
    means = steps.means(scores)
    if steps.new_classes:
        return steps.new_classes.probabilities(means, X)
    if means.shape[1] > 1:
        return means
    return steps.exposure.applied(means[:, 0], X, numbers) if steps.exposure else means[:, 0]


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
        For each member and the stack, the scores of the folds' mean over those of one fold's
        model. Queries are predicted by the mean, and most held-out rows by one model.
    uncertainty : Deferred
        What intervals, quantiles and sets have learned from the held-out rows.
    """

    combiner: CorrectedStack
    checksums: list[float] = field(default_factory=list)
    features: list[Feature]
    calibration_set: CalibrationSet
    held_out: Rows
    horizon: Horizon | None
    ordered: bool
    bagging_ratios: pd.DataFrame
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

    def member_answers(self, queries: Queries) -> Rows:
        P, exposure = self.presented(queries), self.combiner.exposure
        return P.map(exposure.applied, queries.inputs, P.positions()) if exposure else P

    def neighborhoods(self) -> pd.DataFrame:
        found = [row for correction in self.combiner.corrections for row in correction.described()]
        return pd.DataFrame(found, columns=["key", "axis", "width", "gain"]).astype(
            {"axis": object, "width": float, "gain": float}
        )
