"""Names as people and programs spell them: of columns, of categories and of classes.

A category has three forms. Its *spelling* is its value as trimmed text, a whole number without
".0". Its *key* is that in lower case, and values with one key are one category. Its *loose key*
also forgets how a number or a truth was written. It matches only where no key does.
"""

import datetime
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kfc_dask.schema.spelling import flags, matches
from kfc_dask.state import stored

# Categories that the fit did not know have codes from here on, which a float64 holds exactly.
UNKNOWN = 2**32
_HASH_BITS = 52
_MULTIPLIER, _MIXER, _MASK = 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 2**64 - 1
_POINT_ZERO = r"^(-?[0-9]+)\.0$"
_PLAIN_NUMBER = re.compile(r"(?:\+|(-))?0*([0-9]+)(?:\.([0-9]*)|,([0-9]{1,2}))?")
_MAY_LOOSEN = r"^(true|false|[+-]?0[0-9.,]+|\+[0-9.,]+|-?[0-9]+[.,][0-9]*)$|[^\x00-\x7f]"
_CATEGORIES_IN_A_DICT, _KEYS_A_BATCH = 10_000, 250_000


def folded(name: object) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()


def match_columns(names: Iterable[str], columns: Iterable[str], source: object) -> list[str]:
    """For each name its column, or else the only one that differs in case and spacing alone."""
    columns = list(columns)
    alike = defaultdict(list)
    found = []
    for column in columns:
        alike[folded(column)].append(column)
    for name in names:
        matches = alike[folded(name)]
        if name not in matches and len(matches) != 1:
            shown = ", ".join(map(repr, columns[:30])) + (", ..." if len(columns) > 30 else "")
            fault = "several columns like" if matches else "no column"
            raise ValueError(f"{source} has {fault} {name!r}. Its columns are: {shown}.")
        found.append(name if name in matches else matches[0])
    return found


def positional_names(width: int) -> list[str]:
    return [f"x{i}" for i in range(width)]


def as_text(column: pd.Series) -> pd.Series:
    """Values as a CSV would spell them; a whole number has no ".0"."""
    text = column.astype("str")
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def spelled(value: Any) -> str:
    """Any value that is not missing, as text."""
    if isinstance(value, float | np.floating):
        if float(value).is_integer():
            return str(int(value))
        text = str(value)
        # A float32 that was widened has gained digits which nobody wrote.
        return (
            str(np.float32(value)) if len(text) > 15 and float(np.float32(value)) == value else text
        )
    if isinstance(value, Decimal) and value == value.to_integral_value() and value.is_finite():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)


