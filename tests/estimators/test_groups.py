"""Groups, time order and scikit-learn's splitters: who may learn from whom."""

import warnings
from itertools import pairwise

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import near_copies, noisy_predictions
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.model_selection import (
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)

from kfc_dask import (
    AutoCOBRAClassifier,
    AutoCOBRARegressor,
    GradientCOBRA,
    KernelSmoother,
    KFCRegressor,
    SuperLearner,
)
from kfc_dask.arrays.ranking import hashed_labels
from kfc_dask.fitting.diagnosis import duplicate_share

READY = {"as_predictions": True}


class Spy(RegressorMixin, BaseEstimator):
    """Predicts 1 for a row whose first column it was fitted on, or on a later one, and else 0."""

    def __init__(self, later=False):
        self.later = later

    def fit(self, X, y):
        self.seen_ = np.unique(np.asarray(X)[:, 0])
        return self

    def predict(self, X):
        own = np.asarray(X)[:, 0]
        return 1.0 * (own <= self.seen_[-1] if self.later else np.isin(own, self.seen_))


@pytest.mark.parametrize("count", [12, 5000], ids=["listed", "hashed"])
@pytest.mark.parametrize("cross_fit", [None, 3])
def test_a_group_stays_together_whatever_the_chunks(count, cross_fit):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(12_000) % count)
    X, y = np.column_stack([group, rng.normal(size=len(group))]), rng.normal(size=len(group))
    model = GradientCOBRA([Spy()], cross_fit=cross_fit, bandwidth_list=[1], random_state=0)
    numbers, folds = model.fit(X, y, groups=group).row_numbers_, model.cv_folds_
    assert not model.Y_l_norm_.any()
    assert len(numbers) == pytest.approx(12_000 if cross_fit else 6000, rel=0.05)
    assert len(folds) == 5
    for train, test, _ in folds:
        assert not set(group[numbers[train]]) & set(group[numbers[test]])
    model.fit(da.from_array(X, (1700, 2)), y, groups=da.from_array(1.0 * group, 999))
    np.testing.assert_array_equal(model.row_numbers_, numbers)
    np.testing.assert_array_equal(model.cv_folds_[2].eval_idx, folds[2].eval_idx)


def test_a_label_is_the_same_group_in_any_type():
    expected = hashed_labels(np.array([7, 2**60 + 1]))
    assert hashed_labels(np.array([7.0, 0.5]))[0] == expected[0]
    assert hashed_labels(np.array([7, 2**60 + 1, "7"], object)).tolist()[:2] == expected.tolist()
    assert (
        hashed_labels(np.array(["a", "b"])).tolist()
        == hashed_labels(np.array(["a", "b"], object)).tolist()
    )
    days = np.array(["2024-03-01"], "M8[D]")
    assert hashed_labels(days) == hashed_labels(days.astype("M8[ns]"))


def test_kfc_and_the_super_learner_keep_groups_together():
    group = np.arange(600) % 40
    X, y = np.column_stack([group, np.arange(600.0)]), np.ones(600)
    kfc = KFCRegressor(["euclidean"], Spy(), n_clusters=1, random_state=0).fit(X, y, groups=group)
    assert not kfc.cstep_.Y_l_norm_.any()
    learner = SuperLearner([Spy(), ("dummy_regressor", {"strategy": "constant", "constant": 0.5})])
    assert learner.fit(X, y).weights_ == pytest.approx([1, 0])
    assert learner.fit(X, y, groups=group).weights_ == pytest.approx([0, 1])


def test_intervals_cover_new_groups_and_duplicates_without_groups_are_reported():
    (X, y, group), (Q, truth, _) = near_copies(500), near_copies(3000, 1, seed=1)
    model = GradientCOBRA(["ridge", "k_neighbors_regressor"], cross_fit=5, random_state=0)

    def coverage():
        low, high = model.predict_interval(Q).T
        return np.mean((low <= truth) & (truth <= high))

    with pytest.warns(UserWarning, match="near-duplicate.*groups="):
        model.fit(X, y)
    assert coverage() < 0.6
    with warnings.catch_warnings(action="error"):
        model.fit(X, y, groups=group)
    assert 0.87 < coverage() < 0.93


