"""``predict_to_zarr``: the lazy array of a method, written chunk by chunk."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import zarr

from kfc_dask.arrays.blocks import spans_of
from kfc_dask.arrays.execute import has_shuffle
from kfc_dask.arrays.inputs import as_table
from kfc_dask.arrays.layers import OPAQUE, regrouped
from kfc_dask.arrays.rows import Rows
from kfc_dask.io.store.arrays import open_array
from kfc_dask.io.store.fingerprints import input_hash, model_identity, settings_fingerprint
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.outputs import existing_output, resumable, write_output
from kfc_dask.io.store.writers import sole_writer
from kfc_dask.smoother.queries import Answers

# By the fitted model, which never changes.
_identities: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def identity_of(estimator: Any) -> dict[str, Any]:
    """What an output remembers of the model that made it.

    A model from an earlier release also has the identity by which that release's outputs know it.
    """
    if estimator.model_ not in _identities:
        _identities[estimator.model_] = model_identity(estimator.to_state())
    former = getattr(estimator, "former_identity_", None)
    return _identities[estimator.model_] | ({"former": former} if former else {})


def _read_once(rows: Rows, chunk: int) -> Rows:
    """Blocks with keys of their own, so that the hash and the prediction share one read."""
    rows = rows.recut(chunk).scheduled()
    return replace(rows, source=rows.array())


def _in_own_tasks(hashes: Rows) -> Rows:
    """Dask would hash a block in the task that writes its results, and hold it until then.

    Behind a shuffle that is the whole input. Dask fuses no task across a layer of aliases.
    """
    spans = list(spans_of(hashes.sizes))
    return replace(hashes, source=regrouped([hashes.array()], spans, hashes.like))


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
    method = model.result_named(name)
    rows = estimator.model_input(table).scheduled()
    arguments = {key: value for key, value in given.items() if value is not None}
    described = {key: value for key, value in arguments.items() if key != "chunks"}
    if "pred_X" in arguments:
        arguments["pred_X"] = described["pred_X"] = as_table(arguments["pred_X"], "pred_X")
    result, fallbacks = method(model, rows, **arguments), None
    origin = {
        "method": name.lower(),
        "model": identity_of(estimator),
        "input": {"rows": len(table)},
        "arguments": settings_fingerprint(described | {"pred_X": "pred_X" in described}),
    }
    existing_output(where, resume, overwrite)  # not even a lock goes into a stranger's folder
    with sole_writer(where):
        chunk = result.chunk if isinstance(result, Answers) else result.chunksize[0]
        if existing_output(where, resume, overwrite) and resume:
            chunk = resumable(where, origin).chunk_shape[0]

        # Again with blocks of one size, so that each is a chunk of the output.
        rows = _read_once(estimator.model_input(table.recut(chunk).scheduled()), chunk)
        beside = {key: _read_once(arguments[key], chunk) for key in arguments.keys() & {"pred_X"}}
        hashes = rows.map(input_hash, *beside.values(), like=OPAQUE)
        result = method(model.with_chunks(query=chunk), rows, **arguments | beside)
        if isinstance(result, Answers):
            result, fallbacks = result.values.recut(chunk).to_dask(), result.fallbacks()
        else:
            result = result.rechunk({0: chunk}, method="tasks")
        hashes = _in_own_tasks(hashes) if has_shuffle(result) else hashes
        write_output(result, where, origin, resume, overwrite, fallbacks, hashes)
        return open_array(where)
