"""Folders of files, and Parquet as other programs write it."""

import uuid
from datetime import date
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables import parquet, parquet_table
from kfc_dask.io.tables.csv_table import ReadOptions
from kfc_dask.io.tables.discovery import refuse_overlap
from kfc_dask.io.tables.sources import open_table
from kfc_dask.schema.schema import Schema


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, **columns):
    with Location.of(path).open("wb") as stream:
        pq.write_table(pa.table(columns), stream)


def opened(path):
    return open_table(Location.of(path), [], ReadOptions(), Location.of("scratch"))


def read(path):
    table = opened(path)
    frame = table.read(table.names).gather().astype(object)
    return frame.where(frame.notna(), None).to_dict("list")


@pytest.mark.parametrize("pattern", ["in", "in/*", "in/**/*"])
def test_which_files_of_a_folder_are_the_table(pattern, caplog):
    for value, name in enumerate(["000000_0", "a.parquet.gzip", "b.snappy.parquet"]):
        write(f"in/{name}", a=[value])
    for name in ("_temporary/0/c.parquet", ".ipynb_checkpoints/c.parquet", "c.parquet.bak"):
        write(f"in/{name}", a=[-1])
    write("file.parquet", a=[3])
    write("folder/part.parquet", a=[4])
    Path("in/d.parquet").symlink_to("../file.parquet")
    Path("in/e").symlink_to("../folder")
    Path("in/_SUCCESS").touch()
    assert read(pattern) == {"a": [0, 1, 2, 3, 4]}
    assert caplog.messages == ["Skipped 1 files that are no tables by name: c.parquet.bak"]


def test_a_folder_whose_name_looks_like_a_glob():
    write("in[1]/part.parquet", a=[1])
    write("in1/part.parquet", a=[2])
    assert read("in[1]") == {"a": [1]}


def test_faulty_parts_are_named():
    write("in/a.parquet", a=[1])
    part = Path("in/b.parquet")
    for make, message in [
        (part.touch, r"b\.parquet is not a whole Parquet file"),
        (lambda: part.symlink_to("a.parquet"), "are one file"),
        (lambda: part.symlink_to("gone.parquet"), r"b\.parquet is a link to nothing"),
    ]:
        make()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            opened("in")
        part.unlink()


@pytest.mark.parametrize("path", ["t", ".", "t/data", "t/data/k=1", "t/**/*.parquet"])
@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("Delta Lake", "_delta_log/0.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
    ],
)
def test_table_formats_are_refused_by_name(path, name, log):
    write("t/data/k=1/part.parquet", a=[1])
    Location.of(f"t/{log}").write_bytes(b"{}")
    with pytest.raises(ValueError, match=name):
        opened(path)


@pytest.mark.parametrize("marker", [None, "/", ""], ids=["none", "with a slash", "without"])
def test_folders_on_s3_with_any_kind_of_marker(marker, s3):
    table = f"s3://bucket/{(name := uuid.uuid4().hex)}"
    write(f"{table}/k=1/part.parquet", a=[1])
    write(f"{table}/_temporary/part.parquet", a=[-1])

    def mark(folder):
        if marker is not None:
            s3.call_s3("put_object", Bucket="bucket", Key=name + folder + marker)

    mark("")
    assert read(table) == read(f"{table}/*") == {"a": [1], "k": [1]}
    Location.of(f"{table}/_delta_log/0.json").write_bytes(b"{}")
    mark("/_delta_log")
    for path in (table, f"{table}/k=1", f"{table}/**/*.parquet"):
        with pytest.raises(ValueError, match="Delta Lake"):
            opened(path)


def test_denied_is_not_taken_for_absent(s3):
    from moto.core import enable_iam_authentication

    write("s3://bucket/secret/part.parquet", a=[1])
    with pytest.raises(FileNotFoundError):
        opened("s3://bucket/absent")
    with enable_iam_authentication():  # the server then knows none of the test's keys
        for path in ("secret", "secret/part.parquet", "secret/*"):
            with pytest.raises(PermissionError, match="s3://bucket/secret"):
                opened(f"s3://bucket/{path}")


def test_the_schema_fits_every_file(caplog):
    write("in/0.parquet", a=[None], b=[1], c=pa.array([None], pa.float64()), d=[7])
    write("in/1.parquet", A=[0.5], b=[2.5], c=["x"], d=pa.array([8]).dictionary_encode(), e=[9])
    assert read("in") == {
        "a": [None, 0.5],
        "b": [1, 2.5],
        "c": [None, "x"],
        "d": [7, 8],
        "e": [None, 9],
    }
    assert "'e' counts as missing in 1 rows" in caplog.text


