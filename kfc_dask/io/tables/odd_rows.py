"""Rows of a spreadsheet that are no data: units below the header, and totals."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from kfc_dask.io.tables.spelling import Evidence, count_values

_TOTAL = r"(?i)^((grand |sub-? ?)?totals?|sum|average|mean)\b[^,;]{0,20}$|^.{1,40} total$"


class OddRows:
    """Watches a file's rows go by. They stay in the table, since each could be real."""

    def __init__(self) -> None:
        self.first: list[str] = []
        self.last: list[str] = []
        self.labelled: list[int] = []
        self.rows = 0

    def observe(self, columns: Sequence[pa.Array]) -> None:
        if not len(columns[0]):
            return
        self.first = self.first or [column[0].as_py() for column in columns]
        self.last = [column[-1].as_py() for column in columns]
        if not self.labelled:
            at = pc.index(pc.match_substring_regex(columns[0], _TOTAL), True).as_py()
            self.labelled = [self.rows + at + 1] if at >= 0 else []
        self.rows += len(columns[0])

    def _ends_in_totals(self, evidence: Sequence[Evidence]) -> bool:
        sums = []
        for cell, column in zip(self.last, evidence, strict=True):
            with suppress(ValueError):
                if value := float(cell):
                    sums.append(math.isclose(2 * value, column.total, rel_tol=1e-4))
        labels = pc.match_substring_regex(pa.array(self.last, pa.string()), _TOTAL)
        return labels.true_count > 0 or (self.rows > 3 and 2 * sum(sums) > len(sums))

    def notes(self, evidence: Sequence[Evidence], file: str) -> Iterator[str]:
        if self.rows < 2:
            return
        typed = [cell for cell, e in zip(self.first, evidence, strict=True) if e.kind != "text"]
        found = dict.fromkeys(self.labelled, "totals")
        if typed and not count_values(typed):
            found[1] = "units"
        if self._ends_in_totals(evidence):
            found[self.rows] = "totals"
        for row, what in sorted(found.items()):
            yield (
                f"Data row {row:,} of {file} looks like a row of {what}, but is read as data. "
                "Delete it if it is none."
            )
