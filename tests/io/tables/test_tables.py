"""Tables as people save them."""

import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from kfc_dask.cli.options import Setting
from kfc_dask.io.tables import csv_table
from kfc_dask.io.tables.selection import reading_of
from kfc_dask.schema.schema import Schema

CLEAN = "size,town,day,price\n1234.5,Oslo,2024-01-02,3\n-0.25,Bø,2024-03-25,\n,NA,2024-12-01,5\n"
EXPECTED = {
    "size": [1234.5, -0.25, np.nan],
    "town": ["Oslo", "Bø", np.nan],
    "day": pd.to_datetime(["2024-01-02", "2024-03-25", "2024-12-01"]),
    "price": [3, np.nan, 5],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = 'size "town" day price\n1234.5 Oslo 2024-01-02 3\n-0.25 "Bø" 2024-03-25 NA\n'
SPACED += '"" NA 2024-12-01 5\n'


def with_days(*days):
    return (
        CLEAN.replace("2024-01-02", days[0])
        .replace("2024-03-25", days[1])
        .replace("2024-12-01", days[2])
    )


def decoded(column, block, reading):
    values, positions = block[column.name], np.arange(len(block))
    if column.kind == "date":
        return column.instants(values, positions, reading).astype("M8[us]")
    numbers = column.read(values, positions, reading)
    if column.kind != "category":
        return numbers
    return pd.Series(numbers).map(dict(enumerate(column.vocabulary.spellings.to_pylist())))


@pytest.fixture
def read(tmp_path):
    """A file's values, as a command's schema reads them."""

    def read(contents, name="table.csv", **options):
        if contents is not None:
            (tmp_path / name).write_bytes(
                contents.encode() if isinstance(contents, str) else contents
            )
        setting = Setting(scratch=str(tmp_path / "scratch"), **options)
        with setting.opened(str(tmp_path / name), ["price"]) as (table, _):
            rows, reading = table.read(table.names), setting.reading(table)
            reading = reading_of(table, table.names, reading)
            kinds = {name: "category" for name in ("town", "note") if name in table.names}
            schema = Schema.fitted(rows, columns=kinds, reading=reading, seed=0, verbatim=True)
            block = rows.gather()
        return pd.DataFrame({c.name: decoded(c, block, schema.reading) for c in schema.columns})

    return read


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (CLEAN, {}),
        (EUROPEAN, {}),
        (EUROPEAN.replace("1234", "1.234"), {}),
        (CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "\u221225%"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (SPACED, {}),
        ("The price list\n" + SPACED.replace(" ", "   ").replace("\n", " \n  "), {}),
        (CLEAN.replace(",", ":"), {"sep": ":"}),
        ("price,1,2,3\n\n" + CLEAN, {"header_row": 3}),
        ("A note\n" * 150 + CLEAN, {"header_row": 151}),
        (with_days("20240102T000000", "20240325T0000", "20241201T010000+0100"), {}),
        (
            with_days(
                "2024-01-02 02:00 GMT+2", "2024-03-24 18:30 UTC-05:30", "2024-12-01 01:00 GMT+0100"
            ),
            {},
        ),
        (CLEAN.replace(",", " | "), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        ("Prices, by town\n\nprice,,,\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"), {}),
        ("sep=;\n" + EUROPEAN, {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN + "size,town,day,price\n", {}),
        (CLEAN.replace("25,\n", "25,-\n"), {}),
        (CLEAN.replace("25,\n", "25,unknown\n"), {"missing": ["unknown"]}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "table.csv.gz"}),
        (with_days("02/01/2024", "25/03/2024", "2024-12-01"), {}),
        (with_days("1/2/24", "3/25/24", "12/1/24"), {}),
        (with_days("02.01.2024", "25.03.2024", "01.12.2024"), {}),
        (with_days("2 Jan 2024", '"March 25, 2024"', "2024-12-01T01:00:00+01:00"), {}),
        (with_days("02/01/2024", "2024/03/25", "01/12/2024"), {"dates": "dmy"}),
    ],
)
def test_spellings_of_one_table(read, contents, options):
    found = read(contents, **options)
    pd.testing.assert_frame_equal(found, pd.DataFrame(EXPECTED), check_dtype=False)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (with_days("02/01/2024", "2024-03-25", "01/12/2024"), "--dates dmy or --dates mdy"),
        (with_days("13/01/2024", "03/25/2024", "14/12/2024"), "mixes two spellings"),
        (with_days("2024-01-02", "2024-02-31", "2024-12-01"), "column 'day'.*2024-02-31"),
        ("price;size\n1;1.234\n2;5\n", "'1.234' at data row 1 of table.csv.* --decimal"),
        ('price,size\n1,"1,234"\n', "--decimal"),
        (CLEAN + "big,Oslo,2024-01-01,1\n", "'big' at data row 4 .*--missing.*--text 'size'"),
        (CLEAN + "1,Oslo\n", "not a whole table.*Expected 4 columns"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.replace("town", "size"), "2 columns called 'size'"),
        ("1,2\n3,4\n", "no row of column names"),
        ("1,2\n1e-05,2e-05\n3,4\n", "--header-row 0"),
        ("1,2,3\n4,5,price\n6,7,8\n", "--header-row"),
        (SPACED + "1 Oslo\n", "Expected 4 columns, got 2"),
        (CLEAN.replace("price\n", "price\nm2,,,EUR\n"), "'m2' at data row 1"),
        ("", "no row of column names"),
    ],
)
def test_what_is_unclear_is_named(read, contents, message):
    with pytest.raises(ValueError, match=message):
        read(contents)


