"""Reasons by row: the members and calibration rows that add up to a kernel smoother's answer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block, Records
from kfc_dask.arrays.labels import decode
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.pairwise import pairwise_reduce
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.aggregators import Aggregator, LocalCorrection, ResidualMean
from kfc_dask.components.stack import LinearStack
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.engines.base import Summation
from kfc_dask.engines.neighbors import Nearest, nearest_sums, shares_of
from kfc_dask.model.model import Model, unlogged
from kfc_dask.smoother.calibration import CalibrationSet
from kfc_dask.smoother.embedding import Embedding
from kfc_dask.smoother.queries import Queries
from kfc_dask.smoother.smoother import Smoother

# What is known of each neighbour. Its contributions follow, one for each class.
NUMBER, SHARE, TARGET, CONTRIBUTIONS = range(4)


def as_columns(answers: np.ndarray) -> np.ndarray:
    return answers.reshape(len(answers), -1)


def _without_weight(points: Records, aggregator: Aggregator) -> np.ndarray:
    nothing = Sums(np.zeros((len(points), aggregator.width)), np.zeros(len(points)))
    return as_columns(aggregator.unbounded(nothing, points.features))


def _neighbors(
    nearest: Nearest, points: Records, aggregator: Aggregator, weighting: Weighting
) -> np.ndarray:
    """A row contributes its share of what the answer would gain if all the weight were its own."""
    shares = shares_of(nearest, aggregator, weighting)
    base = _without_weight(points, aggregator)
    found = []
    for share, row in zip(shares.T, nearest.rows.transpose(1, 0, 2), strict=True):
        alone = Sums(row[:, 4:] * aggregator.mass(nearest)[:, None], nearest.shift)
        gain = as_columns(aggregator.unbounded(alone, points.features)) - base
        found.append(np.column_stack([row[:, 1], share, row[:, 3], share[:, None] * gain]))
    return np.stack(found, axis=1)


def nearest_of(smoother: Smoother, queries: Queries, k: int) -> Rows:
    """Blocks of shape (query, neighbour, what is known of it)."""
    k = min(k, len(smoother.calibration))
    summation = Summation(smoother.calibration.rows, partial(nearest_sums, k=k, details=True))
    finish = partial(_neighbors, weighting=smoother.weighting)
    return smoother.reduce(queries, summation, finish, OPAQUE, 1 + 4 * k).values


def by_turns(stack: Callable[..., Any], P: np.ndarray, usual: np.ndarray, members: int) -> Any:
    """The stack's ``usual`` answer, and what each member changes as they are heard one by one.

    That is the mean of the first to the last and back, since a logistic stack depends on the order.
    """
    owners = np.arange(P.shape[1]) * members // P.shape[1]
    turns = range(members + 1)
    forth = [as_columns(stack(np.where(owners < turn, P, usual))) for turn in turns]
    back = [as_columns(stack(np.where(owners >= turn, P, usual))) for turn in turns]
    changes = (np.diff(forth, axis=0) - np.diff(back, axis=0)) / 2
    return np.concatenate([forth[:1], changes]).swapaxes(0, 1)


def _base_parts(
    P: Block, points: Records, embedding: Embedding, aggregator: Aggregator
) -> np.ndarray:
    """The intercept, and any members' contributions: shape (query, part, class)."""
    stack, recoding = embedding.stack, embedding.recoding
    if isinstance(aggregator, ResidualMean):
        usual = np.split(aggregator.learned[1:], 2)[0]
        parts = by_turns(aggregator.stack, points.points[:, -len(usual) :], usual, len(usual))
    elif isinstance(stack, LinearStack):
        parts = by_turns(stack, embedding.predictions(P), stack.centre, len(stack.centre))
    elif stack is not None:  # a member that knows nothing gives the classes' frequencies
        usual = aggregator.learned[recoding.places] if recoding else aggregator.learned
        members = len(stack.weights)
        parts = by_turns(stack, embedding.predictions(P), np.tile(usual, members), members)
        parts = recoding.shares(parts) if recoding else parts
    else:
        parts = _without_weight(points, aggregator)[:, None]
    if points.blank is not None:
        parts[points.blank] = 0.0
        parts[points.blank, 0] = aggregator.learned[: parts.shape[2]]
    return parts


def _labels_in(near: np.ndarray, rows: Records) -> np.ndarray:
    numbers = np.nan_to_num(near[..., NUMBER], nan=-1).astype(np.int64)
    places = pd.Index(rows.points[:, 0]).get_indexer(numbers.ravel())
    labels = rows.label[places].astype(object)
    labels[places < 0] = None
    return labels.reshape(near.shape[:2])


