"""The commands, from files to files."""

import shutil
from contextlib import chdir
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from cli.running import run
from conftest import noisy_labels, snapshot

import kfc_dask
from kfc_dask.cli import console, predict
from kfc_dask.io.tables import export

KFC = ["--set", "divergences=euclidean,gkl", "--set", "local_model=ridge", "--seed", 0]
POOL = ["--estimator", "gradient", "--set", "estimators=ridge,k_neighbors_regressor", "--seed", 0]


def write_houses():
    rng = np.random.default_rng(0)
    size, town, day = (
        rng.uniform(30, 200, 400),
        rng.integers(3, size=400),
        rng.integers(900, size=400),
    )
    price = size + 40 * town + day / 10 + rng.normal(size=400)
    frame = pd.DataFrame(
        {
            "id": ["=1+1", "-12", *(f"{i:05}" for i in range(398))],
            "size": np.where(np.arange(400) % 50, size, np.nan),
            "town": np.array(["Oslo", "Bergen", None])[town],
            "sold": pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D"),
            "price": np.where(np.arange(400) % 57, price, np.nan),
            "band": np.where(price > 200, "=dear", "cheap"),
        }
    )
    frame.to_csv("houses.csv", index=False)
    frame.to_parquet("houses.parquet", row_group_size=150)
    return frame


def fit_prices(data="houses.csv", *more):
    pool = KFC if "kfc-regressor" in more else POOL
    return run(
        "fit",
        data,
        "--target",
        "Price",
        "--model",
        "m",
        "--drop",
        "id,band",
        "--overwrite",
        *pool,
        *more,
    )


@pytest.fixture
def houses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_houses()


@pytest.fixture(scope="module")
def shared_fit(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("fit")):
        write_houses()
        return folder / "m", fit_prices()


@pytest.fixture
def price_model(houses, shared_fit):
    """A copy of the shared model as ``m``, and what its fit printed."""
    shutil.copytree(shared_fit[0], "m")
    return shared_fit[1]


@pytest.mark.parametrize("estimator", ["gradient", "mix", "kfc-regressor"])
@pytest.mark.slow
def test_from_a_table_to_every_kind_of_output(estimator, houses):
    fitted = fit_prices("houses.csv", "--estimator", estimator)
    assert (fitted["rows"], fitted["rows_without_target"]) == (392, 8)
    kinds = {column["column"]: column["kind"] for column in fitted["schema"] if column["used"]}
    assert kinds == {"size": "number", "town": "category", "sold": "date"}
    expected = kfc_dask.load("m").predict(houses)
    houses.iloc[:, ::-1].rename(columns=str.upper).to_csv("other.csv", sep=";", decimal=",")
    run("predict", "m", "other.csv", "out.csv", "--keep", "id")
    run("predict", "m", "houses.parquet", "out.parquet", "--keep", "id")
    run("predict", "m", "houses.csv", "out.zarr", "--keep", "id")
    written, table = pd.read_csv("out.csv", dtype={"ID": str}), pd.read_parquet("out.parquet")
    for found in (written["prediction"], table["prediction"], zarr.open_array("out.zarr")[:]):
        np.testing.assert_allclose(found, expected)
    assert table["id"].tolist() == zarr.open_array("out.id.zarr")[:].tolist() == list(houses["id"])
    assert written["ID"].tolist() == ["'=1+1", *houses["id"][1:]]

    scores = pd.DataFrame(run("score", "m", "houses.parquet")["scores"]).set_index("model")
    last_base = "gkl" if estimator == "kfc-regressor" else "k_neighbors_regressor"
    assert scores.index[1] == last_base
    assert scores["rmse"].iloc[-1] == pytest.approx(
        ((expected - houses["price"]) ** 2).mean() ** 0.5
    )
    assert scores["rmse"].iloc[-1] < houses["price"].std() / 4
    assert last_base in run("score", "m", "houses.csv", as_json=False)
    assert run("inspect", "m")["calibration_rows"] == 196
    assert not list(Path().glob("*scratch*")) + list(Path().glob("*unfinished*"))


