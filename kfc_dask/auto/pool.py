"""The pool of an Auto fit: a race on one fold picks the members, which are then cross-fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from kfc_dask.arrays.blocks import Records
from kfc_dask.arrays.execute import active_client, is_remote, one_blas_thread
from kfc_dask.arrays.plan import usable_threads
from kfc_dask.auto.folds import TrainingTable
from kfc_dask.auto.settings import Settings
from kfc_dask.auto.stack import Stack, mean_loss
from kfc_dask.components.objectives import LogLinkSquaredError, Objective, Tweedie
from kfc_dask.io.store.scratch import Scratch
from kfc_dask.pool.bagging import Bagged, CodedTable, FoldModel, FoldTask, Member, TrainingRows
from kfc_dask.pool.booster import BoostedTrees, Booster
from kfc_dask.pool.estimator_members import EstimatorMember, LinearMember
from kfc_dask.pool.joint_boosting import fit_together, workers_for
from kfc_dask.pool.members import Pool
from kfc_dask.pool.network import NeuralNetwork
from kfc_dask.pool.specs import resolve_estimators, row_budget, row_budgets
from kfc_dask.pool.training import fit_all, warn_of_unweighted

BOOSTER, _LOG_BOOSTER, _BOOSTER_BY_TIME = "lightgbm", "lightgbm_log", "lightgbm_by_time"
# The network leads if it alone has at most this share of the booster's loss. It takes the second
# number of rows to tell that it does not.
_LEADING_LOSS, _FEWEST_TELLING_ROWS = 0.9, 150
# A larger table holds its race on a sample of the second size, and then fits that fold anew.
_RACED_WHOLE, _RACE_ROWS = 100_000, 40_000
# There longer steps cost hardly any accuracy, and the race needs still less of that.
_PACE_OF_MANY_ROWS, _PACE_OF_TRIAL = 1.7, 2.4
# Beyond this many rows times outputs the steps go on growing, by this power and up to this factor.
# Trees of so many rows hardly overfit, and every tree is later walked for each row.
_HUGE_SCORES, _HUGE_POWER, _MOST_HUGE_PACE = 1_500_000, 0.4, 2.8
# A member's gain shrinks as the rows grow, and its cost does not.
_GAIN_FACTOR_OF_TRIAL = 4
# Fewer rows than the second number cannot tell which candidate will get no weight.
_JUDGING_ROWS, _FEWEST_JUDGING_ROWS = 30_000, 1500
# Errors grow if those of the upper half of the predictions are this many times those of the lower.
# A tie is a difference of under so many standard errors.
_GROWING_ERRORS, _TIE = 1.5, 1.5

# The candidates beside the booster and the linear model, in the order in which they are tried.
# These boosters only add to the first one, so they take longer steps and draw no rows for a tree.
CANDIDATES: dict[str, Callable[[Settings], Member]] = {
    "neural_network": lambda settings: NeuralNetwork(settings.effort.network_steps),
    "extra_trees": lambda settings: _booster(
        settings, pace=2.2, bagging_fraction=1.0, extra_trees=True, min_data_in_leaf=5
    ),
    "shallow_trees": lambda settings: _booster(
        settings,
        pace=1.8,
        bagging_fraction=1.0,
        max_depth=5,
        num_leaves=32,
        feature_fraction=0.5,
        lambda_l2=3.0,
        min_data_in_leaf=5,
    ),
}


def _booster(settings: Settings, pace: float = 1.0, **lightgbm_settings: Any) -> BoostedTrees:
    return BoostedTrees(lightgbm_settings, pace * settings.effort.learning_rate)


def _linear_member(
    settings: Settings, objective: Objective, classes: np.ndarray | None
) -> dict[str, Member]:
    """The user's ``estimators_params`` may name the usual one."""
    estimators = replace(settings.smoother.pool, max_train_rows="auto").estimators(settings.seed)
    if isinstance(objective, Tweedie) and not settings.smoother.pool.params:
        spec = "tweedie_regressor", {"power": objective.power, "link": "log", "alpha": 1e-3}
        estimators = resolve_estimators([spec], None, "regressor", settings.seed)
    return {name: LinearMember(name, each, classes) for name, each in estimators.items()}


