"""KFC: clustering beside the peer, ten times the rows, and the data that it is made for."""

import tempfile
import warnings

import numpy as np
import zarr
from kfc_procedure.core.steps.kstep import KStep
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error

from benchmarks import data
from benchmarks.measure import limited_cluster, report, run_chosen, timed, versus
from kfc_dask import KFCRegressor, resolve_training_context

# Written out, so that neither side is judged by its own code.
DIVERGENCES = {
    "euclidean": lambda x, c: (x - c) ** 2,
    "gkl": lambda x, c: x * np.log(x / c) - x + c,
    "is": lambda x, c: x / c - np.log(x / c) - 1,
    "logistic": lambda x, c: x * np.log(x / c) + (1 - x) * np.log((1 - x) / (1 - c)),
}
NAMES = list(DIVERGENCES)


def _regimes(rng, size):
    """Three overlapping clusters in (0, 1), each with its own linear law."""
    laws, cluster = np.random.default_rng(0), rng.integers(3, size=size)
    centres, slopes = laws.uniform(0.25, 0.75, (3, 10)), laws.normal(0, 5, (3, 10))
    X = np.clip(centres[cluster] + rng.normal(0, 0.1, (size, 10)), 0.01, 0.99)
    return {"X": X, "y": (X * slopes[cluster]).sum(axis=1) + rng.normal(0, 0.2, size)}


def kstep_beside_the_peer():
    """Our K-step runs only inside a fit, so a whole fit with the cheapest other steps is timed."""
    X, y = _regimes(np.random.default_rng(1), 1_000_000).values()
    model = KFCRegressor(NAMES, "mean_regressor", "mean", random_state=0)
    mine, _ = timed(lambda: model.fit(X, y), 2)
    rows = resolve_training_context(X, y, random_state=0).X_k
    with warnings.catch_warnings(action="ignore"):
        other, peer = timed(lambda: KStep(NAMES, random_state=0).fit(rows))
    versus("K-step, 500,000 x 10, four divergences, 10 restarts", mine, "kfc-procedure", other)
    for name, clusters in model.kstep_.predict(rows).items():
        # Equal counts show that the peer was given the rows that we clustered.
        np.testing.assert_array_equal(np.bincount(clusters), model.kstep_.counts_[name])
        centroids = model.kstep_.centroids_[name], peer.models_[name].cluster_centers_
        got, theirs = (DIVERGENCES[name](rows[:, None], c).sum(2).min(1).mean() for c in centroids)
        report(f"distortion, {name}", f"{got / theirs - 1:+.4%}")


def _fit_from_zarr(rows):
    with tempfile.TemporaryDirectory() as folder:
        group = zarr.open_group(data.write_zarr(f"{folder}/rows", rows, _regimes))
        model = KFCRegressor(NAMES, combiner_params={"store": folder}, random_state=0)
        return timed(lambda: model.fit(group["X"], group["y"]).predict(group["X"][:2000]))[0]


def at_scale():
    with limited_cluster() as (_, peak):
        _fit_from_zarr(20_000)
        small, large = _fit_from_zarr(10**6), _fit_from_zarr(10**7)
        times = f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}x"
        report("KFCRegressor, 1 and 10 million rows", *times, f"{peak():.0f} MB")


def piecewise_linear():
    X, y = _regimes(np.random.default_rng(2), 50_000).values()
    ours, linear = (
        root_mean_squared_error(y[:10_000], model.fit(X[10_000:], y[10_000:]).predict(X[:10_000]))
        for model in (KFCRegressor(NAMES, random_state=0), LinearRegression())
    )
    report("test RMSE", f"KFC {ours:.3f}", f"one linear model {linear:.3f}", f"{ours / linear:.2f}")


if __name__ == "__main__":
    run_chosen(kstep_beside_the_peer, at_scale, piecewise_linear)
