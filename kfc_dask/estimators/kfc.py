"""The KFC estimators."""

import logging
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import ClassifierTags, RegressorTags, check_scalar
from sklearn.utils.metaestimators import available_if

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.numbers import advising_on_raw_tables, column_labels
from kfc_dask.arrays.plan import ChunkSettings
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.components.registry import look_up, positive
from kfc_dask.estimators.base import Estimator, Fitter, keep_arguments
from kfc_dask.estimators.kfc_settings import (
    combiner_smooths,
    resolve_combiner,
    resolve_divergences,
    resolve_local_model,
)
from kfc_dask.estimators.methods import KernelMethods
from kfc_dask.estimators.mix import MixCOBRARegressor
from kfc_dask.fitting.data import FitData, Part, Tables
from kfc_dask.fitting.pools import computed_once
from kfc_dask.fitting.split import split_rows
from kfc_dask.fitting.targets import Targets
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.kfc.clustering import column_summary, fit_kstep
from kfc_dask.kfc.local_models import fit_fstep, local_pool
from kfc_dask.model.model import Model
from kfc_dask.pool.members import Pool
from kfc_dask.smoother.embedding import LabelSpace, Space
from kfc_dask.state import stored

logger = logging.getLogger("kfc_dask")


def _fit_combiner(combiner: Any, pool: Pool, part: Part, dtype: Any) -> Any:
    P = pool.predict(part.X, dtype=dtype, numbers=part.numbers)
    P = from_memory(P.gather("predictions")) if part.X.eager else P
    data = FitData(P, part.y, sample_weight=part.weights, groups=part.groups, numbers=part.numbers)
    if isinstance(combiner, MixCOBRARegressor):
        return combiner.fit_data(replace(data, X=part.X, pred_features=P))
    return combiner.fit_data(replace(data, as_predictions=True))


