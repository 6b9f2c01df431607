"""The working tree beside a released commit, on our side of the other benchmarks' jobs.

    python -m benchmarks.release [--commit REV] [--rounds N] [--list] [JOB ...]

Each measurement is a new process, and the two versions take turns. A line gives each measure as
"release > working tree (ratio)", the least over the rounds, and marks a ratio above 1.1 with "!".
A JOB is a name, or a pattern such as 'tree-*'. Without any, all run but the long ones.
The jobs use only the public API, since they must run on both versions.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import zarr

import kfc_dask
from benchmarks import data
from benchmarks.measure import RESULTS, limited_cluster, peak_megabytes, report, timed
from benchmarks.promise import deviation
from kfc_dask import CombinedClassifier, GradientCOBRA, MixCOBRARegressor

ROOT = Path(__file__).resolve().parent.parent
RELEASE, LIMIT = "10b3649", 1.1
MILLION = 10**6


def _once(path, write):
    """``path``, written first if it is missing. An interrupted write never gets the name."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(f"{folder}/new")
            Path(folder, "new").rename(path)
    return path


def _flights_like(rows, seed=0, ripple=0.0):
    path = RESULTS / f"cache/tables/flights-like-{rows}-{seed}-{ripple:g}.zarr"
    write = partial(data.flights_like, rows=rows, seed=seed, ripple=ripple)
    return zarr.open_group(_once(path, write), mode="r")


def _labels(rows):
    path = RESULTS / f"cache/tables/labels-{rows}.zarr"
    write = partial(data.write_zarr, rows=rows, make=data.labels)
    return zarr.open_group(_once(path, write), mode="r")


def _fitted(P, y, kind=GradientCOBRA, **options):
    return kind(random_state=0, **options).fit(P, y, as_predictions=True)


def _flights(n, q=1):
    P, y, _ = data.flights()
    return P[:n], y[:n], P[-q:]


def exact_predict(P, y, Q, **options):
    fit, model = timed(lambda: _fitted(P, y, **options), 2)
    return {"fit s": fit, "predict s": timed(lambda: model.predict(Q), 3)[0]}


def listed_fit(P, y, _=None, **options):
    return {"fit s": timed(lambda: _fitted(P, y, **options), 5)[0]}


def one_query(P, y, Q):
    model = _fitted(P, y)
    return {"median ms": 1000 * np.median([timed(partial(model.predict, q[None]))[0] for q in Q])}


def tree(P, y, Q, _=None):
    _fitted(P[:3000], y[:3000], algorithm="tree").predict(Q[:100])  # loads the compiled code
    fit, model = timed(lambda: _fitted(P, y, algorithm="tree"))
    assert model.algorithm_ == "tree", model.algorithm_reason_
    return {"fit s": fit, "predict s": timed(lambda: model.predict(Q), 3)[0]}


def mix_search(P, y, X, repeats=2, **options):
    model = MixCOBRARegressor(random_state=0, **options)
    return {"fit s": timed(lambda: model.fit(X, y, pred_features=P), repeats)[0]}


def streamed(rows, queries, method="predict", memory="1GB", **options):
    with tempfile.TemporaryDirectory() as folder, limited_cluster(memory) as (_, peak):
        fit, model = timed(lambda: _fitted(rows["X"], rows["y"], store=folder, **options))
        run, output = timed(lambda: model.predict_to_zarr(queries["X"], f"{folder}/out", method))
        found = {"fit s": fit, f"{method} s": run, "both s": fit + run, "workers MB": peak()}
        if options.get("algorithm") == "tree":
            found["deviation %"] = 100 * deviation(model, queries["X"][:1000], output[:1000])[0]
        return found


def huge_graph(rows):
    with tempfile.TemporaryDirectory() as folder, limited_cluster("4GB"):
        model = _fitted(rows["X"], rows["y"], bandwidth_list=[50], store=folder)
        queries = da.zeros((10**9, 6), chunks=(MILLION, 6))
        build, lazy = timed(lambda: model.predict(queries))
        # A layer may put off making its tasks until the graph is used.
        listing, tasks = timed(lambda: len(dict(lazy.dask)))
        return {"build s": build, "with every task s": build + listing, "tasks": tasks}


def _awkward(name):
    return data.awkward_flights()[name]


def _tables(n, q, seed=0, ripple=0.0):
    return _flights_like(n, 0, ripple), _flights_like(q, seed, ripple)


def _searched():
    return [part[:20_000] for part in data.flights()]


def _at_scale(name, rows):
    return {
        f"scale-rows-{name}": (partial(_tables, rows, 2000), streamed),
        f"scale-queries-{name}": (partial(_tables, 2000, rows), streamed),
        f"tree-{name}": (
            partial(_tables, rows, rows, seed=1, ripple=data.RIPPLE),
            partial(streamed, memory="2GB", algorithm="tree"),
        ),
        f"classifier-{name}": (
            lambda: [_labels(rows)] * 2,
            partial(streamed, kind=CombinedClassifier),
        ),
    }


