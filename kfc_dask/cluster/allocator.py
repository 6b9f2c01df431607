"""Workers keep freed memory for the next array, and hand it back when they run short."""

import ctypes
import platform

from distributed import Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

# Dask has glibc return every freed array to the system, and fresh pages are slow to touch.
KEEP_FREED = {"MALLOC_TRIM_THRESHOLD_": 64 * 2**20, "MALLOC_MMAP_THRESHOLD_": 32 * 2**20}
# Below the 70% of its limit at which Dask starts to spill.
_SHORT_SHARE = 0.65
_MILLISECONDS = 250


class TrimWhenShort(WorkerPlugin):
    """Returns the holes between live arrays, which glibc would keep.

    Dask counts them as used and pauses the worker. It then frees no more, and would wait for ever.
    """

    name = "kfc-dask-trim"

    def setup(self, worker: Worker) -> None:
        limit = worker.memory_manager.memory_limit
        if not limit or platform.libc_ver()[0] != "glibc":
            return
        libc = ctypes.CDLL(None)

        def trim() -> None:
            if worker.monitor.get_process_memory() > _SHORT_SHARE * limit:
                libc.malloc_trim(0)

        worker.periodic_callbacks[self.name] = timer = PeriodicCallback(trim, _MILLISECONDS)
        timer.start()
