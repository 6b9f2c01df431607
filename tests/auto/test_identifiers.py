"""Tables of identifiers, where a booster is most apt to read a row's own target."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from kfc_dask import AutoCOBRAClassifier

NAMES = ["resource", "manager", "department"]


@pytest.fixture(scope="module")
def fitted():
    """Whole numbers whose order means nothing, and an area whose order means much."""
    rng, rows = np.random.default_rng(0), 16_000
    codes = rng.integers([300, 200, 40], size=(rows, 3))
    X = pd.DataFrame(rng.permutation(100_000)[codes], columns=NAMES)
    X["area"] = rng.integers(20, 200, rows)
    odds = sum(rng.normal(size=300)[column] for column in codes.T) + X["area"] / 100
    y = rng.random(rows) < expit(odds)
    model = AutoCOBRAClassifier(effort="fast", random_state=0).fit(X[:6000], y[:6000])
    return model, X[6000:], y[6000:]


def test_held_out_rows_do_no_better_than_new_ones(fitted):
    """They would if their targets leaked. They do worse, for they see fewer of a key's rows."""
    model, X, y = fitted
    told = model.summary()["log_loss"].iloc[-1]
    assert told > 0.98 * log_loss(y, model.predict_proba(X))


def test_identifiers_are_keys_and_never_axes(fitted):
    found = fitted[0].neighborhoods_
    assert {"resource", "manager"} <= {name for key in found["key"] for name in key}
    assert not set(found["axis"]) & set(NAMES)
    assert not found.duplicated(["key", "axis", "width"]).any()


def test_the_keys_gain_over_the_stack(fitted):
    model, X, y = fitted
    stack = log_loss(y, model.stack_(model.prediction_space(X)))
    assert log_loss(y, model.predict_proba(X)) < 0.97 * stack


def test_single_rows_from_many_threads_get_the_tables_answers(fitted):
    model, X = fitted[0], fitted[1][:40]
    rows = [*X[:20].to_dict("records"), *(X[row : row + 1] for row in range(20, 40))]
    with ThreadPoolExecutor(4) as threads:
        answers = np.vstack(list(threads.map(model.predict_proba, rows)))
    np.testing.assert_allclose(answers, model.predict_proba(X), rtol=1e-9)
