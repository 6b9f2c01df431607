"""Errors that lead users of the ``gradientcobra`` package to the names used here."""

import inspect
from collections.abc import Callable, Container, Iterable
from functools import wraps
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_OURS = {
    "estimator_list": "estimators",
    "estimator_params": "estimators_params",
    "opt_params": "optimizer_params",
    "kernel_exponent": "kernel_params={'exponent': ...}",
    "loss_function": "loss",
    "loss_weight": "loss, with a function of your own",
    "speed": "optimizer",
    "show_progress": "the Dask dashboard",
    "split": "split_ratio",
    "Pred_features": "pred_features",
    "Pred_X": "pred_X",
    "one_parameter": "one_parameter in MixCOBRARegressor's constructor",
    "bandwidth_list": "alpha_list with one_parameter=True",
    "meta_params_cv": "meta_learners, with a (name, params) pair for each candidate",
    "cv_folds": "n_fold",
    "train_meta_learners": "meta_learners",
}


def refuse_peer_names(given: Iterable[str], known: Container[str], error: type[Exception]) -> None:
    for name in given:
        if name in _OURS and name not in known:
            raise error(f"{name!r} is gradientcobra's name for it. Here, use {_OURS[name]}.")


def explains_peer_names(function: Function) -> Function:
    known = inspect.signature(function).parameters

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        refuse_peer_names(keywords, known, TypeError)
        return function(*arguments, **keywords)

    return checked  # type: ignore[return-value]
