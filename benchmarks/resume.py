"""A fit that is killed at 80% of its time, and run again: ``python -m benchmarks.resume``."""

import multiprocessing
import tempfile
import warnings

import numpy as np
import zarr

from benchmarks import data, tables
from benchmarks.measure import in_new_process, report, run_chosen, timed
from kfc_dask import AutoCOBRARegressor, GradientCOBRA


def _auto(folder, checkpoint, started):
    X, y = tables.RAW_REGRESSION["diamonds"]()
    started()
    model = AutoCOBRARegressor(random_state=0)
    return timed(lambda: model.fit(X, y, checkpoint=checkpoint))[0], model.predict(X[:1000])


def _tree(folder, checkpoint, started):
    rows = zarr.open_group(f"{folder}/rows")
    started()
    model = GradientCOBRA(algorithm="tree", store=f"{folder}/store", random_state=0)
    seconds, _ = timed(
        lambda: model.fit(rows["X"], rows["y"], as_predictions=True, checkpoint=checkpoint)
    )
    return seconds, model.predict(rows["X"][:1000])


def _run(job, folder, name, event=None):
    with warnings.catch_warnings(action="ignore"):
        return job(folder, name and f"{folder}/{name}", event.set if event else lambda: None)


def compare(title, job, folder):
    """Each fit has a new process. The kill and the shares go by a fit with no checkpoint."""
    whole, _ = in_new_process(_run, job, folder, "whole")
    plain, expected = in_new_process(_run, job, folder, None)
    context = multiprocessing.get_context("spawn")
    started = context.Event()
    killed = context.Process(target=_run, args=(job, folder, "parts", started))
    killed.start()
    started.wait()
    killed.join(0.8 * plain)
    assert killed.is_alive(), "the fit ended before it could be killed"
    killed.kill()
    killed.join()
    rest, found = in_new_process(_run, job, folder, "parts")
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    cells = f"fit {plain:.1f} s", f"with a checkpoint {whole / plain:.2f}x"
    report(title, *cells, f"after the kill {rest:.1f} s: {rest / plain:.0%}")


def auto():
    with tempfile.TemporaryDirectory() as folder:
        compare("Auto on diamonds", _auto, folder)


def tree():
    with tempfile.TemporaryDirectory() as folder:
        data.flights_like(f"{folder}/rows", 2 * 10**6, ripple=data.RIPPLE)
        compare("the tree, 2 million rows from Zarr", _tree, folder)


if __name__ == "__main__":
    run_chosen(auto, tree)
