"""An Auto estimator's arguments, checked and resolved before any data is touched."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Effort:
    """How much a fit tries. It counts work and not seconds, so that a seeded fit repeats.

    Attributes
    ----------
    folds : int
        The members' folds on a table of ordinary size.
    least_gain : float
        The share of the loss that a member must save to stay in the pool.
    keeps_doubtful_members : bool
        Whether all members stay on a table that is too small to judge them.
    learning_rate : float
        A factor on the boosters' steps.
    network_steps : int
        The most steps of the MLP.
    neighborhoods, search_rows : int
        The most keyed neighbourhoods, and the size of a sample that they are searched on.
    metrics, metric_rounds : int
        The most corrections under a learned metric, and the most rounds for each start.
    """

    folds: int
    least_gain: float
    keeps_doubtful_members: bool
    learning_rate: float
    network_steps: int
    neighborhoods: int
    search_rows: int
    metrics: int
    metric_rounds: int


EFFORTS = {
    "fast": Effort(
        folds=3,
        least_gain=0.01,
        keeps_doubtful_members=False,
        learning_rate=2.4,
        network_steps=1500,
        neighborhoods=5,
        search_rows=40_000,
        metrics=0,
        metric_rounds=1,
    ),
    "normal": Effort(
        folds=4,
        least_gain=0.003,
        keeps_doubtful_members=True,
        learning_rate=1.25,
        network_steps=8000,
        neighborhoods=12,
        search_rows=100_000,
        metrics=2,
        metric_rounds=3,
    ),
    "best": Effort(
        folds=8,
        least_gain=0.0,
        keeps_doubtful_members=True,
        learning_rate=0.7,
        network_steps=40_000,
        neighborhoods=24,
        search_rows=400_000,
        metrics=4,
        metric_rounds=4,
    ),
}


@dataclass(frozen=True)
class Settings:
    """``objective`` is None where the fit chooses it, and ``estimators`` for the usual pool.

    ``smoother`` has the ``Recipe`` of a correction under a learned metric, and with it the
    arguments that the Auto estimators share with the others.
    """

    name: str
    objective: Any
    exposure: Any
    effort: Effort
    columns: Any
    split: str | None
    estimators: Any
    smoother: Any

    @property
    def seed(self) -> int:
        return self.smoother.seed

    @property
    def ordered(self) -> bool:
        return self.smoother.ordered

    @property
    def store(self) -> Any:
        return self.smoother.store
