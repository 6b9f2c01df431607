"""The fit of the KFC estimators: split the rows, cluster, fit local models, and combine them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.numbers import advising_on_raw_tables, column_labels
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.distances import Divergence
from kfc_dask.components.registry import look_up
from kfc_dask.fitting.data import FitData, Part, Tables
from kfc_dask.fitting.pools import computed_once, split_rows
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.kfc.clustering import KMeansSettings, KStep, column_summary, fit_kstep
from kfc_dask.kfc.local_models import FStep, fit_fstep, local_pool
from kfc_dask.model.model import Model
from kfc_dask.pool.specs import resolve_estimators
from kfc_dask.smoother.embedding import LabelSpace, Space

logger = logging.getLogger("kfc_dask")


@dataclass(frozen=True)
class KFCRecipe:
    """A KFC estimator's arguments, checked and resolved before any data is read.

    Each of ``divergences`` comes with whether its columns are rescaled. ``combiner`` is an unfitted
    estimator of this package, and ``combiner_takes_X`` says that it sees X beside the predictions.
    """

    divergences: list[tuple[Divergence, bool]]
    k_means: KMeansSettings
    local_model: Any
    combiner: Any
    combiner_takes_X: bool
    classifier: bool
    split_ratio: float
    max_train_rows: Any
    n_jobs: int | None
    verbose: bool
    seed: int


def fit_kfc(recipe: KFCRecipe, given: Tables) -> dict[str, Any]:
    """The fitted attributes ``kstep_``, ``fstep_`` and ``cstep_``."""
    report = print if recipe.verbose else logger.debug
    with Scratch(getattr(recipe.combiner, "store", None)) as scratch:
        tables = computed_once(given, scratch)
        divergences, centre = _divergences_for(tables.whole.X, recipe)
        targets = Targets.of(tables, recipe.classifier)
        training, calibration = _split(tables, targets, recipe)

        kstep = fit_kstep(
            training.X, divergences, centre, recipe.k_means, recipe.seed, training.weights
        )
        report(f"K-step: distortions {kstep.distortions_}")

        fstep = fit_fstep(
            training,
            kstep,
            recipe.local_model,
            classes=targets.classes,
            max_train_rows=recipe.max_train_rows,
            seed=recipe.seed,
            n_jobs=recipe.n_jobs,
        )
        report(f"F-step: training rows {fstep.train_rows_}")

        pool = local_pool(kstep, fstep)
        P = pool.predict(calibration.X, dtype=fstep.dtype, numbers=calibration.numbers)
        cstep = _fit_combiner(calibration, P, recipe)
        report(f"C-step: {cstep!r}")

        if tables is not given and cstep.smooths():
            scratch.last_as_long_as(cstep.model_.smoother.calibration.rows)
            # The combiner's view must be of the user's X, not of the copy kept for this fit.
            original = replace(tables, whole=replace(tables.whole, X=given.whole.X))
            X = _split(original, targets, recipe)[1].X
            view = X if cstep.model_.needs_P else pool.predict(X, dtype=fstep.dtype)
            cstep.X_l_ = view.to_dask()
    return {"kstep_": kstep, "fstep_": fstep, "cstep_": cstep}


def _divergences_for(X: Rows, recipe: KFCRecipe) -> tuple[list[Divergence], np.ndarray]:
    """The divergences, rescaled to X's ranges or checked against them, and X's column means."""
    with advising_on_raw_tables():
        low, high, centre = column_summary(X)
    divergences = [
        divergence.rescaled(low, high) if rescale else divergence
        for divergence, rescale in recipe.divergences
    ]
    for divergence in divergences:
        divergence.check_domain(low, high, column_labels(X, "X"))
    return divergences, centre


def _split(tables: Tables, targets: Targets, recipe: KFCRecipe) -> tuple[Part, Part]:
    """The training part and the calibration part. With classes, both hold every class."""
    if (classes := targets.classes) is None:
        y = targets.coded(tables.whole.y)
    else:
        y = tables.whole.y.map(np.asarray, classes.dtype, like=classes[:0])
    tables = replace(tables, whole=replace(tables.whole, y=y), split_ratio=recipe.split_ratio)
    training, calibration = split_rows(tables, recipe.seed, every_class=classes is not None)
    assert training is not None
    if len(training.X) < recipe.k_means.n_clusters:
        raise ValueError(
            f"Fewer rows than clusters: n_samples={len(training.X)} in the training part, and "
            f"n_clusters={recipe.k_means.n_clusters}."
        )
    return training, calibration


def _fit_combiner(part: Part, P: Rows, recipe: KFCRecipe) -> Any:
    """The combiner, fitted on the local models' predictions P for the calibration part."""
    P = from_memory(P.gather("predictions")) if part.X.eager else P
    data = FitData(P, part.y, sample_weight=part.weights, groups=part.groups, numbers=part.numbers)
    if recipe.combiner_takes_X:
        return recipe.combiner.fit_data(replace(data, X=part.X, pred_features=P))
    return recipe.combiner.fit_data(replace(data, as_predictions=True))


def kfc_model(kstep: KStep, fstep: FStep, combiner: Model) -> Model:
    """The model that answers from X: the combiner's, with the local models as its pool."""
    pool = local_pool(kstep, fstep)
    space = Space(pool.labels)
    if combiner.classes is not None:
        space = LabelSpace(pool.labels, dtype=fstep.dtype, known=combiner.classes)
    return replace(combiner, pool=pool, space=space, numeric=True, needs_P=False)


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
    """The unfitted estimator that each cluster gets a copy of."""
    usual = "logistic_regression" if classifier else "linear_regression"
    kind = "classifier" if classifier else "regressor"
    specs = [("local_model", usual if spec is None else spec)]
    model = resolve_estimators(specs, params and {"local_model": params}, kind, seed)["local_model"]
    found = model.__sklearn_tags__().estimator_type if hasattr(model, "__sklearn_tags__") else None
    if found not in (None, kind):
        raise ValueError(f"local_model must be a {kind}, but {type(model).__name__} is a {found}.")
    return model
