"""Trees as formats 1 and 2 stored them."""

from typing import Any

from kfc_dask.arrays.rows import Rows
from kfc_dask.engines.base import Engine
from kfc_dask.engines.block_trees import BlockTreeEngine, BlockTreeSums


def of_format_1(old: dict[str, Any], table: Rows) -> Engine:
    forest = old["_forest"]
    sums = BlockTreeSums(forest.centre, forest.axes, forest.unit, forest.share)
    errors = old["approximation_error_"], old["approximation_max_error_"]
    return BlockTreeEngine(sums, table, forest.chunk, old["_tree_cost"], *errors)
