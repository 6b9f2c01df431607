"""Query x calibration work, blocked on both axes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kfc_dask.blocked.calibration import WORTH_COLLAPSING, Operands
from kfc_dask.blocked.graph import Lazy, call, combine, share
from kfc_dask.blocked.job import Tallied
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.duplicates import group_rows
from kfc_dask.compute.sums import Sums


def block_sums(
    queries: np.ndarray, block: np.ndarray, weighting: Weighting, operands: Operands
) -> Sums:
    rows, values = operands(block, len(queries))
    if min(len(rows), len(queries)) < WORTH_COLLAPSING:
        return weighting.sums(queries, rows, values)
    firsts, groups = group_rows(queries)
    if len(firsts) == len(queries):
        return weighting.sums(queries, rows, values)
    return weighting.sums(queries[firsts], rows, values)[groups]


def over_parts(
    function: Callable[..., Any],
    queries: Lazy,
    parts: Sequence[Lazy],
    *arguments: Any,
    merge: Callable[[Any, Any], Any] = operator.add,
) -> Lazy:
    """``function(queries, part, *arguments)`` for every calibration part, merged."""
    return combine([call(function, queries, part, *arguments) for part in parts], merge, "pairs")


def _within_task(queries: np.ndarray, part: Any, sums: Any, finish: Any) -> np.ndarray:
    return finish(sums(queries, part), queries)


def reduce_block(
    queries: Any,
    parts: Sequence[Lazy],
    sums: Callable[[np.ndarray, Any], Any],
    finish: Callable[[Any, np.ndarray], Any],
) -> Lazy:
    """``finish(total of sums(queries, part), queries)``; a single task when there is one part."""
    if len(parts) == 1:
        return call(_within_task, queries, parts[0], sums, finish)
    queries = share(queries, "queries")
    return call(finish, over_parts(sums, queries, parts), queries)


def tallied(
    sums: Any, queries: np.ndarray, finish: Callable[..., np.ndarray], aggregator: Aggregator
) -> Tallied:
    """A block's answers, and how many of its queries the fallback answered."""
    reached = aggregator.reached(getattr(sums, "sums", sums)).reshape(len(queries), -1)[:, 0]
    return Tallied(finish(sums, queries), int((~reached).sum()))
