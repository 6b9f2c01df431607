"""One query's distribution, with the rows that weigh most in it."""

from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from kfc_dask.arrays.blocks import Records
from kfc_dask.auto.model import AutoModel
from kfc_dask.displays.base import ACCENT, PLAIN, Display
from kfc_dask.evaluation import format_score
from kfc_dask.explain.rows import SHARE, TARGET, nearest_of
from kfc_dask.model.model import Model, unlogged
from kfc_dask.smoother.queries import Queries

_LEVELS = np.linspace(0.01, 0.99, 99)


def _numbers_and_targets(rows: Records, wanted: np.ndarray) -> np.ndarray:
    return np.column_stack([rows.number, rows.target])[np.isin(rows.number, wanted)]


def _neighbors(model: Model, query: Queries, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The targets of one query's nearest rows, and their shares of the weight."""
    if not isinstance(model, AutoModel):
        view = model.distribution().view_of(model.smoother)
        (near,) = nearest_of(view, query, k).gather("predicting")
        return near[:, TARGET], near[:, SHARE]
    rows = model.users_rows(model.calibration.rows)
    found = model.leading_neighborhood().neighbors(query, min(k, len(rows)))
    numbers, shares = found.values.gather("predicting").reshape(2, -1)
    known = dict(np.vstack(rows.per_block(_numbers_and_targets, numbers, stage="explaining")))
    return np.array([known[number] for number in numbers[shares > 0]]), shares[shares > 0]


class DistributionDisplay(Display):
    """A query's cumulative distribution, its prediction, and its neighbours' targets.

    Parameters
    ----------
    levels, quantiles : ndarray
    prediction : float
    targets, shares : ndarray
        The neighbours' targets, and their shares of the weight.
    """

    def __init__(
        self,
        levels: np.ndarray,
        quantiles: np.ndarray,
        prediction: float,
        targets: np.ndarray,
        shares: np.ndarray,
    ) -> None:
        self.levels, self.quantiles, self.prediction = levels, quantiles, prediction
        self.targets, self.shares = targets, shares

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, row: int = 0, *, k: int = 30, ax: Any = None
    ) -> Self:
        """Draw that ``row`` of X, counted from 0, with ``k`` neighbours."""
        if is_classifier(estimator):
            raise ValueError("This picture is for regressors: see predict_proba and explain.")
        model, rows = estimator.fitted_model(), estimator.model_input(X)
        if not 0 <= row < len(rows):
            raise ValueError(f"X has the rows 0 to {len(rows) - 1:,}, and no row {row:,}.")
        queries = model.queries(rows.window(row, row + 1))
        found = model.ranges(queries, levels=_LEVELS.tolist(), with_prediction=True)
        (values,) = found.values.gather("predicting")
        targets, shares = _neighbors(model, queries, k)
        targets = targets if model.log_offset is None else unlogged(targets, model.log_offset)
        return cls(_LEVELS, values[1:], values[0], targets, shares).plot(ax)

    def _draw(self, ax: Any) -> None:
        ax.plot(self.quantiles, self.levels, color=PLAIN, label="distribution")
        ends = np.interp([0.05, 0.95], self.levels, self.quantiles)
        ax.axvspan(*ends, color=PLAIN, alpha=0.1, linewidth=0, label="5% to 95%")
        ax.axvline(
            self.prediction, color=ACCENT, label=f"prediction, {format_score(self.prediction)}"
        )
        sizes = 10 + 140 * self.shares / (self.shares.max(initial=0.0) or 1.0)
        label = f"{len(sizes)} neighbours' targets,\n{self.shares.sum():.0%} of the weight"
        ax.scatter(self.targets, np.full(len(sizes), -0.06), sizes, "gray", alpha=0.5, label=label)
        ax.locator_params(axis="x", nbins=6)
        ax.set(xlabel="target", ylabel="probability of at most that", ylim=(-0.12, 1.03))
        ax.set_title("One query's distribution")
        ax.legend(loc="best", fontsize="small")
