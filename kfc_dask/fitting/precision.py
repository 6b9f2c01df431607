"""Whether single precision is enough for a smoother's calibration rows."""

from dataclasses import replace

import numpy as np

from kfc_dask.arrays.blocks import Records
from kfc_dask.components.aggregators import Aggregator
from kfc_dask.model.smoother import Smoother

_SAMPLE_ROWS = 1000
# The rounding of a coordinate, and of a run of summed values.
_COORDINATE_ERROR, _SUM_ERROR = 2.0**-24, 2.0**-20
# The most that they may move a weight, and an answer beside the gap between neighbours' targets.
_WEIGHT_TOLERANCE, _ANSWER_TOLERANCE = 2e-3, 1e-2


def _extremes(block: Records, aggregator: Aggregator) -> tuple[np.ndarray, np.ndarray, float]:
    largest = np.abs(aggregator.values(block.features, block.target)).max()
    return block.points.min(axis=0), block.points.max(axis=0), float(largest)


def with_safe_precision(smoother: Smoother) -> Smoother:
    """In float64 where float32 would blur rows, as it does within clusters that lie far apart."""
    weighting, rows = smoother.weighting, smoother.calibration.rows
    if weighting.dtype == "float64":
        return smoother
    lows, highs, values = zip(
        *rows.survey(_extremes, smoother.aggregator, stage="checking precision"), strict=True
    )
    rounding = _COORDINATE_ERROR * (np.max(highs, axis=0) - np.min(lows, axis=0))
    blur = weighting.matrix(rounding[None], np.zeros((1, len(rounding))))[0, 0]
    if weighting.distance.name == "sqeuclidean":
        blur = np.sqrt(blur)

    sample = replace(smoother.holdout, most=_SAMPLE_ROWS).sample(rows).gather("sampling")
    distances = weighting.matrix(sample.points, sample.points)
    np.fill_diagonal(distances, np.inf)
    gaps = np.abs(sample.target - sample.target[distances.argmin(axis=1)])
    noise = np.median(gaps[gaps > 0]) if gaps.any() else np.inf
    if blur <= _WEIGHT_TOLERANCE and _SUM_ERROR * max(values) <= _ANSWER_TOLERANCE * noise:
        return smoother
    return replace(smoother, weighting=replace(weighting, dtype="float64"))
