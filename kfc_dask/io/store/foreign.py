"""Base estimators and the user's own objects, stored by skops.

skops trusts a name wherever it stands in an archive, and it calls some of what it loads: a
dictionary's key types, and the class of an array or a container. So a name is accepted here only in
the role that it has in a real model, and those places must hold what they claim to.

Estimators that an older scikit-learn saved are brought up to the running one as they are read.
"""

import inspect
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias
from zipfile import ZipFile

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor

# One value of an archive's `schema.json`. Its `__loader__` says how skops builds it.
Node: TypeAlias = dict[str, Any]

# What a saved model may hold without ``trusted=``, beyond the types that skops trusts itself.
#
# Only things that compute on their arguments belong here: nothing that opens a file, imports by
# name or evaluates text. A name is never imported to judge it.

# The parts of estimators come in families: a module's classes that derive from these bases.
_FAMILIES = {
    "sklearn._loss._loss": ["CyLossFunction", "CyHalfMultinomialLoss"],
    "sklearn._loss.link": ["BaseLink", "Interval"],
    "sklearn._loss.loss": ["BaseLoss"],
    "sklearn.calibration": ["BaseEstimator", "_CalibratedClassifier"],
    "sklearn.gaussian_process._gpc": ["BaseEstimator"],
    "sklearn.gaussian_process.kernels": ["Kernel"],
    "sklearn.metrics._dist_metrics": ["DistanceMetric64", "DistanceMetric32"],
    "sklearn.metrics._scorer": ["_BaseScorer", "_PassthroughScorer", "_MultimetricScorer"],
    "sklearn.model_selection._split": ["BaseCrossValidator", "BaseShuffleSplit", "_RepeatedSplits"],
    "sklearn.multiclass": ["BaseEstimator"],
    "sklearn.neural_network._stochastic_optimizers": ["BaseOptimizer"],
}
# These are restored from their attributes, and never called: Booster(...) can open a file.
_OBJECTS = {
    "builtins.object",
    "lightgbm.basic.Booster",
    "lightgbm.dask.DaskLGBMClassifier",
    "lightgbm.dask.DaskLGBMRegressor",
    "lightgbm.sklearn.LGBMClassifier",
    "lightgbm.sklearn.LGBMRegressor",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.interpolate._bsplines._BSpline",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.model_selection._split._CVIterableWrapper",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
    "xgboost.core.Booster",
    "xgboost.dask.DaskXGBClassifier",
    "xgboost.dask.DaskXGBRegressor",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRegressor",
}
_FUNCTIONS = {
    "scipy._external.array_api_compat.numpy._aliases.asarray",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "sklearn.feature_selection._mutual_info.mutual_info_classif",
    "sklearn.feature_selection._mutual_info.mutual_info_regression",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.feature_selection._univariate_selection.r_regression",
    "sklearn.utils.validation.check_array",
}
_KEY_TYPES = {f"builtins.{name}" for name in ("str", "int", "float", "bool")} | {
    f"numpy.{kind.__name__}" for kind in np.sctypeDict.values()
}
_RESPONSE_METHODS = {"predict", "predict_proba", "predict_log_proba", "decision_function"}
# The nodes that only look a name up. All others make an instance of it.
_REFERENCES = ("FunctionNode", "TypeNode")


def full_name(thing: Any) -> str:
    return thing if isinstance(thing, str) else f"{thing.__module__}.{thing.__name__}"


def _name(node: Node) -> str:
    return f"{node.get('__module__')}.{node.get('__class__')}"


@cache
def _known() -> dict[str, set[str]]:
    """The names that need no trust, by the loader of the nodes that may have them."""
    from sklearn.metrics import get_scorer, get_scorer_names

    metrics = {full_name(get_scorer(name)._score_func) for name in get_scorer_names()}
    parts = set()
    for module, base_names in _FAMILIES.items():
        things = vars(import_module(module))
        bases = tuple(things[name] for name in base_names if name in things)
        classes = (thing for thing in things.values() if isinstance(thing, type))
        parts |= {full_name(kind) for kind in classes if issubclass(kind, bases)}
    compiled_losses = {name for name in parts if name.startswith("sklearn._loss._loss.")}
    # A repeated splitter holds the class of the one that it repeats.
    splitters = {name for name in parts if name.startswith("sklearn.model_selection._split.")}
    dictionaries = {"builtins.dict", "collections.OrderedDict"}
    return {
        "ObjectNode": _OBJECTS | parts,
        "FunctionNode": _FUNCTIONS | metrics,
        "TypeNode": {"builtins.object"} | dictionaries | splitters,
        "LossNode": compiled_losses,
        "ConstructorFromReduceNode": compiled_losses,
        "TreeNode": {"sklearn.tree._tree.Tree"},
        "DTypeNode": {"numpy.dtype"},
        "DictNode": {"sklearn.utils._bunch.Bunch"} | dictionaries,
        "DefaultDictNode": {"collections.defaultdict"},
        "PartialNode": {"functools.partial"},
    }


