"""Reasons by column: the Shapley values of a whole Auto model, against a sample of usual rows.

A walk turns a usual row into the query one column at a time, and credits each column with the
change in the answer. The Shapley value is the mean over all usual rows and all orders. Three things
make a few walks come close to that mean:

- Each order is also walked backwards, which is exact for effects of one or two columns.
- Each usual row has an order of its own, so the orders' errors cancel too.
- A few pilot queries walk from all usual rows. They show how the first rows differ from all, which
  is then taken out, and how many rows a query needs.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block, Records
from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.layers import OPAQUE
from kfc_dask.arrays.rows import Rows
from kfc_dask.auto.model import AutoModel, CorrectedStack
from kfc_dask.auto.neighborhoods import mixed_bits
from kfc_dask.explain.rows import as_columns, explained_columns, label_type
from kfc_dask.schema.cells import column_at
from kfc_dask.schema.schema import Schema

# A wide table gets fewer usual rows, so that these have about this many cells.
_MOST_USUAL_ROWS, _FEWEST_USUAL_ROWS, _USUAL_CELLS = 256, 32, 6400
_CANDIDATES, _BINS, _JOINT_SPLITS = 3000, 8, 128
_PILOT_QUERIES, _FEWEST_WALKS, _IMPORTANCE_QUERIES = 6, 8, 128
# Standard errors of the least certain column, in standard deviations of the answers. The first is
# sought while a query takes no more than this many predictions, and the second whatever it takes.
_WANTED_ERROR, _USUAL_PREDICTIONS, _LARGEST_ERROR = 0.002, 1000, 0.02
# Among few columns one joint effect can dominate, and walks are short. So a query may take this
# many from each usual row.
_FEW_COLUMNS, _ORDERS_OF_FEW = 6, 3
_CELLS_A_BLOCK = 1_000_000
_STAGE = "explaining"
NO_USUAL_ROWS = (
    "Reasons by column need a sample of the input rows, and this model keeps none. Fit an "
    "AutoCOBRARegressor or AutoCOBRAClassifier with this release, or explain by row."
)


def _traits(rows: Records) -> np.ndarray:
    """What usual rows should share with all rows, as columns whose means are to agree.

    Those are the answers, the numbers, their quantile bins, and some pairs and triples of splits.
    """
    table = pd.DataFrame(np.hstack([rows.base, rows.points]))
    rng = np.random.default_rng(0)
    numbers = ((table - table.mean()) / table.std()).fillna(0.0).to_numpy(np.float32)
    answers = numbers[:, : rows.base.shape[1]]
    ranks = table.rank(pct=True).fillna(0.0).to_numpy()
    bins = (np.ceil(ranks * _BINS)[..., None] == np.arange(_BINS + 1)).reshape(len(rows), -1)
    shape = 3, _JOINT_SPLITS
    splits = zip(
        rng.integers(table.shape[1], size=shape), rng.uniform(0.2, 0.8, shape), strict=True
    )
    first, second, third = (ranks[:, columns] > limits for columns, limits in splits)
    joint = np.hstack([first ^ second, first ^ second ^ third]) * np.float32(0.3)
    return np.hstack([2 * answers, 2 * np.abs(answers), numbers, bins, joint])


def _representatives(rows: Records, count: int) -> Records:
    """Rows are chosen in turn, each to bring the sample's mean traits nearest to those of all.

    This is herding. Its error falls with the size of the sample, and a random one's with the root.
    """
    rows = rows.taken(np.argsort(mixed_bits(rows.number.astype(np.uint64)), kind="stable"))
    traits = _traits(rows)
    shares = rows.weights / rows.weights.sum()
    traits = (traits - shares.astype(np.float32) @ traits)[:_CANDIDATES].astype(np.float64)
    lengths = (traits**2).sum(axis=1)
    # A row is repeated only where the table has too few, and then in proportion to its weight.
    repeat_cost = lengths.mean() * shares.mean() / shares[: len(traits)].clip(1e-300) + 1e-9
    costs, chosen = lengths / 2, []
    for _ in range(count):
        chosen.append(best := int(costs.argmin()))
        costs += traits @ traits[best]
        costs[best] += repeat_cost[best]
    return rows.taken(np.array(chosen))


@dataclass(frozen=True, eq=False)
class _Walks:
    """From each of the ``starts``, which are coded rows, to a query and back in the same order.

    ``turns`` says at which step of each walk a column changes, and ``owners`` has the column of
    each feature: the features of a date change together.
    """

    starts: np.ndarray
    start_answers: np.ndarray
    turns: np.ndarray
    owners: np.ndarray

    def first(self, count: int) -> "_Walks":
        return _Walks(
            self.starts[:count], self.start_answers[:count], self.turns[:count], self.owners
        )

    @property
    def rows_a_query(self) -> int:
        return 1 + 2 * (self.turns.size - len(self.turns))

    def rows(self, X: np.ndarray) -> np.ndarray:
        """Each query, and then the rows between the ends of its walks."""
        steps = np.arange(1, self.turns.shape[1])[:, None]
        has_turned = self.turns[:, None, self.owners] < steps
        is_own = np.stack([has_turned, ~has_turned], axis=1)
        between = np.where(is_own, X[:, None, None, None], self.starts[:, None, None])
        rows = np.concatenate([X[:, None], between.reshape(len(X), -1, X.shape[1])], axis=1)
        return rows.reshape(-1, X.shape[1])

    def credits(self, answers: np.ndarray) -> np.ndarray:
        """From the answers for ``rows``, the shape (query, walk, column, output)."""
        (walks, columns), outputs = self.turns.shape, self.start_answers.shape[1]
        answers = answers.reshape(-1, self.rows_a_query, outputs)
        between = answers[:, 1:].reshape(len(answers), walks, 2, columns - 1, outputs)
        own, start = np.broadcast_arrays(answers[:, :1, None], self.start_answers[:, None])
        there = np.diff(between[:, :, 0], axis=2, prepend=start, append=own)
        back = np.diff(between[:, :, 1], axis=2, prepend=own, append=start)
        return np.take_along_axis((there - back) / 2, self.turns[None, :, :, None], axis=2)

    def mean_credits(self, answers: np.ndarray) -> np.ndarray:
        return as_columns(self.credits(answers).mean(axis=1))

    def answers(self, model: AutoModel, X: Rows) -> tuple[Rows, tuple[int, ...]]:
        """The model's answers for the ``rows`` of blocks of queries, and those blocks' sizes."""
        X = X.limit(max(_CELLS_A_BLOCK // (self.rows_a_query * X.width), 1))
        X = X.scheduled() if len(X.sizes) > 1 else X  # so that the blocks do not pile up
        rows = X.map(self.rows, sizes=[size * self.rows_a_query for size in X.sizes], label="walks")
        return _answers(model, rows).with_sizes(rows.sizes), X.sizes


def _answers(model: AutoModel, X: Rows) -> Rows:
    rechunked = model.with_chunks(query="auto")
    return rechunked.combine(rechunked.queries(X)).values


@dataclass(frozen=True, eq=False)
class Shapley:
    """What the reasons of one model share.

    Attributes
    ----------
    columns : list of str
        The input columns that the model uses.
    usual : Records
        The usual rows, with their ``number`` and the model's answers as ``base``.
    walks : _Walks
        One or a few from each usual row, of which a query takes the first ``count``.
    pilot : ndarray
        The pilot queries' mean credit, of shape (walk, column, output).
    """

    columns: list[str]
    usual: Records
    walks: _Walks
    count: int
    pilot: np.ndarray

    @classmethod
    def of(cls, model: AutoModel) -> Self:
        columns = list(dict.fromkeys(feature.column for feature in model.features))
        owners = np.array([columns.index(feature.column) for feature in model.features])
        usual = usual_rows(model)
        answers = as_columns(_answers(model, from_memory(usual.points)).gather(_STAGE))
        has_few = len(columns) <= _FEW_COLUMNS
        starts = np.tile(np.arange(len(usual)), _ORDERS_OF_FEW if has_few else 1)
        turns = np.random.default_rng(0).random((len(starts), len(columns))).argsort(axis=1)
        walks = _Walks(usual.points[starts], answers[starts], turns, owners)

        # The pilot queries are evenly spread over the answers.
        ranks = (np.arange(_PILOT_QUERIES) + 0.5) * len(usual) / _PILOT_QUERIES
        queries = usual.points[np.argsort(answers[:, -1], kind="stable")[ranks.astype(int)]]
        credits = walks.credits(walks.answers(model, from_memory(queries))[0].gather(_STAGE))
        pilot = credits.mean(axis=0)
        # The mean that is taken out has an error of its own.
        variance = (credits - pilot).var(axis=1).mean(axis=0).max()
        variance *= (_PILOT_QUERIES + 1) / (_PILOT_QUERIES - 1)
        relative = variance / (answers.var(axis=0).max() or 1.0)
        wanted, needed = (
            relative / (error**2 + relative / len(usual))
            for error in (_WANTED_ERROR, _LARGEST_ERROR)
        )
        affordable = _USUAL_PREDICTIONS * len(usual) / walks.rows_a_query
        count = min(math.ceil(max(min(wanted, affordable), needed, _FEWEST_WALKS)), len(usual))
        if has_few and wanted > affordable:
            count = min(math.ceil(relative / _WANTED_ERROR**2), len(starts))
        return cls(columns, replace(usual, base=answers), walks, count, pilot)

    @property
    def intercept(self) -> np.ndarray:
        return self.usual.base.mean(axis=0)

    def values(self, model: AutoModel, X: Rows) -> Rows:
        """For each coded row, the values of one column for each output, then those of the next."""
        walks = self.walks.first(self.count)
        answers, sizes = walks.answers(model, X)
        like = np.empty((0, self.pilot[0].size))
        credits = answers.map(walks.mean_credits, like=like, sizes=sizes, label="credits")
        bias = self.pilot[: self.count].mean(axis=0) - self.pilot.mean(axis=0)
        return credits.map(np.subtract, bias.ravel())

    def importances(self, model: AutoModel) -> pd.Series:
        """Each column's share of the absolute values of the usual rows' own reasons."""
        queries = from_memory(self.usual.points[:_IMPORTANCE_QUERIES])
        values = replace(self, count=_FEWEST_WALKS).values(model, queries).gather(_STAGE)
        sizes = np.abs(values).reshape(len(values), len(self.columns), -1).sum(axis=(0, 2))
        sizes = sizes if sizes.any() else sizes + 1  # a constant answer leans on none above another
        return pd.Series(sizes / sizes.sum(), self.columns)


# By the models' combiners, which an update replaces. It all follows from what is saved.
_PREPARED: WeakKeyDictionary[CorrectedStack, dict[str, Any]] = WeakKeyDictionary()
_PREPARING = threading.RLock()


def _once(model: AutoModel, name: str, make: Callable[[AutoModel], Any]) -> Any:
    with _PREPARING:
        made = _PREPARED.setdefault(model.combiner, {})
        if name not in made:
            made[name] = make(model)
        return made[name]


def shapley_of(model: AutoModel) -> Shapley:
    return _once(model, "shapley", Shapley.of)


def importances_of(model: AutoModel) -> pd.Series:
    return _once(model, "importances", shapley_of(model).importances)


def usual_rows(model: AutoModel) -> Records:
    """They follow from the model's stored sample of held-out rows."""
    rows = model.users_rows(model.held_out).gather("reading the model")
    if not len(rows):
        raise ValueError(
            "This model has kept no rows to compare a query with: update it with some."
        )
    width = len({feature.column for feature in model.features})
    count = np.clip(_USUAL_CELLS // width, _FEWEST_USUAL_ROWS, _MOST_USUAL_ROWS)
    return _representatives(rows, int(count))


def _table(
    positions: np.ndarray,
    given: Block,
    values: np.ndarray,
    intercept: np.ndarray,
    names: list[str],
    places: dict[str, int],
    classes: np.ndarray | None,
    column: int | None,
) -> pd.DataFrame:
    """``places`` says where the used columns stand in the ``given`` block."""
    count, width = len(values), 1 + len(names)
    values = values.reshape(count, len(places), -1)
    chosen = explained_columns(intercept + values.sum(axis=1), column)
    contributions = np.zeros((count, width))
    cells = np.full((count, width), None, object)
    used = [at for at, name in enumerate(names, start=1) if name in places]
    contributions[:, 0], contributions[:, used] = intercept[chosen], values[range(count), :, chosen]
    for at, place in zip(used, places.values(), strict=True):
        cells[:, at] = pd.Series(column_at(given, place)).to_numpy(object)
    columns = {
        "query": np.repeat(positions, width),
        "part": np.tile(["intercept", *["column"] * (width - 1)], count),
        "name": np.tile(["intercept", *names], count),
        "value": cells.ravel(),
        "contribution": contributions.ravel(),
        "label": None if classes is None else np.repeat(classes[chosen], width),
    }
    index = pd.RangeIndex(positions[0] * width, (positions[-1] + 1) * width)
    types = shapley_column_types(classes)
    return pd.DataFrame({name: pd.Series(columns[name], index, types[name]) for name in types})


def shapley_column_types(classes: np.ndarray | None) -> dict[str, Any]:
    types = {"query": np.int64, "part": "str", "name": "str", "value": object}
    return types | {"contribution": float} | label_type(classes)


def explain_by_column(
    model: AutoModel, schema: Schema, given: Rows, X: Rows, column: int | None
) -> Rows:
    """Blocks that are DataFrames. ``X`` is the ``given`` table in codes.

    ``column`` is a class's place. None stands for the second of two, or else for the likeliest.
    """
    if column is None and model.classes is not None and len(model.classes) == 2:
        column = 1
    shapley = shapley_of(model)
    table = partial(
        _table,
        intercept=shapley.intercept,
        names=schema.names,
        places=dict(zip(schema.used, schema.places(given.like), strict=True)),
        classes=model.classes,
        column=column,
    )
    values = shapley.values(model, X)
    return values.positions().map(table, given, values, like=OPAQUE, label="explain")


def largest_contributions(parts: pd.DataFrame, most: int) -> pd.DataFrame:
    """One query's intercept, the columns that move it most, and any others together."""
    intercept, columns = parts[parts["part"] == "intercept"], parts[parts["part"] == "column"]
    columns = columns[columns["contribution"] != 0]
    columns = columns.sort_values("contribution", key=np.abs, ascending=False, kind="stable")
    if len(columns) <= most + 1:
        return pd.concat([intercept, columns])
    total = columns["contribution"][most:].sum()
    name = f"{len(columns) - most} other columns"
    others = intercept.assign(part="others", name=name, contribution=total)
    return pd.concat([intercept, columns[:most], others])


def value_text(value: Any) -> str:
    """A column's value, short enough for a table or a picture."""
    if pd.isna(value):
        return "(missing)"
    if isinstance(value, float | np.floating):
        number = float(value)
        return f"{number:.0f}" if number.is_integer() and abs(number) < 1e15 else f"{number:.6g}"
    return str(value).removesuffix(" 00:00:00")
