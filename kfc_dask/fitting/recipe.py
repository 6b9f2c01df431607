"""A smoothing estimator's arguments, checked and resolved before any data is touched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_scalar

from kfc_dask.arrays.plan import ChunkSettings
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.components import aggregators, losses
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.registry import look_up, positive
from kfc_dask.components.weighting import Weighting, suits_float32
from kfc_dask.fitting.data import Tables
from kfc_dask.fitting.targets import Targets
from kfc_dask.pool.specs import resolve_estimators, row_budgets
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.tuning.search import Optimizer, resolve_optimizer

# Each tuned parameter's candidates, or None to let the data place them.
Candidates: TypeAlias = dict[str, np.ndarray | None]

# For the arguments that only some of the estimators have.
_USUAL = {
    "estimators": None,
    "estimators_params": None,
    "cross_fit": None,
    "max_train_rows": "auto",
    "n_jobs": None,
    "opt_method": "grid",
    "learning_rate": 0.1,
    "dtype": "float64",
    "algorithm": "exact",
    "approx_tol": 0.01,
    "metric": "fixed",
    "split": "shuffle",
    "missing": "error",
}


@dataclass(frozen=True)
class EmbeddingData:
    """What an embedding is fitted from. P is the calibration rows' predictions, still lazy."""

    tables: Tables
    targets: Targets
    P: Rows
    labels: list[str]
    weights: Rows | None


@dataclass(frozen=True)
class PoolRecipe:
    """With ``soft``, classifiers give their probabilities."""

    specs: Any
    params: Any
    kind: str
    max_train_rows: Any = "auto"
    n_jobs: int | None = None
    soft: bool = False

    def estimators(self, seed: int) -> dict[str, Any]:
        estimators = resolve_estimators(self.specs, self.params, self.kind, seed)
        row_budgets(estimators, self.max_train_rows, 1, 1)  # checks the setting
        return estimators


@dataclass(frozen=True)
class Recipe:
    seed: int
    classifier: bool
    numeric: bool
    pool: PoolRecipe
    fit_embedding: Any  # from Material to an Embedding
    candidates: Candidates
    weighting: Weighting
    aggregator: aggregators.Aggregator
    loss: losses.Loss
    optimizer: Optimizer | None
    algorithm: str
    approx_tol: float
    metric: str
    metric_keeps_prior: bool
    ordered: bool
    imputes: bool
    chunks: ChunkSettings
    max_iter: int
    n_cv: int
    cv: Any
    cross_fit: int | None
    max_calibration_rows: int | None
    max_validation_rows: int | None
    store: Any

    @property
    def is_fixed(self) -> bool:
        """Whether there is a single candidate, so that nothing is tuned."""
        return all(values is not None and len(values) == 1 for values in self.candidates.values())


def check_candidates(name: str, given: Any, *, or_zero: bool = False) -> np.ndarray | None:
    if given is None:
        return None
    values = np.atleast_1d(given)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must be a flat list of at least one number, got {given!r}.")
    return np.array([positive(f"Each of {name}", v, or_zero=or_zero) for v in values.tolist()])


def _check_numbers(given: dict[str, Any]) -> None:
    check_scalar(given["max_iter"], "max_iter", Integral, min_val=1)
    check_scalar(given["n_cv"], "n_cv", Integral, min_val=2)
    for name, least in {
        "cross_fit": 2,
        "max_calibration_rows": 1,
        "max_validation_rows": 1,
    }.items():
        if given[name] is not None:
            check_scalar(given[name], name, Integral, min_val=least)
    for name in ("norm_constant", "norm_constant_x", "norm_constant_y"):
        if given.get(name) is not None:
            positive(name, given[name])


def _weighting(given: dict[str, Any]) -> Weighting:
    distance = resolve_distance(given["distance"], given["distance_params"])
    kernel = resolve_kernel(given["kernel"], given["kernel_params"])
    dtype = np.dtype(given["dtype"])
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float64 or float32, got {given['dtype']!r}.")
    return Weighting(
        distance, kernel, dtype=dtype.name if suits_float32(distance, kernel) else "float64"
    )


