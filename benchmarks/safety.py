"""``python -m benchmarks.safety [KILLS]``: killed and racing writers, and the cost of hashing.

There are KILLS kills of each writer, 100 by default, and half as many races. Any bad result raises.
"""

import copy
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import numpy as np
import zarr

import kfc_dask
from benchmarks.measure import report, timed
from kfc_dask import GradientCOBRA
from kfc_dask.io.store import records
from kfc_dask.io.store.fingerprints import input_hash

REFUSED = 75


def space(rows, seed, width=4):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=rows)
    return truth[:, None] + 0.3 * rng.normal(size=(rows, width)), truth


def fitted(rows, seed, **settings):
    model = GradientCOBRA(bandwidth_list=[3.0], random_state=0, **settings)
    return model.fit(*space(rows, seed), as_predictions=True)


def _run(work, delay):
    time.sleep(delay)
    with dask.config.set(scheduler="threads", pool=ThreadPoolExecutor(2)):
        try:
            work()
        except (BlockingIOError, FileExistsError):
            sys.exit(REFUSED)


def started(work, delay=0.0):
    """A fork, which has nothing to import or compile."""
    process = multiprocessing.get_context("fork").Process(target=_run, args=(work, delay))
    process.start()
    return process


def ended(process):
    process.join(60)
    process.kill()
    assert process.exitcode in (0, REFUSED), f"a writer failed or hung: {process.exitcode}"
    return process.exitcode


def duration(work):
    return timed(lambda: ended(started(work)), 2)[0]


def kill_after(seconds, work):
    process = started(work)
    time.sleep(seconds)
    process.kill()
    process.join()


class Trial:
    """Three models with different answers, and the places that they write to."""

    def __init__(self, folder):
        self.out, self.saved, self.queries = folder / "out.zarr", folder / "model", space(800, 9)[0]
        self.models = [fitted(2000, seed, query_chunk=50) for seed in range(3)]
        self.answers = [model.predict(self.queries) for model in self.models]
        self.rng = np.random.default_rng(0)

    def predict(self, which, **how):
        return partial(self.models[which].predict_to_zarr, self.queries, self.out, **how)

    def save(self, which):
        """Of a model that is new to the folder, as a fresh fit is."""
        return lambda: copy.copy(self.models[which]).save(self.saved)

    def whose(self, found):
        same = [np.allclose(found, answers, rtol=1e-9, atol=1e-12) for answers in self.answers]
        assert any(same), "a mixture of results"
        return same.index(True)

    def in_output(self):
        return self.whose(kfc_dask.open_predictions(self.out).compute())

    def in_model(self):
        return self.whose(kfc_dask.load(self.saved).predict(self.queries))

    def chunk_stamps(self):
        """They stay the same when a chunk of a replacement gets its usual name."""
        files = [*self.out.glob("c/*"), *self.out.glob("c.*")]
        return {(file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def killed_overwrites(trial, count):
    outcomes, longest = Counter(), duration(trial.predict(1, overwrite=True))
    for turn in range(count):
        old, new = 1 - turn % 2, turn % 2
        before = trial.chunk_stamps()
        kill_after(trial.rng.uniform(0, 1.4 * longest), trial.predict(new, overwrite=True))
        finished, found = trial.chunk_stamps() - before, trial.in_output()
        assert trial.whose(zarr.open_array(trial.out)[:]) == found
        outcomes[{old: "old whole", new: "new whole"}[found]] += 1
        trial.predict(new, **{"resume" if finished else "overwrite": True})()
        assert trial.in_output() == new
        assert finished <= trial.chunk_stamps(), "a finished chunk was made again"
        assert {file.name for file in trial.out.iterdir()} == {"zarr.json", "c", "receipts"}
    return outcomes


def killed_saves(trial, count):
    outcomes, longest, old = Counter(), duration(trial.save(0)), 0
    for _ in range(count):
        kill_after(trial.rng.uniform(0, 1.4 * longest), trial.save(1 - old))
        found = trial.in_model()
        outcomes["old whole" if found == old else "new whole"] += 1
        old = found
    trial.save(2)()
    assert trial.in_model() == 2
    assert len(list(trial.saved.iterdir())) == 2, "the killed saves left files behind"
    return outcomes


def races(trial, count, write, read):
    outcomes, longest = Counter(), duration(write(2))
    for _ in range(count):
        write(2)()
        delays = trial.rng.permutation([0, trial.rng.uniform(0, longest / 2)])
        codes = list(map(ended, [started(write(i), delay) for i, delay in enumerate(delays)]))
        assert read() in [i for i, code in enumerate(codes) if code == 0]
        outcomes["one refused, the other whole" if any(codes) else "in turn, the last whole"] += 1
    return outcomes


def update_cycle(folder, seed):
    ids = [f"{seed}-{row}" for row in range(20)]
    kfc_dask.load(folder).update(*space(20, seed), row_ids=ids).save(folder)


def races_of_updates(trial, count):
    """Two processes load, update and save. The model must have the rows of each that succeeded."""
    folder = trial.saved.with_name("updated")
    trial.models[0].save(first := trial.saved.with_name("first"))
    shutil.copytree(first, folder)
    outcomes, longest = (
        Counter(),
        timed(lambda: ended(started(partial(update_cycle, folder, 9))))[0],
    )
    for _ in range(count):
        shutil.rmtree(folder)
        shutil.copytree(first, folder)
        delays = trial.rng.permutation([0, trial.rng.uniform(0, 1.5 * longest)])
        cycles = [
            started(partial(update_cycle, folder, i), delay) for i, delay in enumerate(delays)
        ]
        saved = [i for i, code in enumerate(map(ended, cycles)) if code == 0]
        ids = np.asarray(kfc_dask.load(folder).row_ids_)[2000:]
        assert saved, "both were refused"
        assert sorted(ids) == sorted(f"{i}-{row}" for i in saved for row in range(20)), "lost rows"
        outcomes["both counted" if len(saved) == 2 else "one counted, the other refused"] += 1
    return outcomes


def hashing(folder, scale):
    queries = space(2000 * scale, 9)[0]
    for rows, algorithm in ((1000, "exact"), (100 * scale, "exact"), (1000 * scale, "tree")):
        model = fitted(rows, 0, algorithm=algorithm)
        predict = partial(model.predict_to_zarr, queries, folder / "timed.zarr", overwrite=True)
        shutil.rmtree(folder / "timed.zarr", ignore_errors=True)
        whole, hashed = timed(predict)[0], timed(partial(input_hash, queries), 3)[0]
        work = f"Hashing {len(queries):,} queries, {rows:,} rows, {model.algorithm_}, one thread"
        report(work, f"{hashed / whole:.2%} of {whole:.3g} s")


def main(kills=100):
    # A fork has none of its parent's threads, so the parent starts no pool of them.
    with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="synchronous"):
        records._CHUNK_BYTES = 20_000  # several chunks, for a kill to fall between
        trial, count = Trial(Path(folder)), max(kills // 2, 1)
        trial.predict(0)(), trial.save(0)()
        overwrite = partial(trial.predict, overwrite=True)
        for name, run in {
            "Kills of an overwrite": partial(killed_overwrites, trial, kills),
            "Kills of save": partial(killed_saves, trial, kills),
            "Races of predict": partial(races, trial, count, overwrite, trial.in_output),
            "Races of save": partial(races, trial, count, trial.save, trial.in_model),
            "Races of load, update and save": partial(races_of_updates, trial, count),
        }.items():
            report(name, "; ".join(f"{n} {outcome}" for outcome, n in sorted(run().items())))
        if kills >= 10:
            hashing(Path(folder), kills)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
