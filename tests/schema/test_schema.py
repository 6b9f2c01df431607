"""The schema alone: kinds, spellings, codes and errors."""

import datetime
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kfc_dask.arrays.inputs import as_column, as_table
from kfc_dask.schema.dense import DenseEncoding
from kfc_dask.schema.names import UNKNOWN, Vocabulary, key_of, match_labels, spellings_of
from kfc_dask.schema.schema import Schema
from kfc_dask.schema.spelling import Reading, ReadingError

NAN = np.nan


def fitted(X, **options):
    return Schema.fitted(as_table(X), seed=0, **options)


def of_column(values, name="c", **options):
    return fitted(pd.DataFrame({name: pd.Series(values)}), **options)


def coded(schema, values):
    """The first feature, which must be the same value by value as column by column."""
    name, values = schema.used[0], pd.Series(values, dtype=getattr(values, "dtype", object))
    many = schema.apply(as_table(pd.concat([values] * 40).to_frame(name))).gather()[: len(values)]
    np.testing.assert_array_equal(schema.code_rows(values.to_frame(name)), many)
    np.testing.assert_array_equal(np.vstack([schema.code_rows({name: v}) for v in values]), many)
    return many[:, 0]


def days(*moments):
    return [(pd.Timestamp(moment) - pd.Timestamp(0)) / pd.Timedelta(days=1) for moment in moments]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (["1.5", " 2 ", "?", "NA", "1e3"], "number", [1.5, 2, NAN, NAN, 1000]),
        (["1.234,5", "-2,5 €", "50%", ""], "number", [1234.5, -2.5, 0.5, NAN]),
        (["$1,234.50", "\u22123", "1 000"], "number", [1234.5, -3, 1000]),
        ([Decimal("0.1"), None, Decimal("1E+3")], "number", [0.1, NAN, 1000]),
        ([1.5, "?", 2, "3"], "number", [1.5, NAN, 2, 3]),
        ([True, None, False], "boolean", [1, NAN, 0]),
        (["TRUE", "", "false"], "boolean", [1, NAN, 0]),
        (["007", "010", "007", "010", "7", "7"], "category", [0, 1, 0, 1, 2, 2]),
        (["2", "3", "5 or more"] * 2, "category", [0, 1, 2] * 2),
        ([*"0123456789" * 30, "A", "A"], "category", [*range(10)] * 30 + [10, 10]),
        ([9 * 10**17 + 1, 9 * 10**17 + 3] * 2, "category", [0, 1, 0, 1]),
        (["Oslo", "oslo ", "Bergen", "N/A", "null", None], "category", [0, 0, 1, NAN, NAN, NAN]),
        (["EU", "NA", "AS"] * 2, "category", [1, 2, 0] * 2),
        (["red", "NA", "blue"] * 2, "category", [1, NAN, 0] * 2),
        (["2011-12", "2012-13", "2013-14"] * 2, "category", [0, 1, 2] * 2),
        (["25/03/2023", "01/04/2023", ""], "date", [*days("2023-03-25", "2023-04-01"), NAN]),
        (["3/25/2023 1:30 PM", "4/1/2023"], "date", days("2023-03-25 13:30", "2023-04-01")),
        (["01.02.2023", "Sat, 4 March 2023"], "date", days("2023-02-01", "2023-03-04")),
        (["Mar 5th, 1500", "20230306T1200"], "date", [-171_601, *days("2023-03-06 12:00")]),
        (pd.period_range("2023Q1", periods=2, freq="Q"), "date", days("2023-01", "2023-04")),
        ([datetime.date(2023, 1, 1), datetime.datetime(2023, 1, 1, 6)], "date", [19358, 19358.25]),
        (["18.00.00", "09.30.00", "10.11.12"], "time", [18, 9.5, 10 + 11 / 60 + 12 / 3600]),
        ([datetime.time(6, 15), None, datetime.time(7)], "time", [6.25, NAN, 7]),
        (["1 days 00:00:01", "27:00:00", "PT5M"], "duration", [86_401, 97_200, 300]),
        (pd.to_timedelta(["90s", None, "1.5s"]), "duration", [90, NAN, 1.5]),
    ],
)
def test_kinds_and_spellings(values, kind, expected):
    schema = of_column(values)
    assert schema.columns[0].kind == kind
    np.testing.assert_allclose(coded(schema, values), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("known", "later", "expected"),
    [
        (pd.Categorical([3, 3, 4]), [3.0, "3", " 4.0", Decimal("4.00"), "03"], [0, 0, 1, 1, 0]),
        (pd.Categorical([3, 3, 4]), pd.Series([4, None, 3], dtype="category"), [1, 0, 0]),
        (["01100", "01100", "02100"], [2100, 1100.0, "2100,0"], [1, 0, 1]),
        (["007", "007", "7"], [7, "007"], [1, 0]),
        ([True, True, False, "maybe"], [0, "FALSE", 1.0, "Maybe"], [1, 1, 0, 2]),
        (["\u00e9", "\u00e9", "a"], ["E\u0301", "A"], [0, 1]),
        (["0.1", "0.1", "x"], pd.Series([0.1], dtype="float32"), [0]),
    ],
)
def test_a_category_is_the_same_under_any_type(known, later, expected):
    assert coded(of_column(known, columns={"c": "category"}), later).tolist() == expected


