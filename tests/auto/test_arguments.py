"""What ``effort``, ``columns``, ``max_train_rows`` and ``random_state`` change."""

import numpy as np
import pandas as pd
import pytest

from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor

FAST = {"effort": "fast", "random_state": 0}
rng = np.random.default_rng(0)
district = rng.integers(30, size=600)
X = pd.DataFrame({"size": rng.normal(size=600), "zip": 1000 + district, "leak": np.zeros(600)})
y = X["size"].to_numpy() + rng.normal(size=30)[district] + rng.normal(0, 0.2, 600)
X["leak"] = y + rng.normal(0, 0.3, 600)


def test_more_effort_fits_more_folds():
    models = [
        AutoCOBRARegressor(["ridge"], effort=effort, random_state=0).fit(X[:200], y[:200])
        for effort in ("fast", "normal", "best")
    ]
    folds = [len(model.estimators_[0].models) for model in models]
    assert folds == [len(model.cv_folds_) for model in models]
    assert folds[0] < folds[1] < folds[2]
    assert not models[0].neighborhoods_["axis"].astype(str).str.contains("metric").any()


def test_columns_overrule_the_kinds():
    columns = {"zip": "category", "leak": "ignore"}
    model = AutoCOBRARegressor(["ridge"], columns=columns, **FAST).fit(X, y)
    assert model.schema_.loc["zip", "kind"] == "category"
    assert model.schema_["used"].tolist() == [True, True, False]
    assert model.summary().loc["ridge", "rmse"] < 0.3  # a line in the number would leave about 1
    np.testing.assert_array_equal(model.predict(X.assign(leak="anything")), model.predict(X))


@pytest.mark.parametrize("kind", [AutoCOBRARegressor, AutoCOBRAClassifier])
def test_a_seed_repeats_a_fit_on_any_number_of_threads(kind):
    targets, method = (y, "predict") if kind is AutoCOBRARegressor else (y > 0, "predict_proba")
    first, again, other = (
        getattr(kind(effort="fast", random_state=seed, n_jobs=n_jobs).fit(X, targets), method)(X)
        for seed, n_jobs in [(0, 1), (0, 2), (1, 1)]
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_row_budgets_name_the_members_of_the_usual_pool():
    budgets = {"LightGBM": 100, "neural_network": 50, "ridge_cv": None}
    seen = AutoCOBRARegressor(max_train_rows=budgets, **FAST).fit(X, np.exp(y / 3)).train_rows_
    assert (seen["lightgbm"], seen.get("neural_network", 50)) == (100, 50)
    own = AutoCOBRARegressor(["ridge", "lasso"], max_train_rows={"lasso": 80}, **FAST).fit(X, y)
    assert own.train_rows_ == {"ridge": 600, "lasso": 80}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "hard"}, "effort.*'hard'"),
        ({"metric": "fixed"}, "metric.*'fixed'"),
        ({"split": "random"}, "split.*'random'"),
        ({"columns": {"zap": "category"}}, "zap"),
        ({"columns": {"zip": "postcode"}}, "postcode"),
        ({"max_train_rows": {"lightgmb": 100}}, "max_train_rows.*lightgmb"),
        ({"max_train_rows": {"lightgbm": 0}}, "max_train_rows must be"),
        ({"estimators": ["ridge"], "max_train_rows": {"lightgbm": 9}}, "max_train_rows.*lightgbm"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        AutoCOBRARegressor(**options).fit(X, y)
