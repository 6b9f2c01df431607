"""The memory settings that large jobs need, applied to the workers of any cluster."""

import ctypes
import os
import platform
from typing import Any

import dask
from distributed import Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Below the 70% of its limit at which Dask starts to spill.
_TRIM_ABOVE_SHARE = 0.65
_TRIM_MILLISECONDS = 250
_SHUFFLE_BUFFER_BYTES = 100 * 2**20


def dask_default(key: str) -> Any:
    """The value that a Dask setting has if nobody changes it."""
    return dask.config.get(key, config=dask.config.merge(*dask.config.defaults))


class WorkerMemory(WorkerPlugin):
    """Reuses freed memory, returns it when the worker runs short, and bounds a shuffle's buffer.

    A setting that the user has changed on a worker is left alone.
    """

    name = "kfc-dask-memory"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        # By default a shuffle fills a gibibyte before it waits for the other workers.
        buffer = "distributed.p2p.comm.buffer"
        if dask.config.get(buffer) == dask_default(buffer):
            worker.plugins["shuffle"].memory_limiter_comms.limit = _SHUFFLE_BUFFER_BYTES
        if platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL(None)
            self._keep_freed_memory(libc)
            self._trim_when_short(libc, worker)

    def _keep_freed_memory(self, libc: ctypes.CDLL) -> None:
        """Dask's nanny has glibc return every freed array, and fresh pages are slow to touch."""
        trim = "MALLOC_TRIM_THRESHOLD_"
        from_nanny = str(dask_default("distributed.nanny.pre-spawn-environ")[trim])
        if os.environ.get(trim) == from_nanny and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
            libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)

    def _trim_when_short(self, libc: ctypes.CDLL, worker: Worker) -> None:
        """Return the holes between live arrays, which glibc would keep.

        Dask counts them as used and pauses the worker, which then frees no more and waits for ever.
        """
        if not (limit := worker.memory_manager.memory_limit):
            return

        def trim() -> None:
            if worker.monitor.get_process_memory() > _TRIM_ABOVE_SHARE * limit:
                libc.malloc_trim(0)

        worker.periodic_callbacks[self.name] = timer = PeriodicCallback(trim, _TRIM_MILLISECONDS)
        timer.start()
