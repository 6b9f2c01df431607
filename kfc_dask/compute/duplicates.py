"""Equal rows, found by hashing in time linear in their number."""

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
