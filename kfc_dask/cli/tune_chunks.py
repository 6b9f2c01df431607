"""``kfc-dask tune-chunks``: good chunk sizes for a model, a table and a cluster."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kfc_dask.cli import options
from kfc_dask.cli.console import say, show
from kfc_dask.cluster import tuner
from kfc_dask.io.tables.discovery import refuse_overlap
from kfc_dask.io.tables.selection import model_input, wanted_names
from kfc_dask.loading import load


def tune_chunks(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    output: Annotated[Path, typer.Option(help="For predict --chunks.")] = Path("chunks.json"),
    plot: Annotated[Path | None, typer.Option(help="The heat map; by default beside that.")] = None,
    budget: Annotated[float, typer.Option(help="Seconds to spend on timing.")] = 60.0,
    trust: options.Trust = None,
    as_json: options.Json = False,
) -> None:
    """Time chunk sizes on the cluster, and project the time of predicting the whole table."""
    picture = plot or output.with_suffix(".png")
    refuse_overlap([output, picture], data, model, setting.cluster)
    if output.resolve() == picture.resolve():
        raise ValueError(f"The heat map would replace {output}: give --plot another path.")
    if output.exists():
        tuner.read_chunks(output)  # only an earlier result is replaced
    ensemble = load(model, trust or ())
    with setting.opened(data, wanted_names(ensemble), needs_cluster=True) as (table, _):
        X = model_input(table, ensemble, setting.reading(table))
        tuning = tuner.tune_chunks(ensemble, X, time_budget=budget)
    tuning.save(output)
    if (tied := tuning.table["tied"].sum()) > 1:
        say(f"The probes cannot tell the {tied} tied sizes apart: any of them will do.")
    result = {"sizes": tuning.table, **tuning.best, "projected_seconds": tuning.seconds}
    result["output"] = str(output)
    if find_spec("matplotlib"):
        result["plot"] = str(picture)
        tuning.plot().figure.savefig(result["plot"])
    else:
        say("No heat map: it needs matplotlib, from the plot extra.")
    show(result, as_json)
