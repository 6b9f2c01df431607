"""Cross-validated scores and the searches on top of them."""

from functools import partial

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_predictions
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import KFold, LeaveOneOut, PredefinedSplit

from kfc_dask import GradientCOBRA
from kfc_dask.tuning.search import search_range

CANDIDATES = np.random.default_rng(0).permutation(np.r_[np.geomspace(0.01, 3000, 21), 1, 2, 2, 4])


def tuned(P, y, **options):
    options = {"bandwidth_list": CANDIDATES, "random_state": 0} | options
    return GradientCOBRA(**options).fit(P, y, as_predictions=True)


def assert_scores(model, y, distance=("euclidean", {}), kernel=("rbf", {}), **options):
    Y, history = np.asarray(model.Y_l_norm_), model.optimization_outputs_["history"]
    D, folds = oracle.distances(Y, Y, distance[0], **distance[1]), model.cv_folds_
    expected = [
        oracle.cv_score(oracle.log_weights(h * D, kernel[0], **kernel[1]), y, folds, **options)
        for h in history["bandwidth"]
    ]
    np.testing.assert_allclose(history["score"], expected, rtol=1e-4)


@pytest.mark.parametrize("kernel", oracle.KERNELS, ids=str)
@pytest.mark.parametrize("distance", oracle.DISTANCES, ids=str)
def test_scores_for_every_distance_and_kernel(distance, kernel):
    P, y = noisy_predictions(150)
    P = np.round(P / 3) if distance[0] == "hamming" else P
    names = {"distance": distance[0], "distance_params": distance[1], "kernel": kernel[0]}
    model = tuned(P, y, **names, kernel_params=kernel[1])
    np.testing.assert_array_equal(model.optimization_outputs_["history"]["bandwidth"], CANDIDATES)
    assert_scores(model, y, distance, kernel)


@pytest.mark.parametrize(
    ("name", "params"),
    [("mae", {}), ("huber", {"delta": 0.4}), ("quantile", {"tau": 0.8}), ("mape", {})],
)
def test_scores_for_every_loss(predictions, name, params):
    P, y, _ = predictions
    model = tuned(P, y, loss=name.upper(), loss_params=params)
    assert_scores(model, y, score=partial(oracle.loss, name=name, **params))


@given(
    columns=st.sampled_from([1, 3, 30]),
    seed=st.integers(0, 99),
    kernel=st.sampled_from(oracle.KERNELS),
    min_weight=st.sampled_from([0, 1e-300, 1e-8]),
    chunk=st.integers(20, 120),
)
def test_scores_on_heavy_tails(columns, seed, kernel, min_weight, chunk):
    rng = np.random.default_rng(seed)
    P = rng.standard_t(2, size=(90, columns))
    y = P.mean(axis=1) + 0.1 * rng.standard_t(3, size=90)
    options = {"min_weight": min_weight, "calibration_chunk": chunk}
    model = tuned(P, y, kernel=kernel[0], kernel_params=kernel[1], **options)
    assert_scores(model, y, kernel=kernel, min_weight=min_weight)


@pytest.mark.parametrize("kernel", ["rbf", "biweight", "cauchy"])
def test_an_own_distance_is_binned_too(kernel):
    P, y = noisy_predictions(1500)
    model = tuned(P, y, distance=cdist, kernel=kernel, bandwidth_list=[0.3, 3, 30])
    assert_scores(model, y, kernel=(kernel, {}))


def test_own_kernel_and_loss(predictions):
    P, y, _ = predictions
    model = tuned(P, y, kernel=lambda u: 1 / (1 + u), loss=root_mean_squared_error)
    assert_scores(model, y, kernel=("cauchy", {}), score=root_mean_squared_error)