def test_unknown_categories_get_codes_that_never_change():
    found = coded(of_column(["a", "b"] * 2), ["new", "NEW ", 12, "12.0", "other"])
    assert found[0] == found[1] != found[2] == found[3] != found[4]
    assert ((found >= UNKNOWN) & (found < 2**53)).all()
    assert found[0] == 1_594_598_788_642_213  # saved models hold such codes


@given(
    st.lists(
        st.text("aA\u0130\u03a3e\u0301\u00e9\x1f\u00a0 \0", max_size=4)
        | st.text("01.,-+ ", max_size=4),
        max_size=12,
    )
)
def test_one_value_is_coded_as_in_a_column(texts):
    spellings = spellings_of(pa.array(texts, pa.large_string()))
    vocabulary = Vocabulary.of(spellings[::2])
    assert vocabulary.codes(spellings).tolist() == [vocabulary.code(key_of(t)) for t in texts]


def test_very_many_categories_are_counted_in_parts_to_the_same_codes(monkeypatch):
    rng = np.random.default_rng(0)
    keys = pd.Series(rng.zipf(1.2, 120_000) % 20_000).map("k{}".format)
    keys = keys.mask(rng.random(len(keys)) < 0.3, keys.str.upper())
    X = pd.DataFrame({"key": keys.mask(keys == "k5", "N/A").mask(keys == "k6", "007")})
    whole = fitted(X)
    monkeypatch.setattr("kfc_dask.schema.inference._SUMMED_WHOLE", 3000)
    monkeypatch.setattr("kfc_dask.schema.names._KEYS_A_BATCH", 1000)
    in_parts = fitted(dd.from_pandas(X, 9))
    counts = X["key"].str.lower().value_counts().drop("n/a")
    counts = counts.sort_index().sort_values(ascending=False, kind="stable")
    spellings = in_parts.columns[0].vocabulary.spellings.to_pylist()
    assert list(map(str.lower, spellings)) == counts.index.tolist()
    assert spellings == whole.columns[0].vocabulary.spellings.to_pylist()
    assert in_parts.columns[0].merged == X["key"].nunique() - 1 - len(counts)
    new = pd.DataFrame({"key": [*counts.index, "7"]})
    expected = [*range(len(counts)), counts.index.get_loc("007")]
    assert in_parts.apply(as_table(new)).gather()[:, 0].tolist() == expected


def test_categories_come_from_all_rows_whatever_the_chunks():
    keys = np.random.default_rng(0).integers(60_000, size=150_000)
    X = pd.DataFrame({"key": pd.Series(keys).map("k{}".format)})
    whole, chunked = fitted(X), fitted(dd.from_pandas(X, 7))
    counts = X["key"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    for schema in (whole, pickle.loads(pickle.dumps(chunked))):
        assert schema.columns[0].vocabulary.spellings.to_pylist() == counts.index.tolist()
    assert (chunked.apply(as_table(X)).gather()[:, 0] == counts.index.get_indexer(X["key"])).all()
    odd = pd.concat([X, pd.DataFrame({"key": [f" {counts.index[7].upper()}", "new", None]})])
    expected = [7, whole.code_rows({"key": "new"})[0, 0], 0]
    assert whole.apply(as_table(odd)).gather()[-3:, 0].tolist() == expected
    rows = [{"key": key} for key in counts.index[::500]]
    with ThreadPoolExecutor(4) as threads:
        found = np.vstack(list(threads.map(whole.code_rows, rows)))
    assert found[:, 0].tolist() == list(range(0, len(counts), 500))


def test_hours_are_local():
    naive = pd.Series(pd.date_range("2023-03-20 09:00", periods=14, freq="25h"))
    zoned = naive.dt.tz_localize("Europe/Berlin")
    forms = [naive, zoned, zoned.dt.tz_convert("Asia/Tokyo"), zoned.astype(str)]
    forms += [zoned.dt.tz_convert("UTC").astype(str)]
    schema = of_column(zoned)
    assert [feature.name for feature in schema.features] == [
        "c",
        "c (month)",
        "c (weekday)",
        "c (hour)",
    ]
    expected = np.column_stack([days(*naive), naive.dt.month, naive.dt.day_of_week, naive.dt.hour])
    for form in forms:
        coded(schema, form)
        np.testing.assert_allclose(schema.code_rows(form.to_frame("c")), expected)
    # Text from the winter alone shows one offset, and summer time is still the local clock.
    np.testing.assert_allclose(
        coded(of_column(zoned[:4].astype(str)), zoned.astype(str)), days(*naive)
    )


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("born", 1930, 1989),
        ("dob", 1935, 2020),
        ("day", 1940, 2005),
        ("day", 1998, 2030),
        ("due", 2020, 2060),
    ],
)
def test_years_of_two_digits_stay_together(name, first, last):
    dates = pd.date_range(f"{first}-01-15", f"{last}-12-15", 200).normalize()
    schema = of_column(dates.strftime("%d-%b-%y"), name)
    assert coded(schema, dates.strftime("%d-%b-%y")[::40]).tolist() == days(*dates[::40])


