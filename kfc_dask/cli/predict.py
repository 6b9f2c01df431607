"""``kfc-dask predict``: from a saved model and a table to a file of predictions."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import typer
from sklearn.base import is_classifier

from kfc_dask.arrays.inputs import aligned, from_zarr
from kfc_dask.arrays.labels import decode
from kfc_dask.arrays.rows import Rows
from kfc_dask.cli import options
from kfc_dask.cli.console import show, warn_if_long
from kfc_dask.cli.overlap import refuse_overlap
from kfc_dask.cluster.tuner import read_chunks, workload_of
from kfc_dask.components.ranked import check_coverage
from kfc_dask.estimators.streaming import identity_of
from kfc_dask.io.store.datasets import array_name, existing_dataset, write_dataset
from kfc_dask.io.store.fingerprints import rows_fingerprint
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.outputs import existing_output, fallback_counts, read_record, write_output
from kfc_dask.io.store.writers import sole_writer
from kfc_dask.io.tables.export import write_table
from kfc_dask.io.tables.selection import find_columns, model_input, unseen_categories, wanted_names
from kfc_dask.loading import load
from kfc_dask.model.frames import Wanted, set_columns
from kfc_dask.schema.names import as_text


class Request(NamedTuple):
    method: str
    arguments: dict[str, Any]
    names: list[str]


def levels_in(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(
            f"--quantiles takes numbers such as 0.05,0.5,0.95, got {text!r}."
        ) from None


def _flags(model: Any, wanted: Wanted) -> list[str]:
    """The flags that ask for a result, checked against the model's task."""
    for_classes = {"--proba": wanted.proba or None, "--sets": wanted.sets}
    for_numbers = {"--interval": wanted.interval, "--quantiles": wanted.quantiles}
    wrong, task = (
        (for_numbers, "regressor") if is_classifier(model) else (for_classes, "classifier")
    )
    for flag in (flag for flag, value in wrong.items() if value is not None):
        raise ValueError(f"{flag} needs a {task}, and this is {type(model).__name__}.")
    if not wanted.per_class and wanted.sets is None:
        raise ValueError("--no-per-class goes with --sets.")
    if wanted.interval_method and wanted.interval is None:
        raise ValueError("--interval-method goes with --interval.")
    for coverage in {wanted.interval, wanted.sets} - {None}:
        check_coverage(coverage)
    given = for_classes | for_numbers | {"--support": wanted.support or None}
    return [flag for flag, value in given.items() if value is not None]


def request_for(model: Any, wanted: Wanted, neighbors: int | None, dataset: bool) -> Request:
    flags = _flags(model, wanted)
    if neighbors is not None:
        if flags:
            raise ValueError(f"--neighbors cannot be combined with {' or '.join(flags)}.")
        names = [f"{part}_{i + 1}" for part in ("neighbor", "share") for i in range(neighbors)]
        return Request("neighbors", {"k": neighbors}, names)
    names = model.fitted_model().frame_columns(**vars(wanted))
    if len(flags) > 1 or dataset:
        return Request("predict_frame", vars(wanted), names)
    if wanted.proba:
        return Request("predict_proba", {}, names[1:])
    if wanted.interval is not None:
        arguments: dict[str, Any] = {"coverage": wanted.interval, "with_prediction": True}
        arguments |= {"interval_method": wanted.interval_method} if wanted.interval_method else {}
        return Request("predict_interval", arguments, names)
    if wanted.sets is not None:
        return Request(
            "predict_set", {"coverage": wanted.sets, "per_class": wanted.per_class}, names[1:]
        )
    if wanted.levels:
        return Request("predict_quantiles", {"quantiles": wanted.levels}, names[1:])
    return Request("support", {}, names[1:]) if wanted.support else Request("predict", {}, names)


