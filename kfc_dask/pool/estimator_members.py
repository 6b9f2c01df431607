"""scikit-learn estimators as members of the Auto estimators: the user's own, and a linear model."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from kfc_dask.components.objectives import LogLoss, Objective, SquaredError, Tweedie
from kfc_dask.pool.bagging import CodedTable, Encoding, FoldTask
from kfc_dask.pool.members import member_columns
from kfc_dask.pool.specs import last_step, row_budget
from kfc_dask.pool.training import Sample, fit_one
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.state import stored

_BOOSTERS = ("lightgbm", "xgboost", "catboost", "sklearn.ensemble._hist_gradient_boosting")
# The most that scikit-learn's booster takes.
_MOST_FRAME_CATEGORIES = 255
_LINEAR_CELLS = 4_000_000


@stored("name", "estimator", "classes")
@dataclass(frozen=True, eq=False)
class EstimatorModel:
    """A fitted estimator as a function to its columns of P."""

    name: str
    estimator: Any
    classes: np.ndarray | None

    def __call__(self, X: Any) -> np.ndarray:
        return member_columns(self.name, self.estimator, X, self.classes)


@stored("columns", "sizes")
@dataclass(frozen=True, eq=False)
class FrameEncoding:
    """Some ``columns`` with pandas categories, as other people's boosters take them.

    ``sizes`` has each one's number of categories, of which the last stands for all others, or 0.
    """

    columns: np.ndarray
    sizes: np.ndarray

    def __call__(self, X: np.ndarray) -> pd.DataFrame:
        frame = {}
        for at, (values, size) in enumerate(zip(X[:, self.columns].T, self.sizes, strict=True)):
            if size := min(size, _MOST_FRAME_CATEGORIES):
                codes = np.minimum(np.nan_to_num(values, nan=-1), size - 1).astype(np.intp)
                values = pd.Categorical.from_codes(codes, range(size))
            frame[f"x{at}"] = values
        return pd.DataFrame(frame)


@dataclass(frozen=True, eq=False)
class EstimatorMember:
    """Boosters get categories and missing values as they are, and the others dense numbers."""

    name: str
    estimator: Any
    classes: np.ndarray | None

    def encoding(self, table: CodedTable) -> Encoding:
        is_alone = last_step(self.estimator) is self.estimator
        if not (is_alone and type(self.estimator).__module__.startswith(_BOOSTERS)):
            return table.dense(with_times=True)
        counts = np.array([table.features[at].categories for at in table.usable])
        return FrameEncoding(np.array(table.usable), counts + (counts > 0))

    def budget(self, table: CodedTable) -> int:
        width = self.encoding(table)(table.sample[:1]).shape[1]
        return row_budget(self.estimator, "auto", table.rows, width)

    def fit(self, task: FoldTask) -> Any:
        rows = task.train.gathered()
        y = rows.target if self.classes is None else self.classes[rows.target.astype(np.intp)]
        sample = Sample(task.encoding(rows.points), y, rows.key, rows.weight)
        fitted, _ = fit_one(self.name, self.estimator, len(rows), sample)
        return EstimatorModel(self.name, fitted, self.classes)


@stored("coefficients", "intercepts", "objective")
@dataclass(frozen=True, eq=False)
class LinearModel:
    """The scores X @ ``coefficients`` + ``intercepts``, through the objective's link."""

    coefficients: np.ndarray
    intercepts: np.ndarray
    objective: Objective

    def __call__(self, X: np.ndarray) -> np.ndarray:
        return self.objective.means(X @ self.coefficients + self.intercepts)


class LinearMember(EstimatorMember):
    """A linear model that is kept as its coefficients, so that it is saved as plain data.

    It is the one member that can follow a trend beyond the rows of the fit.
    """

    def encoding(self, table: CodedTable) -> DenseEncoding:
        return table.dense(with_times=True)

    def budget(self, table: CodedTable) -> int:
        return max(_LINEAR_CELLS // (len(self.encoding(table).names) * table.outputs), 10_000)

    def fit(self, task: FoldTask) -> LinearModel:
        # It is one voice among several, and nearly converged is enough.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = super().fit(task).estimator
        if isinstance(task.objective, LogLoss):
            return self._for_all_classes(fitted, task)
        if isinstance(task.objective, Tweedie):
            intercept = fitted.intercept_ - np.log(task.objective.unit)
            return LinearModel(fitted.coef_[:, None], np.array([intercept]), task.objective)
        return LinearModel(fitted.coef_[:, None], np.array([fitted.intercept_]), SquaredError())

    def _for_all_classes(self, fitted: Any, task: FoldTask) -> LinearModel:
        """A class that the fold lacked gets next to no probability."""
        assert self.classes is not None
        width = task.encoding(task.train.first(1).points).shape[1]
        table = np.zeros((width + 1, len(self.classes)))
        table[-1] = np.where(np.isin(self.classes, fitted.classes_), 0.0, -30.0)
        if hasattr(fitted, "coef_"):  # a single class has none, and two share one row
            places = np.searchsorted(self.classes, fitted.classes_[-len(fitted.coef_) :])
            table[:, places] = np.vstack([fitted.coef_.T, fitted.intercept_])
        table = np.diff(table) if len(self.classes) == 2 else table
        return LinearModel(table[:-1], table[-1], task.objective)
