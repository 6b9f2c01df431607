"""The cost of a file's shape: ten times the columns, and one huge row group."""

import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measure import (
    in_new_process,
    limited_cluster,
    peak_megabytes,
    report,
    run_chosen,
    timed,
)
from kfc_dask.cli.main import app

POOL = ["--estimator", "gradient", "--overwrite", "--set", "estimators=ridge", "--seed", "0"]


def _table(rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    frame = pd.DataFrame(X).add_prefix("x").assign(y=X[:, :5].sum(axis=1) + rng.normal(size=rows))
    return pa.Table.from_pandas(frame, preserve_index=False)


def _job(warm_up, *commands):
    """Each command's seconds, without the start of the cluster, and the peak of any process."""
    with limited_cluster("4GB") as (client, workers_peak):

        def run(command):
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                app([*command, "--scheduler", client.scheduler.address], standalone_mode=False)

        for command in warm_up:
            run(command)
        seconds = [timed(lambda command=command: run(command))[0] for command in commands]
        return seconds, max(workers_peak(), peak_megabytes())


def _small_fit(folder):
    pq.write_table(_table(400, 8), f"{folder}/small.parquet")
    return ["fit", f"{folder}/small.parquet", "--model", f"{folder}/small", *POOL]


def columns(rows=5000, widths=(200, 2000)):
    results = []
    for width in widths:
        with tempfile.TemporaryDirectory() as folder:
            table, files = _table(rows, width), [f"{folder}/t.parquet", f"{folder}/t.csv"]
            pq.write_table(table, files[0])
            pyarrow.csv.write_csv(table, files[1])
            fits = [["fit", file, "--model", f"{folder}/m", *POOL] for file in files]
            (parquet, csv), peak = in_new_process(_job, [_small_fit(folder)], *fits)
        cells = f"Parquet {parquet:.1f} s", f"CSV {csv:.1f} s", f"{peak:.0f} MB"
        report(f"fit, {rows:,} rows of {width:,} columns", *cells)
        results.append([parquet, csv, peak])
    report("wide over narrow", *(f"{ratio:.1f}x" for ratio in np.divide(*results[::-1])))


def row_groups(rows=5_000_000):
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for groups in (50, 1):
            pq.write_table(_table(rows, 8), f"{folder}/t.parquet", row_group_size=rows // groups)
            small, large = (
                ["predict", f"{folder}/small", f"{folder}/{name}.parquet", f"{folder}/out.zarr"]
                for name in ("small", "t")
            )
            warm_up = [_small_fit(folder), [*small, "--overwrite"]]
            (seconds,), peak = in_new_process(_job, warm_up, [*large, "--overwrite"])
            report(
                f"predict, {rows:,} rows in {groups} groups", f"{seconds:.1f} s", f"{peak:.0f} MB"
            )
            times.append(seconds)
    report("one row group over 50", f"{times[1] / times[0]:.2f}x")


if __name__ == "__main__":
    run_chosen(columns, row_groups)
