"""New rows for a fitted model: the same as one fit, and stored beside the old ones."""

import copy
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
import zarr
from conftest import flip_a_byte, noisy_labels, noisy_predictions, stamps
from hypothesis import given
from hypothesis import strategies as st

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, CombinedClassifier, GradientCOBRA, MixCOBRARegressor
from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.io.store import records
from kfc_dask.smoother import calibration

READY = {"as_predictions": True}
SIZES = st.lists(st.integers(1, 80), min_size=1, max_size=3)
WINDOWS = st.none() | st.integers(5, 250)


def expected_mean(model, P, y, Q, weights=None):
    c, weights = model.normalize_constant_, np.ones(len(y)) if weights is None else weights
    logs = -model.bandwidth_ * oracle.distances(c * Q, c * P) + np.log(weights)
    return oracle.weighted_mean(logs, y)


def updated(model, P, y, w, first, sizes, keep_last):
    """Every other update has weights. The rows that count in the end, and their weights."""
    edges, used = np.cumsum([first, *sizes]), np.ones(len(y))
    for turn, (start, stop) in enumerate(pairwise(edges)):
        weights = w[start:stop] if turn % 2 else None
        used[start:stop] = 1 if weights is None else weights
        model.update(P[start:stop], y[start:stop], sample_weight=weights, keep_last=keep_last)
    return np.arange(edges[-1])[-(keep_last or 0) :], used


@given(st.integers(0, 99), SIZES, WINDOWS, st.integers(7, 300), st.booleans())
def test_updates_are_the_oracles_mean(seed, sizes, keep_last, chunk, weighted):
    (P, y), Q = noisy_predictions(340, seed=seed), noisy_predictions(30, seed=seed + 1)[0]
    w = np.random.default_rng(seed).lognormal(1, 1, 340)
    model = GradientCOBRA(bandwidth_list=[2.0], calibration_chunk=chunk, query_chunk=chunk)
    model.fit(P[:100], y[:100], sample_weight=w[:100] if weighted else None, **READY)
    rows, used = updated(model, P, y, w, 100, sizes, keep_last)
    used[:100] = w[:100] if weighted else 1
    oracle.assert_close(model.predict(Q), expected_mean(model, P[rows], y[rows], Q, used[rows]), y)
    assert model.global_mean_ == pytest.approx(np.average(y[rows], weights=used[rows]))
    np.testing.assert_array_equal(model.row_numbers_, rows)
    np.testing.assert_array_equal(model.y_l_, y[rows])


@given(st.integers(0, 99), SIZES, WINDOWS, st.booleans())
def test_updates_are_the_oracles_vote_with_new_classes(seed, sizes, keep_last, text):
    (P, y), Q = noisy_labels(340, classes=4, seed=seed), noisy_labels(30, classes=4, seed=100)[0]
    P[:100], y[:100] = np.maximum(P[:100], 2), np.maximum(y[:100], 2)
    Q = np.where(np.isin(Q, P[: 100 + sum(sizes)]), Q, 3)
    names = np.array(list("abcd"), object) if text else np.arange(4)
    model = CombinedClassifier(bandwidth_list=[3.0]).fit(names[P[:100]], names[y[:100]], **READY)
    w = np.random.default_rng(seed).lognormal(1, 1, 340)
    rows, used = updated(model, names[P], names[y], w, 100, sizes, keep_last)
    classes = np.unique(y[: rows[-1] + 1])
    assert model.classes_.tolist() == names[classes].tolist()
    logs = -3.0 * oracle.distances(Q, P[rows], "hamming") + np.log(used[rows])
    expected = oracle.weighted_mean(logs, 1.0 * (y[rows, None] == classes))
    np.testing.assert_allclose(model.predict_proba(names[Q]), expected, atol=1e-11)
    assert model.y_l_.tolist() == names[y[rows]].tolist()


def test_a_new_class_for_members_that_give_probabilities(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 2))
    y = np.where(X[:, 0] * X[:, 1] > 0, "m", "z").astype(object)
    new = rng.normal(3, 0.2, (100, 2))
    for model in (
        CombinedClassifier(["gaussian_nb", "k_neighbors_classifier"], response="predict_proba"),
        AutoCOBRAClassifier(["logistic_regression"], metric="diagonal"),
    ):
        model.set_params(random_state=0).fit(X, y).update(new, ["a"] * 100).save(tmp_path)
        loaded = kfc_dask.load(tmp_path)
        assert loaded.classes_.tolist() == ["a", "m", "z"]
        np.testing.assert_allclose(loaded.predict_proba(X).sum(axis=1), 1)
        assert loaded.predict_proba(new)[:, 0].mean() > 0.4 > loaded.predict_proba(X)[:, 0].mean()
        assert kfc_dask.compare_with_base_models(loaded, X, y)["accuracy"].iloc[-1] > 0.7


