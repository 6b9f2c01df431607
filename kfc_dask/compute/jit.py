"""The ways a function is compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.extending import overload

from kfc_dask.compute.cache import ContentCache

# No fastmath: it would drop the handling of infinities. No `parallel`: Dask owns the threads.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INLINED = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True, **_OPTIONS}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an entry point, cached on disk where some folder can be written."""
    routine = njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba found no writable cache folder
        routine._cache = ContentCache(function)  # what `cache=True` does, with our key
    return routine


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper of inner loops. Reference counts are off, so it cannot allocate."""
    return njit(**_INLINED)(function)


def inlined_for(numpy_function: Callable[..., Any]) -> Callable[..., Any]:
    """Inline the decorated helper wherever compiled code calls ``numpy_function``."""

    def register(helper: Callable[..., Any]) -> None:
        overload(numpy_function, jit_options=_INLINED, strict=False)(lambda *types: helper)

    return register
