"""Labelled results, and inputs beyond the plain table: grids, sparse matrices and text."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from conftest import noisy_predictions, nothing_computed
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

import kfc_dask
from kfc_dask import (
    AutoCOBRARegressor,
    CombinedClassifier,
    GradientCOBRA,
    KFCRegressor,
    MixCOBRARegressor,
    SuperLearner,
)


class Counting(Ridge):
    rows = 0

    def predict(self, X):
        Counting.rows += len(X)
        return super().predict(X)


@pytest.fixture
def table(friedman):
    index = pd.date_range("2024-01-01", periods=400, name="day")
    return pd.DataFrame(friedman[0], index, list("abcdef")), friedman[1]


def test_a_frame_has_the_methods_results_from_one_pass(table):
    X, y = table
    model = GradientCOBRA([Counting(), "svr"], query_chunk=90).fit(X, y)
    values = np.column_stack([model.predict(X), model.predict_interval(X, 0.8), model.support(X)])
    expected = pd.DataFrame(values, X.index, ["prediction", "lower", "upper", "support"])
    Counting.rows = 0
    pd.testing.assert_frame_equal(model.predict_frame(X, interval=0.8, support=True), expected)
    lazy = dd.from_pandas(X, npartitions=3)
    found = model.predict_frame(lazy, interval=0.8, support=True)
    assert found.divisions == lazy.divisions
    pd.testing.assert_frame_equal(found.compute(), expected, check_freq=False)
    assert Counting.rows == 2 * len(X)
    assert lazy.assign(guess=found["prediction"]).compute()["guess"].notna().all()
    polars = model.predict_frame(pl.from_pandas(X), interval=0.8, support=True)
    assert isinstance(polars, pl.DataFrame) and polars.columns == list(expected)
    np.testing.assert_allclose(polars.to_numpy(), values)


def test_a_classifiers_frame(friedman):
    X, y = friedman[0], np.where(friedman[1] > 14, "high", "low")
    model = CombinedClassifier(["logistic_regression"]).fit(X, y)
    with nothing_computed():
        lazy = model.predict_frame(da.from_array(X, (150, 6)), proba=True)
    for found in model.predict_frame(X, proba=True), lazy.compute():
        assert list(found) == ["prediction", "proba_high", "proba_low"]
        assert found.index.tolist() == list(range(400))
        assert found["prediction"].tolist() == model.predict(X).tolist()
        np.testing.assert_allclose(found.iloc[:, 1:], model.predict_proba(X))
    with pytest.raises(ValueError, match="interval needs a regressor"):
        model.predict_frame(X, interval=0.9)
    with pytest.raises(ValueError, match="calibration rows"):
        SuperLearner(["ridge"]).fit(*friedman).predict_frame(X, support=True)


@pytest.fixture
def grid():
    P, y = noisy_predictions(30 * 7)
    coords = {"time": pd.date_range("2024-01-01", periods=30), "station": list("ABCDEFG")}
    truth = xr.DataArray(y.reshape(30, 7), coords).assign_coords(height=("station", range(7)))
    X = xr.DataArray(P.reshape(30, 7, 4), coords | {"member": list("wxyz")})
    return X.assign_coords(height=truth.height), truth, pd.DataFrame(P, columns=list("wxyz")), y


@pytest.mark.parametrize("chunks", [None, {"time": 8, "station": 3, "member": 1}])
def test_a_grid_is_the_table_of_its_cells(grid, chunks):
    X, truth, P, y = grid
    X = X.transpose("time", "member", "station")
    X = X.chunk(chunks) if chunks else X
    given = {"sample_weight": truth.height + 1, "groups": truth.time, "as_predictions": True}
    model = GradientCOBRA(random_state=0).fit(X, truth.T, **given)
    flat = {"sample_weight": np.tile(np.arange(1, 8), 30), "groups": truth.time.values.repeat(7)}
    expected = (
        GradientCOBRA(random_state=0).fit(P, y, **given | flat).predict_frame(P, interval=0.9)
    )
    with nothing_computed():
        found = model.predict_dataset(X, "member", interval=0.9)
    assert set(found.coords) == {"time", "station", "height"}
    for name in expected:
        xr.testing.assert_allclose(
            found[name], truth.copy(data=expected[name].to_numpy().reshape(30, 7))
        )
    assert len(model.update(X[:2], truth[:2], groups=truth.time[:2]).y_l_) == 32 * 7


def test_labels_on_a_grid_and_grids_that_do_not_match(grid):
    X, truth, P, _ = grid
    model = CombinedClassifier(["logistic_regression"]).fit(X, xr.where(truth > 10, "wet", "dry"))
    found = model.predict_dataset(X, "member", proba=True)
    assert found["prediction"].values.ravel().tolist() == model.predict(P).tolist()
    with pytest.raises(ValueError, match="y is not on the grid of X"):
        GradientCOBRA().fit(X, truth[:, ::-1])
    with pytest.raises(ValueError, match="all of them but the one"):
        GradientCOBRA().fit(X, truth.values)
    with pytest.raises(ValueError, match="same order"):
        model.predict_dataset(X[..., ::-1], "member")
    with pytest.raises(ValueError, match="got 'model'"):
        model.predict_dataset(X, "model")


@pytest.mark.parametrize("form", ["csr", "coo", "dask"])
def test_a_sparse_matrix_stays_sparse(form, tmp_path):
    narrow = sparse.random_array((600, 8), density=0.4, rng=0)
    X, y = sparse.hstack([narrow, sparse.csr_array((600, 300_000))], "csr"), narrow @ np.arange(8)
    members = [Ridge(solver="lsqr", tol=1e-12)]
    model = GradientCOBRA(members, cross_fit=3, bandwidth_list=[2], random_state=0)
    expected = model.fit(narrow.toarray(), y).predict(narrow.toarray())
    given = (
        da.from_array(sparse.csr_matrix(X), (250, -1), asarray=False)
        if form == "dask"
        else X.asformat(form)
    )
    model.fit(given, y).save(tmp_path / "model")
    assert model.train_rows_ == {"ridge": 600}
    stored = kfc_dask.load(tmp_path / "model").predict_to_zarr(given, tmp_path / "out.zarr")
    np.testing.assert_allclose(stored[:], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "form", [list, pd.Series, pl.Series, lambda t: dd.from_pandas(pd.Series(t), 3)]
)
def test_a_column_of_text_reaches_the_members(form, tmp_path):
    rng = np.random.default_rng(0)
    y, words = (
        rng.integers(2, size=300),
        np.array([["poor", "bad", "dull"], ["fine", "good", "great"]]),
    )
    texts = [f"a {words[label, rng.integers(3)]} film" for label in y]
    members = [
        make_pipeline(TfidfVectorizer(), kind()) for kind in (LogisticRegression, MultinomialNB)
    ]
    CombinedClassifier(members).fit(form(texts), y).save(tmp_path)
    model = kfc_dask.load(tmp_path).update(["a good one"], [1])
    assert np.asarray(model.predict(form(texts))).tolist() == y.tolist()


@pytest.mark.parametrize("model", [MixCOBRARegressor(), KFCRegressor(), AutoCOBRARegressor()])
def test_estimators_that_read_X_themselves_say_so(model):
    with pytest.raises(TypeError, match=r"sparse matrix.*GradientCOBRA"):
        model.fit(sparse.eye_array(50), np.arange(50))
    with pytest.raises(ValueError, match=r"of text.*GradientCOBRA"):
        model.fit(["some words"] * 50, np.arange(50))


def test_several_targets(friedman):
    X, y = friedman
    one = GradientCOBRA(["ridge"], random_state=0)
    both = MultiOutputRegressor(one).fit(X, np.column_stack([y, -y])).predict(X)
    np.testing.assert_allclose(both, np.outer(one.fit(X, y).predict(X), [1, -1]))
