"""The consensus distance: the k-th smallest gap between two rows."""

import numpy as np
import oracle
import pytest
from conftest import noisy_labels

from kfc_dask import GradientCOBRA, MixCOBRARegressor, pairwise_distances


@pytest.mark.parametrize("columns", [1, 2, 5, 8])
def test_every_rank_with_and_without_ties(columns):
    tied = noisy_labels(70, columns, classes=4)[0]
    for A in tied, np.random.default_rng(0).normal(size=tied.shape):
        for k in range(1, columns + 1):
            expected = oracle.distances(A[:9], A, "consensus", alpha=k)
            found = pairwise_distances(A[:9], A, "consensus", alpha=k)
            np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(pairwise_distances(A[:9], A, "consensus"), expected)


@pytest.mark.parametrize("k", [1, 2, 3, 4, None])
def test_the_rule_of_biau_et_al(predictions, k):
    """A row counts where at least k models agree with the query within epsilon."""
    (P, y, Q), epsilon = predictions, 1.5
    counts = (np.abs(Q[:, None] - P) < epsilon).sum(axis=2) >= (k or 4)
    expected = [y[row].mean() if row.any() else y.mean() for row in counts]
    model = GradientCOBRA(
        distance="consensus",
        distance_params={"alpha": k},
        kernel="naive",
        bandwidth_list=[1 / (epsilon * oracle.scale(y, 4))],
    )
    assert counts.any(axis=1).mean() > 0.9
    oracle.assert_close(model.fit(P, y, as_predictions=True).predict(Q), expected, y)


def test_neighbours(predictions):
    P, y, Q = predictions
    model = GradientCOBRA(distance="consensus", distance_params={"alpha": 3}, bandwidth_list=[2])
    nearest = np.argsort(oracle.distances(Q, P, "consensus", alpha=3), axis=1)[:, :5]
    np.testing.assert_array_equal(model.fit(P, y, as_predictions=True).neighbors(Q, 5)[0], nearest)


@pytest.mark.parametrize("k", [0, -1, 2.5, 5, "2", True, np.nan, np.inf])
def test_a_bad_rank(predictions, k):
    P, y, _ = predictions
    options = {"distance": "consensus", "distance_params": {"alpha": k}}
    with pytest.raises(ValueError, match="integer from 1 to the number of columns"):
        pairwise_distances(P, **options)
    with pytest.raises(ValueError, match="integer from 1 to the number of columns"):
        GradientCOBRA(**options).fit(P, y, as_predictions=True)


def test_the_rank_must_fit_both_spaces(predictions):
    P, y, _ = predictions
    model = MixCOBRARegressor(distance="consensus", distance_params={"alpha": 3})
    with pytest.raises(ValueError, match="number of columns, 2, got 3"):
        model.fit(P[:, :2], y, pred_features=P)
