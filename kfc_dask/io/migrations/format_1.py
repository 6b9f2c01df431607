"""Models of format 1, converted as they are read.

Format 1 stored each object's private attributes, and the calibration rows as one float64 matrix:
the point, then the target, the fold, and the row's number. A second matrix in the order
of a tree is of no use today.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records, uniform_sizes
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.distances import Distance
from kfc_dask.components.kernels import Kernel
from kfc_dask.components.weighting import Weighting
from kfc_dask.engines.base import Engine
from kfc_dask.engines.exact import ExactEngine, PatternEngine
from kfc_dask.estimators import kfc, super_learner  # noqa: F401 (they register stored classes)
from kfc_dask.io.migrations import format_2, schemas, trees  # noqa: F401
from kfc_dask.io.store.arrays import check_present, read_rows
from kfc_dask.io.store.encoding import Decoder
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import SUMMARISED, confined
from kfc_dask.io.store.records import held_if_small
from kfc_dask.model.model import Combiner, Model, Tuning
from kfc_dask.model.rules import MetaLearner, WeightedSum
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.embedding import Space
from kfc_dask.smoother.smoother import Deferred, Smoother
from kfc_dask.state import STORED_CLASSES
from kfc_dask.tuning.folds import Splits
from kfc_dask.tuning.search import Search
from kfc_dask.tuning.validation import HoldOut

State = dict[str, Any]


def _records(matrix: np.ndarray, last: str) -> Records:
    """``last`` names the last column: a row's number, or the weight of a counted pattern."""
    points, (target, fold, extra) = matrix[:, :-3], matrix[:, -3:].T
    extra = extra.astype(np.int64 if last == "number" else np.float64)
    return Records(
        np.ascontiguousarray(points), target.copy(), fold.astype(np.int32), **{last: extra}
    )


@dataclass(frozen=True)
class MatrixReader:
    where: Location

    def read(self, start: int, stop: int) -> Records:
        return _records(read_rows(self.where, start, stop), "number")

    def __call__(self, start: int, stop: int) -> Any:
        return partial(self.read, start, stop)


