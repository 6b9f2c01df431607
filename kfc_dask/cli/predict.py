"""``kfc-dask predict``: from a saved model and a table to a file of predictions."""

from dataclasses import dataclass, replace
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
from kfc_dask.cli.check import flagged_columns
from kfc_dask.cli.console import show, warn_if_long
from kfc_dask.cluster.tuner import read_chunks, workload_of
from kfc_dask.components.ranked import check_coverage
from kfc_dask.estimators.streaming import identity_of
from kfc_dask.evaluation import check_threshold
from kfc_dask.io.store.datasets import array_name, existing_dataset, write_dataset
from kfc_dask.io.store.fingerprints import rows_fingerprint
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.outputs import existing_output, fallback_counts, read_record, write_output
from kfc_dask.io.store.writers import sole_writer
from kfc_dask.io.tables.discovery import refuse_overlap
from kfc_dask.io.tables.export import write_table
from kfc_dask.io.tables.selection import find_columns, model_input, wanted_names
from kfc_dask.loading import load
from kfc_dask.model.frames import Wanted, set_columns
from kfc_dask.schema.names import as_text


class Request(NamedTuple):
    """A method of the model, its arguments, and the names of its result's columns."""

    method: str
    arguments: dict[str, Any]
    names: list[str]


@dataclass(frozen=True)
class Destination:
    """The output, and the Zarr array that the results stream to, since that can be resumed."""

    out: Location
    dataset: bool
    thresholded: bool
    resume: bool
    overwrite: bool
    inputs: list[Any]

    @property
    def is_array(self) -> bool:
        return self.out.name.lower().endswith(".zarr") and not self.dataset

    @property
    def streamed(self) -> Location:
        is_final = self.is_array and not self.thresholded
        return self.out if is_final else Location(f"{self.out}.unfinished.zarr")

    def check(self) -> None:
        """Refuse an output that cannot be written, or would replace something unasked."""
        out, suffix = self.out, Path(self.out.name).suffix.lower()
        if suffix not in (".zarr", ".parquet", ".csv"):
            raise ValueError(f"The output must end in .zarr, .parquet or .csv, got {out.name!r}.")
        if self.dataset and suffix != ".zarr":
            raise ValueError(
                f"--dataset writes a Zarr group, whose name ends in .zarr; got {out.name!r}."
            )
        refuse_overlap([out.url, self.streamed.url], *self.inputs)
        unfinished = existing_output(self.streamed, self.resume, self.overwrite) is not None
        if self.streamed != out and self._exists() and not (self.overwrite or unfinished):
            raise FileExistsError(f"{out} exists, and is finished. Pass --overwrite to replace it.")

    def _exists(self) -> bool:
        if self.dataset:
            return bool(existing_dataset(self.out))
        if self.is_array:
            return bool(existing_output(self.out, resume=False, overwrite=True))
        if self.out.files() and not self.out.is_file():
            raise FileExistsError(f"{self.out} is a folder. It is never overwritten.")
        return self.out.is_file()

    def beside(self, name: str) -> Location:
        """A Zarr array has one type, so a kept column gets an array of its own."""
        return Location(f"{self.out.url[:-5]}.{name.replace('/', '_')}.zarr")

    def check_kept(self, kept: Rows, names: list[str]) -> None:
        """Refuse now whatever would stop a column from being copied after the predictions."""
        columns = list(kept.like.columns)
        if clash := set(columns) & set(names):
            raise ValueError(f"Cannot keep {clash.pop()!r}: the output has a column of that name.")
        if self.is_array:
            self._check_beside(columns)
        if (self.is_array or self.dataset) and any(t.kind in "iu" for t in kept.like.dtypes):
            for found in filter(None, kept.per_block(_missing_integers, stage="checking --keep")):
                raise ValueError(
                    f"Zarr cannot hold the missing values in {found[0]!r}: write .parquet or .csv."
                )

    def _check_beside(self, columns: list[str]) -> None:
        arrays = list(map(self.beside, columns))
        if len(set(arrays)) < len(arrays):
            raise ValueError("Two kept columns would share one array: write .parquet or .csv.")
        refuse_overlap([array.url for array in arrays], *self.inputs)
        resuming = self.resume and read_record(self.streamed) is not None
        for name, array in zip(columns, arrays, strict=True):
            record = existing_output(array, resume=False, overwrite=True)
            if record and not (self.overwrite or (resuming and record["method"] == f"keep {name}")):
                raise FileExistsError(
                    f"--keep {name!r} would replace the output {array}. Pass --overwrite, or "
                    "choose another path."
                )

    def write_array(self, rows: Rows, where: Location, origin: dict[str, Any]) -> str:
        origin = origin | {"input": rows_fingerprint(rows)}
        replacing = self.overwrite or self.resume
        write_output(rows.to_dask(), where, origin, resume=False, overwrite=replacing)
        return where.url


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


def request_for(
    model: Any, wanted: Wanted, neighbors: int | None, destination: Destination
) -> Request:
    """One flag alone gives its method's result, and several give ``predict_frame``'s."""
    flags = _flags(model, wanted) + ["--threshold"] * destination.thresholded
    if neighbors is not None:
        if flags:
            raise ValueError(f"--neighbors cannot be combined with {' or '.join(flags)}.")
        names = [f"{part}_{i + 1}" for part in ("neighbor", "share") for i in range(neighbors)]
        return Request("neighbors", {"k": neighbors}, names)
    wanted = replace(wanted, proba=wanted.proba or destination.thresholded)
    names = model.fitted_model().frame_columns(**vars(wanted))
    if len(flags) > 1 or destination.dataset or destination.thresholded:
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


