"""The arguments that the commands share, and the cluster and table that they open."""

import codecs
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Literal

import dask
import typer

from kfc_dask.arrays.plan import Workers
from kfc_dask.cli.console import showing_progress
from kfc_dask.cluster.connect import connect
from kfc_dask.io.store.locations import Location
from kfc_dask.io.tables.csv_table import ReadOptions
from kfc_dask.io.tables.sources import Table, open_table, place_of
from kfc_dask.schema.spelling import Reading, ReadingError

SMALL_BYTES = 4_000_000
# By the remedy that a ``ReadingError`` names.
_ADVICE = {
    "value": " Mend or delete that row, pass --missing VALUE if it means 'no value', or fit with "
    "--text {column!r} to take the column as categories.",
    "decimal": " Say which it is with --decimal '.' or --decimal ','.",
    "dates": " Say which it is with --dates dmy or --dates mdy.",
    None: "",
}


def is_small(data: Location) -> bool:
    """Whether it is on this machine, and its files are small in all."""
    if not data.is_local:
        return False
    tops = (Path(top.url) for top in ([data] if Path(data.url).exists() else data.matches()))
    files = (file for top in tops for file in (top.rglob("*") if top.is_dir() else [top]))
    sizes = (file.stat().st_size for file in files if file.is_file())
    return all(total <= SMALL_BYTES for total in accumulate(sizes))


@contextmanager
def own_threads() -> Iterator[None]:
    # Unlike Dask's usual threads, these do not hold up the exit after Ctrl-C until their tasks end.
    with ThreadPool(Workers.current().cores) as pool, dask.config.set(pool=pool):
        yield


def _in(panel: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel=panel)


Data = Annotated[str, typer.Argument(help="Parquet or CSV (a file, folder or glob), or Zarr.")]
Model = Annotated[str, typer.Argument(help="A saved model's directory.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Trust = Annotated[list[str] | None, typer.Option(help="A type that the model may hold.")]
IntervalMethod = Annotated[
    Literal["spread", "quantile"] | None,
    typer.Option(help="Symmetric, or skewed as the target is. By default the model's."),
]
PerClass = Annotated[bool, typer.Option(help="Sets that cover each class, not only all rows.")]
Threshold = Annotated[
    float | None, typer.Option(help="Of two classes, the second from this probability on.")
]
Weight = Annotated[str | None, _in("Rows", "The column with each row's weight.")]
Groups = Annotated[str | None, _in("Rows", "The column whose equal values keep rows together.")]
Id = Annotated[
    str | None, typer.Option("--id", help="The column that names the rows.", rich_help_panel="Rows")
]
Time = Annotated[str | None, _in("Rows", "The column that puts the rows in time order.")]
Cluster = Annotated[Path | None, _in("Cluster", "A cluster config file.")]
Scheduler = Annotated[str | None, _in("Cluster", "A running scheduler's address.")]
Scratch = Annotated[str | None, _in("Cluster", "A folder for working files that all workers see.")]
Encoding = Annotated[str, _in("CSV", "The text encoding.")]
Decimal = Annotated[Literal[".", ","] | None, _in("CSV", "The decimal mark; by default the fit's.")]
Dates = Annotated[Literal["dmy", "mdy"] | None, _in("CSV", "The order in dates like 01/02/2024.")]
Missing = Annotated[list[str] | None, _in("CSV", "A further spelling of 'no value'.")]
Sep = Annotated[str | None, _in("CSV", "The separator: a character, 'tab' or 'space'.")]
HeaderRow = Annotated[int | None, _in("CSV", "The line with the names, from 1; 0 for none.")]


@dataclass(frozen=True)
class Setting:
    """Where a command runs, and how it reads its table. Each field is a flag."""

    cluster: Cluster = None
    scheduler: Scheduler = None
    scratch: Scratch = None
    encoding: Encoding = "utf-8-sig"
    decimal: Decimal = None
    dates: Dates = None
    missing: Missing = None
    sep: Sep = None
    header_row: HeaderRow = None

    def reading(self, table: Table) -> Reading:
        """What the flags say of the table's text."""
        missing = tuple(self.missing or ())
        semicolons = ";" in table.separators
        return Reading(self.decimal, self.dates, missing, semicolons)

    @contextmanager
    def opened(
        self, data: str, wanted: Sequence[str], needs_cluster: bool = False
    ) -> Iterator[tuple[Table, Location]]:
        """The table with workers for it, and a scratch folder that goes when the command ends."""
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise ValueError(f"Unknown encoding {self.encoding!r}.") from None
        sep = {"tab": "\t", "\\t": "\t", "space": " "}.get(self.sep or "", self.sep)
        if sep is not None and (len(sep) != 1 or not sep.isascii() or sep in '"\r\n'):
            raise ValueError(f"--sep takes one ASCII character, 'tab' or 'space', got {sep!r}.")
        if (self.header_row or 0) < 0:
            raise ValueError("--header-row takes a line number from 1, or 0 for no header.")
        options = ReadOptions(self.encoding, sep, self.header_row)
        # Other machines see the working directory more often than this one's temporary folder.
        usual = "." if self.cluster or self.scheduler else tempfile.gettempdir()
        scratch = Location.of(self.scratch or usual) / f"kfc-dask-scratch-{uuid.uuid4().hex}"
        alone = not (needs_cluster or self.cluster or self.scheduler) and is_small(
            Location.of(data)
        )
        try:
            with (
                showing_progress(),
                own_threads() if alone else connect(self.cluster, self.scheduler),
            ):
                table = open_table(Location.of(data), wanted, options, scratch)
                try:
                    yield table, scratch
                except ReadingError as error:
                    advice = _ADVICE[error.remedy].format(column=error.column)
                    raise ValueError(error.sentence(place_of(table, error.row)) + advice) from error
        finally:
            scratch.remove()
