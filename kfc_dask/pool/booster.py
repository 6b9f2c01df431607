"""Gradient boosting: LightGBM grows the trees, and compiled code of our own walks them.

That walk is several times as fast as LightGBM's prediction, and its arrays are a fraction of the
size of LightGBM's text; see ``benchmarks/tree_walk.py``.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate, edges_of, overlaps
from kfc_dask.components.objectives import Objective
from kfc_dask.compute.boosted_trees import BY_EQUALITY, GAPS_GO_LEFT, Trees, tree_totals
from kfc_dask.compute.tiles import plain
from kfc_dask.pool.bagging import CodedTable, Encoding, FoldTask, TrainingRows
from kfc_dask.pool.in_place import import_lightgbm
from kfc_dask.state import stored

STOPPING_ROWS, BINNING_ROWS = 50_000, 200_000
# Up to this many rows are gathered, and binned once for all boosters and folds. More come in
# batches, and each booster bins its own, since a worker may have room for no others.
_BINNED_ONCE_ROWS = 300_000
# Boosting goes on while a stretch of rounds saves this share of the loss, and for classes also this
# much log loss, summed over the rows that stop it.
_LEAST_SHARE, _LEAST_GAIN = 0.001, 0.05
# Longer steps overshoot.
_MOST_PACE = 8.0
# Each round grows a tree for each output. Boosting ends at this many trees times rows, but one
# output always gets the second number of rounds, and ten get about a sixth of it.
_MOST_TREE_ROWS, _AFFORDED_ROUNDS = 4e9, 400
# A category with more values, or with few rows to each, is left to the neighbourhoods.
_FEW_CATEGORIES, _MOST_CATEGORIES, _ROWS_A_CATEGORY = 100, 1000, 1000
# What LightGBM holds of a row beside a byte for each feature, and more for each output.
_ROW_BYTES, _OUTPUT_BYTES = 30, 24
_BINNING_SETTINGS = {"max_bin", "feature_pre_filter", "num_threads", "verbose"}
# In LightGBM's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _KNOWS_MISSING = 1, 2, 8
_READ = {"threshold", "decision_type", "split_feature", "left_child", "right_child", "leaf_value"}
_READ |= {"cat_boundaries", "cat_threshold"}


@stored("arrays", "objective", "centre", "spread")
@dataclass(frozen=True, eq=False)
class Booster:
    """``arrays`` are those of ``Trees``. A score is ``centre`` plus ``spread`` times their sum."""

    arrays: list[np.ndarray]
    objective: Objective
    centre: float = 0.0
    spread: float = 1.0

    @property
    def rounds(self) -> int:
        return len(self.arrays[0]) // self.objective.outputs

    @cached_property
    def trees(self) -> Trees:
        return Trees(*(plain(array, array.dtype) for array in self.arrays))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trees"}

    def scores(self, X: np.ndarray) -> np.ndarray:
        totals = tree_totals(self.trees, plain(X), self.objective.outputs).T
        return self.centre + self.spread * totals

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities."""
        return self.objective.means(self.scores(X))


def trees_of(model_text: str) -> list[np.ndarray]:
    """From LightGBM's text format, where each split on categories singles out one."""
    blocks = model_text.partition("\nend of trees")[0].split("\nTree=")[1:]
    shape = len(blocks), max(map(int, re.findall(r"\nnum_leaves=(\d+)", model_text)))
    # A tree without splits sends every row to its first leaf.
    children = np.full((*shape, 2), ~0, np.int16)
    trees = Trees(
        np.zeros(shape, np.int32),
        np.zeros(shape),
        np.zeros(shape, np.uint8),
        children,
        np.zeros(shape),
    )
    for t, block in enumerate(blocks):
        lines = (line.partition("=") for line in block.splitlines()[1:])
        found = {
            name: np.array(values.split(), float) for name, _, values in lines if name in _READ
        }
        limits = found["threshold"]
        kinds = found["decision_type"].astype(np.uint8)
        categorical = kinds & _CATEGORICAL > 0
        nodes = slice(len(limits))
        if categorical.any():  # the threshold numbers a set of bits, whose last word has the one
            edges = found["cat_boundaries"].astype(np.intp)
            codes = 32 * (np.diff(edges) - 1) + np.log2(found["cat_threshold"][edges[1:] - 1])
            limits[categorical] = codes[limits[categorical].astype(np.intp)]
        # A column that had no missing value in training takes one as zero.
        missing_left = np.where(kinds & _KNOWS_MISSING, kinds & _DEFAULT_LEFT > 0, limits >= 0)
        trees.flags[t, nodes] = np.where(categorical, BY_EQUALITY, GAPS_GO_LEFT * missing_left)
        trees.features[t, nodes], trees.thresholds[t, nodes] = found["split_feature"], limits
        children[t, nodes] = np.column_stack([found["left_child"], found["right_child"]])
        trees.leaves[t, : len(limits) + 1] = found["leaf_value"]
    return list(trees)


