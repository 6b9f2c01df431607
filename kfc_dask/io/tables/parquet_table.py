"""Parquet files as one table: a schema that fits them all, and the columns in folder names."""

import logging
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from kfc_dask.arrays.inputs import block_rows
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.discovery import arrow_path, glob_root
from kfc_dask.io.tables.parquet import ParquetFile, as_frame, group_sizes, parquet_rows
from kfc_dask.schema.names import folded

logger = logging.getLogger("kfc_dask")


def _discover(
    files: list[Location], root: Location
) -> tuple[list[ds.ParquetFileFragment], dict[str, pa.Array]]:
    """The files, and each partition column's value in each."""
    filesystem, base = arrow_path(root)
    paths = [arrow_path(file)[1] for file in files]
    parquet = ds.ParquetFileFormat()
    base = "" if glob_root(root) else base
    options = ds.FileSystemFactoryOptions(base, ds.HivePartitioning.discover())
    keys = []
    if files != [root]:
        factory = ds.FileSystemDatasetFactory(filesystem, paths, parquet, options)
        keys = factory.inspect(fragments=0).names
    text = pa.schema(dict.fromkeys(keys, pa.string()))  # as the values are spelled
    options = ds.FileSystemFactoryOptions(base, ds.HivePartitioning(text))
    dataset = ds.FileSystemDatasetFactory(filesystem, paths, parquet, options).finish(text)
    by_path = {fragment.path: fragment for fragment in dataset.get_fragments()}
    fragments = [by_path[path] for path in paths]
    found = [ds.get_partition_keys(fragment.partition_expression) for fragment in fragments]
    return fragments, {key: _partition_values([each.get(key) for each in found]) for key in keys}


def _partition_values(texts: list[str | None]) -> pa.Array:
    """Integers or dates where that loses nothing: 007 stays text."""
    values = pa.array(texts, pa.string())
    for kind in (pa.int64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            if values.cast(kind).cast(pa.string()).equals(values):
                return values.cast(kind)
    return values


def _common_type(kinds: list[pa.DataType]) -> pa.DataType | None:
    schemas = [pa.schema({"column": kind}) for kind in dict.fromkeys(kinds)]
    with suppress(pa.ArrowException):
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def _has_values(metadata: pq.FileMetaData, name: str) -> bool:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(group.num_columns))
    counts = [c.statistics and c.statistics.null_count for c in chunks if c.path_in_schema == name]
    return sum(filter(None, counts)) < metadata.num_rows


def _with_categories(names: list[str], table: pa.Table) -> pd.DataFrame:
    """These columns get a dictionary of the block's own values.

    The file's dictionary may have millions, which every block would otherwise carry and match.
    """
    frame = as_frame(table.drop_columns(names))
    for name in names:
        coded = table[name].combine_chunks().dictionary_encode()
        frame[name] = pd.Series(pd.arrays.ArrowExtensionArray(coded))
    return frame[table.column_names] if names else frame


class ParquetTable:
    """The files one below the other, with the columns of them all."""

    separators = frozenset[str]()

    def __init__(self, files: list[Location], root: Location, scratch: Location) -> None:
        fragments, partitions = _discover(files, root)
        self.scratch = scratch
        self.files: list[ParquetFile] = []
        self.categorical: set[str] = set()
        found: dict[str, dict[int, pa.DataType]] = defaultdict(dict)
        spellings: dict[str, str] = {}
        for i, (where, fragment) in enumerate(zip(files, fragments, strict=True)):
            try:
                schema, groups = fragment.physical_schema, group_sizes(fragment.metadata)
            except (pa.ArrowInvalid, OSError) as error:
                raise ValueError(
                    f"{where} is not a whole Parquet file: write it again or remove it. {error}"
                ) from None
            names, constants, alike = {}, {}, Counter(map(folded, schema.names))
            for stored, kind in zip(schema.names, schema.types, strict=True):
                first = spellings.setdefault(folded(stored), stored)
                name = first if alike[folded(stored)] == 1 and stored not in found else stored
                if name in names:
                    raise ValueError(f"{where} has two columns called {name!r}: rename them.")
                names[name] = stored
                if pa.types.is_dictionary(kind):
                    self.categorical.add(name)
                found[name][i] = kind.value_type if pa.types.is_dictionary(kind) else kind
            for key, values in partitions.items():
                if (name := spellings.setdefault(folded(key), key)) not in names:
                    constants[name], found[name][i] = values[i], values.type
            self.files.append(ParquetFile(where, groups, names, constants))

        self.types: dict[str, pa.DataType] = {}
        self.conflicts: dict[str, str] = {}
        for name, kinds in found.items():
            common = _common_type(list(kinds.values()))
            if common is None:  # a writer gives a column without values any type
                kinds = {
                    i: kind
                    for i, kind in kinds.items()
                    if _has_values(fragments[i].metadata, self.files[i].names.get(name, name))
                }
                common = _common_type([pa.null(), *kinds.values()])
            if common is None:
                places = {kind: files[i] for i, kind in kinds.items()}
                self.conflicts[name] = ", and ".join(f"{k} in {at}" for k, at in places.items())
            self.types[name] = next(iter(kinds.values())) if common is None else common
        # pandas and Dask store an index without a name as a column.
        self.names = [name for name in self.types if not re.fullmatch("__.*index.*__", name)]
        self.file_rows = {file.where: sum(file.groups) for file in self.files}

    def read(self, columns: list[str], exact: bool = False) -> Rows:
        for name in columns:
            if name in self.conflicts:
                raise ValueError(
                    f"The column {name!r} is {self.conflicts[name]}. Give it one type, or fit "
                    f"with --drop {name!r}."
                )
            lacking = [f for f in self.files if name not in f.names and name not in f.constants]
            if rows := sum(sum(file.groups) for file in lacking):
                logger.warning(
                    f"The column {name!r} counts as missing in {rows:,} rows, of files that lack "
                    f"it such as {lacking[0].where}"
                )
        schema = pa.schema({name: self.types[name] for name in columns})
        categorical = [name for name in columns if name in self.categorical]
        frame = partial(as_frame, exact=True) if exact else partial(_with_categories, categorical)
        return parquet_rows(self.files, schema, block_rows(len(self.types)), self.scratch, frame)
