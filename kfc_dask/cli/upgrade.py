"""``kfc-dask upgrade``: a model or a pickle of an earlier release, in today's format."""

import pickle
from typing import Annotated

import typer

from kfc_dask.cli import options
from kfc_dask.cli.console import show
from kfc_dask.cli.inspect import describe_model
from kfc_dask.io.migrations.pickles import load_pickle
from kfc_dask.io.store.locations import Location
from kfc_dask.loading import load
from kfc_dask.state import is_stored

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")


def upgrade(
    old: Annotated[
        str, typer.Argument(help="A saved model, or a pickle that you trust: opening it runs it.")
    ],
    new: Annotated[str, typer.Argument(help="A new folder, or a name that ends in .pkl.")],
    trust: options.Trust = None,
    as_json: options.Json = False,
    cluster: Annotated[str | None, typer.Option(help="Accepted, and not needed.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Accepted, and not needed.")] = None,
) -> None:
    """Convert a model or a pickle of an earlier release. The old one stays as it is."""
    source, where = Location.of(old), Location.of(new)
    if where.files() or where.is_within(source):
        raise FileExistsError(f"{where} exists or is inside {source}: choose a new path.")
    if source.is_file():
        if source.name == "model.json":
            raise ValueError(f"Name the model's folder, {source.parent}.")
        model = load_pickle(source)
    else:
        model = load(source.url, trust or ())
    if where.name.lower().endswith(_PICKLE_SUFFIXES):
        where.write_bytes(pickle.dumps(model))
        show({"pickle": where.url, "estimator": type(model).__name__}, as_json)
    elif is_stored(model):
        model.save(where.url)
        show(describe_model(where), as_json)
    else:
        raise ValueError(
            f"{source} holds a {type(model).__name__}, which cannot be saved as a model. Give the "
            "new file a name that ends in .pkl."
        )