def test_a_wild_row_leaves_no_trace_once_it_is_dropped(predictions):
    P, y, Q = predictions
    with pytest.warns(UserWarning, match="check that it is real"):
        model = GradientCOBRA(bandwidth_list=[1], norm_constant=1e18).fit(
            P, np.r_[1e18, y[1:]], **READY
        )
    model.update(P[:1], y[:1], keep_last=300)
    assert model.global_mean_ == pytest.approx(y.mean(), rel=1e-12)
    oracle.assert_close(model.predict(Q), expected_mean(model, P, y, Q), y)


@pytest.mark.parametrize("keep_last", [None, 25_000, 17_000, 5000])
def test_the_tree_takes_new_rows_and_drops_old_ones(keep_last, tmp_path):
    (P, y), Q = noisy_predictions(30_000, 2), noisy_predictions(300, 2, seed=1)[0]
    y = y + np.arange(len(y)) / 10_000  # so that it matters which rows count
    model = GradientCOBRA(
        algorithm="tree", bandwidth_list=[2.0], calibration_chunk=13_000, random_state=0
    )
    model.fit(P[:24_000], y[:24_000], **READY).save(tmp_path)
    model = kfc_dask.load(tmp_path).update(P[24_000:], y[24_000:], keep_last=keep_last)
    model.save(tmp_path)
    model, rows = kfc_dask.load(tmp_path), slice(-(keep_last or 0), None)
    errors = model.predict(Q) - expected_mean(model, P[rows], y[rows], Q)
    assert model.algorithm_ == "tree"
    assert 1e-9 < np.sqrt((errors**2).mean()) < 0.01 * np.sqrt(model.optimization_outputs_["score"])
    assert (np.diff(model.predict_interval(Q)) > 0).all()


def test_intervals_and_the_bandwidth_follow_the_new_rows():
    (P, y), (Q, truth) = noisy_predictions(4000), noisy_predictions(2000, seed=1)
    noise = np.random.default_rng(2).normal(0, 4, 4000)
    model = GradientCOBRA(random_state=0).fit(P[:2000], y[:2000], **READY)
    bandwidth = model.bandwidth_
    low, high = model.update(P[2000:], (y + noise)[2000:], keep_last=2000).predict_interval(Q).T
    truth = truth + noise[:2000]
    assert 0.87 < np.mean((low <= truth) & (truth <= high)) < 0.93
    assert model.bandwidth_ == bandwidth
    assert model.update(P[:1], y[:1], retune=True).bandwidth_ < 0.7 * bandwidth


def test_a_learned_metric_stays_and_retunes_by_a_factor(friedman):
    X, y = friedman
    model = MixCOBRARegressor(
        ["ridge"], metric="diagonal", aggregator="residual_mean", random_state=0
    )
    metric = model.fit(X[:300], y[:300]).metric_
    model.update(X[300:], y[300:], retune=True)
    pd.testing.assert_frame_equal(model.metric_, metric)
    assert len(model.optimization_outputs_["history"]) > 1
    assert model.neighbors(X[300:], 1)[0].ravel().tolist() == list(range(300, 400))


def test_a_group_that_comes_back_keeps_its_fold(predictions):
    P, y, _ = predictions
    groups = np.arange(300) % 23 + 100 * (np.arange(300) > 280)
    model = GradientCOBRA().fit(P[:200], y[:200], groups=groups[:200], **READY)
    with pytest.raises(ValueError, match="fitted with groups"):
        model.update(P[200:], y[200:])
    for train, test, _ in model.update(P[200:], y[200:], groups=groups[200:]).cv_folds_:
        assert not set(groups[train]) & set(groups[test])


def test_in_time_order_an_update_is_the_latest_period():
    P, y = noisy_predictions(2000)
    model = GradientCOBRA(split="ordered").fit(P[:1500], y[:1500], **READY)
    train, test, _ = model.update(P[1500:], y[1500:], keep_last=1100).cv_folds_[-1]
    assert (train.tolist(), test.tolist()) == (list(range(600)), list(range(600, 1100)))


