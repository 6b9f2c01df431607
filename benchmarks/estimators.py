"""MixCOBRA and the classifier: beside the peer, beside a dense grid, and at ten times the rows."""

import tempfile

import kfc_procedure.cobra as peer
import numpy as np
import zarr

from benchmarks import data
from benchmarks.measure import limited_cluster, report, run_chosen, timed, versus
from benchmarks.rivals import compare_searches, same_folds
from kfc_dask import CombinedClassifier, GradientCOBRA, MixCOBRARegressor


def mix_beside_the_peer():
    P, y, _ = data.flights()
    grid = np.linspace(0.001, 10, 20)

    def fit(kind, **options):  # the one way to give the peer predictions that it can fit
        model = kind(alpha_list=grid, beta_list=grid, random_state=0, **options)
        return model.fit(P[:2000], y[:2000], as_predictions=True)

    other, theirs = timed(lambda: fit(peer.MixCOBRARegressor))
    alike = {"cv": same_folds(theirs), "min_weight": 1e-8}
    mine, ours = timed(lambda: fit(MixCOBRARegressor, **alike), 4)
    versus("MixCOBRA fit, n = 2,000, 20 x 20 candidates", mine, "kfc-procedure", other)
    # Where no weight reaches a row, the peer scores an answer of 0, and we the mean.
    report("the same folds", *compare_searches(ours, theirs, ["alpha", "beta"], 0.01))


def mix_search():
    P, y, X = (array[:20_000] for array in data.flights())
    plain, _ = timed(lambda: GradientCOBRA(random_state=0).fit(P, y, as_predictions=True), 3)

    def score(**options):
        model = MixCOBRARegressor(random_state=0, **options).fit(X, y, pred_features=P)
        return model.optimization_outputs_["score"]

    mine, found = timed(score, 2)
    grid = np.geomspace(0.01, 1000, 40)
    best = score(alpha_list=grid, beta_list=grid)
    report("MixCOBRA search, n = 20,000", f"{mine:.2f} s", f"{mine / plain:.1f}x GradientCOBRA")
    report("its score against a 40 x 40 grid", f"{found / best - 1:+.3%}")
    report("descent's score against the grid", f"{score(opt_method='grad') / best - 1:+.3%}")


def classifier_beside_the_peer():
    """Only the times compare: the peer tunes by the squared error of label codes, not Brier's."""
    P, y = data.labels(np.random.default_rng(0), 2000).values()
    grid = np.linspace(0.001, 10, 300)

    def fit(kind):
        return kind(bandwidth_list=grid, random_state=0).fit(P, y, as_predictions=True)

    mine, _ = timed(lambda: fit(CombinedClassifier), 5)
    other, _ = timed(lambda: fit(peer.CombinedClassifier))
    versus("classifier fit, n = 2,000, 300 candidates", mine, "kfc-procedure", other)


def _classify(rows):
    with tempfile.TemporaryDirectory() as folder:
        group = zarr.open_group(data.write_zarr(f"{folder}/rows", rows, data.labels))
        model = CombinedClassifier(store=folder, random_state=0)

        def work():
            model.fit(group["X"], group["y"], as_predictions=True)
            model.predict_to_zarr(group["X"], f"{folder}/out")

        return timed(work)[0]


def classifier_at_scale():
    with limited_cluster() as (_, peak):
        _classify(100_000)
        small, large = _classify(10**6), _classify(10**7)
        times = f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}x"
        report("classifier fit + predict, 1 and 10 million", *times, f"{peak():.0f} MB")


if __name__ == "__main__":
    run_chosen(mix_beside_the_peer, mix_search, classifier_beside_the_peer, classifier_at_scale)
