"""What a job remembers of its model and input, so that resuming mixes in no others."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kfc_dask.arrays.blocks import Block, Records, SparseRows
from kfc_dask.arrays.rows import Rows, chain

_WINDOWS, _WINDOW_ROWS = 8, 8192


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _hash_block(block: Block) -> str:
    hashes = pd.util.hash_pandas_object(pd.DataFrame(block), index=False)
    return hashlib.sha256(hashes.to_numpy().tobytes()).hexdigest()


def rows_fingerprint(rows: Rows) -> str:
    """The shape, and the values in evenly spaced windows that take in the first and last row."""
    size = len(rows)
    starts = np.unique(np.linspace(0, max(size - _WINDOW_ROWS, 0), _WINDOWS).astype(int)).tolist()
    length = min(_WINDOW_ROWS, size)
    windows = chain([rows.window(at, at + length) for at in starts]).recut(length)
    return _short_digest(
        str([size, rows.width, windows.per_block(_hash_block, stage="checking X")])
    )


def _exact_parts(block: Block) -> list[np.ndarray]:
    """Arrays of plain numbers that differ whenever the block's values do."""
    if isinstance(block, np.ndarray) and block.dtype.kind in "biuf":
        return [block]
    if isinstance(block, SparseRows):
        block = block.sorted_indices()
        return [block.data, block.indices.astype(np.int64), block.indptr.astype(np.int64)]
    frame = pd.DataFrame(block.astype(object) if isinstance(block, np.ndarray) else block)
    plain = [isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in frame.dtypes]
    if all(plain) and frame.dtypes.nunique() == 1:
        return [frame.to_numpy()]
    return [
        (column if is_plain else pd.util.hash_pandas_object(column, index=False)).to_numpy()
        for (_, column), is_plain in zip(frame.items(), plain, strict=True)
    ]


def input_hash(*blocks: Block) -> str:
    """Of every value in the blocks, however they lie in memory."""
    digest = hashlib.sha256()
    for part in (part for block in blocks for part in _exact_parts(block)):
        digest.update(f"{part.dtype.str}{part.shape}".encode())
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:32]


