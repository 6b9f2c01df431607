"""From the user's table to the rows that an Auto fit works on, and what is known of them."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records, concatenate
from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset
from kfc_dask.auto.model import Exposure
from kfc_dask.auto.settings import Settings
from kfc_dask.components.objectives import Objective
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.pool.bagging import CodedTable
from kfc_dask.schema.columns import Feature
from kfc_dask.schema.schema import Schema

_SAMPLE_ROWS, _SAMPLE_CELLS = 100_000, 4_000_000
# A member's rows may fill this share of a worker's memory, or else this many bytes.
_MEMBER_SHARE, _MEMBER_BYTES = 0.45, 8e9
_FEWEST_IDENTIFIED = 30


def fitted_schema(settings: Settings, tables: Tables) -> tuple[Schema, Exposure | None]:
    whole, name = tables.whole, settings.exposure
    schema = tables.schema or Schema.fitted(
        whole.X, columns=settings.columns, ordered=settings.ordered, seed=settings.seed, y=whole.y
    )
    if name is None:
        return schema, None
    schema, feature = schema.with_required_number(name)
    return schema, Exposure(feature, schema.features[feature].name)


def _rates(y: np.ndarray, exposures: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    if (impossible := (exposures == 0) & (y != 0)).any():
        row = impossible.argmax()
        raise ValueError(f"Row {numbers[row]} has the target {y[row]:g} with an exposure of zero.")
    return y / np.where(exposures > 0, exposures, 1.0)


def with_mean_of(exposure: Exposure, part: Part) -> Exposure:
    exposures = part.X.map(exposure.of, part.numbers, like=np.empty(0))
    total = sum(exposures.per_block(np.sum, stage="checking the exposure"))
    return replace(exposure, unit=float(total / len(exposures)) or 1.0)


def per_exposure(part: Part, objective: Objective, exposure: Exposure | None) -> Part:
    """A part with coded X and y, as the steps take it. Rows of no exposure are absent."""
    part = replace(part, y=part.y.map(objective.checked, part.numbers))
    if exposure is None:
        return part
    exposures = part.X.map(exposure.of, part.numbers, like=np.empty(0))
    weights = exposures.map(np.divide, exposure.unit)
    weights = weights if part.weights is None else weights.map(np.multiply, part.weights)
    part = replace(part, y=part.y.map(_rates, exposures, part.numbers), weights=weights)
    present = Subset.where(part.y.map(_is_exposed, exposures, like=np.empty(0, bool)))
    if not sum(present.counts):
        raise ValueError(f"The exposure {exposure.name!r} is zero in every row.")
    return part.subset(present)


def _is_exposed(rates: np.ndarray, exposures: np.ndarray) -> np.ndarray:
    return exposures > 0


def _first_ranks(rows: Records, count: int) -> Records:
    return rows.taken(np.flatnonzero(rows.key < count))


def _rising(features: list[Feature], sample: np.ndarray) -> list[int]:
    """The numbers and times that rise with the order of the rows, finest first."""
    frame = pd.DataFrame(sample[:: len(sample) // 2000 + 1])
    with np.errstate(all="ignore"):
        rising = frame.rank().corrwith(frame.index.to_series()) > 0.99
    places = [at for at, feature in enumerate(features) if rising[at] and not feature.categories]
    return sorted(places, key=lambda at: (features[at].kind != "time", -features[at].distinct))


def _is_identifier(feature: Feature, values: np.ndarray, y: np.ndarray) -> bool:
    """Whether the rows of one value have like targets, and those of the next value do not.

    That tells a customer's number from a floor area, though both are whole numbers.
    """
    if not feature.whole or feature.kind == "time" or feature.distinct < _FEWEST_IDENTIFIED:
        return False
    codes = np.unique(values, return_inverse=True)[1]
    # Each value's mean target in standard errors, whose squares average one by chance.
    scores = np.clip(np.bincount(codes, y) / np.sqrt(np.bincount(codes)), -5, 5)
    excess = np.mean(scores**2) - 1
    if excess <= 3 * np.std(scores**2) / np.sqrt(len(scores)) or len(scores) < 2:
        return False
    return bool(feature.categories or np.mean(scores[1:] * scores[:-1]) < excess / 2)


def _identifiers(features: list[Feature], usable: list[int], sample: Records) -> tuple[int, ...]:
    ranks = pd.Series(sample.target).rank().to_numpy()
    y = (ranks - ranks.mean()) / (ranks.std() or 1.0)
    return tuple(at for at in usable if _is_identifier(features[at], sample.points[:, at], y))


def coded_table(
    rows: Rows, features: list[Feature], exposure: Exposure | None, outputs: int, ordered: bool
) -> CodedTable:
    """From the rows of a training table."""
    count = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // rows.width, 1000))
    sample = concatenate(*rows.per_block(_first_ranks, count, stage="sampling"))
    usable = [at for at in range(len(features)) if not exposure or at != exposure.feature]
    if not usable:
        raise ValueError("X needs a column to learn from beside the exposure.")
    times = [at for at in _rising(features, sample.points) if at in usable] if ordered else []
    workers = Workers.current()
    memory = min(_MEMBER_SHARE * workers.bytes_each / workers.threads_each, _MEMBER_BYTES)
    identifiers = _identifiers(features, [at for at in usable if at not in times], sample)
    return CodedTable(
        features, usable, times, len(rows), sample.points, outputs, memory, identifiers
    )


def warn_if_sorted_by_date(features: list[Feature], split: Any) -> None:
    dates = [each.column for each in features if each.kind == "time" and each.is_sorted]
    if dates and split is None:
        warnings.warn(
            f"The rows are sorted by {dates[0]!r}. To forecast later rows, pass split='ordered' "
            f"(--time {dates[0]}): otherwise the model learns to fill in between known times, and "
            "its scores and intervals are too good for the future. split='shuffle' says that "
            "filling in is what you want.",
            stacklevel=2,
        )
