"""scikit-learn's and LightGBM's models load without ``trusted=``, and little else does."""

import io
import json
import os
from functools import partial
from zipfile import ZipFile

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn import (
    cluster,
    compose,
    datasets,
    decomposition,
    feature_selection,
    impute,
    kernel_approximation,
    model_selection,
    preprocessing,
)
from sklearn.gaussian_process import kernels
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline, make_union

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.io.store.foreign import _with_schema, dump_objects, load_objects
from kfc_dask.pool.members import apply_estimator
from kfc_dask.pool.specs import known_estimators, resolve_estimators
from kfc_dask.pool.training import fit_pool

pytestmark = pytest.mark.filterwarnings("ignore")
rng = np.random.default_rng(0)
X = rng.uniform(1, 3, (60, 3))
TARGETS = {"regressor": X.sum(axis=1) + rng.random(60), "classifier": np.arange(60) % 3}
FRAME = pd.DataFrame(X, columns=list("abc")).assign(town=pd.Categorical(list("xyz") * 20))
FEW = {"n_estimators": 2, "max_iter": 3}
WRAPPERS = {
    "fixed_threshold_classifier",
    "one_vs_one_classifier",
    "one_vs_rest_classifier",
    "output_code_classifier",
    "self_training_classifier",
    "tuned_threshold_classifier_cv",
}
SEVERAL_TARGETS = ("multi_output_", "multi_task_", "regressor_chain", "classifier_chain")


def check(estimators, kind, X=X, y=None):
    """Fit as members, then store and load as ``save`` and ``load`` do."""
    y = TARGETS[kind] if y is None else y
    members = resolve_estimators(estimators, None, kind, 0)
    fitted = fit_pool(members, None, from_memory(X), from_memory(y), 0).members
    loaded = load_objects(dump_objects(list(fitted.values())), [], False)
    for (name, member), again in zip(fitted.items(), loaded, strict=True):
        expected = apply_estimator(name, member, X)
        np.testing.assert_array_equal(apply_estimator(name, again, X), expected, name)


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in TARGETS for name in known_estimators(kind)]
)
def test_every_estimator_that_can_be_named(kind, name):
    inner = Ridge() if kind == "regressor" else LogisticRegression()
    rows, y, params = X, TARGETS[kind], {}
    if name in WRAPPERS:
        params, y = {"estimator": inner}, y % 2
    elif name.startswith(("stacking", "voting")):
        params = {"estimators": [("inner", inner)]}
    elif name in ("cca", "pls_canonical"):
        params = {"n_components": 1}
    elif name == "isotonic_regression":
        rows = X[:, :1]
    elif name.startswith(SEVERAL_TARGETS):
        params = {} if name.startswith("multi_task") else {"estimator": inner}
        with pytest.raises((ValueError, IndexError), match=f"fitting the base estimator '{name}'"):
            check([(name, params)], kind)
        return
    defaults = known_estimators(kind)[name](**params).get_params(deep=False)
    params |= {key: few for key, few in FEW.items() if key in defaults and "quantile" not in name}
    check([(name, params)], kind, rows, y)


def test_a_wrapper_says_what_it_lacks():
    with pytest.raises(TypeError, match="'voting_regressor' needs the parameter 'estimators'"):
        resolve_estimators(["voting_regressor"], None, "regressor", 0)
    params = {"voting_regressor": {"estimators": [("ridge", Ridge())]}}
    (voting,) = resolve_estimators(["voting_regressor"], params, "regressor", 0).values()
    assert isinstance(voting.get_params()["ridge"], Ridge)


def variants(name, key, values, **fixed):
    return [(name, {key: value, **fixed}) for value in values]