def test_columns_that_change_late_in_a_long_file(read, monkeypatch):
    monkeypatch.setattr(csv_table, "_BLOCK_BYTES", 1000)
    lines = [f'{i};{i if i < 300 else "x"};"two\nlines"\n' for i in range(999)]
    found = read("".join(["price;code;note\n", *lines, "0,5;x;end\n"]))
    assert found["price"].tolist() == [*range(999), 0.5]
    assert found["code"].tolist() == [*map(str, range(300)), *"x" * 700]


def test_many_files_in_natural_order_with_columns_by_name(read, tmp_path):
    for part in (10, 2, 1):
        frame = pd.DataFrame({"price": [part] * 3, "size": 0.5})
        frame = frame if part == 1 else frame[["size", "price"]].rename(columns=str.upper)
        frame.to_csv(tmp_path / f"part{part}.csv")
        frame.to_parquet(tmp_path / f"part{part}.parquet", row_group_size=2)
    for pattern in ("part*.csv", "part*.parquet"):
        found = read(None, pattern)
        assert found.to_dict("list") == {"price": [1] * 3 + [2] * 3 + [10] * 3, "size": [0.5] * 9}
    with pytest.raises(ValueError, match="both Parquet and CSV"):
        read(None, "part*")
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        read(CLEAN, "cut.parquet")


def test_partitioned_parquet(read, tmp_path):
    frame = pd.DataFrame(
        {"price": [1.0, 2, 3], "year": [9, 9, 10], "town": ["Bø/Telemark", "Oslo", None]}
    )
    frame.to_parquet(tmp_path / "sales", partition_cols=["year", "town"])
    pd.testing.assert_frame_equal(read(None, "sales"), frame, check_dtype=False)


@pytest.mark.parametrize(
    ("header", "options", "names"),
    [
        ("0,1,2\n", {}, ["0", "1", "2"]),
        ("a,2023,2024\n", {"header_row": 1}, ["a", "2023", "2024"]),
        ("Results,,\na,b,c\n", {}, ["a", "b", "c"]),
        ("", {"header_row": 0}, ["x0", "x1", "x2"]),
    ],
)
def test_no_data_row_is_taken_for_the_header(read, header, options, names):
    found = read(header + "1,2,3\n1e-05,2e-05,4\n5,6,7\n", **options)
    assert list(found) == names
    assert found.to_numpy().tolist() == [[1, 2, 3], [1e-05, 2e-05, 4], [5, 6, 7]]


@pytest.mark.parametrize(
    ("first", "last", "warning"),
    [
        ("", "Total,3\n", "row 5 of table.csv looks like a row of totals"),
        ("", ",15\n", "row 5 of table.csv looks like a row of totals"),
        ("", "Subtotal,2\ne,1\n", "row 5 of table.csv looks like a row of totals"),
        ("(name),-\n", "", "row 1 of table.csv looks like a row of units"),
        ("", "Totnes,14\n", None),
    ],
)
def test_totals_and_units_are_reported(read, caplog, first, last, warning):
    read(f"town,price\n{first}a,1\nb,2\nc,4\nd,8\n{last}")
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize("separator", ", ")
def test_a_very_long_field(read, separator):
    found = read(f"price,note\n1,{'x' * 200_000}\n2,y\n".replace(",", separator))
    assert found["note"].str.len().tolist() == [200_000, 1]


def test_dates_far_from_now(read):
    found = read("day,price\n9999-12-31,1\n1970-01-02 00:00:00.000000000,2\n1500-01-01,3\n")
    days = np.array(["9999-12-31", "1970-01-02", "1500-01-01"], "datetime64[us]")
    np.testing.assert_array_equal(found["day"], days)


def test_an_error_names_the_row_of_its_own_file(read, tmp_path):
    (tmp_path / "part1.csv").write_text("price\n" + "1.5\n" * 20)
    (tmp_path / "part2.csv").write_text("price\n2.5\ndear\n")
    with pytest.raises(ValueError, match=r"'price'.*'dear' at data row 2 of .*part2\.csv"):
        read(None, "part*.csv")


def test_categorical_parquet_blocks_carry_only_their_own_values(tmp_path):
    codes = pd.Categorical(["1", "2", None, "7"], categories=list(map(str, range(1000))))
    pd.DataFrame({"price": 1.0, "code": codes}).to_parquet(tmp_path / "t.parquet", row_group_size=2)
    with Setting().opened(str(tmp_path / "t.parquet"), []) as (table, _):
        rows = table.read(["code", "price"])
        blocks, schema = rows.recut(2).blocks("reading"), Schema.fitted(rows, seed=0)
    assert [pa.array(block["code"]).dictionary.to_pylist() for block in blocks] == [
        ["1", "2"],
        ["7"],
    ]
    assert schema.frame().loc["code", ["kind", "categories"]].tolist() == ["category", 3]
