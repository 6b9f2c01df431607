"""A fit that goes on from its checkpoint."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from conftest import flip_a_byte, noisy_labels, noisy_predictions, snapshot
from distributed import Client
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kfc_dask as kd
from kfc_dask.arrays.inputs import as_table
from kfc_dask.io.store import scratch
from kfc_dask.io.store.checkpoints import Stage
from kfc_dask.io.store.fingerprints import content_hash

POOL = ["ridge", ("decision_tree_regressor", {"max_depth": 3})]
P, Y = noisy_predictions(2400, 3)
LABELS = noisy_labels(2400)[1] * (Y > 10)


@contextmanager
def stages(stop_after=None):
    """Lists the stages that finish, and stops the fit as Ctrl-C would."""
    finished, run = [], Stage.run

    def counted(stage, make, *arguments):
        if stop_after is not None and len(finished) >= stop_after:
            raise KeyboardInterrupt
        result = run(stage, make, *arguments)
        finished.append(stage.file.name)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stage, "run", counted)
        yield finished


def stopped(fit, after):
    with stages(after) as finished, pytest.raises(KeyboardInterrupt):
        fit()
    return finished


def answers(model):
    return [
        getattr(model, name)(P[:50])
        for name in ("predict", "predict_proba", "predict_interval")
        if hasattr(model, name)
    ]


SEEDED = {"n_jobs": 1, "random_state": 0}
MODELS = {
    "cross-fitted": lambda: kd.GradientCOBRA(estimators=POOL, cross_fit=3, **SEEDED),
    "tree": lambda: kd.KernelSmoother(algorithm="tree", approx_tol=0.05, random_state=0),
    "classifier": lambda: kd.CombinedClassifier(estimators=["gaussian_nb"] * 2, **SEEDED),
    "kfc": lambda: kd.KFCRegressor(["euclidean", "gkl"], rescale=True, n_init=2, **SEEDED),
    "super learner": lambda: kd.SuperLearner(POOL, n_fold=3, **SEEDED),
    "mix": lambda: kd.MixCOBRARegressor(estimators=POOL, max_iter=2, **SEEDED),
    "auto": lambda: kd.AutoCOBRARegressor(POOL, **SEEDED),
}


@pytest.mark.parametrize(
    "name",
    ["cross-fitted", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])],
)
def test_a_stopped_fit_does_no_stage_twice_and_gives_the_same_model(name, tmp_path):
    y = LABELS if name == "classifier" else Y

    def fit(folder, chunk=700):
        checkpoint = folder and tmp_path / folder
        return MODELS[name]().fit(da.from_array(P, (chunk, -1)), y, checkpoint=checkpoint)

    with stages() as every:
        whole = fit("whole")
    before = stopped(lambda: fit("parts"), len(every) * 3 // 5)
    with stages() as after:
        resumed = fit("parts", chunk=900)
    assert before and sorted(before + after) == sorted(every)
    shutil.rmtree(tmp_path)
    for found in answers(whole), answers(resumed):
        for got, expected in zip(found, answers(fit(None)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-7)


def gradient(**options):
    return kd.GradientCOBRA(**{"estimators": POOL, "random_state": 0} | options)


def test_an_unseeded_fit_keeps_its_seed(tmp_path):
    first, again, other = (
        gradient(random_state=None).fit(P, Y, checkpoint=tmp_path / name) for name in "aab"
    )
    np.testing.assert_array_equal(first.predict(P[:9]), again.predict(P[:9]))
    assert not np.array_equal(first.row_numbers_, other.row_numbers_)
    assert first.random_state is None


def test_another_fit_is_refused_by_name_and_changes_nothing(tmp_path):
    def pool(alpha):
        return [make_pipeline(StandardScaler(), Ridge(alpha))]

    gradient(estimators=pool(1)).fit(P, Y, checkpoint=tmp_path)
    kept, changed = snapshot(tmp_path), P.copy()
    changed[1234, 1] += 1e-9
    for cause, model, arguments, more in [
        ("X", gradient(estimators=pool(1)), (changed, Y), {}),
        ("y", gradient(estimators=pool(1)), (P, Y[::-1]), {}),
        ("sample_weight", gradient(estimators=pool(1)), (P, Y), {"sample_weight": 1 + LABELS}),
        ("split_ratio", gradient(estimators=pool(1)), (P, Y), {"split_ratio": 0.4}),
        ("estimators", gradient(estimators=pool(2)), (P, Y), {}),
        ("random_state", gradient(estimators=pool(1), random_state=1), (P, Y), {}),
        ("the estimator", kd.SuperLearner(), (P, Y), {}),
    ]:
        with pytest.raises(ValueError, match=rf"another fit, which differs in {cause}\. Remove"):
            model.fit(*arguments, **more, checkpoint=tmp_path)
    assert snapshot(tmp_path) == kept
    gradient(estimators=pool(1), query_chunk=50).fit(P, Y, checkpoint=tmp_path)


def test_a_folder_with_other_files_is_no_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="is not a checkpoint"):
        gradient().fit(P, Y, checkpoint=tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("store", [None, "store"])
def test_damaged_stages_are_done_again(store, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "HELD_BYTES", 1000)

    def fit():
        model = gradient(store=store and tmp_path / store)
        return model.fit(da.from_array(P, (900, -1)), Y, checkpoint=tmp_path / "kept")

    expected = fit().predict(P[:20])
    for rows in [*tmp_path.glob("kept/*/rows-of-*/0"), *tmp_path.glob("store/*/target/c/0")]:
        rows.unlink()
    flip_a_byte(next(tmp_path.glob("kept/*/member-2")))
    with stages() as again:
        np.testing.assert_allclose(fit().predict(P[:20]), expected, rtol=1e-12)
    assert again == ["member-2", f"{'table' if store else 'rows'}-of-calibrating-1"]


def test_a_fit_on_a_cluster_goes_on_without_one(cluster, tmp_path):
    X = da.from_array(P, (900, -1))
    with Client(cluster):
        expected = gradient().fit(X, Y, checkpoint=tmp_path).predict(P[:20])
    with stages() as again:
        found = gradient().fit(X, Y, checkpoint=tmp_path).predict(P[:20])
    assert not again
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("kind", ["array", "frame", "sparse"])
def test_the_hash_sees_each_value_and_its_place_but_no_blocks(kind):
    def hashed(values, chunk=40):
        frame = pd.DataFrame(values).assign(text=np.where(values[:, 0] > 2, "a", None))
        table = {"array": values, "frame": frame, "sparse": sparse.csr_matrix(values)}[kind]
        return content_hash(as_table(table).recut(chunk))

    values = np.arange(120.0).reshape(40, 3) % 7
    variants = [values, values[::-1], values[:, ::-1], -values, values[[1, 0, *range(2, 40)]]]
    assert hashed(values, 7) == hashed(values)
    assert len(set(map(hashed, variants))) == len(variants)


@pytest.mark.slow
def test_a_killed_command_goes_on_with_its_seed(tmp_path):
    table = pd.DataFrame(P).add_prefix("p")
    table.assign(y=Y).to_csv(tmp_path / "t.csv", index=False)
    command = [sys.executable, "-c", "from kfc_dask.cli.main import main; main()", "fit", "t.csv"]
    command += [
        "--estimator",
        "gradient",
        "--set",
        "cross_fit=3",
        "--set",
        "estimators=ridge,random_forest_regressor",
        "--model",
    ]
    with subprocess.Popen([*command, "m", "--resume"], cwd=tmp_path) as job:
        while not list(tmp_path.glob("m.checkpoint/*/member-3")):
            assert job.poll() is None
            time.sleep(0.02)
        job.send_signal(signal.SIGKILL)
    assert not (tmp_path / "m").exists()
    done = subprocess.run([*command, "m", "--resume"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Going on from the checkpoint" in done.stderr
    assert not (tmp_path / "m.checkpoint").exists()
    resumed = kd.load(tmp_path / "m")
    subprocess.run([*command, "n", "--seed", str(resumed.random_state)], cwd=tmp_path, check=True)
    np.testing.assert_allclose(resumed.predict(table), kd.load(tmp_path / "n").predict(table))
