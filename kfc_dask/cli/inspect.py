"""``kfc-dask inspect``: what a model is, or how far an output got."""

from typing import Annotated, Any

import pandas as pd
import typer

from kfc_dask.cli import options
from kfc_dask.cli.console import show
from kfc_dask.io.migrations import format_1
from kfc_dask.io.store.datasets import read_dataset_record
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import holds_model, read_manifest
from kfc_dask.io.store.outputs import describe_output, read_record


def describe_model(where: Location) -> dict[str, Any]:
    """Describe a model from ``model.json`` alone, so that nothing in it is imported."""
    manifest = read_manifest(where)
    found = {"model": where.url, "estimator": manifest["contents"]["model"]["object"]["class"]}
    found |= format_1.summary_of(manifest)
    return found | {"format": manifest["format"], "versions": manifest["versions"]}


def show_model(described: dict[str, Any], as_json: bool) -> None:
    """Print what ``describe_model`` gave, with the tables last."""
    if "schema" in described and not as_json:
        schema = pd.DataFrame(described["schema"], dtype=object)
        is_blank = (schema.isna() | (schema == "")).all()
        described = described | {"schema": schema.loc[:, ~is_blank]}
        described.pop("features", None)
    if "neighborhoods" in described and not as_json:
        described = described | {"neighborhoods": pd.DataFrame(described["neighborhoods"])}
    tables = {name: each for name, each in described.items() if isinstance(each, pd.DataFrame)}
    show({name: each for name, each in described.items() if name not in tables} | tables, as_json)


def inspect(
    path: Annotated[str, typer.Argument(help="A saved model or an output.")],
    as_json: options.Json = False,
    cluster: Annotated[str | None, typer.Option(help="Accepted, and not needed.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Accepted, and not needed.")] = None,
) -> None:
    """Describe a saved model, or an output and how far it got."""
    where = Location.of(path)
    arrays = [at for at in (Location(f"{where}.unfinished.zarr"), where) if read_record(at)]
    if holds_model(where):
        show_model(describe_model(where), as_json)
    elif arrays:
        found = describe_output(arrays[0])
        found["complete"] = found["complete"] and arrays[0] == where
        show({"output": where.url} | found, as_json)
    elif record := read_dataset_record(where):
        show({"output": where.url} | {key: record[key] for key in ("complete", "columns")}, as_json)
    elif where.is_file() and where.name.lower().endswith((".csv", ".parquet")):
        # Such an output takes its name only when it is whole.
        show({"output": where.url, "complete": True}, as_json)
    else:
        raise FileNotFoundError(f"There is no saved model and no output of kfc_dask at {where}.")
