"""Our walk through a booster's trees beside LightGBM's own prediction, both on one thread."""

import time

import lightgbm
import numpy as np
from sklearn.datasets import make_friedman1

from benchmarks.measure import report
from kfc_dask.compute.boosted_trees import Trees, tree_totals
from kfc_dask.pool.booster import trees_of


def cpu_seconds(work, repeats):
    work()
    started = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - started) / repeats


def main():
    X, y = make_friedman1(10_000, noise=1.0, random_state=0)
    settings = {"num_leaves": 63, "learning_rate": 0.02, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(X, y), 500)
    text = booster.model_to_string()
    trees = Trees(*trees_of(text))
    np.testing.assert_allclose(tree_totals(trees, X, 1)[0], booster.predict(X))
    for rows, repeats in (X, 3), (X[:1], 2000):
        ours = cpu_seconds(lambda rows=rows: tree_totals(trees, rows, 1), repeats)
        theirs = cpu_seconds(lambda rows=rows: booster.predict(rows, num_threads=1), repeats)
        report(f"{len(rows):,} rows", f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.1f}x")
    size = sum(array.nbytes for array in trees)
    report("size", f"{size:,} bytes", f"{len(text):,} bytes", f"{len(text) / size:.1f}x")


if __name__ == "__main__":
    main()