def test_csv_and_parquet_give_the_same_model(price_model):
    from_parquet = fit_prices("houses.parquet")
    assert from_parquet["cv_score"] == pytest.approx(price_model["cv_score"])
    assert from_parquet["schema"] == price_model["schema"] == run("inspect", "m")["schema"]


@pytest.mark.parametrize("estimator", ["classifier", "kfc-classifier"])
def test_a_classifier(estimator, houses):
    flags = ["--estimator", estimator, "--features", "size,town", "--features", "sold"]
    run("fit", "houses.csv", "--target", "band", "--model", "m", *flags, "--seed", 0)
    model = kfc_dask.load("m")
    run("predict", "m", "houses.csv", "shares.csv", "--proba")
    run("predict", "m", "houses.csv", "labels.parquet")
    shares = pd.read_csv("shares.csv")
    assert list(shares) == ["proba_=dear", "proba_cheap"]
    np.testing.assert_allclose(shares, model.predict_proba(houses))
    assert (
        pd.read_parquet("labels.parquet")["prediction"].tolist() == model.predict(houses).tolist()
    )
    last = run("score", "m", "houses.csv")["scores"][-1]
    assert last["accuracy"] == pytest.approx(model.score(houses, houses["band"]))
    truth = houses["band"].to_numpy()[:, None] == model.classes_
    assert last["brier"] == pytest.approx(((shares.to_numpy() - truth) ** 2).sum(axis=1).mean())


def test_predictions_in_a_zarr_group_with_tuned_chunks(houses, predictions, cluster):
    P, y, _ = predictions
    group = zarr.open_group("rows.zarr")
    group.create_array("X", data=P)
    group.create_array("y", data=y)
    run("fit", "rows.zarr", "--model", "m", "--as-predictions", "--seed", 3, "--set", "n_cv=4")
    tuned = run(
        "tune-chunks", "m", "rows.zarr", "--budget", 1, "--scheduler", cluster.scheduler_address
    )
    assert Path("chunks.png").stat().st_size
    run("predict", "m", "rows.zarr", "out.zarr", "--chunks", "chunks.json")
    stored = zarr.open_array("out.zarr")
    assert stored.chunks == (tuned["query_chunk"],)
    model = kfc_dask.GradientCOBRA(n_cv=4, random_state=3).fit(P, y, as_predictions=True)
    np.testing.assert_allclose(stored[:], model.predict(P))


