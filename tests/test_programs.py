"""The demo, the examples and the wheel, run as a user would."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo(tmp_path):
    printed = run(Path(sys.executable).parent / "kfc-dask", "demo", "--rows", 2000, cwd=tmp_path)
    assert "lightgbm" in printed
    assert "AutoCOBRARegressor" in printed
    stored = zarr.open_array(tmp_path / "demo-output/flights.zarr")[:]
    assert stored.shape == (400,)
    assert np.isfinite(stored).all()


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_examples(script, tmp_path):
    assert run(sys.executable, script, 1500, cwd=tmp_path)


def test_the_wheel_holds_the_whole_package(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("kfc_dask/**/*.py")}
    assert sources | {"kfc_dask/py.typed"} <= packed


def test_imports_point_down():
    layers = """
        flights old_modules state compute components arrays io.store schema io.tables engines pool
        tuning engines.tree metric smoother uncertainty model fitting cobra kfc auto explain
        estimators evaluation helpers io.migrations loading displays cluster cli
    """.split()  # noqa: SIM905

    def layer_of(module):
        return layers.index(max(filter(module.startswith, layers), key=len))

    for source in ROOT.glob("kfc_dask/**/[!_]*.py"):
        own = layer_of(".".join(source.relative_to(ROOT).parts[1:]))
        for imported in re.findall(r"from kfc_dask\.([\w.]+)", source.read_text()):
            assert layer_of(imported) <= own, f"{source} imports {imported}"
