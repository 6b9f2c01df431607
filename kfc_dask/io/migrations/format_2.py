"""Models of format 2, converted object by object as they are read.

A class whose meaning changed registers a conversion with ``@migrates``. One that only got another
name, or other names for its fields, is listed here.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.rows import Rows
from kfc_dask.components.objectives import LogLoss, Objective, SquaredError
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import open_tables
from kfc_dask.io.store.records import window_of
from kfc_dask.pool.bagging import Bagged
from kfc_dask.pool.booster import Booster, TreeEncoding
from kfc_dask.pool.estimator_members import FrameEncoding
from kfc_dask.pool.network import Network
from kfc_dask.smoother.calibration import CalibrationSet, RowBookkeeping, Segment
from kfc_dask.state import STORED_CLASSES

State = dict[str, Any]
Conversion = Callable[[State], Any]

ESTIMATORS = {
    *("GradientCOBRA", "MixCOBRARegressor", "CombinedClassifier", "KernelSmoother", "SuperLearner"),
    *("AutoCOBRARegressor", "AutoCOBRAClassifier", "KFCRegressor", "KFCClassifier", "KFCProcedure"),
    *("Mean", "LeastSquares", "MajorityVote", "StackedRegression", "StackedClassification"),
}
# How far the sums by which an output knew its model may differ, as a share.
_ROUNDING = 1e-10

_CLASS_NAMES = {
    "Intake": "RowBookkeeping",
    "Probes": "RefitComparison",
    "Traits": "SpreadFeatures",
    "TraitMetric": "SpreadMetric",
}
_FIELD_NAMES = {
    "clocks": "time_columns",
    "dealer": "group_ranks",
    "intake": "bookkeeping",
    "probes": "comparison",
    "traits": "spread_features",
    "trait_metric": "spread_metric",
}
_CONVERSIONS: dict[str, Conversion] = {}
_PREPARATIONS: defaultdict[str, list[Callable[[State], State]]] = defaultdict(list)


def migrates(name: str) -> Callable[[Conversion], Conversion]:
    """Register the function that makes today's object from the fields of an old class."""
    return partial(_CONVERSIONS.setdefault, name)


def prepares(name: str) -> Callable[[Callable[[State], State]], Callable[[State], State]]:
    """Register a change to an old class's fields, made before its conversion. It may have many."""

    def register(change: Callable[[State], State]) -> Callable[[State], State]:
        _PREPARATIONS[name].append(change)
        return change

    return register


def converted(name: str, state: State) -> Any:
    """Today's object for one of format 2, whose parts are already converted."""
    state = {_FIELD_NAMES.get(field, field): value for field, value in state.items()}
    for change in _PREPARATIONS[name]:
        state = change(state)
    parts = state["parts"] if name in ESTIMATORS else {}
    sums = vars(parts["model_"]).pop("former_sums") if "model_" in parts else None
    make = _CONVERSIONS.get(name) or STORED_CLASSES[_CLASS_NAMES.get(name, name)].from_state
    checksums = state.pop("checksums") if name == "Model" else None
    made: Any = make(dict(state))
    if name == "Model":
        vars(made)["former_sums"] = checksums  # until its estimator is converted
    return (
        with_former_identity(made, parts["fingerprint_"], sums) if "fingerprint_" in parts else made
    )


def with_former_identity(estimator: Any, settings: str, sums: list[float] | None) -> Any:
    """Note what outputs of format 2 remember of this estimator, so that they can be resumed."""
    if sums is None:  # a KFC estimator, which had its centroids' sums before its combiner's
        centroids = np.abs(list(estimator.kstep_.centroids_.values())).sum(axis=(1, 2))
        sums = [*centroids.tolist(), *estimator.cstep_.former_identity_["numbers"]]
    allowances = (_ROUNDING * np.abs(sums)).tolist()
    estimator.former_identity_ = {"settings": settings, "numbers": sums, "allowances": allowances}
    return estimator


def bookkeeping_of(calibration: CalibrationSet, classes: np.ndarray | None) -> RowBookkeeping:
    """For a model of format 1, which did not count the rows that it was given."""
    last = calibration.rows.window(len(calibration) - 1, len(calibration))
    return RowBookkeeping(int(last.gather("reading the model").number[0]) + 1, classes=classes)


@prepares("Model")
def _with_bookkeeping(state: State) -> State:
    """A model that came from format 1 was saved without any."""
    if state["bookkeeping"] is not None or not hasattr(state["combiner"], "calibration"):
        return state
    return state | {"bookkeeping": bookkeeping_of(state["combiner"].calibration, state["classes"])}


@migrates("Segment")
def _segment(state: State) -> Segment:
    """A segment kept the rows that it had dropped, and their count."""
    dropped = state.pop("dropped")
    return Segment(**state).with_tables(lambda rows: window_of(rows, dropped, len(rows)))


def tables(where: Location, contents: State) -> list[Rows]:
    """Each table was one whole group."""
    whole = [[each | {"start": 0, "stop": each["length"]}] for each in contents["tables"]]
    return open_tables(where, whole)


def classes() -> dict[str, Conversion]:
    """The conversion for each class name that format 2 may hold."""
    names = (*STORED_CLASSES, *_CLASS_NAMES, *_CONVERSIONS)
    return {name: partial(converted, name) for name in names}


def _objective(classes: int) -> Objective:
    """The Auto estimators' members knew one loss each for numbers and for classes."""
    return LogLoss(classes) if classes else SquaredError()


@migrates("Booster")
def _booster(old: State) -> Booster:
    return Booster(old["arrays"], _objective(old["classes"]), old["centre"], old["spread"])


@migrates("Network")
def _network(old: State) -> Network:
    weights, sizes = old["weights"], list(old["sizes"])
    if old["classes"] == 2:  # it had an output for each, and their difference is the log-odds
        earlier, last = np.split(weights.astype(np.float64), [-2 * (sizes[-2] + 1)])
        weights, sizes[-1] = np.append(earlier, np.diff(last.reshape(-1, 2))), 1
    objective = _objective(old["classes"])
    return Network(weights, sizes, objective, old["centre"], old["spread"], activation="relu")


@migrates("Bagged")
def _bagged(old: State) -> Bagged:
    sizes = old["coder"].sizes
    columns = np.arange(len(sizes))
    limits = np.where(sizes > 0, sizes - 1, np.inf)
    encodings = {
        "dense": old["coder"],
        "coded": TreeEncoding(columns, limits, np.zeros(len(sizes), bool)),
        "frame": FrameEncoding(columns, sizes),
    }
    return Bagged(old["models"], encodings[old["form"]], old["classes_"], old.get("ordered", False))