def test_the_reading_of_the_fit_holds_later_unless_overruled():
    X = pd.DataFrame({"a": ["1,5", "-200,0", "2"], "b": ["1.000", "2.000", "3"]})
    X["day"] = ["25/03/2023", "01/02/2023", "02/02/2023"]
    schema = fitted(X, reading=Reading(missing=("-200",)))
    row = {"a": "1,250", "b": "4.000", "day": "03/04/2023"}
    assert schema.code_rows(row)[0, :3].tolist() == [1.25, 4000, *days("2023-04-03")]
    assert np.isnan(schema.code_rows(row | {"a": -200.0})[0, 0])
    other = schema.with_reading(Reading(".", "mdy"))
    assert other.code_rows(row)[0, :3].tolist() == [1250, 4, *days("2023-03-04")]
    assert schema.frame()["reading"].tolist() == ["decimal comma", "decimal comma", "day first"]


def test_what_a_typed_fit_left_open_is_settled_by_the_whole_table():
    schema = of_column(pd.to_datetime(["2023-01-01", "2023-06-01"]))
    later = as_table(pd.DataFrame({"c": ["01/02/2023", "25/02/2023"]})).recut(1)
    with pytest.raises(ReadingError, match="two ways, as with '01/02/2023' at row 0"):
        schema.apply(later)
    found = schema.with_reading(Reading(), later).apply(later).gather()
    assert found[:, 0].tolist() == days("2023-02-01", "2023-02-25")


@pytest.mark.parametrize(
    ("known", "bad", "message"),
    [
        ([1.5, 2.5], "large", "should hold numbers, but has 'large'"),
        ([1.5, 2.5], "1,250", "two ways, as with '1,250'"),
        ([1.5, 2.5], [1, 2], r"single values, but has .*\[1, 2\].*"),
        ([1.5, 2.5], -np.inf, "infinity .*first"),
        ([1.5, 2.5], pd.Timedelta(days=1), "should hold numbers, but has '1 days 00:00:00'"),
        (["1.5", "2.5"], "1,5", "decimal mark '.', which does not fit '1,5'"),
        ([True, False], 2, "should hold booleans, but has '2'"),
        (
            ["25/03/2023", "26/03/2023"],
            "03/25/2023",
            "order 'dmy', which does not fit '03/25/2023'",
        ),
        (["2023-03-25", "2023-03-26"], "2023-02-30", "should hold dates, but has '2023-02-30'"),
        (["2023-03-25", "2023-03-26"], 1_700_000_000, "should hold dates, but has '1700000000'"),
        (pd.to_timedelta([1, 2], "s"), 60, "should hold durations, but has '60'"),
        ([9 * 10**17 + 1, 9 * 10**17 + 3] * 2, 9e17, "category 9e\\+17"),
    ],
)
def test_errors_name_the_column_the_value_and_the_row(known, bad, message):
    schema = of_column(known, "size")
    with pytest.raises(ReadingError, match=f"{message} at row 1") as caught:
        schema.code_rows([{"size": None}, {"size": bad}])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.column, error.row) == ("size", 1)
    assert "'size'" in error.sentence("line 3")


def test_a_column_with_both_orders_of_dates_is_refused():
    with pytest.raises(ReadingError, match="'03/25/2024' at row 1: it mixes two spellings"):
        of_column(["13/01/2024", "03/25/2024", "01/12/2024"])


def test_a_stray_word_among_numbers_is_an_error_at_its_row():
    values = [*map(str, range(70)), "7O", *map(str, range(30))]
    with pytest.raises(ReadingError, match=r"'7O' at row 70.*'category'"):
        fitted(dd.from_pandas(pd.DataFrame({"c": values}), 3))


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "RecordID": rng.permutation(400)[:300],
            "load": rng.normal(size=300),
            "store_id": rng.integers(20, size=300),
            "town": rng.choice(["Oslo", "Bergen"], 300, p=[0.8, 0.2]),
            "day": pd.date_range("2023-01-01", periods=300),
            "note": [f"note {i}" for i in range(300)],
            "tags": [[i] for i in range(300)],
            "unit": "kg",
            "empty": None,
        }
    )


