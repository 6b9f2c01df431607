"""Adaptive scaling for batch queues, where one job holds several workers.

Dask's own compares a number of workers with a number of jobs, and looks for an ended worker under
its job's name. So it asks for the wrong amount, and never replaces a job.
"""

import math
import time
from functools import partial
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Adaptive


def _job_of(worker_name: str, processes: int) -> str:
    """``dask worker`` numbers its processes only when there are several."""
    return worker_name.rpartition("-")[0] if processes > 1 else worker_name


def _group(processes: int, worker: Any) -> str:
    return _job_of(str(worker.name), processes)


class JobAdaptive(Adaptive):
    """``minimum`` and ``maximum`` count workers; all else here counts whole jobs."""

    def __init__(self, cluster: Any, **options: Any) -> None:
        self.processes = cluster._dummy_job.worker_processes
        self.patience = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        self.last_seen: dict[str, float] = {}
        super().__init__(cluster, worker_key=partial(_group, self.processes), **options)

    @property
    def plan(self) -> set[str]:
        return set(self.cluster.worker_spec)

    @property
    def requested(self) -> set[str]:
        return set(self.cluster.workers)

    @property
    def observed(self) -> set[str]:
        return {_job_of(str(name), self.processes) for name in self.cluster.observed}

    async def safe_target(self) -> int:
        jobs = math.ceil(await super().safe_target() / self.processes)
        return jobs - 1 if jobs > 1 and jobs * self.processes > self.maximum else jobs

    async def recommendations(self, target: int) -> dict[str, Any]:
        """First forget the jobs whose workers have all gone, so that new ones are asked for."""
        now = time.monotonic()
        self.last_seen |= dict.fromkeys(self.observed & self.plan, now)
        # A worker that its nanny restarts is back within this time.
        if ended := [job for job, when in self.last_seen.items() if now - when > self.patience]:
            await self.scale_down(ended)
        return await super().recommendations(target)

    async def scale_up(self, n: int) -> None:
        await super().scale_up(n * self.processes)

    async def workers_to_close(self, target: int) -> list[str]:
        idle = await super().workers_to_close(target * self.processes)
        return list({_job_of(str(name), self.processes) for name in idle} & self.plan)

    async def scale_down(self, workers: list[str]) -> None:
        """Let the workers of these jobs hand their results on, then cancel the jobs."""
        names = [n for n in self.cluster.observed if _job_of(str(n), self.processes) in workers]
        if names:
            await self.scheduler.retire_workers(names=names, remove=True, close_workers=True)
        await self.cluster.scale_down(workers)
        for job in workers:  # a later job may get the same name
            self.last_seen.pop(job, None)
