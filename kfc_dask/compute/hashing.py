"""Hashes that stand in for sorting: they find equal rows, and shuffle row positions.

Equal rows are found in time linear in their number. The shuffle is a keyed bijection, so that any
block can be sampled without the others.
"""

from dataclasses import dataclass

import numpy as np

from kfc_dask.compute.jit import compiled
from kfc_dask.compute.tiles import plain


@compiled
def _group(bits: np.ndarray, groups: np.ndarray, firsts: np.ndarray) -> int:
    size = 2
    while size < 2 * len(bits):
        size *= 2
    slots = np.full(size, -1, np.int32)
    count = 0
    for i in range(len(bits)):
        code = np.uint64(0)
        for m in range(bits.shape[1]):
            # Round numbers differ in their high bits only: fold those down before multiplying.
            code = (code ^ bits[i, m] ^ (bits[i, m] >> np.uint64(32))) * np.uint64(
                0x9E3779B97F4A7C15
            )
            code ^= code >> np.uint64(29)
        slot = np.int64(code >> np.uint64(32)) & (size - 1)
        while slots[slot] >= 0:
            first, m = firsts[slots[slot]], 0
            while m < bits.shape[1] and bits[first, m] == bits[i, m]:
                m += 1
            if m == bits.shape[1]:
                break
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            slots[slot], firsts[count] = count, i
            count += 1
        groups[i] = slots[slot]
    return count


def group_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each group of equal rows, and each row's group."""
    groups, firsts = np.empty((2, len(rows)), np.int64)
    count = _group(plain(rows).view(np.uint64), groups, firsts)
    return firsts[:count], groups


def collapse(rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, each with the sum of its copies' values."""
    firsts, groups = group_rows(rows)
    if len(firsts) == len(rows):
        return rows, values
    return rows[firsts], np.column_stack([np.bincount(groups, column) for column in values.T])


_ROUNDS = 4
# A Feistel network on very few bits reaches only some of the permutations.
_FEWEST_BITS = 12


@compiled
def _fill_ranks(keys: np.ndarray, bits: int, size: int, start: int, ranks: np.ndarray) -> None:
    low_bits = np.uint64(bits // 2)
    high_bits = np.uint64(bits) - low_bits
    one = np.uint64(1)
    for i in range(len(ranks)):
        x = np.uint64(start + i)
        while True:  # the permutation covers a power of two: repeat until x is a valid row
            for key in keys:
                low = x & ((one << low_bits) - one)
                mixed = (low + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
                x = (low << high_bits) | ((x >> low_bits) ^ (mixed >> (np.uint64(64) - high_bits)))
            if x < np.uint64(size):
                break
        ranks[i] = x


@dataclass(frozen=True)
class Shuffle:
    """A shuffle of ``size`` rows. Different purposes get independent shuffles from one seed."""

    size: int
    seed: int
    purpose: str

    def ranks(self, start: int, stop: int) -> np.ndarray:
        """Where the rows from start to stop stand in the shuffled order."""
        entropy = np.random.SeedSequence([self.seed, *self.purpose.encode()])
        bits = max(int(self.size - 1).bit_length(), _FEWEST_BITS)
        ranks = np.empty(stop - start, np.int64)
        _fill_ranks(entropy.generate_state(_ROUNDS, np.uint64), bits, self.size, start, ranks)
        return ranks
