"""Telling one fit from another, so that a checkpoint serves its own fit alone."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

import numpy as np
from dask.base import tokenize

from kfc_dask.arrays.inputs import column_names
from kfc_dask.fitting.data import Tables
from kfc_dask.io.store.checkpoints import check_checkpoint, checkpoint_of
from kfc_dask.io.store.fingerprints import content_hash
from kfc_dask.io.store.locations import Location

_ARGUMENTS = {
    "X": "X",
    "y": "y",
    "P": "pred_features",
    "weights": "sample_weight",
    "groups": "groups",
    "ids": "row_ids",
    "times": "the rows' times",
    "numbers": "the rows' numbers",
}


def _data_fingerprints(tables: Tables) -> dict[str, str]:
    found = {
        name: str(getattr(tables, name)) for name in ("as_predictions", "split_ratio", "overlap")
    }
    for suffix, part in tables.parts.items():
        for field, name in _ARGUMENTS.items():
            rows = getattr(part, field)
            if rows is not None and not (field == "P" and tables.as_predictions):
                found[name + suffix] = f"{content_hash(rows)} {tokenize(column_names(rows))}"
    return found


def settings_fingerprints(estimator: str, settings: Mapping[str, Any]) -> dict[str, str]:
    return {"the estimator": estimator} | {name: tokenize(v) for name, v in settings.items()}


def resuming(
    path: Any, settings: dict[str, str], tables: Tables, random_state: Any
) -> AbstractContextManager[int]:
    """Keep the stages of this fit. Gives the seed that stands in for a ``random_state`` of None."""
    check_checkpoint(where := Location.of(path))
    seed = random_state if isinstance(random_state, Integral) else np.random.SeedSequence().pool[0]
    return checkpoint_of(where, settings | _data_fingerprints(tables), int(seed))