def _fit(member: Member, task: FoldTask, rows: TrainingRows) -> FoldModel:
    train = task.train.of_table(rows)
    stop = task.stop and task.stop.of_table(rows)
    return member.fit(replace(task, train=train, stop=stop))


def _gathered(wanted: TrainingRows, rows: TrainingRows) -> Records:
    return wanted.of_table(rows).gathered()


@dataclass
class CrossFitter:
    """Fits members without one fold at a time, and remembers the models that it has made.

    No model learns from more than ``most_rows``.
    """

    table: TrainingTable
    coded: CodedTable
    objective: Objective
    settings: Settings
    classes: np.ndarray | None
    most_rows: int
    rows: Any
    pace: float = 1.0
    members: dict[str, Member] = field(default_factory=dict)
    models: dict[tuple[str, int], FoldModel] = field(default_factory=dict)

    def budget(self, name: str) -> int:
        given = self.settings.smoother.pool.max_train_rows
        wanted = given
        if isinstance(given, Mapping):
            by_name = {key.lower(): value for key, value in given.items()}
            wanted = by_name.get(BOOSTER if name == _LOG_BOOSTER else name, "auto")
        if wanted == "auto":
            member = self.members[name]
            return min(member.budget(self.coded) * workers_for(member, self.rows), self.most_rows)
        return min(row_budget(None, wanted, self.coded.rows, 1), self.most_rows)

    def selection(self, folds: tuple[int, ...], most: int) -> TrainingRows:
        count = int(self.table.fold_sizes[list(folds)].sum())
        total = len(self.table.rows)
        if not count:
            raise ValueError("A fold has no rows: give more rows or groups.")
        # The margin makes it all but certain that enough ranks lie below the limit.
        limit = int(total * min((1.1 * most + 100) / count, 1.0))
        return TrainingRows([], folds, limit, min(count, most))

    def _task(self, name: str, fold: int, threads: int) -> FoldTask:
        plan = self.table.plan
        train = self.selection(plan.learned_from(fold), self.budget(name))
        boosters = [
            m for (n, _), m in self.models.items() if n == BOOSTER and isinstance(m, Booster)
        ]
        return FoldTask(
            train,
            self.selection((fold,), len(self.table.rows)) if fold in plan.held_out else None,
            self.members[name].encoding(self.coded),
            self.objective,
            self.settings.seed + fold,
            threads,
            self.pace,
            earlier=[model for (owner, _), model in self.models.items() if owner == name],
            difficulty=train.count * max((len(each.arrays[0]) for each in boosters), default=0),
        )

    def fit(self, members: dict[str, Member], folds: list[int]) -> None:
        """Fit the models that are not there yet, side by side."""
        self.members |= members
        wanted = [(n, fold) for n in members for fold in folds if (n, fold) not in self.models]
        n_jobs = self.settings.smoother.pool.n_jobs
        cores = n_jobs if n_jobs and n_jobs > 0 else usable_threads()
        if active_client() and is_remote():  # other machines' cores are not ours to take
            cores = 1
        # A second thread only spins on a small table.
        threads = max(cores // max(len(wanted), 1), 1) if self.most_rows > _RACED_WHOLE else 1
        fits = {}
        for name, fold in wanted:
            member = members[name]
            task = self._task(name, fold, threads)
            needed = -(-task.train.count // member.budget(self.coded))
            if (workers := min(needed, workers_for(member, self.rows))) > 1:
                self.models[name, fold] = fit_together(member, task, self.rows, workers)
            else:
                fits[name, fold] = partial(_fit, member, task), self.rows
        self.models |= dict(zip(fits, fit_all(list(fits.values()), cores), strict=True))

    def bagged(self, name: str, folds: list[int]) -> Bagged:
        models, encoding = [self.models[name, f] for f in folds], self.members[name].encoding
        return Bagged(models, encoding(self.coded), self.classes, self.table.plan.ordered)

    def rows_seen(self, name: str) -> int:
        """By the member's models together; where a budget cuts them, by one."""
        plan, budget = self.table.plan, self.budget(name)
        wanted = self.table.fold_sizes[list(plan.learned_from(0))].sum()
        return int(self.table.fold_sizes.sum() if budget >= wanted else budget)


class _Race:
    """Candidates that are fitted without one fold and judged on it. That is the latest period."""

    def __init__(self, fitter: CrossFitter) -> None:
        self.fitter, self.fold = fitter, fitter.table.plan.held_out[-1]
        wanted = fitter.selection((self.fold,), _JUDGING_ROWS)
        (self.rows,) = fit_all([(partial(_gathered, wanted), fitter.rows)], 1)
        self.predictions: dict[str, np.ndarray] = {}

    def enter(self, members: dict[str, Member]) -> None:
        self.fitter.fit(members, [self.fold])
        with one_blas_thread:
            for name in members:
                member = self.fitter.bagged(name, [self.fold])
                self.predictions[name] = member.predict_proba(self.rows.points)

    def loss(self, names: list[str]) -> float:
        """Of a stack of these members."""
        objective, P = self.fitter.objective, np.hstack([self.predictions[name] for name in names])
        stack = Stack.fitted(objective, self.rows, P, ordered=self.fitter.table.plan.ordered)
        return mean_loss(objective, self.rows, stack.scores(P))

    def for_other_folds(self, name: str) -> Member:
        """The member, with what the race has shown of the work that it deserves."""
        member = self.fitter.members[name]
        if isinstance(member, NeuralNetwork) and len(self.rows) >= _FEWEST_TELLING_ROWS:
            return replace(member, leads=self.loss([name]) < _LEADING_LOSS * self.loss([BOOSTER]))
        return member

    def winners(self, kept: list[str], least_gain: float) -> list[str]:
        """``kept``, and then the candidate that gains most, for as long as one gains enough."""
        kept, lowest = list(kept), self.loss(kept)
        while left := [name for name in self.predictions if name not in kept]:
            loss, best = min((self.loss([*kept, name]), name) for name in left)
            if loss >= lowest * (1 - least_gain):
                break
            kept, lowest = [*kept, best], loss
        return [name for name in self.predictions if name in kept]


def _log_link_wins(race: _Race) -> bool:
    """It also takes a tie if errors grow with the mean: the keys' effects will then multiply."""
    y = race.rows.target
    plain, logged = (race.predictions[name][:, 0] for name in (BOOSTER, _LOG_BOOSTER))
    excess = race.rows.weights * ((y - logged) ** 2 - (y - plain) ** 2)
    low, high = np.array_split(np.abs(y - logged)[np.argsort(logged)], 2)
    errors_grow = len(high) > 0 and high.mean() > _GROWING_ERRORS * low.mean()
    return bool(excess.mean() < errors_grow * _TIE * excess.std() / np.sqrt(len(y)))


def _with_the_better_link(race: _Race, settings: Settings) -> None:
    """Enter a booster with each link. If the log link wins, it becomes the model's."""
    fitter, plain = race.fitter, _booster(settings)
    logged = LogLinkSquaredError().adapted(race.rows.target, race.rows.target[:, None])
    race.enter({BOOSTER: plain, _LOG_BOOSTER: replace(plain, objective=logged)})
    if _log_link_wins(race):
        fitter.objective = logged
        fitter.models[BOOSTER, race.fold] = fitter.models.pop((_LOG_BOOSTER, race.fold))
        race.predictions[BOOSTER] = race.predictions[_LOG_BOOSTER]
    del race.predictions[_LOG_BOOSTER]  # the two are too alike to pay for both


def _check_row_budgets(settings: Settings) -> None:
    """``max_train_rows`` may name any member of the usual pool, even one that then drops out."""
    pool = settings.smoother.pool
    linear = replace(pool, max_train_rows="auto").estimators(settings.seed)
    names = [BOOSTER, *CANDIDATES, _BOOSTER_BY_TIME, *linear]
    names += ["tweedie_regressor"] if pool.kind == "regressor" else []
    row_budgets(dict.fromkeys(names), pool.max_train_rows, 1, 1)


def _raced(fitter: CrossFitter, *, may_use_log_link: bool) -> dict[str, Member]:
    """The members that pay for their time. The fitter keeps their models, and the better link."""
    settings, race = fitter.settings, _Race(fitter)
    _check_row_budgets(settings)
    if may_use_log_link:
        _with_the_better_link(race, settings)
    else:
        race.enter({BOOSTER: _booster(settings)})
    fitter.objective = fitter.objective.adapted(race.rows.target, race.predictions[BOOSTER])
    candidates = {name: make(settings) for name, make in CANDIDATES.items()}
    if fitter.coded.times:
        candidates[_BOOSTER_BY_TIME] = replace(_booster(settings), with_times=True)
    linear = _linear_member(settings, fitter.objective, fitter.classes)
    race.enter(candidates | linear)
    keeps_all = settings.effort.keeps_doubtful_members and len(race.rows) < _FEWEST_JUDGING_ROWS
    kept = [BOOSTER, *linear, *(candidates if keeps_all else [])]
    factor = _GAIN_FACTOR_OF_TRIAL if fitter.most_rows < len(fitter.table.rows) else 1
    names = race.winners(kept, factor * settings.effort.least_gain)
    return {name: race.for_other_folds(name) for name in names}


def _confirmed(fitter: CrossFitter, members: dict[str, Member]) -> dict[str, Member]:
    """The winners of a trial that still gain on one whole fold, where the booster is better."""
    kept = [n for n, each in members.items() if n == BOOSTER or isinstance(each, LinearMember)]
    if len(kept) == len(members):
        return members
    race = _Race(fitter)
    fitter.fit({BOOSTER: members[BOOSTER]}, fitter.table.plan.held_out)
    race.enter(members)
    return {name: members[name] for name in race.winners(kept, fitter.settings.effort.least_gain)}


def _own_members(settings: Settings, classes: np.ndarray | None) -> dict[str, Member]:
    estimators = settings.smoother.pool.estimators(settings.seed)
    if any(isinstance(each, FrozenEstimator) for each in estimators.values()):
        raise ValueError(
            "A frozen estimator cannot read the columns as they are prepared here. Use "
            "MixCOBRARegressor(aggregator='residual_mean', metric='auto') with it."
        )
    return {name: EstimatorMember(name, each, classes) for name, each in estimators.items()}


def _pace_of_many(scores: int) -> float:
    factor = np.clip((scores / _HUGE_SCORES) ** _HUGE_POWER, 1.0, _MOST_HUGE_PACE)
    return _PACE_OF_MANY_ROWS * float(factor)


def fit_auto_pool(
    settings: Settings,
    table: TrainingTable,
    coded: CodedTable,
    objective: Objective,
    classes: np.ndarray | None,
    scratch: Scratch,
    *,
    may_use_log_link: bool,
) -> tuple[Pool, Objective]:
    """The pool, and the objective with the link that it was fitted for."""
    total = len(table.rows)
    plan = table.plan
    rows = table.for_tasks(scratch)
    fitter = CrossFitter(table, coded, objective, settings, classes, total, rows)
    if settings.estimators is not None:
        members = _own_members(settings, classes)
        if table.rows.like.weight is not None:
            warn_of_unweighted(settings.smoother.pool.estimators(settings.seed))
    elif total <= _RACED_WHOLE:
        members = _raced(fitter, may_use_log_link=may_use_log_link)
    else:
        trial = replace(fitter, most_rows=_RACE_ROWS, pace=_PACE_OF_TRIAL, members={}, models={})
        members = _raced(trial, may_use_log_link=may_use_log_link)
        fitter.objective, fitter.pace = trial.objective, _pace_of_many(total * coded.outputs)
        members = _confirmed(fitter, members)
    # The booster goes first, since the others take the table's difficulty from it.
    fitter.fit(dict([next(iter(members.items()))]), plan.held_out)
    fitter.fit(members, plan.held_out)
    folds = list(range(len(table.fold_sizes)))
    fitter.fit(members, folds)
    bagged = {name: fitter.bagged(name, folds) for name in members}
    return Pool(
        bagged, {name: fitter.rows_seen(name) for name in members}, classes
    ), fitter.objective
