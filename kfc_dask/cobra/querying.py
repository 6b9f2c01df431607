"""The one predict of the COBRA estimators: from queries to jobs over the calibration rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from kfc_dask.blocked.calibration import (
    POINT,
    Calibration,
    rows_of,
)
from kfc_dask.blocked.graph import Lazy, share
from kfc_dask.blocked.job import Job
from kfc_dask.blocked.matrices import matrix_job
from kfc_dask.blocked.pairs import block_sums, reduce_block, tallied
from kfc_dask.blocked.plan import Workload, choose_chunks, imposed_chunks, spread_for_pool
from kfc_dask.blocked.pool import Pool, apply_pool
from kfc_dask.blocked.rows import Rows
from kfc_dask.cobra.attributes import CalibrationAttributes
from kfc_dask.cobra.settings import check_chunk
from kfc_dask.components.registry import positive
from kfc_dask.components.weighting import Weighting
from kfc_dask.compute.sums import Sums
from kfc_dask.estimator import StreamingEstimator


@dataclass(frozen=True)
class Queries:
    """Points to predict, and the base estimators that their expressions refer to."""

    points: Rows
    input_width: int
    shipped: list[Lazy]


class QueryingCOBRA(CalibrationAttributes, StreamingEstimator):
    """The methods of a fitted COBRA estimator."""

    def _pool_of(self, estimators: dict[str, Any]) -> Pool:
        return Pool(estimators)

    def _pool(self) -> Pool:
        return self._pool_of(dict(zip(self._estimator_names, self.estimators_, strict=True)))

    def _calibration(self) -> Calibration:
        return Calibration(rows_of(self._table))

    def _workload(self, queries: int, rows: int, input_width: int, with_pool: bool) -> Workload:
        shape = (queries, rows, len(self._embedding.labels), self.aggregator_.width, input_width)
        if not with_pool:
            return Workload(*shape)
        return Workload(*shape, len(self._estimator_names), self._estimator_bytes)

    def _for_pool(self, X: Rows) -> Rows:
        chunk = check_chunk("query_chunk", self.query_chunk)
        return spread_for_pool(X, len(self._estimator_names), self._estimator_bytes, chunk)

    def _embed(self, X: Rows, P: Rows | None = None) -> Queries:
        pool = None if self.as_predictions_ or P is not None else share(self._pool(), "estimators")
        like = np.empty((0, len(self._embedding.labels)))
        points = X.map(self._embedding.checked, P, pool, X.positions(), like=like)
        if pool is None and points.local and len(points) > 1024:
            points.survey(len, stage="checking X")  # a fault shows before any long work
        return Queries(points, X.width, [pool] if pool else [])

    def _weighting(self, bandwidth: float | None = None) -> Weighting:
        scales = self._scales if bandwidth is None else (positive("bandwidth", bandwidth),)
        return Weighting(self.distance_, self.kernel_, scales, self._embedding.split, self.dtype_)

    def _prepare(self, X: Any, bandwidth: float | None = None) -> tuple[Queries, Weighting]:
        return self._embed(self._queries(X)), self._weighting(bandwidth)

    def _engine(self, weighting: Weighting, queries: int) -> tuple[Calibration, Callable[..., Any]]:
        """The rows to sum over, and what sums over one block of them."""
        return self._calibration(), block_sums

    def _sum_job(
        self,
        queries: Queries,
        weighting: Weighting,
        finish: Callable[[Sums, np.ndarray], np.ndarray],
        like: np.ndarray,
        engine: tuple[Calibration, Callable[..., Any]] | None = None,
        sums_a_query: int = 1,
    ) -> Job:
        points = queries.points
        calibration, over_block = engine or self._engine(weighting, len(points))
        work = self._workload(
            len(points), len(calibration.rows), queries.input_width, bool(queries.shipped)
        )
        work = replace(
            work,
            held_bytes=calibration.held_bytes,
            tree_cost=calibration.cost,
            values=work.values * sums_a_query,
        )
        query_chunk, calibration_chunk = imposed_chunks() or (
            check_chunk(name, getattr(self, name)) for name in ("query_chunk", "calibration_chunk")
        )
        chunks = choose_chunks(work, query_chunk, calibration.chunk or calibration_chunk)
        points = points.limit(chunks.query) if query_chunk == "auto" else points.recut(chunks.query)
        parts = calibration.parts(chunks.calibration)
        sums = partial(
            over_block, weighting=weighting, operands=calibration.operands(self.aggregator_)
        )
        answer = partial(tallied, finish=finish, aggregator=self.aggregator_)
        return Job(
            points,
            lambda block: [reduce_block(block, parts, sums, answer)],
            like.dtype,
            chunks.query,
            like.shape[1:],
            [*queries.shipped, *calibration.shipped(parts)],
            len(parts),
            small=work.is_small and calibration.rows.local and len(parts) == len(points.sizes) == 1,
            work=work,
            tallied=True,
        )

    def _predict_job(self, X: Any, **overrides: Any) -> Job:
        return self._sum_job(*self._prepare(X, **overrides), self.aggregator_.finalize, np.empty(0))

    def _weights_job(self, X: Any, chunks: Any = "auto", **overrides: Any) -> Job:
        queries, weighting = self._prepare(X, **overrides)
        points = self._columns(POINT)
        return matrix_job(queries.points, points, weighting, True, chunks, queries.shipped)

    def _distances_job(self, X: Any, chunks: Any = "auto") -> Job:
        return self._unscaled_job(self._prepare(X)[0], (1.0,), chunks)

    def _unscaled_job(self, queries: Queries, scales: tuple[float, ...], chunks: Any) -> Job:
        weighting, points = self._weighting().scaled(*scales), self._columns(POINT)
        return matrix_job(queries.points, points, weighting, False, chunks, queries.shipped)

    def _space_job(self, X: Any) -> Job:
        rows, space = self._queries(X), self._embedding.predictions
        shipped = [] if self.as_predictions_ else [share(self._pool(), "estimators")]
        P = rows
        if shipped:
            P = self._for_pool(rows).map(apply_pool, *shipped)
        P = P.map(space.unscaled, rows.positions(), like=space.like)
        return Job.of(replace(P, local=rows.local), shipped, small=P.local)

    def _jobs(self) -> dict[str, Callable[..., Job]]:
        return {
            "predict": self._predict_job,
            "prediction_space": self._space_job,
            "distances": self._distances_job,
            "kernel_weights": self._weights_job,
        }

    def predict(self, X: Any, bandwidth: float | None = None) -> np.ndarray | da.Array:
        """Aggregate the targets of the calibration rows that the models predicted alike.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
            The queries; their predictions if the model was fitted with ``as_predictions``.
        bandwidth : float, optional
            Used instead of ``bandwidth_`` for this call.

        Returns
        -------
        ndarray or dask.array.Array of shape (queries,)
            Lazy for Dask and Zarr input.
        """
        return self._job("predict", X, bandwidth=bandwidth).result("predicting")

    def prediction_space(self, X: Any) -> np.ndarray | da.Array:
        """The base estimators' predictions, unscaled, with columns in ``estimators_`` order.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)

        Returns
        -------
        ndarray or dask.array.Array of shape (queries, estimators)
        """
        return self._job("prediction_space", X).result("predictions")

    _load_predictions = prediction_space

    def distances(self, X: Any, *, chunks: Any = "auto") -> da.Array:
        """The distance from each query to each calibration row, before the bandwidth.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        chunks : "auto", int or pair, default="auto"
            The shape of a block; ``"auto"`` keeps each under 64 MB.

        Returns
        -------
        dask.array.Array of shape (queries, calibration rows)
        """
        return self._job("distances", X, chunks=chunks).to_dask("distances")

    def kernel_weights(self, X: Any, *, chunks: Any = "auto", **overrides: Any) -> da.Array:
        """The weight of each calibration row for each query, not normalised.

        Parameters
        ----------
        X : array-like, Dask collection or Zarr array of shape (queries, features)
        chunks : "auto", int or pair, default="auto"
            The shape of a block; ``"auto"`` keeps each under 64 MB.
        **overrides
            The other arguments of ``predict``.

        Returns
        -------
        dask.array.Array of shape (queries, calibration rows)
        """
        return self._job("kernel_weights", X, chunks=chunks, **overrides).to_dask("weights")
