"""``python -m benchmarks.schema [TABLE ...]``: the schema alone, with no model.

With tables (CSV or Parquet, the target last), it counts what ``check`` flags in a random fifth: as
it is, and with each column in turn divided by 100 or renamed. Without, it times the conversion of a
million rows. That part also runs on the previous release, to compare: put its source first in
PYTHONPATH and run this file by its path, from another folder.
"""

import sys
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from kfc_dask.arrays.inputs import as_column, as_table


def _flagged(schema, X):
    return schema.check(as_table(X)).query("flagged").index.tolist()


def check_table(path):
    from kfc_dask.schema.schema import Schema

    table = (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path)
    held_out = np.random.default_rng(0).random(len(table)) < 0.2
    X, later = table.iloc[~held_out, :-1], table.iloc[held_out, :-1]
    with warnings.catch_warnings(record=True) as caught:
        schema = Schema.fitted(as_table(X), seed=0, y=as_column(table.iloc[~held_out, -1]))
    batches = [later.sample(50, random_state=seed) for seed in range(20)]
    false_alarms = sum(len(_flagged(schema, rows)) for rows in [later, *batches])
    changed, missed = 0, []
    for column in schema.columns:
        if column.used and column.kind in ("number", "category"):
            values = later[column.name]
            values = values / 100 if values.dtype.kind in "iuf" else "new " + values.astype("str")
            changed += 1
            if _flagged(schema, later.assign(**{column.name: values})) != [column.name]:
                missed.append(column.name)
    found = f"{changed - len(missed)} of {changed}"
    print(
        f"| {path.stem} | {false_alarms} | {found} | {', '.join(missed)} | {len(caught)} |",
        flush=True,
    )


def _million_rows():
    rng, rows = np.random.default_rng(0), 1_000_000
    numbers = pd.DataFrame(rng.normal(size=(rows, 10))).add_prefix("x")
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")

    def text(values):
        return ("key " + pd.Series(rng.integers(values, size=rows)).astype("str")).array

    mixed = numbers.iloc[:, :4].assign(
        count=rng.integers(9, size=rows),
        flag=rng.random(rows) < 0.5,
        town=text(20),
        product=text(900),
        shop=pd.Categorical(text(100)),
        sold=moments,
    )
    return {
        "ten numbers": numbers,
        "numbers, text and a date": mixed,
        "dates as text": pd.DataFrame({"sold": moments.astype("str")}),
        "200,000 categories": pd.DataFrame({"customer": text(200_000)}),
    }


def _cpu_seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def time_table(name, X):
    try:
        from kfc_dask.schema.schema import Schema as Coder
    except ImportError:
        from kfc_dask.tables.coding import TableCoder as Coder

    rows = as_table(X)
    coder = Coder.fitted(rows, seed=0)
    fit, convert = (
        _cpu_seconds(lambda: Coder.fitted(rows, seed=0)),
        _cpu_seconds(lambda: coder.apply(rows)),
    )
    cells = [name, f"{fit:.3f} s", f"{convert:.3f} s"]
    if hasattr(coder, "code_rows"):
        for row in (X[:1].to_dict("records")[0], X[:1]):
            seconds = _cpu_seconds(lambda row=row: [coder.code_rows(row) for _ in range(200)])
            cells.append(f"{seconds / 200 * 1e6:.0f} µs")
    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print("| Table | False alarms | Changes found | Missed | Warnings |")
        for path in sys.argv[1:]:
            check_table(Path(path))
    else:
        print("| A million rows of | Fit | Convert | One dict | One row of a DataFrame |")
        for name, X in _million_rows().items():
            time_table(name, X)
