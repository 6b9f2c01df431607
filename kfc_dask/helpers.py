"""The steps of a fit as functions, for NumPy and Dask input alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np

from kfc_dask.arrays.inputs import as_column, as_labelled, as_table
from kfc_dask.arrays.numbers import finite_rows, largest_magnitude
from kfc_dask.arrays.pairwise import pairwise_matrix
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.weighting import Weighting
from kfc_dask.estimators.gradient import DEFAULT_POOL
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.pools import split_rows
from kfc_dask.pool.members import Pool
from kfc_dask.pool.specs import name_of, numbered, resolve_estimators
from kfc_dask.pool.training import fit_pool
from kfc_dask.smoother.embedding import scale_for
from kfc_dask.smoother.queries import Answers


@dataclass
class TrainingContext:
    """The two parts of the data given to ``fit``.

    Attributes
    ----------
    X_k, y_k : array or None
        The rows that train the base estimators; None when predictions were given.
    X_l, y_l : array
        The calibration rows.
    as_predictions : bool
        Whether ``X_l`` is the prediction matrix itself.
    pred_features : array or None
        The calibration rows' predictions, when they were given beside ``X``.
    """

    X_k: Any
    y_k: Any
    X_l: Any
    y_l: Any
    as_predictions: bool = False
    pred_features: Any = None


def fit_estimators(
    X: Any,
    y: Any,
    estimators_params: Mapping[str, Any] | None = None,
    estimators: Sequence[Any] | None = None,
    n_jobs: int | None = None,
    *,
    max_train_rows: Any = "auto",
    random_state: Any = None,
) -> list[Any]:
    """Fit base estimators in parallel, each within its row budget.

    Parameters
    ----------
    X, y : array-like, Dask collection or Zarr array
        The training rows.
    estimators_params : dict, optional
        Parameters by estimator name.
    estimators : list, optional
        Names, ``(name, params)`` pairs or objects. By default ``GradientCOBRA``'s pool.
    n_jobs : int, optional
        Fits at a time when there is no client; by default one a core.
    max_train_rows : "auto", int, dict or None, default="auto"
        The rows sampled for each estimator.
    random_state : int, RandomState or None
        Seeds the samples, and the estimators that have no seed.

    Returns
    -------
    list
        The fitted estimators, in order.
    """
    seed = draw_seed(random_state)
    specs = DEFAULT_POOL if estimators is None else estimators
    pool = resolve_estimators(specs, estimators_params, None, seed)
    return list(fit_pool(pool, max_train_rows, *as_labelled(X, y), seed, n_jobs).members.values())


def predict_estimators(
    X: Any, estimators: Sequence[Any], n_jobs: int | None = None
) -> np.ndarray | da.Array:
    """The prediction matrix of fitted estimators, one column each.

    Parameters
    ----------
    X : array-like, Dask collection or Zarr array
        The rows to predict.
    estimators : list
        Fitted estimators.
    n_jobs : int, optional
        1 predicts rows that are in memory without a scheduler. Otherwise Dask runs the blocks.

    Returns
    -------
    ndarray or dask.array.Array of shape (rows, estimators)
        Lazy for Dask and Zarr input.
    """
    if not len(estimators):
        raise ValueError("estimators must hold at least one fitted estimator.")
    rows = as_table(X)
    pool = Pool(dict(zip(numbered(list(map(name_of, estimators))), estimators, strict=True)))
    labels = [np.asarray(getattr(estimator, "classes_", [0.0]))[:1] for estimator in estimators]
    dtype = np.column_stack(labels).dtype
    P = pool.predict(rows, dtype=dtype).map(np.asarray, dtype)
    with dask.config.set({"scheduler": "synchronous"} if n_jobs == 1 and rows.eager else {}):
        return Answers.of(P).delivered(lazy=not rows.eager)


def resolve_training_context(
    X: Any,
    y: Any,
    *,
    X_l: Any = None,
    y_l: Any = None,
    pred_features: Any = None,
    as_predictions: bool = False,
    split_ratio: float = 0.5,
    overlap: float = 0.0,
    random_state: Any = None,
) -> TrainingContext:
    """Divide rows into a training and a calibration part, as ``fit`` does with the same seed.

    Parameters
    ----------
    X, y, X_l, y_l, pred_features, as_predictions, split_ratio, overlap
        As for ``fit``.
    random_state : int, RandomState or None
        Seeds the shuffle.

    Returns
    -------
    TrainingContext
        With Dask arrays for Dask and Zarr input.
    """
    tables = FitData(X, y, X_l, y_l, split_ratio, overlap, pred_features, as_predictions).opened()
    split = split_rows(tables, draw_seed(random_state))
    X_k, y_k, X_l = split.views(tables)
    P = None if as_predictions else tables.view(split.calibration.P)
    return TrainingContext(X_k, y_k, X_l, tables.view(split.calibration.y), as_predictions, P)


def compute_normalization_constant(
    y: Any, norm_constant: float | None = None, scale_factor: float = 30.0, M: int = 1
) -> float:
    """The scale c = s / ((max|y| + 1e-12) M) of a space.

    Parameters
    ----------
    y : array-like, Dask collection or Zarr array
        The values whose largest magnitude sets the scale: one column or several.
    norm_constant : float, optional
        Replaces ``scale_factor`` as s.
    scale_factor : float, default=30.0
        The usual s.
    M : int, default=1
        The number of base estimators.

    Returns
    -------
    float
    """
    rows = as_table(y, "y") if np.ndim(y) == 2 else as_column(y)
    return scale_for(largest_magnitude(rows, "y"), norm_constant, scale_factor, M)


def pairwise_distances(
    A: Any,
    B: Any = None,
    distance: Any = "euclidean",
    distance_params: Mapping[str, Any] | None = None,
    *,
    chunks: Any = "auto",
    **params: Any,
) -> np.ndarray | da.Array:
    """The distance from every row of ``A`` to every row of ``B``.

    Parameters
    ----------
    A, B : array-like, Dask collection or Zarr array
        Tables of equal width. ``B`` is ``A`` by default.
    distance : str or callable, default="euclidean"
        A distance's name, or ``function(A, B)``.
    distance_params : dict, optional
        The distance's parameters; they may also be given as keywords.
    chunks : "auto", int or pair, default="auto"
        The shape of a block.

    Returns
    -------
    ndarray or dask.array.Array of shape (len(A), len(B))
        Lazy if either input is a Dask collection or a Zarr array.
    """
    measure = resolve_distance(distance, {**(distance_params or {}), **params})
    first = finite_rows(as_table(A, "A"), "A")
    second = first if B is None else finite_rows(as_table(B, "B"), "B")
    if first.width != second.width:
        raise ValueError(f"A has {first.width} columns and B has {second.width}.")
    measure.check_width(first.width)
    block = Weighting(measure, resolve_kernel("rbf")).matrix
    matrix = pairwise_matrix(block, first, second, chunks, "distance")
    return matrix.compute() if first.eager and second.eager else matrix
