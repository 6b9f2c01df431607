"""The steps of a fit as functions, for NumPy and Dask input alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.blocked.budgets import row_budgets
from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.graph import share
from kfc_dask.blocked.inputs import as_column, as_labelled, as_table
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.matrices import matrix_job
from kfc_dask.blocked.numbers import as_finite, column_labels, largest_magnitude
from kfc_dask.blocked.plan import Workload, choose_chunks
from kfc_dask.blocked.pool import Pool, apply_pool
from kfc_dask.blocked.rows import Rows
from kfc_dask.blocked.sampling import draw_seed
from kfc_dask.blocked.specs import name_of, numbered, resolve_estimators
from kfc_dask.blocked.training import fit_pool
from kfc_dask.cobra.context import TrainingContext, divide_rows
from kfc_dask.cobra.gradient import GradientCOBRA
from kfc_dask.cobra.spaces import scale_for
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.weighting import Weighting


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
    specs = GradientCOBRA._default_pool if estimators is None else estimators
    pool = resolve_estimators(specs, estimators_params, None, seed)
    X, y = as_labelled(X, y)
    budgets = row_budgets(pool, max_train_rows, len(X), X.width)
    return list(fit_pool(pool, budgets, X, y, seed, n_jobs)[0].values())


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
    like = np.column_stack(labels)[:0]
    work = Workload(len(rows), 1, len(estimators), 0, rows.width, len(estimators))
    rows = rows.limit(choose_chunks(work, "auto", "auto").query)
    P = rows.map(apply_pool, share(pool, "estimators"), like=like).map(np.asarray, like.dtype)
    return Job.of(P, small=work.is_small or n_jobs == 1).result("predictions")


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
    seed = draw_seed(random_state)
    given = (X, y, X_l, y_l, split_ratio, overlap, pred_features, as_predictions)
    return divide_rows(*given, seed=seed).context()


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


def _points(data: Any, name: str) -> Rows:
    rows = as_table(data, name)
    like = np.empty((0, rows.width))
    return rows.map(as_finite, rows.positions(), column_labels(rows, name), like=like)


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
    first = _points(A, "A")
    second = first if B is None else _points(B, "B")
    if first.width != second.width:
        raise ValueError(f"A has {first.width} columns and B has {second.width}.")
    job = matrix_job(first, second, Weighting(measure, resolve_kernel("rbf")), False, chunks)
    if not (first.local and second.local):
        return job.to_dask("distances")
    blocks, across = compute(job.blocks(), "distances"), len(job.columns)
    return np.block([blocks[i : i + across] for i in range(0, len(blocks), across)])
