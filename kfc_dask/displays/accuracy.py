"""How right a model is on test rows."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kfc_dask.arrays.inputs import as_labelled
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.displays.base import ACCENT, PLAIN, Display, label_rows
from kfc_dask.evaluation import compare_with_base_models, format_score


class PredictionDisplay(Display):
    """A regressor's predictions against the actual values.

    Parameters
    ----------
    y_true, y_pred : ndarray
    """

    def __init__(self, y_true: np.ndarray, y_pred: np.ndarray) -> None:
        self.y_true, self.y_pred = y_true, y_pred

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, *, subsample: int = 3000, ax: Any = None
    ) -> Self:
        """Draw a uniform sample of at most ``subsample`` rows; only those are predicted."""
        if is_classifier(estimator):
            raise ValueError("This picture is for regressors: see ReliabilityDisplay.")
        X, y = as_labelled(X, y)
        X, y = (sample_of(rows, subsample, 0, "picture").gather("sampling") for rows in (X, y))
        return cls(y, estimator.predict(X)).plot(ax)

    def _draw(self, ax: Any) -> None:
        ax.scatter(self.y_true, self.y_pred, 7, PLAIN, alpha=0.4, linewidths=0)
        ax.locator_params(nbins=6)
        ax.axline((np.mean(self.y_true),) * 2, slope=1, color=ACCENT, linewidth=1)
        ax.set(
            xlabel="actual", ylabel="predicted", title=f"Predictions for {len(self.y_true):,} rows"
        )


class BaseModelsDisplay(Display):
    """The base models' RMSE or Brier score beside the aggregate's.

    Parameters
    ----------
    scores : DataFrame
        From ``compare_with_base_models``.
    """

    def __init__(self, scores: pd.DataFrame) -> None:
        self.scores = scores

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, y: Any, *, ax: Any = None) -> Self:
        """Score all the rows, and draw."""
        return cls(compare_with_base_models(estimator, X, y)).plot(ax)

    def _draw(self, ax: Any) -> None:
        measure, label = ("rmse", "RMSE") if "rmse" in self.scores else ("brier", "Brier score")
        places = range(len(self.scores))
        colors = [PLAIN] * (len(self.scores) - 1) + [ACCENT]
        ax.bar_label(
            ax.barh(places, self.scores[measure], color=colors), fmt=format_score, padding=3
        )
        label_rows(ax, self.scores.index)
        ax.margins(x=0.25)
        ax.set(xlabel=f"{label} (lower is better)", title="Base models and the aggregate")