def test_what_is_left_out_and_what_is_known_of_the_rest(table):
    schema = fitted(table, columns={"store_id": "category"})
    assert schema.frame()["reason"][lambda reason: reason != ""].to_dict() == {
        "RecordID": "is a running id",
        "note": "has a different value in nearly every row",
        "tags": "holds lists or other nested values",
        "unit": "is constant",
        "empty": "has no values",
    }
    found = [
        (f.name, f.kind, f.categories, f.distinct, f.whole, f.is_sorted) for f in schema.features
    ]
    assert found == [
        ("load", "number", 0, 300, False, False),
        ("store_id", "category", 20, 20, True, False),
        ("town", "category", 2, 2, True, False),
        ("day", "time", 0, 300, True, True),
        ("day (month)", "number", 0, 10, True, False),
        ("day (weekday)", "number", 0, 7, True, False),
    ]
    row = schema.code_rows(
        {"Day": "2023-01-02", "TOWN": None, "store id": 99, "load": None, "more": 1}
    )[0]
    assert row[0] == pytest.approx(table["load"].median(), abs=0.02)
    labels = [schema.label(place, value) for place, value in enumerate(row)]
    assert labels[1:] == ["(unseen)", "Oslo", "2023-01-02", "1", "Monday"]
    assert fitted(table, columns={"RecordID": "number", "load": "ignore"}).used[:2] == [
        "RecordID",
        "store_id",
    ]
    for columns, message in [
        ({"lode": "number"}, "no column 'lode'"),
        ({"load": "float"}, "kind 'float'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted(table, columns=columns)
    with pytest.raises(ValueError, match="no column 'town'"):
        schema.code_rows({"load": 1, "store_id": 1, "day": None})


def warned(X, y, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fitted(X, y=as_column(y), **options)
    return [str(warning.message).split("'")[1] for warning in caught]


def test_counters_and_leaks_are_named(table):
    X = table[["load", "store_id", "town"]]
    y = X["load"] + np.random.default_rng(1).normal(0, 0.1, 300)
    assert warned(X, y) == warned(X.iloc[np.argsort(y)][["store_id", "town"]], np.sort(y) > 0) == []
    assert warned(X.assign(n=range(5, 305)), y) == ["n"]
    assert warned(X.assign(n=range(5, 305)), y, ordered=True) == []
    assert warned(X.assign(log=np.exp(-y)), y) == ["log"]
    assert warned(X.assign(verdict=np.where(y > 0, "up", "down")), y > 0) == ["verdict"]
    assert warned(X.assign(paid=X["load"].where(y > 0)), np.where(y > 0, "a", "b")) == ["paid"]


def test_the_dense_form_is_finite_and_unmoved_by_a_wild_value(table):
    def encoded(X):
        schema = fitted(X)
        rows = schema.apply(as_table(X)).gather()
        return (encoding := DenseEncoding.fitted(rows, schema.features)), encoding(rows)

    X = table[["load", "town"]].assign(rare=np.where(table.index % 10, np.nan, table["store_id"]))
    encoding, clean = encoded(X)
    assert encoding.names == ["load", "rare", "town = Oslo", "rare = (missing)"]
    assert encoding.feature_of.tolist() == [0, 2, 1, 2]
    wild = encoded(X.assign(load=X["load"].mask(X.index == 3, 1e9)))[1]
    np.testing.assert_allclose(np.delete(wild, 3, 0), np.delete(clean, 3, 0), atol=0.02)
    assert np.abs(wild).max() < 5
    odd = encoding(np.array([[1e12, UNKNOWN + 5, 1], [1e9, UNKNOWN, 1]]))
    assert np.isfinite(odd).all() and (odd[0] == odd[1]).all()


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["3", "4.0", "5"], [3, 4], [3, 4, 5]),
        ([3.0, 7, 8], ["3", "007"], ["3", "007", "8"]),
        (["true", "FALSE", "1"], [False, True], [True, False, True]),
        (["a", "A", None], ["A", "a"], ["a", "A", None]),
        (["900000000000000003"], [9 * 10**17 + 1, 9 * 10**17 + 3], [9 * 10**17 + 3]),
    ],
)
def test_a_label_is_the_class_that_it_spells(labels, classes, expected):
    found = match_labels(np.array(labels, object), np.array(classes)).tolist()
    assert [(label, type(label)) for label in found] == [(label, type(label)) for label in expected]
