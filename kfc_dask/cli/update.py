"""``kfc-dask update``: new rows into a saved model."""

from typing import Annotated

import typer
from sklearn.base import is_classifier

from kfc_dask.cli import options
from kfc_dask.cli.console import show
from kfc_dask.cli.inspect import describe_model
from kfc_dask.cli.overlap import refuse_overlap
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.data import FitData
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import read_manifest
from kfc_dask.io.store.writers import sole_writer
from kfc_dask.io.tables.roles import Labelled, find_roles
from kfc_dask.io.tables.selection import (
    find_columns,
    model_input,
    target_kind,
    unseen_categories,
    wanted_names,
)
from kfc_dask.loading import load


def update(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    target: Annotated[str | None, typer.Option(help="By default the fit's target.")] = None,
    keep_last: Annotated[
        int | None, typer.Option(min=1, help="Drop all but this many of the latest rows.")
    ] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Choose the bandwidth again.")] = False,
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
        target, names = (
            target or (fitted.target if fitted else "y"),
            (fitted and fitted.roles) or {},
        )
        given = {"weight": weight, "groups": groups, "id": row_id, "time": time}
        with setting.opened(data, [target, *wanted_names(ensemble)]) as (table, _):
            (target,) = find_columns(table, [target])
            roles = find_roles(
                table, {role: name or names.get(role) for role, name in given.items()}
            )
            whole = model_input(table, ensemble, [target, *roles.values()])
            kind, classes = target_kind(ensemble), is_classifier(ensemble)
            rows = Labelled.read(table, whole, target, kind, classes, roles)
            unseen = unseen_categories(table, ensemble)
            new = FitData(rows.X, rows.y, total=len(whole), **rows.arguments)
            ensemble.update_data(new, keep_last, retune).save(model)
    counts = {"rows": len(rows.X), "rows_without_target": len(whole) - len(rows.X)}
    show(counts | unseen | describe_model(where), as_json)
