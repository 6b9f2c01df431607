"""Quantiles, sets, reasons and their scores, from the commands and in pictures."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cli.running import run
from conftest import noisy_labels

import kfc_dask

matplotlib.use("agg")


def test_a_regressor_of_the_logarithm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    sales = pd.DataFrame({"sale": [f"[b]{i}" for i in range(300)], "size": rng.uniform(1, 3, 300)})
    sales.assign(price=np.exp(sales["size"] + 0.2 * rng.normal(size=300))).to_parquet("s.parquet")
    settings = ["estimators=ridge", "aggregator=residual_mean", "bandwidth_list=1", "n_cv=2"]
    flags = [
        "--estimator",
        "gradient",
        "--target",
        "price",
        "--id",
        "sale",
        "--log-target",
        "--with-quantiles",
        "--seed",
        0,
    ]
    run("fit", "s.parquet", "--model", "m", *flags, *(f"--set={each}" for each in settings))
    model, table = kfc_dask.load("m"), pd.read_parquet("s.parquet")
    assert model.model_.smoother.distribution.value is not None
    X, price = table[["size"]], table["price"]

    flags = ["--quantiles", "0.05,0.5", "--interval", 0.8, "--interval-method", "quantile"]
    run("predict", "m", "s.parquet", "all.csv", *flags)
    found = pd.read_csv("all.csv")
    assert list(found) == ["prediction", "lower", "upper", "q0.05", "q0.5"]
    np.testing.assert_allclose(found.iloc[:, 1:3], model.predict_interval(X, 0.8, "quantile"))
    assert np.mean(found["q0.5"] / np.exp(X["size"])) == pytest.approx(1, abs=0.06)
    run("predict", "m", "s.parquet", "alone.csv", *flags[:2])
    pd.testing.assert_frame_equal(pd.read_csv("alone.csv"), found.iloc[:, 3:])

    (scores,) = run("score", "m", "s.parquet", "--coverage", 0.8, *flags[-2:], "--plot", "p.png")[
        "uncertainty"
    ]
    assert scores["coverage"] == pytest.approx(
        price.between(found["lower"] - 1e-9, found["upper"] + 1e-9).mean(), abs=0.01
    )
    assert scores["width"] == pytest.approx((found["upper"] - found["lower"]).mean())
    for flag in ("--coverage=0.9999", "--no-uncertainty"):
        assert "uncertainty" not in run("score", "m", "s.parquet", flag)

    told = run("explain", "m", "s.parquet", "--row", 7, "--neighbors", 3)
    parts = pd.DataFrame(told["parts"])
    assert [parts["contribution"].sum(), told["prediction"]] == pytest.approx(
        [found["prediction"][7]] * 2
    )
    near = parts[parts["part"] == "neighbor"]
    np.testing.assert_allclose(near["target"], table.set_index("sale")["price"][near["name"]])
    assert f"row {near['name'].iloc[0]}" in run(
        "explain", "m", "s.parquet", "--row", 7, as_json=False
    )
    assert "no row 300" in run("explain", "m", "s.parquet", "--row", 300, fails=True)

    picture = kfc_dask.DistributionDisplay.from_estimator(model, X, 7)
    assert picture.quantiles[[4, 49]] == pytest.approx(found.iloc[7, 3:].tolist())
    assert np.isclose(picture.targets[:, None], price.to_numpy()).any(axis=1).all()
    for wrong, message in [
        (["--quantiles", "5%"], "takes numbers"),
        (["--quantiles", "5,95"], "between 0 and 1"),
        (["--quantiles", ""], "not empty"),
        (["--sets", 0.9], "--sets needs a classifier"),
        (["--quantiles", 0.5, "--neighbors", 2], "cannot be combined"),
    ]:
        assert message in run("predict", "m", "s.parquet", "wrong.csv", *wrong, fails=True)


def test_a_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    P, y = (np.array(["ant", "bee", "cat"])[codes] for codes in noisy_labels(200))
    (X := pd.DataFrame(P, columns=list("abcd"))).assign(y=y).to_parquet("t.parquet")
    run(
        "fit",
        "t.parquet",
        "--model",
        "m",
        "--estimator",
        "classifier",
        "--as-predictions",
        "--set",
        "bandwidth_list=4",
    )
    expected, names = (
        kfc_dask.load("m").predict_set(X, 0.9, True),
        ["set_ant", "set_bee", "set_cat"],
    )
    run("predict", "m", "t.parquet", "sets.parquet", "--sets", 0.9, "--per-class")
    pd.testing.assert_frame_equal(
        pd.read_parquet("sets.parquet"), pd.DataFrame(expected, columns=names)
    )
    run("predict", "m", "t.parquet", "sets.zarr", "--sets", 0.9, "--per-class", "--dataset")
    np.testing.assert_array_equal(
        xr.open_zarr("sets.zarr", consolidated=False)["set_bee"], expected[:, 1], strict=True
    )
    (scores,) = run("score", "m", "t.parquet", "--per-class")["uncertainty"]
    assert scores["set_size"] == pytest.approx(expected.sum(axis=1).mean())
    assert "with a probability of" in run("explain", "m", "t.parquet", "--row", 0, as_json=False)
