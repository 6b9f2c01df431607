"""The Auto estimators' own members."""

import lightgbm
import numpy as np
import pytest

from kfc_dask import AutoCOBRARegressor
from kfc_dask.arrays.blocks import Records
from kfc_dask.auto import pool
from kfc_dask.components.objectives import LogLoss, SquaredError
from kfc_dask.pool.bagging import CodedTable
from kfc_dask.pool.booster import Boosting, TreeEncoding
from kfc_dask.pool.network import NetworkEncoding, fit_network
from kfc_dask.schema.columns import Feature


def objective_for(classes):
    return LogLoss(classes) if classes else SquaredError()


def table(rows, seed, gaps_in):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(rows, 3)), rng.integers(70, size=(rows, 2))])
    y = np.sin(2 * X[:, 0]) + X[:, 1] * (X[:, 2] > 0) + 2 * (X[:, 3] % 7 == 0) + 2 * (X[:, 4] == 64)
    X[:, gaps_in] += np.where(rng.random((rows, len(gaps_in))) < 0.1, np.nan, 0)
    return X, y


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("constant", [False, True])
def test_our_walk_through_the_trees_gives_lightgbms_answers(classes, constant, monkeypatch):
    def train_and_keep(*arguments, **options):
        grown.append(train(*arguments, **options))
        return grown[0]

    train, grown = lightgbm.train, []
    monkeypatch.setattr(lightgbm, "train", train_and_keep)
    X, y = table(3000, 0, [0, 3])
    X, y = X * (not constant), np.digitize(y, [0, 1][: classes - 1]) if classes else y
    rows = Records(X, 1.0 * y)
    boosting = Boosting(objective_for(classes), categorical=[3, 4], seed=0, threads=1, pace=4.0)
    ours = boosting.fit(rows[:2500], rows[2500:])
    Q = table(700, 1, [0, 1, 2, 3, 4])[0]
    Q[:9, 3] = 99
    theirs = grown[0].predict(Q).reshape(len(Q), -1)
    expected = theirs if classes else ours.centre + ours.spread * theirs
    np.testing.assert_allclose(ours(Q)[:, classes == 2 :], expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_part_of_rows_that_were_binned_once_grows_the_same_trees(classes):
    rng = np.random.default_rng(0)
    X = rng.integers(8, size=(3000, 3)).astype(float)  # so that all rows give the same bins
    y = np.sin(X).sum(axis=1) + rng.normal(size=3000)
    y = 1.0 * np.digitize(y, [0, 1][: classes - 1]) if classes else y
    objective, train, stop = objective_for(classes), np.arange(500, 2900), np.arange(500)
    base = rng.normal(size=(3000, objective.outputs)) / 3
    rows = Records(X, y, weight=rng.uniform(0.5, 2, 3000), base=base)
    boosting = Boosting(objective, categorical=[], seed=0, threads=1, pace=4.0)
    found = boosting.fit_part(boosting.binned(rows), train, stop)
    np.testing.assert_allclose(found(X), boosting.fit(rows[train], rows[stop])(X), rtol=1e-9)


def test_a_fit_bins_its_table_once_for_all_boosters_and_folds(monkeypatch):
    def counting(self, rows):
        sizes.append(len(rows))
        return binned(self, rows)

    binned, sizes = Boosting.binned, []
    monkeypatch.setattr(Boosting, "binned", counting)
    X = np.random.default_rng(0).normal(size=(300, 3))
    model = AutoCOBRARegressor(random_state=0).fit(X, X.sum(axis=1))
    assert {"lightgbm", "extra_trees", "shallow_trees"} <= set(model.train_rows_)
    assert sizes == [300]


@pytest.mark.parametrize("classes", [0, 3])
def test_a_few_rows_walk_the_trees_to_the_same_bits_as_many(classes):
    X, y = table(400, 0, [0, 3])
    rows = Records(X, 1.0 * np.digitize(y, [0, 1]) if classes else y)
    boosting = Boosting(objective_for(classes), categorical=[3, 4], seed=0, threads=1)
    booster = boosting.fit(rows, stop=300)
    assert len(booster.trees.leaves) > 256  # so that one row takes several groups of trees
    for count in (1, 3):
        np.testing.assert_array_equal(booster.scores(X[:count]), booster.scores(X)[:count])


class Oracle:
    """A member that knows the law, but only if it gets no more than so many rows."""

    def __init__(self, most_rows):
        self.most_rows = most_rows

    def encoding(self, table):
        return np.asarray

    def budget(self, table):
        return table.rows

    def fit(self, task):
        knows = task.train.count <= self.most_rows
        return lambda X: knows * np.sin(3 * X[:, :1] * X[:, 1:2])


@pytest.mark.parametrize(("most_rows", "stays"), [(300, False), (3000, True)])
def test_the_winner_of_a_trial_stays_only_if_it_gains_on_a_whole_fold(
    most_rows, stays, monkeypatch
):
    monkeypatch.setattr(pool, "_RACED_WHOLE", 1000)
    monkeypatch.setattr(pool, "_RACE_ROWS", 300)
    monkeypatch.setattr(pool, "CANDIDATES", {"oracle": lambda settings: Oracle(most_rows)})
    X = np.random.default_rng(0).normal(size=(3000, 2))
    model = AutoCOBRARegressor(effort="fast", random_state=0).fit(X, np.sin(3 * X.prod(axis=1)))
    assert ("oracle" in model.train_rows_) == stays


@pytest.mark.parametrize(("is_smooth", "expected"), [(True, [400] * 4), (False, [400] + [200] * 3)])
def test_a_network_that_does_not_lead_takes_fewer_steps(is_smooth, expected, monkeypatch):
    taken = []

    def counted(train, stop, objective, steps, seed):
        taken.append(steps)
        return fit_network(train, stop, objective, steps, seed)

    monkeypatch.setattr("kfc_dask.pool.network.fit_network", counted)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 3))
    y = np.sin(X.sum(axis=1)) if is_smooth else np.sign(X[:, 0])
    model = AutoCOBRARegressor(random_state=0).fit(X, y + 0.1 * rng.normal(size=800))
    assert taken == expected
    assert repr(model.estimators_[:2]) == "[<Bagged: 4 x Booster>, <Bagged: 4 x Network>]"