class BaseKFC(KernelMethods, Estimator):
    stored_parts: ClassVar = ("kstep_", "fstep_", "cstep_")

    def __init__(
        self,
        divergences: Any = None,
        local_model: Any = None,
        combiner: Any = None,
        *,
        divergences_params: dict[str, Any] | None = None,
        local_model_params: dict[str, Any] | None = None,
        combiner_params: dict[str, Any] | None = None,
        n_clusters: int = 3,
        n_init: int = 10,
        max_iter: int = 300,
        tol: float = 1e-4,
        rescale: bool = False,
        split_ratio: float = 0.5,
        max_train_rows: Any = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        keep_arguments(self, locals())

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        checkpoint: Any = None,
    ) -> Self:
        """Cluster the training part, fit its local models, and fit the combiner on the rest.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (rows, features)
            Finite numbers.
        y : array-like, Dask collection or Zarr array of shape (rows,)
        sample_weight, groups, checkpoint : optional
            As for ``GradientCOBRA.fit``. Weights reach the clusters, local models and combiner.

        Returns
        -------
        self
        """
        return self.fit_data(
            FitData(X, y, sample_weight=sample_weight, groups=groups, checkpoint=checkpoint)
        )

    def smooths(self) -> bool:
        """Whether the combiner's answers are sums over calibration rows."""
        return combiner_smooths(getattr(self, "cstep_", self.combiner))

    def fitter(self) -> Fitter:
        for name in ("n_clusters", "n_init", "max_iter"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        look_up("task", {"regression": 0, "classification": 1}, getattr(self, "task", "regression"))
        positive("tol", self.tol, or_zero=True)
        seed, classifier = draw_seed(self.random_state), is_classifier(self)
        return partial(
            self._fit_steps,
            resolve_divergences(self.divergences, self.divergences_params, self.rescale),
            resolve_local_model(self.local_model, self.local_model_params, classifier, seed),
            resolve_combiner(self.combiner, self.combiner_params, classifier, seed),
            seed,
        )

    def _parts(self, tables: Tables, targets: Targets, seed: int) -> tuple[Part, Part]:
        y, classes = tables.whole.y, targets.classes
        y = (
            targets.coded(y)
            if classes is None
            else y.map(np.asarray, classes.dtype, like=classes[:0])
        )
        tables = replace(tables, whole=replace(tables.whole, y=y), split_ratio=self.split_ratio)
        training, calibration = split_rows(tables, seed, every_class=classes is not None)
        assert training is not None
        if len(training.X) < self.n_clusters:
            raise ValueError(
                f"Fewer rows than clusters: n_samples={len(training.X)} in the training part, and "
                f"n_clusters={self.n_clusters}."
            )
        return training, calibration

    def _fit_steps(
        self, chosen: list[Any], local_model: Any, combiner: Any, seed: int, tables: Tables
    ) -> dict[str, Any]:
        say = print if self.verbose else logger.debug
        with Scratch(getattr(combiner, "store", None)) as scratch:
            used = computed_once(tables, scratch)
            with advising_on_raw_tables():
                low, high, centre = column_summary(used.whole.X)
            divergences = [each.rescaled(low, high) if wanted else each for each, wanted in chosen]
            for divergence in divergences:
                divergence.check_domain(low, high, column_labels(used.whole.X, "X"))
            targets = Targets.of(used, is_classifier(self))
            training, calibration = self._parts(used, targets, seed)

            search = self.n_clusters, self.n_init, self.max_iter, self.tol, seed
            kstep = fit_kstep(training.X, divergences, centre, *search, training.weights)
            say(f"K-step: distortions {kstep.distortions_}")
            how = self.max_train_rows, targets.classes, seed, self.n_jobs, training.weights
            fstep = fit_fstep(training.X, training.y, kstep, local_model, *how)
            say(f"F-step: training rows {fstep.train_rows_}")
            pool = local_pool(kstep, fstep)
            cstep = _fit_combiner(combiner, pool, calibration, fstep.dtype)
            say(f"C-step: {cstep!r}")
            if used is not tables and cstep.smooths():
                scratch.last_as_long_as(cstep.model_.smoother.calibration.rows)
                # The combiner's view must be of the user's X, not of the copy kept for this fit.
                X = self._parts(
                    replace(used, whole=replace(used.whole, X=tables.whole.X)), targets, seed
                )[1].X
                cstep.X_l_ = (
                    X if cstep.model_.needs_P else pool.predict(X, dtype=fstep.dtype)
                ).to_dask()
        return {"kstep_": kstep, "fstep_": fstep, "cstep_": cstep}

    def shown_attributes(self) -> dict[str, Any]:
        """The model is the combiner's, with the local models as its pool."""
        pool, combined = local_pool(self.kstep_, self.fstep_), self.cstep_.model_
        classes, centroids = combined.classes, list(self.kstep_.centroids_.values())
        space = Space(pool.labels)
        if classes is not None:
            space = LabelSpace(pool.labels, dtype=self.fstep_.dtype, known=classes)
        checksums = [*np.abs(centroids).sum(axis=(1, 2)).tolist(), *combined.checksums]
        model = replace(
            combined, pool=pool, space=space, checksums=checksums, numeric=True, needs_P=False
        )
        shown = {"model_": model, "n_iter_": max(self.kstep_.n_iter_.values())}
        return shown if classes is None else shown | {"classes_": classes}

    def chunk_settings(self) -> ChunkSettings:
        return self.cstep_.chunk_settings()

    def predict(self, X: Any) -> np.ndarray | da.Array:
        """Combine the predictions of the local models whose clusters each row falls in.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)

        Returns
        -------
        ndarray or dask.array.Array of shape (queries,)
            Lazy for Dask and Zarr input.
        """
        return self.answer(Model.predict, X)

    @available_if(is_classifier)
    def predict_proba(self, X: Any) -> np.ndarray | da.Array:
        """The combiner's class shares, of shape (queries, classes), in ``classes_`` order."""
        return self.answer(Model.predict_proba, X)

    def prediction_space(self, X: Any) -> np.ndarray | da.Array:
        """The local models' predictions, of shape (queries, divergences)."""
        return self.answer(Model.prediction_space, X)


@stored()
class KFCRegressor(RegressorMixin, BaseKFC):
    """Cluster the inputs under several divergences, fit a model in each cluster, and combine.

    Parameters
    ----------
    divergences : list of str, optional
        Of ``euclidean``, ``gkl``, ``is`` and ``logistic``. By default all four, rescaled.
    local_model : str, (name, params) or estimator, optional
        By default linear regression.
    combiner : str or COBRA estimator, optional
        ``gradientcobra`` (the default), ``mixcobra``, ``mean``, ``weighted_mean`` or
        ``stacking_regressor``.
    divergences_params : dict, optional
        ``{name: {"rescale": bool}}`` overrides ``rescale`` for one divergence.
    local_model_params, combiner_params : dict, optional
        Their arguments. Stacking takes ``meta_model`` and ``max_train_rows``.
    n_clusters : int, default=3
    n_init : int, default=10
        Restarts of each clustering; the one of least distortion is kept.
    max_iter : int, default=300
    tol : float, default=1e-4
        A clustering stops when a pass lowers its distortion by no more than this share.
    rescale : bool, default=False
        Map each column into the divergences' domains, for clustering alone, and clip queries.
    split_ratio : float, default=0.5
        The share of a seeded shuffle that clusters and trains; the rest fits the combiner.
    max_train_rows : "auto", int or None, default="auto"
        The rows sampled to fit each local model.
    n_jobs : int, optional
        Local models fitted at a time when there is no client.
    verbose : int, default=0
        Print a line after each step, and progress on standard error.
    random_state : int, RandomState or None

    Attributes
    ----------
    kstep_ : KStep
        ``kstep_.predict(X)`` maps each divergence's name to cluster labels.
    fstep_ : FStep
        ``fstep_.predict(X, clusters)`` is the prediction matrix P.
    cstep_ : estimator
        The fitted combiner: ``cstep_.predict(P)``, or ``predict(X, P)`` for ``mixcobra``.
    n_iter_ : int

    Examples
    --------
    >>> X = np.linspace(-1, 1, 200)[:, None]
    >>> model = KFCRegressor(["euclidean"], n_clusters=2, random_state=0).fit(X, abs(X[:, 0]))
    >>> model.predict([[-0.5], [0.5]]).round(1).tolist()
    [0.5, 0.5]
    """


@stored()
class KFCClassifier(ClassifierMixin, BaseKFC):
    """``KFCRegressor`` for class labels, with the same arguments and ``class_weight``.

    The local model is by default logistic regression, and a cluster of one class predicts that
    class. The combiner is ``combined_classifier`` (the default), ``majority_vote`` or
    ``stacking_classifier``. Both parts of the split hold every class.
    """

    def __init__(
        self,
        divergences: Any = None,
        local_model: Any = None,
        combiner: Any = None,
        *,
        divergences_params: dict[str, Any] | None = None,
        local_model_params: dict[str, Any] | None = None,
        combiner_params: dict[str, Any] | None = None,
        n_clusters: int = 3,
        n_init: int = 10,
        max_iter: int = 300,
        tol: float = 1e-4,
        rescale: bool = False,
        split_ratio: float = 0.5,
        max_train_rows: Any = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        keep_arguments(self, locals())


@stored()
class KFCProcedure(BaseKFC):
    """``KFCRegressor`` or ``KFCClassifier``, as ``task`` is "regression" or "classification"."""

    def __init__(
        self,
        divergences: Any = None,
        local_model: Any = None,
        combiner: Any = None,
        *,
        task: str = "regression",
        divergences_params: dict[str, Any] | None = None,
        local_model_params: dict[str, Any] | None = None,
        combiner_params: dict[str, Any] | None = None,
        n_clusters: int = 3,
        n_init: int = 10,
        max_iter: int = 300,
        tol: float = 1e-4,
        rescale: bool = False,
        split_ratio: float = 0.5,
        max_train_rows: Any = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        keep_arguments(self, locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        if str(self.task).lower() == "classification":
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy or R², as scikit-learn's classifiers and regressors give them."""
        mixin = ClassifierMixin if is_classifier(self) else RegressorMixin
        return mixin.score(self, X, y, sample_weight)
