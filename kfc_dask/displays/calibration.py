"""Whether probabilities, intervals and sets can be taken at their word."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kfc_dask.arrays.inputs import aligned, as_labelled
from kfc_dask.arrays.labels import encode
from kfc_dask.displays.base import ACCENT, PLAIN, Display
from kfc_dask.evaluation import score_uncertainty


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
        scores, rows = self.scores.sort_index(), self.scores.attrs.get("rows", np.inf)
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
