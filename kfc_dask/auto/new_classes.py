"""Classes that came with an update, and that no member knows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.objectives import LogLoss
from kfc_dask.pool.booster import Booster, Boosting, TreeEncoding
from kfc_dask.state import stored

_FOLDS = 3
_TREES = {"num_leaves": 15, "learning_rate": 0.1, "num_iterations": 300, "min_data_in_leaf": 3}


@stored("places", "encoding", "boosters")
@dataclass(frozen=True, eq=False)
class NewClasses:
    """Boosters give each new class its probability, and the fit's classes share the rest.

    ``places`` has each class's place in ``classes_``: first the fit's, and then the new ones.
    """

    places: np.ndarray
    encoding: TreeEncoding
    boosters: list[Booster]

    @classmethod
    def fitted(
        cls, rows: Records, known: int, places: np.ndarray, encoding: TreeEncoding, seed: int
    ) -> Self:
        """From weighted rows whose targets of ``known`` or more are the new classes."""
        labels = np.maximum(rows.target - known + 1, 0)
        weights = rows.weights / rows.weights.mean()
        rows = Records(encoding(rows.points), labels, rows.number % _FOLDS, weight=weights)
        boosting = Boosting(LogLoss(len(places) - known + 1), encoding.categorical, seed, 1, _TREES)
        parts = ((rows[rows.fold != fold], rows[rows.fold == fold]) for fold in range(_FOLDS))
        boosters = [boosting.fit(train or rows, stop or 20) for train, stop in parts]
        return cls(places, encoding, boosters)

    def probabilities(self, known: np.ndarray, X: np.ndarray) -> np.ndarray:
        """In the order of ``classes_``, from those among the fit's classes."""
        inputs = self.encoding(X)
        shares = np.mean([booster(inputs) for booster in self.boosters], axis=0)
        return np.hstack([known * shares[:, :1], shares[:, 1:]])[:, np.argsort(self.places)]

    def held_out_probabilities(self, rows: Records) -> np.ndarray:
        """For the rows that it was fitted on: each by the booster that did not learn from it."""
        found = np.empty((len(rows), len(self.places)))
        for fold, booster in enumerate(self.boosters):
            own = rows[at := rows.number % _FOLDS == fold]
            found[at] = replace(self, boosters=[booster]).probabilities(own.base, own.points)
        return found
