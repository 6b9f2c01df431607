"""``explain``: parts that add up to each answer."""

import dask.array as da
import numpy as np
import oracle
import pandas as pd
import pytest
from conftest import noisy_labels, noisy_predictions

from kfc_dask import CombinedClassifier, GradientCOBRA


def totals(parts):
    return parts.groupby("query")["contribution"].sum().to_numpy()


def column(parts, part, name):
    return parts.loc[parts["part"] == part, name].to_numpy().reshape(parts["query"].nunique(), -1)


def assert_rows_match(parts, effects, weights, distances, y, k):
    """``effects`` has what each calibration row adds to each answer."""
    order = np.argsort(distances, axis=1, kind="stable")
    effects, shares = (
        np.take_along_axis(a, order, 1) for a in (effects, weights / weights.sum(1)[:, None])
    )
    np.testing.assert_array_equal(column(parts, "neighbor", "name"), order[:, :k])
    np.testing.assert_array_equal(column(parts, "neighbor", "target"), y[order[:, :k]])
    for name, dense in {"contribution": effects, "share": shares}.items():
        np.testing.assert_allclose(column(parts, "neighbor", name), dense[:, :k], atol=1e-9)
        np.testing.assert_allclose(
            column(parts, "others", name)[:, 0], dense[:, k:].sum(axis=1), atol=1e-9
        )


@pytest.mark.parametrize("stacked", [False, True])
def test_parts_match_the_oracle(predictions, stacked):
    P, y, Q = predictions
    w, scale = np.random.default_rng(0).uniform(0.2, 3, len(y)), oracle.scale(y, 4)
    model = GradientCOBRA(
        bandwidth_list=[2.0], aggregator="residual_mean" if stacked else "wm", calibration_chunk=110
    )
    model.fit(pd.DataFrame(P, columns=list("abcd")), y, as_predictions=True, sample_weight=w)
    parts = model.explain(pd.DataFrame(Q, columns=list("abcd")), k=3)
    assert list(parts) == ["query", "part", "name", "contribution", "share", "target"]
    distances = oracle.distances(scale * Q, scale * P)
    weights, base = np.exp(-2 * distances) * w / w.mean(), np.average(y, weights=w)
    np.testing.assert_allclose(column(parts, "intercept", "contribution"), base)
    if stacked:
        slopes, usual = model.aggregator_.learned[5:] * scale, np.average(P, axis=0, weights=w)
        np.testing.assert_allclose(
            column(parts, "member", "contribution"), (Q - usual) * slopes, atol=1e-9
        )
        assert column(parts, "member", "name")[0].tolist() == list("abcd")
        base = base + (P - usual) @ slopes
    effects = weights * (y - base) / (weights.sum(axis=1, keepdims=True) + 10 * stacked)
    assert_rows_match(parts, effects, weights, distances, y, 3)


def test_patterns_explain_the_predicted_class():
    (P, y), Q = noisy_labels(300), noisy_labels(40, seed=1)[0]
    model = CombinedClassifier(bandwidth_list=[3.0]).fit(P, y, as_predictions=True)
    assert type(model.model_.smoother.engine).__name__ == "PatternEngine"
    parts, distances = model.explain(Q, k=5), oracle.distances(Q, P, "hamming")
    weights, agree = np.exp(-3 * distances), model.predict(Q)[:, None] == y
    effects = (
        weights * (agree - agree.mean(axis=1, keepdims=True)) / weights.sum(axis=1, keepdims=True)
    )
    assert_rows_match(parts, effects, weights, distances, y, 5)
    np.testing.assert_allclose(totals(parts), model.predict_proba(Q).max(axis=1))


def test_parts_add_up_to_the_trees_own_answer():
    (P, y), Q = noisy_predictions(6000, 2), noisy_predictions(200, 2, seed=1)[0]
    model = GradientCOBRA(algorithm="tree", bandwidth_list=[5.0], random_state=0)
    model.fit(P, y, as_predictions=True)
    assert model.algorithm_ == "tree"
    assert np.abs(model.predict(Q) - oracle.predict(P, y, Q, 5.0)).max() > 1e-6
    oracle.assert_close(totals(model.explain(Q)), model.predict(Q), y, 1e-12)


def test_ids_of_updated_and_stored_rows_on_a_cluster(predictions, client, tmp_path):
    P, y, _ = predictions
    ids = np.array([f"sale {i}" for i in range(300)], object)
    model = GradientCOBRA(bandwidth_list=[9.0], store=tmp_path, calibration_chunk=150)
    model.fit(P[:200], y[:200], as_predictions=True, row_ids=ids[:200])
    model.update(P[200:], y[200:], row_ids=ids[200:], keep_last=250)
    parts = model.explain(da.from_array(P[50:], 130), k=2).compute()
    assert parts.index.tolist() == list(range(1000))
    np.testing.assert_array_equal(column(parts, "neighbor", "name")[:, 0], ids[50:])
    oracle.assert_close(totals(parts), model.predict(P[50:]), y)


def test_a_fallback_is_all_intercept(predictions):
    P, y, _ = predictions
    model = GradientCOBRA(kernel="naive", bandwidth_list=[1.0], missing="impute")
    parts = model.fit(P, y, as_predictions=True).explain([[900.0] * 4, [np.nan] * 4], k=1000)
    rest = parts[parts["part"] != "intercept"]
    assert len(rest) == 2 * 301
    np.testing.assert_allclose(rest[["contribution", "share"]], 0, atol=1e-12)
    np.testing.assert_allclose(totals(parts), y.mean())


@pytest.mark.parametrize("k", [0, 1001, 2.5])
def test_a_bad_k_is_refused(predictions, k):
    P, y, Q = predictions
    with pytest.raises((ValueError, TypeError), match=r"^k "):
        GradientCOBRA(bandwidth_list=[1.0]).fit(P, y, as_predictions=True).explain(Q, k)