@stored("columns", "limits", "by_frequency")
@dataclass(frozen=True, eq=False)
class TreeEncoding:
    """Some ``columns`` of the coded table. A category's codes from its limit on are one code.

    A tree that can single out one of very many values learns their rows by heart, and its
    residuals then mislead the neighbourhoods. So those columns go ``by_frequency``: codes rise with
    rarity, and only their order of magnitude is kept.
    """

    columns: np.ndarray
    limits: np.ndarray  # infinite for a number
    by_frequency: np.ndarray

    @classmethod
    def of(cls, table: CodedTable, *, with_times: bool) -> Self:
        columns = [at for at in table.usable if with_times or at not in table.times] or table.usable
        counts = np.array([table.features[at].categories for at in columns])
        return cls.of_columns(columns, counts, table.rows)

    @classmethod
    def of_columns(cls, columns: list[int], counts: np.ndarray, rows: int) -> Self:
        """``counts`` has each column's number of categories, or 0."""
        most = np.clip(rows // _ROWS_A_CATEGORY, _FEW_CATEGORIES, _MOST_CATEGORIES)
        return cls(np.array(columns, np.intp), np.where(counts > 0, counts, np.inf), counts > most)

    @property
    def categorical(self) -> list[int]:
        return np.flatnonzero(np.isfinite(self.limits) & ~self.by_frequency).tolist()

    def __call__(self, X: np.ndarray) -> np.ndarray:
        X = np.minimum(X.take(self.columns, axis=1), self.limits)
        if self.by_frequency.any():
            X[:, self.by_frequency] = np.floor(np.log2(1 + X[:, self.by_frequency]))
        return X


@dataclass(eq=False)
class _Stopping:
    """A LightGBM callback. Its own cannot ask for a gain that is relative to the loss."""

    patience: int
    least_gain: float
    losses: list[float] = field(default_factory=list)

    def __call__(self, state: Any) -> None:
        self.losses.append(state.evaluation_result_list[0][2])
        earlier = min(self.losses[: -self.patience], default=np.inf)
        # LightGBM's Poisson, gamma and Tweedie losses have an offset, so their fall so far gives
        # the scale.
        lowest = min(self.losses)
        scale = min(abs(lowest), 10 * (self.losses[0] - lowest))
        is_stuck = earlier - lowest <= max(_LEAST_SHARE * scale, self.least_gain)
        if is_stuck or state.iteration + 1 == state.end_iteration:
            best = self.losses.index(lowest)
            raise import_lightgbm().EarlyStopException(best, state.evaluation_result_list)


@dataclass(frozen=True, eq=False)
class Binned:
    """A ``lightgbm.Dataset`` of ``rows``, which keep all but their points."""

    rows: Records
    dataset: Any

    def subset(self, places: np.ndarray, labels: dict[str, Any]) -> Any:
        """A dataset of the rows at these rising places, with labels of its own."""
        subset = self.dataset.subset(places.tolist()).construct().set_label(labels["label"])
        return subset.set_weight(labels["weight"]).set_init_score(labels.get("init_score"))


@dataclass(frozen=True)
class Boosting:
    """How to grow trees. ``settings`` are LightGBM's, and overrule the usual ones."""

    objective: Objective
    categorical: list[int]
    seed: int
    threads: int
    settings: dict[str, Any] = field(default_factory=dict)
    pace: float = 1.0  # a factor on the learning rate

    def settings_for(self, rows: int) -> dict[str, Any]:
        pace = min(self.pace, _MOST_PACE)
        outputs = self.objective.outputs
        affordable = max(_MOST_TREE_ROWS / (rows * outputs), _AFFORDED_ROUNDS / outputs**0.75)
        usual = {
            "num_iterations": int(min(3000 / pace**1.15, affordable)),
            "learning_rate": 0.05 * pace,
            "num_leaves": 63,
            "min_data_in_leaf": min(max(rows // 10, 2), 20),
            "bagging_fraction": 0.8 if rows > 20 else 1.0,
            "bagging_freq": 1,
            "feature_fraction": 0.8,
            "feature_pre_filter": False,
            # One category against the rest: free subsets of many categories overfit.
            "max_cat_to_onehot": 2000,
            "seed": self.seed,
            "num_threads": self.threads,
            # Column by column, the sums do not depend on the number of threads.
            "deterministic": True,
            "force_col_wise": True,
            "verbose": -1,
        }
        return usual | self.objective.lightgbm_settings() | self.settings

    def scaling(self, rows: Records) -> tuple[float, float]:
        """LightGBM keeps targets in single precision, which a large offset would swamp."""
        if not self.objective.has_identity_link:
            return 0.0, 1.0
        left = rows.target if rows.base is None else rows.target - rows.base[:, 0]
        return float(left.mean()) if rows.base is None else 0.0, float(left.std()) or 1.0

    def labels(self, rows: Records, centre: float, spread: float) -> dict[str, Any]:
        """The arguments of a ``lightgbm.Dataset`` beside X. Boosting starts at the rows' base."""
        if not self.objective.has_identity_link:
            label = rows.target / getattr(self.objective, "unit", 1.0)
            start = rows.base if rows.base is None or rows.base.shape[1] > 1 else rows.base[:, 0]
            return {"label": label, "weight": rows.weight, "init_score": start}
        offset = centre if rows.base is None else rows.base[:, 0]
        return {"label": (rows.target - offset) / spread, "weight": rows.weight}

    def binned(self, rows: Records) -> Binned:
        """Other boosters may take their rows from these, if they have the same ``max_bin``."""
        settings = self.settings_for(len(rows))
        params = {name: settings[name] for name in _BINNING_SETTINGS & settings.keys()}
        dataset = import_lightgbm().Dataset(
            rows.points, categorical_feature=self.categorical, params=params
        )
        return Binned(replace(rows, points=np.empty((len(rows), 0))), dataset.construct())

    def fit_part(self, binned: Binned, train: np.ndarray, stop: np.ndarray | int) -> Booster:
        """``fit`` on the rows at these rising places."""
        scaling = self.scaling(binned.rows.taken(train))

        def dataset(places: np.ndarray) -> Any:
            return binned.subset(places, self.labels(binned.rows.taken(places), *scaling))

        held = stop if isinstance(stop, int) else dataset(stop)
        return Booster(self._grown(dataset(train), held), self.objective, *scaling)

    def fit(self, train: Records, stop: Records | int) -> Booster:
        """Boost until the loss of the ``stop`` rows no longer falls, or for that many rounds."""
        scaling = self.scaling(train)
        rows = self._dataset(train.points, len(train), **self.labels(train, *scaling))
        return self._stopped_by(rows, stop, scaling)

    def fit_batches(self, train: "Batches", sample: Records, stop: Records | int) -> Booster:
        """``fit`` on more rows than can be held. The ``sample`` sets the bins and the scaling."""
        scaling = self.scaling(sample)
        # No name holds the labels, so that they go once LightGBM has its own, smaller copy.
        rows = self._dataset(
            train,
            train.rows.count,
            reference=self._dataset(sample.points, train.rows.count),
            **self.labels(train.targets(), *scaling),
        )
        return self._stopped_by(rows.construct(), stop, scaling)

    def _dataset(self, points: Any, count: int, **arguments: Any) -> Any:
        settings = self.settings_for(count)
        return import_lightgbm().Dataset(
            points, categorical_feature=self.categorical, params=settings, **arguments
        )

    def _stopped_by(self, rows: Any, stop: Records | int, scaling: tuple[float, float]) -> Booster:
        if not isinstance(stop, int):
            stop = rows.create_valid(stop.points, **self.labels(stop, *scaling))
        return Booster(self._grown(rows, stop), self.objective, *scaling)

    def _grown(self, rows: Any, stop: Any) -> list[np.ndarray]:
        """From LightGBM's datasets. ``stop`` may be a number of rounds instead."""
        settings = self.settings_for(len(rows.label))
        rounds, watching = settings.pop("num_iterations"), {}
        if isinstance(stop, int):
            rounds = stop
        else:
            # Classes that are told apart without error would go on gaining crumbs to the end.
            least = _LEAST_GAIN / len(stop.label) if self.objective.name == "log_loss" else 0.0
            patience = max(int(2.5 / settings["learning_rate"]), 10)
            watching = {"valid_sets": [stop], "callbacks": [_Stopping(patience, least)]}
        # Unless it is kept, the booster is written as text and read again, for nothing.
        trees = import_lightgbm().train(
            settings, rows, rounds, keep_training_booster=True, **watching
        )
        return trees_of(trees.model_to_string())


class Batches:
    """The training rows as a ``lightgbm.Sequence``, which is binned with one block in memory."""

    batch_size = 16_384

    def __init__(self, rows: TrainingRows, encoding: Encoding) -> None:
        import_lightgbm().Sequence.register(Batches)
        self.rows, self.encoding = rows, encoding
        self.edges = [0]
        self.open_number, self.open_block = -1, np.empty(0)

    def targets(self) -> Records:
        """All rows without their points. This first pass also finds where each block begins."""
        blocks = [
            Records(np.empty((len(block), 0)), block.target, weight=block.weight)
            for block in self.rows.blocks()
        ]
        self.edges = edges_of(list(map(len, blocks)))
        return concatenate(*blocks)

    def __len__(self) -> int:
        return self.edges[-1]

    def __getitem__(self, wanted: slice) -> np.ndarray:
        parts = []
        for number, part in overlaps(self.edges, wanted.start, wanted.stop):
            if number != self.open_number:
                self.open_number = number
                self.open_block = self.encoding(self.rows.block(number).points)
            parts.append(self.open_block[part or slice(None)])
        return np.concatenate(parts)


@dataclass(frozen=True)
class BoostedTrees:
    """The booster as a member. With an ``objective`` it has another link than the model."""

    settings: dict[str, Any] = field(default_factory=dict)
    pace: float = 1.0
    with_times: bool = False
    objective: Objective | None = None

    def encoding(self, table: CodedTable) -> TreeEncoding:
        return TreeEncoding.of(table, with_times=self.with_times)

    def budget(self, table: CodedTable) -> int:
        row_bytes = len(table.usable) + _ROW_BYTES + _OUTPUT_BYTES * table.outputs
        return int(min(table.memory / row_bytes, table.rows))

    def boosting(self, task: FoldTask) -> Boosting:
        assert isinstance(task.encoding, TreeEncoding)
        objective, categorical = self.objective or task.objective, task.encoding.categorical
        pace = self.pace * task.pace
        return Boosting(objective, categorical, task.seed, task.threads, self.settings, pace)

    def fit(self, task: FoldTask) -> Booster:
        def encoded(rows: Records) -> Records:
            return replace(rows, points=task.encoding(rows.points))

        boosting, train, rounds = self.boosting(task), task.train, 0
        if stop := task.stop and task.stop.thinned(STOPPING_ROWS):
            ranks = max(train.rank_limit, stop.rank_limit)
        else:
            # A period that is unlike the earlier ones stops early, and tells little of the next.
            rounds = max(model.rounds for model in task.earlier if isinstance(model, Booster))
            ranks = train.rank_limit
        if ranks <= _BINNED_ONCE_ROWS and task.sample is None:
            binned = train.shared.get(
                (self.with_times, ranks),
                lambda: boosting.binned(encoded(train.of_all_folds(ranks))),
            )
            places = stop.places_in(binned.rows) if stop else rounds
            return boosting.fit_part(binned, train.places_in(binned.rows), places)
        sample = encoded(task.sample or train.first(BINNING_ROWS))
        held = encoded(stop.gathered()) if stop else rounds
        return boosting.fit_batches(Batches(train, task.encoding), sample, held)
