"""From KFC's arguments to its parts, checked before any data is touched."""

from collections.abc import Mapping
from typing import Any

from sklearn.base import clone, is_classifier

from kfc_dask.components.divergences import Divergence
from kfc_dask.components.registry import look_up
from kfc_dask.estimators import combiners
from kfc_dask.estimators.base import Estimator
from kfc_dask.estimators.classifier import CombinedClassifier
from kfc_dask.estimators.gradient import GradientCOBRA
from kfc_dask.estimators.mix import MixCOBRARegressor
from kfc_dask.pool.specs import resolve_estimators

_COMBINERS: dict[str, type] = {
    "gradientcobra": GradientCOBRA,
    "mixcobra": MixCOBRARegressor,
    "mean": combiners.Mean,
    "weighted_mean": combiners.LeastSquares,
    "stacking_regressor": combiners.StackedRegression,
    "combined_classifier": CombinedClassifier,
    "majority_vote": combiners.MajorityVote,
    "stacking_classifier": combiners.StackedClassification,
}


def resolve_divergences(
    given: Any, params: Mapping[str, Any] | None, rescale: bool
) -> list[tuple[Divergence, bool]]:
    """Each divergence, and whether its columns are rescaled."""
    if given is None:
        given, rescale = ["euclidean", "gkl", "is", "logistic"], True
    divergences = list(map(Divergence.named, [given] if isinstance(given, str) else given))
    names = [divergence.name for divergence in divergences]
    if not names:
        raise ValueError("divergences must name at least one divergence.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The divergence {twice[0]!r} is listed twice.")
    rescaled = dict.fromkeys(names, rescale)
    for name, own in (params or {}).items():
        look_up("divergence in divergences_params:", rescaled, name)
        for key, value in own.items():
            look_up(f"parameter of the divergence {name!r}:", {"rescale": None}, key)
            rescaled[name.lower()] = value
    return [(divergence, rescaled[divergence.name]) for divergence in divergences]


def resolve_local_model(spec: Any, params: Any, classifier: bool, seed: int) -> Any:
    usual = "logistic_regression" if classifier else "linear_regression"
    kind = "classifier" if classifier else "regressor"
    specs = [("local_model", usual if spec is None else spec)]
    model = resolve_estimators(specs, params and {"local_model": params}, kind, seed)["local_model"]
    found = model.__sklearn_tags__().estimator_type if hasattr(model, "__sklearn_tags__") else None
    if found not in (None, kind):
        raise ValueError(f"local_model must be a {kind}, but {type(model).__name__} is a {found}.")
    return model


def resolve_combiner(spec: Any, params: Any, classifier: bool, seed: int) -> Any:
    if spec is None:
        spec = "combined_classifier" if classifier else "gradientcobra"
    own = isinstance(spec, Estimator)
    combiner = clone(spec) if own else look_up("combiner", _COMBINERS, spec)()
    if is_classifier(combiner) != classifier:
        fitting = [name for name, kind in _COMBINERS.items() if is_classifier(kind()) == classifier]
        task = "classification" if classifier else "regression"
        raise ValueError(f"The combiner {spec!r} is not for {task}. Use: {', '.join(fitting)}.")
    combiner.set_params(**clone(dict(params or {}), safe=False))
    if getattr(combiner, "random_state", 0) is None:
        combiner.set_params(random_state=seed)
    combiner.fitter()  # checks its arguments
    return combiner


def combiner_smooths(spec: Any) -> bool:
    """Whether the combiner sums over calibration rows, as the default ones do."""
    if isinstance(spec, str) and spec.lower() in _COMBINERS:
        spec = _COMBINERS[spec.lower()]()
    return spec.smooths() if isinstance(spec, Estimator) else True