@pytest.mark.parametrize(
    "X, y",
    [
        make_friedman1(3000, random_state=0),
        load_diabetes(return_X_y=True),
        noisy_predictions(3000),
        (line := np.linspace(0, 1, 1000)[:, None], line[:, 0] ** 2),
        (coarse := np.random.default_rng(0).integers(3, size=(3000, 3)), coarse.sum(axis=1)),
    ],
)
def test_ordinary_rows_have_no_duplicates(X, y):
    with warnings.catch_warnings(action="error"):
        GradientCOBRA(["ridge"], bandwidth_list=[1]).fit(X, y)
        KernelSmoother(bandwidth_list=[1]).fit(X, y)


@pytest.mark.parametrize(("rows", "codes"), [(400, 5), (2000, 12)])
def test_independent_rows_with_little_noise_are_no_duplicates(rows, codes):
    rng = np.random.default_rng(0)
    x, code, noise = rng.normal(size=rows), rng.integers(codes, size=rows), rng.normal(0, 0.1, rows)
    levels, grid = rng.normal(0, 10, codes), rng.integers(6, size=(rows, 4)).astype(float)
    assert duplicate_share(np.column_stack([x, code]), levels[code] + np.sin(x) + noise) < 0.1
    assert duplicate_share(grid, grid.sum(axis=1) + noise) == 0


