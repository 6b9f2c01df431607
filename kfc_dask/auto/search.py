"""The search for the keys, axes and widths that explain what the stack has left.

A candidate's gain is the loss that a Newton step on its held-out sums would save. Candidates are
screened from simple to compound, and then taken greedily, each from what the earlier ones left.
The search runs on samples of whole keys: those keep a key's density, as a sample of rows would not.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations, count

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.folds import FoldPlan
from kfc_dask.auto.neighborhoods import HeldOutRows, Neighborhood, Sorting, mixed_bits, value_bits
from kfc_dask.auto.settings import Effort
from kfc_dask.components.objectives import Objective
from kfc_dask.compute.jit import compiled
from kfc_dask.pool.bagging import CodedTable

_PRIORS = np.array([0.3, 2.0, 12.0, 80.0])
# A step is shortened, so that candidates which overlap with it keep some gain.
_STEP_SHARE = 0.7
# A gain counts from this many times what noise gives, which is three and a half standard errors,
# and from this share of the loss.
_LEAST_OVER_NOISE, _LEAST_SHARE = 12.0, 2e-4
_TIMED_KEYS, _SCREENED_KEYS, _SCREENED_AXES, _PAIRED_KEYS, _EXTENDED_PAIRS = 64, 16, 3, 9, 6
_MOST_ANCHORS, _FEWEST_SAMPLED_KEYS, _TIME_BLOCKS, _MOST_PERIODS = 3, 10, 256, 5000
# A neighbourhood with a column less is preferred if it keeps this share of the gain.
_SIMPLER_SHARE = 0.85
# Rows times neighbourhoods, up to which a table can afford all pairs of its identifiers.
_IDENTIFIED_ENTRIES = 1_500_000
# A neighbourhood with this gain gets other views, unless they would swell a huge model.
_STRONG_GAIN, _HUGE_ROWS = 0.04, 2_000_000
# There two neighbourhoods of the same columns must also differ in width by this factor.
_HUGE_WIDTH_FACTOR = 8
# Each neighbourhood has an entry for each row. More than three must keep within this size in all.
_MOST_ENTRY_BYTES, _ADDRESS_BYTES, _OUTPUT_BYTES = 3_000_000_000, 20, 12
_STAGE = "searching for neighbourhoods"


@compiled
def _add_fit_of_steps(
    sums: np.ndarray,
    derivatives: np.ndarray,
    blocks: np.ndarray,
    priors: np.ndarray,
    totals: np.ndarray,
) -> None:
    """For each block of rows and each prior: step times gradient, and step squared times Hessian.

    Both tables have the gradients and then the Hessians. Rows of a negative block are left out.
    """
    outputs = sums.shape[1] // 2
    for row in range(len(sums)):
        if blocks[row] >= 0:
            for output in range(outputs):
                hessian = derivatives[row, outputs + output]
                for prior in range(len(priors)):
                    step = sums[row, output] / (sums[row, outputs + output] + priors[prior])
                    totals[0, blocks[row], prior] += step * derivatives[row, output]
                    totals[1, blocks[row], prior] += step * step * hessian


class _Sample:
    """Rows with what is left of their gradients. Gains are shares of the loss that they began with.

    A step's length is always set by other blocks of rows than it is judged on. In time order the
    blocks are periods, so a pattern counts only if it lasts.
    """

    def __init__(self, rows: Records, plan: FoldPlan, objective: Objective) -> None:
        self.held = HeldOutRows(rows, plan)
        derivatives = np.hstack(objective.derivatives(rows.target, rows.base))
        self.derivatives, self.outputs = derivatives * rows.weights[:, None], objective.outputs
        self.blocks = (rows.fold - 1 if plan.ordered else rows.group % 4).astype(np.int64)
        gradient, hessian = np.hsplit(self.derivatives[self.blocks >= 0], 2)
        self.judged = len(gradient)
        self.priors = _PRIORS * (hessian.mean() if self.judged else 1.0)
        self.loss = self.judged * (gradient**2).sum() / (hessian.sum() or 1.0) or np.inf

    def _judged(
        self, sorting: Sorting, width: float, values: np.ndarray
    ) -> tuple[float, int, float]:
        """The gain, the best prior's place, and the step's length."""
        sums = sorting.sums(width, values)
        blocks = self.blocks[sorting.order]
        totals = np.zeros((2, 4, len(self.priors)))
        _add_fit_of_steps(sums, values, blocks, self.priors, totals)
        along, size = totals
        lengths = (along.sum(axis=0) - along) / (size.sum(axis=0) - size + 1e-300)
        lengths = np.clip(lengths, 0.0, 2.0)
        gains = (2 * lengths * along - lengths**2 * size).sum(axis=0)
        best = int(gains.argmax())
        return float(gains[best] / self.loss), best, float(lengths[:, best].mean())

    def best_of(self, candidate: Neighborhood, widths: Iterable[float]) -> Neighborhood:
        """The candidate at the best of these widths, with its prior and gain."""
        sorting = self.held.sorting(candidate.key, candidate.axis)
        values = self.derivatives.take(sorting.order, axis=0)
        (gain, prior, _), width = max((self._judged(sorting, w, values), w) for w in widths)
        return replace(candidate, width=float(width), prior=float(_PRIORS[prior]), gain=gain)

    def distinct(self, key: tuple[int, ...]) -> int:
        return int(np.count_nonzero(np.bincount(self.held.codes(key))))

    def first_widths(self, key: tuple[int, ...], axis: int) -> np.ndarray:
        """From a third of the axis down to the gap between a key's rows, or to a short lead."""
        values = self.held.rows.points[:, axis]
        span = np.ptp(np.nanquantile(values[:: len(values) // 2000 + 1], [0.02, 0.98]))
        sizes = np.bincount(self.held.codes(key))
        crowd = min(sizes @ sizes / len(values), 1000 if self.held.plan.ordered else np.inf)
        steps = int(np.clip(np.log(max(crowd / 4, 1)) / np.log(6) + 1, 1, 4))
        return (span if span > 0 else 1.0) * np.geomspace(min(1.5 / crowd, 0.3), 0.3, steps)

    def take_step(self, chosen: Neighborhood) -> None:
        sorting = self.held.sorting(chosen.key, chosen.axis)
        values = self.derivatives.take(sorting.order, axis=0)
        _, prior, length = self._judged(sorting, chosen.width, values)
        gradient, hessian = np.hsplit(sorting.sums(chosen.width, values), 2)
        step = _STEP_SHARE * length * gradient / (hessian + self.priors[prior])
        self.derivatives[sorting.order, : self.outputs] -= step * values[:, self.outputs :]


@dataclass(frozen=True, eq=False)
class _WholeKeys:
    """A ``share`` of the values of one ``feature``, cut into blocks of ``block`` if it is a time.

    The ``crowded`` values would fill the sample, so they give that share of their rows instead.
    With no feature, all rows do.
    """

    share: float
    total: int
    feature: int | None = None
    block: float = 0.0
    crowded: np.ndarray | None = None

    def __call__(self, rows: Records) -> Records:
        wanted = rows.key < self.share * self.total
        if self.feature is not None:
            values = rows.points[:, self.feature]
            bits = value_bits(np.floor(values / self.block) if self.block else values)
            drawn = mixed_bits(bits + np.uint64(1)) / 2.0**64 < self.share
            assert self.crowded is not None
            wanted = np.where(np.isin(bits, self.crowded), wanted, drawn)
        return rows.taken(np.flatnonzero(wanted))

    def for_feature(self, feature: int, usual: np.ndarray, *, in_blocks: bool) -> "_WholeKeys":
        block = float(np.nanmax(usual) - np.nanmin(usual)) / _TIME_BLOCKS * in_blocks
        bits = value_bits(np.floor(usual / block) if block else usual)
        shares = pd.Series(bits).value_counts(normalize=True)
        crowded = shares.index[shares > max(self.share / 4, 20 / len(usual))].to_numpy()
        return replace(self, feature=feature, block=block, crowded=crowded)


def _drawn(rows: Records, samplers: list[_WholeKeys]) -> list[Records]:
    return [sampler(rows) for sampler in samplers]


def _is_among(candidate: Neighborhood, chosen: list[Neighborhood], *, factor: float) -> bool:
    """Whether one has the same columns, and a width within this factor."""
    return any(
        (set(each.key), each.axis) == (set(candidate.key), candidate.axis)
        and (each.axis is None or 1 / factor < each.width / candidate.width < factor)
        for each in chosen
    )


def _may_count_periods(values: np.ndarray) -> bool:
    """Whether they are evenly spaced, as the numbers of weeks or days are.

    Each week may have a level of its own, like an identifier, and still be near the next one.
    """
    steps = np.diff(np.unique(values[~np.isnan(values)]))
    return 0 < len(steps) < _MOST_PERIODS and np.mean(steps == steps.min()) > 0.9


class NeighborhoodSearch:
    """``rows`` are the training table's, with the stack's scores as their ``base``."""

    def __init__(
        self, rows: Rows, table: CodedTable, plan: FoldPlan, objective: Objective, effort: Effort
    ) -> None:
        features = {at: table.features[at] for at in table.usable}
        times = [at for at, each in features.items() if each.kind == "time" or at in table.times]
        self.keys = [
            at
            for at, each in features.items()
            if each.categories or (each.whole and at not in times and each.distinct < len(rows) / 3)
        ]
        self.keys.sort(key=lambda at: -features[at].distinct)
        by_kind = sorted(self.keys, key=lambda at: not features[at].categories)
        self.timed_keys = by_kind[: _TIMED_KEYS if times else _SCREENED_KEYS]
        numbers = [
            at
            for at, each in features.items()
            if not each.categories and each.distinct > 20
            if at not in table.identifiers or _may_count_periods(table.sample[:, at])
        ]
        self.times = table.times[:1] if plan.ordered else times[:2]
        self.axes = self.times if plan.ordered else list(dict.fromkeys(self.times + numbers))
        # A small table can afford more neighbourhoods, and has weaker ones to add up.
        self.most = effort.neighborhoods * (2 if len(rows) * objective.outputs < 50_000 else 1)
        entry_bytes = _ADDRESS_BYTES + _OUTPUT_BYTES * objective.outputs
        self.most = min(self.most, max(_MOST_ENTRY_BYTES // (len(rows) * entry_bytes), 3))
        self.identifiers = sorted(table.identifiers, key=lambda at: -features[at].distinct)
        self.affordable = min(_IDENTIFIED_ENTRIES // (len(rows) * objective.outputs), 2 * self.most)
        self.is_huge = len(rows) * objective.outputs > _HUGE_ROWS
        self.found: dict[tuple[frozenset[int], int | None], Neighborhood] = {}

        share = effort.search_rows / np.sqrt(objective.outputs) / len(rows)
        uniform = _WholeKeys(share if share < 0.7 else 1.0, len(rows))
        samplers: dict[int | None, _WholeKeys] = {None: uniform}
        if uniform.share < 1:
            anchors = [k for k in self.keys if features[k].distinct * share >= _FEWEST_SAMPLED_KEYS]
            for at in anchors[:_MOST_ANCHORS]:
                samplers[at] = uniform.for_feature(at, table.sample[:, at], in_blocks=False)
            for at in [] if plan.ordered else self.times[:1]:
                samplers[None] = uniform.for_feature(at, table.sample[:, at], in_blocks=True)
        parts = rows.per_block(_drawn, list(samplers.values()), stage=_STAGE)
        drawn = (concatenate(*blocks) for blocks in zip(*parts, strict=True))
        self.samples = {
            anchor: _Sample(sample, plan, objective)
            for anchor, sample in zip(samplers, drawn, strict=True)
            if len(sample)
        }

    def _sample_for(self, key: tuple[int, ...]) -> _Sample:
        anchor = next((at for at in self.samples if at in key), next(iter(self.samples)))
        return self.samples[anchor]

    def _is_worth_it(self, candidate: Neighborhood, share: float = 1.0) -> bool:
        noise = 1 / max(self._sample_for(candidate.key).judged, 1)
        return candidate.gain > share * max(_LEAST_OVER_NOISE * noise, _LEAST_SHARE)

    def _screen(self, keys: Iterable[tuple[int, ...]], axes: list[int | None]) -> None:
        for key in keys:
            sample = self._sample_for(key)
            if len(key) > 1 and self._is_no_finer(key, sample):
                continue
            for axis in axes:
                name = frozenset(key), axis
                if (key or axis is not None) and axis not in key and name not in self.found:
                    widths = [np.inf] if axis is None else sample.first_widths(key, axis)
                    self.found[name] = sample.best_of(Neighborhood(key, axis), widths)

    @staticmethod
    def _is_no_finer(key: tuple[int, ...], sample: _Sample) -> bool:
        """Whether one of the columns follows from the others, as a product's department does."""
        parts = combinations(key, len(key) - 1)
        return sample.distinct(key) <= 1.02 * max(map(sample.distinct, parts))

    def _ranked(self) -> list[Neighborhood]:
        return sorted(self.found.values(), key=lambda each: -each.gain)

    def _best_axes(self, count: int) -> list[int | None]:
        ranked = (each.axis for each in self._ranked() if each.axis is not None)
        axes: list[int | None] = list(dict.fromkeys([*self.times, *ranked]))
        return axes[: max(count, len(self.times))]

    def _best_keys(self, count: int) -> list[int]:
        return list(dict.fromkeys(at for each in self._ranked() for at in each.key))[:count]

    def _screen_all(self) -> None:
        self._screen([()], list(self.axes))
        self._screen([(at,) for at in self.keys], [None])
        # The members have taken a coarse key's level, so it may matter only along an axis. That is
        # the time above all, and the finest keys also try other axes whatever they gained.
        self._screen([(at,) for at in self.timed_keys], self._best_axes(1))
        keys = dict.fromkeys(self._best_keys(_SCREENED_KEYS - 4) + self.keys[:4])
        self._screen([(at,) for at in keys], self._best_axes(_SCREENED_AXES))
        keys = dict.fromkeys(self._best_keys(_PAIRED_KEYS - 2) + self.keys[:2])
        self._screen(combinations(keys, 2), [None, *self._best_axes(1)[:1]])
        pairs = [each for each in self._ranked() if len(each.key) == 2 and self._is_worth_it(each)]
        self._screen([pair.key for pair in pairs[:2]], self._best_axes(_SCREENED_AXES))
        for pair in pairs[:_EXTENDED_PAIRS]:
            self._screen([(*pair.key, at) for at in keys if at not in pair.key], [pair.axis])

    def _refined(self, candidate: Neighborhood) -> Neighborhood:
        sample = self._sample_for(candidate.key)
        for factor in [] if candidate.axis is None else [3.0, 1.7]:
            for _ in range(3):
                width = candidate.width
                other = sample.best_of(candidate, [width / factor, width * factor])
                if other.gain <= 1.01 * candidate.gain:
                    break
                candidate = other
        return candidate

    def _simplified(self, candidate: Neighborhood) -> Neighborhood:
        """Without the columns that add little, since each one thins the neighbours out."""
        key, axis = candidate.key, candidate.axis
        simpler = [Neighborhood(key)] if key and axis is not None else []
        if len(key) + (axis is not None) > 1:
            simpler += [replace(candidate, key=k) for k in combinations(key, len(key) - 1)]
        judged = (self._sample_for(each.key).best_of(each, [each.width]) for each in simpler)
        best = max(judged, key=lambda each: each.gain, default=None)
        if best is None or best.gain < _SIMPLER_SHARE * candidate.gain:
            return candidate
        return self._simplified(self._refined(best))

    def doubtful(self, chosen: list[Neighborhood]) -> list[Neighborhood]:
        """Neighbourhoods whose own step gains little, but which a booster may make much of."""
        others = self._other_views(chosen)
        return others + self._of_identifiers(chosen + others)

    def _other_views(self, chosen: list[Neighborhood]) -> list[Neighborhood]:
        """A strong neighbourhood at other widths and without its key: the shape of a curve."""
        along = (each for each in chosen if each.axis is not None and each.gain > _STRONG_GAIN)
        best = max(along, key=lambda each: each.gain, default=None)
        if best is None or self.is_huge:
            return []
        views = [replace(best, width=best.width * factor) for factor in (1 / 3, 4)]
        if best.key:
            views += [replace(best, key=(), width=best.width * factor) for factor in (1 / 4, 1.5)]
        return [view for view in views if not _is_among(view, chosen, factor=2)]

    def _of_identifiers(self, chosen: list[Neighborhood]) -> list[Neighborhood]:
        """The identifiers and their pairs, as far as the table can afford them beside ``chosen``.

        Each may gain too little by itself, while a booster gains much from all their mean targets.
        """
        if len(self.identifiers) < 3 or len(chosen) + len(self.identifiers) > self.affordable:
            return []
        sample = self._sample_for(())
        keys: list[tuple[int, ...]] = []
        for at in self.identifiers:  # two columns may be one identifier, as a code and its name are
            pairs = ((at, other) for (other,) in keys)
            if not any(sample.distinct(pair) == sample.distinct((at,)) for pair in pairs):
                keys.append((at,))
        pairs = ((first, second) for (first,), (second,) in combinations(keys, 2))
        keys += [pair for pair in pairs if not self._is_no_finer(pair, sample)]
        taken = {frozenset(each.key) for each in chosen if each.axis is None}
        others = [Neighborhood(key, prior=2.0) for key in keys if frozenset(key) not in taken]
        return others[: self.affordable - len(chosen)]

    def _at_another_width(self, chosen: list[Neighborhood]) -> Neighborhood | None:
        """The latest neighbourhood may come back, at quite another width."""
        latest = chosen[-1]
        if latest.axis is None:
            return None
        sample = self._sample_for(latest.key)
        widths = [*sample.first_widths(latest.key, latest.axis), latest.width / 6, latest.width * 6]
        far = [w for w in widths if not _is_among(replace(latest, width=w), chosen, factor=4)]
        return sample.best_of(latest, far) if far else None

    def run(self) -> list[Neighborhood]:
        """The neighbourhoods in the order in which they were taken."""
        if not self.samples:
            return []
        self._screen_all()
        # Gains fall as steps are taken, so only the best so far needs to be judged again.
        turn = count()
        chosen: list[Neighborhood] = []
        queue = [(-c.gain, next(turn), 0, c) for c in self._ranked() if self._is_worth_it(c, 0.5)]
        while queue and len(chosen) < self.most:
            _, _, steps_then, candidate = heapq.heappop(queue)
            again = None
            if steps_then < len(chosen):
                again = self._sample_for(candidate.key).best_of(candidate, [candidate.width])
            elif self._is_worth_it(candidate := self._refined(candidate)):
                candidate = self._simplified(candidate)
                if _is_among(candidate, chosen, factor=_HUGE_WIDTH_FACTOR if self.is_huge else 2):
                    continue
                chosen.append(candidate)
                for sample in self.samples.values():
                    sample.take_step(candidate)
                again = self._at_another_width(chosen)
            if again and self._is_worth_it(again, 0.5):
                heapq.heappush(queue, (-again.gain, next(turn), len(chosen), again))
        return chosen
