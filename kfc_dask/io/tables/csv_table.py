"""CSV files as a table: settling how their numbers and dates are spelled, or asking."""

import logging
import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import dask
import pandas as pd
import pyarrow as pa

from kfc_dask.arrays.execute import compute
from kfc_dask.arrays.inputs import block_rows
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.csv_staging import ReadOptions, stage
from kfc_dask.io.tables.parquet import ParquetFile, ToFrame, as_frame, parquet_rows
from kfc_dask.io.tables.spelling import (
    MISSING,
    Evidence,
    parse_dates,
    parse_numbers,
    plain_numbers,
    without,
)
from kfc_dask.schema.names import folded, match_columns

logger = logging.getLogger("kfc_dask")


def _parse(spellings: Mapping[str, str], missing: pa.Array, block: pa.Table) -> pd.DataFrame:
    # Plain numbers all at once: a wide table has many blocks, each with many columns.
    names = [name for name, spelling in spellings.items() if spelling == "."]
    cells = pa.chunked_array([part for n in names for part in block[n].chunks], pa.string())
    numbers = plain_numbers(without(cells, missing))
    parsed: dict[str, Any] = {}
    if numbers is not None:
        parsed = dict(zip(names, numbers.to_numpy().reshape(len(names), len(block)), strict=True))
    for name, spelling in spellings.items():
        if name in parsed:
            continue
        values = without(block[name].combine_chunks(), missing)
        try:
            if spelling in (".", ","):
                parsed[name] = parse_numbers(values, spelling)
            elif spelling in ("dmy", "mdy"):
                parsed[name] = parse_dates(values, spelling == "dmy")
            else:
                parsed[name] = values.to_pandas()
        except ValueError as error:
            raise ValueError(f"Cannot read the column {name!r}: {error}") from None
    return pd.DataFrame({name: parsed[name] for name in spellings})


class CsvTable:
    def __init__(
        self, files: list[Location], scratch: Location, wanted: Sequence[str], options: ReadOptions
    ) -> None:
        # The underscore hides a copy that a killed run leaves in a folder of tables.
        copies = [scratch / f"_{i}.parquet" for i in range(len(files))]
        pairs = list(zip(files, copies, strict=True))
        staged = compute(
            [dask.delayed(partial(stage, *pair, wanted, options))() for pair in pairs],
            "reading CSV",
        )
        for note in (note for copy in staged for note in copy.notes):
            logger.warning("%s", note)
        self.parts, self.scratch = list(zip(files, copies, staged, strict=True)), scratch
        self.options, self.separators = options, {copy.separator for copy in staged}
        by_folded = [{folded(n): e for n, e in copy.evidence.items()} for copy in staged]
        self.evidence: dict[str, Evidence] = {}
        for name in staged[0].evidence:
            alike = [
                copy.evidence.get(name) or others.get(folded(name))
                for copy, others in zip(staged, by_folded, strict=True)
            ]
            self.evidence[name] = reduce(operator.add, filter(None, alike))
        self.kinds = {name: evidence.kind for name, evidence in self.evidence.items()}
        self.findings = {f for e in self.evidence.values() if e.kind != "text" for f in e.examples}

    def _rows(self, columns: list[str], frame: ToFrame) -> Rows:
        files = []
        for source, copy, staged in self.parts:
            names = zip(columns, match_columns(columns, staged.evidence, source), strict=True)
            files.append(ParquetFile(copy, staged.groups, dict(names)))
        schema = pa.schema(dict.fromkeys(columns, pa.string()))
        return parquet_rows(files, schema, block_rows(len(self.kinds)), self.scratch, frame)

    def raw(self, columns: list[str]) -> Rows:
        return self._rows(columns, as_frame)

    def typed(self, kinds: Mapping[str, str]) -> Rows:
        spellings = {name: self._spelling(name, kind) for name, kind in kinds.items()}
        missing = pa.array([*MISSING, *self.options.missing])
        return self._rows(list(kinds), partial(_parse, spellings, missing))

    def _spelling(self, name: str, kind: str) -> str:
        if kind == "text":
            return kind
        evidence = self.evidence[name]
        if (evidence.numbers if kind == "number" else evidence.dates) < evidence.values:
            found = evidence.examples.get(f"no {kind}", "plain numbers")
            raise ValueError(
                f"The column {name!r} should hold {kind}s, but has {found}. Mend or delete that "
                f"row, pass --missing VALUE if it means 'no value', or fit with --text {name!r} "
                "to take the column as categories."
            )
        if kind == "date":
            unsure = evidence.examples.get("year last")
            return self._choose(name, ("mdy", "dmy"), "dates", unsure)
        unsure = evidence.examples.get("either ,")
        if ";" in self.separators:  # where decimal commas are at home, 1.234 may be a thousand
            unsure = unsure or evidence.examples.get("either .")
        return self._choose(name, (".", ","), "decimal", unsure)

    def _choose(self, name: str, ways: tuple[str, str], option: str, unsure: str | None) -> str:
        """By the flag, the column's own values, or the other columns'; ``unsure`` fits both."""
        own, given = self.evidence[name].examples, getattr(self.options, option)
        shown = [way for way in ways if way in own]
        if len(shown) == 2:
            raise ValueError(
                f"The column {name!r} mixes two spellings: {own[ways[0]]}, and {own[ways[1]]}."
            )
        if given and shown and shown != [given]:
            raise ValueError(f"--{option} {given} does not fit {name!r}, with {own[shown[0]]}.")
        if given or shown:
            return given or shown[0]
        elsewhere = [way for way in ways if way in self.findings]
        if len(elsewhere) == 1:
            return elsewhere[0]
        if unsure:
            raise ValueError(
                f"The column {name!r} can be read in two ways, as with {unsure}. "
                f"Pass --{option} {ways[0]!r} or --{option} {ways[1]!r}."
            )
        return ways[0]
