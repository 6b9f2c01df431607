"""With ``split="ordered"``, no later target reaches a held-out answer."""

import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kfc_dask import AutoCOBRARegressor
from kfc_dask.arrays.blocks import Records
from kfc_dask.auto import search
from kfc_dask.auto.corrections import CorrectionTask
from kfc_dask.auto.neighborhoods import HeldOutRows, Neighborhood

FAST = {"effort": "fast", "random_state": 0}
rng = np.random.default_rng(0)
day, shop = np.arange(2400) // 12, rng.integers(30, size=2400)
X = pd.DataFrame(
    {
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
        "shop": [f"shop {each}" for each in shop],
        "price": rng.normal(size=2400),
    }
)
# A day's rows share a shock, of which the days before say nothing.
shocks = rng.normal(size=200)[day]
y = X["price"].to_numpy() + shocks + rng.normal(0, 0.1, 2400)


def ordered(targets, pool=None):
    return AutoCOBRARegressor(pool, split="ordered", **FAST).fit(X, targets, groups=day)


@pytest.fixture(scope="module")
def model():
    return ordered(y)


def test_a_shock_that_only_its_own_day_shows_is_not_predicted(model):
    shuffled = AutoCOBRARegressor(["ridge"], split="shuffle", **FAST).fit(X, y)
    assert shuffled.summary()["rmse"].iloc[-1] < 0.4 * shocks.std()
    judged = np.concatenate([fold.eval_idx for fold in model.cv_folds_])
    assert model.summary()["rmse"].min() > 0.95 * shocks[judged].std()


def test_the_folds_are_periods_of_whole_days(model):
    assert len(model.cv_folds_) > 1
    for train, test, _ in model.cv_folds_:
        assert day[train].max() < day[test].min()


def test_the_members_answers_do_not_change_with_later_targets():
    first = ordered(y, ["ridge", "decision_tree_regressor"])
    start = first.cv_folds_[-1].eval_idx.min()
    second = ordered(y + 100 * (np.arange(len(y)) >= start), ["ridge", "decision_tree_regressor"])
    before, after = (each.model_.calibration.rows.gather().predictions for each in (first, second))
    np.testing.assert_array_equal(before, after)
    assert (second.prediction_space(X[-5:]) > first.prediction_space(X[-5:]) + 10).all()


def test_a_neighborhood_sums_over_earlier_days_alone(monkeypatch):
    made = []
    monkeypatch.setattr(
        search, "HeldOutRows", lambda *given: made.append(HeldOutRows(*given)) or made[-1]
    )
    ordered(y, ["ridge"])
    held_out = made[0]
    days = day[held_out.rows.number]
    # A row's value marks its day, so a sum shows which days it has seen.
    marks = 1.0 * (days[:, None] == np.arange(200))
    shop_at = 1 + np.argmax((np.ptp(held_out.rows.points, axis=0) == 29)[1:])
    for each in (
        Neighborhood((shop_at,)),
        Neighborhood((), 0, 30.0),
        Neighborhood((shop_at,), 0, 9.0),
    ):
        seen = held_out.sums(each, marks) > 1e-12
        assert seen[days > 150].any(axis=1).all()
        assert not (seen & (np.arange(200) >= days[:, None])).any()


def test_rows_that_are_sorted_by_a_date_are_warned_of_unless_the_split_is_given():
    with pytest.warns(UserWarning, match=r"sorted by 'day'.*split='ordered'"):
        AutoCOBRARegressor(["ridge"], **FAST).fit(X[:300], y[:300])
    with warnings.catch_warnings(action="error", category=UserWarning):
        AutoCOBRARegressor(["ridge"], split="shuffle", **FAST).fit(X[:300], y[:300])


@pytest.mark.parametrize("standard_errors", [1.0, 2.0])
def test_a_step_is_taken_where_students_test_of_the_stretches_takes_it(standard_errors):
    # The scores stand for the losses themselves, and each row is one stretch of time.
    task = SimpleNamespace(plan=SimpleNamespace(ordered=True), losses=lambda rows, scores: scores)
    rows, noise = Records(np.zeros((8, 1))), np.tile([-1.0, 1.0], 4)
    for mean_gain in np.linspace(0.01, 1.2, 60):
        gains = mean_gain + noise
        chance = stats.ttest_1samp(gains, 0, alternative="greater").pvalue
        share = CorrectionTask.accepted_share(
            task, rows, np.zeros(8), -gains, standard_errors=standard_errors
        )
        assert share == (chance < stats.norm.sf(standard_errors))
