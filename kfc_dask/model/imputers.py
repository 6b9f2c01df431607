"""A gap among a row's predictions, estimated from the row's other members."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.numbers import as_numbers
from kfc_dask.components.weighting import spans
from kfc_dask.state import stored

_ROUNDS = 20
# Keeps members that are exact copies of each other solvable.
_RIDGE = 1e-6
_CELLS_AT_ONCE = 2_000_000


def is_blank(block: Block) -> np.ndarray:
    """The rows that have no prediction at all."""
    return np.asarray(np.all(pd.isna(block), axis=1))


def _like(block: Block, values: np.ndarray) -> Block:
    framed = isinstance(block, pd.DataFrame)
    return pd.DataFrame(values, block.index, block.columns) if framed else values


@stored("labels", "means", "spreads", "precision")
@dataclass(frozen=True, eq=False)
class LinearImputer:
    """The best linear estimate. ``precision`` is the inverse of the members' correlations."""

    labels: list[str]
    means: np.ndarray
    spreads: np.ndarray
    precision: np.ndarray

    @classmethod
    def fitted(cls, sample: Block, labels: list[str]) -> Self:
        """By expectation maximisation, which needs no complete row."""
        P = as_numbers(sample, labels)
        P = np.where(np.isfinite(P), P, np.nan)
        gaps = np.isnan(P := P[~is_blank(P)])
        if (absent := gaps.all(axis=0)).any():
            raise ValueError(
                f"Found only gaps in {labels[absent.argmax()]}: nothing to impute from."
            )
        means, spreads = np.nanmean(P, axis=0), np.nanstd(P, axis=0)
        z = (P - means) / (spreads := np.where(spreads > 0, spreads, 1.0))
        z, doubt = np.where(gaps, np.nanmean(z, axis=1, keepdims=True), z), 0.0
        found = cls(labels, means, spreads, np.eye(len(labels)))
        for _ in range(_ROUNDS if gaps.any() else 1):
            centre = z.mean(axis=0)
            z -= centre
            covariance = (z.T @ z + doubt) / len(z) + _RIDGE * np.eye(len(labels))
            precision = np.linalg.inv(covariance)
            found = replace(found, means=found.means + centre * spreads, precision=precision)
            z, doubt = found._filled(z, gaps)
        return found

    def _filled(self, z: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, Any]:
        """The standardised rows, and the estimates' covariances summed over them."""
        z = np.where(gaps, 0.0, z)
        doubt = np.zeros(self.precision.size)
        counts = gaps.sum(axis=1)
        for count in np.unique(counts[counts > 0]):
            rows = np.flatnonzero(counts == count)
            for some in spans(len(rows), max(_CELLS_AT_ONCE // (count * z.shape[1]), 1)):
                at = rows[some]
                places = np.nonzero(gaps[rows[some]])[1].reshape(-1, count)
                cells = places[:, :, None] * z.shape[1] + places[:, None, :]
                covariances = np.linalg.inv(self.precision.ravel()[cells])
                pull = np.take_along_axis(z[at] @ self.precision, places, 1)
                z[at[:, None], places] = -np.einsum("rij,rj->ri", covariances, pull)
                doubt += np.bincount(cells.ravel(), covariances.ravel(), doubt.size)
        return z, doubt.reshape(self.precision.shape)

    @property
    def variance(self) -> float:
        """How much a member's predictions vary: what is unknown of a blank row."""
        return float(np.mean(self.spreads**2))

    def __call__(self, block: Block) -> Block:
        P = as_numbers(block, self.labels)
        z = np.where(np.isfinite(P), (P - self.means) / self.spreads, 0.0)
        estimates = self.means + self.spreads * self._filled(z, np.isnan(P))[0]
        return _like(block, np.where(np.isnan(P), estimates, P))


@stored("usual")
@dataclass(frozen=True, eq=False)
class VoteImputer:
    """The label that most of the row's members give, the first of equals; ``usual`` for none."""

    usual: Any

    @classmethod
    def fitted(cls, sample: Block, labels: list[str]) -> Self:
        present = pd.Series(np.asarray(sample).ravel()).dropna()
        if present.empty:
            raise ValueError(f"Found only gaps in {labels[0]}: nothing to impute from.")
        return cls(present.tolist()[0])

    def __call__(self, block: Block) -> Block:
        framed = isinstance(block, pd.DataFrame)
        numeric = framed and all(dtype.kind in "fiu" for dtype in block.dtypes)
        values = block.to_numpy(float, na_value=np.nan) if numeric else np.asarray(block)
        codes = pd.factorize(values.ravel())[0].reshape(values.shape)
        votes = sum((codes == column[:, None]) & (codes >= 0) for column in codes.T)
        winners = np.take_along_axis(values, np.argmax(votes, axis=1)[:, None], 1)
        if (blank := (codes < 0).all(axis=1)).any():
            winners[blank] = self.usual
        return _like(block, np.where(codes < 0, winners, values))


Imputer = LinearImputer | VoteImputer
