"""Compiled code is reused by a new process, but only for the same sources and CPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kfc_dask

ROUTINE = """
from kfc_dask.compute.helper import number
from kfc_dask.compute.jit import compiled
from kfc_dask.compute.lanes import TILE_BYTES

@compiled
def routine():
    return number(), TILE_BYTES
"""
HELPER = "from kfc_dask.compute.jit import inlined\nnumber = inlined(lambda: {})\n"
RUN = "from kfc_dask.compute.tried import routine as r; print(*r(), len(r.stats.cache_hits))"


@pytest.fixture
def compute(tmp_path):
    """A copy of the compiled routines' package, with one more routine to try the cache on."""
    folder = tmp_path / "kfc_dask/compute"
    source = Path(kfc_dask.__file__).parent / "compute"
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder.parent / "__init__.py").touch()  # the rest of the package is seconds of imports
    (folder / "tried.py").write_text(ROUTINE)
    (folder / "helper.py").write_text(HELPER.format(1))
    return folder


@pytest.mark.slow
def test_of_workers_that_start_together_only_one_compiles(compute, tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-B", "-c", RUN]
    workers = [
        subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) for _ in range(3)
    ]
    cache_hits = [int(worker.communicate()[0].split()[-1]) for worker in workers]
    assert sorted(cache_hits) == [0, 1, 1]


@pytest.mark.slow
def test_the_cache_follows_helpers_and_the_cpu(compute, tmp_path):
    def number_width_hits(**settings):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | settings
        printed = subprocess.check_output([sys.executable, "-B", "-c", RUN], cwd=tmp_path, env=env)
        return list(map(int, printed.split()))

    _, width, _ = number_width_hits()
    assert number_width_hits(NUMBA_CPU_NAME="generic") == [1, 128, 0]
    assert number_width_hits() == [1, width, 1]
    (compute / "helper.py").write_text(HELPER.format(2))
    assert number_width_hits() == [2, width, 0]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_the_width_is_that_of_the_cpu_compiled_for():
    lanes = Path(kfc_dask.__file__).parent / "compute/lanes.py"
    code = f"import runpy; print(runpy.run_path({str(lanes)!r})['TILE_BYTES'])"
    for features, width in ("+avx2,+avx512f", 256), ("+avx2,-avx512f", 128):
        env = os.environ | {"NUMBA_CPU_FEATURES": features}
        assert int(subprocess.check_output([sys.executable, "-c", code], env=env)) == width
