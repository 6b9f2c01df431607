"""Class labels: finding them, checking them, and turning them into codes and back."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kfc_dask.arrays.blocks import Block
from kfc_dask.arrays.numbers import raise_first
from kfc_dask.arrays.rows import Rows

# Every class is a column of the kernel sums.
MOST_CLASSES = 1000


def _missing(values: np.ndarray, positions: np.ndarray, name: str) -> str | None:
    missing = pd.isna(values).reshape(len(values), -1).any(axis=1)
    if missing.any():
        return (
            f"Found NaN or a missing label in {name}, first at row {positions[missing.argmax()]}."
        )
    return None


def _distinct(block: Block, positions: np.ndarray, name: str) -> tuple[np.ndarray, str | None]:
    values = np.asarray(block)
    found = pd.unique(values.reshape(-1))[: MOST_CLASSES + 1].astype(values.dtype)
    return found, _missing(values, positions, name)


def distinct_labels(rows: Rows, name: str) -> np.ndarray:
    """The distinct labels, unsorted. Past ``MOST_CLASSES`` the list is incomplete."""
    found = rows.per_block(_distinct, rows.positions(), name, stage=f"checking {name}")
    raise_first([fault for _, fault in found])
    labels = np.concatenate([labels for labels, _ in found])
    return pd.unique(labels).astype(labels.dtype)


def find_classes(targets: Sequence[Rows]) -> np.ndarray:
    """The sorted classes of y, and of y_l if it is given."""
    names = ("y", "y_l")
    found = [distinct_labels(rows, name) for rows, name in zip(targets, names, strict=False)]
    if len({isinstance(label, str) for labels in found for label in labels.tolist()}) > 1:
        raise ValueError("The labels mix text and numbers: convert them to one type.")
    classes = np.unique(np.concatenate(found))
    plain = np.array(classes.tolist())  # an object array may hold numbers
    if plain.dtype.kind == "f" and np.isinf(plain).any():
        raise ValueError("Found infinity in y.")
    if plain.dtype.kind == "f" and (plain % 1).any():
        raise ValueError(
            "Unknown label type: y is continuous, and a classifier needs class labels. "
            "Use a regressor, or bin the values."
        )
    if plain.dtype.kind not in "Uiubf":
        raise ValueError(f"Unknown label type {type(classes[0]).__name__}: use text or integers.")
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {plain.tolist()[0]!r}: two are needed.")
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"y has more than {MOST_CLASSES:,} classes, which is the limit.")
    return classes if plain.dtype.kind == "U" or classes.dtype != object else plain


def encode(block: Block, known: np.ndarray) -> np.ndarray:
    """Each label's place in ``known`` as a float: -1 if it has none, NaN if it is missing."""
    values = np.asarray(block)
    found, distinct = pd.factorize(values.reshape(-1))
    places = {label: place for place, label in enumerate(known.tolist())}
    codes = np.array([*(places.get(label, -1) for label in distinct.tolist()), np.nan])
    return codes[found].reshape(values.shape)


def decode(codes: np.ndarray, known: np.ndarray) -> np.ndarray:
    return known[codes.astype(np.intp)]


def most_likely(shares: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return classes[shares.argmax(axis=1)]