def test_trees_read_unknown_categories_as_one_and_very_many_by_their_frequency():
    encoding = TreeEncoding.of_columns([0, 1, 2], np.array([0, 2, 5000]), rows=1000)
    assert encoding.categorical == [1]
    coded = np.array([[1e12, 2.0**40, 4], [-3, 1, 6], [0, 7, 7]])
    assert encoding(coded).tolist() == [[1e12, 2, 2], [-3, 1, 2], [0, 2, 3]]


@pytest.mark.parametrize("classes", [0, 2])
def test_the_network_learns_a_smooth_law(classes):
    X = np.random.default_rng(0).normal(size=(4000, 3))
    law = np.sin(2 * X[:, 0]) * X[:, 1]
    y = 1.0 * (law > 0) if classes else 1e6 + law
    rows = Records(X, y)
    network = fit_network(rows[:3000], rows[3000:3500], objective_for(classes), steps=600, seed=0)
    assert np.mean((network(X[3500:])[:, -1] - y[3500:]) ** 2) < 0.1 * y.var()


def test_the_network_also_reads_a_skewed_column_as_a_normal_score():
    rng = np.random.default_rng(0)
    normal = rng.normal(size=5000)
    X = np.column_stack([np.exp(normal), rng.integers(3, size=5000)])
    features = [Feature(name, name, "number") for name in ("income", "children")]
    encoding = NetworkEncoding.of(CodedTable(features, [0, 1], [], len(X), X, 1, 1e9))
    assert encoding(X).shape[1] == encoding.width == 3
    assert np.abs(encoding(X)[:, 2] - normal.clip(-2.8, 2.8)).mean() < 0.03
