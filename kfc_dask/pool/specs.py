"""From what the user wrote for base estimators to named, seeded ones and their row budgets."""

import inspect
import pkgutil
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import all_estimators, get_tags

from kfc_dask.components.registry import look_up


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


@cache
def known_estimators(kind: str | None) -> dict[str, type]:
    """scikit-learn's classes by snake-case name; ``kind`` is regressor, classifier or either."""
    found = all_estimators(type_filter=kind or ["regressor", "classifier"])
    known = {snake_case(name): estimator for name, estimator in found}
    return known if kind == "classifier" else known | {"mean_regressor": DummyRegressor}


def classifies(estimator: Any) -> bool:
    return hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator)


def last_step(estimator: Any) -> Any:
    return last_step(estimator.steps[-1][1]) if isinstance(estimator, Pipeline) else estimator


def name_of(estimator: Any) -> str:
    inner = estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator
    return snake_case(type(inner).__name__)


def numbered(names: Sequence[str]) -> list[str]:
    """The names, with repeats told apart: ridge, ridge_2."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return unique


def _required(estimator: type) -> list[str]:
    """The arguments without a default, such as the estimator that a wrapper wraps."""
    parameters = inspect.signature(estimator).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]


def _imported(path: str, kind: str | None) -> Any:
    """An estimator by its class's dotted name, such as ``lightgbm.LGBMRegressor``."""
    try:
        named = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import the base estimator {path!r}: {error}. Its package must be installed, "
            "or on PYTHONPATH, here and on every worker."
        ) from None
    if not (isinstance(named, type) and hasattr(named, "fit") and hasattr(named, "predict")):
        raise TypeError(f"The base estimator {path!r} is not a class with fit and predict.")
    estimator = named(**dict.fromkeys(_required(named)))
    found = get_tags(estimator).estimator_type if hasattr(named, "__sklearn_tags__") else None
    if kind and found not in (None, kind):
        raise ValueError(f"The base estimator {path!r} is a {found}, and a {kind} is needed.")
    # LightGBM logs to standard output, where a command's result goes.
    return estimator.set_params(verbose=-1) if path.startswith("lightgbm.") else estimator


def _build(spec: Any, kind: str | None) -> tuple[str, Any]:
    """The name and a fresh estimator for one entry of the user's list."""
    if isinstance(spec, str):
        if "." in spec:
            return spec.lower(), _imported(spec, kind)
        named = look_up(kind or "estimator", known_estimators(kind), spec)
        return spec.lower(), named(**dict.fromkeys(_required(named)))  # its params follow
    if isinstance(spec, tuple | list) and len(spec) == 2 and isinstance(spec[0], str):
        if spec[1] is not None and not isinstance(spec[1], Mapping):
            return spec[0].lower(), _build(spec[1], kind)[1]
        name, estimator = _build(spec[0], kind)
        return name, estimator.set_params(**clone(dict(spec[1] or {}), safe=False))
    if isinstance(spec, type) or not (hasattr(spec, "fit") and hasattr(spec, "predict")):
        raise TypeError(
            "A base estimator is a name, a (name, params) pair or an object with fit and predict; "
            f"got {spec!r}."
        )
    return name_of(spec), clone(spec, safe=False)


def by_name(argument: str, given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """A dict keyed by estimator name, checked for keys that name none."""
    known = dict.fromkeys(names)
    for key in given:
        look_up(f"estimator in {argument}:", known, key)
    return {key.lower(): value for key, value in given.items()}


def resolve_estimators(
    specs: Any, params: Mapping[str, Any] | None, kind: str | None, seed: int
) -> dict[str, Any]:
    """Fresh estimators by name, in the order of ``specs``."""
    if not isinstance(specs, list | tuple) or not specs:
        raise ValueError(f"estimators must be a list of at least one estimator, got {specs!r}.")
    built = [_build(spec, kind) for spec in specs]
    names = numbered([name for name, _ in built])
    params = by_name("estimators_params", params or {}, names)
    seeds = np.random.default_rng(seed)
    estimators = {}
    for name, (_, estimator) in zip(names, built, strict=True):
        if name in params:
            estimator.set_params(**clone(dict(params[name]), safe=False))
        if type(estimator).__module__.startswith("sklearn."):
            for key in _required(type(estimator)):
                if getattr(estimator, key, True) is None:
                    raise TypeError(f"The base estimator {name!r} needs the parameter {key!r}.")
        if hasattr(estimator, "get_params") and not isinstance(estimator, FrozenEstimator):
            unset = [
                key
                for key, value in estimator.get_params().items()
                if key.rpartition("__")[2] == "random_state" and value is None
            ]
            estimator.set_params(**{key: int(seeds.integers(2**31 - 1)) for key in unset})
        estimators[name] = estimator
    return estimators


_USUAL_ROWS, _USUAL_BYTES = 1_000_000, 128_000_000


def _row_limits_of_slow_estimators() -> list[tuple[tuple[type, ...], int]]:
    from sklearn import ensemble, neighbors, svm  # slow to import, and no prediction needs them

    return [
        ((svm.SVR, svm.SVC, svm.NuSVR, svm.NuSVC), 5_000),
        ((ensemble.RandomForestRegressor, ensemble.RandomForestClassifier), 10_000),
        ((ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier), 10_000),
        ((neighbors.KNeighborsRegressor, neighbors.KNeighborsClassifier), 50_000),
        ((neighbors.RadiusNeighborsRegressor, neighbors.RadiusNeighborsClassifier), 50_000),
    ]


def row_budget(estimator: Any, budget: Any, rows: int, width: int) -> int:
    """How many of the ``rows`` one estimator is trained on, under this ``max_train_rows``."""
    if isinstance(estimator, FrozenEstimator):
        return 0
    if budget is None:
        return rows
    if isinstance(budget, Integral) and int(budget) >= 1:
        return min(int(budget), rows)
    if not (isinstance(budget, str) and budget == "auto"):
        raise ValueError(
            "max_train_rows must be 'auto', None, a positive integer or a dict of those by "
            f"estimator name, got {budget!r}."
        )
    limits = [
        limit
        for kinds, limit in _row_limits_of_slow_estimators()
        if isinstance(last_step(estimator), kinds)
    ]
    return min(rows, *limits or [_USUAL_ROWS, max(_USUAL_BYTES // (8 * width), 1)])


def settings_by_name(estimators: Mapping[str, Any], given: Any) -> dict[str, Any]:
    """Each estimator's ``max_train_rows``, from one setting for all or a dict by name."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(estimators, given)
    return dict.fromkeys(estimators, "auto") | by_name("max_train_rows", given, list(estimators))


def row_budgets(estimators: Mapping[str, Any], given: Any, rows: int, width: int) -> dict[str, int]:
    given = settings_by_name(estimators, given)
    return {name: row_budget(each, given[name], rows, width) for name, each in estimators.items()}
