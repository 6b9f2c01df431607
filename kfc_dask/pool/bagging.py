"""The members of the Auto estimators: what one is, the rows that it gets, and its bagged models.

A member is fitted once for each fold, without that fold. A calibration row is predicted by its own
fold's model, and a query by the mean of all.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias

import dask
import numpy as np

from kfc_dask.arrays.blocks import Records, concatenate, spans_of
from kfc_dask.arrays.execute import active_client, one_blas_thread
from kfc_dask.arrays.labels import most_likely
from kfc_dask.arrays.rows import Rows
from kfc_dask.components.objectives import Objective
from kfc_dask.components.weighting import spans
from kfc_dask.schema.columns import Feature
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.state import stored

# The fold of rows that no model trains on. They get the folds' mean, as queries do.
NO_FOLD = -1
_ROWS_A_CALL = 16_384

# From a block of the coded table to what a member's models read.
Encoding: TypeAlias = Callable[[np.ndarray], Any]
# From that to one column of predictions, or to the class probabilities.
FoldModel: TypeAlias = Callable[[Any], np.ndarray]


def _held(block: Records) -> Records:
    return block


class SharedWork:
    """Results that the tasks of one process share. A copy that is sent elsewhere starts empty."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}
        self.lock = threading.RLock()  # one result may be made from another

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SharedWork, ()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self.lock:
            if key not in self.results:
                self.results[key] = make()
            return self.results[key]


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Some rows of the training table, which a task reads a block at a time.

    A row has its coded features as ``points``, its ``fold``, and as ``key`` its rank in a shuffle.
    Only those of these ``folds`` belong whose rank is below ``rank_limit``. That is about ``count``
    rows. The table's rows of a rank below ``sample_limit`` are also stored apart, for the
    ``sample_readers``, so that a small choice need not read all of a large table.
    """

    readers: list[Callable[[], Records]]
    folds: tuple[int, ...] = ()
    rank_limit: int = 0
    count: int = 0
    sample_readers: Sequence[Callable[[], Records]] = ()
    sample_limit: int = 0
    shared: SharedWork = field(default_factory=SharedWork)

    @classmethod
    def for_tasks(cls, rows: Rows) -> Any:
        """An argument for tasks. Stored blocks are read by the task, and others are sent to it."""
        if callable(rows.source):
            return cls([rows.source(*span) for span in spans_of(rows.sizes)])
        if rows.eager and active_client() is None:
            return cls._of_blocks(*rows.blocks("sampling"))
        blocks = rows.scheduled().persisted().array().to_delayed(optimize_graph=False)
        return dask.delayed(cls._of_blocks)(*blocks)

    @classmethod
    def _of_blocks(cls, *blocks: Records) -> "TrainingRows":
        return cls([partial(_held, block) for block in blocks])

    def with_sample(self, sample: Rows, limit: int) -> "TrainingRows":
        """``sample`` is stored, and has the rows of a rank below the limit."""
        return replace(self, sample_readers=self.for_tasks(sample).readers, sample_limit=limit)

    def of_table(self, table: "TrainingRows") -> "TrainingRows":
        """The same choice of rows, from that table."""
        return replace(table, folds=self.folds, rank_limit=self.rank_limit, count=self.count)

    def reading(self, readers: Sequence[Callable[[], Records]]) -> "TrainingRows":
        """The same choice of rows, from these blocks alone."""
        return self.of_table(TrainingRows(list(readers)))

    @property
    def needed_readers(self) -> Sequence[Callable[[], Records]]:
        in_sample = self.sample_readers and self.rank_limit <= self.sample_limit
        return self.sample_readers if in_sample else self.readers

    def _belonging(self, rows: Records) -> np.ndarray:
        return np.flatnonzero(np.isin(rows.fold, self.folds) & (rows.key < self.rank_limit))

    def places_in(self, rows: Records) -> np.ndarray:
        """Where its rows stand among these: never more than ``count``, and those of lowest rank."""
        places = self._belonging(rows)
        return np.sort(places[np.argsort(rows.key[places])[: self.count]])

    def block(self, number: int) -> Records:
        block = self.needed_readers[number]()
        return block.taken(self._belonging(block))

    def blocks(self) -> Iterator[Records]:
        return map(self.block, range(len(self.needed_readers)))

    def gathered(self) -> Records:
        """All of the rows, and never more than ``count``."""
        rows = concatenate(*self.blocks())
        return rows.taken(self.places_in(rows))

    def of_all_folds(self, rank_limit: int) -> Records:
        """The table's rows of a rank below this one."""
        blocks = (read() for read in replace(self, rank_limit=rank_limit).needed_readers)
        return concatenate(*(block[block.key < rank_limit] for block in blocks))

    def holding(self, block: Records) -> "TrainingRows":
        """The same choice of rows, from this one block."""
        return self.reading([partial(_held, block)])

    def thinned(self, count: int) -> "TrainingRows":
        """A uniform sample of at most this many of the rows."""
        # The margin makes it all but certain that enough ranks lie below the limit.
        share = min((1.1 * count + 100) / max(self.count, 1), 1.0)
        limit = int(share * self.rank_limit)
        return replace(self, rank_limit=limit, count=min(count, self.count))

    def first(self, count: int) -> Records:
        return self.thinned(count).gathered()


