"""Base estimators and the user's own objects, stored by skops."""

from collections.abc import Iterable
from typing import Any

from kfc_dask.store.trust import full_name, not_known


def _round_trip(objects: list[Any]) -> bytes:
    import skops.io  # seconds of imports that workers never need

    for thing in objects:
        # skops stores a function by its bare name, which here would be another's or none.
        if "<" in getattr(getattr(thing, "func", thing), "__qualname__", ""):
            raise TypeError("it is a lambda or a local function")
    data = skops.io.dumps(objects)
    skops.io.loads(data, skops.io.get_untrusted_types(data=data))
    return data


def dump_objects(objects: list[Any]) -> bytes:
    """The objects' bytes, once they have been seen to load again."""
    try:
        return _round_trip(objects)
    except Exception:
        for thing in objects:
            try:
                _round_trip([thing])
            except Exception as error:
                raise ValueError(
                    f"Cannot save {thing!r}, because it would not load again: {error}. "
                    "Functions and classes must be defined at the top of a module."
                ) from error
        raise


def load_objects(data: bytes, trusted: Iterable[Any], foreign_version: bool) -> list[Any]:
    """``foreign_version`` says that another version of scikit-learn saved them."""
    import skops.io

    found = skops.io.get_untrusted_types(data=data)
    if unknown := sorted(not_known(set(found) - set(map(full_name, trusted)), data)):
        raise ValueError(
            f"The model holds types that are not on the known list: {unknown}. Loading imports "
            "them; if you trust its source, pass that list as trusted= (or each with --trust)."
        )
    if not foreign_version:
        return skops.io.loads(data, found)
    from kfc_dask.store.upgrades import upgrade_archive, upgrade_estimators

    try:
        objects = skops.io.loads(upgrade_archive(data), found)
    except Exception as error:
        raise ValueError(
            f"This scikit-learn cannot rebuild the model's base estimators ({error}). "
            "Install the version that saved them."
        ) from error
    upgrade_estimators(objects)
    return objects
