"""The tree's promise, checked through the public API of any release."""

import numpy as np


def exact_answers(model, queries):
    """Any other bandwidth than the fitted one is summed exactly."""
    return model.predict(queries, bandwidth=model.bandwidth_ * (1 + 1e-12))


def deviation(model, queries, found, expected=None):
    """The RMS and the worst deviation, as shares of the RMSE. A broken promise is an error."""
    assert model.algorithm_ == "tree", model.algorithm_reason_
    expected = exact_answers(model, queries) if expected is None else expected
    errors = np.abs(found - expected) / np.sqrt(model.optimization_outputs_["score"])
    rms, worst = np.sqrt(np.mean(errors**2)), errors.max()
    assert rms <= model.approx_tol and worst <= 10 * model.approx_tol, (rms, worst)
    return rms, worst
