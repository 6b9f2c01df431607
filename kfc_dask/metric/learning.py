"""The search for a metric: a few starts, rounds of descent, and held-out rows that choose.

Each round finds a batch's neighbours among all rows, in one pass, and takes some steps on them.
The rounds do not grow with the rows, so the cost is linear in those.
"""

from dataclasses import dataclass, replace

import numpy as np
from joblib import Parallel, delayed

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.progress import Steps
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.metric.neighbors import Batch, Visibility, fetch, find_batch
from kfc_dask.metric.objective import Adam, LocalFit, Objective, Parameters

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


_HELD_OUT_ROWS, _ROUND_ROWS, _STEP_ROWS, _STEPS_A_ROUND = 3000, 2048, 256, 16
# After the first rounds, a wider table goes on with the columns of largest scale.
MOST_COLUMNS = 32
# In the narrow start, a row's nearest neighbour is this far, in units of the kernel.
_NARROW_GAP = 1.5
# One group in this many is held out.
_HELD_OUT_GROUPS = 4
# A direction along which the points spread less than this hardly moves a weight.
_FAINTEST_DIRECTION = 0.05
_NO_MIX = np.empty((0, 0))


@dataclass(frozen=True)
class Learnable:
    """What is learned beside the matrix, and from where.

    ``slopes`` marks the columns whose linear effect is learned, in steps of that size.
    """

    prior: float
    learns_prior: bool
    learns_gain: bool
    slopes: np.ndarray


@dataclass(frozen=True)
class Candidate:
    """A smoothing on some ``columns`` of z, and the held-out rows' estimates and losses by it."""

    kind: str
    local_fit: LocalFit
    columns: np.ndarray
    guesses: np.ndarray
    losses: np.ndarray

    def whole_matrix(self, z: np.ndarray) -> np.ndarray:
        """A over all columns of z, without the directions that do not matter."""
        matrix, used = self.local_fit.matrix, z[:, self.columns]
        if matrix.ndim == 1:
            matrix = np.diag(matrix)
        elif self.kind == "full":
            points = used @ matrix.T
            variances, axes = np.linalg.eigh(points.T @ points / len(points))
            count = int(np.count_nonzero(variances > _FAINTEST_DIRECTION**2)) or 1
            matrix = axes[:, ::-1][:, :count].T @ matrix
            matrix *= np.where(matrix[np.arange(count), np.abs(matrix).argmax(axis=1)] < 0, -1, 1)[
                :, None
            ]
        whole = np.zeros((len(matrix), z.shape[1]))
        whole[:, self.columns] = matrix
        return whole


def _of_columns(block: Records, columns: np.ndarray) -> Records:
    return replace(block, points=np.ascontiguousarray(block.points[:, columns]))


def _of_groups(rows: Records, held_out: bool) -> Records:
    """The rows on one side of the division of the groups, or all if that side has none."""
    if rows.group is None:
        return rows
    # Not the first period, which has no neighbours.
    wanted = (rows.group % _HELD_OUT_GROUPS == 1) == held_out
    return rows[wanted] if wanted.any() else rows