def _working_array(
    out: Location, inputs: list[Any], resume: bool, overwrite: bool, dataset: bool
) -> Location:
    """Where the results stream to: a table is written from a Zarr array, which can be resumed."""
    suffix = Path(out.name).suffix.lower()
    if suffix not in (".zarr", ".parquet", ".csv"):
        raise ValueError(f"The output must end in .zarr, .parquet or .csv, got {out.name!r}.")
    if dataset and suffix != ".zarr":
        raise ValueError(
            f"--dataset writes a Zarr group, whose name ends in .zarr; got {out.name!r}."
        )
    array = out if suffix == ".zarr" and not dataset else Location(f"{out}.unfinished.zarr")
    refuse_overlap([out.url, array.url], *inputs)
    unfinished = existing_output(array, resume, overwrite) is not None
    if array != out and (existing_dataset(out) if dataset else out.files()):
        if not (dataset or out.is_file()):
            raise FileExistsError(f"{out} is a folder. It is never overwritten.")
        if not (overwrite or unfinished):
            raise FileExistsError(f"{out} exists, and is finished. Pass --overwrite to replace it.")
    return array


def _frame(
    values: np.ndarray, names: list[str], classes: np.ndarray | None, kept: pd.DataFrame | None
) -> pd.DataFrame:
    """With ``classes``, the column of predictions has places in them."""
    values = values.astype(object) if values.dtype.kind == "T" else values
    frame = pd.DataFrame(values.reshape(len(values), len(names)), columns=names)
    frame = frame.astype({name: np.int64 for name in names if name.startswith("neighbor_")})
    frame = frame.astype(dict.fromkeys(set_columns(names), bool))
    if classes is not None:
        frame["prediction"] = decode(values[:, 0], classes)
    return frame if kept is None else pd.concat([kept.reset_index(drop=True), frame], axis=1)


def _beside(out: Location, name: str) -> Location:
    return Location(f"{out.url[:-5]}.{name.replace('/', '_')}.zarr")


def _gaps(block: pd.DataFrame) -> list[str]:
    return [str(name) for name, c in block.items() if c.dtype.kind in "iu" and c.hasnans]


def _check_beside(
    kept: Rows, out: Location, inputs: list[Any], resume: bool, overwrite: bool
) -> None:
    """Refuse now whatever would stop a kept column from becoming an array after the predictions."""
    arrays = [_beside(out, name) for name in kept.like.columns]
    if len(set(arrays)) < len(arrays):
        raise ValueError("Two kept columns would share one array: write .parquet or .csv.")
    refuse_overlap([array.url for array in arrays], *inputs)
    resuming = resume and read_record(out) is not None
    for name, array in zip(kept.like.columns, arrays, strict=True):
        record = existing_output(array, resume=False, overwrite=True)
        if record and not (overwrite or (resuming and record["method"] == f"keep {name}")):
            raise FileExistsError(
                f"--keep {name!r} would replace the output {array}. Pass --overwrite, or choose "
                "another path."
            )
    _check_no_gaps(kept)


def _check_no_gaps(kept: Rows) -> None:
    if any(dtype.kind in "iu" for dtype in kept.like.dtypes):
        for names in filter(None, kept.per_block(_gaps, stage="checking --keep")):
            raise ValueError(f"Zarr cannot hold the gaps in {names[0]!r}: write .parquet or .csv.")


def _identifiers(block: pd.DataFrame, name: str, dtype: np.dtype) -> np.ndarray:
    column = block[name]
    return (as_text(column).fillna("") if dtype.kind == "O" else column).to_numpy(dtype)


def _column(rows: Rows, name: str) -> Rows:
    dtype = rows.like[name].dtype
    plain = dtype.kind in "iuf" or (dtype == np.bool_ and set_columns([name]))
    like = np.empty(0, getattr(dtype, "numpy_dtype", dtype) if plain else object)
    return rows.recut(max(rows.sizes)).map(_identifiers, name, like.dtype, like=like)


def _keep_beside(
    rows: Rows, name: str, out: Location, origin: dict[str, Any], overwrite: bool
) -> str:
    """A Zarr array has one type, so a kept column gets its own."""
    where, column = _beside(out, name), _column(rows, name)
    origin = origin | {"method": f"keep {name}", "input": rows_fingerprint(column)}
    write_output(column.to_dask(), where, origin, resume=False, overwrite=overwrite)
    return where.url


def _table(values: Rows, names: list[str], classes: np.ndarray | None, kept: Rows | None) -> Rows:
    kept = None if kept is None else aligned(kept, "--keep", values, "the predictions")
    like = _frame(values.like, names, classes, None if kept is None else kept.like)
    return values.map(_frame, names, classes, kept, like=like)


