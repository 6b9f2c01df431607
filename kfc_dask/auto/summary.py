"""What each step of an Auto model earned on held-out rows."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Records
from kfc_dask.auto.corrections import Progress
from kfc_dask.auto.keyed import MIX
from kfc_dask.auto.model import CORRECTED, CorrectedStack
from kfc_dask.components.objectives import LogLoss, Objective
from kfc_dask.pool.bagging import NO_FOLD
from kfc_dask.pool.members import Pool

_STACK, _NO_CORRECTION = "stack", "no local correction helps"


def _scores(steps: CorrectedStack, rows: Records, means: np.ndarray) -> dict[str, float]:
    objective = steps.objective
    losses = objective.losses(rows.target, means)
    errors = objective.observed(rows.target) - means

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    weights = rows.weights
    if isinstance(objective, LogLoss):
        return {
            "brier": mean((errors**2).sum(axis=1)),
            "log_loss": mean(losses),
            "error_rate": mean(means.argmax(axis=1) != rows.target),
        }
    errors = errors[:, 0]
    if exposure := steps.exposure:  # back from rates to the user's own rows
        sizes, weights = rows.points[:, exposure.feature], exposure.undone(rows).weights
        errors = errors * sizes
        losses = losses * sizes ** (2 - getattr(objective, "power", 0))
    scores = {"rmse": mean(errors**2) ** 0.5, "mae": mean(np.abs(errors))}
    return scores if objective.name.endswith("_error") else scores | {"deviance": mean(losses)}


def _main_loss(objective: Objective) -> str:
    """The column that the objective minimises."""
    names = {"squared_error": "rmse", "absolute_error": "mae", "log_loss": "log_loss"}
    return names.get(objective.name, "deviance")


def _members_and_stack(
    steps: CorrectedStack, pool: Pool, rows: Records, P: np.ndarray
) -> dict[str, dict[str, float]]:
    means = dict(zip(pool.members, np.hsplit(P, len(pool.members)), strict=True))
    means[_STACK] = steps.means(steps.stack.scores(P))
    return {name: _scores(steps, rows, each) for name, each in means.items()}


def _noise_left(steps: CorrectedStack, progress: Progress) -> float:
    """The share of the stack's variance between the folds' models that the corrections leave.

    Sums of residuals only add to the scores, and leave all of it. The mix's boosters blend the
    scores with the neighbours' targets. The best blend of two estimates weighs each by the share
    of its loss that remains, so the square of that share is left of its variance.
    """
    rows, name = progress.rows, _main_loss(steps.objective)
    for before, after in pairwise(progress.stages):
        if after == f"+ {MIX}":
            unmixed, mixed = (
                _as_squared_errors(steps, rows, progress.stages[each])[name]
                for each in (before, after)
            )
            return float(min(mixed / (unmixed or 1.0), 1.0) ** 2)
    return 1.0


def _powers(names: pd.Index) -> np.ndarray:
    """The power of each score that grows as a squared error does."""
    return np.where(names.isin(["rmse", "mae", "error_rate"]), 2, 1)


def _as_squared_errors(steps: CorrectedStack, rows: Records, scores: np.ndarray) -> pd.Series:
    """The rows' losses at these scores, each to the power at which it grows as a squared error."""
    losses = pd.Series(_scores(steps, rows, steps.means(scores)))
    return losses ** _powers(losses.index)


def bagging_ratios(
    steps: CorrectedStack, pool: Pool, rows: Records, progress: Progress
) -> pd.DataFrame:
    """From the rows that are in no fold: the scores of the folds' mean over those of one fold."""
    rows = rows[rows.fold == NO_FOLD]
    members = list(pool.members.values())
    if not len(rows):
        return pd.DataFrame()

    def scored(P: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(_members_and_stack(steps, pool, rows, P))

    by_fold = [
        np.hstack([member.mean_of([member.models[fold]], rows.points) for member in members])
        for fold in range(len(members[0].models))
    ]
    single = sum(map(scored, by_fold)) / len(by_fold)
    ratios = (scored(np.mean(by_fold, axis=0)) / single).fillna(1.0).clip(0.5, 1.0)
    if not progress.stages or not np.isfinite(by_fold).all():
        return ratios
    # One fold's noise is a larger share of what the corrections have left than of the stack's loss.
    held, powers = progress.rows, _powers(ratios.index)
    stacked, corrected = (
        _as_squared_errors(steps, held, each) for each in (held.base, progress.scores)
    )
    noise = _noise_left(steps, progress) * stacked * (1 - ratios[_STACK] ** powers)
    ratios[CORRECTED] = (1 - noise / corrected).fillna(1.0).clip(0.5, 1.0) ** (1 / powers)
    return ratios


def summary_of(
    steps: CorrectedStack, pool: Pool, progress: Progress, ratios: pd.DataFrame, name: str
) -> pd.DataFrame:
    """A row for each member, the stack, each correction on top of the earlier ones, and all."""
    rows = progress.rows
    lines = _members_and_stack(steps, pool, rows, rows.predictions)
    stages = progress.stages or {_NO_CORRECTION: progress.scores}
    for stage, scores in (stages | {name: progress.scores}).items():
        lines[stage] = _scores(steps, rows, steps.means(scores))
    table = pd.DataFrame(lines)
    for line in table if len(ratios) else ():
        # The last two lines both have all the corrections.
        own = CORRECTED if line in table.columns[-2:] else line
        table[line] *= ratios[own if own in ratios else _STACK].to_numpy()
    # The stack and the corrections were tuned on these rows, and a member only stopped on them.
    for line in table.columns[len(pool.members) :]:
        tuned = replace(steps, corrections=[]) if line == _STACK else steps
        table[line] *= tuned.optimism(len(rows)) ** (2 / _powers(table.index))
    table = table.T
    losses = table[_main_loss(steps.objective)]
    table["vs_best_member"] = (losses / losses[list(pool.members)].min()).fillna(1.0)
    return table.rename_axis("model").reset_index()
