"""A checkpoint: a folder with one fit's finished stages, so that the same fit can go on from them.

A seeded fit meets its stages in one order, so a stage is known by its name and its turn. Outside
``keeping_stages`` nothing is kept.
"""

import hashlib
import json
import logging
import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from importlib.metadata import version
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

import cloudpickle
import numpy as np
from dask.base import tokenize

from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.writers import WRITERS_FILE, check_not_nested, sole_writer

T = TypeVar("T")
Arguments = ParamSpec("Arguments")
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class _Turns:
    prefix: str
    taken: Counter[str] = field(default_factory=Counter)


_turns: ContextVar[_Turns | None] = ContextVar("turns", default=None)


@contextmanager
def keeping_stages(prefix: str | None) -> Iterator[None]:
    """Stages within are kept in files whose paths begin so."""
    token = _turns.set(None if prefix is None else _Turns(prefix))
    try:
        yield
    finally:
        _turns.reset(token)


def are_kept() -> bool:
    return _turns.get() is not None


@dataclass(frozen=True)
class Stage:
    """One stage's file. A task can take it to a worker."""

    file: Location | None

    @classmethod
    def next(cls, name: str) -> "Stage":
        if (turns := _turns.get()) is None:
            return cls(None)
        turns.taken[name] += 1
        return cls(Location(f"{turns.prefix}{name.replace(' ', '-')}-{turns.taken[name]}"))

    def found(self, is_whole: Callable[[Any], bool] = lambda _: True) -> list[Any]:
        """Its result alone, or nothing if that is missing or damaged."""
        if self.file is None or not self.file.is_file():
            return []
        data = self.file.read_bytes()
        digest, data = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if hashlib.sha256(data).digest() != digest:
            return []
        return [result] if is_whole(result := pickle.loads(data)) else []

    def run(self, make: Callable[..., T], *arguments: Any) -> T:
        """Do the work, and keep its result. Stages within take their own turns."""
        with keeping_stages(f"{self.file}." if self.file else None):
            result = make(*arguments)
        if self.file is not None:
            data = cloudpickle.dumps(result)
            self.file.write_bytes(hashlib.sha256(data).digest() + data)
        return result

    def result(self, make: Callable[[], T], is_whole: Callable[[T], bool] = lambda _: True) -> T:
        return found[0] if (found := self.found(is_whole)) else self.run(make)


def staged(name: str) -> Callable[[Callable[Arguments, T]], Callable[Arguments, T]]:
    """Make each call a stage. The result must be small, and refer to no rows elsewhere."""

    def decorate(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
        @wraps(function)
        def as_stage(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
            return Stage.next(name).result(lambda: function(*args, **kwargs))

        return as_stage

    return decorate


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


def settings_fingerprints(estimator: str, settings: Mapping[str, Any]) -> dict[str, str]:
    return {"the estimator": estimator} | {name: tokenize(v) for name, v in settings.items()}


@contextmanager
def checkpoint_of(where: Location, fit: Mapping[str, str], random_state: Any) -> Iterator[int]:
    """Keep stages here, for the fit with these fingerprints.

    Gives the seed of its first run, which stands in for a ``random_state`` of None.
    """
    seed = random_state if isinstance(random_state, Integral) else np.random.SeedSequence().pool[0]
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
            stages = f"stages-{uuid.uuid4().hex}"
            note = {"kind": _KIND, "fit": fit, "seed": int(seed), "stages": stages}
            writer.put(_NOTE, json.dumps(note, indent=1).encode())
        with keeping_stages(f"{where / note['stages']}/"):
            yield note["seed"]
