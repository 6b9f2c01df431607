"""The KFC estimators."""

from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import ClassifierTags, RegressorTags, check_scalar
from sklearn.utils.metaestimators import available_if

from kfc_dask.arrays.plan import ChunkSettings
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.components.registry import look_up, positive
from kfc_dask.estimators.base import Estimator, Fitter, keep_arguments
from kfc_dask.estimators.combiners import combiner_smooths, resolve_combiner
from kfc_dask.estimators.methods import KernelMethods
from kfc_dask.estimators.mix import MixCOBRARegressor
from kfc_dask.fitting.data import FitData
from kfc_dask.kfc.clustering import KMeansSettings
from kfc_dask.kfc.fit import KFCRecipe, fit_kfc, kfc_model, resolve_divergences, resolve_local_model
from kfc_dask.model.model import Model
from kfc_dask.state import stored


class BaseKFC(KernelMethods, Estimator):
    """What the KFC estimators share: their arguments, ``fit`` and the methods that answer."""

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
        seed = draw_seed(self.random_state)
        classifier = is_classifier(self)
        combiner = resolve_combiner(self.combiner, self.combiner_params, classifier, seed)
        recipe = KFCRecipe(
            divergences=resolve_divergences(
                self.divergences, self.divergences_params, self.rescale
            ),
            k_means=KMeansSettings(self.n_clusters, self.n_init, self.max_iter, self.tol),
            local_model=resolve_local_model(
                self.local_model, self.local_model_params, classifier, seed
            ),
            combiner=combiner,
            combiner_takes_X=isinstance(combiner, MixCOBRARegressor),
            classifier=classifier,
            split_ratio=self.split_ratio,
            max_train_rows=self.max_train_rows,
            n_jobs=self.n_jobs,
            verbose=bool(self.verbose),
            seed=seed,
        )
        return partial(fit_kfc, recipe)

    def shown_attributes(self) -> dict[str, Any]:
        model = kfc_model(self.kstep_, self.fstep_, self.cstep_.model_)
        shown = {"model_": model, "n_iter_": max(self.kstep_.n_iter_.values())}
        return shown if model.classes is None else shown | {"classes_": model.classes}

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
