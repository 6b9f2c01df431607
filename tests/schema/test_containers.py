"""A table means the same whatever holds it."""

import datetime
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kfc_dask
from kfc_dask import AutoCOBRAClassifier
from kfc_dask.arrays.inputs import as_table
from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.csv_table import ReadOptions
from kfc_dask.io.tables.sources import open_table
from kfc_dask.schema.schema import Schema


def every_kind(seed, rows=120):
    """An Arrow table, whose types all take missing values, and each column's kind."""
    rng = np.random.default_rng(seed)

    def among(*values):
        return [values[i] for i in rng.integers(len(values), size=rows)]

    seconds = rng.integers(3 * 365 * 86_400, size=rows)
    moments = np.datetime64("2021-01-01", "us") + seconds.astype("m8[s]")
    zone = str(rng.choice(["Europe/Berlin", "America/New_York", "Asia/Kolkata", "UTC"]))
    columns = {
        ("float", "number"): rng.normal(size=rows) * 10.0 ** rng.integers(-6, 9),
        ("integer", "number"): rng.integers(-5, 50, rows),
        ("money", "number"): [Decimal(int(n)).scaleb(-2) for n in rng.integers(10**6, size=rows)],
        ("digits", "number"): rng.normal(size=rows).round(3).astype(str),
        ("flag", "boolean"): rng.random(rows) < 0.5,
        ("town", "category"): among("Oslo", "Bodø", 'a "b", c', "None"),
        ("region", "category"): among("NA", "EU", "AS"),
        ("postcode", "category"): among("007", "01100", "20100"),
        ("account", "category"): among(*(9 * 10**17 + i for i in range(4))),
        ("grade", "category"): pa.array(among("low", "high")).dictionary_encode(),
        ("naive", "date"): moments,
        ("zoned", "date"): pa.array(moments[::-1].copy()).cast(pa.timestamp("us", zone)),
        ("day", "date"): moments.astype("M8[D]"),
        ("written", "date"): pd.DatetimeIndex(moments).strftime("%d/%m/%Y %H:%M").tolist(),
        ("clock", "time"): [datetime.time(s // 3600 % 24, s % 60) for s in seconds.tolist()],
        ("wait", "duration"): (seconds // 100).astype("m8[s]").astype("m8[us]"),
    }
    arrays = {}
    for (name, _), values in columns.items():
        missing = rng.random(rows) < rng.choice([0, 0.15])
        arrays[name] = pa.array(values).take(pa.array(np.arange(rows), mask=missing))
    return pa.table(arrays), [kind for _, kind in columns]


def containers(table, folder):
    frame = table.to_pandas(integer_object_nulls=True)
    frame["integer"] = pd.to_numeric(frame["integer"])  # floats, if any is missing
    pq.write_table(table, folder / "table.parquet", row_group_size=50)
    frame.to_csv(folder / "table.csv", index=False)
    found = {
        "pandas": frame,
        "Arrow types": table.to_pandas(types_mapper=pd.ArrowDtype),
        "Polars": pl.from_arrow(table),
        "Arrow": table,
        "Dask": dd.from_pandas(frame, 2),
        "dicts": table.to_pylist(),
    }
    for name in ("table.parquet", "table.csv"):
        opened = open_table(Location.of(folder / name), [], ReadOptions(), Location.of(folder))
        found[name] = opened.read(opened.names)
    return {name: as_table(X) for name, X in found.items()}


@settings(max_examples=2)
@given(seed=st.integers(1, 2**31))
def test_any_container_may_be_fitted_and_any_coded(seed, tmp_path_factory):
    table, kinds = every_kind(seed)
    forms = containers(table, tmp_path_factory.mktemp("tables"))
    expected = Schema.fitted(forms["Arrow"], seed=0).apply(forms["Arrow"]).gather()
    in_memory = {name: as_table(X.gather()) for name, X in forms.items()}
    for fitted_on, X in forms.items():
        schema = Schema.fitted(X, seed=0)
        assert [column.kind for column in schema.columns if column.used] == kinds, fitted_on
        for name, later in (in_memory | {fitted_on: X}).items():
            np.testing.assert_array_equal(
                schema.apply(later).gather(), expected, f"{fitted_on}, {name}"
            )
        for rows in (table[:5].to_pylist(), X.gather()[:5], X.gather()[:5].to_dict("records")):
            np.testing.assert_array_equal(schema.code_rows(rows), expected[:5], fitted_on)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    X = every_kind(0, 200)[0].select(["float", "town", "postcode", "zoned", "integer"]).to_pandas()
    X = X.rename(columns={"float": 2024})
    y = (X["town"] == "Oslo") ^ (X[2024] > 0)
    model = AutoCOBRAClassifier(
        ["logistic_regression"], columns={"integer": "category"}, random_state=0
    )
    model.fit(X, y).save(path := tmp_path_factory.mktemp("models") / "model")
    return X, y, model, kfc_dask.load(path)


def test_a_saved_model_takes_columns_by_name_and_dicts(served):
    X, _, model, loaded = served
    pd.testing.assert_frame_equal(loaded.schema_, model.schema_)
    pd.testing.assert_frame_equal(loaded.check(X), model.check(X))
    assert loaded.schema_.loc["integer", "kind"] == "category"
    expected, other = model.predict_proba(X), X.iloc[:, ::-1].assign(note="more")
    np.testing.assert_allclose(loaded.predict_proba(other), expected)
    np.testing.assert_allclose(loaded.predict_proba(other.to_dict("records")), expected)
    np.testing.assert_allclose(loaded.predict_proba(other.iloc[3].to_dict()), expected[3:4])


def test_targets_are_the_classes_that_they_spell(served):
    _, y, model, _ = served
    assert model.model_targets(y.astype(str).str.lower()).gather().tolist() == y.tolist()


def test_other_estimators_have_no_schema(predictions):
    model = kfc_dask.GradientCOBRA(max_iter=2).fit(*predictions[:2], as_predictions=True)
    assert not hasattr(model, "schema_")
    with pytest.raises(ValueError, match="needs a model with a schema"):
        model.check(predictions[0])


def test_a_frame_of_delayed_parts():
    parts = [pd.DataFrame({"a": [i, 2]}) for i in range(2)]
    X = dd.from_delayed(list(map(dask.delayed, parts)), meta=parts[0][:0], verify_meta=False)
    assert as_table(X).gather()["a"].tolist() == [0, 2, 1, 2]
