"""The modules that pickles and skops archives of format 1 name."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

# Where each class lived.
ESTIMATORS = {
    "cobra.gradient": ["GradientCOBRA"],
    "cobra.mix": ["MixCOBRARegressor"],
    "cobra.classifier": ["CombinedClassifier"],
    "kfc.procedure": ["KFCRegressor", "KFCClassifier", "KFCProcedure"],
    "kfc.combiners": [
        "Mean",
        "LeastSquares",
        "MajorityVote",
        "StackedRegression",
        "StackedClassification",
    ],
}
_MOVED = {
    "cobra.spaces": ["Embedding", "Space", "LabelSpace"],
    "blocked.intervals": ["Conformal", "Spread"],
    "blocked.forest": ["Forest"],
    "kfc.kstep": ["KStep"],
    "kfc.fstep": ["FStep"],
}


def _class_in(names: list[str], find: Callable[[str], type], name: str) -> type:
    if name not in names:
        raise AttributeError(name)
    return find(name)


def register_old_modules(find: Callable[[str], type]) -> None:
    """``find`` gives the class for an old name, and is not called before a pickle asks."""
    sys.modules["kfc_dask.blocked"] = ModuleType("kfc_dask.blocked")
    for path, names in (ESTIMATORS | _MOVED).items():
        module = sys.modules[f"kfc_dask.{path}"] = ModuleType(f"kfc_dask.{path}")
        vars(module)["__getattr__"] = partial(_class_in, names, find)
