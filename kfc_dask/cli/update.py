"""``kfc-dask update``: new rows into a saved model."""

from typing import Annotated

import typer

from kfc_dask.cli import options
from kfc_dask.cli.check import flagged_columns
from kfc_dask.cli.console import show
from kfc_dask.cli.inspect import describe_model
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.data import FitData
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import read_manifest
from kfc_dask.io.store.writers import sole_writer
from kfc_dask.io.tables.discovery import refuse_overlap
from kfc_dask.io.tables.roles import Labelled, find_roles
from kfc_dask.io.tables.selection import find_columns, model_input, wanted_names
from kfc_dask.loading import load


def update(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    target: Annotated[str | None, typer.Option(help="By default the fit's target.")] = None,
    keep_last: Annotated[
        int | None, typer.Option(min=1, help="Drop all but this many of the latest rows.")
    ] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Search or tune again.")] = False,
    weight: options.Weight = None,
    groups: options.Groups = None,
    row_id: options.Id = None,
    time: options.Time = None,
    trust: options.Trust = None,
    as_json: options.Json = False,
) -> None:
    """Add a table's rows to a saved model, without a new fit."""
    where = Location.of(model)
    read_manifest(where)  # no lock goes into a folder that holds no model
    refuse_overlap([model], data)
    # Held from before the load, or one of two updates at once would lose the other's rows.
    with sole_writer(where, wait=True):
        ensemble = load(model, trust or ())
        if not isinstance(ensemble, SmoothingEstimator):
            raise ValueError(
                f"{type(ensemble).__name__} takes no new rows: only COBRA and Auto estimators do."
            )
        fitted = getattr(ensemble, "preprocessing_", None)
        target = target or (fitted.target if fitted else "y")
        names = (fitted and fitted.roles) or {}
        schema = getattr(ensemble, "input_schema_", None)
        given = {"weight": weight, "groups": groups, "id": row_id, "time": time}
        with setting.opened(data, [target, *wanted_names(ensemble)]) as (table, _):
            (target,) = find_columns(table, [target])
            roles = find_roles(
                table, {role: name or names.get(role) for role, name in given.items()}
            )
            reading = setting.reading(table)
            whole = model_input(table, ensemble, reading, unused=[target, *roles.values()])
            flagged = flagged_columns(ensemble, whole)
            rows = Labelled.for_model(table, whole, ensemble, target, roles, reading)
            new = FitData(rows.X, rows.y, total=len(whole), **rows.arguments)
            ensemble.update_data(new, keep_last, retune)
            if schema:
                ensemble.input_schema_ = schema  # this file's flags do not hold for later ones
            ensemble.save(model)
    counts = {"rows": len(rows.X), "rows_without_target": len(whole) - len(rows.X)}
    described = describe_model(where)
    described.pop("schema", None)  # an update does not change it
    show(counts | flagged | described, as_json)