def _thresholded(values: np.ndarray, threshold: float, proba: bool) -> np.ndarray:
    """``predict_frame``'s columns for two classes: the prediction, two probabilities, the rest."""
    return np.column_stack([values[:, 2] >= threshold, values[:, 1 if proba else 3 :]])


def _labels(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return decode(values[:, 0], classes)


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


def _missing_integers(block: pd.DataFrame) -> list[str]:
    return [str(name) for name, c in block.items() if c.dtype.kind in "iu" and c.hasnans]


def _identifiers(block: pd.DataFrame, name: str, dtype: np.dtype) -> np.ndarray:
    column = block[name]
    return (as_text(column).fillna("") if dtype.kind == "O" else column).to_numpy(dtype)


def _column(rows: Rows, name: str) -> Rows:
    dtype = rows.like[name].dtype
    plain = dtype.kind in "iuf" or (dtype == np.bool_ and set_columns([name]))
    like = np.empty(0, getattr(dtype, "numpy_dtype", dtype) if plain else object)
    return rows.recut(max(rows.sizes)).map(_identifiers, name, like.dtype, like=like)


def _table(values: Rows, names: list[str], classes: np.ndarray | None, kept: Rows | None) -> Rows:
    kept = None if kept is None else aligned(kept, "--keep", values, "the predictions")
    like = _frame(values.like, names, classes, None if kept is None else kept.like)
    return values.map(_frame, names, classes, kept, like=like)


def _deliver(
    destination: Destination,
    values: Rows,
    names: list[str],
    classes: np.ndarray | None,
    kept: Rows | None,
    origin: dict[str, Any],
) -> dict[str, Any]:
    """Turn the streamed values into the output, and give what the command's result says of it.

    With ``classes``, the first column holds each prediction's place among them.
    """
    out = destination.out
    result: dict[str, Any] = {}
    if destination.is_array:
        if classes is not None and len(names) == 1:
            values = values.map(_labels, classes, like=classes[:0])
        elif classes is not None:
            result["classes"] = classes
        if destination.streamed != out:
            destination.write_array(values, out, origin | {"method": "threshold"})
        if kept is not None:
            result["kept"] = [
                destination.write_array(
                    _column(kept, name),
                    destination.beside(name),
                    origin | {"method": f"keep {name}"},
                )
                for name in kept.like.columns
            ]
    elif destination.dataset:
        rows = _table(values, names, classes, kept)
        columns = {array_name(name): _column(rows, name) for name in rows.like.columns}
        write_dataset(columns, out, origin | {"input": {}})
    else:
        write_table(_table(values, names, classes, kept), out)
    if destination.streamed != out:
        destination.streamed.remove()
    return result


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
    threshold: options.Threshold = None,
) -> None:
    """Predict every row of a table, in its order."""
    sizes = read_chunks(chunks) if chunks else {}
    destination = Destination(
        Location.of(out),
        dataset=dataset,
        thresholded=threshold is not None,
        resume=resume,
        overwrite=overwrite,
        inputs=[data, model, chunks, setting.cluster],
    )
    destination.check()
    ensemble = load(model, trust or ())
    if ensemble.smooths():
        getattr(ensemble, "cstep_", ensemble).set_params(**sizes)
    if threshold is not None:
        check_threshold(ensemble, threshold, "--threshold")
    wanted = Wanted(
        interval, levels_in(quantiles), proba, support, sets, per_class, interval_method
    )
    method, arguments, names = request_for(ensemble, wanted, neighbors, destination)
    if threshold is not None and not proba:
        names = [names[0], *names[3:]]
    streamed = destination.streamed

    with sole_writer(streamed), setting.opened(data, wanted_names(ensemble)) as (table, _):
        destination.check()  # another writer may have come between
        keep = find_columns(table, keep or [])
        X = model_input(table, ensemble, setting.reading(table), unused=keep)
        kept = table.read(keep, exact=True) if keep else None
        if kept is not None:
            destination.check_kept(kept, names)
        if dataset and len({*map(array_name, keep + names)} - {"zarr.json"}) < len(keep + names):
            raise ValueError("Two columns would share one array: write .parquet or .csv.")
        flagged = flagged_columns(ensemble, X)
        work = workload_of(ensemble, X, method, arguments)
        if work and work.tree_cost is None and not is_classifier(ensemble):
            warn_if_long("Predicting", work.queries * work.rows, work.width, ensemble)
        stored = ensemble.predict_to_zarr(X, streamed.url, method, resume, overwrite, **arguments)
        result: dict[str, Any] = {"output": destination.out.url, "rows": len(X), "columns": names}
        result |= fallback_counts(stored.attrs["kfc_dask"]) | flagged

        values = from_zarr(stored)
        if threshold is not None:
            values = values.map(_thresholded, threshold, proba, like=np.empty((0, len(names))))
        classes = ensemble.classes_ if is_classifier(ensemble) else None
        origin = {"model": identity_of(ensemble), "method": method, "arguments": ""}
        result |= _deliver(
            destination, values, names, classes if method == "predict_frame" else None, kept, origin
        )
    show(result, as_json)
