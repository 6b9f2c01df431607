"""Where the descent starts. The loss often has several optima, and a start finds the nearest."""

import numpy as np
from joblib import Parallel, delayed

_LAGS = 2 ** np.arange(12)
# A covariance counts as found beyond this many standard errors.
_SURE = 5.0


def typical_gaps(z: np.ndarray) -> np.ndarray:
    """Each column's mean gap between two rows. It is small for a rare indicator."""
    return np.maximum(np.abs(z - np.roll(z, 1, axis=0)).mean(axis=0, dtype=np.float64), 0.05)


def broad_scales(z: np.ndarray) -> np.ndarray:
    """Two rows are a few units apart, and a rare indicator counts no more than a common one."""
    gaps = typical_gaps(z)
    return gaps * min(1.0, 3 / np.linalg.norm(gaps))


def _correlation_length(column: np.ndarray, residuals: np.ndarray) -> float:
    """The gap over which residuals stop being alike, or infinity if they never are."""
    order = np.argsort(column, kind="stable")
    x, r = column[order], residuals[order]
    running, found = np.cumsum(r, axis=0), []
    for lag in _LAGS[len(x) > 4 * _LAGS]:
        # Each row with the mean of those from `lag` to twice that many places on.
        products = (
            r[: 1 - 2 * lag or None] * (running[2 * lag - 1 :] - running[lag - 1 : -lag])
        ).sum(axis=1) / lag
        error = products.std() / np.sqrt(len(products)) or np.inf
        found.append((products.mean(), products.mean() / error, (x[lag:] - x[:-lag]).mean()))
    if not found or max(sureness for _, sureness, _ in found) < _SURE:
        return np.inf
    covariances, sureness, gaps = np.array(found).T
    peak = int(np.argmax(sureness >= _SURE))
    faded = np.flatnonzero(covariances[peak:] < covariances[peak] / 2)
    return float(gaps[peak + faded[0]]) if len(faded) else np.inf


def fine_scales(z: np.ndarray, residuals: np.ndarray) -> np.ndarray | None:
    """Narrow in the columns along which near rows err alike, such as a time, if there are any.

    A descent cannot find those from afar: at a broad scale such errors average out.
    """
    residuals = np.clip(residuals, *np.quantile(residuals, [0.005, 0.995], axis=0))
    # Of two classes' residuals, one is the other negated.
    centred = (residuals - residuals.mean(axis=0))[:, : 1 if residuals.shape[1] == 2 else None]
    each = (delayed(_correlation_length)(column, centred) for column in z.T)
    lengths = np.array(Parallel(-1 if z.size > 1_000_000 else 1, prefer="threads")(each))
    if np.isinf(lengths).all():
        return None
    return np.maximum(1 / np.maximum(lengths, 1e-4), broad_scales(z) / 3)
