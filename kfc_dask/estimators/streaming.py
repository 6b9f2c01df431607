"""``predict_to_zarr``: the lazy array of a method, written chunk by chunk."""

from typing import Any

import zarr

from kfc_dask.arrays.inputs import as_table
from kfc_dask.model.queries import Answers
from kfc_dask.store.arrays import open_array
from kfc_dask.store.fingerprints import rows_fingerprint, settings_fingerprint
from kfc_dask.store.locations import Location
from kfc_dask.store.outputs import resumed_chunk, write_output


def identity_of(estimator: Any) -> dict[str, Any]:
    """What an output remembers of the model that made it."""
    return {"settings": estimator.fingerprint_, "numbers": estimator.model_.checksums}


def predict_to_zarr(
    estimator: Any,
    X: Any,
    where: Location,
    name: str,
    resume: bool,
    overwrite: bool,
    given: dict[str, Any],
) -> zarr.Array:
    model, table = estimator.fitted_model(), as_table(X)
    method, rows = model.result_named(name), estimator.model_input(table).scheduled()
    arguments = {key: value for key, value in given.items() if value is not None}
    described = {key: value for key, value in arguments.items() if key != "chunks"}
    if "pred_X" in arguments:
        arguments["pred_X"] = as_table(arguments["pred_X"], "pred_X")
        described["pred_X"] = rows_fingerprint(arguments["pred_X"])
    result, fallbacks = method(model, rows, **arguments), None
    origin = {
        "method": name.lower(),
        "model": identity_of(estimator),
        "input": rows_fingerprint(table),
        "arguments": settings_fingerprint(described),
    }
    chunk = resumed_chunk(where, origin, resume, overwrite)
    if isinstance(result, Answers):
        # Again with blocks of one size, so that each is a chunk of the output.
        chunk = chunk or result.chunk
        answers = method(model.with_chunks(query=chunk), rows, **arguments)
        result, fallbacks = answers.values.recut(chunk).to_dask(), answers.fallbacks()
    elif chunk:
        result = result.rechunk({0: chunk}, method="tasks")
    write_output(result, where, origin, resume, overwrite, fallbacks)
    return open_array(where)