def test_a_table_output_resumes(houses, price_model, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(predict, "write_table", full_disk)
        assert "No space left" in run("predict", "m", "houses.csv", "out.csv", fails=True)
    assert not Path("out.csv").exists()
    assert not run("inspect", "out.csv")["complete"]
    assert "--resume" in run("predict", "m", "houses.csv", "out.csv", fails=True)
    run("predict", "m", "houses.csv", "out.csv", "--resume")
    assert run("inspect", "out.csv")["complete"]
    assert len(pd.read_csv("out.csv")) == 400


def test_mistakes_name_their_cause_and_lose_nothing(houses, price_model):
    houses.drop(columns="town").to_csv("narrow.csv")
    houses[:0].to_csv("empty.csv")
    before, fit = (
        snapshot("."),
        ["fit", "houses.csv", "--model", "m", "--estimator", "gradient", "--overwrite", "--target"],
    )
    for message, arguments in {
        "no column 'cost'": [*fit, "cost"],
        "--estimator classifier": [*fit, "band"],
        "is continuous": [*fit, "price", "--drop", "id", "--estimator", "classifier"],
        "Unknown setting 'bandwith'": [*fit, "price", "--set", "bandwith=1"],
        "Unknown kernel": [*fit, "price", "--drop", "id", "--set", "kernel=round"],
        "Pass --overwrite": ["fit", "nowhere.csv", "--model", "m"],
        "not a saved model": ["fit", "houses.csv", "--model", "."],
        "no Parquet, CSV or Zarr table": ["fit", "nowhere.csv", "--model", "new"],
        "no column 'town'": ["predict", "m", "narrow.csv", "out.csv"],
        "no rows": ["predict", "m", "empty.csv", "out.csv"],
        "must end in": ["predict", "m", "houses.csv", "out.xlsx"],
        "--overwrite": ["predict", "m", "houses.csv", "narrow.csv"],
        "among the input": ["predict", "m", "houses.csv", "houses.csv", "--overwrite"],
        "needs a classifier": ["predict", "m", "houses.csv", "out.csv", "--proba"],
        "no saved model": ["score", "nowhere", "houses.csv"],
    }.items():
        assert message in run(*arguments, fails=True)
    assert snapshot(".") == before


@pytest.mark.slow
def test_intervals_support_neighbors_and_pictures(houses):
    fit_prices("houses.csv", "--set", "aggregator=residual_mean", "--set", "cross_fit=3")
    model, job = kfc_dask.load("m"), ["predict", "m", "houses.parquet"]
    assert run(*job, "bounds.csv", "--interval", 0.8)["fell_back"] == 0
    expected = np.column_stack([model.predict(houses), model.predict_interval(houses, 0.8)])
    np.testing.assert_allclose(
        pd.read_csv("bounds.csv")[["prediction", "lower", "upper"]], expected
    )
    run(*job, "support.csv", "--support")
    np.testing.assert_allclose(pd.read_csv("support.csv")["support"], model.support(houses))
    run(*job, "rows.parquet", "--neighbors", 392)
    rows = pd.read_parquet("rows.parquet").filter(like="neighbor_").iloc[0]
    assert sorted(rows) == houses["price"].dropna().index.tolist()
    run("score", "m", "houses.csv", "--plot", "score.svg")
    assert "Tuning" in Path("score.svg").read_text()


def test_a_long_exact_job_is_announced(price_model, monkeypatch):
    said = []
    monkeypatch.setattr(console, "_LONG_SECONDS", 0)
    monkeypatch.setattr(console.err, "print", said.append)
    run("predict", "m", "houses.csv", "out.zarr")
    reason = fit_prices("houses.csv", "--algorithm", "tree")["algorithm_reason"]
    assert "2,000 calibration rows" in reason
    run("predict", "m", "houses.csv", "again.zarr")
    # Only the model that has not asked for the tree is advised to.
    assert ["--algorithm tree" in line for line in said if "7.8e+04 pairs" in line] == [True, False]


@pytest.mark.parametrize("response", ["predict", "predict_proba"])
def test_a_classifier_on_given_predictions(response, houses):
    P, y = noisy_labels(200)
    names = np.array(["ant", "Bee", "cat"])
    P = names[P] if response == "predict" else P / 2
    pd.DataFrame(P).add_prefix("model ").assign(y=names[y]).to_csv("votes.csv", index=False)
    flags = ["--estimator", "classifier", "--as-predictions", "--set", f"response={response}"]
    run("fit", "votes.csv", "--model", "m", "--seed", 0, *flags)
    run("predict", "m", "votes.csv", "out.csv")
    model = kfc_dask.CombinedClassifier(response=response, random_state=0)
    expected = model.fit(P, names[y], as_predictions=True).predict(P)
    assert pd.read_csv("out.csv")["prediction"].tolist() == expected.tolist()


def test_no_command_writes_into_its_input(houses, price_model):
    Path("in").mkdir()
    houses.to_parquet("in/part.parquet")
    houses.to_parquet("out.id.zarr")
    Path("link.png").hardlink_to("houses.csv")
    before = snapshot(".")
    for arguments in (
        ["predict", "m", "in", "in/part.parquet", "--overwrite"],
        ["predict", "m", "in", "in/new.zarr"],
        ["predict", "m", "h*.csv", "h2.csv"],
        ["predict", "m", "in", "m/out.csv"],
        ["predict", "m", "out.id.zarr", "out.zarr", "--keep", "ID", "--overwrite"],
        ["fit", "in", "--model", "in/m"],
        ["score", "m", "houses.csv", "--plot", "link.png"],
        ["tune-chunks", "m", "in", "--output", "in/chunks.json"],
        ["tune-chunks", "m", "houses.csv", "--plot", "link.png"],
    ):
        assert "among the input" in run(*arguments, fails=True)
    assert snapshot(".") == before


def test_kept_columns_keep_their_types(houses, price_model, monkeypatch):
    kept = {
        "cents": pa.array([Decimal(10 ** (i // 50)) for i in range(400)], pa.decimal128(12, 2)),
        "code": pa.array([f"c{i}" for i in range(400)]).dictionary_encode(),
        "day": pa.array([None] * 399 + [date(9999, 12, 31)]),
        "flag": pa.array([None] * 399 + [True]),
        "tags": pa.array([[]] * 399 + [["a"]]),
    }
    table = pa.table({name: houses[name] for name in ("size", "town", "sold")} | kept)
    pq.write_table(table.append_column("counts", [[None] + [1] * 399]), "in.parquet", 100)
    monkeypatch.setattr(export, "_BLOCK_ROWS", 100)
    for out in ("out.parquet", "out.csv", "out.zarr"):
        run("predict", "m", "in.parquet", out, "--keep", ",".join(kept))
    written = pq.read_table("out.parquet", columns=list(kept))
    assert written.to_pydict() == pa.table(kept).to_pydict()
    assert written["cents"].type == pa.decimal128(12, 2)
    last = ["10000000.00", "c399", "9999-12-31", "True", "['a']"]
    assert pd.read_csv("out.csv", dtype=str).iloc[-1, :5].tolist() == last
    assert [zarr.open_array(f"out.{name}.zarr")[:][-1] for name in kept] == last
    assert "missing values in" in run(
        "predict", "m", "in.parquet", "no.zarr", "--keep", "counts", fails=True
    )
    assert not Path("no.zarr").exists()


def test_layout_flags_and_unseen_categories(houses, price_model):
    layout = ["--sep", "~", "--header-row", 2]
    Path("odd.txt").write_text("price~size\n" + houses.to_csv(sep="~", index=False))
    assert run("update", "m", "odd.txt", *layout)["rows"] == 392
    assert "unseen_categories" not in run("predict", "m", "odd.txt", "seen.csv", *layout)
    houses.loc[:3, "town"] = ["Molde", "Molde", " OSLO", "Alta"]
    Path("odd.txt").write_text("price~size\n" + houses.to_csv(sep="~", index=False))
    for command in (["predict", "m", "odd.txt", "new.csv"], ["score", "m", "odd.txt"]):
        assert run(*command, *layout)["unseen_categories"] == {"town": 3}
    assert "--sep takes" in run("tune-chunks", "m", "odd.txt", "--sep", "ab", fails=True)


@pytest.mark.parametrize(("target", "task"), [("price", "Regressor"), ("band", "Classifier")])
@pytest.mark.slow
def test_auto_picks_its_task_and_takes_the_raw_table(target, task, houses):
    other = ({"price", "band"} - {target}).pop()
    flags = ["--target", target, "--drop", other, "--seed", 0]
    fitted = run("fit", "houses.csv", "--model", "m", "--text", "id", *flags)
    assert fitted["estimator"] == fitted["summary"][-1]["model"] == f"AutoCOBRA{task}"
    run("predict", "m", "houses.parquet", "out.parquet")
    known = houses.dropna(subset=target)
    model = type(kfc_dask.load("m"))(random_state=0, columns={"id": "category"}).fit(
        known.drop(columns=["price", "band"]), known[target]
    )
    found, expected = (
        pd.read_parquet("out.parquet")["prediction"],
        model.predict(houses.iloc[:, :4]),
    )
    pd.testing.assert_series_equal(found, pd.Series(expected, name="prediction"), rtol=1e-6)
    assert (
        run("score", "m", "houses.csv", "--plot", "score.png")["scores"][0]["model"] == "lightgbm"
    )


def test_keep_replaces_no_other_output_unasked(houses, price_model):
    run("predict", "m", "houses.csv", "out.id.zarr")
    before, command = snapshot("."), ["predict", "m", "houses.csv", "out.zarr", "--keep", "id"]
    for flags in ([], ["--resume"]):
        assert "would replace the output" in run(*command, *flags, fails=True)
    assert snapshot(".") == before
    for flag in ("--overwrite", "--resume"):
        run(*command, flag)
        assert zarr.open_array("out.id.zarr")[:].tolist() == list(houses["id"])
