"""Which input columns a model leans on: on the whole, and for one query."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from kfc_dask.arrays.inputs import as_table
from kfc_dask.auto.model import AutoModel
from kfc_dask.displays.base import ACCENT, PLAIN, Display, label_rows
from kfc_dask.evaluation import format_score
from kfc_dask.explain.columns import NO_USUAL_ROWS, largest_contributions, value_text


class ImportanceDisplay(Display):
    """Each input column's share of all that moves the answers.

    Parameters
    ----------
    importances : Series
        ``feature_importances_``, by the columns' names.
    most : int, default=15
        The columns that are shown, largest first.
    """

    def __init__(self, importances: pd.Series, most: int = 15) -> None:
        self.importances = importances.sort_values(ascending=False, kind="stable")
        self.most = most

    @staticmethod
    def suits(estimator: Any) -> bool:
        """Whether the estimator has reasons by column."""
        return isinstance(getattr(estimator, "model_", None), AutoModel)

    @classmethod
    def from_estimator(cls, estimator: Any, *, most: int = 15, ax: Any = None) -> Self:
        """Draw a fitted Auto estimator's ``feature_importances_``."""
        check_is_fitted(estimator)
        if not cls.suits(estimator):
            raise ValueError(NO_USUAL_ROWS)
        importances = pd.Series(estimator.feature_importances_, estimator.input_schema_.names)
        return cls(importances, most).plot(ax)

    def _draw(self, ax: Any) -> None:
        shown = self.importances[: self.most]
        ax.bar_label(ax.barh(range(len(shown)), shown, color=PLAIN), fmt="{:.1%}", padding=3)
        label_rows(ax, shown.index)
        ax.margins(x=0.2)
        ax.xaxis.set_major_formatter("{x:.0%}")
        ax.set(xlabel="share of the absolute contributions", title="What moves the answers")


class ContributionDisplay(Display):
    """The way from the usual answer to one query's, a column at a time.

    Parameters
    ----------
    parts : DataFrame
        One query's rows of ``explain(X, by="column")``.
    most : int, default=12
        The columns that are shown one by one, largest first. The others share a bar.
    """

    def __init__(self, parts: pd.DataFrame, most: int = 12) -> None:
        if (parts["part"] == "intercept").sum() != 1 or "value" not in parts:
            raise ValueError("parts must be one query's rows of explain(X, by='column').")
        self.parts, self.most = parts, most

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        row: int = 0,
        *,
        label: Any = None,
        most: int = 12,
        ax: Any = None,
    ) -> Self:
        """Draw that ``row`` of X, counted from 0. ``label`` is as for ``explain``."""
        if not 0 <= row < len(rows := as_table(X)):
            raise ValueError(f"X has the rows 0 to {len(rows) - 1:,}, and no row {row:,}.")
        query = rows.window(row, row + 1).gather("reading")
        return cls(estimator.explain(query, by="column", label=label), most).plot(ax)

    def _draw(self, ax: Any) -> None:
        parts = largest_contributions(self.parts, self.most)
        totals = parts["contribution"].cumsum().to_numpy()
        steps = parts[1:]
        moves = steps["contribution"].to_numpy()
        colors = np.where(moves > 0, ACCENT, PLAIN)
        bars = ax.barh(range(len(steps)), moves, left=totals[:-1], color=colors)
        ax.bar_label(bars, ["+" * int(move > 0) + format_score(move) for move in moves], padding=3)
        names = [
            f"{step.name} = {value_text(step.value)}" if step.part == "column" else step.name
            for step in steps.itertuples()
        ]
        label_rows(ax, names)
        for total, name, style in ((totals[0], "usual", ":"), (totals[-1], "this query", "--")):
            line = {"color": "gray", "linestyle": style, "linewidth": 1, "zorder": 0}
            ax.axvline(total, label=f"{name}, {format_score(total)}", **line)
        ax.use_sticky_edges = False
        ax.margins(x=0.25)
        what = f"probability of {parts['label'].iloc[0]}" if "label" in parts else "prediction"
        ax.set_xlabel(what, parse_math=False)
        ax.set_title("What moves one query's answer")
        ax.legend(loc="best", fontsize="small")