@dataclass(frozen=True)
class CodedTable:
    """What members may know of the table as a whole, to choose their inputs and budgets.

    ``usable`` has the places of the features that they may read, and ``times`` those of them that
    go on rising after the fit. ``identifiers`` have many values that say something of the target,
    in an order that says nothing. A budget may fill ``memory`` bytes.
    """

    features: list[Feature]
    usable: list[int]
    times: list[int]
    rows: int
    sample: np.ndarray
    outputs: int
    memory: float
    identifiers: tuple[int, ...] = ()

    @cached_property
    def encodings(self) -> SharedWork:
        """Those made so far. Each takes passes over the sample, and every fold asks for it."""
        return SharedWork()

    def dense(self, *, with_times: bool) -> DenseEncoding:
        places = [at for at in self.usable if with_times or at not in self.times] or self.usable
        # A linear model reads the time, and for it a straight line must stay one.
        fitted = partial(
            DenseEncoding.fitted, self.sample, self.features, squashed=not with_times, only=places
        )
        return self.encodings.get((DenseEncoding, with_times), fitted)


@dataclass(frozen=True, eq=False)
class FoldTask:
    """One model's work: to learn from ``train``, and to stop where ``stop`` no longer gains.

    ``pace`` is a factor on a booster's steps.

    In time order nothing can stop the model of all rows. It gets the ``earlier`` periods' models
    instead. ``difficulty`` is the booster's number of trees times its rows, once that is known.
    Workers that train one booster together each have a share of ``train``, and one ``sample`` of
    all of it.
    """

    train: TrainingRows
    stop: TrainingRows | None
    encoding: Encoding
    objective: Objective
    seed: int
    threads: int
    pace: float
    earlier: list[FoldModel]
    difficulty: float
    sample: Records | None = None


class Member(Protocol):
    """A kind of model in the pool."""

    def encoding(self, table: CodedTable) -> Encoding:
        """The form in which it reads the table."""

    def budget(self, table: CodedTable) -> int:
        """The most rows that one of its models learns from, unless the user says otherwise."""

    def fit(self, task: FoldTask) -> FoldModel:
        """One fold's model. This runs on a worker."""


@stored("models", "encoding", "classes_", "ordered")
@dataclass(frozen=True, eq=False)
class Bagged:
    """A fitted member: one model for each fold.

    For ``ordered`` rows, a fold's model knows the earlier folds alone. Nothing precedes the first
    fold, so its place has the model of all rows, which alone answers queries.
    """

    models: list[FoldModel]
    encoding: Encoding
    classes_: np.ndarray | None
    ordered: bool = False

    def __repr__(self) -> str:
        """Users see it in ``estimators_``, where the models' arrays would fill pages."""
        return f"<Bagged: {len(self.models)} x {type(self.models[0]).__name__}>"

    def mean_of(self, models: list[FoldModel], X: np.ndarray) -> np.ndarray:
        tables = (self.encoding(X[some]) for some in spans(len(X), _ROWS_A_CALL))
        return np.concatenate([sum(m(table) for m in models) / len(models) for table in tables])

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """A column for each class, or the one column of a regressor."""
        return self.mean_of(self.models[:1] if self.ordered else self.models, X)

    def predict(self, X: np.ndarray) -> np.ndarray:
        answers = self.predict_proba(X)
        return answers[:, 0] if self.classes_ is None else most_likely(answers, self.classes_)

    def out_of_fold(self, X: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """In time order the first period gets the model that learned from it alone."""
        P = np.empty((len(X), 1 if self.classes_ is None else len(self.classes_)))
        for fold in np.unique(folds):
            own = [self.models[max(fold, self.ordered)]]
            P[folds == fold] = self.mean_of(
                self.models if fold == NO_FOLD else own, X[folds == fold]
            )
        return P


def out_of_fold_columns(X: np.ndarray, folds: np.ndarray, members: dict[str, Bagged]) -> np.ndarray:
    with one_blas_thread:
        return np.hstack([each.out_of_fold(X, folds) for each in members.values()])
