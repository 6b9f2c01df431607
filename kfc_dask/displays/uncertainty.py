"""Pictures of uncertainty: whether intervals and probabilities hold, and a query's distribution."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import aligned, as_labelled
from kfc_dask.arrays.labels import encode
from kfc_dask.auto.model import AutoModel
from kfc_dask.displays.base import ACCENT, PLAIN, Display
from kfc_dask.evaluation import format_score, score_uncertainty
from kfc_dask.explain.rows import SHARE, TARGET, nearest_of
from kfc_dask.model.model import Model, unlogged
from kfc_dask.smoother.queries import Queries


def _binned(shares: np.ndarray, y: np.ndarray, classes: np.ndarray, bins: int) -> np.ndarray:
    happened = encode(y, classes)[:, None] == np.arange(len(classes))
    first = 1 if len(classes) == 2 else 0  # of two classes, one mirrors the other
    stated, happened = shares[:, first:].ravel(), happened[:, first:].ravel()
    places = np.minimum(stated * bins, bins - 1).astype(np.intp)
    return np.array([np.bincount(places, weights, bins) for weights in (None, stated, happened)])


class ReliabilityDisplay(Display):
    """How often a class is the true one, against the probability stated for it.

    Parameters
    ----------
    prob_pred, prob_true, counts : ndarray
        Each bin's mean probability, observed frequency and size. All classes are pooled; of two,
        the second is shown.
    """

    def __init__(self, prob_pred: np.ndarray, prob_true: np.ndarray, counts: np.ndarray) -> None:
        self.prob_pred, self.prob_true, self.counts = prob_pred, prob_true, counts

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, *, n_bins: int = 10, ax: Any = None
    ) -> Self:
        """Bin all the rows, block by block, and draw."""
        if not is_classifier(estimator):
            raise ValueError("This picture is for classifiers: see PredictionDisplay.")
        X, y = as_labelled(X, y)
        shares = estimator.fitted_model().predict_proba(estimator.model_input(X)).values
        arguments = aligned(y, "y", shares, "X"), estimator.classes_, n_bins
        totals = np.sum(shares.per_block(_binned, *arguments, stage="scoring"), axis=0)
        counts, stated, happened = totals[:, totals[0] > 0]
        return cls(stated / counts, happened / counts, counts).plot(ax)

    def _draw(self, ax: Any) -> None:
        error = np.sqrt(self.prob_true * (1 - self.prob_true) / self.counts)
        ax.plot([0, 1], [0, 1], color=ACCENT, linewidth=1, label="perfectly reliable")
        ax.errorbar(
            self.prob_pred,
            self.prob_true,
            error,
            fmt="o-",
            color=PLAIN,
            label="model, with standard error",
        )
        ax.set(xlabel="stated probability", ylabel="observed frequency", title="Reliability")
        ax.legend()


class CoverageDisplay(Display):
    """The share of test rows inside their interval or set, against the coverage asked for.

    Parameters
    ----------
    scores : DataFrame
        From ``score_uncertainty``.
    """

    def __init__(self, scores: pd.DataFrame) -> None:
        self.scores = scores

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        coverages: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95),
        ax: Any = None,
        **how: Any,
    ) -> Self:
        """Score and draw. Further arguments go to ``score_uncertainty``."""
        return cls(score_uncertainty(estimator, X, y, coverages, **how)).plot(ax)

    def _draw(self, ax: Any) -> None:
        scores = self.scores.sort_index()
        rows = self.scores.attrs.get("rows", np.inf)
        found = scores["coverage"]
        ax.plot([0, 1], [0, 1], color=ACCENT, linewidth=1, label="as asked")
        error = np.sqrt(found * (1 - found) / rows)
        ax.errorbar(scores.index, found, error, fmt="o-", color=PLAIN, label="covered")
        for side, marker in (("below", "v"), ("above", "^")):
            if side in scores:
                ax.plot(
                    scores.index, scores[side], f"{marker}:", color="gray", label=f"missed {side}"
                )
        kind = "intervals" if "width" in scores else "sets"
        ax.set(
            xlabel="nominal coverage", ylabel="share of the test rows", title=f"Coverage of {kind}"
        )
        ax.legend(loc="upper left")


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
        model = estimator.fitted_model()
        rows = estimator.model_input(X)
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
