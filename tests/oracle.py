"""Dense NumPy formulas that share no code with the package."""

import numpy as np
from scipy.special import logsumexp

DISTANCES = [
    ("euclidean", {}),
    ("sqeuclidean", {}),
    ("manhattan", {}),
    ("minkowski", {}),
    ("minkowski", {"p": 1.5}),
    ("chebyshev", {}),
    ("cosine", {}),
    ("hamming", {}),
    ("consensus", {}),
    ("consensus", {"alpha": 2}),
]
KERNELS = [
    ("rbf", {}),
    ("exponential", {"exponent": 2}),
    ("exponential", {"exponent": 0.7}),
    ("cauchy", {}),
    ("reverse_cosh", {}),
    ("reverse_cosh", {"exponent": 2.5}),
    ("epanechnikov", {}),
    ("biweight", {}),
    ("triweight", {}),
    ("cobra", {}),
    ("cobra", {"threshold": 2.0}),
    ("naive", {}),
]


def distances(A, B, name="euclidean", p=3, alpha=0):
    gaps = np.abs(A[:, None, :] - B[None, :, :])
    if name == "cosine":
        norms = np.outer(np.linalg.norm(A, axis=1), np.linalg.norm(B, axis=1))
        return np.maximum(1 - A @ B.T / np.where(norms > 0, norms, 1), 0)
    return {
        "euclidean": lambda: np.sqrt((gaps**2).sum(axis=2)),
        "sqeuclidean": lambda: (gaps**2).sum(axis=2),
        "manhattan": lambda: gaps.sum(axis=2),
        "minkowski": lambda: (gaps**p).sum(axis=2) ** (1 / p),
        "chebyshev": lambda: gaps.max(axis=2),
        "hamming": lambda: (gaps > 0).mean(axis=2),
        "consensus": lambda: np.sort(gaps, axis=2)[:, :, alpha - 1],
    }[name]()


def log_weights(u, name="rbf", exponent=1, threshold=0.5):
    inside = np.clip(1 - u, 0, None)
    with np.errstate(divide="ignore"):
        return {
            "rbf": lambda: -u,
            "exponential": lambda: -(u**exponent),
            "cauchy": lambda: -np.log1p(u),
            "reverse_cosh": lambda: -exponent * (np.logaddexp(u, -u) - np.log(2)),
            "epanechnikov": lambda: np.log(inside),
            "biweight": lambda: 2 * np.log(inside),
            "triweight": lambda: 3 * np.log(inside),
            "cobra": lambda: np.log(1.0 * (u < threshold)),
            "naive": lambda: np.log(1.0 * (u < 1)),
        }[name]()


def weighted_mean(logs, values, min_weight=1e-300):
    """Of a column or a table of values, with their plain mean as the fallback."""
    mean = values.mean(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        total = logsumexp(logs, axis=1)
        answer = np.exp(logs - total[:, None]) @ (values - mean) + mean
        answer[~(total > np.log(min_weight))] = mean
    return answer


def scale(y, columns, numerator=30.0):
    return numerator / ((np.abs(y).max() + 1e-12) * columns)


def predict(P, y, Q, h, distance=("euclidean", {}), kernel=("rbf", {}), min_weight=1e-300):
    c = scale(y, P.shape[1])
    u = h * distances(c * Q, c * P, distance[0], **distance[1])
    return weighted_mean(log_weights(u, kernel[0], **kernel[1]), y, min_weight)


def loss(y, guess, name="mse", delta=1.0, tau=0.5):
    error = y - guess
    return {
        "mse": lambda: error**2,
        "mae": lambda: np.abs(error),
        "huber": lambda: np.where(
            np.abs(error) <= delta, error**2 / 2, delta * (np.abs(error) - delta / 2)
        ),
        "quantile": lambda: np.maximum(tau * error, (tau - 1) * error),
        "mape": lambda: np.abs(error / y),
    }[name]().mean()


def cv_score(logs, values, folds, score=loss, min_weight=1e-300):
    """``logs`` are the log weights among all calibration rows."""
    return np.mean(
        [
            score(values[test], weighted_mean(logs[np.ix_(test, train)], values[train], min_weight))
            for train, test, _ in folds
        ]
    )


def assert_close(got, expected, y, tolerance=1e-9):
    """Within ``tolerance`` of the targets' spread."""
    np.testing.assert_allclose(np.asarray(got), expected, rtol=0, atol=tolerance * np.std(y))


def weighted_quantiles(weights, values, levels, overall, prior):
    """For each line of weights, with ``prior`` rows spread as ``overall``: the inverted CDF."""
    order = np.argsort(values)
    running = np.cumsum((weights + prior * overall / overall.sum())[:, order], axis=1)
    reached = running[:, None, :] >= np.asarray(levels)[:, None] * running[:, -1:, None] - 1e-12
    return values[order][reached.argmax(axis=2)]
