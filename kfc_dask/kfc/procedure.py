"""The KFC estimators."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import ClassifierTags, RegressorTags, check_scalar
from sklearn.utils.metaestimators import available_if

from kfc_dask.blocked.graph import Lazy
from kfc_dask.blocked.inputs import as_labelled, block_rows, from_memory
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.labels import find_classes
from kfc_dask.blocked.numbers import as_numbers, column_labels, largest_magnitude
from kfc_dask.blocked.plan import imposed_chunks, spread_for_pool
from kfc_dask.blocked.pool import pickled_size
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.sampling import draw_seed
from kfc_dask.cobra import MixCOBRARegressor
from kfc_dask.cobra.base import BaseCOBRA
from kfc_dask.cobra.explaining import NeighborMethods
from kfc_dask.cobra.intervals import IntervalMethod
from kfc_dask.components.registry import look_up, positive
from kfc_dask.estimator import StreamingEstimator
from kfc_dask.kfc.fstep import fit_fstep, local_predictions
from kfc_dask.kfc.kstep import column_summary, fit_kstep
from kfc_dask.kfc.settings import resolve_combiner, resolve_divergences, resolve_local_model
from kfc_dask.kfc.split import split_rows

logger = logging.getLogger("kfc_dask")


class BaseKFC(IntervalMethod, NeighborMethods, StreamingEstimator):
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
        self._keep_arguments(locals())

    def fit(self, X: Any, y: Any) -> Self:
        """Cluster the training part, fit its local models, and fit the combiner on the rest.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (rows, features)
            Finite numbers.
        y : array-like, Dask collection or Zarr array of shape (rows,)

        Returns
        -------
        self
        """
        return self._fit_whole(lambda fresh: fresh._fit(X, y))

    def _fit(self, X: Any, y: Any) -> None:
        for name in ("n_clusters", "n_init", "max_iter"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        look_up("task", {"regression": 0, "classification": 1}, getattr(self, "task", "regression"))
        seed, classifier = draw_seed(self.random_state), is_classifier(self)
        tol = positive("tol", self.tol, or_zero=True)
        chosen = resolve_divergences(self.divergences, self.divergences_params, self.rescale)
        local_model = resolve_local_model(
            self.local_model, self.local_model_params, classifier, seed
        )
        combiner = resolve_combiner(self.combiner, self.combiner_params, classifier, seed)

        numbers = y.numbers if isinstance(y, Rows) else None
        X, y = as_labelled(X, y)
        self._check_columns(X, reset=True)
        low, high, centre = column_summary(X)
        divergences = [each.rescaled(low, high) if rescale else each for each, rescale in chosen]
        for divergence in divergences:
            divergence.check_domain(low, high, column_labels(X, "X"))
        if classifier:
            self.classes_ = find_classes([y])
            y = y.map(np.asarray, self.classes_.dtype, like=self.classes_[:0])
        else:
            largest_magnitude(y, "y")
            y = y.map(as_numbers, ["y"], like=np.empty(0))
        training, calibration = split_rows(y, self.split_ratio, classifier, seed)
        X_k, y_k = training.of(X), training.of(y)
        if len(X_k) < self.n_clusters:
            raise ValueError(
                f"Fewer rows than clusters: n_samples={len(X_k)} in the training part, and "
                f"n_clusters={self.n_clusters}."
            )

        search = self.n_clusters, self.n_init, self.max_iter, tol, seed
        self.kstep_ = fit_kstep(X_k, divergences, centre, *search)
        self.n_iter_ = max(self.kstep_.n_iter_.values())
        self._say(f"K-step: distortions {self.kstep_.distortions_}")
        budget, classes = self.max_train_rows, getattr(self, "classes_", None)
        self.fstep_ = fit_fstep(
            X_k, y_k, self.kstep_, local_model, budget, classes, seed, self.n_jobs
        )
        self._estimator_names = list(self.fstep_.models_)
        self._estimator_bytes = pickled_size(self.fstep_)
        self._say(f"F-step: training rows {self.fstep_.train_rows_}")
        y_l = replace(calibration.of(y), numbers=calibration.of(numbers or X.positions()))
        self.cstep_ = self._fit_combiner(combiner, calibration.of(X), y_l)
        self._say(f"C-step: {self.cstep_!r}")
        centroids = np.abs(list(self.kstep_.centroids_.values())).sum(axis=(1, 2)).tolist()
        self._identify([*centroids, *self.cstep_._identity["numbers"]])

    def _say(self, text: str) -> None:
        (print if self.verbose else logger.debug)(text)

    def _fit_combiner(self, combiner: Any, X: Rows, y: Rows) -> Any:
        P, _ = self._predictions(X)
        if isinstance(combiner, MixCOBRARegressor):
            return combiner.fit(X, y, pred_features=P)
        return combiner.fit(
            P, y, **{"as_predictions": True} if isinstance(combiner, BaseCOBRA) else {}
        )

    def _predictions(self, X: Rows) -> tuple[Rows, list[Lazy]]:
        """P: in memory if X is, and else lazy, with the models that it ships."""
        spread = spread_for_pool(X, len(self._estimator_names), self._estimator_bytes)
        P, shipped = local_predictions(spread, self.kstep_, self.fstep_)
        return (from_memory(P.gather("predictions")), []) if X.local else (P, [shipped])

    def _space_job(self, X: Any) -> Job:
        return Job.of(*self._predictions(self._queries(X)), small=True)

    def _combined_job(self, method: str, X: Any, **arguments: Any) -> Job:
        rows = self._queries(X)
        P, shipped = self._predictions(rows)
        if isinstance(self.cstep_, MixCOBRARegressor):
            job = self.cstep_._job(method, rows, pred_X=P, **arguments)
        else:
            job = self.cstep_._job(method, P, **arguments)
        # The combiner planned for P, and a task also holds its block of X.
        chunk = job.chunk if imposed_chunks() else min(job.chunk, block_rows(rows.width))
        return replace(job, chunk=chunk, shipped=[*shipped, *job.shipped])

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        combined = {name: partial(self._combined_job, name) for name in self.cstep_._jobs()}
        return combined | {"prediction_space": self._space_job}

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
        return self._job("predict", X).result("predicting")

    @available_if(is_classifier)
    def predict_proba(self, X: Any) -> np.ndarray | da.Array:
        """The combiner's class shares, of shape (queries, classes), in ``classes_`` order."""
        return self._job("predict_proba", X).result("predicting")

    def prediction_space(self, X: Any) -> np.ndarray | da.Array:
        """The local models' predictions, of shape (queries, divergences)."""
        return self._job("prediction_space", X).result("predictions")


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
        Print a line after each step.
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


class KFCClassifier(ClassifierMixin, BaseKFC):
    """``KFCRegressor`` for class labels, with the same arguments.

    The local model is by default logistic regression, and a cluster of one class predicts that
    class. The combiner is ``combined_classifier`` (the default), ``majority_vote`` or
    ``stacking_classifier``. Both parts of the split hold every class.
    """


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
        self._keep_arguments(locals())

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
