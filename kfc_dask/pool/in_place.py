"""Members that learn from the blocks where they lie, with no sample gathered for them."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client
from distributed.comm import get_address_host
from pandas.api.types import union_categoricals
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import has_fit_parameter

from kfc_dask.arrays.blocks import Block, SparseRows, for_estimators, take
from kfc_dask.arrays.execute import Configured, active_client, one_thread
from kfc_dask.arrays.progress import Steps
from kfc_dask.arrays.rows import Rows, chain
from kfc_dask.arrays.sampling import sample_of
from kfc_dask.io.store.checkpoints import Stage, staged
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.pool.specs import classifies, settings_by_name


def import_lightgbm() -> ModuleType:
    """LightGBM, whose wheels need an OpenMP library that they do not bring."""
    try:
        import lightgbm  # slow to import
    except OSError as error:
        raise ImportError(
            f"LightGBM could not load its library: {error}\nIt needs OpenMP. Install that with "
            "`apt-get install libgomp1` on Debian or Ubuntu, `dnf install libgomp` on Fedora or "
            "Red Hat, or `brew install libomp` on macOS."
        ) from error
    return lightgbm


def _library(estimator: Any) -> str | None:
    modules = (kind.__module__.split(".")[:2] for kind in type(estimator).__mro__)
    return next((m[0] for m in modules if m in (["lightgbm", "dask"], ["xgboost", "dask"])), None)


def is_dask_booster(estimator: Any) -> bool:
    return _library(estimator) is not None


def _empty(block: pd.DataFrame) -> pd.DataFrame:
    return block.iloc[:0]


def _with_categories(block: pd.DataFrame, categories: dict[Any, pd.Index]) -> pd.DataFrame:
    block = block.copy(deep=False)
    for name, values in categories.items():
        block[name] = block[name].cat.set_categories(values)
    return block


def _with_shared_categories(X: Rows) -> Rows:
    """Workers exchange the codes of categories, which must then mean the same in every block."""
    if (names := X.like.select_dtypes("category").columns).empty:
        return X
    blocks = X.per_block(_empty, stage="listing categories")
    categories = {
        name: union_categoricals([block[name] for block in blocks], ignore_order=True).categories
        for name in names
    }
    return X.map(_with_categories, categories, like=_with_categories(X.like, categories))


def _padded_rows(X: Block, absent: np.ndarray) -> Block:
    return take(X, np.append(np.arange(len(X)), np.zeros(len(absent), int)))


def _padded_weights(weights: np.ndarray, absent: np.ndarray) -> np.ndarray:
    return np.append(weights, np.zeros(len(absent)))


def _padded(block: Block, y: np.ndarray, classes: np.ndarray, pad: Callable[..., Block]) -> Block:
    return pad(block, np.setdiff1d(classes, y))


def _class_weighted(
    y: np.ndarray, weights: np.ndarray | None, classes: np.ndarray, class_weights: np.ndarray
) -> np.ndarray:
    return class_weights[np.searchsorted(classes, y)] * (1.0 if weights is None else weights)


def _with_every_class(
    estimator: Any, X: Rows, y: Rows, weights: Rows | None
) -> tuple[Rows, Rows, Rows]:
    """X, y and weights, in which each block has a row of no weight for each class that it lacks.

    Each of LightGBM's workers numbers and weighs the classes that it holds, so the workers agree
    only if all hold every class, and the class weights have moved from the estimator to the rows.
    """
    found = y.per_block(np.unique_counts, stage="counting classes")
    classes, places = np.unique_inverse(np.concatenate([block.values for block in found]))
    counts = np.bincount(places, np.concatenate([block.counts for block in found]))
    class_weights = compute_class_weight(
        estimator.class_weight, classes=classes, y=classes, sample_weight=counts
    )
    estimator.set_params(class_weight=None)
    weights = y.map(_class_weighted, weights, classes, class_weights, like=np.empty(0))
    sizes = [int(block.counts.sum()) + len(classes) - len(block.values) for block in found]
    return (
        X.map(_padded, y, classes, _padded_rows, sizes=sizes),
        y.map(_padded, y, classes, np.append, sizes=sizes),
        weights.map(_padded, y, classes, _padded_weights, sizes=sizes),
    )


def _collection(X: Rows) -> Any:
    if isinstance(X.like, SparseRows):
        raise TypeError("A Dask booster takes no sparse matrix here: use its plain estimator.")
    if not isinstance(X.like, pd.DataFrame):
        return X.to_dask()
    import dask.dataframe as dd  # slow to import

    X = _with_shared_categories(X)
    return dd.from_delayed(list(X.array().to_delayed()), meta=X.like, verify_meta=False)


def _fit_lightgbm(estimator: Any, client: Client, *rows: Any, **given: Any) -> Any:
    # It warns of n_jobs even where that was left unset.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Parameter n_jobs will be ignored")
        return estimator.fit(*rows, **given).to_local()


def _fit_xgboost(estimator: Any, client: Client, *rows: Any, **given: Any) -> Any:
    import xgboost

    # Its tracker would listen on the machine's own address, even for a cluster on loopback.
    host = get_address_host(client.scheduler.address)
    if estimator.coll_cfg is None and host == "127.0.0.1":
        estimator.coll_cfg = xgboost.collective.Config(tracker_host_ip=host)
    estimator.fit(*rows, **given)
    kind = xgboost.XGBClassifier if is_classifier(estimator) else xgboost.XGBRegressor
    plain = kind(**{k: v for k, v in estimator.get_params().items() if k != "coll_cfg"})
    plain.load_model(estimator.get_booster().save_raw())
    return plain


def trained_on_cluster(estimator: Any, X: Rows, y: Rows, weights: Rows | None) -> Any:
    """The fitted booster as its library's plain estimator, which needs no cluster."""
    if (client := active_client()) is None:
        raise ValueError(
            f"{type(estimator).__name__} trains on a cluster, and there is none: fit within "
            "kfc_dask.connect() or a distributed.Client."
        )
    # A worker without a block would take no part.
    X = X.limit(-(-len(X) // len(client.nthreads() or [0]))).scheduled()
    y = y.with_sizes(X.sizes)
    weights = weights and weights.with_sizes(X.sizes)
    if _library(estimator) == "lightgbm" and is_classifier(estimator):
        X, y, weights = _with_every_class(estimator, X, y, weights)
    given = {} if weights is None else {"sample_weight": weights.to_dask()}
    fit = _fit_lightgbm if _library(estimator) == "lightgbm" else _fit_xgboost
    return fit(estimator, client, _collection(X), y.to_dask(), **given)


# A step takes pieces from all over the table, so that sorted rows teach as shuffled ones do.
_STEP_CELLS, _PIECES_A_STEP = 2_000_000, 32
# An iterative learner passes over a smaller table until it has seen this many rows.
_ROWS_TO_SEE = 1_000_000


def can_stream(estimator: Any) -> bool:
    """scikit-learn's ``partial_fit`` refuses the settings that need all rows at once."""
    balanced = getattr(estimator, "class_weight", None) == "balanced"
    stops_early = getattr(estimator, "early_stopping", False)
    return hasattr(estimator, "partial_fit") and not (balanced or stops_early)


@dataclass(frozen=True)
class _Step:
    """Some passes of ``partial_fit`` over one batch of rows."""

    estimator: Any
    classes: np.ndarray | None
    seed: int
    passes: int


def _partial_fit(X: Block, y: np.ndarray, weights: np.ndarray | None, step: _Step) -> Any:
    # A task that Dask runs again must start from the same state.
    estimator = deepcopy(step.estimator)
    rng = np.random.default_rng(step.seed)
    for _ in range(step.passes):
        order = rng.permutation(len(y))
        given = {} if step.classes is None else {"classes": step.classes}
        if weights is not None:
            given["sample_weight"] = weights[order]
        with one_thread():
            estimator.partial_fit(for_estimators(take(X, order)), y[order], **given)
    return estimator


def _run_step(step: _Step, columns: list[Any], starts: np.ndarray, piece: int) -> Any:
    """The estimator after a step on the pieces of X, y and the weights that begin at ``starts``."""
    X, y, weights = (
        rows and chain([rows.window(at, min(at + piece, len(rows))) for at in starts.tolist()])
        for rows in columns
    )
    return X.recut(len(X)).per_block(Configured(_partial_fit), y, weights, step, stage="fitting")[0]


def streamed(
    estimator: Any, X: Rows, y: Rows, weights: Rows | None, classes: np.ndarray | None, seed: int
) -> Any:
    """The estimator after it has seen every row. The steps depend on the seed, not the blocks."""
    piece = max(_STEP_CELLS // (X.cells * _PIECES_A_STEP), 1)
    starts = np.arange(0, len(X), piece)
    rng = np.random.default_rng(seed)
    steps = -(-len(starts) // _PIECES_A_STEP)
    passes = min(-(-_ROWS_TO_SEE // len(X)), getattr(estimator, "max_iter", None) or 1)
    outer, inner = (1, passes) if steps == 1 else (passes, 1)
    weights = weights if has_fit_parameter(estimator, "sample_weight") else None
    with Scratch() as scratch:
        columns = [
            rows and scratch.keep(rows.recut(piece).scheduled(), "reading the training rows")
            for rows in (X, y, weights)
        ]
        with Steps("fitting on all rows", outer * steps) as progress:
            for _ in range(outer):
                order = rng.permutation(starts)
                for number in range(steps):
                    step = _Step(estimator, classes, seed=int(rng.integers(2**31)), passes=inner)
                    work = partial(_run_step, step, columns, np.sort(order[number::steps]), piece)
                    estimator = Stage.next("step").result(work)
                    progress.advance()
    return estimator


def learning_in_place(estimators: Mapping[str, Any], max_train_rows: Any, lazy: bool) -> set[str]:
    """The names of the members that learn with no gathered sample.

    Rows in memory are in one place already, and ``fit`` learns more from them than ``partial_fit``.
    """
    given = settings_by_name(estimators, max_train_rows)
    return {
        name
        for name, estimator in estimators.items()
        if is_dask_booster(estimator) or (lazy and given[name] is None and can_stream(estimator))
    }


@staged("member in place")
def fit_in_place(
    name: str, estimator: Any, budget: int, X: Rows, y: Rows, weights: Rows | None, seed: int
) -> tuple[Any, int]:
    """The fitted member, and the rows that it saw."""
    X, y = (sample_of(rows, budget, seed, "training") for rows in (X, y))
    weights = weights and sample_of(weights, budget, seed, "training")
    estimator, classes = clone(estimator, safe=False), None
    if classifies(estimator):
        classes = np.unique(np.concatenate(y.per_block(np.unique, stage="checking y")))
        if len(classes) == 1:
            return DummyClassifier().fit([[0]], classes), len(X)
    try:
        if is_dask_booster(estimator):
            return trained_on_cluster(estimator, X, y, weights), len(X)
        return streamed(estimator, X, y, weights, classes, seed), len(X)
    except Exception as error:
        error.add_note(f"Raised while fitting the base estimator {name!r} on {len(X):,} rows.")
        raise
