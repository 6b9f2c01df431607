"""The ways a function is compiled, and a disk cache keyed on all that the code depends on.

Numba's own key covers a routine's file, but not the helpers and constants that it inlines.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

import locket
from llvmlite import binding
from numba import config, njit
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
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
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True, **_OPTIONS}
# How long a process waits for another one to compile a routine, before it does so itself.
_WAIT_SECONDS = 120

Function: TypeAlias = Callable[..., Any]


def _compile_once(compile_signature: Function, lock_path: Path, signature: Any) -> Any:
    """Of the processes that share a cache, one compiles, and the others load its result."""
    with global_compiler_lock, ExitStack() as held:
        # Numba sets itself up at its first load, and other processes should not wait for that.
        cpu_target.target_context.refresh()
        # The lock only saves work, so a file system without locks is no error.
        with suppress(OSError, locket.LockError):
            held.enter_context(locket.lock_file(lock_path, timeout=_WAIT_SECONDS))
        return compile_signature(signature)


def compiled(function: Function) -> Function:
    """Compile an entry point at its first call, cached on disk where some folder can be written.

    Let the caller allocate its results: NumPy's constructors take longer to compile than a loop.
    """
    routine = njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba found no writable cache folder
        routine._cache = ContentCache(function)  # what `cache=True` does, with our key
        lock_path = Path(routine._cache.cache_path, f"{routine._cache._impl.routine}.lock")
        routine.compile = partial(_compile_once, routine.compile, lock_path)
    return routine


def _register(function: Function, choose: Function) -> None:
    # Unlike `njit`, an overload is not compiled again for each constant among its arguments.
    overload(function, jit_options=_INLINED, strict=False)(choose)


def inlined(function: Function) -> Function:
    """Compile a helper of inner loops. Reference counts are off, so it cannot allocate."""
    _register(function, lambda *types: function)
    return function


def inlined_for(numpy_function: Function) -> Function:
    """Inline the decorated helper wherever compiled code calls ``numpy_function``."""
    return lambda helper: _register(numpy_function, lambda *types: helper)


def inlined_unless(kind: type, special: Function) -> Function:
    """Like ``inlined``, but ``special`` runs where the first argument is a named tuple of ``kind``.

    The choice is made while compiling, so a job never pays for compiling the other one.
    """

    def register(general: Function) -> Function:
        _register(general, lambda *types: special if types[0].instance_class is kind else general)
        return general

    return register
