"""The columns that an estimator was fitted on, and queries checked against them."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import validate_data

from kfc_dask.arrays.rows import Rows


def _as_frame(block: np.ndarray, columns: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(block, columns=columns).infer_objects()


def record_columns(estimator: Any, X: Rows) -> None:
    validate_data(estimator, X.like, reset=True, skip_check_array=True)


def matched_columns(estimator: Any, X: Rows) -> Rows:
    """The rows in the form that ``fit`` saw: DataFrames with its names, or arrays."""
    framed, names = isinstance(X.like, pd.DataFrame), getattr(estimator, "feature_names_in_", None)
    if not framed and names is None and X.width == estimator.n_features_in_:
        return X
    validate_data(estimator, X.like, reset=False, skip_check_array=True)
    if framed == (names is not None):
        return X
    if names is None:
        return X.map(np.asarray, like=np.asarray(X.like))
    return X.map(_as_frame, names, like=_as_frame(X.like, names))
