"""A table means the same to the commands whatever file holds it, and they say when it changes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from cli.running import outcome, run

import kfc_dask

RIDGE = ["--model", "m", "--set", "estimators=ridge", "--seed", 0]
LOGISTIC = ["--model", "m", "--set", "estimators=logistic_regression", "--seed", 0]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def orders(rows=200):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "load": rng.uniform(1, 9, rows).round(2),
            "region": rng.choice(["NA", "EU", "AS"], rows),
            "code": rng.choice(["007", "010", "123"], rows),
            "rush": rng.random(rows) < 0.5,
            "wait": pd.to_timedelta(rng.integers(600, size=rows), "s"),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=rows), "D"),
        }
    )
    y = X["load"] + 3 * (X["region"] == "NA") + 2 * (X["code"] == "007") + X["rush"]
    y += X["wait"].dt.seconds / 100 + X["day"].dt.day_of_year / 20
    return X, (y + rng.normal(0, 0.1, rows)).round(2)


def predictions(model, data, *flags):
    run("predict", model, data, "out.parquet", "--overwrite", *flags)
    return pd.read_parquet("out.parquet")["prediction"].to_numpy()


@pytest.fixture(scope="module")
def from_python(tmp_path_factory):
    """A model fitted in Python, where it is saved, and its table."""
    X, y = orders()
    model = kfc_dask.AutoCOBRARegressor(["ridge"], random_state=0).fit(X, y)
    model.save(path := tmp_path_factory.mktemp("python") / "m")
    return model, path, X.assign(y=y)


def test_a_model_from_python_reads_any_file_alike(from_python):
    model, path, table = from_python
    retyped = table.astype({"code": float, "rush": int, "region": "category"})
    table.to_csv("plain.csv", index=False)
    retyped.iloc[:, ::-1].to_csv("retyped.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    retyped.to_parquet("retyped.parquet")
    for file in ("plain.csv", "retyped.csv", "retyped.parquet"):
        np.testing.assert_allclose(predictions(path, file), model.predict(table))


def test_check_exits_with_3_and_other_commands_name_the_column(from_python):
    _, path, table = from_python
    table.to_csv("same.csv")
    table.assign(load=table["load"] / 100).to_csv("changed.csv")
    assert run("check", path, "same.csv")["flagged_columns"] == []
    status, out, _ = outcome("check", path, "changed.csv", "--json")
    assert (status, json.loads(out)["flagged_columns"]) == (3, ["load"])
    kfc_dask.load(path).save("m")
    for command in ("predict m changed.csv out.csv", "score m changed.csv", "update m changed.csv"):
        status, out, err = outcome(*command.split(), "--json")
        assert (status, json.loads(out)["flagged_columns"]) == (0, ["load"])
        assert "Warning: These columns differ from the rows of the fit: 'load'." in err


def test_a_bad_value_is_named_with_its_row_by_every_command(from_python):
    _, path, table = from_python
    bad = table.astype({"load": str}).assign(y=table["y"].mask(table.index < 5))
    bad.loc[9, "load"] = "heavy"
    bad.to_csv("bad.csv", index=False)
    for command in (
        ["fit", "bad.csv", *RIDGE],
        ["predict", path, "bad.csv", "out.csv"],
        ["score", path, "bad.csv"],
        ["explain", path, "bad.csv", "--row", 9],
    ):
        message = run(*command, fails=True)
        assert "'load' should hold numbers, but has 'heavy' at data row 10 of bad.csv" in message


@pytest.mark.parametrize("estimator", ["auto", "gradient"])
def test_the_fits_reading_holds_for_later_files_unless_a_flag_overrules_it(estimator):
    X, y = orders()
    table = X[["load", "day"]].assign(load=X["load"].mask(X.index % 9 == 0, -999), note="-", y=y)
    table.loc[:2, "y"] = -999
    table.to_csv("old.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    flags = ["--missing", -999, "--drop", "note", "--estimator", estimator]
    fitted = run("fit", "old.csv", *flags, *RIDGE)
    assert fitted["rows_without_target"] == 3
    assert [(each["used"], each["reading"]) for each in fitted["schema"]] == [
        (True, "decimal comma"),
        (True, "day first"),
        (False, ""),
    ]
    meant = pd.DataFrame({"load": [2.125, np.nan], "day": pd.to_datetime(["2024-02-01"] * 2)})
    expected = kfc_dask.load("m").predict(meant)
    Path("new.csv").write_text("load;day;y\n2,125;01/02/2024;7,500\n-999;01/02/2024;-999\n")
    np.testing.assert_allclose(predictions("m", "new.csv"), expected)
    scored = run("score", "m", "new.csv", "--no-uncertainty")
    assert scored["scores"][-1]["mae"] == pytest.approx(abs(expected[0] - 7.5))

    Path("other.csv").write_text("load,day,y\n2.125,02/01/2024,7.5\n-999,02/01/2024,8\n")
    flags = ["--decimal", ".", "--dates", "mdy"]
    np.testing.assert_allclose(predictions("m", "other.csv", *flags), expected)
    Path("points.csv").write_text("load,day\n2.125,01/02/2024\n2.5,2024-01-01\n3.5,2024-01-01\n")
    assert predictions("m", "points.csv")[0] == pytest.approx(expected[0])
    Path("typo.csv").write_text("load;day\n2,125;01/02/2024\n2.5;01/02/2024\n")
    assert "'2.5' at data row 2" in run("predict", "m", "typo.csv", "no.csv", fails=True)
    run("update", "m", "other.csv", *flags)
    np.testing.assert_allclose(predictions("m", "new.csv"), kfc_dask.load("m").predict(meant))


@pytest.mark.parametrize(
    ("classes", "later"),
    [
        ([900000000000000001, 900000000000000003], ["900000000000000001", "900000000000000003"]),
        ([7, 900000000000000001], ["7.0", "900000000000000001"]),
        ([False, True], ["0", "true"]),
        (["EU", "NA"], ["eu", "NA"]),
        (["A", "a"], ["A", "a"]),
    ],
)
def test_labels_stay_what_they_were(classes, later):
    X, y = orders()
    second = (y > y.median()).to_numpy(int)
    X[["load"]].assign(y=np.array(classes)[second]).to_csv("old.csv", index=False)
    X[["load"]].assign(y=np.array(later)[second]).to_csv("new.csv", index=False)
    flags = ["--estimator", "classifier", "--set", "bandwidth_list=1"]
    assert run("fit", "old.csv", *flags, *LOGISTIC)["classes"] == classes
    updated = run("update", "m", "new.csv")
    assert (updated["rows"], updated["classes"]) == (200, classes)


def test_a_threshold_moves_the_prediction_in_every_kind_of_output():
    X, y = orders()
    X.assign(y=np.where(y > y.median(), "late", "early")).to_parquet("t.parquet")
    assert (
        run("fit", "t.parquet", "--text", "load", *LOGISTIC)["estimator"] == "AutoCOBRAClassifier"
    )
    model = kfc_dask.load("m")
    assert model.columns == {"load": "category"}
    late = model.predict_proba(X)[:, 1]
    threshold = np.sort(late)[30:32].mean()
    expected = np.where(late >= threshold, "late", "early").tolist()
    assert expected != model.predict(X).tolist()
    command = ["predict", "m", "t.parquet", "--threshold", threshold]
    run(*command, "out.zarr", "--keep", "code")
    run(*command, "out.csv", "--proba")
    table = pd.read_csv("out.csv")
    assert zarr.open_array("out.zarr")[:].tolist() == table["prediction"].tolist() == expected
    np.testing.assert_allclose(table["proba_late"], late)
    assert "--overwrite" in run(*command, "out.zarr", fails=True)
    assert "from 0 to 1" in run(*command[:-1], 50, "new.csv", fails=True)
    assert not list(Path().glob("*unfinished*"))


def test_a_classic_model_from_python_takes_a_csv():
    X, y = orders()
    X = X[["load", "rush"]]
    model = kfc_dask.GradientCOBRA(estimators=["ridge"], bandwidth_list=[1], random_state=0)
    model.fit(X, y).save("m")
    X.to_csv("t.csv", sep=";", decimal=",")
    np.testing.assert_allclose(predictions("m", "t.csv"), model.predict(X))
    assert "no record of its columns" in run("check", "m", "t.csv", fails=True)
