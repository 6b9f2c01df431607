"""Small inputs run without a cluster."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from cli.running import run
from conftest import noisy_predictions

import kfc_dask
from kfc_dask.cli import options
from kfc_dask.cli.main import app
from kfc_dask.io.store.locations import Location


def test_a_small_table_needs_no_cluster_and_gives_a_clusters_answer(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    P, y = noisy_predictions(200)
    pd.DataFrame(P).add_prefix("p").assign(y=y).to_csv("t.csv", index=False)
    flags = ["--estimator", "gradient", "--set", "estimators=ridge", "--seed", "0"]
    run("fit", "t.csv", "--model", "there", "--scheduler", cluster.scheduler_address, *flags)
    monkeypatch.setattr(options, "connect", lambda *_: pytest.fail("a cluster was started"))
    app(["fit", "t.csv", "--model", "here", *flags], standalone_mode=False)
    app(["predict", "here", "t.csv", "out.csv"], standalone_mode=False)
    expected = kfc_dask.load("there").predict(pd.DataFrame(P).add_prefix("p"))
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], expected, rtol=1e-9)


def test_files_count_together(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("a.csv", "deep/b.csv"):
        (tmp_path / name).write_bytes(bytes(options.SMALL_BYTES * 2 // 3))
    small = {"a.csv": True, "deep": True, "*.csv": True, "": False, "**/*.csv": False}
    assert {name: options.is_small(Location.of(tmp_path / name)) for name in small} == small
    assert not options.is_small(Location.of("memory://t.csv"))


@pytest.mark.slow
def test_the_package_imports_its_parts_at_their_first_use(tmp_path):
    P, y = noisy_predictions(60)
    kfc_dask.AutoCOBRARegressor(["ridge"]).fit(P, y).save(tmp_path)
    program = f"""if True:
        import sys, kfc_dask.cli.main
        assert not {{"sklearn", "dask", "numba"}} & set(sys.modules)
        assert type(kfc_dask.load({str(tmp_path)!r})).__name__ == "AutoCOBRARegressor"
        assert all(getattr(kfc_dask, name).__name__ == name for name in kfc_dask.__all__)
        assert kfc_dask.cobra.GradientCOBRA and not hasattr(kfc_dask, "nothing")
    """
    subprocess.run([sys.executable, "-c", program], check=True)
