"""Which columns a learned metric uses."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from kfc_dask.displays.base import PLAIN, Display, label_rows
from kfc_dask.evaluation import format_score


class MetricDisplay(Display):
    """How far one standard deviation of each column moves a row, in units of the kernel.

    Parameters
    ----------
    metric : DataFrame
        An estimator's ``metric_``.
    most : int, default=15
        The columns that are shown, largest first.

    Attributes
    ----------
    lengths : Series
        The length of each column of the metric, largest first.
    """

    def __init__(self, metric: pd.DataFrame, most: int = 15) -> None:
        self.lengths = np.sqrt((metric**2).sum()).sort_values(ascending=False, kind="stable")
        self.most = most

    @staticmethod
    def suits(estimator: Any) -> bool:
        """Whether the estimator learned a metric."""
        return getattr(estimator, "metric_kind_", "fixed") in ("diagonal", "full")

    @classmethod
    def from_estimator(cls, estimator: Any, *, most: int = 15, ax: Any = None) -> Self:
        """Draw a fitted estimator's metric."""
        check_is_fitted(estimator)
        if not cls.suits(estimator):
            raise ValueError("This model has no learned metric to draw: see metric_kind_.")
        return cls(estimator.metric_, most).plot(ax)

    def _draw(self, ax: Any) -> None:
        shown = self.lengths[self.lengths > 0][: self.most]
        places = range(len(shown))
        ax.bar_label(ax.barh(places, shown, color=PLAIN, log=True), fmt=format_score, padding=3)
        label_rows(ax, shown.index)
        ax.set_xlim(shown.min() / 2, shown.max() * (3 + (shown.max() / shown.min()) ** 0.2))
        ax.set(xlabel="distance for one standard deviation", title="What the metric uses")
