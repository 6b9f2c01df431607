"""From the flags of ``kfc-dask predict`` to a method, its arguments and its columns."""

from typing import Any, NamedTuple

from sklearn.base import is_classifier

from kfc_dask.model.frames import Wanted
from kfc_dask.model.ranked import check_coverage


class Request(NamedTuple):
    method: str
    arguments: dict[str, Any]
    names: list[str]


def levels_in(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(
            f"--quantiles takes numbers such as 0.05,0.5,0.95, got {text!r}."
        ) from None


def _flags(model: Any, wanted: Wanted) -> list[str]:
    """The flags that ask for a result, checked against the model's task."""
    for_classes = {"--proba": wanted.proba or None, "--sets": wanted.sets}
    for_numbers = {"--interval": wanted.interval, "--quantiles": wanted.quantiles}
    wrong, task = (
        (for_numbers, "regressor") if is_classifier(model) else (for_classes, "classifier")
    )
    for flag in (flag for flag, value in wrong.items() if value is not None):
        raise ValueError(f"{flag} needs a {task}, and this is {type(model).__name__}.")
    if wanted.per_class and wanted.sets is None:
        raise ValueError("--per-class goes with --sets.")
    if wanted.interval_method and wanted.interval is None:
        raise ValueError("--interval-method goes with --interval.")
    for coverage in {wanted.interval, wanted.sets} - {None}:
        check_coverage(coverage)
    given = for_classes | for_numbers | {"--support": wanted.support or None}
    return [flag for flag, value in given.items() if value is not None]


def request_for(model: Any, wanted: Wanted, neighbors: int | None, dataset: bool) -> Request:
    flags = _flags(model, wanted)
    if neighbors is not None:
        if flags:
            raise ValueError(f"--neighbors cannot be combined with {' or '.join(flags)}.")
        names = [f"{part}_{i + 1}" for part in ("neighbor", "share") for i in range(neighbors)]
        return Request("neighbors", {"k": neighbors}, names)
    names = model.fitted_model().frame_columns(**vars(wanted))
    if len(flags) > 1 or dataset:
        return Request("predict_frame", vars(wanted), names)
    if wanted.proba:
        return Request("predict_proba", {}, [f"probability_{label}" for label in model.classes_])
    if wanted.interval is not None:
        arguments: dict[str, Any] = {"coverage": wanted.interval, "with_prediction": True}
        arguments |= {"interval_method": wanted.interval_method} if wanted.interval_method else {}
        return Request("predict_interval", arguments, names)
    if wanted.sets is not None:
        return Request(
            "predict_set", {"coverage": wanted.sets, "per_class": wanted.per_class}, names[1:]
        )
    if wanted.levels:
        return Request("predict_quantiles", {"quantiles": wanted.levels}, names[1:])
    return Request("support", {}, names[1:]) if wanted.support else Request("predict", {}, names)