def test_ids_follow_their_rows(predictions, tmp_path):
    P, y, _ = predictions
    model = GradientCOBRA().fit(P[:200], y[:200], row_ids=np.arange(200) + 1000, **READY)
    model.update(P[200:202], y[200:202]).update(
        P[202:204], y[202:204], row_ids=["", "=b"], keep_last=5
    )
    model.save(tmp_path)
    assert np.asarray(kfc_dask.load(tmp_path).row_ids_).tolist() == ["1199", "200", "201", "", "=b"]


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda X, y: {"X": X.rename(columns={"a": "z"})}, "feature names should match"),
        (lambda X, y: {"X": X[["b", "a", "c", "d"]]}, "same order"),
        (lambda X, y: {"X": X.assign(c=np.nan)}, "NaN in column 'c'"),
        (lambda X, y: {"y": np.r_[y[:-1], np.inf]}, "infinity in y"),
        (lambda X, y: {"y": y[1:]}, "inconsistent numbers"),
        (lambda X, y: {"sample_weight": [1]}, "sample_weight has 1 values"),
        (lambda X, y: {"row_ids": [1]}, "row_ids has 1 values"),
        (lambda X, y: {"y": np.r_[y[:3], 999_999_999, y[4:]]}, "new row 3, 1e.09, lies"),
        (lambda X, y: {"y": y * 1000}, "fit the model anew"),
        (lambda X, y: {"sample_weight": y * 1000}, "in the unit of the fit"),
        (lambda X, y: {"sample_weight": y / 1000}, "in the unit of the fit"),
        (lambda X, y: {"keep_last": 0}, "keep_last"),
        (lambda X, y: {"keep_last": 1, "retune": True}, "Too few rows to tune"),
    ],
)
def test_a_failed_update_changes_nothing(change, message, predictions):
    X, y = pd.DataFrame(predictions[0], columns=list("abcd")), predictions[1]
    model = GradientCOBRA().fit(X, y, **READY)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.update(**{"X": X, "y": y} | change(X, y))
    assert vars(model).keys() == before.keys()
    assert all(value is before[name] for name, value in vars(model).items())


def test_weights_that_would_not_count_are_refused(predictions):
    P, y, _ = predictions
    weights = np.r_[10, np.linspace(5e3, 15e3, 199)]
    model = GradientCOBRA(bandwidth_list=[2]).fit(P[:200], y[:200], sample_weight=weights, **READY)
    with pytest.raises(ValueError, match="Without sample_weight the new rows weigh 1 "):
        model.update(P[200:], y[200:])
    model.update(P[200:201], y[200:201], sample_weight=[12])  # as light as one that it has
    assert len(model.update(P[201:], y[201:], sample_weight=np.full(99, 4e3)).y_l_) == 300


def test_rows_that_the_model_has_are_refused(predictions, tmp_path):
    P, y, _ = predictions
    model = GradientCOBRA(bandwidth_list=[2]).fit(P[:200], y[:200], row_ids=range(200), **READY)
    model.update(P[200:250], y[200:250]).save(tmp_path)
    model, again = kfc_dask.load(tmp_path), slice(249, 199, -1)
    for X in (P[again], da.from_array(P[again], 7)):
        with pytest.raises(ValueError, match="these very rows"):
            model.update(X, y[again], retune=True)
    for ids in ([900, 17], ["new", "17"]):
        with pytest.raises(ValueError, match="has a row with the id '17'"):
            model.update(P[250:252], y[250:252], row_ids=ids)
    # Equal values under other ids, rows without an id, and the id of a row that was dropped.
    for ids in (["a", ""], ["b", ""], [17, 18]):
        model.update(P[250:252], y[250:252], row_ids=ids, keep_last=200)
    assert np.asarray(model.row_ids_)[-6:].tolist() == ["a", "", "b", "", "17", "18"]


def test_a_save_never_undoes_an_update(predictions, tmp_path):
    P, y, _ = predictions
    fitted = GradientCOBRA(bandwidth_list=[2]).fit(P[:100], y[:100], **READY)
    fitted.save(tmp_path / "model")
    (tmp_path / "link").symlink_to("model")
    first, second = kfc_dask.load(tmp_path / "model"), kfc_dask.load(tmp_path / "link")
    for start in (100, 150):
        first.update(P[start : start + 50], y[start : start + 50]).save(tmp_path / "model")
    for late in (fitted, copy.deepcopy(second), second):
        with pytest.raises(FileExistsError, match="Load it again and repeat your update"):
            late.update(P[200:], y[200:]).save(tmp_path / "model")
    assert len(kfc_dask.load(tmp_path / "model").y_l_) == 200
    second.save(tmp_path / "elsewhere")
    second.fit(P, y, **READY).save(tmp_path / "model")  # a new fit replaces any model
    with pytest.raises(FileExistsError, match="has changed"):
        first.save(tmp_path / "model")


