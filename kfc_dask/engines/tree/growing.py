"""Growing the tree: cut space into cells by a sample, move each row to its cell, and sort those."""

import operator
import tempfile
import weakref
from functools import partial
from typing import Any

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.execute import is_remote
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.arrays.shuffling import shuffled
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.distances import EUCLIDEAN
from kfc_dask.engines.tree.cells import Frame, Top, cell_rows, homes_of
from kfc_dask.engines.tree.engine import TreeEngine, TreeWalks
from kfc_dask.engines.tree.partition import planes_of
from kfc_dask.io.store.checkpoints import staged
from kfc_dask.io.store.scratch import checkpointed, is_small, kept, written

_SAMPLE_ROWS, _SAMPLED_A_CELL = 10_000, 200
# The share of a first tree, which serves to tune, in tolerances.
_TUNING_SHARE = 3.0
_STAGE = "growing the tree"


def _cell_count(rows: Rows) -> int:
    return -(-len(rows) // cell_rows(rows.width))


@staged("sampling for the tree")
def tree_sample(rows: Rows, seed: int) -> Records:
    count = max(_SAMPLE_ROWS, _SAMPLED_A_CELL * _cell_count(rows))
    return sample_of(rows, count, seed, "folds").gather("sampling")


def _unit_and_span(sample: Records, classifier: bool) -> tuple[float, float]:
    """A typical error, and the range of what is averaged."""
    if classifier:
        return 0.5, 1.0
    points, y = sample.points - sample.points.mean(axis=0), sample.target - sample.target.mean()
    stacked = sample.base is not None
    errors = y - (sample.base[:, 0] if stacked else points @ np.linalg.lstsq(points, y)[0])
    return max(float(errors.std()), 1e-9 * np.ptp(y), 1e-300), float(
        np.ptp(errors if stacked else y)
    )


def planned(sample: Records, weighting: Weighting, tolerance: float, classifier: bool) -> TreeWalks:
    metric = weighting.metric(sample.shape[1])
    scales = np.array([metric.first, metric.second][: len(weighting.scales)])
    frame = Frame.of(
        sample.points, metric.split, (scales ** (1 if metric.code == EUCLIDEAN else 0.5)).tolist()
    )
    unit, span = _unit_and_span(sample, classifier)
    return TreeWalks(frame, unit, span, tolerance, _TUNING_SHARE * tolerance)


@staged("cutting the cells")
def _top(rows: Rows, sample: Records, frame: Frame) -> Top:
    places = frame.stretched(frame.turned(sample.points))
    planes = planes_of(places, sample.number, _cell_count(rows))
    return rows.map(Top.of, frame, planes, like=OPAQUE).total(operator.add, _STAGE)


def _ordered(rows: Rows, frame: Frame, top: Top) -> Rows:
    if rows.eager:
        whole = rows.gather()
        order = np.argsort(homes_of(frame, top.planes, whole), kind="stable")
        cells = (whole.taken(some) for some in np.split(order, top.counts.cumsum()[:-1]))
        return from_memory(concatenate(*map(frame.in_tree_order, cells)), "tree")
    if len(top.counts) == 1:
        return rows.recut(len(rows)).map(frame.in_tree_order)
    homes = rows.map(partial(homes_of, frame, top.planes), like=np.empty(0, np.int32))
    return shuffled(rows, homes, top.counts.tolist()).map(frame.in_tree_order)


def grown(rows: Rows, sample: Records, walks: TreeWalks, store: Any) -> TreeEngine:
    """Tasks read single cells, so a large tree lies in ``store``, or else in a temporary folder."""
    temporary = store is None and not (rows.eager or is_small(rows))
    if temporary and is_remote():  # other machines cannot see this one's temporary folder
        return TreeEngine(walks)
    frame = walks.frame
    top = _top(rows, sample, frame)
    ordered = _ordered(rows, frame, top)
    if temporary:
        table = written(checkpointed(ordered, _STAGE), tempfile.gettempdir(), _STAGE)
        weakref.finalize(table, table.where.remove)
        ordered = table.rows()
    elif store is not None or not ordered.eager:
        ordered = kept(ordered, store, _STAGE)
    return TreeEngine(walks, top, ordered)
