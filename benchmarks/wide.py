"""Spaces too wide for a tree: the exact sum beside SciPy, matrix products and an index."""

from functools import partial

import numpy as np

from benchmarks.measure import report, run_chosen, timed, versus
from benchmarks.rivals import blas_predict, scipy_predict
from kfc_dask import GradientCOBRA

ROWS, QUERIES, COLUMNS = 100_000, 4000, 24
TILES = [(64, 1024), (256, 256), (256, 1024)]


def fitted():
    """24 independent columns, of which the target follows four."""
    rng = np.random.default_rng(0)
    P = rng.normal(size=(ROWS + QUERIES, COLUMNS))
    y = np.sin(2 * P[:, 0]) + P[:, 1] * P[:, 2] + P[:, 3] + rng.normal(0, 0.5, len(P))
    model = GradientCOBRA(random_state=0, max_validation_rows=2000)
    model.fit(P[:ROWS], y[:ROWS], as_predictions=True)
    Q = P[ROWS:]
    return model, Q, (Q * model.normalize_constant_, model.Y_l_norm_, y[:ROWS], model.bandwidth_)


def exact_sum():
    model, Q, scaled = fitted()
    mine, got = timed(lambda: model.predict(Q), 5)
    for name, rival in {"tiled SciPy": scipy_predict, "tiled BLAS": blas_predict}.items():
        runs = [timed(partial(rival, *scaled, tile), 2) for tile in TILES]
        other, expected = min(runs, key=lambda run: run[0])
        np.testing.assert_allclose(got, expected, atol=1e-7)
        versus(f"predict, {COLUMNS} columns, n = {ROWS:,}, q = {QUERIES:,}", mine, name, other)


def nearest_rows_alone():
    """The sum over the k rows that Faiss's graph index finds, beside the tree's promise."""
    import faiss

    model, Q, (queries, rows, y, h) = fitted()
    mine, expected = timed(lambda: model.predict(Q), 3)
    index = faiss.IndexHNSWFlat(COLUMNS, 32)
    build, _ = timed(lambda: index.add(rows.astype(np.float32)))
    for k in 100, 1000:
        index.hnsw.efSearch = k
        seconds, (squares, found) = timed(partial(index.search, queries.astype(np.float32), k))
        weights = np.exp(-h * np.sqrt(squares.astype(float)))
        errors = (weights * y[found]).sum(axis=1) / weights.sum(axis=1) - expected
        rms = np.sqrt(np.mean(errors**2) / model.optimization_outputs_["score"])
        times = f"{seconds:.2f} s after {build:.0f} s to build", f"the exact sum {mine:.2f} s"
        report(f"Faiss, {k} neighbours", *times, f"RMS deviation {rms:.1%}")


if __name__ == "__main__":
    run_chosen(exact_sum, nearest_rows_alone)