def test_threads_that_update_one_model_take_turns(predictions, monkeypatch):
    P, y, _ = predictions
    model = GradientCOBRA(bandwidth_list=[2]).fit(P[:100], y[:100], **READY)
    updated_parts, both_inside = GradientCOBRA.updated_parts, threading.Barrier(2)

    def wait_for_the_other(*arguments):
        with suppress(threading.BrokenBarrierError):
            both_inside.wait(0.2)
        return updated_parts(*arguments)

    monkeypatch.setattr(GradientCOBRA, "updated_parts", wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(model.update, [P[100:200], P[200:]], [y[100:200], y[200:]]))
    assert sorted(model.y_l_) == sorted(y)


@pytest.mark.filterwarnings("ignore:The new rows are all older")
@given(st.integers(0, 99), SIZES, st.integers(1, 200), st.integers(1, 300), st.integers(3, 90))
def test_the_latest_rows_go_by_time_and_then_by_arrival(seed, sizes, count, days, chunk):
    times = np.random.default_rng(seed).integers(days, size=sum(sizes)) - 9.0
    rows = from_memory(Records(times[:, None], number=np.arange(len(times)))).recut(chunk)
    parts = [rows.window(*span) for span in pairwise(np.cumsum([0, *sizes]).tolist())]
    whole = calibration.CalibrationSet(tuple(calibration.Segment(p, times=p) for p in parts))
    with patch.object(calibration, "_CANDIDATES_A_BLOCK", 2):
        left, dropped = whole.latest(count)
    order = np.argsort(times, kind="stable")
    assert left.rows.gather().number.tolist() == sorted(order[-count:])
    assert (dropped.gather().number.tolist() if dropped else []) == sorted(order[:-count])


@pytest.mark.parametrize("dates", [False, True])
def test_late_rows_do_not_push_out_newer_ones(dates, predictions, tmp_path):
    P, y, Q = predictions
    days = np.arange(300) // 5
    days = pd.Series(pd.to_datetime(days, unit="D", utc=True)).to_numpy() if dates else days
    model = GradientCOBRA(bandwidth_list=[2], split="ordered")
    model.fit(P[150:], y[150:], groups=days[150:], **READY).save(tmp_path)
    model, late = kfc_dask.load(tmp_path), np.random.default_rng(0).permutation(np.arange(50, 150))
    model.update(da.from_array(P[late], 30), y[late], groups=days[late], keep_last=200)
    oracle.assert_close(model.predict(Q), expected_mean(model, P[100:], y[100:], Q), y)
    with pytest.warns(UserWarning, match="all older than the latest 150"):
        model.update(P[:50], y[:50], groups=days[:50], keep_last=150)
    with pytest.raises(ValueError, match="The model's times are"):
        model.update(P[:1], y[:1], groups=[7] if dates else pd.to_datetime(["2020-01-01"]))
    model.update(P[:1], y[:1], keep_last=150)  # a row without a time counts as the latest
    assert np.asarray(model.y_l_).tolist() == [*y[151:], y[0]]


def values_on_disk(folder, name):
    return np.concatenate([zarr.open_array(path)[:] for path in folder.rglob(name)])


def table_files(folder):
    return {path: stamp for path, stamp in stamps(folder).items() if "table-" in str(path)}


@pytest.mark.parametrize("loaded_bytes", [100, 10**8], ids=["stored", "held"])
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_save_writes_only_the_chunks_that_change_and_keeps_no_dropped_row(
    loaded_bytes, reloaded, predictions, tmp_path, monkeypatch
):
    monkeypatch.setattr(records, "LOADED_BYTES", loaded_bytes)
    monkeypatch.setattr(records, "_CHUNK_BYTES", 25 * 56)  # 25 rows
    P, y, Q = predictions
    ids = np.array([f"patient {i}" for i in range(300)])
    model = GradientCOBRA(bandwidth_list=[2.0]).fit(P[:100], y[:100], row_ids=ids[:100], **READY)
    model.save(tmp_path)
    first = sorted(tmp_path.glob("parts-*/table-0.zarr/target/c/*"))
    for stop, unchanged in [(150, 4), (200, 2), (250, 0)]:
        before, model = table_files(tmp_path), kfc_dask.load(tmp_path) if reloaded else model
        new, left = slice(stop - 50, stop), slice(max(stop - 170, 0), stop)
        model.update(P[new], y[new], row_ids=ids[new], keep_last=170).save(tmp_path)
        after = table_files(tmp_path)
        assert sum(after.get(chunk, 0) == before.get(chunk) for chunk in first) == unchanged
        assert stop > 150 or before.items() < after.items()
        assert set(values_on_disk(tmp_path, "target")) & set(y) == set(y[left])
        assert set(values_on_disk(tmp_path, "label")) - {""} == set(ids[left])
    for each in (model, pickle.loads(pickle.dumps(model)), kfc_dask.load(tmp_path)):
        oracle.assert_close(each.predict(Q), expected_mean(model, P[left], y[left], Q), y)
        assert np.asarray(each.row_ids_).tolist() == ids[left].tolist()


