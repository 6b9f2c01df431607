"""The exact path beside its peers, on predictions for the flights."""

from collections import defaultdict
from functools import partial

import kfc_procedure.cobra as peer
import numpy as np

from benchmarks import data
from benchmarks.measure import RESULTS, report, run_chosen, timed, versus
from benchmarks.rivals import compare_searches, keops_predict, same_folds, scipy_predict
from kfc_dask import GradientCOBRA


def fitted(kind, P, y, **options):
    return kind(random_state=0, **options).fit(P, y, as_predictions=True)


def tuned_bandwidth(P, y):
    return fitted(GradientCOBRA, P, y).bandwidth_


def predict_beside_the_peer():
    P, y, _ = data.flights()
    P, y, Q = P[:10_000], y[:10_000], P[-20_000:]
    one = [tuned_bandwidth(P, y)]
    ours = fitted(GradientCOBRA, P, y, bandwidth_list=one, min_weight=1e-8)
    theirs = fitted(peer.GradientCOBRA, P, y, bandwidth_list=np.array(one))
    (mine, got), (other, expected) = (timed(lambda m=m: m.predict(Q), 3) for m in (ours, theirs))
    np.testing.assert_allclose(got, expected.astype(float), atol=1e-5)
    versus("predict, n = 10,000, q = 20,000", mine, "kfc-procedure", other)


def predict_beside_keops_and_scipy():
    P, y, _ = data.flights()
    P, y, Q = P[:200_000], y[:200_000], P[-20_000:]
    model = fitted(GradientCOBRA, P, y)
    mine, got = timed(lambda: model.predict(Q), 3)
    scaled = Q * model.normalize_constant_, model.Y_l_norm_, y, model.bandwidth_
    for name, rival in {"PyKeOps": keops_predict, "tiled SciPy": scipy_predict}.items():
        rival(scaled[0][:10], *scaled[1:])
        other, expected = timed(lambda rival=rival: rival(*scaled), 2)
        np.testing.assert_allclose(got, expected, atol=1e-7)
        versus("predict, n = 200,000, q = 20,000", mine, name, other)


def fit_beside_the_peer():
    P, y, _ = data.flights()
    P, y, grid = P[:4000], y[:4000], np.linspace(0.001, 10, 300)
    other, theirs = timed(lambda: fitted(peer.GradientCOBRA, P, y, bandwidth_list=grid))
    alike = {"bandwidth_list": grid, "cv": same_folds(theirs), "min_weight": 1e-8}
    mine, ours = timed(lambda: fitted(GradientCOBRA, P, y, **alike), 5)
    versus("fit, n = 4,000, 300 candidates", mine, "kfc-procedure", other)
    assert ours.bandwidth_ == theirs.bandwidth_
    report("the same folds", *compare_searches(ours, theirs, ["bandwidth"], 1e-4))


def time_against_rows():
    """The picture in the docs. Each method stops where it becomes too slow to wait for."""
    import matplotlib.pyplot as plt

    P, y, _ = data.flights()
    Q, lines = P[-20_000:], defaultdict(dict)
    for n in (2500, 10_000, 40_000, 280_000):
        tree = fitted(GradientCOBRA, P[:n], y[:n], algorithm="tree")
        one = {"bandwidth_list": np.array([tree.bandwidth_])}
        scaled = Q * tree.normalize_constant_, tree.Y_l_norm_, y[:n], tree.bandwidth_
        jobs = {"kfc_dask, exact": partial(fitted(GradientCOBRA, P[:n], y[:n], **one).predict, Q)}
        if tree.algorithm_ == "tree":
            jobs["kfc_dask, tree"] = partial(tree.predict, Q)
        if n <= 40_000:
            jobs["PyKeOps"] = partial(keops_predict, *scaled)
            jobs["tiled SciPy"] = partial(scipy_predict, *scaled)
        if n <= 10_000:
            theirs = fitted(peer.GradientCOBRA, P[:n], y[:n], **one)
            jobs["kfc-procedure"] = partial(theirs.predict, Q)
        for name, job in jobs.items():
            lines[name][n] = timed(job, 2)[0]
    _, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for name, line in lines.items():
        ax.loglog(list(line), list(line.values()), "o-" if "dask" in name else "s--", label=name)
    ax.set(xlabel="calibration rows", ylabel="seconds", title="Predicting 20,000 flights")
    ax.figure.legend(loc="outside lower center", ncols=3)
    ax.figure.savefig(RESULTS / "time-against-rows.png", dpi=100)


if __name__ == "__main__":
    run_chosen(
        predict_beside_the_peer,
        predict_beside_keops_and_scipy,
        fit_beside_the_peer,
        time_against_rows,
    )
