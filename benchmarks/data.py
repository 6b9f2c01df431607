"""Prediction matrices of six fitted models, made once and kept under ``results/``."""

import joblib
import numpy as np
import zarr
from sklearn.datasets import make_friedman1

from benchmarks.measure import RESULTS
from kfc_dask import GradientCOBRA, fit_estimators, predict_estimators

_TRAINING_ROWS = 27_346  # which leaves 300,000 flights
RIPPLE = 10.0
_cached = joblib.Memory(RESULTS / "cache", verbose=0).cache


def load_flights():
    # This path is not public, and release.py imports this module under other versions too.
    from kfc_dask import flights

    return flights.load_flights()


def _predicted(X, y):
    pool = fit_estimators(X[:_TRAINING_ROWS], y[:_TRAINING_ROWS], random_state=0)
    return predict_estimators(X[_TRAINING_ROWS:], pool), y[_TRAINING_ROWS:], X[_TRAINING_ROWS:]


@_cached
def flights():
    """P, y and X for 300,000 flights that the default pool was not trained on."""
    return _predicted(*load_flights())


@_cached
def friedman(rows):
    return _predicted(*make_friedman1(rows + _TRAINING_ROWS, noise=1.0, random_state=0))


def write_zarr(path, rows, make, seed=0):
    """A group of the arrays that ``make(rng, size)`` gives by name, written a piece at a time."""
    group, rng, piece = (
        zarr.open_group(path, mode="w"),
        np.random.default_rng([rows, seed]),
        100_000,
    )
    for start in range(0, rows, piece):
        for name, block in make(rng, min(piece, rows - start)).items():
            if not start:
                shapes = {"shape": (rows, *block.shape[1:]), "chunks": (piece, *block.shape[1:])}
                group.create_array(name, dtype=block.dtype, **shapes)
            group[name][start : start + piece] = block
    return path


@_cached
def _flights_by_expected_delay():
    P, y, _ = flights()
    model = GradientCOBRA(algorithm="tree", random_state=0).fit(P, y, as_predictions=True)
    expected = model.predict(P)
    order = np.argsort(expected)
    return P[order], expected[order], (y - expected)[order]


def flights_like(path, rows, seed=0, ripple=0.0):
    """Flights drawn with replacement, with a minute of noise on every prediction.

    Each gets the error of another flight with a like expected delay. With its own, the copies of
    a flight would give each other's target away, and tuning would learn to look up copies.
    A ``ripple`` of that many minutes, which no linear stack can follow, is added to the target.
    """
    P, expected, errors = _flights_by_expected_delay()

    def make(rng, size):
        drawn = rng.integers(len(P), size=size)
        other = np.minimum(drawn // 500 * 500 + rng.integers(500, size=size), len(P) - 1)
        X = P[drawn] + rng.normal(size=(size, 6))
        wave = np.sin((X[:, 0] - X[:, 3]) / 2) * np.cos((X[:, 4] - X[:, 5]) / 2)
        return {"X": X, "y": expected[drawn] + errors[other] + ripple * wave}

    return write_zarr(path, rows, make, seed)


@_cached
def learned_flights():
    """The flights' points in the Auto regressor's learned space, their residuals, and its prior."""
    from kfc_dask import AutoCOBRARegressor, flights

    model = AutoCOBRARegressor(algorithm="exact", random_state=0).fit(*flights.raw_flights())
    rows = model.model_.smoother.calibration.rows.gather()
    order = np.random.default_rng(0).permutation(len(rows))
    return rows.points[order], (rows.target - rows.base[:, 0])[order], model.aggregator_.prior


def learned_like(rows, queries):
    """Points drawn with replacement and moved by about one unit of the kernel; and other flights'.

    Each gets its flight's residual, plus that of a random one.
    """
    (points, residuals, _), rng = learned_flights(), np.random.default_rng(1)
    drawn, width = rng.integers(queries, len(points), size=rows), points.shape[1]
    moved = points[drawn] + rng.normal(0, width**-0.5, (rows, width))
    return moved, residuals[drawn] + rng.choice(residuals, rows), points[:queries]


def labels(rng, size):
    """Four models that each know the right one of five classes seven times in ten."""
    y = rng.integers(5, size=size)
    return {
        "X": np.where(rng.random((size, 4)) < 0.7, y[:, None], rng.integers(5, size=(size, 4))),
        "y": y,
    }


def awkward_flights():
    """Tables that are hard on a tree, by name: P, y, the queries, and their targets if any."""
    (P, y, _), rng, n = (part[:120_000] for part in flights()), np.random.default_rng(0), 100_000
    stretch = 1 + rng.pareto(2.5, len(y))
    offset = rng.choice([0, 400, 5000], len(y), p=[0.7, 0.299, 0.001])
    order = np.append(np.argsort(y[:n]), np.arange(n, len(y)))
    beyond = P[n:] + rng.choice([-1, 1], (20_000, 1)) * rng.uniform(0, 1500, (20_000, 1))
    outside = (beyond < P[:n].min(axis=0)).any(axis=1) | (beyond > P[:n].max(axis=0)).any(axis=1)
    return {
        "heavy tails": split(P * stretch[:, None], y * stretch, n),
        "clustered": split(P + offset[:, None], y + offset, n),
        "duplicated": split((P / 5).round() * 5, y, n),
        "sorted": split(P[order], y[order], n),
        "outside": (P[:n], y[:n], beyond[outside], None),
    }


def split(P, y, n):
    return P[:n], y[:n], P[n:], y[n:]