@pytest.mark.parametrize("copies", [2, 25])
def test_duplicates_are_found_in_small_and_large_groups(copies):
    assert duplicate_share(*near_copies(1500 // copies, copies)[:2]) > 0.9


def test_a_metric_does_not_learn_to_recognise_the_group():
    (X, y, group), (Q, truth, _) = near_copies(300), near_copies(2000, 1, seed=1)
    model = AutoCOBRARegressor(["ridge", "k_neighbors_regressor"], random_state=0)
    model.fit(X, y, groups=group)
    guesses = model.predict(Q), model.stack_(model.prediction_space(Q))[:, 0]
    whole, stack = (np.sqrt(np.mean((guess - truth) ** 2)) for guess in guesses)
    assert whole < 1.01 * stack
    assert model.summary()["rmse"].iloc[-1] == pytest.approx(whole, rel=0.25)


@pytest.mark.parametrize(
    "cv",
    [
        TimeSeriesSplit(3, gap=10),
        TimeSeriesSplit(4, max_train_size=70),
        ShuffleSplit(4, test_size=0.2, train_size=0.5, random_state=0),
        RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        PredefinedSplit([-1] * 100 + [0, 1] * 100),
        GroupKFold(4),
        GroupShuffleSplit(3, random_state=0),
    ],
    ids=lambda cv: type(cv).__name__,
)
@pytest.mark.parametrize("chunk", ["auto", 64])
def test_any_splitter_is_scored_as_it_splits(cv, chunk, predictions):
    P, y, Q = predictions
    groups = np.arange(300) // 7 if "Group" in type(cv).__name__ else None
    model = GradientCOBRA(cv=cv, bandwidth_list=[0.5, 2], calibration_chunk=chunk)
    model.fit(P, y, groups=groups, **READY)
    splits = [(np.sort(train), np.sort(test), 0) for train, test in cv.split(P, y, groups)]
    distances = oracle.distances(*[oracle.scale(y, 4) * P] * 2)
    expected = [oracle.cv_score(-h * distances, y, splits) for h in (0.5, 2)]
    np.testing.assert_allclose(model.optimization_outputs_["history"]["score"], expected, rtol=1e-4)
    for ours, theirs in zip(model.cv_folds_, splits, strict=True):
        assert (ours[0].tolist(), ours[1].tolist()) == (theirs[0].tolist(), theirs[1].tolist())
    assert (
        np.diff(
            model.update(
                P[:9], y[:9], groups=groups if groups is None else groups[:9]
            ).predict_interval(Q)
        )
        > 0
    ).all()


@pytest.mark.parametrize("cross_fit", [None, 3])
@pytest.mark.parametrize("days", [None, np.arange(600) // 25], ids=["rows", "days"])
def test_in_time_order_nothing_sees_its_future(cross_fit, days):
    time = np.arange(600) if days is None else days
    X, y = np.column_stack([time, time]).astype(float), np.random.default_rng(0).normal(size=600)
    model = GradientCOBRA(
        [Spy(later=True)], split="ordered", cross_fit=cross_fit, bandwidth_list=[1, 2]
    )
    model.fit(da.from_array(X, (110, 2)), y, groups=days)
    assert not np.asarray(model.Y_l_norm_).any()
    numbers = np.asarray(model.row_numbers_)
    assert numbers.tolist() == list(range(150 if cross_fit else 300, 600))
    assert len(model.cv_folds_) == 5
    for train, test, _ in model.cv_folds_:
        assert time[numbers[train]].max() < time[numbers[test]].min()
    expected = oracle.cv_score(np.zeros((len(numbers),) * 2), y[numbers], model.cv_folds_)
    assert model.optimization_outputs_["score"] == pytest.approx(expected)


def test_auto_in_time_order_learns_from_the_past_and_answers_from_all():
    X, y = np.arange(500.0)[:, None], np.random.default_rng(0).normal(size=500)
    model = AutoCOBRARegressor([Spy(later=True)], split="ordered", random_state=0).fit(X, y)
    assert model.row_numbers_.tolist() == list(range(500))
    assert np.concatenate([fold.eval_idx for fold in model.cv_folds_]).tolist() == [
        *range(100, 500)
    ]
    assert all(train.max() < test.min() for train, test, _ in model.cv_folds_)
    assert model.summary().loc["spy", "mae"] == pytest.approx(np.abs(y).mean(), rel=0.25)
    assert model.prediction_space([[499.0], [500.0]]).tolist() == [[1], [0]]
    labels = AutoCOBRAClassifier(split="ordered", effort="fast", random_state=0).fit(
        np.c_[X, y], np.digitize(y, [-1, 1])
    )
    assert labels.score(np.c_[X, y], np.digitize(y, [-1, 1])) > 0.95


def test_a_metric_in_time_order_is_judged_without_the_future():
    """Four rows in a row share their target, and earlier ones say nothing of it."""
    rng = np.random.default_rng(0)
    X, y = np.arange(1024.0)[:, None], rng.normal(size=256).repeat(4)
    shuffled = KernelSmoother(metric="diagonal", random_state=0).fit(X, y)
    ordered = KernelSmoother(metric="diagonal", split="ordered", random_state=0)
    ordered.fit(X, y, groups=np.arange(1024) // 4)
    assert (
        shuffled.optimization_outputs_["score"] < 0.5 < 0.8 < ordered.optimization_outputs_["score"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 11])
def test_updates_follow_a_drift_that_the_members_never_saw(seed):
    """With these seeds a learned metric can fit the periods' levels, and then undoes updates."""
    rng = np.random.default_rng(seed)
    day, x = np.arange(6000) // 25, rng.normal(size=6000)
    X = pd.DataFrame({"when": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"), "x": x})
    y = x + 2 * np.sin(day / 8) + rng.normal(0, 0.5, 6000)
    model = AutoCOBRARegressor(split="ordered", random_state=0).fit(
        X[:2500], y[:2500], groups=day[:2500]
    )
    # Several days, since on a single one the drift may be back where the fit left it.
    starts = range(3000, 6000, 425)
    judged = np.concatenate([np.arange(start, start + 25) for start in starts])
    alone, followed = model.predict(X.iloc[judged]), []
    for known, start in pairwise([2500, *starts]):
        model.update(X[known:start], y[known:start])
        followed.extend(model.predict(X[start : start + 25]))
    errors = [np.sqrt(np.mean((guess - y[judged]) ** 2)) for guess in (followed, alone)]
    assert errors[0] < min(0.9, 0.6 * errors[1])


@pytest.mark.parametrize(
    "options, groups, message",
    [
        ({"cv": KFold(3)}, np.arange(300) % 9, "own group.*GroupKFold"),
        ({"cv": KFold(3), "split": "ordered"}, None, "earlier ones alone"),
        ({"split": "ordered"}, np.arange(300) % 9, "a group comes back"),
        ({"cv": GroupKFold(3)}, None, "groups"),
        ({"cv": [([0, 1], [300])]}, None, "300 calibration rows"),
        ({"split": "sorted"}, None, "Unknown split 'sorted'"),
    ],
)
def test_settings_that_would_leak_are_refused(options, groups, message, predictions):
    with pytest.raises(ValueError, match=message):
        GradientCOBRA(**options).fit(*predictions[:2], groups=groups, **READY)


@pytest.mark.parametrize(
    "model", [AutoCOBRARegressor(), GradientCOBRA(cross_fit=4), SuperLearner()]
)
def test_fewer_groups_than_folds(model, friedman):
    with pytest.raises(ValueError, match=r"Too few groups: 3, and .* needs \d"):
        model.fit(*friedman, groups=np.arange(400) % 3)
