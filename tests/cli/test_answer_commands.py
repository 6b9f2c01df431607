"""Objectives, scores and reasons through the commands."""

import numpy as np
import pandas as pd
import pytest
from running import run

import kfc_dask

FAST = "--effort", "fast", "--seed", 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Claims that depend on a region and on the years insured, and a model of each task."""
    folder, rng = tmp_path_factory.mktemp("claims"), np.random.default_rng(0)
    region, effects = rng.integers(25, size=900), rng.normal(size=25)
    table = pd.DataFrame({"region": [f"r{each}" for each in region], "age": rng.normal(size=900)})
    table["years insured"] = rng.uniform(0.2, 3, 900).round(2)
    table["y"] = rng.poisson(table["years insured"] * np.exp(effects[region] + table["age"] / 3))
    table.to_csv(folder / "claims.csv", index=False)
    table.assign(y=np.where(table["y"] > 6, "many", "few")).to_csv(folder / "many.csv", index=False)
    counts = "--objective", "poisson", "--exposure", "years_insured", "--features", "region,age"
    run("fit", folder / "claims.csv", "--model", folder / "counts", *counts, *FAST)
    linear = "--set", "estimators=logistic_regression"
    run("fit", folder / "many.csv", "--model", folder / "classes", *linear, *FAST)
    return folder


def test_objective_exposure_and_effort_reach_the_model(folder):
    model, described = kfc_dask.load(folder / "counts"), run("inspect", folder / "counts")
    settings = [described[name] for name in ("objective", "exposure", "effort")]
    assert settings == ["poisson", "years insured", "fast"]
    assert len(described["neighborhoods"]) == len(model.neighborhoods_)
    assert "objective: poisson" in run("inspect", folder / "counts", as_json=False)
    once, twice = model.predict([{"region": "r1", "age": 0, "years insured": n} for n in (1, 2)])
    assert twice == pytest.approx(2 * once)
    table = pd.read_csv(folder / "claims.csv")
    scores = run("score", folder / "counts", folder / "claims.csv", "--no-uncertainty")["scores"]
    total = model.predict(table).sum() / table["y"].sum()
    assert scores[-1]["predicted_over_observed"] == pytest.approx(total)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--objective", "possion"], "poisson"),
        (["--effort", "fast", "--estimator", "gradient"], "--effort is for the Auto estimators"),
        (["--exposure", "age", "--estimator", "auto-classifier"], "for the Auto regressor"),
        (["--exposure", "y"], "cannot also be the target"),
        (["--exposure", "height"], "height"),
        (["--objective", "gamma", "--log-target"], "log link"),
    ],
)
def test_flags_that_do_not_fit_are_refused(folder, flags, message):
    arguments = "fit", folder / "claims.csv", "--model", folder / "refused"
    assert message in run(*arguments, *flags, fails=True)


def test_score_has_a_line_for_each_class(folder):
    model, table = kfc_dask.load(folder / "classes"), pd.read_csv(folder / "many.csv")
    arguments = "score", folder / "classes", folder / "many.csv", "--threshold", 0.2
    result, is_many = run(*arguments, "--plot", folder / "score.png"), table["y"] == "many"
    few, many = result["classes"]
    assert (few["class"], many["class"]) == ("few", "many")
    assert many["recall"] == pytest.approx((model.predict_proba(table)[is_many, 1] >= 0.2).mean())
    assert many["coverage"] == pytest.approx(model.predict_set(table)[is_many, 1].mean())
    assert many["roc_auc"] == result["scores"][-1]["roc_auc"]
    assert (folder / "score.png").stat().st_size > 10_000


def test_explain_shows_columns_and_rows(folder):
    arguments = "explain", folder / "classes", folder / "many.csv", "--row", 4, "--label", "few"
    result, row = run(*arguments), pd.read_csv(folder / "many.csv")[4:5]
    few = kfc_dask.load(folder / "classes").predict_proba(row)[0, 0]
    for kind in ("columns", "parts"):
        assert sum(part["contribution"] for part in result[kind]) == pytest.approx(few)
    assert result["columns"][1]["value"] == row["region"].item()
    printed = run(*arguments, as_json=False)
    assert "By column, for the probability of few" in printed
    assert "By row, for the probability of few" in printed
    assert "columns" not in run(*arguments, "--by", "row")
