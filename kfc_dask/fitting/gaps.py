"""``missing="impute"`` in a fit: imputing missing predictions, and dropping rows with none."""

from dataclasses import replace

import numpy as np

from kfc_dask.arrays.numbers import column_labels
from kfc_dask.arrays.rows import Rows
from kfc_dask.arrays.sampling import Subset, sample_of
from kfc_dask.fitting.calibrating import Calibrating
from kfc_dask.fitting.data import Part, Tables
from kfc_dask.fitting.recipe import Recipe
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.model.imputers import Imputer, LinearImputer, VoteImputer, is_blank

_SAMPLE_CELLS = 200_000


def learned_imputer(P: Rows, labels: list[str], recipe: Recipe) -> Imputer:
    size = max(_SAMPLE_CELLS // P.width, 20 * P.width)
    sample = sample_of(P, size, recipe.seed, "gaps").gather("sampling")
    if recipe.classifier and not recipe.pool.soft:
        return VoteImputer.fitted(sample, labels)
    return LinearImputer.fitted(sample, labels)


def filled(P: Rows, imputer: Imputer) -> tuple[Rows, Subset]:
    """P with its missing values imputed, and the rows that had at least one prediction."""
    present = Subset.where(P.map(is_blank).map(np.logical_not))
    if not sum(present.counts):
        raise ValueError("No row has any prediction: there is nothing to impute from.")
    return P.map(imputer.__call__, like=imputer(P.like), label="impute"), present


def filled_part(part: Part, as_predictions: bool, imputer: Imputer) -> Part:
    """The part with its given predictions imputed, and without the rows that had none."""
    assert part.P is not None
    P, present = filled(part.P, imputer)
    return replace(part, X=P if as_predictions else part.X, P=P).subset(present)


def given_gaps_filled(tables: Tables, recipe: Recipe) -> tuple[Tables, Imputer | None]:
    """Impute the predictions that the user gave. Without any, the tables stay as they are."""
    if not recipe.imputes or (P := tables.whole.P) is None:
        return tables, None
    imputer = learned_imputer(
        P, column_labels(P, "X" if tables.as_predictions else "pred_features"), recipe
    )
    return replace(tables, whole=filled_part(tables.whole, tables.as_predictions, imputer)), imputer


def members_gaps_filled(
    data: Calibrating, recipe: Recipe, scratch: Scratch
) -> tuple[Calibrating, Subset, Imputer]:
    """Impute the pool's own predictions. Also returns the rows that are kept, and the imputer."""
    assert data.pool is not None
    P = scratch.keep_like(data.P, data.part.X, "predicting")
    imputer = learned_imputer(P, data.pool.labels, recipe)
    P, present = filled(P, imputer)
    return replace(data, P=P).subset(present), present, imputer