def _check_dataset(names: list[str], kept: Rows | None) -> None:
    if len(set(map(array_name, names)) - {"zarr.json"}) < len(names):
        raise ValueError("Two columns would share one array: write .parquet or .csv.")
    if kept is not None:
        _check_no_gaps(kept)


def predict(
    setting: options.Setting,
    model: options.Model,
    data: options.Data,
    out: Annotated[str, typer.Argument(help="A .zarr, .parquet or .csv path.")],
    proba: Annotated[bool, typer.Option("--proba", help="Class probabilities.")] = False,
    interval: Annotated[
        float | None, typer.Option(help="Bounds of this coverage, such as 0.9.")
    ] = None,
    support: Annotated[bool, typer.Option("--support", help="Effective neighbours.")] = False,
    neighbors: Annotated[
        int | None, typer.Option(help="This many rows behind each answer.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish an interrupted run.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an output.")] = False,
    keep: Annotated[list[str] | None, typer.Option(help="Copy this column along.")] = None,
    chunks: Annotated[Path | None, typer.Option(help="A file from tune-chunks.")] = None,
    trust: options.Trust = None,
    as_json: options.Json = False,
    dataset: Annotated[
        bool, typer.Option("--dataset", help="An array for each column, for xarray.open_zarr.")
    ] = False,
    quantiles: Annotated[str | None, typer.Option(help="Levels such as 0.05,0.5,0.95.")] = None,
    sets: Annotated[float | None, typer.Option(help="Sets of classes of this coverage.")] = None,
    per_class: options.PerClass = True,
    interval_method: options.IntervalMethod = None,
) -> None:
    """Predict every row of a table, in its order."""
    where, sizes = Location.of(out), read_chunks(chunks) if chunks else {}
    inputs = [data, model, chunks, setting.cluster]
    array = _working_array(where, inputs, resume, overwrite, dataset)
    ensemble = load(model, trust or ())
    if ensemble.smooths():
        getattr(ensemble, "cstep_", ensemble).set_params(**sizes)
    wanted = Wanted(
        interval, levels_in(quantiles), proba, support, sets, per_class, interval_method
    )
    method, arguments, names = request_for(ensemble, wanted, neighbors, dataset)

    with sole_writer(array), setting.opened(data, wanted_names(ensemble)) as (table, _):
        # Another writer may have come between.
        _working_array(where, inputs, resume, overwrite, dataset)
        kept = find_columns(table, keep or [])
        if clash := set(kept) & set(names):
            raise ValueError(f"Cannot keep {clash.pop()!r}: the output has a column of that name.")
        X = model_input(table, ensemble, kept)
        copied = table.raw(kept) if kept else None
        if copied is not None and array == where:
            _check_beside(copied, where, inputs, resume, overwrite)
        if dataset:
            _check_dataset([*kept, *names], copied)
        unseen = unseen_categories(table, ensemble)
        work = workload_of(ensemble, X, method, arguments)
        if work and work.tree_cost is None and not is_classifier(ensemble):
            warn_if_long("Predicting", work.queries * work.rows, work.width, ensemble)
        stored = ensemble.predict_to_zarr(X, array.url, method, resume, overwrite, **arguments)
        result: dict[str, Any] = {"output": where.url, "rows": len(X), "columns": names}
        result |= fallback_counts(stored.attrs["kfc_dask"]) | unseen
        classes = ensemble.fitted_model().classes if method == "predict_frame" else None
        origin = {"model": identity_of(ensemble), "arguments": ""}
        if array != where:
            rows = _table(from_zarr(stored), names, classes, copied)
            if dataset:
                columns = {array_name(name): _column(rows, name) for name in [*kept, *names]}
                write_dataset(columns, where, origin | {"method": method, "input": {}})
            else:
                write_table(rows, where)
            array.remove()
        elif classes is not None:
            result["classes"] = classes  # the array has each prediction's place among them
        if array == where and copied is not None:
            result["kept"] = [
                _keep_beside(copied, name, where, origin, overwrite or resume) for name in kept
            ]
    show(result, as_json)
