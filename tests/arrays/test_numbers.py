"""Data on which a careless sum is wrong without an error."""

import warnings

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_predictions
from sklearn.dummy import DummyRegressor

import kfc_dask
from kfc_dask import GradientCOBRA, KFCRegressor, MixCOBRARegressor

(P, y), (Q, truth) = noisy_predictions(2000), noisy_predictions(300, seed=1)
FORMS = pytest.mark.parametrize("wrap", [np.asarray, lambda a: da.from_array(a, 170)])


def fitted(P, y, **options):
    return GradientCOBRA(random_state=0, **options).fit(P, y, as_predictions=True)


@pytest.mark.parametrize("distance", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("share", [2, 1000], ids=["halves", "two rows"])
def test_float32_gives_way_where_clusters_lie_far_apart(distance, share):
    far = 1e7 * (np.arange(len(y)) % share == 0)
    single, double = (
        fitted(P + far[:, None], y + far, dtype=dtype, distance=distance)
        for dtype in ("float32", "float64")
    )
    assert single.dtype_ == "float64"
    np.testing.assert_array_equal(single.predict(Q + 1e7), double.predict(Q + 1e7))


def test_float32_gives_way_where_only_the_targets_lie_far_apart():
    group = np.arange(len(y)) % 2
    points, options = P + 100 * group[:, None], {"dtype": "float32", "norm_constant": 1e8}
    assert fitted(points, y + 1e8 * group, bandwidth_list=[3], **options).dtype_ == "float64"
    assert fitted(points, y + group, dtype="float32").dtype_ == "float32"


def test_a_narrower_bandwidth_than_the_fitted_one_is_summed_in_double():
    single, double = (fitted(P, y, dtype=dtype) for dtype in ("float32", "float64"))
    np.testing.assert_array_equal(*(m.predict(P, bandwidth=1e6) for m in (single, double)))


@FORMS
@pytest.mark.parametrize(("row", "value"), [(7, 1e12), (0, -1e4), (1999, 1e200)])
def test_a_wild_prediction_is_named_where_it_would_decide_the_stack(wrap, row, value):
    wild = P.copy()
    wild[row, 2] = value
    with pytest.raises(ValueError, match=f"Row {row} has a wild value in column 2 of X"):
        fitted(wrap(wild), y, aggregator="residual_mean")


def test_a_far_row_whose_target_follows_is_no_error():
    points, targets = np.vstack([P, P[:1] * 1000]), np.append(y, y[0] * 1000)
    with pytest.warns(UserWarning, match="target of row 2000"):
        model = fitted(points, targets, aggregator="residual_mean")
    assert model.score(Q, truth) > 0.85


@FORMS
@pytest.mark.parametrize("aggregator", ["weighted_mean", "residual_mean"])
@pytest.mark.parametrize("row", [0, 7])
def test_a_wild_target_is_named(wrap, aggregator, row):
    wild = np.where(np.arange(len(y)) == row, 1e12, y)
    with pytest.warns(UserWarning, match=f"target of row {row}, 1e\\+12"):
        model = fitted(wrap(P), wild, aggregator=aggregator)
    assert np.isfinite(model.optimization_outputs_["history"]["score"]).all()


@FORMS
def test_a_member_in_cents_among_euros_is_named(wrap):
    with pytest.warns(UserWarning, match="range of column 1 of X is .* times the target's"):
        fitted(wrap(P * [1, 100, 1, 1]), y)
    with pytest.warns(UserWarning, match="column 3 of pred_features"):
        MixCOBRARegressor(max_iter=1).fit(wrap(P), y, pred_features=P * [1, 1, 1, 100])


@pytest.mark.parametrize("scales", [1, 100, [1, 0, 1e-3, 1e-3]], ids=["alike", "all", "weak"])
def test_ordinary_members_raise_no_warning(scales):
    with warnings.catch_warnings(action="error"):
        assert fitted(P * scales, y).score(Q * scales, truth) > 0.85


@pytest.mark.parametrize("scale", [1e-250, 1e-6, 1, 1e250])
def test_the_cosine_at_any_scale(scale):
    A = np.vstack([P[:20] - 10, np.zeros(4)])
    expected = oracle.distances(A, A, "cosine")
    assert (expected[-1] == 1).all()
    found = kfc_dask.pairwise_distances(A * scale, distance="cosine")
    np.testing.assert_allclose(found, expected, atol=1e-14)


class Picky(DummyRegressor):
    def predict(self, X):
        if (X[:, 0] > 99).any():
            raise ArithmeticError("too large")
        return super().predict(X)


@FORMS
def test_a_member_that_raises_is_named_with_the_row(wrap):
    bad = np.where(np.arange(len(y))[:, None] == 1234, 100.0, P)
    for work in (
        lambda: GradientCOBRA(["ridge", Picky()], cross_fit=2).fit(wrap(bad), y),
        lambda: GradientCOBRA(["ridge", Picky()]).fit(wrap(P), y, wrap(bad), y),
        lambda: np.asarray(GradientCOBRA([Picky()]).fit(P, y).predict(wrap(bad))),
        lambda: np.asarray(KFCRegressor(["euclidean"], Picky()).fit(P, y).predict(wrap(bad))),
    ):
        with pytest.raises(ArithmeticError, match=r"(?s)base estimator '(picky|eucl).*row 1234\."):
            work()


@pytest.mark.parametrize("kind", ["plain", "collinear", "far apart", "twins", "tiny", "huge"])
def test_wide_points_summed_by_products_lose_no_digits(kind, monkeypatch):
    monkeypatch.setattr("kfc_dask.compute.sums.FEWEST_SHORTCUT_PAIRS", 1)
    rng = np.random.default_rng(0)
    points, target = rng.normal(size=(1100, 17)), rng.normal(size=901)
    points += {"collinear": 30 * points[:, :1], "far apart": 1e6 * (points[:, :1] > 0)}.get(kind, 0)
    rows, queries = points[:901], points[:199] if kind == "twins" else points[901:]
    unit = {"tiny": 1e-90, "huge": 1e120}.get(kind, 1.0)
    h = 2 / oracle.scale(target, 17)
    model = fitted(rows * unit, target, bandwidth_list=[h / unit])
    expected = oracle.predict(rows, target, queries, h)
    oracle.assert_close(model.predict(queries * unit), expected, target)


def test_rows_and_queries_that_repeat_are_summed_once_and_alike(monkeypatch):
    monkeypatch.setattr("kfc_dask.engines.base.FEWEST_SHORTCUT_PAIRS", 1)
    rng = np.random.default_rng(0)
    rows, queries = (3 * rng.normal(size=(2, 900, 2))).round() / 2 + [0, 0.25]
    rows[::2] += rng.normal(size=(450, 2))
    target = rng.normal(size=900)
    found = fitted(rows, target, bandwidth_list=[1]).predict(queries)
    oracle.assert_close(found, oracle.predict(rows, target, queries, 1), target)