def test_dropped_rows_leave_the_spread_features_and_the_comparison_of_refits(tmp_path):
    X, y = noisy_predictions(1300)
    model = GradientCOBRA(["ridge"], cross_fit=3, metric="diagonal", random_state=0)
    model.fit(X[:1290], y[:1290]).save(tmp_path)
    assert np.isin(model.model_.smoother.holdout.comparison.better.target, y[:600]).any()
    model.update(X[1290:], y[1290:], keep_last=700).save(tmp_path)
    smoother = kfc_dask.load(tmp_path).model_.smoother
    for rows in (smoother.holdout.comparison.better, smoother.holdout.comparison.worse):
        assert np.isin(rows.target, y[600:]).all()
    points = [zarr.open_array(path)[:] for path in tmp_path.rglob("points")]
    assert sum(np.isfinite(each[:, 0]).sum() for each in points) == 2 * 700
    assert (np.diff(model.predict_quantiles(X[:9], [0.1, 0.9])) > 0).all()


def test_a_save_mends_a_table_that_was_damaged(predictions, tmp_path):
    P, y, Q = predictions
    (model := GradientCOBRA().fit(P, y, **READY)).save(tmp_path)
    flip_a_byte(next(tmp_path.glob("parts-*/table-0.zarr/target/c/0")))
    model.save(tmp_path)
    np.testing.assert_array_equal(kfc_dask.load(tmp_path).predict(Q), model.predict(Q))


def test_an_output_does_not_resume_after_an_update(predictions, tmp_path):
    P, y, Q = predictions
    model = GradientCOBRA().fit(P, y, **READY)
    model.predict_to_zarr(Q, tmp_path / "out.zarr")
    with pytest.raises(ValueError, match="another model"):
        model.update(P[:1], y[:1]).predict_to_zarr(Q, tmp_path / "out.zarr", resume=True)


def test_a_file_does_not_choose_where_new_rows_go(predictions, tmp_path):
    P, y, _ = predictions
    model = GradientCOBRA(bandwidth_list=[2.0], store=tmp_path / "store")
    model.fit(P[:100], y[:100], **READY).save(tmp_path / "model")
    shutil.rmtree(tmp_path / "store")
    loaded = kfc_dask.load(tmp_path / "model").update(P[100:200], y[100:200])
    loaded.set_params(store=tmp_path / "mine").update(P[200:], y[200:])
    assert {path.name for path in tmp_path.iterdir()} == {"model", "mine"}


def test_lazy_rows_into_a_store_on_a_cluster(client, predictions, tmp_path):
    P, y, Q = predictions
    model = GradientCOBRA(bandwidth_list=[2.0], store=tmp_path).fit(P[:100], y[:100], **READY)
    model.update(da.from_array(P[100:], (70, 4)), da.from_array(y[100:], 90), keep_last=250)
    oracle.assert_close(
        model.predict(da.from_array(Q, 30)), expected_mean(model, P[50:], y[50:], Q), y
    )


@pytest.mark.filterwarnings("ignore:The model was saved with")
def test_models_of_format_1_take_new_rows(tmp_path):
    count = 0
    for folder in (Path(__file__).parents[2] / "fixtures/format-1").glob("*/model.json"):
        model = kfc_dask.load(shutil.copytree(folder.parent, tmp_path / folder.parent.name))
        if (
            type(model) is not GradientCOBRA
            or not model.as_predictions_
            or hasattr(model, "preprocessing_")
        ):
            continue
        P, y = np.asarray(model.Y_l_norm_) / model.normalize_constant_, np.asarray(model.y_l_)
        model.update(P[:20], y[:20] + 1, keep_last=len(y)).save(tmp_path / folder.parent.name)
        model, count = kfc_dask.load(tmp_path / folder.parent.name), count + 1
        assert model.global_mean_ == pytest.approx(y.mean() + 20 / len(y))
        assert np.asarray(model.row_numbers_)[-1] == len(y) + 19
        assert np.isfinite(model.predict_interval(P[:100], 0.5)).all()
    assert count
