"""A keyed bijection of row positions, so that any block can be sampled without the others."""

from dataclasses import dataclass

import numpy as np

from kfc_dask.compute.jit import compiled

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
