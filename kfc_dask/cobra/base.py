"""The one fit of the COBRA estimators, which choose only spaces and values."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kfc_dask.blocked.budgets import row_budgets
from kfc_dask.blocked.calibration import (
    EXTRA_COLUMNS,
    POINT,
    TARGET,
    Calibration,
    Table,
    fold_statistics,
    hold,
    rows_of,
)
from kfc_dask.blocked.cross_fitting import out_of_fold
from kfc_dask.blocked.descent import descend
from kfc_dask.blocked.execute import compute
from kfc_dask.blocked.folds import assign_folds
from kfc_dask.blocked.graph import Lazy, share
from kfc_dask.blocked.numbers import column_labels
from kfc_dask.blocked.pool import Pool, pickled_size
from kfc_dask.blocked.rows import Block, Rows
from kfc_dask.blocked.sampling import Subset, draw_seed
from kfc_dask.blocked.scoring import Scorer
from kfc_dask.blocked.search import Search, search_bandwidth, tied
from kfc_dask.blocked.specs import resolve_estimators
from kfc_dask.blocked.training import fit_pool
from kfc_dask.blocked.validation import Validation, validation_rows
from kfc_dask.cobra.context import Division, Part, divide_rows
from kfc_dask.cobra.explaining import ExplainingCOBRA
from kfc_dask.cobra.settings import check_candidates, check_settings
from kfc_dask.cobra.spaces import Embedding
from kfc_dask.components.aggregators import Aggregator, resolve_aggregator
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.losses import Loss, resolve_loss
from kfc_dask.components.optimizers import resolve_optimizer
from kfc_dask.components.weighting import Weighting, suits_float32
from kfc_dask.store.arrays import StoredTable
from kfc_dask.store.fingerprints import table_moments
from kfc_dask.store.locations import Location

Candidates: TypeAlias = dict[str, np.ndarray | None]


def _calibration_block(
    X: Block, P: Block | None, pool: Any, embedding: Embedding, *columns: np.ndarray
) -> np.ndarray:
    return np.column_stack([embedding(X, P, pool), *columns])


class BaseCOBRA(ExplainingCOBRA):
    """Predictions, then distance, kernel and aggregation."""

    _default_pool: ClassVar[list[str]]
    _aggregators: ClassVar[Mapping[str, Callable[..., Aggregator]]]
    _losses: ClassVar[Mapping[str, Callable[..., Loss]]]

    # What the estimators choose.

    def _learn_targets(self, division: Division) -> Rows:
        """Check all targets, note what the model needs of them, and give the calibration part's."""
        raise NotImplementedError

    def _learn_embedding(self, division: Division, labels: list[str]) -> Embedding:
        """The space, given what messages call the columns of P."""
        raise NotImplementedError

    def _distance_name(self) -> Any:
        return self.distance

    def _candidates(self) -> Candidates:
        """Each tuned parameter's list of candidates, or None to let the data place them."""
        return {"bandwidth": check_candidates("bandwidth_list", self.bandwidth_list)}

    def _summarise(self) -> None:
        """Prepare what stands in for the calibration table in pairwise work."""

    def _search_grid(self, scorer: Scorer, candidates: Candidates, max_steps: int) -> Search:
        return search_bandwidth(scorer, candidates["bandwidth"], max_steps)

    def _finish_fit(self) -> None:
        """Set the estimator's own attributes."""

    # Fitting.

    def fit(
        self,
        X: Any,
        y: Any,
        X_l: Any = None,
        y_l: Any = None,
        split_ratio: float = 0.5,
        overlap: float = 0.0,
        *,
        as_predictions: bool = False,
    ) -> Self:
        """Fit the base estimators, build the calibration space and tune the kernel.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (rows, features)
            The inputs, or with ``as_predictions`` the base models' predictions.
        y : array-like, Dask collection or Zarr array of shape (rows,)
            The targets.
        X_l, y_l : optional
            The calibration rows. All of ``X`` and ``y`` then train the base estimators.
        split_ratio : float, default=0.5
            The share of a seeded shuffle that trains the base estimators; the rest calibrates.
        overlap : float, default=0.0
            The share of rows that does both.
        as_predictions : bool, default=False
            ``X`` is the prediction matrix, here and in ``predict``; nothing is trained.

        Returns
        -------
        self
        """
        given = (X, y, X_l, y_l, split_ratio, overlap, None, as_predictions)
        return self._fit_whole(lambda fresh: fresh._fit(*given))

    def _fit(self, *given: Any) -> None:
        self._resolve_components()
        candidates = self._candidates()
        fixed = all(values is not None and len(values) == 1 for values in candidates.values())
        seed = self._seed = draw_seed(self.random_state)
        kind = "classifier" if is_classifier(self) else "regressor"
        specs = self._default_pool if self.estimators is None else self.estimators
        predictions_given = given[-1] or given[-2] is not None
        pool = (
            {}
            if predictions_given
            else resolve_estimators(specs, self.estimators_params, kind, seed)
        )
        row_budgets(pool, self.max_train_rows if pool else None, 1, 1)  # checks the setting

        division = self._divide(given)
        part, size = division.calibration, len(division.calibration.X)
        if not fixed and self.cv is None and size < self.n_cv:
            raise ValueError(
                f"Too few rows for the folds: n_samples={size} calibration rows, and "
                f"n_cv={self.n_cv}. Give more rows, fewer folds, or a single bandwidth."
            )
        targets = self._learn_targets(division)
        folds = assign_folds(targets, self.cv, self.n_cv, seed, is_classifier(self))
        self._estimator_names, self._estimator_bytes = list(pool), 0
        if part.P is not None:
            labels = column_labels(part.P, "X" if self.as_predictions_ else "pred_features")
        else:
            labels = self._pool_of(pool).labels
        self._embedding = self._learn_embedding(division, labels)
        if division.training is not None:
            if part.folds is not None:
                part = replace(part, P=self._out_of_fold(pool, division.training, part))
            fitted, self.train_rows_ = self._train(pool, division.training)
            self.estimators_ = list(fitted.values())
            self._estimator_bytes = pickled_size(self.estimators_)

        self._calibrate(part, targets, folds)
        self._summarise()
        if fixed:
            search = Search.fixed(
                *(values[0] for values in candidates.values() if values is not None)
            )
        else:
            search = self._search(self._tuning_scorer(candidates), candidates)
        self._record(search, list(candidates))
        self._finish_fit()
        self._identify([*self._scales, *table_moments(rows_of(self._table))])

    def _resolve_components(self) -> None:
        check_settings(self)
        self.distance_ = resolve_distance(self._distance_name(), self.distance_params)
        self.kernel_ = resolve_kernel(self.kernel, self.kernel_params)
        wanted = np.dtype(getattr(self, "dtype", np.float64))
        if wanted not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float64 or float32, got {self.dtype!r}.")
        self.dtype_ = wanted.name if suits_float32(self.distance_, self.kernel_) else "float64"
        self.loss_ = resolve_loss(self.loss, self.loss_params, self._losses)
        method, rate = getattr(self, "opt_method", "grid"), getattr(self, "learning_rate", 0.1)
        self._optimizer = resolve_optimizer(self.optimizer, self.optimizer_params, method, rate)
        aggregator = resolve_aggregator(self.aggregator, self.aggregator_params, self._aggregators)
        self.aggregator_ = replace(aggregator, min_weight=float(self.min_weight))

    def _divide(self, given: tuple[Any, ...]) -> Division:
        limits = {"most": self.max_calibration_rows, "cross_fit": self.cross_fit}
        division = divide_rows(*given, seed=self._seed, **limits)
        self._check_columns(division.given[0].X, reset=True)
        training, part = division.training, division.calibration
        part = replace(part, X=self._check_columns(part.X))
        self.as_predictions_ = division.as_predictions
        self._lazy_input = division.is_lazy
        self.X_k_ = division.view(training.X if training else None, "X_k")
        self.y_k_ = division.view(training.y if training else None, "y_k")
        self.X_l_ = division.view(part.X, "X_l")
        return replace(division, calibration=part)

    def _train(self, pool: dict[str, Any], part: Part) -> tuple[dict[str, Any], dict[str, int]]:
        budgets = row_budgets(pool, self.max_train_rows, len(part.X), part.X.width)
        return fit_pool(pool, budgets, part.X, part.y, self._seed, self.n_jobs)

    def _out_of_fold(self, pool: dict[str, Any], training: Part, part: Part) -> Rows:
        def fit_without(fold: int) -> Pool:
            assert training.folds is not None
            others = training.subset(Subset.where(training.folds.map(np.not_equal, fold)))
            return self._pool_of(self._train(pool, others)[0])

        assert part.folds is not None
        like = self._embedding.predictions.like
        return out_of_fold(part.X, part.folds, self.cross_fit, fit_without, like)

    def _calibrate(self, part: Part, targets: Rows, folds: Rows) -> None:
        width = len(self._embedding.labels)
        X, pool = part.X, None
        if part.P is None:
            X, pool = self._for_pool(X), share(self._pool(), "estimators")
        P = None if self.as_predictions_ else part.P
        like = np.empty((0, width + EXTRA_COLUMNS))
        rows = X.map(
            _calibration_block, P, pool, self._embedding, targets, folds, part.sources, like=like
        )
        self._table = self._stored(rows, "calibrating", [pool] if pool else [])
        self.store_path_ = self._table.where.url if isinstance(self._table, StoredTable) else None
        table = rows_of(self._table)
        ((first,),) = compute([table.read(0, 1)], "calibrating", here=table.local)
        self.aggregator_ = self.aggregator_.anchored(
            first[POINT], first[TARGET], self._embedding.split
        )
        self._statistics = fold_statistics(table, self.aggregator_, self._embedding.labels)
        self.aggregator_ = self.aggregator_.learn(self._statistics.sum(axis=0))

    def _stored(self, rows: Rows, stage: str, shipped: Sequence[Lazy] = ()) -> Table:
        if self.store is None:
            return hold(rows, 8 * len(rows) * (rows.width - EXTRA_COLUMNS + 1), stage)
        where = Location.of(self.store) / f"calibration-{uuid.uuid4().hex}.zarr"
        return StoredTable.write(rows, where, stage, shipped)

    def _validation(self, sample: Rows, calibration: Calibration) -> Validation:
        learning = self.aggregator_, self._statistics
        own_loss = self.loss_.function is not None
        return Validation(sample, calibration, *learning, self.calibration_chunk, own_loss)

    def _tuning_scorer(self, candidates: Candidates) -> Scorer:
        return self._scorer()

    def _scorer(self) -> Scorer:
        sample = validation_rows(rows_of(self._table), self._seed, self.max_validation_rows)
        validation = self._validation(sample, self._calibration())
        weighting = Weighting(self.distance_, self.kernel_, split=self._embedding.split)
        return Scorer(validation, weighting, self.loss_)

    def _search(self, scorer: Scorer, candidates: Candidates) -> Search:
        if not (self._optimizer and self.kernel_.has_gradient and self.loss_.has_gradient):
            return self._search_grid(scorer, candidates, self.max_iter)
        # The score has plateaus on both sides, where a descent from a fixed start would stay.
        coarse = self._search_grid(scorer, candidates, 1)
        start = coarse.candidates[coarse.best]
        return descend(scorer.with_gradient, start, self._optimizer, self.max_iter)

    def _record(self, search: Search, names: list[str]) -> None:
        self._scales = tuple(map(float, search.candidates[search.best]))
        history = dict(zip(names, search.candidates.T, strict=True)) | {
            "score": tied(search.scores)
        }
        self.n_iter_ = search.steps
        self.optimization_outputs_ = {
            "method": search.method,
            "score": float(history["score"][search.best]),
            "evaluations": 0 if search.method == "fixed" else len(search.scores),
            "history": pd.DataFrame(history),
        }
        if len(names) == 1:
            self.bandwidth_ = self.optimization_outputs_["bandwidth"] = self._scales[0]

    def _saved_state(self) -> dict[str, Any]:
        left_out = ("X_k_", "y_k_", "X_l_")
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return state | {"_lazy_input": True, "store_path_": None}

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(getattr(self, "_table", None), da.Array):
            raise TypeError(
                "This model's calibration space is over 256 MB and lives in the workers' memory, "
                "so it cannot be pickled. Fit with store=, or call save(path)."
            )
        return super().__getstate__()