def spellings_of(text: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    if pc.ends_with(text, ".0").true_count:
        return pc.replace_substring_regex(text, _POINT_ZERO, r"\1")
    return text


def key_of(text: str) -> str:
    if not (text.isascii() and text.isprintable()):  # Python and Arrow differ on a few of these
        return pc.utf8_lower(spellings_of(pa.array([text])))[0].as_py()
    key = text.strip().lower()
    return re.sub(_POINT_ZERO, r"\1", key) if key.endswith(".0") else key


def loosened(key: str) -> str:
    if number := _PLAIN_NUMBER.fullmatch(key):
        sign, whole, after_point, after_comma = number.groups("")
        return f"{sign}{whole}.{after_point}{after_comma}".rstrip("0").rstrip(".")
    return {"true": "1", "false": "0"}.get(key) or unicodedata.normalize("NFC", key)


def loose_keys(keys: pa.Array) -> pa.Array:
    changes = matches(keys, _MAY_LOOSEN)
    if not changes.any():
        return keys
    loose = pa.array(map(loosened, keys.filter(changes).to_pylist()), keys.type)
    return pc.replace_with_mask(keys, pa.array(changes), loose)


def _bytes_of(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All the values' UTF-8 in one array, and each value's length in it."""
    _, offsets, data = (text := text.cast(pa.large_string())).buffers()
    edges = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], np.diff(edges)


def _hash(key: str) -> int:
    """Stored models hold codes that come from this hash, so it must never change."""
    total = 0
    for byte in reversed(key.encode()):
        total = (total * _MULTIPLIER + byte + 1) & _MASK
    for _ in range(2):
        total = (total ^ total >> 32) * _MIXER & _MASK
    return total


def hashes_of(keys: pa.Array) -> np.ndarray:
    """``_hash`` of each key, in batches so that the arrays of one number a byte stay small."""
    found = [np.empty(0, np.uint64)]
    for start in range(0, len(keys), 16_384):
        data, lengths = _bytes_of(keys[start : start + 16_384])
        ends = np.cumsum(lengths)
        powers = np.full(lengths.max() + 1, _MULTIPLIER, np.uint64)
        powers[0] = 1
        terms = np.cumprod(powers)[np.arange(len(data)) - np.repeat(ends - lengths, lengths)]
        sums = np.zeros(len(data) + 1, np.uint64)
        np.cumsum(terms * (data + np.uint64(1)), out=sums[1:])
        totals = sums[ends] - sums[ends - lengths]
        for _ in range(2):
            totals = (totals ^ totals >> np.uint64(32)) * np.uint64(_MIXER)
        found.append(totals)
    return np.concatenate(found)


class _HashIndex:
    """Codes by the hash of their key. It takes 16 bytes a key, where a dict takes over 100."""

    def __init__(self, hashes: np.ndarray, only_unambiguous: bool) -> None:
        # Of equal hashes a search finds the first, which has the lowest code.
        self.codes = np.argsort(hashes, kind="stable")
        self.hashes = hashes[self.codes]
        if only_unambiguous:
            self.codes[:-1][self.hashes[:-1] == self.hashes[1:]] = -1

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Each one's code, or -1."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        order = np.argsort(hashes)
        places = np.empty(len(hashes), np.intp)
        places[order] = np.searchsorted(self.hashes, hashes[order])  # in order, for the cache
        places[places == len(self.hashes)] = 0
        return np.where(self.hashes[places] == hashes, self.codes[places], -1)

    def find_one(self, wanted: int) -> int:
        place = self.hashes.searchsorted(np.uint64(wanted))
        is_there = place < len(self.hashes) and int(self.hashes[place]) == wanted
        return int(self.codes[place]) if is_there else -1


class WithCaches:
    """A dataclass whose cached properties stay out of its pickle."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]


@stored("text", "lengths")
@dataclass(frozen=True, eq=False)
class Vocabulary(WithCaches):
    """A column's categories in the order of their codes, as UTF-8 and each one's length in it."""

    text: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, spellings: pa.Array | list[str]) -> Self:
        text, lengths = _bytes_of(pa.array(spellings, pa.large_string()))
        return cls(text.copy(), lengths.astype(np.uint32))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def spellings(self) -> pa.Array:
        edges = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])
        return pa.LargeStringArray.from_buffers(
            len(self), pa.py_buffer(edges), pa.py_buffer(np.ascontiguousarray(self.text))
        )

    def _keys(self) -> Iterator[pa.Array]:
        """In batches, since each step from a spelling to its hash makes a copy."""
        for start in range(0, max(len(self), 1), _KEYS_A_BATCH):
            yield pc.utf8_lower(spellings_of(self.spellings[start : start + _KEYS_A_BATCH]))

    @cached_property
    def _by_key(self) -> _HashIndex:
        hashes = np.concatenate([hashes_of(keys) for keys in self._keys()])
        return _HashIndex(hashes, only_unambiguous=False)

    @cached_property
    def _by_loose_key(self) -> _HashIndex:
        if all(loose_keys(keys) is keys for keys in self._keys()):
            return self._by_key
        hashes = np.concatenate([hashes_of(loose_keys(keys)) for keys in self._keys()])
        return _HashIndex(hashes, only_unambiguous=True)

    @cached_property
    def _commonest(self) -> dict[str, int]:
        keys = pc.utf8_lower(spellings_of(self.spellings[:_CATEGORIES_IN_A_DICT])).to_pylist()
        return {key: code for code, key in reversed(list(enumerate(keys)))}

    def codes(self, spellings: pa.Array) -> np.ndarray:
        """Of spellings that are not null, as floats."""
        keys = pc.utf8_lower(spellings)
        codes = self._by_key.find(hashes_of(keys))
        if (new := codes < 0).any():
            hashes = hashes_of(loose_keys(keys.filter(new)))
            known = self._by_loose_key.find(hashes)
            unknown = UNKNOWN + (hashes >> np.uint64(64 - _HASH_BITS)).astype(np.int64)
            codes[new] = np.where(known < 0, unknown, known)
        return codes.astype(np.float64)

    def code(self, key: str) -> int:
        """What ``codes`` gives for one value, in a few microseconds."""
        code = self._commonest.get(key, -1)
        if code < 0 and len(self) > _CATEGORIES_IN_A_DICT:
            code = self._by_key.find_one(_hash(key))
        if code >= 0:
            return code
        loose = _hash(loosened(key))
        code = self._by_loose_key.find_one(loose)
        return code if code >= 0 else UNKNOWN + (loose >> 64 - _HASH_BITS)


def is_coded_missing(spellings: pa.Array, codes: Iterable[str]) -> np.ndarray:
    """Which are blank, or one of the user's codes for a missing value under any spelling."""
    if wanted := [loosened(key_of(code)) for code in codes]:
        spellings = loose_keys(pc.utf8_lower(spellings))
    return flags(pc.is_in(spellings, pa.array(["", *wanted], spellings.type)))


def typed_labels(labels: Iterable[Any]) -> np.ndarray:
    """Labels as booleans or exact integers if all of them spell one, and else as they are."""
    labels = list(labels)
    keys = [key_of(spelled(label)) for label in labels]
    if set(keys) <= {"true", "false"}:
        return np.array([key == "true" for key in keys], bool)
    whole = [re.fullmatch(r"(0|-?[1-9][0-9]{0,18})([.,]0{1,2})?", key) for key in keys]
    numbers = [int(found[1]) for found in whole if found]
    if len(numbers) == len(keys) and all(abs(number) < 2**63 for number in numbers):
        return np.array(numbers, np.int64)
    return np.array(labels, object)


def match_labels(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The labels, each replaced by the class that it spells.

    A new class gets the type of the known ones if it can, and a missing label stays missing.
    """
    known = classes.tolist()
    exact = {spelled(label): label for label in known}
    alike = defaultdict(list)
    for text, label in exact.items():
        alike[loosened(key_of(text))].append(label)

    def matched(value: Any) -> Any:
        if (text := spelled(value)) in exact:
            return exact[text]
        if len(found := alike.get(loosened(key_of(text)), [])) == 1:
            return found[0]
        return text if isinstance(known[0], str) else typed_labels([value]).tolist()[0]

    if values.dtype.kind in "iuf" and classes.dtype.kind in "iuf":
        return values
    places, distinct = pd.factorize(values)
    labels = [matched(value) for value in distinct.tolist()]
    same_type = all(type(label) is type(known[0]) for label in labels) and (places >= 0).all()
    if same_type and not isinstance(known[0], str):
        return np.array(labels)[places]
    return np.array([*labels, None], object)[places]
