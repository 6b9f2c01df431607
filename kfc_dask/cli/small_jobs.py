"""Small inputs run in the command's own process, since a cluster takes longer to start."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from pathlib import Path

import dask

from kfc_dask.arrays.plan import Workers
from kfc_dask.store.locations import Location

SMALL_BYTES = 4_000_000


def is_small(data: Location) -> bool:
    """Whether it is on this machine, and its files are small in all."""
    if not data.is_local:
        return False
    tops = (Path(top.url) for top in ([data] if Path(data.url).exists() else data.matches()))
    files = (file for top in tops for file in (top.rglob("*") if top.is_dir() else [top]))
    sizes = (file.stat().st_size for file in files if file.is_file())
    return all(total <= SMALL_BYTES for total in accumulate(sizes))


@contextmanager
def own_threads() -> Iterator[None]:
    # Unlike Dask's usual threads, these do not hold up the exit after Ctrl-C until their tasks end.
    with ThreadPool(Workers.current().cores) as pool, dask.config.set(pool=pool):
        yield
