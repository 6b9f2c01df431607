"""The ways a function is compiled, and a disk cache keyed on all that the code depends on.

Numba's own key covers a routine's file, but not the helpers and constants that it inlines.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba import config, njit
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.extending import overload

from kfc_dask.compute.lanes import TILE_BYTES


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@cache
def _sources(package: str) -> str:
    """Of a routine's own package and of this one, which has the helpers that it may inline.

    It is read as the routine is defined, and so describes the code that runs even after an upgrade.
    """
    modules = (file for name in {package, __package__} for file in files(name).iterdir())
    return _digest(sorted((m.name, m.read_bytes()) for m in modules if m.name.endswith(".py")))


_CPU = _digest(
    config.CPU_NAME or binding.get_host_cpu_name(), config.CPU_FEATURES, get_host_cpu_features()
)


class _NamedByContent(CompileResultCacheImpl):
    def __init__(self, function: Any) -> None:
        self.sources = _sources(function.__module__.rpartition(".")[0])
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        # The key is in the name because Numba numbers an index's files without a lock. Workers
        # that share a folder could otherwise read code for another version or CPU.
        self.routine = fullname.replace("<", "").replace(">", "")
        return super().get_filename_base(f"{fullname}-{self.sources}-{TILE_BYTES}-{_CPU}", abiflags)


class ContentCache(FunctionCache):
    _impl_class = _NamedByContent

    def save_overload(self, sig: Any, data: Any) -> None:
        """Save, and drop what other sources left. A full disk only costs the next compilation."""
        with suppress(OSError):
            super().save_overload(sig, data)
            for file in Path(self.cache_path).glob(f"{self._impl.routine}-*.nb[ic]"):
                if self._impl.sources not in file.name:
                    file.unlink(missing_ok=True)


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