def _mixed(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    hashes = (hashes ^ values) * np.uint64(0x9E3779B97F4A7C15)
    return hashes ^ (hashes >> np.uint64(29))


def _column_bits(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column.to_numpy(f"{column.dtype.kind}8").view(np.uint64)
    return pd.util.hash_pandas_object(column, index=False).to_numpy()


def _row_hashes(block: Block, hashes: np.ndarray) -> np.ndarray:
    """Each row's hash so far, with its values in this block mixed in."""
    if isinstance(block, SparseRows):
        cells, totals = block.tocoo(), hashes.copy()
        of_cells = _mixed(hashes[cells.row], cells.col.astype(np.uint64))
        np.add.at(totals, cells.row, _row_hashes(cells.data, of_cells))
        return totals
    for _, column in pd.DataFrame(block, copy=False).items():
        hashes = _mixed(hashes, _column_bits(column))
    return pd.util.hash_array(hashes)


def _summed_hashes(*blocks: Block) -> int:
    hashes = np.ones(len(blocks[0]), np.uint64)
    for block in blocks:
        hashes = _row_hashes(block, hashes)
    return int(hashes.sum())


def unordered_hash(rows: Rows, *beside: Rows) -> str:
    """Of every row of these tables side by side, whatever the blocks and the order of the rows."""
    total = sum(rows.per_block(_summed_hashes, *beside, stage="checking the data"))
    return f"{len(rows)}x{rows.width} {total % 2**64:016x}"


def content_hash(rows: Rows) -> str:
    """Of every value and its place, whatever the blocks."""
    return unordered_hash(rows, rows.positions())


def _described(value: Any) -> Any:
    """The same in every process, unlike a repr with an address in it."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return sorted((str(key), _described(item)) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if hasattr(value, "__code__"):
        constants = [c for c in value.__code__.co_consts if isinstance(c, int | float)]
        return [value.__qualname__, value.__code__.co_names, constants]
    return type(value).__name__


def settings_fingerprint(settings: Mapping[str, Any]) -> str:
    return _short_digest(str(_described(settings)))


# A model's identity comes from all that it stores, so that no new part can be forgotten.
#
# Text, integers and shapes go into a hash. Real numbers cannot, since a seeded fit on another
# cluster differs in its last digits. Those of each field are summed with pseudo-random weights, and
# each sum has an allowance for rounding. Both then grow with the root of the count, so that a
# change to one number among millions still shows.

_ROUNDING = {2: 1e-3, 4: 1e-6, 8: 1e-9}  # by the bytes of a number
# Outside tables, numbers count by their logarithm down to this size, so that a small scale is not
# lost beside a large one. Below it they count as they are, so that noise around zero stays small.
_LINEAR_BELOW = 1e-3
# These count by their name alone: they are made on demand, or follow from the rest, or record how
# the model was found. A k-d tree of scikit-learn also counts the queries that it has answered.
_DERIVED_CLASSES = {"Deferred", "Tuning", "TreeEngine", "PatternEngine", "KDTree", "BallTree"}
_DERIVED_CLASSES |= {"KeyedTable", "RandomState", "Generator"}
# An estimator's arguments count as they were at the fit, through its `fingerprint_`.
_IGNORED_FIELDS = {"params", "ids", "former_identity_"}
# Attributes of base estimators that depend on the machine and not on the data.
_INCIDENTAL = re.compile(
    r"_?(n_jobs|n_?threads?|num_threads|verbos(e|ity)|client|sklearn_version|cv_results_|refit_time_)"
)


def _signed_weights(positions: np.ndarray) -> np.ndarray:
    """Between 1 and 2 in size, and of either sign."""
    uniform = pd.util.hash_array(positions).view(np.int64) / 2.0**63
    return uniform + np.where(uniform < 0, -1.0, 1.0)


def _column_sums(block: Records, positions: np.ndarray) -> dict[str, np.ndarray]:
    """For each array of numbers: its columns' weighted sums, and their sums of squares."""
    weights, sums = _signed_weights(positions), {}
    for name, array in block.arrays.items():
        if array.dtype.kind not in "biuf":
            array = pd.util.hash_array(array.ravel()) >> np.uint64(40)
        columns = array.reshape(len(block), -1).astype(np.float64, copy=False)
        columns = np.where(np.isfinite(columns), columns, 0.0)
        sums[name] = np.array([weights @ columns, np.einsum("ij,ij->j", columns, columns)])
    return sums


@dataclass
class _Sum:
    count: int = 0
    total: float = 0.0
    squared_allowance: float = 0.0

    def add(self, values: np.ndarray, squared_allowance: float) -> None:
        self.total += float(_signed_weights(self.count + np.arange(len(values))) @ values)
        self.count += len(values)
        self.squared_allowance += squared_allowance


@dataclass
class _Identity:
    """Walks a model. A ``path`` names a field, and is the same for all items of a list."""

    exact: Any = field(default_factory=hashlib.sha256)
    sums: defaultdict[str, _Sum] = field(default_factory=lambda: defaultdict(_Sum))
    _ancestors: set[int] = field(default_factory=set)

    def note(self, *facts: object) -> None:
        self.exact.update(ascii(facts).encode())

    def add(self, path: str, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item() if value.dtype.kind in "biufU" else np.array([value])
        if isinstance(value, float):
            self._add_array(path, np.array([value]))
        elif isinstance(value, str):
            # What follows the trees in LightGBM's text includes the number of threads.
            self.note(value.partition("\nend of trees\n")[0])
        elif value is None or isinstance(value, int | bytes):
            self.note(value)
        elif isinstance(value, np.ndarray):
            self._add_array(path, value)
        elif isinstance(value, Rows):
            self._add_table(path, value)
        elif id(value) not in self._ancestors:
            self._ancestors.add(id(value))
            self._add_parts(path, value)
            self._ancestors.remove(id(value))

    def _add_array(self, path: str, array: np.ndarray) -> None:
        self.note(array.shape)
        if array.dtype.names:  # field by field, since the bytes between them are arbitrary
            for name in array.dtype.names:
                self._add_array(f"{path}.{name}", array[name])
        elif array.dtype.kind == "f":
            values = np.asarray(array, np.float64).ravel()
            self.note(values[~np.isfinite(values)].tolist())
            values = np.arcsinh(np.where(np.isfinite(values), values, 0.0) / _LINEAR_BELOW)
            rounding = _ROUNDING[min(array.itemsize, 8)]
            self.sums[path].add(values, rounding**2 * float(values @ values + len(values)))
        elif array.dtype.kind in "biumM":
            self.exact.update(np.ascontiguousarray(array.astype(np.int64)).data)
        else:
            self.add(path, array.ravel().tolist())

    def _add_table(self, path: str, rows: Rows) -> None:
        self.note(len(rows), rows.width)
        blocks = rows.per_block(_column_sums, rows.positions(), stage="fingerprinting")
        for name, like in rows.like.arrays.items() if blocks else ():
            rounding = _ROUNDING[min(like.itemsize, 8) if like.dtype.kind == "f" else 8]
            sums = np.sum([block[name] for block in blocks], axis=0)
            for column, (total, squares) in enumerate(sums.T):
                self.sums[f"{path}.{name}.{column}"].add(np.array([total]), rounding**2 * squares)

    def _add_parts(self, path: str, value: Any) -> None:
        name = type(value).__name__
        if isinstance(value, list | tuple):
            self.note(len(value))
            if set(map(type, value)) <= {str, int, type(None)} and len(value) > 64:
                self.note(list(value))
            else:
                for item in value:
                    self.add(path, item)
        elif isinstance(value, Mapping):
            for key in sorted(value, key=str):
                if not _INCIDENTAL.fullmatch(str(key)):
                    self.add(path, key)
                    self.add(path, value[key])
        elif isinstance(value, set | frozenset):
            self.add(path, sorted(value, key=str))
        elif name in _DERIVED_CLASSES:
            self.note(name)
        elif hasattr(type(value), "to_state"):
            self.note(name)
            self.add_fields(path, value.to_state())
        else:
            self.note(name)
            self._add_foreign(path, value)

    def add_fields(self, path: str, fields: Mapping[str, Any]) -> None:
        for name in sorted(fields.keys() - _IGNORED_FIELDS):
            self.note(name)
            if name == "parts" and isinstance(fields[name], dict):  # an estimator's attributes
                self.add_fields(path, fields[name])
            else:
                self.add(f"{path}.{name}", fields[name])

    def _add_foreign(self, path: str, value: Any) -> None:
        """Base estimators and the user's objects count by what a pickle would hold of them."""
        if isinstance(value, type) or hasattr(value, "__code__"):
            self.note(value.__name__ if isinstance(value, type) else _described(value))
        elif isinstance(value, pd.DataFrame):
            self.add(path, [(name, np.asarray(column)) for name, column in value.items()])
        elif isinstance(value, pd.Series | pd.Index):
            self.add(path, np.asarray(value))
        elif sparse.issparse(value):
            matrix = sparse.csr_matrix(value).sorted_indices()
            self.add(path, [matrix.data, matrix.indices, matrix.indptr])
        elif hasattr(type(value), "model_to_string"):  # LightGBM's booster
            self.add(path, value.model_to_string())
        else:
            try:
                reduced = value.__reduce_ex__(4)
            except TypeError:  # such as a lock, which says nothing of the answers
                return
            if isinstance(reduced, str):  # a compiled function's name
                self.note(reduced)
                return
            _, arguments, state = (*reduced, None)[:3]
            self.add(path, arguments)
            if isinstance(state, dict) and all(isinstance(key, str) for key in state):
                for key in sorted(key for key in state if not _INCIDENTAL.fullmatch(key)):
                    self.note(key)
                    self.add(f"{path}.{key}", state[key])
            else:
                self.add(path, state)


def model_identity(state: Mapping[str, Any]) -> dict[str, Any]:
    """Of an estimator's ``to_state()``. It reads every table once."""
    identity = _Identity()
    identity.add_fields("", state)
    return {
        "settings": identity.exact.hexdigest()[:32],
        "numbers": [each.total for each in identity.sums.values()],
        "allowances": [float(each.squared_allowance) ** 0.5 for each in identity.sums.values()],
    }


def same_model(recorded: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Whether an output's record is of this model, or of the ``former`` one that it came from."""
    if "former" in own and same_model(recorded, own["former"]):
        return True
    if recorded["settings"] != own["settings"] or len(recorded["numbers"]) != len(own["numbers"]):
        return False
    differences = np.abs(np.subtract(recorded["numbers"], own["numbers"]))
    return bool((differences <= own["allowances"]).all())