class MetricSearch:
    """``rows`` are numbered by shuffled ranks, of which the first are held out: by whole groups.

    The descent also leaves out the first ``reserved`` rows.
    """

    def __init__(
        self,
        rows: Rows,
        objective: Objective,
        learnable: Learnable,
        seed: int,
        visibility: Visibility,
        reserved: int = 0,
    ) -> None:
        self.rows = rows
        self.objective = objective
        self.learnable = learnable
        self.visibility = visibility
        count = max(min(_HELD_OUT_ROWS, len(rows) // 4), 1)
        if rows.like.group is None:
            self.held = fetch(rows, np.arange(count))
            self.first_trained = max(count, reserved)
        else:
            found = fetch(rows, np.arange(min(_HELD_OUT_GROUPS * count, len(rows))))
            self.held, self.first_trained = _of_groups(found, held_out=True)[:count], 0
        self.outputs = objective.truth(self.held).shape[1]
        self.columns = np.arange(rows.width)
        self.rounds = 0
        self.rng = np.random.default_rng(seed)

    def run(self, kind: str, effort: int, fine: np.ndarray | None = None) -> Candidate:
        """The best smoothing of this kind. A start gets ``effort`` rounds, the best one more."""
        starts = self._starts(fine)
        with Steps("learning the metric", (len(starts) + 4) * effort) as self.progress:
            ends = [self._descend(start, effort, 0.2)[-1] for start in starts]
            found = [self._candidate(end) for end in ends]
            scores = [each.losses.mean() for each in found]
            # At the least effort, a search whose every start does harm is given up.
            if kind == "auto" and effort == 1 and min(scores) >= self.none().losses.mean():
                self.progress.advance(4)
                return self.none()
            at = self._narrowed(ends[int(np.argmin(scores))])
            if kind != "diagonal":
                at = replace(at, mix=np.eye(len(self.columns)))
            later = list(
                map(self._candidate, self._descend(at, 4 * effort, 0.06)[effort - 1 :: effort])
            )
        best = min(later if kind == "full" else found + later, key=lambda each: each.losses.mean())
        return best if kind != "auto" or self._beats_none(best) else self.none()

    def none(self) -> Candidate:
        """No local correction: the base alone."""
        width, held = len(self.columns), self.held
        local_fit = LocalFit(np.zeros((1, width)), 1.0, 0.0, np.zeros((width, self.outputs)))
        return Candidate("none", local_fit, self.columns, held.base, self.losses(held.base))

    def losses(self, guesses: np.ndarray) -> np.ndarray:
        """The held-out rows' losses, scaled so that their mean is the weighted one."""
        weights = self.held.weights / self.held.weights.mean()
        return self.objective.losses(self.objective.truth(self.held), guesses) * weights

    def _batch(self, queries: Records, matrix: np.ndarray, offset: int) -> Batch:
        return find_batch(self.rows, queries, matrix, offset, self.visibility)

    def _beats_none(self, best: Candidate) -> bool:
        """By over half a standard error, since the best of several checkpoints is partly luck."""
        gains = self.none().losses - best.losses
        if self.held.group is not None:  # a group's rows are lucky together
            gains = np.bincount(np.unique(self.held.group, return_inverse=True)[1], gains)
        return bool(gains.mean() > gains.std() / np.sqrt(len(gains)) / 2)

    @staged("starts")
    def _starts(self, fine: np.ndarray | None) -> list[Parameters]:
        """A broad kernel, a narrow one, and any that is ``fine`` in single columns."""
        broad, free = broad_scales(self.held.points), self.learnable
        batch = self._batch(self.held[:_STEP_ROWS], broad, 0)
        u = self.objective.distances(broad, batch)
        nearest = np.where((batch.counts > 0) & (u > 0), u, np.inf).min(axis=1)
        narrow = broad * np.clip(_NARROW_GAP / np.median(nearest), 3.0, 100.0)
        slopes, starts = np.zeros((len(broad), self.outputs)), []
        for scales, prior in [(broad, 1.0), (narrow, 0.3)] + (
            [] if fine is None else [(fine, 1.0)]
        ):
            with np.errstate(divide="ignore"):
                log_prior = np.log(np.array(prior if free.learns_prior else free.prior))
            starts.append(Parameters(np.log(scales), log_prior, np.array(1.0), slopes, _NO_MIX))
        return starts

    def _narrowed(self, at: Parameters) -> Parameters:
        if len(self.columns) <= MOST_COLUMNS:
            return at
        spreads = typical_gaps(self.held.points)
        merit = np.where(
            self.learnable.slopes > 0, np.inf, np.exp(at.log_scales) * np.sqrt(spreads)
        )
        self.columns = np.sort(np.argsort(-merit, kind="stable")[:MOST_COLUMNS])
        self.held, like = (_of_columns(each, self.columns) for each in (self.held, self.rows.like))
        self.rows = self.rows.map(_of_columns, self.columns, like=like)
        return at.of_columns(self.columns)

    def _descend(self, start: Parameters, rounds: int, rate: float) -> list[Parameters]:
        """The parameters after each round."""
        free, first, total = self.learnable, self.first_trained, len(self.rows)
        rates = Parameters(
            np.array(rate),
            np.array(rate * free.learns_prior),
            np.array(0.02 * free.learns_gain),
            free.slopes[self.columns, None],
            np.array(0.03),
        )
        adam = Adam(start, rates, rounds * _STEPS_A_ROUND)
        visited = []
        size = min(_ROUND_ROWS, total - first)
        for _ in range(rounds):
            ranks = first + (self.rounds * size + np.arange(size)) % (total - first)
            offset = int(self.rng.integers(total))
            adam = self._round(adam, ranks, offset)
            visited.append(adam.at)
            self.rounds += 1
            self.progress.advance()
        return visited

    @staged("round")
    def _round(self, adam: Adam, ranks: np.ndarray, offset: int) -> Adam:
        queries = _of_groups(fetch(self.rows, ranks), held_out=False)
        batch = self._batch(queries, adam.at.local_fit().matrix, offset)
        count = -(-len(queries) // _STEP_ROWS)
        parts = [batch.part(slice(i, None, count)) for i in range(count)]
        for step in range(_STEPS_A_ROUND):
            adam.step(self.objective.with_gradient(adam.at.local_fit(), parts[step % count])[1])
        return adam

    @staged("held out")
    def _candidate(self, at: Parameters) -> Candidate:
        local_fit = at.local_fit()
        batch = self._batch(self.held, local_fit.matrix, len(self.held))
        guesses = self.objective.guesses(local_fit, batch)
        kind = "full" if at.mix.size else "diagonal"
        return Candidate(kind, local_fit, self.columns, guesses, self.losses(guesses))