@pytest.mark.parametrize("kind", TARGETS)
def test_other_settings(kind):
    metrics = ["manhattan", "chebyshev", "canberra"]
    check(
        [
            *variants(f"mlp_{kind}", "solver", ["adam", "sgd", "lbfgs"], max_iter=3),
            (f"mlp_{kind}", {"early_stopping": True, "max_iter": 3}),
            *variants(f"k_neighbors_{kind}", "metric", metrics, algorithm="ball_tree"),
            (f"k_neighbors_{kind}", {"p": 3}),
            (f"gaussian_process_{kind}", {"kernel": 2 * kernels.Matern() + kernels.WhiteKernel()}),
        ],
        kind,
    )
    boosting = f"hist_gradient_boosting_{kind}"
    check(variants(boosting, "early_stopping", [False, True], max_iter=3), kind, FRAME)


def test_other_losses():
    losses = ["absolute_error", "gamma", "poisson", "quantile"]
    older = ["absolute_error", "huber", "quantile"]
    check(
        [
            *variants("hist_gradient_boosting_regressor", "loss", losses, max_iter=3, quantile=0.3),
            *variants("gradient_boosting_regressor", "loss", older, n_estimators=2),
            *variants("tweedie_regressor", "link", ["log", "identity"], power=1.5),
            *variants("sgd_regressor", "loss", ["huber", "squared_epsilon_insensitive"]),
        ],
        "regressor",
    )
    check(
        [
            ("gradient_boosting_classifier", {"loss": "exponential", "n_estimators": 2}),
            *variants("sgd_classifier", "loss", ["log_loss", "modified_huber", "squared_hinge"]),
            *variants("calibrated_classifier_cv", "method", ["isotonic", "temperature"], cv=2),
        ],
        "classifier",
        y=TARGETS["classifier"] % 2,
    )


@pytest.mark.parametrize(
    "step",
    [
        preprocessing.StandardScaler(),
        preprocessing.RobustScaler(),
        preprocessing.PowerTransformer(),
        preprocessing.QuantileTransformer(n_quantiles=9),
        preprocessing.PolynomialFeatures(),
        preprocessing.SplineTransformer(),
        preprocessing.KBinsDiscretizer(),
        preprocessing.FunctionTransformer(np.log1p),
        impute.SimpleImputer(add_indicator=True),
        impute.KNNImputer(),
        make_union(decomposition.PCA(2), cluster.KMeans(2)),
        kernel_approximation.Nystroem(n_components=5),
        feature_selection.SelectKBest(feature_selection.f_regression, k=2),
        feature_selection.SelectFromModel(Ridge()),
        feature_selection.RFECV(Ridge(), cv=2),
    ],
    ids=lambda step: type(step).__name__,
)
def test_pipeline_steps(step):
    check([make_pipeline(step, Ridge())], "regressor")


@pytest.mark.parametrize("encoder", ["OneHotEncoder", "OrdinalEncoder", "TargetEncoder"])
def test_columns_of_a_frame(encoder):
    categories = compose.make_column_selector(dtype_include="category")
    step = (getattr(preprocessing, encoder)(), categories)
    columns = compose.make_column_transformer(step, remainder="passthrough")
    check([make_pipeline(columns, Ridge())], "regressor", FRAME)


def test_splitters_and_searches():
    splitters = [
        model_selection.KFold(2),
        model_selection.RepeatedKFold(n_splits=2, n_repeats=1),
        model_selection.ShuffleSplit(2),
        model_selection.TimeSeriesSplit(2),
        model_selection.LeaveOneOut(),
    ]
    search = partial(model_selection.GridSearchCV, Ridge(), {"alpha": [1, 2]}, cv=2)
    scorings = [None, "r2", "neg_mean_absolute_error"]
    spread = {"alpha": [1, 2, 3]}
    check(
        [
            *variants("lasso_cv", "cv", splitters, alphas=2),
            *(search(scoring=scoring) for scoring in scorings),
            search(scoring=scorings[1:], refit="r2"),
            model_selection.RandomizedSearchCV(Ridge(), spread, n_iter=2, cv=2),
        ],
        "regressor",
    )


