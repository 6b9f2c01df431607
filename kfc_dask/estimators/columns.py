"""The columns that an estimator was fitted on, and queries checked against them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import get_tags
from sklearn.utils.validation import validate_data

from kfc_dask.arrays.blocks import SparseRows
from kfc_dask.arrays.rows import Rows


def _as_frame(block: np.ndarray, columns: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(block, columns=columns).infer_objects()


def check_form(estimator: Any, X: Rows, has_members: bool) -> None:
    """A sparse matrix or a column of text is for base estimators alone to read."""
    is_sparse = isinstance(X.like, SparseRows)
    is_text = len(X.like.shape) == 1
    if not (is_sparse or is_text) or (has_members and get_tags(estimator).input_tags.sparse):
        return
    found = "is a sparse matrix" if is_sparse else "is a 1D array of text (Expected 2D array)"
    raise (TypeError if is_sparse else ValueError)(
        f"X {found}, and {type(estimator).__name__} reads these columns itself. Only base "
        "estimators can take it: those of GradientCOBRA, CombinedClassifier or SuperLearner."
    )


def record_columns(estimator: Any, X: Rows) -> None:
    """Set ``n_features_in_``, and ``feature_names_in_`` if the names are text."""
    if len(X.like.shape) == 1:
        estimator.n_features_in_ = 1
        return
    validate_data(estimator, X.like, reset=True, skip_check_array=True)


def with_text_names(X: Rows) -> Rows:
    """For ``record_columns`` alone, since scikit-learn refuses a mix of text and numbers."""
    if not isinstance(X.like, pd.DataFrame) or not any(isinstance(n, str) for n in X.like.columns):
        return X
    return replace(X, like=X.like.rename(columns=str))


def matched_columns(estimator: Any, X: Rows) -> Rows:
    """The rows in the form that ``fit`` saw: DataFrames with its names, or arrays."""
    framed = isinstance(X.like, pd.DataFrame)
    names = getattr(estimator, "feature_names_in_", None)
    if not framed and names is None and X.width == estimator.n_features_in_:
        return X
    if len(X.like.shape) == 1:
        raise ValueError("Expected 2D array: X is one column of text, and fit saw a table.")
    validate_data(estimator, X.like, reset=False, skip_check_array=True)
    if framed == (names is not None) or isinstance(X.like, SparseRows):
        return X
    if names is None:
        return X.map(np.asarray, like=np.asarray(X.like))
    return X.map(_as_frame, names, like=_as_frame(X.like, names))
