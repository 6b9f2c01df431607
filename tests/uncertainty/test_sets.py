"""Conformal sets of classes."""

import dask.array as da
import numpy as np
import oracle
import pytest
from conftest import noisy_labels

import kfc_dask
from kfc_dask import AutoCOBRAClassifier, CombinedClassifier, GradientCOBRA, score_uncertainty
from kfc_dask.components.ranked import TooFewRows


def fitted(P, y, weights=None, **settings):
    model = CombinedClassifier(bandwidth_list=[4.0], random_state=0, **settings)
    return model.fit(P, y, as_predictions=True, sample_weight=weights)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_sets_match_the_oracle(per_class, weighted):
    (P, y), Q = noisy_labels(300), noisy_labels(80, seed=1)[0]
    weights = np.random.default_rng(0).uniform(0.2, 3, 300) if weighted else np.ones(300)
    model, truth, held = fitted(P, y, weights), np.eye(3)[y], np.empty(300)
    logs = -4.0 * oracle.distances(P, P, "hamming") + np.log(weights)
    for train, test, _ in model.cv_folds_:
        held[test] = (
            oracle.weighted_mean(logs[np.ix_(test, train)], truth[train]) * truth[test]
        ).sum(axis=1)
    least = []
    for rows in [y == label for label in range(3)] if per_class else [y >= 0]:
        level = np.ceil((rows.sum() + 1) * 0.8) / rows.sum() - 1e-12
        least.append(-np.quantile(-held[rows], level, method="inverted_cdf", weights=weights[rows]))
    expected = (shares := model.predict_proba(Q)) >= np.array(least)
    empty = ~expected.any(axis=1)
    assert empty.any()
    expected[empty] = np.eye(3, dtype=bool)[shares[empty].argmax(axis=1)]
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(model.predict_set(Q, 0.8, per_class), expected)
    lazy = model.set_params(calibration_chunk=70).predict_set(da.from_array(Q, 30), 0.8, per_class)
    assert lazy.dtype == bool
    np.testing.assert_array_equal(lazy.compute(), expected)
    frame = model.predict_frame(Q, sets=0.8, per_class=per_class, support=True)
    assert list(frame) == ["prediction", "set_0", "set_1", "set_2", "support"]
    assert frame["set_0"].dtype == bool
    np.testing.assert_array_equal(frame.iloc[:, 1:4], expected)


def rare(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < 0.015
    share = 1 / (1 + np.exp(3 - 2 * y[:, None] - rng.normal(size=(rows, 1))))
    return np.hstack([1 - share, share]), y


def test_a_rare_class_is_covered_only_per_class():
    (P, y), (Q, truth) = rare(20_000, 0), rare(20_000, 1)
    model = fitted(P, y, response="predict_proba", max_validation_rows=1000)
    plain, each = (model.predict_set(Q, 0.9, per_class) for per_class in (False, True))
    assert plain[truth, 1].mean() < 0.2
    assert [each[~truth, 0].mean(), each[truth, 1].mean()] == pytest.approx([0.9, 0.9], abs=0.05)
    scores = score_uncertainty(model, Q, truth, per_class=True).loc[0.9]
    overall = [each[np.arange(len(Q)), 1 * truth].mean(), each.sum(axis=1).mean()]
    by_class = [each[~truth, 0].mean(), each[truth, 1].mean()]
    assert scores.tolist() == pytest.approx(overall + by_class)


def test_a_class_with_too_few_rows_is_in_every_set():
    P, y = noisy_labels(200)
    model = fitted(P, y).update(P[:5], np.full(5, 7))
    assert model.predict_set(P)[:, 3].all()
    assert not model.predict_set(P, 0.5)[:, 3].all()
    with pytest.raises(TooFewRows, match=r"205 held-out rows .* needs 999\."):
        model.predict_set(P, 0.999, per_class=False)


def narrow_rare_class(rows, seed):
    rng = np.random.default_rng(seed)
    y = 1 * (rng.random(rows) < 0.05)
    return np.column_stack([rng.normal(y, np.where(y, 0.3, 1)), rng.normal(size=rows)]), y


@pytest.mark.parametrize(
    "model",
    [
        AutoCOBRAClassifier(["logistic_regression"], effort="fast"),
        CombinedClassifier(["logistic_regression"], response="predict_proba"),
    ],
    ids=["auto", "classic"],
)
def test_class_weights_leave_the_coverage_alone(model):
    (X, y), (Q, truth) = narrow_rare_class(3000, 0), narrow_rare_class(8000, 1)
    model.set_params(class_weight="balanced", random_state=0).fit(X, y)
    for per_class in (True, False):
        covered = model.predict_set(Q, 0.9, per_class)[np.arange(len(Q)), truth]
        assert covered.mean() == pytest.approx(0.9, abs=0.03)


def test_auto_sets_cover_a_rare_class_by_default_and_are_saved(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(16_000, 3))
    y = np.where(X[:, 0] + rng.logistic(size=len(X)) > 3.3, "fraud", "fine")
    model = AutoCOBRAClassifier(["logistic_regression"], effort="fast", random_state=0)
    model.fit(X[:6000], y[:6000]).save(tmp_path / "model")
    loaded, Q, rare = kfc_dask.load(tmp_path / "model"), X[6000:], y[6000:] == "fraud"
    assert loaded.model_.uncertainty.value is not None
    sets = loaded.predict_set(da.from_array(Q, (4000, 3))).compute()
    np.testing.assert_array_equal(sets, model.predict_set(Q))
    assert [sets[~rare, 0].mean(), sets[rare, 1].mean()] == pytest.approx([0.9, 0.9], abs=0.04)
    assert model.predict_set(Q, per_class=False)[rare, 1].mean() < 0.2


def test_the_surest_rows_get_no_empty_set():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 2))
    y = X[:, 0] + 0.05 * rng.normal(size=1600) > 0
    model = AutoCOBRAClassifier(["logistic_regression"], effort="fast", random_state=0)
    model.fit(X[:600], y[:600])
    assert (model.predict_set(X[600:]).sum(axis=1) == 1).all()
    assert model.predict_frame(X[600:], sets=0.9).iloc[:, 1:].any(axis=1).all()


def test_sets_are_for_classifiers_and_quantiles_for_regressors():
    assert not hasattr(GradientCOBRA(), "predict_set")
    assert not hasattr(CombinedClassifier(), "predict_quantiles")
    with pytest.raises(ValueError, match="Quantiles need a regressor"):
        fitted(*noisy_labels(50)).predict_frame(noisy_labels(5)[0], quantiles=[0.5])
