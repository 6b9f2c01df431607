"""``algorithm="tree"``: growing, tuning, measuring and using a forest within the one fit."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.blocked.calibration import Calibration, rows_of
from kfc_dask.blocked.forest import Forest, why_no_tree
from kfc_dask.blocked.inputs import from_memory
from kfc_dask.blocked.plan import tree_chunk
from kfc_dask.blocked.scoring import Scorer
from kfc_dask.blocked.search import Search
from kfc_dask.blocked.tree_tuning import Measured, TreeScorer, probe_rows, tighten
from kfc_dask.blocked.validation import Validation, validation_rows
from kfc_dask.cobra.base import Candidates
from kfc_dask.cobra.regressor import BaseCOBRARegressor
from kfc_dask.components.losses import Loss
from kfc_dask.components.registry import look_up, positive
from kfc_dask.components.weighting import Weighting

logger = logging.getLogger("kfc_dask")
_FEWEST_ROWS = 2000
# Up to here the exact pass over the pairs tunes faster than a walk for each bandwidth.
_TUNED_EXACTLY = 50_000
_SAMPLE_ROWS = 10_000
# Making a block's summaries costs as much as this many queries' exact sums.
_FEWEST_QUERIES = 64


class TreeRegressor(BaseCOBRARegressor):
    _forest: Forest | None

    def _resolve_components(self) -> None:
        super()._resolve_components()
        self._wants_tree = look_up("algorithm", {"exact": False, "tree": True}, self.algorithm)
        positive("approx_tol", self.approx_tol)

    def _summarise(self) -> None:
        rows, self._forest, self._forest_table = rows_of(self._table), None, None
        self.algorithm_reason_ = None
        if not self._wants_tree:
            return
        few = (
            f"the tree needs {_FEWEST_ROWS:,} calibration rows"
            if len(rows) < _FEWEST_ROWS
            else None
        )
        self.algorithm_reason_ = why_no_tree(Weighting(self.distance_, self.kernel_)) or few
        if self.algorithm_reason_ is None:
            chunk = tree_chunk(len(rows), len(self._embedding.labels), self.calibration_chunk)
            self._forest = Forest.planned(self._sample(), chunk, self.approx_tol / 4)
            self._forest_table = self._stored(self._forest.grown(rows), "growing trees")

    def _sample(self) -> np.ndarray:
        return validation_rows(rows_of(self._table), self._seed, _SAMPLE_ROWS).gather("sampling")

    def _trees(self, forest: Forest, cost: float = 0.0) -> Calibration:
        assert self._forest_table is not None
        return Calibration(rows_of(self._forest_table), chunk=forest.chunk, cost=cost)

    def _tree_scorer(self, forest: Forest, loss: Loss) -> TreeScorer:
        sample = validation_rows(rows_of(self._table), self._seed, self.max_validation_rows)
        weighting = Weighting(self.distance_, self.kernel_)
        return TreeScorer(self._validation(sample, self._trees(forest)), weighting, loss, forest)

    def _tuning_scorer(self, candidates: Candidates) -> Scorer:
        # Listed candidates are promised their exact scores, and a descent needs gradients.
        free = candidates["bandwidth"] is None and self._optimizer is None
        if self._forest and free and len(rows_of(self._table)) > _TUNED_EXACTLY:
            return self._tree_scorer(self._forest, self.loss_)
        return self._scorer()

    def _record(self, search: Search, names: list[str]) -> None:
        if self._forest and search.method == "fixed":
            scores = self._tree_scorer(self._forest, self.loss_).along(search.candidates[0])
            search = replace(search, scores=scores)
        super()._record(search, names)
        measured = (
            self._measure(self._forest) if self._forest else Measured(None, self.algorithm_reason_)
        )
        self._forest, self.algorithm_reason_ = measured.forest, measured.reason
        self._tree_cost = measured.cost
        self.approximation_error_, self.approximation_max_error_ = measured.rms, measured.worst
        self.algorithm_ = "tree" if self._forest else "exact"
        if self.algorithm_reason_:
            self._forest_table = None
            logger.warning("Using the exact sum: %s", self.algorithm_reason_)

    def _measure(self, forest: Forest) -> Measured:
        squared = self.optimization_outputs_["score"]
        if self.loss_.name != "mse":
            (squared,) = self._tree_scorer(forest, Loss("mse")).along(np.array(self._scales))
        groups: list[Validation] = [
            self._validation(from_memory(probes), self._trees(forest))
            for probes in probe_rows(rows_of(self._table), self._sample(), forest)
        ]
        return tighten(groups, forest, self._weighting(), self.approx_tol, np.sqrt(squared))

    def _engine(self, weighting: Weighting, queries: int) -> tuple[Calibration, Callable[..., Any]]:
        # The promise was measured at the fitted bandwidth alone.
        if self._forest and weighting.scales == self._scales and queries >= _FEWEST_QUERIES:
            return self._trees(self._forest, self._tree_cost), self._forest.sums
        return super()._engine(weighting, queries)
