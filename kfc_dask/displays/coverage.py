"""Whether intervals and sets cover as often as they say."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from kfc_dask.displays.base import ACCENT, PLAIN, Display
from kfc_dask.uncertainty import score_uncertainty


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