def _nodes(part: Any) -> Iterator[Node]:
    if isinstance(part, dict):
        if isinstance(part.get("__loader__"), str):
            yield part
        part = list(part.values())
    if isinstance(part, list):
        for item in part:
            yield from _nodes(item)


def _outline(node: Node) -> tuple[Any, ...]:
    """What the checks of a node's parents rely on: its kind, and a list's items."""
    items = node["content"] if node["__loader__"] == "ListNode" else ()
    return node["__loader__"], _name(node), [(item["__loader__"], _name(item)) for item in items]


def _is_plain_scorer(scorer: Node) -> bool:
    """Whether it scores by a named function, on one of an estimator's predictions."""
    attributes = scorer["content"]["content"]
    if "_score_func" not in attributes:
        return True
    methods = [node for node in _nodes(attributes["_response_method"]) if node.get("is_json")]
    return attributes["_score_func"]["__loader__"] == "FunctionNode" and all(
        json.loads(method["content"]) in _RESPONSE_METHODS for method in methods
    )


def _fault(node: Node) -> str | None:
    """What is wrong with a node that holds something to call."""
    if node["__loader__"] == "DictNode":
        keys = node["key_types"]
        is_list = (keys["__loader__"], _name(keys)) == ("ListNode", "builtins.list")
        if not (is_list and all(_name(kind) in _KEY_TYPES for kind in keys["content"])):
            return "a dictionary whose keys are not text or numbers"
        if any(kind["__loader__"] != "TypeNode" for kind in keys["content"]):
            return "a dictionary whose keys are made by a call"
    if node["__loader__"] == "PartialNode" and (
        node["content"]["func"]["__loader__"] not in _REFERENCES
        or _name(node["content"]["func"]) == "builtins.map"
    ):
        return "a functools.partial of something else than a named function"
    is_scorer = node["__loader__"] == "ObjectNode" and "metrics._scorer." in _name(node)
    if is_scorer and not _is_plain_scorer(node):
        return "a scorer that calls something else than a named function and a prediction"
    return None


def _refuse(fault: str) -> None:
    raise ValueError(f"The model holds {fault}, which could run code. It is never loaded.")


def _check_structure(nodes: list[Node]) -> None:
    # skops builds the first node of each identity, and puts it in the place of all the others.
    by_identity = defaultdict(list)
    for node in nodes:
        if fault := _fault(node):
            _refuse(fault)
        if "__id__" in node:
            by_identity[node["__id__"]].append(_outline(node))
    if any(outline != same[0] for same in by_identity.values() for outline in same):
        _refuse("different objects under one identity")


def _check_roles(nodes: list[Node], untrusted: set[str], trusted: set[str]) -> None:
    """``untrusted`` are the names that skops does not accept by itself."""
    doubtful = [node for node in nodes if _name(node) in untrusted]
    unknown = untrusted - set(map(_name, doubtful))  # such as the names of bound methods
    for node in doubtful:
        if _name(node) not in _known().get(node["__loader__"], ()):
            unknown.add(_name(node))
    if unknown - trusted:
        raise ValueError(
            f"The model holds types that are not on the known list: {sorted(unknown - trusted)}. "
            "Loading imports them; if you trust its source, pass that list as trusted= (or each "
            "with --trust)."
        )


def _check_only_classes_are_called(nodes: list[Node], names: set[str]) -> None:
    """Trust in a function lets a model hold it, and does not let the file call it."""
    for node in nodes:
        if _name(node) in names and node["__loader__"] not in (*_REFERENCES, "MethodNode"):
            thing = getattr(import_module(node["__module__"]), node["__class__"])
            if not isinstance(thing, type):
                _refuse(f"a call of the function {_name(node)}")


def _schema(data: bytes) -> Node:
    with ZipFile(io.BytesIO(data)) as archive:
        return json.loads(archive.read("schema.json"))


def _with_schema(data: bytes, schema: Node) -> bytes:
    stream = io.BytesIO()
    with ZipFile(io.BytesIO(data)) as old, ZipFile(stream, "w") as new:
        for name in old.namelist():
            new.writestr(name, json.dumps(schema) if name == "schema.json" else old.read(name))
    return stream.getvalue()


def _round_trip(objects: list[Any]) -> bytes:
    import skops.io  # seconds of imports that workers never need

    for thing in objects:
        # skops stores a function by its bare name, which here would be another's or none.
        if "<" in getattr(getattr(thing, "func", thing), "__qualname__", ""):
            raise TypeError("it is a lambda or a local function")
    data = skops.io.dumps(objects)
    _check_structure(list(_nodes(_schema(data))))
    skops.io.loads(data, skops.io.get_untrusted_types(data=data))
    return data