def tables(where: Location, contents: State) -> list[State]:
    """The matrices' layouts, once their chunks are known to be there."""
    found = []
    for index, layout in enumerate(contents["tables"]):
        matrix = confined(where, f"{contents['folder']}/table-{index}.zarr")
        check_present(matrix, range(-(-layout["shape"][0] // layout["chunk"])), has_columns=True)
        found.append(layout | {"where": matrix})
    return found


def _rows(table: Any) -> Rows:
    if isinstance(table, np.ndarray):  # from a pickle
        return from_memory(_records(table, "number"), "calibration")
    layout = table if isinstance(table, dict) else vars(table)
    length, width = layout["shape"]
    reader = MatrixReader(layout["where"])
    like = _records(np.empty((0, width)), "number")
    rows = Rows(reader, uniform_sizes(length, 8 * layout["chunk"]), like)
    return held_if_small(rows) if layout is table else rows  # a pickle only names its store


def _engine(old: State) -> Engine:
    if old.get("_patterns") is not None:
        return PatternEngine(_records(old["_patterns"], "weight"))
    if not old.get("_forest"):
        return ExactEngine()
    return trees.of_format_1(old)


def _smoothing_model(old: State) -> Model:
    embedding = old["_embedding"]
    outputs = old["optimization_outputs_"]
    classes = old.get("classes_")
    weighting = Weighting(
        old["distance_"], old["kernel_"], old["_scales"], embedding.split, old["dtype_"]
    )
    statistics = old["_statistics"]
    splits = Splits(np.ones(len(statistics), np.int64))  # an update counts the folds' rows
    smoother = Smoother(
        embedding,
        CalibrationSet.of(_rows(old["_table"])),
        weighting,
        old["aggregator_"],
        HoldOut(old["_seed"], statistics, old["max_validation_rows"], splits),
        _engine(old),
        Deferred(old.get("_conformal")),
    )
    pool = None
    if old["_estimator_names"]:
        members = dict(zip(old["_estimator_names"], old["estimators_"], strict=True))
        pool = Pool(members, old["train_rows_"], classes if old.get("_soft") else None)
    tried = outputs["history"].drop(columns="score")
    scores = outputs["history"]["score"]
    search = Search(outputs["method"], tried.to_numpy(), scores.to_numpy(), old["n_iter_"])
    return Model(
        pool,
        embedding.predictions,
        smoother,
        classes,
        Tuning(list(tried), search, old["loss_"], old.get("algorithm_reason_")),
        numeric=embedding.inputs is not None,
        needs_P=not (pool or old["as_predictions_"]),
        P_names=old.get("_prediction_names"),
        bookkeeping=format_2.bookkeeping_of(smoother.calibration, classes),
        lazy_views=old["_lazy_input"],
        store_path=old["store_path_"],
    )


def _rule_model(old: State) -> Model:
    width, classes = old["n_features_in_"], old.get("classes_")
    rule: Combiner = WeightedSum(old.get("coef_", np.full(width, 1 / width)), classes)
    if "meta_model_" in old:
        rule = MetaLearner(Pool({"meta_model": old["meta_model_"]}, classes=classes))
    space = Space([f"column {i} of P" for i in range(width)])
    return Model(None, space, rule, classes)


def _estimator(name: str, old: State) -> Any:
    kind = STORED_CLASSES[name]
    params = {key: old[key] for key in kind().get_params(deep=False) if key in old}
    same = "n_features_in_", "feature_names_in_", "preprocessing_", "kstep_", "fstep_", "cstep_"
    parts = {key: old[key] for key in same if key in old}
    if "_identity" in old:
        parts["fingerprint_"] = old["_identity"]["settings"]
        if "cstep_" not in old:
            parts["model_"] = _smoothing_model(old) if "_table" in old else _rule_model(old)
    estimator = kind.from_state({"params": params, "parts": parts})
    if "_identity" not in old:
        return estimator
    sums = None if "cstep_" in old else old["_identity"]["numbers"]
    return format_2.with_former_identity(estimator, old["_identity"]["settings"], sums)


def _unchanged(name: str, old: State) -> Any:
    return format_2.converted(name, old)


# Kernels and distances were stored by number. Any other stands for the user's own function.
_KERNELS = dict(enumerate(["exponential", "reverse_cosh", "cauchy", "polynomial", "step"]))
_DISTANCES = {
    0: "euclidean",
    1: "sqeuclidean",
    2: "manhattan",
    3: "chebyshev",
    4: "minkowski",
    5: "cosine",
    6: "hamming",
    8: "consensus",
}


def _kernel(old: State) -> Kernel:
    return Kernel(_KERNELS.get(old["code"], "own"), old["p"], old["function"])


def _distance(old: State) -> Distance:
    return Distance(_DISTANCES.get(old["code"], "own"), old["p"], old["function"])


def _kstep(old: State) -> Any:
    return STORED_CLASSES["KStep"](**{name.lstrip("_"): value for name, value in old.items()})


def _fstep(old: State) -> Any:
    return STORED_CLASSES["FStep"](old["models_"], old["train_rows_"], old["_like"].dtype.str)


class _Attributes:
    """Stands in for a class that is gone, and only holds its attributes."""

    def __init__(self, old: State) -> None:
        vars(self).update(old)


_UNCHANGED = [
    *("Embedding", "Space", "LabelSpace", "Conformal", "Spread", "Preprocessing", "Divergence"),
    *("Loss", "WeightedMean", "ResidualMean", "WeightedVote"),
]


@cache
def classes() -> dict[str, format_2.Conversion]:
    """By class name: from the attributes that format 1 stored to today's object."""
    return {
        **{name: partial(_estimator, name) for name in format_2.ESTIMATORS},
        **{name: partial(_unchanged, name) for name in _UNCHANGED},
        **dict.fromkeys(("Forest", "Optimizer", "StoredTable"), _Attributes),
        "Kernel": _kernel,
        "Distance": _distance,
        "KStep": _kstep,
        "FStep": _fstep,
    }


def summary_of(manifest: State) -> State:
    """What ``kfc-dask inspect`` shows of a model of any format."""
    contents = manifest["contents"]
    return summary(contents) if manifest["format"] == 1 else Decoder({}, {})(contents["summary"])


def summary(contents: State) -> State:
    """What later formats keep as ``summary``, from the JSON alone."""
    state = contents["model"]["object"]["state"]
    decode = Decoder({}, {})
    found: State = {}
    if "preprocessing_" in state:
        table = state["preprocessing_"]["object"]["state"]
        found |= {"target": table["target"], "features": decode(table["columns"])}
    if contents["tables"]:
        found["calibration_rows"] = contents["tables"][0]["shape"][0]
    for name in SUMMARISED:
        value = state.get(name)
        if value is not None and not (isinstance(value, dict) and {"zarr", "skops"} & set(value)):
            found[name.rstrip("_")] = decode(value)
    if "optimization_outputs_" in state:
        found["cv_score"] = decode(state["optimization_outputs_"]["dict"]["score"])
    return found
