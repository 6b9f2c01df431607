"""Gradient tuning."""

import numpy as np
import oracle
import pytest
from estimators.test_mix import P, X, fitted, mixed, y

from kfc_dask import GradientCOBRA, MixCOBRARegressor
from kfc_dask.fitting.searching import exact_scorer

SMOOTH = [kernel for kernel in oracle.KERNELS if kernel[0] not in ("cobra", "naive")]


@pytest.mark.parametrize("scales", [(0.8, 0.3), (0.0, 0.3), (0.8, 0.0)], ids=str)
@pytest.mark.parametrize(
    ("kernel", "loss"),
    [(kernel, "mse") for kernel in SMOOTH]
    + [(SMOOTH[0], loss) for loss in ("mae", "huber", "quantile", "mape")],
    ids=str,
)
def test_gradients_match_differences_of_the_oracle(kernel, loss, scales):
    model = fitted(
        alpha_list=[1], beta_list=[1], kernel=kernel[0], kernel_params=kernel[1], loss=loss
    )

    def dense(at):
        logs = oracle.log_weights(mixed(X, P, *at), kernel[0], **kernel[1])
        return oracle.cv_score(logs, y, model.cv_folds_, lambda a, b: oracle.loss(a, b, loss))

    score, gradient = exact_scorer(model.model_.smoother, model.loss_).with_gradient(
        np.array(scales)
    )
    steps = np.exp(1e-7 * np.eye(2))
    expected = [(dense(scales * step) - dense(scales / step)) / 2e-7 for step in steps]
    assert score == pytest.approx(dense(scales), rel=1e-10)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["auto", "momentum", "adam"])
@pytest.mark.parametrize("start", [None, [0.02, 0.05]], ids=["placed", "far"])
@pytest.mark.parametrize("kind", [GradientCOBRA, MixCOBRARegressor])
def test_descent_reaches_the_grid(kind, start, optimizer):
    def outputs(**options):
        given = {"as_predictions": True} if kind is GradientCOBRA else {"pred_features": P}
        model = kind(random_state=0, **options).fit(P if kind is GradientCOBRA else X, y, **given)
        return model.optimization_outputs_ | {"steps": model.n_iter_}

    names = ["bandwidth_list"] if kind is GradientCOBRA else ["alpha_list", "beta_list"]
    found = outputs(opt_method="grad", optimizer=optimizer, **dict.fromkeys(names, start))
    assert found["method"] == "grad"
    assert found["steps"] == len(found["history"]) < 100
    assert found["score"] <= 1.005 * outputs()["score"]


def test_max_iter_and_the_first_step():
    model = GradientCOBRA(
        opt_method="grad", learning_rate=0.3, max_iter=2, bandwidth_list=[0.1, 0.2]
    )
    tried = model.fit(P, y, as_predictions=True).optimization_outputs_["history"]["bandwidth"]
    np.testing.assert_allclose(tried, [0.2, 0.2 * np.exp(0.3)])


@pytest.mark.parametrize("options", [{"kernel": "naive"}, {"loss": lambda a, b: (a - b) ** 4}])
def test_without_a_gradient_the_grid_is_searched(options):
    model = GradientCOBRA(opt_method="grad", **options).fit(P, y, as_predictions=True)
    assert model.optimization_outputs_["method"] == "grid"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_method": "newton"}, "Known: grad, grid"),
        ({"optimizer": "sgd"}, "Known: adam, auto"),
        ({"optimizer": "gd", "optimizer_params": {"speed": 1}}, "takes: learning_rate, tol"),
        ({"optimizer": "adam", "optimizer_params": {"beta1": 1}}, "below 1"),
        ({"learning_rate": 0}, "learning_rate must be positive"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        GradientCOBRA(**options).fit(P, y)
