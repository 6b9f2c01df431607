"""Planted neighbourhoods are found, none is found in noise, and the sums are the dense ones."""

from dataclasses import replace

import numpy as np
import oracle
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.metrics import log_loss

from kfc_dask import AutoCOBRAClassifier, AutoCOBRARegressor
from kfc_dask.auto import correcting
from kfc_dask.auto.metric import fit_metric
from kfc_dask.auto.mixer import Findings
from kfc_dask.components.objectives import Poisson

FAST = {"effort": "fast", "random_state": 0}
PAIR_EFFECTS = np.random.default_rng(7).normal(size=(20, 15))
PHASES = np.random.default_rng(8).uniform(0, 2 * np.pi, 20)


def shops(rows, seed):
    """X, and two effects that no linear model finds: of shop and product, and of shop and day."""
    rng = np.random.default_rng(seed)
    shop, product, day = (rng.integers(count, size=rows) for count in (20, 15, 300))
    X = pd.DataFrame(
        {
            "shop": [f"shop {each}" for each in shop],
            "product": [f"product {each}" for each in product],
            "till": rng.choice(list("abcde"), rows),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "price": rng.normal(size=rows),
        }
    )
    return X, PAIR_EFFECTS[shop, product], 1.5 * np.sin(day / 11 + PHASES[shop])


(X, by_product, by_day), (Q, *effects) = shops(3000, 0), shops(1000, 1)
noise = np.random.default_rng(2).normal(0, 0.3, len(X))
y, truth = X["price"].to_numpy() + by_product + by_day + noise, Q["price"] + sum(effects)


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def found(model):
    keys, axes = model.neighborhoods_["key"], model.neighborhoods_["axis"].fillna("")
    return list(zip(map(set, keys), axes, strict=True))


@pytest.fixture(scope="module")
def model():
    return AutoCOBRARegressor(["ridge"], **FAST).fit(X, y)


def test_a_pair_of_keys_and_a_key_along_an_axis_are_found(model):
    assert ({"shop", "product"}, "") in found(model)
    along = model.neighborhoods_.iloc[found(model).index(({"shop"}, "day"))]
    assert 1 < along["width"] < 20  # days, of a wave that takes 69
    assert (model.neighborhoods_["gain"] > 0).all()
    stack = model.stack_(model.prediction_space(Q))[:, 0]
    assert rmse(model.predict(Q) - truth) < 0.45 * rmse(stack - truth)


def test_the_summary_has_a_line_for_each_and_tells_the_loss_on_new_rows(model):
    losses = model.summary()["rmse"]
    assert losses.index.str.match(r"\+ (same|within)").sum() == len(model.neighborhoods_)
    assert losses.iloc[-1] == pytest.approx(np.hypot(rmse(model.predict(Q) - truth), 0.3), rel=0.15)


def test_a_keyed_correction_is_mixed_from_the_dense_kernel_sums(model):
    fitted, queries = model.model_, Q[:100]
    rows, keyed = fitted.calibration.rows.gather(), fitted.combiner.corrections[1]
    coded = fitted.queries(model.model_input(queries)).inputs.gather()
    steps, means, evidence = [], [], []
    for each in keyed.summing.neighborhoods:
        weights = (coded[:, None, each.key] == rows.points[:, each.key]).all(axis=2) * 1.0
        if each.axis is not None:
            weights *= np.exp(-abs(coded[:, [each.axis]] - rows.points[:, each.axis]) / each.width)
        total = weights.sum(axis=1)
        steps.append(weights @ (y - rows.base[:, 0]) / (total + each.prior))
        means.append(y.mean() + weights @ (y - y.mean()) / (total + 0.1))
        evidence.append(np.log1p(total))
    stack = model.stack_(model.prediction_space(queries))
    features = np.transpose(steps)[:, None], np.transpose(means)[:, None], np.transpose(evidence)
    expected = stack + keyed.mixer.change(coded, stack, Findings(*features))
    oracle.assert_close(model.predict(queries), expected[:, 0], y, 1e-5)


def test_an_unseen_key_is_answered_about_as_well_as_by_the_stack(model):
    new = Q.assign(shop="new shop", product="new product")
    stack = model.stack_(model.prediction_space(new))[:, 0]
    assert rmse(model.predict(new) - truth) < 1.05 * rmse(stack - truth)


@pytest.mark.parametrize("seed", range(3))
def test_noise_gets_no_correction_that_hurts(seed):
    plain = X["price"] + np.random.default_rng(seed).normal(size=len(X))
    model = AutoCOBRARegressor(["ridge"], effort="fast", random_state=seed).fit(X, plain)
    assert model.neighborhoods_["gain"].sum() < 0.01
    guesses = model.predict(Q), model.stack_(model.prediction_space(Q))[:, 0]
    whole, stack = (np.hypot(rmse(guess - Q["price"]), 1) for guess in guesses)
    assert whole < 1.01 * stack


