"""``check`` is quiet on rows like the fit's, and names the column that changed."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from kfc_dask.arrays.inputs import as_table
from kfc_dask.schema.schema import Schema


def orders(rows, seed, start=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "change": rng.normal(size=rows),
            "price": np.where(rng.random(rows) < 0.2, np.nan, rng.lognormal(3, 1, rows)),
            "discount": (rng.random(rows) < 0.05) * rng.integers(1, 50, rows),
            "rate": rng.choice([0.1, 0.7], rows),
            "town": rng.choice(["Oslo", "Bergen", "Bodø"], rows, p=[0.7, 0.25, 0.05]),
            "customer": pd.Series(rng.zipf(1.3, rows)).map("c{}".format),
            "paid": rng.random(rows) < 0.9,
            "day": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(start + rng.integers(99, size=rows), "D"),
            "week": start // 7 + np.sort(rng.integers(14, size=rows)),
        }
    )


@pytest.fixture(scope="module")
def schema():
    return Schema.fitted(as_table(orders(3000, 0)), seed=0)


def flagged(schema, X):
    return schema.check(as_table(X)).query("flagged").index.tolist()


@pytest.mark.parametrize("fit_rows", [50, 3000])
def test_rows_like_the_fits_are_quiet_however_many(fit_rows):
    schema = Schema.fitted(as_table(orders(fit_rows, 0)), seed=0)
    for seed, rows in enumerate([1, 5, *[50] * 10, 2000, 100_000], 1):
        assert flagged(schema, orders(rows, seed)) == []
    # The counts of 50 million rows, without the rows.
    values = schema.apply(as_table(orders(100_000, 99))).gather()[:, 0]
    profile = schema.profiles[0]
    assert not profile.compared(500 * profile.tally(values), 50_000_000)["flagged"]


def test_later_days_and_other_types_are_no_change(schema):
    later = orders(2000, 1, start=140).astype({"rate": "float32", "paid": int, "day": str})
    assert flagged(schema, later) == []
    assert schema.check(as_table(later)).loc["day", "out_of_range"] == 1


@pytest.mark.parametrize(
    ("name", "change", "rows"),
    [
        ("change", lambda values: values / 100, 50),
        ("price", lambda values: values * 100, 50),
        ("discount", lambda values: values / 100, 1000),
        ("town", lambda values: values + " kommune", 50),
        ("town", lambda values: values.replace("Bodø", "Bodoe"), 1000),
        ("town", lambda values: values.replace({"Oslo": "Bergen", "Bergen": "Oslo"}), 200),
        ("customer", lambda values: values.str[1:], 50),
        ("price", lambda values: None, 50),
        ("paid", lambda values: ~values, 50),
        ("rate", lambda values: [*values[1:], "high"], 50),
        ("day", lambda values: pd.Timestamp(0), 50),
        ("week", lambda values: values / 100, 200),
    ],
)
def test_the_changed_column_alone_is_flagged(schema, name, change, rows):
    X = orders(rows, 1)
    assert flagged(schema, X.assign(**{name: change(X[name])})) == [name]


def test_the_shares_are_those_of_all_rows_whatever_the_chunks(schema):
    X, known = orders(1000, 1), orders(3000, 0)
    found = schema.check(as_table(X))
    pd.testing.assert_frame_equal(found, schema.check(as_table(dd.from_pandas(X, 9))))
    outside = ~X["change"].between(*known["change"].agg(["min", "max"]))
    assert found.loc["price", "missing"] == X["price"].isna().mean()
    assert found.loc["customer", "unseen"] == (~X["customer"].isin(known["customer"])).mean()
    assert found.loc["change", "out_of_range"] == outside.mean()
    assert found.loc["paid", "drift"] == pytest.approx(abs(X["paid"].mean() - known["paid"].mean()))