def _either(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(pd.isna(a), b, a)


def _numbered(numbers: np.ndarray, ids: np.ndarray) -> Records:
    return Records(numbers[:, None], label=ids)


def looked_up(near: Rows, table: Rows) -> Rows:
    """Each neighbour's ``label`` in a table whose one point is a row's number, or else None."""
    return pairwise_reduce(_labels_in, near, table, merge=_either)


def ids_of(near: Rows, calibration: CalibrationSet) -> Rows | None:
    """The user's own labels for the neighbours, if there are any."""
    if not any(segment.ids for segment in calibration.segments):
        return None
    table = calibration.rows.converted(getattr, "number").converted(_numbered, calibration.ids())
    return looked_up(near, table)


def explained_columns(answers: np.ndarray, column: int | None) -> np.ndarray:
    """For each query the wanted column of its answers, or else that of its likeliest class."""
    return as_columns(answers).argmax(axis=1) if column is None else np.full(len(answers), column)


def in_own_units(contributions: np.ndarray, offset: float) -> np.ndarray:
    """The logarithm's parts share the way from the intercept to the prediction in proportion."""
    start = contributions[:, :1]
    end = contributions.sum(axis=1, keepdims=True)
    way = unlogged(end, offset) - unlogged(start, offset)
    far = np.abs(end - start) > 1e-12
    rate = np.divide(way, end - start, np.exp(start), where=far)
    return np.hstack([unlogged(start, offset), contributions[:, 1:] * rate])


def _table(
    answers: np.ndarray,
    positions: np.ndarray,
    base: np.ndarray,
    near: np.ndarray | None,
    ids: np.ndarray | None,
    members: list[str],
    classes: np.ndarray | None,
    log_offset: float | None,
    column: int | None,
) -> pd.DataFrame:
    answers, count, chosen = as_columns(answers), len(answers), explained_columns(answers, column)
    near = np.empty((count, 0, CONTRIBUTIONS + answers.shape[1])) if near is None else near
    parts = np.concatenate([base, near[..., CONTRIBUTIONS:]], axis=1)
    parts = np.concatenate([parts, (answers - parts.sum(axis=1))[:, None]], axis=1)
    contributions = parts[np.arange(count), :, chosen]
    members, k = members[: base.shape[1] - 1], near.shape[1]
    kinds = ["intercept", *["member"] * len(members), *["neighbor"] * k, "others"]
    names = np.tile(np.array(["intercept", *members, *[""] * k, "others"], object), (count, 1))
    shares = np.full(names.shape, np.nan)
    targets = shares.astype(float if classes is None else object)
    own = slice(-k - 1, -1)
    names[:, own] = near[..., NUMBER].astype(np.int64) if ids is None else ids
    shares[:, own], targets[:, own] = near[..., SHARE], near[..., TARGET]
    shares[:, -1] = np.maximum(near[..., SHARE].any(axis=1) - near[..., SHARE].sum(axis=1), 0)
    if classes is not None:
        targets[:, own] = decode(near[..., TARGET], classes)
    if log_offset is not None:
        contributions = in_own_units(contributions, log_offset)
        targets = unlogged(targets, log_offset)
    index = pd.RangeIndex(positions[0] * len(kinds), (positions[-1] + 1) * len(kinds))
    columns = (
        np.repeat(positions, len(kinds)),
        np.tile(kinds, count),
        names,
        contributions,
        shares,
        targets,
        *([] if classes is None else [np.repeat(classes[chosen], len(kinds))]),
    )
    types = column_types(classes)
    series = (
        pd.Series(c.ravel(), index, kind) for c, kind in zip(columns, types.values(), strict=True)
    )
    return pd.DataFrame(dict(zip(types, series, strict=True)))


def column_types(classes: np.ndarray | None) -> dict[str, Any]:
    names = ("query", "part", "name", "contribution", "share", "target")
    target = float if classes is None else object
    types = dict(zip(names, (np.int64, "str", object, float, float, target), strict=True))
    return types | label_type(classes)


def label_type(classes: np.ndarray | None) -> dict[str, Any]:
    """A classifier's reasons have a column that names the class that they explain."""
    return {} if classes is None else {"label": pd.Series(classes).dtype}


def explain_by_row(
    model: Model, X: Rows, k: int, column: int | None, members: list[str], pred_X: Any = None
) -> Rows:
    """Blocks that are DataFrames. ``column`` is a class's place, or None for the likeliest."""
    smoother, queries = model.smoother, model.queries(X, pred_X)
    aggregator, near, ids = smoother.aggregator, None, None
    answers = replace(model, log_offset=None).combine(queries).values
    # Without a local correction no row is nearer than another.
    if not (isinstance(aggregator, LocalCorrection) and aggregator.gain == 0):
        near = nearest_of(smoother, queries, k)
        ids = ids_of(near, smoother.calibration)
    sizes = (near or answers).sizes
    P = queries.predictions.with_sizes(sizes)
    base = P.map(_base_parts, smoother.points(queries), smoother.embedding, aggregator, like=OPAQUE)
    table = partial(
        _table, members=members, classes=model.classes, log_offset=model.log_offset, column=column
    )
    parts = answers.positions(), base, near, ids
    return answers.with_sizes(sizes).map(table, *parts, like=OPAQUE, label="explain")
