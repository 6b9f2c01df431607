"""KFC's combiners by name, and those among them that are a function of one row of predictions."""

from typing import Any, Self

import dask.array as da
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.utils.metaestimators import available_if

from kfc_dask.arrays.labels import find_classes
from kfc_dask.arrays.numbers import column_labels
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.components.registry import look_up
from kfc_dask.estimators.base import Estimator, Fitter, keep_arguments
from kfc_dask.estimators.classifier import CombinedClassifier
from kfc_dask.estimators.gradient import GradientCOBRA
from kfc_dask.estimators.mix import MixCOBRARegressor
from kfc_dask.fitting.data import FitData, Part, Tables
from kfc_dask.model.model import Combiner, Model
from kfc_dask.model.rules import MetaLearner, WeightedSum, features_of, triangle
from kfc_dask.pool.members import Pool
from kfc_dask.pool.specs import resolve_estimators
from kfc_dask.pool.training import fit_pool, warn_of_unweighted
from kfc_dask.smoother.embedding import Space
from kfc_dask.state import stored


class RuleEstimator(Estimator):
    """An estimator whose model is the rule that ``learn`` gives."""

    def learn(self, features: Rows, part: Part, classes: np.ndarray | None) -> Combiner:
        """The rule for these rows. By default every model has the same weight."""
        models = features.width // (1 if classes is None else len(classes))
        return WeightedSum(np.full(models, 1 / models), classes)

    def fitter(self) -> Fitter:
        def fit(tables: Tables) -> dict[str, Any]:
            P, y = tables.whole.X, tables.whole.y
            classes = find_classes([y]) if is_classifier(self) else None
            features = features_of(P, classes)
            space = Space(column_labels(P, "P"))
            rule = self.learn(features, tables.whole, classes)
            return {"model_": Model(None, space, rule, classes)}

        return fit

    def shown_attributes(self) -> dict[str, Any]:
        rule, classes = self.model_.combiner, self.model_.classes
        shown = {"meta_model_": rule.estimator} if isinstance(rule, MetaLearner) else {}
        shown |= {"coef_": rule.weights} if isinstance(rule, WeightedSum) else {}
        return shown if classes is None else shown | {"classes_": classes}

    def fit(self, P: Any, y: Any) -> Self:
        """Fit on the calibration part's predictions and targets."""
        return self.fit_data(FitData(P, y))

    def predict(self, P: Any) -> np.ndarray | da.Array:
        """Combine each row of P; lazy for Dask and Zarr input."""
        return self.answer(Model.predict, P)

    @available_if(is_classifier)
    def predict_proba(self, P: Any) -> np.ndarray | da.Array:
        """Class shares in ``classes_`` order; lazy for Dask and Zarr input."""
        return self.answer(Model.predict_proba, P)


@stored()
class Mean(RegressorMixin, RuleEstimator):
    """The mean of the columns."""


@stored()
class MajorityVote(ClassifierMixin, RuleEstimator):
    """The most frequent label; among ties, the first in ``classes_``."""


@stored()
class LeastSquares(RegressorMixin, RuleEstimator):
    """The columns weighted by ``coef_``: least squares without an intercept."""

    def learn(self, features: Rows, part: Part, classes: np.ndarray | None) -> Combiner:
        # Columns that are equal but for rounding share a weight.
        R = triangle(features, part.y, part.weights)
        return WeightedSum(np.linalg.lstsq(R[:, :-1], R[:, -1], rcond=1e-10)[0])


class Stacking(RuleEstimator):
    """A meta model that is fitted on the predictions."""

    def __init__(
        self, meta_model: Any = None, max_train_rows: Any = "auto", random_state: Any = None
    ) -> None:
        keep_arguments(self, locals())

    def learn(self, features: Rows, part: Part, classes: np.ndarray | None) -> Combiner:
        usual, kind = "linear_regression", "regressor"
        if classes is not None:
            usual, kind = "logistic_regression", "classifier"
        seed = draw_seed(self.random_state)
        spec = usual if self.meta_model is None else self.meta_model
        learner = resolve_estimators([spec], None, kind, seed)
        if part.weights is not None:
            warn_of_unweighted(learner)
        fitted = fit_pool(
            learner, self.max_train_rows, features, part.y, seed, weights=part.weights
        )
        return MetaLearner(Pool(fitted.members, fitted.train_rows, classes))


@stored()
class StackedRegression(RegressorMixin, Stacking):
    """``meta_model``, by default linear regression, on the columns."""


@stored()
class StackedClassification(ClassifierMixin, Stacking):
    """``meta_model``, by default logistic regression, on the one-hot labels."""


_COMBINERS: dict[str, type] = {
    "gradientcobra": GradientCOBRA,
    "mixcobra": MixCOBRARegressor,
    "mean": Mean,
    "weighted_mean": LeastSquares,
    "stacking_regressor": StackedRegression,
    "combined_classifier": CombinedClassifier,
    "majority_vote": MajorityVote,
    "stacking_classifier": StackedClassification,
}


def resolve_combiner(spec: Any, params: Any, classifier: bool, seed: int) -> Any:
    """A fresh, seeded combiner from a name or an estimator, with its arguments checked."""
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