@pytest.mark.parametrize("edges", [[0], [-0.5, 0.5]], ids=["two classes", "three classes"])
def test_a_classifier_finds_the_key(edges):
    labels, wanted = np.digitize(by_product + noise, edges), np.digitize(effects[0], edges)
    model = AutoCOBRAClassifier(["logistic_regression"], **FAST).fit(X, labels)
    assert ({"shop", "product"}, "") in found(model)
    stack = model.stack_(model.prediction_space(Q))
    assert log_loss(wanted, model.predict_proba(Q)) < 0.6 * log_loss(wanted, stack)


def test_a_coarse_key_that_matters_only_along_time_is_found_among_many():
    rng, rows = np.random.default_rng(0), 3000
    X = pd.DataFrame({f"code {n}": rng.integers(n, size=rows).astype(str) for n in range(4, 44)})
    X, airport, day = "c" + X, rng.integers(3, size=rows), rng.integers(200, size=rows)
    X["airport"] = np.array(["north", "east", "south"])[airport]
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    y = np.sin(2 * np.pi * (day / 25 + airport / 3)) + rng.normal(0, 0.5, rows)
    assert ({"airport"}, "day") in found(AutoCOBRARegressor(["ridge"], **FAST).fit(X, y))


def test_the_number_of_a_week_is_an_axis_though_each_week_has_its_own_level():
    rng, rows = np.random.default_rng(0), 4000
    shop, week = rng.integers(100, size=rows), rng.integers(52, size=rows)
    X = pd.DataFrame({"shop": [f"shop {each}" for each in shop], "week": week})
    X["price"] = rng.normal(size=rows)
    y = rng.normal(size=52)[week] + np.sin(week / 3 + shop) + rng.normal(0, 0.5, rows)
    assert ({"shop"}, "week") in found(AutoCOBRARegressor(["ridge"], **FAST).fit(X, y))


def test_factors_stop_at_the_highest_mean_target_of_the_neighbourhoods(model):
    """Two neighbourhoods of the same rows each ask for three times a price of 10."""
    mixer = model.model_.combiner.corrections[1].mixer
    mixer = replace(mixer, objective=Poisson(), weights=np.ones(2), headroom=1.0)
    factors, mean_targets = np.array([[[3, 3]], [[3, 3]], [[0.5, 1]]]), np.full((3, 1, 2), 30.0)
    scores = np.log([[10.0], [40.0], [40.0]])
    findings = Findings(np.log(factors), mean_targets, np.ones((3, 2)))
    np.testing.assert_allclose(np.exp(scores + mixer.summed(scores, findings))[:, 0], [30, 40, 20])


def test_a_learned_metric_adds_the_kernel_mean_of_the_stacks_residuals(monkeypatch):
    monkeypatch.setattr(correcting, "CORRECTIONS", [fit_metric])
    points, queries = np.split(np.random.default_rng(0).uniform(-1, 1, (900, 3)), [800])
    waves, truth = (np.sin(5 * (each[:, 0] - each[:, 1])) for each in (points, queries))
    y = waves + noise[:800]
    model = AutoCOBRARegressor(["ridge"], metric="full", random_state=0).fit(points, y)
    assert model.metric_kind_ == "full" and len(model.neighborhoods_) == 1
    assert rmse(model.predict(queries) - truth) < 0.2
    # A slope in the predictions is learned with the metric, and counts to the stack.
    rows, (metric,) = model.model_.calibration.rows.gather(), model.model_.combiner.metrics
    before, stack = (
        (model.stack_(P) + metric.smoother.embedding.stack(np.c_[P, model.stack_(P)]))[:, 0]
        for P in (rows.predictions, model.prediction_space(queries))
    )
    weights = np.exp(-model.distances(queries).compute())
    local = weights @ (y - before) / (weights.sum(axis=1) + model.aggregator_.prior)
    oracle.assert_close(model.predict(queries), stack + model.aggregator_.gain * local, y)


def test_the_stated_errors_hold_where_the_mix_answers_from_the_neighbours():
    """Stations share a skewed signal that changes by the hour, as a city's air does."""
    rng, hours, stations = np.random.default_rng(1), 2000, list("abcdefghij")

    def shared_signal(memory):
        shocks = rng.normal(size=(hours, 1))
        signal = lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)
        return (signal + 0.1 * rng.normal(size=(hours, len(stations)))).ravel()

    y = np.expm1(shared_signal(memory=0.8))
    X = pd.DataFrame({"hour": np.arange(hours).repeat(len(stations)), "station": stations * hours})
    X["wind"] = shared_signal(memory=0.9)
    known = rng.random(len(y)) < 0.7
    model = AutoCOBRARegressor(random_state=0, split="shuffle").fit(X[known], y[known])
    assert "+ their mix" in model.summary().index

    truth, (low, high) = y[~known], model.predict_interval(X[~known]).T
    error = np.abs(model.predict(X[~known]) - truth).mean()
    assert model.summary()["mae"].iloc[-1] == pytest.approx(error, rel=0.05)
    assert 0.88 <= np.mean((low <= truth) & (truth <= high)) <= 0.92