_GRID, _MIX_GRID = np.linspace(0.001, 10, 300), np.linspace(0.001, 10, 20)
_DENSE_GRID = np.geomspace(0.01, 1000, 40)
# For each job: what gives its data, and what measures it.
USUAL = {
    "one-query": (partial(_flights, 10_000, 500), one_query),
    "exact-fit": (partial(_flights, 4000), partial(listed_fit, bandwidth_list=_GRID)),
    "exact-10k": (partial(_flights, 10_000, 20_000), partial(exact_predict, min_weight=1e-8)),
    "exact-200k": (partial(_flights, 200_000, 20_000), exact_predict),
    "mix-fit": (
        partial(_flights, 2000),
        partial(listed_fit, kind=MixCOBRARegressor, alpha_list=_MIX_GRID, beta_list=_MIX_GRID),
    ),
    "mix-search": (_searched, mix_search),
    "mix-descent": (_searched, partial(mix_search, repeats=1, opt_method="grad")),
    "classifier-fit": (
        lambda: data.labels(np.random.default_rng(0), 2000).values(),
        partial(listed_fit, kind=CombinedClassifier, bandwidth_list=_GRID),
    ),
    "tree-flights": (lambda: data.split(*data.flights()[:2], 200_000), tree),
    "tree-friedman": (lambda: data.split(*data.friedman(300_000)[:2], 200_000), tree),
    **{
        f"tree-{name.replace(' ', '-')}": (partial(_awkward, name), tree)
        for name in ("heavy tails", "clustered", "duplicated", "sorted", "outside")
    },
    "graph": (lambda: [_flights_like(10 * MILLION)], huge_graph),
    "scale-weights": (partial(_tables, 50_000, 20_000), partial(streamed, method="kernel_weights")),
    **_at_scale("1m", MILLION),
}
LONG = {
    "mix-dense-grid": (
        _searched,
        partial(mix_search, repeats=1, alpha_list=_DENSE_GRID, beta_list=_DENSE_GRID),
    ),
    "tree-2m": (lambda: data.split(*data.friedman(2_100_000)[:2], 2 * MILLION), tree),
    **_at_scale("10m", 10 * MILLION),
}
JOBS = USUAL | LONG


def warm_up(names):
    """Fill Numba's cache with what the jobs use, so that no measured process compiles."""
    P, y, X = (part[:60_000] for part in data.flights())
    groups = {name.partition("-")[0] for name in names}
    for listed in None, _GRID, [50]:
        model = _fitted(P[:3000], y[:3000], bandwidth_list=listed)
        model.predict(P[:1]), model.predict(da.from_array(P[:100])).compute()
    if "scale" in groups:
        model.kernel_weights(P[:100]).compute()
    if "tree" in groups:
        _fitted(P, y, algorithm="tree").predict(P[:100])
    if "mix" in groups:
        for options in {}, {"opt_method": "grad"}, {"alpha_list": _MIX_GRID, "beta_list": [1, 2]}:
            mix_search(P[:1000], y[:1000], X[:1000], 1, **options)
    if "classifier" in groups:
        P, y = data.labels(np.random.default_rng(0), 2000).values()
        for listed in None, _GRID:
            _fitted(P, y, CombinedClassifier, bandwidth_list=listed).predict(P)


def _step(package, step, *names):
    """One step, in the process that ``_run`` starts."""
    assert Path(kfc_dask.__file__).parent == Path(package, "kfc_dask"), kfc_dask.__file__
    found = {}
    if step == "warm":
        warm_up(names)
    else:
        load, measure = JOBS[names[0]]
        given = load()
        if step == "measure":
            found = measure(*given) | {"client MB": peak_megabytes()}
    print(json.dumps(found))


def _run(package, *step):
    # With -P the working directory stays off the path, where it would hide the release.
    command = [sys.executable, "-P", "-m", "benchmarks.release", "--step", str(package), *step]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package), str(ROOT)])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"{' '.join(step)} failed on {package}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _exported(revision):
    """The package at a commit. It is kept, so that its compiled code is too."""

    def git(*arguments):
        return subprocess.check_output(["git", "-C", ROOT, *arguments])

    def write(path):
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit, "kfc_dask"))) as archive:
            archive.extractall(path, filter="data")

    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    return _once(RESULTS.resolve() / "releases" / commit, write)


def _cell(measure, before, after):
    name, _, unit = measure.rpartition(" ")
    values = " > ".join(f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (before, after))
    mark = " !" if after > LIMIT * before else ""
    return f"{name} {values} {unit} ({after / before:.2f}x{mark})".strip()


def compare(name, release, rounds):
    _run(ROOT, "data", name)
    runs = {release: [], ROOT: []}
    for turn in range(rounds):
        for package in list(runs)[:: -1 if turn % 2 else 1]:
            runs[package].append(_run(package, "measure", name))
    least = [{key: min(run[key] for run in side) for key in side[0]} for side in runs.values()]
    report(name, *(_cell(key, before, least[1][key]) for key, before in least[0].items()))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    parser.add_argument("--commit", default=RELEASE, help=f"by default {RELEASE}")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=1, metavar="N")
    parser.add_argument("--list", action="store_true", help="name the jobs, and run none")
    parser.add_argument("--data", action="store_true", help="make the jobs' data, and run none")
    options = parser.parse_args()
    if options.list:
        print("usual:", *USUAL, "\nlong:", *LONG)
        return
    if unknown := [each for each in options.jobs if not any(fnmatch(name, each) for name in JOBS)]:
        parser.error(f"no job matches {unknown[0]!r}; see --list")
    names = [name for each in options.jobs for name in JOBS if fnmatch(name, each)] or list(USUAL)
    release, failed = _exported(options.commit), False
    for package in [] if options.data else [ROOT, release]:
        _run(package, "warm", *names)
    for name in dict.fromkeys(names):
        try:
            _run(ROOT, "data", name) if options.data else compare(name, release, options.rounds)
        except ChildProcessError as error:
            print(error, flush=True)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    _step(*sys.argv[2:]) if sys.argv[1:2] == ["--step"] else main()
