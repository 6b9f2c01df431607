"""Pickles of the earlier releases, whose modules have moved and whose classes have changed.

Each old class gets a stand-in. When the unpickler hands a stand-in its attributes, it turns into
what the migration of its format makes of them. skops archives are read in the same way.
"""

import pickle
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import joblib
from joblib.numpy_pickle import NumpyUnpickler

from kfc_dask.io.migrations import format_1, format_2
from kfc_dask.io.migrations.format_2 import State
from kfc_dask.io.migrations.schemas import attach_schema
from kfc_dask.io.store.locations import Location
from kfc_dask.state import STORED_CLASSES

# The modules that only format 1 has. Any pickle of a fitted estimator names one of them first.
_FORMAT_1_MODULES = ("kfc_dask.cobra.", "kfc_dask.kfc.procedure", "kfc_dask.kfc.combiners")
# Where the classes and functions are today that a pickle holds and a saved model does not.
_UNCHANGED_MODULES = (
    "arrays.rows",
    "arrays.layers",
    "arrays.plan",
    "io.store.locations",
    "io.store.records",
    "io.migrations.format_1",
    "kfc.local_models",
    "engines.exact",
)
# A pickle has all attributes. Format 2 stored an estimator's arguments, and these.
_FITTED_PARTS = {"n_features_in_", "feature_names_in_", "preprocessing_", "fingerprint_"}
_FITTED_PARTS |= {"model_", "stack_", "summary_", "kstep_", "fstep_", "cstep_"}
# And of other classes all but these: results that were cached, and settings of the process.
_NOT_STORED = {
    "CodedSpace": {"scale"},
    "LabelSpace": {"scale"},
    "Model": {"chunks", "lazy_views", "store_path", "log_offset"},
    "Pool": {"shared"},
    "Splits": {"usable"},
    "Spread": {"blank_variance"},
    "Weighting": {"squared"},
}


def _stored_state(name: str, attributes: State) -> State:
    """What format 2 would have saved of an object with these attributes."""
    if name not in format_2.ESTIMATORS:
        return {key: v for key, v in attributes.items() if key not in _NOT_STORED.get(name, ())}
    params = {key: v for key, v in attributes.items() if key == key.strip("_")}
    parts = _FITTED_PARTS - {"model_"} if "cstep_" in attributes else _FITTED_PARTS
    return {"params": params, "parts": {key: attributes[key] for key in parts & attributes.keys()}}


def _become(number: int, name: str, stand_in: Any, attributes: State) -> None:
    if number == 1:
        converted = format_1.classes()[name](attributes)
    else:
        converted = format_2.converted(name, _stored_state(name, attributes))
    if name in format_2.ESTIMATORS:
        attach_schema(converted)
    # In place, since other objects may refer to it already.
    vars(stand_in).update(vars(converted))
    if not isinstance(converted, SimpleNamespace):
        object.__setattr__(stand_in, "__class__", type(converted))


@cache
def _for_old_name(number: int, name: str) -> Any:
    """What stands for a class or function of the release that wrote the format ``number``."""
    known = format_1.classes() if number == 1 else format_2.classes()
    # An ExactEngine has no attributes, so that no stand-in would be handed any.
    if name in known and name != "ExactEngine":
        convert = partial(_become, number, name)
        # An object can take only a class that is laid out like its own.
        bases = (STORED_CLASSES[name],) if name in STORED_CLASSES else ()
        return type(name, bases, {"__setstate__": lambda self, state: convert(self, state)})
    for module in _UNCHANGED_MODULES:
        if hasattr(found := import_module(f"kfc_dask.{module}"), name):
            return getattr(found, name)
    raise ValueError(
        f"The pickle holds {name}, which cannot be converted. Open it with the release that wrote "
        "it, call save(path), and upgrade that folder."
    )


def renamed(number: int, module: str, name: str) -> tuple[str, str]:
    """The module and name under which skops finds a type of a model of that format."""
    return (
        (__name__, f"format_{number}_{name}") if module.startswith("kfc_dask.") else (module, name)
    )


def __getattr__(name: str) -> Any:
    """The names that ``renamed`` gives."""
    if not name.startswith(("format_1_", "format_2_")):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _, number, old_name = name.split("_", 2)
    return _for_old_name(int(number), old_name)


def _read(file: Location) -> Any:
    with file.open() as stream:
        return joblib.load(stream)


def load_pickle(file: Location) -> Any:
    """Open a file of ``pickle`` or ``joblib`` from any release. It runs what the file says."""
    try:
        return _read(file)
    except (ModuleNotFoundError, AttributeError):
        pass  # every earlier release names a module or a class that is gone
    except (pickle.UnpicklingError, EOFError, KeyError, IndexError) as error:
        raise ValueError(f"{file} is not a pickle, or is damaged: {error!r}.") from None
    formats: list[int] = []

    def find_class(unpickler: Any, module: str, name: str) -> Any:
        if not module.startswith("kfc_dask."):
            return pickle._Unpickler.find_class(unpickler, module, name)
        formats.append(1 if module.startswith(_FORMAT_1_MODULES) else 2)
        return _for_old_name(formats[0], name)

    # joblib reads plain and compressed pickles too, but takes no unpickler of ours.
    with patch.object(NumpyUnpickler, "find_class", find_class):
        return _read(file)
