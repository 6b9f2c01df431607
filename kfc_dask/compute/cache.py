"""Numba's disk cache, keyed on everything that the compiled code depends on.

Numba's own key covers a routine's file, but not the helpers and constants that it inlines.
"""

import hashlib
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba import config
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import get_host_cpu_features

from kfc_dask.compute.lanes import TILE_BYTES


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


# Read at import, so that it describes the code that runs even if an upgrade follows.
_SOURCES = _digest(
    sorted((f.name, f.read_bytes()) for f in files(__package__).iterdir() if f.name.endswith(".py"))
)
_CPU = _digest(
    config.CPU_NAME or binding.get_host_cpu_name(), config.CPU_FEATURES, get_host_cpu_features()
)


class _NamedByContent(CompileResultCacheImpl):
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        # The key is in the name because Numba numbers an index's files without a lock. Workers
        # that share a folder could otherwise read code for another version or CPU.
        self.routine = fullname.replace("<", "").replace(">", "")
        return super().get_filename_base(f"{fullname}-{_SOURCES}-{TILE_BYTES}-{_CPU}", abiflags)


class ContentCache(FunctionCache):
    _impl_class = _NamedByContent

    def save_overload(self, sig: Any, data: Any) -> None:
        """Save, and drop what other sources left. A full disk only costs the next compilation."""
        with suppress(OSError):
            super().save_overload(sig, data)
            for file in Path(self.cache_path).glob(f"{self._impl.routine}-*.nb[ic]"):
                if _SOURCES not in file.name:
                    file.unlink(missing_ok=True)
