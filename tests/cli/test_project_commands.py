"""The commands on real projects: weights, groups, time, new rows, and the user's own models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cli.running import run
from conftest import snapshot, stamps

import kfc_dask
from kfc_dask import GradientCOBRA
from kfc_dask.io.store import scratch, writers

RIDGE = [
    "--model",
    "m",
    "--overwrite",
    "--estimator",
    "gradient",
    "--set",
    "estimators=ridge",
    "--seed",
    0,
]


@pytest.fixture
def visits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "visit": [f"v{i:04}" for i in range(600)],
            "patient": rng.integers(60, size=600),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(600) // 10, "D"),
            "dose": rng.uniform(0, 3, 600),
            "share": rng.uniform(1, 9, 600).round(2),
        }
    )
    frame["y"] = np.exp(frame["dose"] + rng.normal(0, 0.2, 600))
    frame[:400].to_parquet("old.parquet")
    frame[400:].to_csv("new.csv", index=False)
    return frame


def test_fit_and_update_with_weights_groups_and_ids(visits):
    roles = ["--weight", "Share", "--groups", "patient", "--id", "visit"]
    fitted = run("fit", "old.parquet", "--drop", "day", "--as-predictions", *roles, *RIDGE)
    assert (fitted["features"], fitted["weight_column"]) == ({"dose": "number"}, "share")
    before = {path: stamp for path, stamp in stamps("m").items() if "table-" in str(path)}
    visits[400:450].to_csv("first.csv", index=False)
    visits[450:].to_csv("second.csv", index=False)
    run("update", "m", "first.csv")
    assert before.items() < stamps("m").items()
    found = run("update", "m", "second.csv", "--keep-last", 500)
    assert (found["rows"], found["calibration_rows"]) == (150, 500)
    assert not before.keys() & stamps("m").keys()  # the dropped rows have left the folder

    model, kept = kfc_dask.load("m"), visits[100:]
    assert np.asarray(model.row_ids_).tolist() == kept["visit"].tolist()
    for train, test, _ in model.cv_folds_:
        assert not set(kept["patient"].iloc[train]) & set(kept["patient"].iloc[test])
    h = model.bandwidth_ * kept["y"].max() / visits["y"][:400].max()
    one = GradientCOBRA(bandwidth_list=[h])
    one.fit(kept[["dose"]], kept["y"], sample_weight=kept["share"], as_predictions=True)
    np.testing.assert_allclose(model.predict(visits), guess := one.predict(visits[["dose"]]))
    scores = run("score", "m", "new.csv", "--weight", "share")["scores"]
    squares = np.average((guess - visits["y"])[400:] ** 2, weights=visits["share"][400:])
    assert scores[-1]["rmse"] == pytest.approx(np.sqrt(squares))


def test_a_bad_or_interrupted_update_changes_nothing(visits, monkeypatch):
    run("fit", "old.parquet", "--features", "dose", "--groups", "patient", *RIDGE)
    before, expected = snapshot("m"), kfc_dask.load("m").predict(visits)
    visits.drop(columns="dose").to_csv("other.csv")
    assert "no column 'dose'" in run("update", "m", "other.csv", fails=True)
    visits.assign(patient=visits["patient"].mask(visits.index == 4)).to_csv("gap.csv")
    assert "'patient' has no value at data row 5" in run("update", "m", "gap.csv", fails=True)
    assert "no saved model" in run("update", "nowhere", "new.csv", fails=True)
    assert snapshot("m") == before and not Path("nowhere").exists()

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(writers.Writer, "put", interrupted)  # when all but model.json is written
        run("update", "m", "new.csv", fails=True)
    np.testing.assert_array_equal(kfc_dask.load("m").predict(visits), expected)
    assert run("update", "m", "new.csv")["calibration_rows"] == len(kfc_dask.load("m").y_l_) > 300
    assert len(list(Path("m").glob("parts-*/table-*"))) == 2


def test_time_orders_a_small_table_and_refuses_a_large_one(visits, monkeypatch):
    (shuffled := visits.sample(frac=1, random_state=0)).to_csv("shuffled.csv", index=False)
    flags = ["--features", "dose", "--time", "day", *RIDGE]
    run("fit", "shuffled.csv", *flags)
    model = kfc_dask.load("m")
    days = shuffled["day"].to_numpy()[np.asarray(model.row_numbers_)]
    assert days.tolist() == visits["day"].to_numpy()[300:].tolist()
    assert all(days[train].max() < days[test].min() for train, test, _ in model.cv_folds_)
    monkeypatch.setattr(scratch, "HELD_BYTES", 100)
    assert "not in the order of 'day': data row" in run("fit", "shuffled.csv", *flags, fails=True)
    assert "holds text" in run("fit", "old.parquet", "--time", "visit", *RIDGE, fails=True)


def test_a_log_target_answers_in_its_own_units(visits):
    run("fit", "old.parquet", "--features", "dose", "--log-target", *RIDGE)
    run("update", "m", "new.csv")
    run("predict", "m", "new.csv", "out.csv", "--interval", 0.9, "--support")
    found, new = pd.read_csv("out.csv"), visits[400:].reset_index()
    assert list(found) == ["prediction", "lower", "upper", "support"]
    assert np.abs(np.log(found["prediction"]) - new["dose"]).mean() < 0.06
    np.testing.assert_allclose(found["lower"] * found["upper"], found["prediction"] ** 2)
    ridge, whole = run("score", "m", "new.csv")["scores"]
    assert whole["mae"] == pytest.approx(np.abs(found["prediction"] - new["y"]).mean())
    assert ridge["mae"] == pytest.approx(whole["mae"], rel=0.2)
    visits.assign(y=visits["y"].mask(visits.index == 9, -1)).to_csv("negative.csv")
    assert "row 9 is -1" in run("fit", "negative.csv", "--log-target", *RIDGE, fails=True)


def test_a_dataset_for_xarray(visits):
    visits.assign(y=np.where(visits["y"] > 5, "a/b", "low")).to_parquet("labels.parquet")
    pool = ["--estimator", "classifier", "--set", "estimators=logistic_regression"]
    run(
        "fit",
        "labels.parquet",
        "--features",
        "dose",
        "--model",
        "m",
        *pool,
        "--set",
        "class_weight=balanced",
    )
    command = ["predict", "m", "new.csv", "out.zarr", "--dataset", "--proba", "--keep", "visit"]
    run(*command, "--support")
    found = xr.open_zarr("out.zarr").to_dataframe()
    expected = kfc_dask.load("m").predict_frame(visits[400:], proba=True, support=True)
    assert found["visit"].tolist() == visits["visit"][400:].tolist()
    assert found["prediction"].tolist() == expected["prediction"].tolist()
    np.testing.assert_allclose(found[["proba_a_b", "proba_low", "support"]], expected.iloc[:, 1:])
    assert "Pass --overwrite" in run(*command, fails=True)
    run(*command, "--overwrite")
    assert "support" not in xr.open_zarr("out.zarr")
    assert run("inspect", "out.zarr")["complete"]
    Path("out.zarr/notes.txt").write_text("mine")
    assert "never overwritten" in run(*command, "--overwrite", fails=True)


def test_lightgbm_and_xgboost_by_name_on_a_cluster(visits, cluster):
    names = "estimators=lightgbm.LGBMRegressor,xgboost.XGBRegressor"
    params = "estimators_params={lightgbm.LGBMRegressor: {n_estimators: 40}, "
    params += "xgboost.XGBRegressor: {max_depth: 2}}"
    flags = [
        "--features",
        "dose",
        "--model",
        "m",
        "--weight",
        "share",
        "--estimator",
        "gradient",
        "--overwrite",
    ]
    run(
        "fit",
        "old.parquet",
        *flags,
        "--set",
        names,
        "--set",
        params,
        "--scheduler",
        cluster.scheduler_address,
    )
    light, extreme = kfc_dask.load("m").estimators_
    assert (light.booster_.num_trees(), extreme.max_depth) == (40, 2)
    assert all(
        row["rmse"] < 0.5 * visits["y"].std() for row in run("score", "m", "new.csv")["scores"]
    )
    for name, message in [
        ("nowhere.Model", "Cannot import the base estimator 'nowhere.Model'"),
        ("json.loads", "not a class with fit and predict"),
        ("lightgbm.LGBMClassifier", "a regressor is needed"),
    ]:
        assert message in run(
            "fit", "old.parquet", *flags, "--set", f"estimators={name}", fails=True
        )
