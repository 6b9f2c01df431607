"""Kernel sums over entries that are sorted by key and then by place.

An entry's weight for a query of the same key is exp(-|place - the query's place|). That factors
into the steps between neighbouring entries, so one sweep in each direction gives every sum.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kfc_dask.compute.jit import compiled

# Beyond this distance a weight is under 1e-26. Taking it as zero keeps denormal numbers away.
_REACH = 60.0


@compiled
def _sort_by_code(
    order: np.ndarray, codes: np.ndarray, starts: np.ndarray, result: np.ndarray
) -> None:
    """A counting sort. ``starts`` has each code's first position, and is used up."""
    for row in order:
        result[starts[codes[row]]] = row
        starts[codes[row]] += 1


def grouped_by_code(order: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The rows by rising code, and those of one code in the given order."""
    counts, result = np.bincount(codes), np.empty_like(order)
    _sort_by_code(order, codes, np.cumsum(counts) - counts, result)
    return result


def sorting_order(keys: np.ndarray, places: np.ndarray) -> np.ndarray:
    codes = pd.factorize(keys, sort=True)[0]
    return grouped_by_code(np.argsort(places, kind="stable"), codes)


def decays_between(keys: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The weight of each entry for the next one, with a zero at either end."""
    steps = np.abs(np.diff(places))
    decays = np.zeros(len(keys) + 1)
    np.exp(-steps, out=decays[1:-1], where=(keys[1:] == keys[:-1]) & (steps < _REACH))
    return decays


@compiled
def _sweep(decays: np.ndarray, values: np.ndarray, backward: bool) -> np.ndarray:
    count, width = values.shape
    sums, running = np.empty_like(values), np.zeros(width)
    for turn in range(count):
        entry = count - 1 - turn if backward else turn
        decay = decays[entry + backward]
        for column in range(width):
            running[column] = running[column] * decay + values[entry, column]
            sums[entry, column] = running[column]
    return sums


def running_sums(decays: np.ndarray, values: np.ndarray, *, backward: bool = False) -> np.ndarray:
    """At each entry, the weighted sum of it and those before it, or else those after it."""
    return _sweep(decays, np.ascontiguousarray(values, np.float64), backward)


@compiled
def _add_other_folds(
    decays: np.ndarray, values: np.ndarray, folds: np.ndarray, running: np.ndarray, sums: np.ndarray
) -> None:
    count, (width, fold_count) = len(values), running.shape
    for backward in range(2):
        for turn in range(count):
            entry = count - 1 - turn if backward else turn
            decay, own = decays[entry + backward], folds[entry]
            for column in range(width):
                seen = running[column, own] * decay
                value = values[entry, column]
                sums[entry, column] += seen
                for fold in range(fold_count):
                    running[column, fold] = running[column, fold] * decay + value
                running[column, own] = seen


def out_of_fold_sums(
    decays: np.ndarray, values: np.ndarray, folds: np.ndarray, fold_count: int
) -> np.ndarray:
    """At each entry, the weighted sum of the entries of the other folds.

    Each fold has a running sum of its own. Taking a fold's part from the total would leave a trace
    of the entry's own value in the rounding, and a booster can find that.
    """
    sums, running = np.zeros(values.shape), np.zeros((values.shape[1], fold_count))
    _add_other_folds(decays, values, folds, running, sums)
    return sums


@compiled
def _look_up(
    keys: np.ndarray,
    places: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    query_keys: np.ndarray,
    query_places: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((len(query_keys), forward.shape[1]))
    for query in range(len(query_keys)):
        key, place = query_keys[query], query_places[query]
        after, high = lows[query], highs[query]
        while after < high:
            middle = (after + high) // 2
            if keys[middle] < key or (keys[middle] == key and places[middle] <= place):
                after = middle + 1
            else:
                high = middle
        for entry, running in ((after - 1, forward), (after, backward)):
            if 0 <= entry < len(keys) and keys[entry] == key:
                distance = abs(places[entry] - place)
                weight = np.exp(-distance) if distance < _REACH else 0.0
                for column in range(forward.shape[1]):
                    sums[query, column] += weight * running[entry, column]
    return sums


@dataclass(frozen=True, eq=False)
class RunningSums:
    """Sorted entries with their sums from both sides, which answer a query by one search.

    Keys are hashes, so their leading bits say where to search: ``buckets`` has the first entry for
    each value of a key's distance from the least, shifted right by ``shift``.
    """

    keys: np.ndarray
    places: np.ndarray
    forward: np.ndarray
    backward: np.ndarray
    buckets: np.ndarray
    shift: np.uint64

    @classmethod
    def of(cls, keys: np.ndarray, places: np.ndarray, values: np.ndarray) -> Self:
        decays = decays_between(keys, places)
        forward = running_sums(decays, values).astype(np.float32)
        backward = running_sums(decays, values, backward=True).astype(np.float32)
        span = int(keys[-1] - keys[0])
        shift = np.uint64(max(span.bit_length() - (len(keys) // 4 + 1).bit_length(), 0))
        counts = np.bincount(((keys - keys[0]) >> shift).astype(np.intp))
        buckets = np.append(0, np.cumsum(counts))
        return cls(np.array(keys), np.array(places), forward, backward, buckets, shift)

    def at(self, keys: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The sums for queries of these keys at these places, of shape (queries, values)."""
        least, greatest = self.keys[0], self.keys[-1]
        within = np.minimum(np.maximum(keys, least), greatest)
        bucket = ((within - least) >> self.shift).astype(np.intp)
        return _look_up(
            self.keys,
            self.places,
            self.forward,
            self.backward,
            np.array(keys),
            np.array(places),
            self.buckets[bucket],
            self.buckets[bucket + 1],
        )