@pytest.mark.parametrize("cv", [KFold(3), LeaveOneOut(), PredefinedSplit(np.arange(60) // 50)])
def test_own_folds(cv):
    P, y = noisy_predictions(60)
    model = tuned(P, y, cv=cv)
    for (train, test), fold in zip(cv.split(P), model.cv_folds_, strict=True):
        np.testing.assert_array_equal(fold.eval_idx, test)
        np.testing.assert_array_equal(fold.train_idx, train)
    assert_scores(model, y)


def test_predefined_folds_must_cover_the_rows(predictions):
    with pytest.raises(ValueError, match="covers 2 rows, and there are 300 calibration rows"):
        tuned(*predictions[:2], cv=PredefinedSplit([0, 1]))


def test_validation_rows_are_a_sample_scored_against_whole_folds(predictions):
    P, y, _ = predictions
    seen = []

    def loss(truth, guess):
        seen.extend(truth)
        return (truth - guess) ** 2

    model = tuned(P, y, loss=loss, max_validation_rows=50, bandwidth_list=[1, 5])
    scored = np.flatnonzero(np.isin(y, seen))
    assert len(scored) == 50
    folds = [(train, np.intersect1d(test, scored), i) for train, test, i in model.cv_folds_]
    logs = -oracle.distances(model.Y_l_norm_, model.Y_l_norm_)
    expected = [oracle.cv_score(h * logs, y, folds) for h in (1, 5)]
    np.testing.assert_allclose(model.optimization_outputs_["history"]["score"], expected, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["rbf", "triweight", "cauchy"])
def test_chunks_and_workers_do_not_change_the_search(predictions, kernel, request):
    P, y, _ = predictions
    options = {"bandwidth_list": None, "kernel": kernel, "max_validation_rows": 200}
    expected = tuned(P, y, **options).optimization_outputs_
    for scheduler in ("threads", "cluster"):
        if scheduler == "cluster":
            request.getfixturevalue("client")
        lazy = da.from_array(P, (71, 2)), da.from_array(y, 113)
        got = tuned(*lazy, calibration_chunk=130, **options).optimization_outputs_
        assert got["bandwidth"] == expected["bandwidth"]
        np.testing.assert_allclose(got["history"], expected["history"], rtol=1e-10)


@pytest.mark.parametrize("distance", ["euclidean", "sqeuclidean", "cosine"])
def test_the_default_range_matches_a_wide_grid(predictions, distance):
    P, y, _ = predictions
    model = tuned(P, y, bandwidth_list=None, distance=distance)
    wide = tuned(P, y, bandwidth_list=np.geomspace(1e-4, 1e8, 1000), distance=distance)
    assert model.optimization_outputs_["score"] <= wide.optimization_outputs_["score"] * (1 + 1e-4)
    assert_scores(model, y, (distance, {}))


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e5, 0), (1, 1e6), (0.01, -300)])
def test_the_default_range_ignores_unit_and_offset(predictions, unit, offset):
    P, y, Q = predictions
    expected = tuned(P, y, bandwidth_list=None).predict(Q)
    model = tuned(P * unit + offset, y * unit + offset, bandwidth_list=None)
    oracle.assert_close((model.predict(Q * unit + offset) - offset) / unit, expected, y, 1e-7)


@pytest.mark.parametrize("best", [1e-5, 3.0, 1e6])
def test_a_winner_on_the_edge_widens_the_range(best):
    search = search_range(lambda h: 1 + np.log(h / best) ** 2, 2 ** np.arange(0, 4, 0.25), 300)
    assert search.candidates[search.best, 0] == pytest.approx(best, rel=0.02)


def test_max_iter_bounds_the_steps(predictions):
    assert tuned(*predictions[:2], bandwidth_list=None, max_iter=1).n_iter_ == 1
    assert tuned(*predictions[:2], bandwidth_list=None).n_iter_ == 2


def test_the_middle_of_tied_candidates_wins(predictions):
    P, y, _ = predictions
    assert tuned(P, y, kernel="naive", bandwidth_list=[1e-9, 2e-9, 3e-9]).bandwidth_ == 2e-9


def test_one_candidate_skips_tuning(predictions):
    model = tuned(predictions[0][:2], predictions[1][:2], bandwidth_list=[3])
    assert (model.bandwidth_, model.n_iter_) == (3, 1)
    assert model.optimization_outputs_["evaluations"] == 0


@pytest.mark.parametrize(
    ("rows", "grouped", "folds"), [(1500, False, 1), (1500, True, 5), (1499, False, 5)]
)
def test_a_sample_far_smaller_than_a_fold_of_single_rows_comes_from_one(rows, grouped, folds):
    P, y = noisy_predictions(rows)
    model = GradientCOBRA(bandwidth_list=[3, 30], max_validation_rows=15, random_state=0)
    model.fit(P, y, as_predictions=True, groups=np.arange(rows) // 3 if grouped else None)
    smoother, Y = model.model_.smoother, np.asarray(model.Y_l_norm_)
    sample = smoother.holdout.sample(smoother.calibration.rows).gather().number
    scored = [(seen, np.intersect1d(held, sample), at) for seen, held, at in model.cv_folds_]
    scored = [split for split in scored if len(split[1])]
    assert (len(sample), len(scored)) == (15, folds)
    expected = [oracle.cv_score(-h * cdist(Y, Y), y, scored) for h in (3, 30)]
    np.testing.assert_allclose(model.optimization_outputs_["history"]["score"], expected, rtol=1e-4)