def _choice(name: str, given: dict[str, Any], known: str) -> str:
    return look_up(name, {choice: choice for choice in known.split()}, given[name])


def _check_learnable(
    given: dict[str, Any],
    weighting: Weighting,
    aggregator: Any,
    loss: losses.Loss,
    classifier: bool,
) -> None:
    built_in = aggregators.WeightedMean, aggregators.ResidualMean, aggregators.LocalCorrection
    needs = {
        "distance='euclidean'": weighting.distance.name == "euclidean",
        "no alpha_list or beta_list": given.get("alpha_list") is None
        and given.get("beta_list") is None,
        "a built-in kernel that is not a step": weighting.kernel.has_gradient,
        "a built-in loss": loss.has_gradient or classifier,
        "a built-in aggregator": type(aggregator) in built_in,
    }
    for need, met in needs.items():
        if not met:
            raise ValueError(f"metric={given['metric']!r} is learned, and needs {need}.")


def recipe_of(
    estimator: Any,
    fit_embedding: Callable[[EmbeddingData], Embedding] | None,
    default_pool: Sequence[Any] = (),
    candidates: Candidates | None = None,
    soft: bool = False,
    numeric: bool = False,
    **instead: Any,
) -> Recipe:
    """From the estimator's arguments, with any given here ``instead``.

    ``soft`` members give class probabilities, and a ``numeric`` X must be finite numbers.
    """
    given = _USUAL | estimator.get_params(deep=False) | instead
    classifier = is_classifier(estimator)
    _check_numbers(given)
    known_losses = losses.CLASSIFICATION_LOSSES if classifier else losses.REGRESSION_LOSSES
    aggregator = aggregators.resolve_aggregator(
        given["aggregator"], given["aggregator_params"], classifier
    )
    min_weight = positive("min_weight", given["min_weight"], or_zero=True)
    loss = losses.resolve_loss(given["loss"], given["loss_params"], known_losses)
    weighting = _weighting(given)
    metric = _choice("metric", given, "fixed diagonal full auto")
    if metric != "fixed":
        _check_learnable(given, weighting, aggregator, loss, classifier)
        scales = check_candidates("bandwidth_list", given.get("bandwidth_list"))
        candidates = {"bandwidth": np.ones(1) if scales is None else scales}
    specs = list(default_pool) if given["estimators"] is None else given["estimators"]
    kind = "classifier" if classifier else "regressor"
    pool = given["estimators_params"], kind, given["max_train_rows"], given["n_jobs"], soft
    if candidates is None:
        candidates = {"bandwidth": check_candidates("bandwidth_list", given["bandwidth_list"])}
    plain = (
        "max_iter",
        "n_cv",
        "cv",
        "cross_fit",
        "max_calibration_rows",
        "max_validation_rows",
        "store",
    )
    return Recipe(
        seed=draw_seed(given["random_state"]),
        classifier=classifier,
        numeric=numeric,
        pool=PoolRecipe(specs, *pool),
        fit_embedding=fit_embedding,
        candidates=candidates,
        weighting=weighting,
        aggregator=replace(aggregator, min_weight=min_weight),
        loss=loss,
        optimizer=resolve_optimizer(
            *(
                given[name]
                for name in ("optimizer", "optimizer_params", "opt_method", "learning_rate")
            )
        ),
        algorithm=_choice("algorithm", given, "exact tree auto"),
        approx_tol=positive("approx_tol", given["approx_tol"]),
        metric=metric,
        metric_keeps_prior="prior" in (given["aggregator_params"] or {}),
        ordered=_choice("split", given, "shuffle ordered") == "ordered",
        imputes=_choice("missing", given, "error impute") == "impute",
        chunks=ChunkSettings.of(estimator),
        **{name: given[name] for name in plain},
    )
