"""The Auto regressor on 50,000 to 5 million Parquet rows, on two workers of 2 GB.

``python -m benchmarks.growth [--alone] [ROWS ...]``; with ``--alone`` the rival is left out.
"""

import sys
import tempfile
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.metrics import root_mean_squared_error as rmse

from benchmarks import baseline
from benchmarks.measure import limited_cluster, peak_megabytes, report, timed
from kfc_dask import AutoCOBRARegressor

SITES, DAYS, PART_ROWS, TEST_ROWS = 8, 1000, 250_000, 20_000


def deliveries(rows, seed):
    """Simulated: Friedman's first law with noise of 3, and each site's weather, of 2.

    The weather changes every six hours, and no column states it. No model can get under 3, and
    none that ignores the weather under 3.6.
    """
    rng, weather = (
        np.random.default_rng(seed),
        np.random.default_rng(0).normal(0, 2, (SITES, 4 * DAYS)),
    )
    X, site, day = rng.random((rows, 5)), rng.integers(SITES, size=rows), rng.uniform(0, DAYS, rows)
    law = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + X[:, 3:] @ [10, 5]
    y = law + weather[site, (4 * day).astype(int)] + rng.normal(0, 3, rows)
    return (
        pd.DataFrame(X).add_prefix("x").assign(site=np.array(list("ABCDEFGH"))[site], day=day, y=y)
    )


def run(rows, with_rival):
    test = deliveries(TEST_ROWS, 1)
    queries, truth = test.drop(columns="y"), test["y"]
    with tempfile.TemporaryDirectory() as folder:
        for part, start in enumerate(range(0, rows, PART_ROWS)):
            deliveries(min(PART_ROWS, rows - start), 2 + part).to_parquet(
                f"{folder}/{part}.parquet"
            )
        with limited_cluster("2GB") as (_, peak):
            table, model = (
                dd.read_parquet(f"{folder}/*.parquet"),
                AutoCOBRARegressor(random_state=0, store=f"{folder}/store", verbose=1),
            )
            fit, _ = timed(lambda: model.fit(table.drop(columns="y"), table["y"]))
            predict, guess = timed(lambda: model.predict(queries))
            cells = [
                f"fit {fit:.0f} s, predict {predict:.0f} s ({model.algorithm_})",
                f"workers {peak():.0f} MB, client {peak_megabytes():.0f} MB",
                f"Auto {rmse(truth, guess):.3f}",
                f"its booster {rmse(truth, model.prediction_space(queries)[:, 0]):.3f}",
            ]
        if with_rival:
            both = pd.concat([table.compute(), test])
            X, y = baseline.as_numbers(both.drop(columns="y")), both["y"].to_numpy()
            seconds, rival = timed(lambda: baseline.bagged(X[:rows], y[:rows], X[rows:]))
            cells.append(f"bagged LightGBM {rmse(truth, rival):.3f} in {seconds:.0f} s")
    report(f"{rows:,} rows", *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for size in [int(word) for word in sys.argv[1:] if word.isdigit()] or [
        50_000,
        500_000,
        5_000_000,
    ]:
        run(size, "--alone" not in sys.argv)
