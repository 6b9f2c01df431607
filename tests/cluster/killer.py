"""A preload for ``dask worker`` that kills whichever worker starts a chosen task of a command."""

import os
import signal
from pathlib import Path

from distributed import WorkerPlugin


class Killer(WorkerPlugin):
    def transition(self, key, start, finish, **_):
        if finish != "executing":
            return
        folder = Path(os.environ["KFC_DASK_TEST_FOLDER"])
        with (folder / "counter").open("ab", buffering=0) as shared:
            shared.write(b".")
            if shared.tell() == int((folder / "fatal-task").read_text()):
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)


async def dask_setup(worker):
    await worker.plugin_add(Killer(), name="killer")
