"""A checkpoint: a folder with one fit's stages, and a note of which fit that is."""

import json
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from kfc_dask.store.locations import Location
from kfc_dask.store.overlap import check_not_nested
from kfc_dask.store.stages import keeping_stages
from kfc_dask.store.writers import WRITERS_FILE, sole_writer

logger = logging.getLogger("kfc_dask")
_NOTE, _KIND = "checkpoint.json", "kfc_dask checkpoint"
_LIBRARIES = ("kfc-dask", "scikit-learn", "lightgbm", "numpy", "pandas")


def _note(where: Location) -> dict[str, Any]:
    found = (where / _NOTE).read_json()
    return found if found.get("kind") == _KIND else {}


def saved_seed(where: Location) -> int | None:
    return _note(where).get("seed")


def check_checkpoint(where: Location) -> None:
    check_not_nested(where)
    if not _note(where) and not all(map(WRITERS_FILE.fullmatch, where.files())):
        raise FileExistsError(
            f"{where} exists and is not a checkpoint. It is never overwritten; choose another path."
        )


@contextmanager
def checkpoint_of(where: Location, fit: Mapping[str, str], seed: int) -> Iterator[int]:
    """Keep stages here, for the fit with these fingerprints. Gives the seed of its first run."""
    fit = {**fit, **{f"the version of {name}": version(name) for name in _LIBRARIES}}
    with sole_writer(where) as writer:
        if note := _note(where):
            names = sorted(fit.keys() | note["fit"].keys())
            if changed := [name for name in names if fit.get(name) != note["fit"].get(name)]:
                changed = ["the estimator"] if "the estimator" in changed else changed
                raise ValueError(
                    f"The checkpoint {where} is of another fit, which differs in "
                    f"{', '.join(changed)}. Remove it, or choose another path."
                )
            logger.info("Going on from the checkpoint %s", where)
        else:
            # A folder of its own, since the tasks of an earlier, killed fit may still be writing.
            note = {"kind": _KIND, "fit": fit, "seed": seed, "stages": f"stages-{uuid.uuid4().hex}"}
            writer.put(_NOTE, json.dumps(note, indent=1).encode())
        with keeping_stages(f"{where / note['stages']}/"):
            yield note["seed"]
