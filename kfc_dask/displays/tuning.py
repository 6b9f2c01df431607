"""What tuning found: the scores of the bandwidths, and the columns of a learned metric."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from kfc_dask.displays.base import ACCENT, PLAIN, Display, label_rows
from kfc_dask.evaluation import format_score


class TuningDisplay(Display):
    """The cross-validated score against the bandwidth, or as a map over (alpha, beta).

    Parameters
    ----------
    history : DataFrame
        ``optimization_outputs_["history"]``.
    chosen : tuple of float
        The fitted parameters.
    """

    def __init__(self, history: pd.DataFrame, chosen: tuple[float, ...]) -> None:
        self.history, self.chosen = history, chosen

    @staticmethod
    def suits(estimator: Any) -> bool:
        """Whether the estimator, or KFC's combiner, has tuned anything."""
        outputs = getattr(getattr(estimator, "cstep_", estimator), "optimization_outputs_", {})
        return outputs.get("evaluations", 0) > 0 and outputs["method"] != "metric"

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw a fitted estimator's tuning."""
        check_is_fitted(estimator)
        if not cls.suits(estimator):
            raise ValueError("This model tuned nothing, so there are no scores to draw.")
        tuned = getattr(estimator, "cstep_", estimator)
        return cls(tuned.optimization_outputs_["history"], tuned.adapter_.scales).plot(ax)

    def _draw(self, ax: Any) -> None:
        if len(self.chosen) == 1:
            self._curve(ax)
        else:
            self._map(ax)
        ax.set_title("Tuning")
        ax.legend()

    def _curve(self, ax: Any) -> None:
        tried = self.history.sort_values("bandwidth")
        ax.semilogx(tried["bandwidth"], tried["score"], ".-", color=PLAIN)
        ax.axvline(self.chosen[0], color=ACCENT, label=f"h = {self.chosen[0]:.3g}")
        best, worst = tried["score"].min(), tried["score"].max()
        if worst > 2 * best > 0:  # the valley is what matters
            ax.set_ylim(0.95 * best, 2 * best)
        ax.set(xlabel="bandwidth (larger is narrower)", ylabel="cross-validated score")

    def _map(self, ax: Any) -> None:
        tried = self.history.sort_values("score", ascending=False)
        excess = 100 * (tried["score"] / max(tried["score"].min(), 1e-300) - 1)
        dots = ax.scatter(
            tried["alpha"], tried["beta"], 14, excess, vmin=0, vmax=25, cmap="viridis_r"
        )
        label = "alpha = {:.3g}, beta = {:.3g}".format(*self.chosen)
        ax.plot(
            *self.chosen, "*", color=ACCENT, markersize=15, markeredgecolor="white", label=label
        )
        for name, scale, limit in (
            ("alpha", ax.set_xscale, ax.set_xlim),
            ("beta", ax.set_yscale, ax.set_ylim),
        ):
            positive = tried[name][tried[name] > 0]
            least = 10 ** np.floor(np.log10(positive.min())) if len(positive) else 1.0
            scale("symlog", linthresh=least)  # logarithmic, with room for zero
            limit(-0.3 * least, 2 * max(tried[name].max(), least))
        ax.set(xlabel="alpha (inputs)", ylabel="beta (predictions)")
        ax.figure.colorbar(dots, label="% above the best score", extend="max")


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