@pytest.mark.parametrize("kind", TARGETS)
def test_lightgbm(kind):
    y, options = TARGETS[kind], {"n_estimators": 5, "min_child_samples": 3, "verbose": -1}
    model = getattr(lightgbm, f"LGBM{kind.title()}")(**options, n_jobs=1)
    check([model], kind, FRAME)
    stopping = lightgbm.early_stopping(2, verbose=False)
    model.fit(FRAME[:45], y[:45], eval_set=[(FRAME[45:], y[45:])], callbacks=[stopping])
    booster = lightgbm.train(options | {"n_jobs": 1}, lightgbm.Dataset(FRAME, y))
    stopped, held = load_objects(dump_objects([model, {"booster": booster}]), [], False)
    assert stopped.best_iteration_ == model.best_iteration_ > 0
    np.testing.assert_array_equal(stopped.predict(FRAME), model.predict(FRAME))
    np.testing.assert_array_equal(held["booster"].predict(FRAME), booster.predict(FRAME))


@pytest.mark.parametrize(
    "function",
    [
        np.loadtxt,
        joblib.load,
        partial(joblib.load),
        os.path.expanduser,
        datasets.load_files,
        lightgbm.Booster,
    ],
)
def test_other_functions_need_trust(function):
    data = dump_objects([preprocessing.FunctionTransformer(function)])
    with pytest.raises(ValueError, match="trusted="):
        load_objects(data, [], False)


CALLS = []


def marker(*arguments):
    """Harmless, and shows whether loading has called it."""
    CALLS.append(arguments)
    return {}


def as_node(thing):
    with ZipFile(io.BytesIO(dump_objects([thing]))) as archive:
        return json.loads(archive.read("schema.json"))["content"][0]


def as_key_type(thing):
    return lambda node: node["key_types"].update(content=[as_node(thing)])


def as_class(node):
    node.update(__module__=marker.__module__, __class__="marker")


def under_the_identity_of_a_key_type(node):
    (first, second) = node["content"]
    first["__id__"] = second["key_types"]["content"][0]["__id__"]


@pytest.mark.parametrize(
    ("thing", "change"),
    [
        ({"key": 1}, as_key_type(marker)),
        ({"key": 1}, as_key_type(partial(marker, 1))),
        ({"key": 1}, as_key_type(get_scorer("r2"))),
        ([marker, {"key": 1}], under_the_identity_of_a_key_type),
        ([np.ones(1)], as_class),
        (np.ones(1), as_class),
        ({"key": 1}, as_class),
        (partial(marker), lambda node: node["content"].update(func=as_node(get_scorer("r2")))),
        (
            get_scorer("r2"),
            lambda node: node["content"]["content"].update(_response_method=as_node("fit")),
        ),
    ],
)
def test_loading_calls_nothing_that_the_file_names_even_if_it_is_trusted(thing, change):
    data = dump_objects([thing])
    with ZipFile(io.BytesIO(data)) as archive:
        schema = json.loads(archive.read("schema.json"))
    change(schema["content"][0])
    for trusted in ([], [marker]):
        with pytest.raises(ValueError, match=r"could run code|trusted="):
            load_objects(_with_schema(data, schema), trusted, False)
    assert not CALLS


def test_a_known_name_is_known_only_in_its_own_role():
    data = dump_objects([np.ones(1)])
    with ZipFile(io.BytesIO(data)) as archive:
        schema = json.loads(archive.read("schema.json"))
    schema["content"][0].update(__module__="sklearn.utils.validation", __class__="check_array")
    with pytest.raises(ValueError, match=r"check_array.*trusted="):
        load_objects(_with_schema(data, schema), [], False)


def test_a_partial_of_the_users_function_opens_with_trust_in_that_function():
    data = dump_objects([partial(marker, 1)])
    with pytest.raises(ValueError, match=r"\['test_trust.marker'\]"):
        load_objects(data, [], False)
    assert load_objects(data, [marker], False)[0].args == (1,)
    assert not CALLS