def test_columns_that_no_model_takes():
    write("in/0.parquet", a=[1], b=[[1]], c=[{"x": 1}], wait=pa.array([1500], pa.duration("ms")))
    write("in/1.parquet", a=["x"], b=[[2]], c=[{"x": 2}], wait=pa.array([2], pa.duration("s")))
    table = opened("in")
    assert table.read(["wait"]).gather()["wait"].dt.total_seconds().tolist() == [1.5, 2]
    with pytest.raises(ValueError, match=r"int64 in .*0.parquet.*string in.*--drop 'a'"):
        table.read(["a"])
    reasons = Schema.fitted(table.read(["b", "c", "wait"]), seed=0).frame()["reason"]
    assert reasons.str.contains("nested").tolist() == [True, True, False]


@pytest.mark.parametrize("root", ["above=1/in", "memory://"])
def test_partition_values_keep_their_spelling(root):
    root += uuid.uuid4().hex
    write(f"{root}/zip=007/day=2024-01-02/n=-5/part.parquet", a=[1])
    write(f"{root}/zip=12/day=2024-01-03/n=9000000000/part.parquet", a=[2])
    assert read(root) == {
        "a": [1, 2],
        "zip": ["007", "12"],
        "day": [date(2024, 1, 2), date(2024, 1, 3)],
        "n": [-5, 9_000_000_000],
    }
    assert read(f"{root}/*/*/*/*.parquet")["zip"] == ["007", "12"]
    assert opened(root).read(["zip"], exact=True).gather()["zip"].tolist() == ["007", "12"]
    filesystem, path = fsspec.url_to_fs(root)
    filesystem.rm(path, recursive=True)


def test_a_large_row_group_is_decoded_once(monkeypatch):
    decoded, decode = [], parquet._decoded

    def counting(*arguments):
        for batch in decode(*arguments):
            decoded.append(len(batch))
            yield batch

    monkeypatch.setattr(parquet, "_decoded", counting)
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 70)
    monkeypatch.setattr(parquet_table, "block_rows", lambda _: 100)
    frame = pd.DataFrame({"a": np.arange(1000.0), "b": list("xy") * 500})
    frame.to_parquet("one.parquet")
    rows = opened("one.parquet").read(["a", "b"])
    for cut in (rows, rows.recut(33)):
        pd.testing.assert_frame_equal(cut.gather().reset_index(drop=True), frame)
    assert (sum(decoded), max(decoded), max(rows.sizes)) == (1000, 70, 100)


@pytest.fixture
def second_names():
    for name in ("in/a.parquet", "far/b.parquet", "single.parquet"):
        write(name, a=[1])
    Path("alias").symlink_to("in")
    Path("in/near").symlink_to("../far")
    Path("in/c.parquet").symlink_to("../single.parquet")
    Path("soft.parquet").symlink_to("in/a.parquet")
    Path("hard.parquet").hardlink_to("in/a.parquet")


@pytest.mark.parametrize(
    ("source", "out"),
    [
        *(("in", out) for out in ("soft.parquet", "hard.parquet", "single.parquet", ".")),
        *(("in", f"{folder}/new.csv") for folder in ("in", "in/new", "alias", "far", "far/../in")),
        ("alias", "in/new.zarr"),
        ("soft.parquet", "in/a.parquet"),
        ("soft.parquet", "in"),
        ("in/*.parquet", "hard.parquet"),
        ("in/*.parquet", "alias/new.parquet"),
        ("alias/*.parquet", "in/new.parquet"),
        ("in/*/*.parquet", "far/new.parquet"),
        ("in/**/*.parquet", "alias/new/new.parquet"),
        ("in/n*", "in/new/out.csv"),
        ("memory://in", "memory:///in/new.csv"),
    ],
)
def test_an_output_that_would_harm_an_input(second_names, source, out):
    with pytest.raises(ValueError, match="among the input"):
        refuse_overlap([out], source)


def test_outputs_beside_an_input_are_allowed(second_names):
    harmless = ["in.parquet", "in2/a.parquet", "new.parquet"]
    assert refuse_overlap(harmless, "in", "single.parquet", "soft.parquet") is None
    assert refuse_overlap(["in/new.csv", "in/new/a.parquet"], "in/*.parquet") is None
