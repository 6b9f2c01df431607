"""Base estimators and the user's own objects, stored by skops."""

import io
import json
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any
from zipfile import ZipFile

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
_OTHERS = {
    "builtins.object",
    "collections.OrderedDict",
    "collections.defaultdict",
    "functools.partial",  # its function is judged like any other
    "numpy.dtype",
    "scipy._external.array_api_compat.numpy._aliases.asarray",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.interpolate._bsplines._BSpline",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._mutual_info.mutual_info_classif",
    "sklearn.feature_selection._mutual_info.mutual_info_regression",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.feature_selection._univariate_selection.r_regression",
    "sklearn.model_selection._split._CVIterableWrapper",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
    "sklearn.utils.validation.check_array",
}
# Trusted as stored objects but not as something to call: Booster(...) can open a file.
_ONLY_AS_OBJECTS = {
    "lightgbm.basic.Booster",
    "lightgbm.dask.DaskLGBMClassifier",
    "lightgbm.dask.DaskLGBMRegressor",
    "lightgbm.sklearn.LGBMClassifier",
    "lightgbm.sklearn.LGBMRegressor",
    "xgboost.core.Booster",
    "xgboost.dask.DaskXGBClassifier",
    "xgboost.dask.DaskXGBRegressor",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRegressor",
}


def full_name(thing: Any) -> str:
    return thing if isinstance(thing, str) else f"{thing.__module__}.{thing.__name__}"


@cache
def _known() -> frozenset[str]:
    from sklearn.metrics import get_scorer, get_scorer_names

    names = {full_name(get_scorer(name)._score_func) for name in get_scorer_names()}
    for module, base_names in _FAMILIES.items():
        things = vars(import_module(module))
        bases = tuple(things[name] for name in base_names if name in things)
        classes = (thing for thing in things.values() if isinstance(thing, type))
        names |= {full_name(kind) for kind in classes if issubclass(kind, bases)}
    return frozenset(names | _OTHERS)


def _nodes(part: Any) -> Iterator[dict[str, Any]]:
    if isinstance(part, dict):
        yield part
        part = list(part.values())
    if isinstance(part, list):
        for item in part:
            yield from _nodes(item)


def not_known(names: set[str], data: bytes) -> set[str]:
    """Those of these names from a skops archive that need the user's word."""
    unknown = names - _known() if names - _OTHERS else set()
    if not unknown & _ONLY_AS_OBJECTS:
        return unknown
    with ZipFile(io.BytesIO(data)) as archive:
        schema = json.loads(archive.read("schema.json"))
    used_otherwise = {
        f"{node.get('__module__')}.{node.get('__class__')}"
        for node in _nodes(schema)
        if node.get("__loader__") != "ObjectNode"
    }
    return unknown - (_ONLY_AS_OBJECTS - used_otherwise)


def _round_trip(objects: list[Any]) -> bytes:
    import skops.io  # seconds of imports that workers never need

    for thing in objects:
        # skops stores a function by its bare name, which here would be another's or none.
        if "<" in getattr(getattr(thing, "func", thing), "__qualname__", ""):
            raise TypeError("it is a lambda or a local function")
    data = skops.io.dumps(objects)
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


def load_objects(data: bytes, trusted: Iterable[Any], foreign_version: bool) -> list[Any]:
    """``foreign_version`` says that another version of scikit-learn saved them."""
    import skops.io

    found = skops.io.get_untrusted_types(data=data)
    if unknown := sorted(not_known(set(found) - set(map(full_name, trusted)), data)):
        raise ValueError(
            f"The model holds types that are not on the known list: {unknown}. Loading imports "
            "them; if you trust its source, pass that list as trusted= (or each with --trust)."
        )
    if not foreign_version:
        return skops.io.loads(data, found)
    from kfc_dask.io.store.sklearn_versions import upgrade_archive, upgrade_estimators

    try:
        objects = skops.io.loads(upgrade_archive(data), found)
    except Exception as error:
        raise ValueError(
            f"This scikit-learn cannot rebuild the model's base estimators ({error}). "
            "Install the version that saved them."
        ) from error
    upgrade_estimators(objects)
    return objects
