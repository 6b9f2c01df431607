"""What a model remembers of its fit's rows, so that new ones are taken in alike."""

from dataclasses import dataclass

import numpy as np

from kfc_dask.arrays.groups import GroupRanks
from kfc_dask.state import stored


@stored("rows", "weight_unit", "classes", "class_weights", "grouped", "dealer")
@dataclass(frozen=True, eq=False)
class Intake:
    """``rows`` have been numbered so far. Stored weights are the user's over ``weight_unit``.

    ``classes`` are those of the fit, with their ``class_weights``. ``dealer`` gives groups folds.
    """

    rows: int
    weight_unit: float = 1.0
    classes: np.ndarray | None = None
    class_weights: np.ndarray | None = None
    grouped: bool = False
    dealer: GroupRanks | None = None