def dump_objects(objects: list[Any]) -> bytes:
    """The objects' bytes, once they have been seen to load again."""
    try:
        return _round_trip(objects)
    except Exception:
        for thing in objects:
            try:
                _round_trip([thing])
            except Exception as error:
                raise ValueError(
                    f"Cannot save {thing!r}, because it would not load again: {error}. "
                    "Functions and classes must be defined at the top of a module."
                ) from error
        raise


def load_objects(
    data: bytes,
    trusted: Iterable[Any],
    foreign_version: bool,
    renamed: Callable[[str, str], tuple[str, str]] | None = None,
) -> list[Any]:
    """``foreign_version`` says that another version of scikit-learn saved them.

    ``renamed`` gives today's module and name for those of a type that may have moved.
    """
    import skops.io

    schema = _schema(data)
    trusted = set(map(full_name, trusted))
    nodes = list(_nodes(schema))
    found = skops.io.get_untrusted_types(data=data)
    _check_structure(nodes)
    _check_roles(nodes, set(found), trusted)
    if renamed and (own := [node for node in nodes if _name(node) in trusted]):
        for node in own:
            node["__module__"], node["__class__"] = renamed(node["__module__"], node["__class__"])
        data = _with_schema(data, schema)
        trusted = set(map(_name, own))
        found = skops.io.get_untrusted_types(data=data)
    _check_only_classes_are_called(nodes, trusted)
    if not foreign_version:
        return skops.io.loads(data, found)
    try:
        objects = skops.io.loads(upgrade_archive(data), found)
    except Exception as error:
        raise ValueError(
            f"This scikit-learn cannot rebuild the model's base estimators ({error}). "
            "Install the version that saved them."
        ) from error
    upgrade_estimators(objects)
    return objects


# scikit-learn 1.10 gave trees categorical splits, and cannot build a tree from 1.9's parts.
_NUMERIC_FEATURE, _LEAF, _NUMERIC_SPLIT = -1, -1, 0


def _within(thing: Any) -> Iterator[Any]:
    """The thing, and all that its containers and estimators hold."""
    yield thing
    if isinstance(thing, BaseEstimator):
        thing = vars(thing)
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, np.ndarray) and thing.dtype == object:
        thing = thing.tolist()
    if isinstance(thing, list | tuple):
        for item in thing:
            yield from _within(item)


def _npy(array: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@cache
def _node_dtype() -> np.dtype:
    """A tree node's layout in the running version, as its pickles have it."""
    return DecisionTreeRegressor().fit([[0]], [0]).tree_.__getstate__()["nodes"].dtype


def _with_split_kinds(old: np.ndarray) -> np.ndarray:
    nodes = np.zeros(len(old), _node_dtype())
    for name in old.dtype.names or ():
        nodes[name] = old[name]
    nodes["split_kind"] = np.where(old["left_child"] < 0, _LEAF, _NUMERIC_SPLIT)
    return nodes


def upgrade_archive(data: bytes) -> bytes:
    """The skops archive, with its trees in the running version's layout."""
    if "split_kind" not in (_node_dtype().names or ()):
        return data
    with ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    schema = json.loads(files["schema.json"])
    trees = [
        n for n in _within(schema) if isinstance(n, dict) and n.get("__loader__") == "TreeNode"
    ]
    for tree in trees:
        arguments = tree["__reduce__"]["args"]["content"]
        if len(arguments) == 3:
            nodes = tree["content"]["content"]["nodes"]["file"]
            files[nodes] = _npy(_with_split_kinds(np.load(io.BytesIO(files[nodes]))))
            name = f"categories-{nodes}"
            files[name] = _npy(np.full(int(arguments[0]["content"]), _NUMERIC_FEATURE, np.intp))
            arguments.append(arguments[1] | {"file": name, "__id__": name})
    files["schema.json"] = json.dumps(schema).encode()
    stream = io.BytesIO()
    with ZipFile(stream, "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return stream.getvalue()


def upgrade_estimators(objects: list[Any]) -> None:
    """Give arguments that did not exist yet their defaults."""
    for estimator in [thing for thing in _within(objects) if isinstance(thing, BaseEstimator)]:
        for name, parameter in inspect.signature(type(estimator)).parameters.items():
            if parameter.default is not parameter.empty:
                vars(estimator).setdefault(name, parameter.default)
        if isinstance(estimator, BaseDecisionTree) and hasattr(estimator, "tree_"):
            vars(estimator).setdefault("is_categorical_", None)
