"""The coded table as finite numbers near 1 in size, for models that know no categories."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kfc_dask.arrays.inputs import block_rows, from_memory
from kfc_dask.arrays.rows import Rows
from kfc_dask.schema.columns import Feature
from kfc_dask.schema.inference import Sample
from kfc_dask.schema.schema import Schema
from kfc_dask.state import stored

_RAREST_INDICATOR = 0.002
_FEWEST_A_CATEGORY, _MOST_CATEGORIES = 3, 1000


def _without_wild(values: np.ndarray, median: float) -> np.ndarray:
    """The values that lie within a few times the range of nearly all the others."""
    # The median is set aside, so that a column of nearly all zeros still has a range.
    others = np.append(values[values != median], median)
    if len(others) < 10:
        return values
    low = min(np.quantile(others, 0.01, method="higher"), median)
    high = max(np.quantile(others, 0.99, method="lower"), median)
    reach = 5 * (high - low)
    return values[(values >= low - reach) & (values <= high + reach)]


@stored("names", "sizes", "numbers", "indicators", "squashed")
@dataclass(frozen=True, eq=False)
class DenseEncoding:
    """Scaled numbers, and then indicators of common categories and of missing values.

    Attributes
    ----------
    names : list of str
        Of the dense columns.
    sizes : ndarray
        For each feature, its number of codes, of which the last stands for all rarer ones, or 0 if
        it is no category.
    numbers : ndarray
        Rows of (feature, median, centre, spread, least, greatest).
    indicators : ndarray
        Rows of (feature, code, centre, spread). A code of NaN marks missing values.
    squashed : bool
        The numbers' tails are drawn in by an inverse hyperbolic sine.
    """

    names: list[str]
    sizes: np.ndarray
    numbers: np.ndarray
    indicators: np.ndarray
    squashed: bool = True

    @classmethod
    def fitted(
        cls,
        coded_sample: np.ndarray,
        features: list[Feature],
        squashed: bool = True,
        only: Container[int] | None = None,
    ) -> Self:
        """Of all features, or ``only`` of those at these places."""
        sizes, numbers = np.zeros(len(features), np.int64), []
        indicators: list[tuple[float, ...]] = []
        number_names, indicator_names = [], []
        for at, (values, feature) in enumerate(zip(coded_sample.T, features, strict=True)):
            if only is not None and at not in only:
                continue
            known = values[~np.isnan(values)]
            if feature.categories:
                codes = known[known < min(feature.categories, _MOST_CATEGORIES)].astype(np.intp)
                counts = np.bincount(codes, minlength=len(feature.common))
                is_common = counts[: len(feature.common)] >= _RAREST_INDICATOR * len(values)
                shown = (
                    [0] if feature.categories == 2 else np.flatnonzero(is_common).tolist() or [0]
                )
                sizes[at] = max(int((counts >= _FEWEST_A_CATEGORY).sum()), shown[-1] + 1) + 1
                indicators += [(at, code, 0, 1) for code in shown]
                indicator_names += [f"{feature.name} = {feature.common[code]}" for code in shown]
            elif len(known):
                tame = _without_wild(known, median := float(np.median(known)))
                numbers.append((at, median, tame.mean(), tame.std() or 1.0, tame.min(), tame.max()))
                number_names.append(feature.name)
            if len(known) <= (1 - _RAREST_INDICATOR) * len(values):
                indicators.append((at, np.nan, 0, 1))
                indicator_names.append(f"{feature.name} = (missing)")
        return cls(
            number_names + indicator_names,
            sizes,
            np.array(numbers, np.float64).reshape(-1, 6),
            np.array(indicators, np.float64).reshape(-1, 4),
            squashed,
        )

    @property
    def feature_of(self) -> np.ndarray:
        """Each dense column's place among the features."""
        return np.concatenate([self.numbers[:, 0], self.indicators[:, 0]]).astype(np.intp)

    def __call__(self, coded: np.ndarray) -> np.ndarray:
        at, median, centre, spread, least, greatest = self.numbers.T
        values = coded[:, at.astype(np.intp)]
        # A trend may go on a little beyond the rows that were seen, but not without bound.
        reach = (greatest - least) / 2
        values = np.clip(
            np.where(np.isnan(values), median, values), least - reach, greatest + reach
        )
        values = (values - centre) / spread
        at, wanted, centre, spread = self.indicators.T
        at = at.astype(np.intp)
        codes = np.minimum(coded[:, at], self.sizes[at] - 1)
        marks = (codes == wanted) | np.isnan(codes) & np.isnan(wanted)
        values = 2 * np.arcsinh(values / 2) if self.squashed else values
        return np.hstack([values, (marks - centre) / spread if centre.any() else marks])


@stored("columns", "target", "encoding", "roles", "log_offset")
@dataclass(frozen=True)
class Preprocessing:
    """What ``kfc-dask fit`` keeps beside a model's schema.

    Attributes
    ----------
    columns : dict
        The kind of each feature column, by name.
    target : str
    encoding : DenseEncoding or None
        None if the model takes the coded table, or if the columns are predictions.
    roles : dict
        The columns that held the rows' ``weight``, ``groups``, ``id`` and ``time``.
    log_offset : float or None
        The model was fitted on log(target + log_offset).
    """

    columns: dict[str, str]
    target: str
    encoding: DenseEncoding | None = None
    roles: Any = None
    log_offset: float | None = None

    def fitted(self, schema: Schema, X: Rows, seed: int) -> "Preprocessing":
        """With an encoding of the raw table X, in which a linear relation stays linear."""
        sample = Sample.drawn(X, seed, X.positions())
        coded = schema.apply(from_memory(sample.X), from_memory(sample.positions)).gather(
            "sampling"
        )
        return replace(self, encoding=DenseEncoding.fitted(coded, schema.features, squashed=False))

    def apply(self, schema: Schema, X: Rows, numbers: Rows | None = None) -> Rows:
        """A raw table in the form that the model takes."""
        if schema.verbatim:
            return schema.as_given(X, numbers)
        if self.encoding is None:
            return schema.apply(X, numbers)
        X = X.limit(block_rows(width := len(self.encoding.names)))
        X = X.scheduled() if len(X.sizes) > 1 else X  # so that wide blocks do not pile up
        return schema.apply(X, numbers).map(
            self.encoding.__call__, like=np.empty((0, width)), label="encode"
        )
