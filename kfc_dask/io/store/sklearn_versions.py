"""Bringing estimators that an older scikit-learn saved up to the running one.

Version 1.10 gave trees categorical splits, and cannot build a tree from 1.9's parts.
"""

import inspect
import io
import json
from collections.abc import Iterator
from functools import cache
from typing import Any
from zipfile import ZipFile

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.tree import BaseDecisionTree, DecisionTreeRegressor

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
