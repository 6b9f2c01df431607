"""One thread a task: BLAS, OpenMP and joblib inside tasks would oversubscribe the cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import joblib
import sklearn  # noqa: F401  (loads OpenMP, so that the controller finds it)
from threadpoolctl import ThreadpoolController


@cache
def _pools(api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=api)


class _BlasLimit:
    """BLAS has one setting a process: the first task in lowers it, the last one out restores it."""

    def __init__(self) -> None:
        self.lock, self.users, self.limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.limit.enter_context(_pools("blas").limit(limits=1))
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.limit.close()


one_blas_thread = _BlasLimit()


@contextmanager
def one_thread() -> Iterator[None]:
    with one_blas_thread, _pools("openmp").limit(limits=1), joblib.parallel_config("sequential"):
        yield
