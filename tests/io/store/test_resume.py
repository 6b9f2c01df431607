"""Outputs that a later run finishes."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from conftest import flip_a_byte, noisy_labels, noisy_predictions, stamps, start_cluster
from distributed import Client
from lightgbm import LGBMRegressor
from sklearn.linear_model import LinearRegression

import kfc_dask
from kfc_dask import (
    CombinedClassifier,
    GradientCOBRA,
    KernelSmoother,
    MixCOBRARegressor,
    open_predictions,
)
from kfc_dask.estimators.streaming import identity_of
from kfc_dask.io.store.fingerprints import input_hash, model_identity, same_model

P, y = noisy_predictions(300)
Q = noisy_predictions(200, seed=1)[0]


def fitted(targets=y, **options):
    options = {"query_chunk": 16, "random_state": 0} | options
    return GradientCOBRA(**options).fit(P, targets, as_predictions=True)


def test_only_missing_and_damaged_chunks_are_computed(tmp_path, request):
    fitted().predict_to_zarr(Q, tmp_path, resume=True)
    (tmp_path / "c/3").unlink()
    flip_a_byte(tmp_path / "c/12")
    with pytest.raises(ValueError, match="unfinished: 12 of 13"):
        open_predictions(tmp_path)
    assert np.isnan(zarr.open_array(tmp_path)[48:64]).all()
    before = stamps(tmp_path / "c")
    request.getfixturevalue("client")
    again = fitted(query_chunk="auto", calibration_chunk=70)
    again.predict_to_zarr(da.from_array(Q, 45), tmp_path, resume=True)
    changed = {path.name for path, _ in stamps(tmp_path / "c").items() - before.items()}
    assert changed == {"3", "12"}
    np.testing.assert_allclose(open_predictions(tmp_path), again.predict(Q), rtol=1e-12)


def redone(model, X, path):
    """The chunks that resuming writes."""
    before = stamps(path / "c")
    model.predict_to_zarr(X, path, resume=True)
    return {int(file.name) for file, _ in stamps(path / "c").items() - before.items()}


def test_only_chunks_of_changed_rows_are_computed(tmp_path):
    model, X = fitted(query_chunk=20_000), noisy_predictions(100_000, seed=2)[0]
    model.predict_to_zarr(X, tmp_path)
    X[[10_000, 89_000], 1] += 1
    assert redone(model, X, tmp_path) == {0, 4}
    np.testing.assert_allclose(open_predictions(tmp_path), model.predict(X), rtol=1e-12)


def test_a_job_goes_on_once_its_bad_row_is_mended(tmp_path):
    bad = Q.copy()
    bad[100] = np.nan
    with pytest.raises(ValueError, match="NaN"), dask.config.set(scheduler="synchronous"):
        fitted().predict_to_zarr(bad, tmp_path)
    finished = {int(file.name) for file in stamps(tmp_path / "c")}
    assert finished
    assert redone(fitted(), Q, tmp_path) == set(range(13)) - finished
    np.testing.assert_allclose(open_predictions(tmp_path), fitted().predict(Q), rtol=1e-12)


def test_a_finished_output_outlives_a_resumed_job_whose_new_input_is_bad(tmp_path):
    model, changed = fitted(query_chunk=50), Q.copy()
    old, changed[[0, 199]] = model.predict_to_zarr(Q, tmp_path)[:], [[9.0], [np.nan]]
    with pytest.raises(ValueError, match="NaN"):
        model.predict_to_zarr(changed, tmp_path, resume=True)
    np.testing.assert_array_equal(open_predictions(tmp_path), old)
    changed[199] = 8.0
    assert redone(model, changed, tmp_path) == {0, 3}
    np.testing.assert_allclose(open_predictions(tmp_path), model.predict(changed), rtol=1e-12)


def test_the_form_of_the_input_does_not_count(tmp_path):
    fitted().predict_to_zarr(Q, tmp_path / "out")
    stored = zarr.create_array(tmp_path / "Q", data=Q, chunks=(37, 3))
    frame = pd.DataFrame(Q)
    for X in (np.asfortranarray(Q), da.from_array(Q, 7), stored, frame, dd.from_pandas(frame, 3)):
        assert not redone(fitted(), X, tmp_path / "out")


def test_every_kind_of_column_is_hashed():
    frame = pd.DataFrame(
        {
            "large": [2**60, 2**60 + 1],
            "number": [0.5, np.nan],
            "text": ["a", None],
            "category": pd.Categorical(["u", "v"]),
            "date": pd.to_datetime(["2020-01-01", "2020-01-02"]),
            "nullable": pd.array([1, None], "Int64"),
        }
    )
    changed = [frame.assign(**{name: frame[name].array[::-1]}) for name in frame]
    assert len({input_hash(each) for each in [frame, *changed]}) == 7
    assert input_hash(frame.set_axis([5, 6])) == input_hash(frame)


def test_the_input_is_read_once(tmp_path, monkeypatch):
    stored = zarr.create_array(tmp_path / "Q", data=Q, chunks=(16, 4))
    read, rows = zarr.Array.__getitem__, []
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda a, at: rows.append(at) or read(a, at))
    fitted().predict_to_zarr(stored, tmp_path / "out")
    assert sum(span.stop - span.start for span in rows) == len(Q)


def test_all_zero_predictions_count_as_done(tmp_path):
    model = fitted(np.zeros(300))
    assert not model.predict_to_zarr(Q, tmp_path)[:].any()
    before = stamps(tmp_path / "c")
    model.predict_to_zarr(Q, tmp_path, resume=True)
    assert len(before) == 13
    assert stamps(tmp_path / "c") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: fitted(y[::-1])}, "another model"),
        ({"model": lambda: fitted(min_weight=1)}, "another model"),
        ({"method": "prediction_space"}, "another method"),
        ({"X": Q[:-1]}, "another input"),
        ({"bandwidth": 3.0}, "other arguments"),
        ({"overwrite": True}, "exclude each other"),
    ],
)
def test_another_job_is_refused(change, message, tmp_path):
    fitted().predict_to_zarr(Q, tmp_path)
    before, change = stamps(tmp_path), {"X": Q, "model": fitted} | change
    with pytest.raises(ValueError, match=message):
        change.pop("model")().predict_to_zarr(path=tmp_path, resume=True, **change)
    assert stamps(tmp_path) == before


@pytest.mark.parametrize(
    "model",
    [KernelSmoother(bandwidth_list=[2]), GradientCOBRA([LinearRegression()], bandwidth_list=[2])],
)
def test_scalers_and_members_are_part_of_the_model(model, tmp_path):
    """In another unit, X gives the same calibration points. One column is huge beside it."""
    X = P * [1e9, 1e-4, 1, 1] if isinstance(model, KernelSmoother) else P
    model.set_params(random_state=0).fit(X * [1, 100, 1, 1], y).predict_to_zarr(X, tmp_path)
    with pytest.raises(ValueError, match="another model"):
        model.fit(X, y).predict_to_zarr(X, tmp_path, resume=True)


def test_a_model_stays_the_same_through_use_a_save_and_a_repeated_fit(friedman, client, tmp_path):
    X, target = friedman

    def fit(X, threads, **options):
        members = [
            "ridge",
            "k_neighbors_regressor",
            ("random_forest_regressor", {"n_estimators": 2}),
            LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=threads),
        ]
        model = MixCOBRARegressor(members, alpha_list=[1, 2], beta_list=[1], **options)
        return model.set_params(aggregator="residual_mean", random_state=0).fit(X, target)

    recorded = identity_of(model := fit(X, 1))
    model.predict_quantiles(X[:9], [0.5])
    model.save(tmp_path)
    again = fit(da.from_array(X, 90), 2, calibration_chunk=70, n_jobs=2)
    assert all(same_model(recorded, identity_of(each)) for each in (kfc_dask.load(tmp_path), again))


def test_each_kind_of_stored_value_counts():
    def state(scale=0.5, text="a", count=1, trees="x\nend of trees\n[num_threads: 1]"):
        return {"scale": scale, "names": np.array([text] * 99, object), "n": count, "trees": trees}

    changes = [{"scale": 0.5001}, {"text": "b"}, {"count": 2}, {"trees": "y\nend of trees\n"}]
    harmless = state(0.5 + 1e-14, trees="x\nend of trees\n[num_threads: 8]")
    recorded = model_identity(state())
    assert not any(same_model(recorded, model_identity(state(**each))) for each in changes)
    assert same_model(recorded, model_identity(harmless))


def test_one_changed_number_among_many_is_another_model():
    points, targets = noisy_predictions(50_000)
    model = GradientCOBRA(bandwidth_list=[1], random_state=0)
    recorded = identity_of(model.fit(points, targets, as_predictions=True))
    points[31_000, 2] += 1e-3
    assert not same_model(recorded, identity_of(model.fit(points, targets, as_predictions=True)))


def test_pred_x_is_part_of_the_input(tmp_path):
    model = MixCOBRARegressor(alpha_list=[1], beta_list=[1]).fit(P, y, pred_features=P)
    model.predict_to_zarr(Q, tmp_path, pred_X=Q)
    stored = model.predict_to_zarr(Q, tmp_path, resume=True, pred_X=Q + 1)
    np.testing.assert_allclose(stored[:], model.predict(Q, pred_X=Q + 1), rtol=1e-12)


def test_a_matrix_resumes_by_block(tmp_path):
    model = fitted()
    model.predict_to_zarr(Q, tmp_path, "kernel_weights", chunks=(70, 110))
    (tmp_path / "c/1/2").unlink()
    stored = model.predict_to_zarr(Q, tmp_path, "kernel_weights", True, chunks=(70, 110))
    np.testing.assert_array_equal(stored[:], model.kernel_weights(Q))


@pytest.mark.parametrize(
    "names", [["a", "a much longer label", "ü"], [0, 5, -2], [True, False, True]]
)
def test_labels_open_in_zarr_dask_and_xarray(names, tmp_path):
    points, labels = (np.array(names)[codes] for codes in noisy_labels(200))
    model = CombinedClassifier(query_chunk=64).fit(points, labels, as_predictions=True)
    expected = model.predict(points).tolist()
    model.predict_to_zarr(points, tmp_path)
    stored = zarr.open_array(tmp_path)
    assert stored[:].tolist() == da.from_zarr(str(tmp_path)).compute().tolist() == expected
    labelled = xr.DataArray(open_predictions(tmp_path), dims=stored.metadata.dimension_names)
    assert labelled.isel(row=slice(None)).values.tolist() == expected


@pytest.mark.slow
def test_s3(s3):
    with start_cluster(n_workers=1) as cluster, Client(cluster):
        fitted(store="s3://bucket/spaces", query_chunk=64).save("s3://bucket/model")
        kfc_dask.load("s3://bucket/model").save("s3://bucket/model")
        model = kfc_dask.load("s3://bucket/model")
        model.predict_to_zarr(Q, "s3://bucket/out.zarr")
        s3.rm("bucket/out.zarr/c/2")
        with pytest.raises(FileExistsError):
            model.predict_to_zarr(Q, "s3://bucket/out.zarr")
        model.predict_to_zarr(Q, "s3://bucket/out.zarr", resume=True)
        found = open_predictions("s3://bucket/out.zarr").compute()
    np.testing.assert_allclose(found, fitted().predict(Q), rtol=1e-12)


@pytest.mark.slow
def test_s3_names_are_no_globs_and_folders_may_have_markers(s3):
    model = fitted(query_chunk=100)
    for key in ("o[1]/", "o[1]/c/", "m[1]/"):
        s3.call_s3("put_object", Bucket="bucket", Key=key)
    model.predict_to_zarr(Q, "s3://bucket/o1", "prediction_space")
    model.save("s3://bucket/m1")
    before = s3.find("bucket/o1"), s3.find("bucket/m1")
    for overwrite in (False, True):
        model.predict_to_zarr(
            open_predictions("s3://bucket/o1"), "s3://bucket/o[1]", overwrite=overwrite
        )
        model.save("s3://bucket/m[1]")
    for X in (open_predictions("s3://bucket/o1"), da.from_zarr("s3a://bucket/o1")):
        with pytest.raises(ValueError, match="among the input"):
            model.predict_to_zarr(X, "s3://bucket/o1", overwrite=True)
    assert (s3.find("bucket/o1"), s3.find("bucket/m1")) == before
    assert len(s3.find("bucket/m[1]")) == len(before[1]) + 1  # the marker
    expected = kfc_dask.load("s3://bucket/m[1]").predict(Q)
    np.testing.assert_allclose(open_predictions("s3://bucket/o[1]"), expected, rtol=1e-9)
