"""The stack: a weighted sum of the members on the scale of the link."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import nnls

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.objectives import Objective
from kfc_dask.state import stored

_MOST_CELLS, _MOST_STEPS = 200_000, 20
# A weight is expected within about one over the root of this from where it starts.
_PRIOR_PRECISION = 10.0


def mean_loss(objective: Objective, rows: Records, scores: np.ndarray) -> float:
    losses = objective.losses(rows.target, objective.means(scores))
    return float(np.average(losses, weights=rows.weight))


def _non_negative(products: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The weights of zero or more that come nearest to solving these normal equations."""
    root = np.linalg.cholesky(products + 1e-12 * np.trace(products) * np.eye(len(products)))
    return nnls(root.T, np.linalg.solve(root, wanted), maxiter=100 * len(wanted))[0]


def fit_weights(
    objective: Objective,
    rows: Records,
    base: np.ndarray,
    terms: np.ndarray,
    start: np.ndarray,
    *,
    with_intercept: bool = False,
    sum_to_one: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Weights of zero or more, and an intercept, for the scores ``base + terms @ weights``.

    ``terms`` has the shape (rows, outputs, weights). This is Newton's method, with a weak pull
    towards ``start``.
    """
    if (most := max(_MOST_CELLS // objective.outputs, 5000)) < len(rows):
        sample = np.sort(np.argsort(rows.key)[:most])
        rows = rows.taken(sample)
        base = base[sample]
        terms = terms[sample]
    weights, intercept = start, np.zeros(objective.outputs)
    flat = terms.reshape(-1, len(start))
    scores = base + terms @ start
    loss = mean_loss(objective, rows, scores)
    counts = rows.weights[:, None]
    for _ in range(_MOST_STEPS):
        gradient, hessian = objective.derivatives(rows.target, scores)
        noise = (counts * gradient**2).sum() / (counts * hessian).sum()
        gradient, hessian = counts * gradient, counts * hessian
        pull = (_PRIOR_PRECISION * noise + 1e-300) * np.eye(len(start))
        products = flat.T @ (flat * hessian.reshape(-1, 1))
        wanted = flat.T @ gradient.ravel() + products @ weights + pull @ start
        # The intercept is eliminated, so that both move in one step.
        totals = hessian.sum(axis=0)
        across = np.einsum("rk,rkw->kw", hessian, terms)
        if with_intercept:
            products = products - across.T @ (across / totals[:, None])
            wanted = wanted - across.T @ ((gradient.sum(axis=0) + across @ weights) / totals)
        penalty = 1e3 * np.abs(products + pull).max() * sum_to_one
        change = _non_negative(products + pull + penalty, wanted + penalty) - weights
        shift = (gradient.sum(axis=0) - across @ change) / totals * with_intercept
        for length in (1.0, 0.5, 0.2):
            trial = scores + length * (terms @ change + shift)
            if (gain := loss - mean_loss(objective, rows, trial)) > 0:
                weights, intercept = weights + length * change, intercept + length * shift
                scores, loss = trial, loss - gain
                break
        if not gain > 1e-6 * loss:
            break
    return weights, intercept


def _member_scores(objective: Objective, P: np.ndarray, members: int) -> np.ndarray:
    """Shape (rows, outputs, members)."""
    scores = objective.scores(P.reshape(len(P) * members, P.shape[1] // members))
    return scores.reshape(len(P), members, objective.outputs).transpose(0, 2, 1)


@stored("objective", "weights", "centre", "intercept")
@dataclass(frozen=True, eq=False)
class Stack:
    """The scores ``centre + intercept + (members' scores - centre) @ weights``.

    Attributes
    ----------
    objective : Objective
        Its link takes the members' predictions to scores, and scores to answers.
    weights : ndarray
        One for each member, in the order of ``estimators_``.
    centre, intercept : ndarray
        One for each output.
    """

    objective: Objective
    weights: np.ndarray
    centre: np.ndarray
    intercept: np.ndarray

    @classmethod
    def fitted(cls, objective: Objective, rows: Records, P: np.ndarray, *, ordered: bool) -> Self:
        """From held-out rows and their members' predictions."""
        members = P.shape[1] // objective.observed(rows.target[:1]).shape[1]
        scores = _member_scores(objective, P, members)
        centre = np.median(scores[:, :, 0], axis=0)
        base = np.broadcast_to(centre, scores.shape[:2])
        terms = scores - centre[:, None]
        if ordered:
            weights = _weights_for_the_next_period(objective, rows, base, terms)
            return cls(objective, weights, centre, np.zeros_like(centre))
        start = np.full(members, 1 / members)
        weights, intercept = fit_weights(objective, rows, base, terms, start, with_intercept=True)
        return cls(objective, weights, centre, intercept)

    def scores(self, P: np.ndarray) -> np.ndarray:
        terms = _member_scores(self.objective, P, len(self.weights)) - self.centre[:, None]
        return self.centre + self.intercept + terms @ self.weights

    def __call__(self, P: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities, from ``prediction_space(X)``."""
        return self.objective.means(self.scores(np.asarray(P)))


def _weights_for_the_next_period(
    objective: Objective, rows: Records, base: np.ndarray, terms: np.ndarray
) -> np.ndarray:
    """The mean of each period's own best weights, in which later periods count more.

    One period's rows err together, so a fit over all of them would follow the oddest period. The
    weights sum to one, and there is no intercept: a past period's bias says little of the next.
    The latest period can refuse them in favour of the first member.
    """
    first = np.eye(terms.shape[2])[0]
    periods = np.unique(rows.fold)
    parts = [np.flatnonzero(rows.fold == period) for period in periods]
    each = [
        fit_weights(objective, rows.taken(at), base[at], terms[at], first, sum_to_one=True)[0]
        for at in parts
    ]
    weights = np.average(each, axis=0, weights=np.arange(len(each)) + 1)
    latest = parts[-1]

    def latest_loss(weights: np.ndarray) -> float:
        return mean_loss(objective, rows.taken(latest), base[latest] + terms[latest] @ weights)

    return min([weights, (weights + first) / 2, (weights + each[-1]) / 2, first], key=latest_loss)
