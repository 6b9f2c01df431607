"""Every kind of input gives the same model; bad input names its cause."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError

from kfc_dask import GradientCOBRA
from kfc_dask.compute.hashing import Shuffle


def framed(a):
    return pd.Series(a) if a.ndim == 1 else pd.DataFrame(a).add_prefix("x")


def unknown_sizes(a):
    doubled = da.from_array(np.concatenate([a, a]), 90 + 20 * a.ndim)
    return doubled[da.arange(2 * len(a), chunks=doubled.chunks[:1]) < len(a)]


FORMS = {
    "list": lambda a: a.tolist(),
    "pandas": framed,
    "fortran": np.asfortranarray,
    "dask": lambda a: da.from_array(a, (37, 2) if a.ndim == 2 else 150),
    "empty blocks": lambda a: da.from_array(a, ((0, 5, 0, len(a) - 5, 0), *a.shape[1:])),
    "unknown sizes": unknown_sizes,
    "dask frame": lambda a: dd.from_pandas(framed(a), npartitions=2 + a.ndim),
    "zarr": lambda a: zarr.array(a, chunks=(64, 4)[: a.ndim]),
}


def small_model(**options):
    pool = ["ridge", ("random_forest_regressor", {"n_estimators": 3})]
    return GradientCOBRA(pool, **{"random_state": 3, "max_train_rows": 150} | options)


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_form_gives_the_same_model(friedman, form, scheduler, request):
    X, y = friedman
    expected = small_model().fit(X, y)
    answers = expected.predict(X)
    if scheduler == "cluster":
        request.getfixturevalue("client")
    model = small_model().fit(FORMS[form](X), FORMS[form](y))
    got = model.predict(FORMS[form](X))
    assert isinstance(got, np.ndarray if form in ("list", "pandas", "fortran") else da.Array)
    oracle.assert_close(got, answers, y)
    for name in ("X_k_", "y_k_", "X_l_", "y_l_"):
        np.testing.assert_array_equal(getattr(model, name), getattr(expected, name))


def test_persisted_input(friedman, client):
    X, y = friedman
    lazy = da.from_array(X, 90).persist(), dd.from_pandas(pd.Series(y), 3).persist()
    got = small_model().fit(*lazy).predict(lazy[0])
    oracle.assert_close(got, small_model().fit(X, y).predict(X), y)


def test_a_rewritten_zarr_array_is_read_anew(predictions, tmp_path, client):
    P, y, Q = predictions
    model = GradientCOBRA(bandwidth_list=[2]).fit(P, y, as_predictions=True)
    array = zarr.create_array(tmp_path / "q.zarr", data=Q)
    before = model.predict(array).persist()
    oracle.assert_close(before, model.predict(Q), y)
    array[:] = Q + 1
    oracle.assert_close(model.predict(array), model.predict(Q + 1), y)


@given(size=st.integers(1, 9000), seed=st.integers(0, 2**31 - 2), cut=st.floats(0, 1))
def test_the_shuffle_is_a_bijection_of_positions(size, seed, cut):
    shuffle, at = Shuffle(size, seed, "split"), int(cut * size)
    ranks = shuffle.ranks(0, size)
    np.testing.assert_array_equal(np.sort(ranks), np.arange(size))
    np.testing.assert_array_equal(np.r_[shuffle.ranks(0, at), shuffle.ranks(at, size)], ranks)


@pytest.mark.parametrize("size", [1000, 2**16, 100_003])
def test_samples_are_uniform_over_a_sorted_file(size):
    chosen = [np.flatnonzero(Shuffle(size, s, "x").ranks(0, size) < size // 20) for s in range(30)]
    chosen = np.concatenate(chosen)
    assert stats.chisquare(np.bincount(chosen * 20 // size)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(chosen % 8)).pvalue > 1e-3


@pytest.mark.parametrize("form", ["fortran", "dask", "zarr", "dask frame"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_that_are_not_finite(predictions, form, value, word):
    P, y, _ = predictions
    bad_P, bad_y, make = P.copy(), y.copy(), FORMS[form]
    bad_P[[141, 290], 2] = bad_y[[177, 299]] = value
    with pytest.raises(ValueError, match=f"{word} in column (2|'x2') of X, first at row 141"):
        GradientCOBRA().fit(make(bad_P), y, as_predictions=True)
    with pytest.raises(ValueError, match=f"{word} in y, first at row 177"):
        GradientCOBRA().fit(P, make(bad_y), as_predictions=True)
    model = GradientCOBRA().fit(make(P), y, as_predictions=True)
    with pytest.raises(ValueError, match=f"{word} in column (2|'x2') of X, first at row 141"):
        np.asarray(model.predict(make(bad_P[:200])))


class Faulty(DummyRegressor):
    def predict(self, X):
        return np.where(X[:, 0] > 1, np.nan, 0.0)


def test_a_faulty_base_estimator_is_named(friedman):
    X, y = friedman
    X[123, 0] = 2
    with pytest.raises(ValueError, match="NaN in the predictions of 'faulty', first at row 123"):
        GradientCOBRA(["ridge", Faulty()]).fit(X, y, X, y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda X, y: (X, y[1:]), "X has 400 rows and y has 399"),
        (lambda X, y: (unknown_sizes(X), y[1:]), "X has 400 rows and y has 399"),
        (lambda X, y: (X[:6], y[:6]), "Too few rows for the folds"),
        (lambda X, y: (X, y, X), "Both 'X_l' and 'y_l' must be provided together."),
        (lambda X, y: (X, y, X[:, 1:], y), "X has 5 features, but GradientCOBRA is expecting 6"),
        (lambda X, y: (X, y, None, None, 1.0), "split_ratio"),
        (lambda X, y: (X, y, None, None, 0.8, 0.5), "overlap"),
        (lambda X, y: (da.from_array(y), y), "must be a 2-D"),
        (lambda X, y: (X, da.from_array(X)), "y must be one column"),
        (lambda X, y: (da.from_array(X[:0]), y), "X is empty"),
        (lambda X, y: (X, ["a"] * len(y)), "Expected numbers in y"),
    ],
)
def test_bad_data(friedman, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small_model().fit(*arguments(*friedman))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"bandwidth_list": [1, 0]}, "bandwidth_list must be positive"),
        ({"bandwidth_list": [np.nan]}, "bandwidth_list must be positive"),
        ({"bandwidth_list": []}, "at least one"),
        ({"kernel": "gauss"}, "Unknown kernel 'gauss'. Known: biweight, cauchy"),
        ({"kernel_params": {"gamma": 1}}, "Unknown parameter 'gamma'"),
        ({"kernel": "cobra", "kernel_params": {"threshold": -1}}, "threshold must be positive"),
        ({"distance": "l3"}, "Unknown distance"),
        ({"loss": "brier"}, "Unknown loss"),
        ({"aggregator": "weighted_vote"}, "Unknown aggregator"),
        ({"estimators": ["ridg"]}, "Unknown regressor 'ridg'. Known: .*ridge"),
        ({"estimators": []}, "at least one estimator"),
        ({"estimators": [("ridge", {"alfa": 1})]}, "Invalid parameter 'alfa'"),
        ({"estimators_params": {"rige": {}}}, "Unknown estimator in estimators_params"),
        ({"max_train_rows": {"rige": 5}}, "Unknown estimator in max_train_rows"),
        ({"max_train_rows": 0}, "max_train_rows must be"),
        ({"query_chunk": 0}, "query_chunk must be"),
        ({"min_weight": -1}, "min_weight must be"),
        ({"n_cv": 1}, "n_cv"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_the_data_is_read(params, message):
    def unreadable(block):
        raise AssertionError("the data was read")

    X = da.ones((50, 2)).map_blocks(unreadable, meta=np.empty((0, 0)))
    with pytest.raises(ValueError, match=message):
        GradientCOBRA(**params).fit(X, X[:, 0])


@pytest.mark.parametrize("form", ["pandas", "dask frame"])
def test_bad_queries_fail_at_the_call(friedman, form):
    X, y = friedman
    with pytest.raises(NotFittedError):
        GradientCOBRA().predict(X)
    frame = FORMS[form](X)
    model = small_model().fit(frame, y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list(frame.columns[::-1])])
    with pytest.raises(ValueError, match="unseen at fit time:\n- z"):
        model.predict(frame.rename(columns={"x1": "z"}))
    with pytest.raises(ValueError, match="bandwidth must be positive"):
        model.predict(frame, bandwidth=0)
    with pytest.raises(ValueError, match="X has 5 features"):
        small_model().fit(X, y).predict(da.from_array(X[:, 1:]))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        oracle.assert_close(model.predict(X), model.predict(frame), y)


def test_a_failed_fit_leaves_the_model_as_it_was(predictions):
    P, y, Q = predictions
    model = GradientCOBRA().fit(P, y, as_predictions=True)
    before = model.predict(Q)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(P[:, :2] * np.nan, y, as_predictions=True)
    np.testing.assert_array_equal(model.predict(Q), before)
