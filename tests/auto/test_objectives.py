"""Each objective's formulas, what it makes the model predict, and the exposure."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import (
    log_loss,
    mean_absolute_error,
    mean_gamma_deviance,
    mean_poisson_deviance,
    mean_squared_error,
    mean_tweedie_deviance,
)

import kfc_dask
from kfc_dask import AutoCOBRARegressor
from kfc_dask.components.objectives import OBJECTIVES, LogLoss

FAST = {"effort": "fast", "random_state": 0}
PEER_LOSSES = {
    "squared_error": mean_squared_error,
    "absolute_error": mean_absolute_error,
    "poisson": mean_poisson_deviance,
    "gamma": mean_gamma_deviance,
    "tweedie": lambda y, means: mean_tweedie_deviance(y, means, power=1.5),
}


def slopes(objective, y, scores):
    """Of each row's loss along each score, by central differences."""
    steps = 1e-6 * np.eye(scores.shape[1])
    losses = [[objective.losses(y, objective.means(scores + s)) for s in (h, -h)] for h in steps]
    return np.column_stack([(above - below) / 2e-6 for above, below in losses])


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_loss_is_scikit_learns_and_its_gradient_points_down_it(name):
    y, means = np.random.default_rng(0).gamma(2.0, 3.0, (2, 200))
    objective = OBJECTIVES[name]().adapted(y, means[:, None])
    scores = objective.scores(means[:, None])
    np.testing.assert_allclose(objective.means(scores)[:, 0], means)
    assert objective.losses(y, means[:, None]).mean() == pytest.approx(PEER_LOSSES[name](y, means))
    gradient, hessian = objective.derivatives(y, scores)
    # The absolute error is rounded off near zero. A constant factor changes no step.
    ratios = (-gradient / slopes(objective, y, scores))[np.abs(y - means) > 2]
    np.testing.assert_allclose(ratios, abs(ratios[0, 0]), rtol=1e-5)
    assert (hessian > 0).all()


@pytest.mark.parametrize("classes", [2, 4])
def test_the_log_loss_and_its_gradient(classes):
    rng, objective = np.random.default_rng(0), LogLoss(classes)
    y, shares = rng.integers(classes, size=50), rng.dirichlet(np.full(classes, 3.0), 50)
    scores = objective.scores(shares)
    np.testing.assert_allclose(objective.means(scores), shares)
    assert objective.losses(y, shares).mean() == pytest.approx(log_loss(y, shares))
    gradient = objective.derivatives(y, scores)[0]
    np.testing.assert_allclose(gradient, -slopes(objective, y, scores), atol=1e-7)


def amounts(rows, seed):
    """X, exponential amounts, and their means. The median is log(2) times the mean."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 2))
    means = 100 * np.exp(X[:, 0] + 0.5 * X[:, 1])
    return X, rng.exponential(means), means


@pytest.mark.parametrize("name", ["auto", *OBJECTIVES])
def test_the_absolute_error_gives_the_median_and_the_others_the_mean(name):
    (X, y, _), (Q, _, means) = amounts(2000, 0), amounts(1000, 1)
    model = AutoCOBRARegressor(objective=name, **FAST).fit(X, y)
    wanted, found = means * (np.log(2) if name == "absolute_error" else 1), model.predict(Q)
    assert found.sum() / wanted.sum() == pytest.approx(1, abs=0.08)
    assert np.corrcoef(found, wanted)[0, 1] > 0.9
    assert model.objective_.name == name.replace("auto", "squared_error")
    assert ("deviance" in model.summary()) == (name in ("poisson", "gamma", "tweedie"))


def test_no_prediction_is_negative_unless_a_target_was():
    x = np.linspace(0, 1, 200)[:, None]
    for shift, is_floored in (0.0, True), (-0.1, False):
        model = AutoCOBRARegressor(["ridge"], **FAST).fit(x, np.maximum(x[:, 0] - 0.5, 0) + shift)
        assert (model.predict([[-5.0], [0.0]]).min() >= 0) == is_floored


def policies(rows, seed):
    """X, the number of claims, and the yearly rate. Young drivers are insured for less long."""
    rng = np.random.default_rng(seed)
    age, town = rng.uniform(18, 80, rows), rng.choice(["Oslo", "Bergen"], rows)
    years = rng.uniform(0.05, 1, rows) * age / 40
    rates = np.exp(1.5 - age / 40 + 0.5 * (town == "Oslo"))
    return (
        pd.DataFrame({"age": age, "town": town, "years": years}),
        rng.poisson(rates * years),
        rates,
    )


(X, claims, _), (Q, _, rates) = policies(3000, 0), policies(500, 1)
INSURED = {"objective": "poisson", "exposure": "years", **FAST}


@pytest.fixture(scope="module")
def insured():
    return AutoCOBRARegressor(**INSURED).fit(X, claims)


def test_the_exposure_multiplies_the_mean(insured, tmp_path):
    yearly = insured.predict(Q.assign(years=1.0))
    assert np.sqrt(np.mean((yearly / rates - 1) ** 2)) < 0.12
    assert insured.predict(X).sum() == pytest.approx(claims.sum(), rel=0.02)
    np.testing.assert_allclose(insured.y_l_, claims)
    insured.save(tmp_path)
    for model in insured, kfc_dask.load(tmp_path):
        for years in 0.0, 50.0, Q["years"].to_numpy():
            np.testing.assert_allclose(model.predict(Q.assign(years=years)), years * yearly)


def test_the_summary_is_in_the_units_of_the_target(insured):
    scores, found = insured.summary().iloc[-1], insured.predict(X)
    assert scores["deviance"] == pytest.approx(mean_poisson_deviance(claims, found), rel=0.05)
    assert scores["mae"] == pytest.approx(mean_absolute_error(claims, found), rel=0.05)


@pytest.mark.parametrize(("years", "shown"), [(-1.0, "-1"), (np.nan, "missing")])
def test_an_exposure_must_be_zero_or_more(insured, years, shown):
    wrong = X.assign(years=X["years"].mask(X.index == 7, years))
    message = f"exposure 'years' must be zero or more, and in row 7 it is {shown}"
    with pytest.raises(ValueError, match=message):
        insured.predict(wrong)
    with pytest.raises(ValueError, match=message):
        AutoCOBRARegressor(**INSURED).fit(wrong, claims)


@pytest.mark.parametrize(
    ("options", "table", "y", "message"),
    [
        ({"objective": "huber"}, X, claims, "objective.*'huber'"),
        ({"objective": "poisson"}, X, np.r_[1, -2, claims[2:]], "zero or more, and row 1 has -2"),
        ({"objective": "gamma"}, X, np.r_[1, 0, claims[2:]], "above zero, and row 1 has 0"),
        ({"exposure": "months"}, X, claims, "months"),
        ({"exposure": "town"}, X, claims, "town"),
        (INSURED, X[["years"]], claims, "a column to learn from beside the exposure"),
        (INSURED, X.assign(years=X.index % 2), claims + 1, "Row 0 .* an exposure of zero"),
    ],
)
def test_what_an_objective_or_exposure_refuses(options, table, y, message):
    with pytest.raises(ValueError, match=message):
        AutoCOBRARegressor(**options).fit(table, y)
