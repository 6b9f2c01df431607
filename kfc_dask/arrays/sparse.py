"""Blocks of a sparse matrix."""

from typing import Any

from scipy import sparse


class SparseRows(sparse.csr_matrix):
    """A CSR matrix that has a length, as every other block does."""

    # What a row of the whole matrix takes in memory, in numbers; set on the empty block `like`.
    cells = 1000

    def __len__(self) -> int:
        return int(self.shape[0])


def for_estimators(block: Any) -> Any:
    """The block in the type that they know. Some keep it, and are then saved with it."""
    return sparse.csr_matrix(block) if isinstance(block, SparseRows) else block
