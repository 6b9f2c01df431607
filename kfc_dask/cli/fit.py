"""``kfc-dask fit``: from a table to a saved model."""

import ast
import logging
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import typer
import yaml
from sklearn.base import is_classifier

from kfc_dask import (
    CombinedClassifier,
    GradientCOBRA,
    KFCClassifier,
    KFCRegressor,
    MixCOBRARegressor,
    SuperLearner,
)
from kfc_dask.arrays.sampling import draw_seed
from kfc_dask.auto.settings import EFFORTS
from kfc_dask.cli import options
from kfc_dask.cli.console import warn_if_long
from kfc_dask.cli.inspect import describe_model, show_model
from kfc_dask.components.objectives import OBJECTIVES
from kfc_dask.components.registry import look_up
from kfc_dask.estimators.auto import AutoCOBRA, AutoCOBRAClassifier, AutoCOBRARegressor
from kfc_dask.estimators.kernel_smoother import KernelSmoother
from kfc_dask.estimators.smoothing import SmoothingEstimator
from kfc_dask.fitting.data import FitData
from kfc_dask.fitting.targets import log_offset
from kfc_dask.io.store.checkpoints import check_checkpoint, saved_seed
from kfc_dask.io.store.locations import Location
from kfc_dask.io.store.models import check_destination, holds_model
from kfc_dask.io.store.writers import sole_writer
from kfc_dask.io.tables.discovery import refuse_overlap
from kfc_dask.io.tables.roles import QUANTITIES, Labelled, Target, find_roles
from kfc_dask.io.tables.selection import choose_features, find_columns, fit_input, reading_of
from kfc_dask.io.tables.sources import Table
from kfc_dask.schema.dense import Preprocessing
from kfc_dask.schema.names import match_columns
from kfc_dask.schema.schema import Schema

logger = logging.getLogger("kfc_dask")
_ESTIMATORS = {
    "auto": AutoCOBRARegressor,  # or the classifier, once the target is known
    "auto-regressor": AutoCOBRARegressor,
    "auto-classifier": AutoCOBRAClassifier,
    "gradient": GradientCOBRA,
    "mix": MixCOBRARegressor,
    "classifier": CombinedClassifier,
    "kfc-regressor": KFCRegressor,
    "kfc-classifier": KFCClassifier,
    "kernel-smoother": KernelSmoother,
    "super-learner": SuperLearner,
}
_LISTS = ("estimators", "divergences", "base_learners", "meta_learners")
# Beyond this many rows the calibration space streams through storage instead of memory.
_ROWS_HELD = 1_000_000
# What tuning a bandwidth costs, in plain sums over its pairs.
_TUNING_PASSES = 4


def _value(text: str) -> Any:
    """Read a Python literal, or the same without quotes, as in ``ridge,svr`` or ``true``."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        listed = "," in text and text[0] not in "[{"
        return _with_numbers(yaml.safe_load(f"[{text}]" if listed else text))


def _with_numbers(value: Any) -> Any:
    # YAML leaves 1e-3 and None as text.
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value


def _chosen_estimator(
    name: str | None, as_predictions: bool, settings: list[str], flags: dict[str, str]
) -> str:
    """The estimator's name. A setting that only one task has settles the task of ``auto``."""
    name = (name or ("gradient" if as_predictions else "auto")).lower()
    given = {setting.partition("=")[0].strip().lower() for setting in settings} | flags.keys()
    if name == "auto" and "class_weight" in given:
        return "auto-classifier"
    return "auto-regressor" if name == "auto" and given & {"objective", "exposure"} else name


def _set_auto_flags(model: Any, flags: dict[str, str], log_target: bool) -> None:
    for name in flags.keys() - model.get_params(deep=False).keys():
        owners = "estimators" if name == "effort" else "regressor"
        raise ValueError(f"--{name} is for the Auto {owners}, and this is {type(model).__name__}.")
    model.set_params(**flags)
    has_log_link = getattr(model, "objective", None) in ("poisson", "gamma", "tweedie")
    if log_target and (has_log_link or getattr(model, "exposure", None) is not None):
        raise ValueError(
            "--log-target goes with neither an exposure nor an objective that has a log link. "
            "Leave it out: --objective gamma, tweedie or poisson does its work."
        )
    if isinstance(model, AutoCOBRA):
        model.settings()  # a wrong one stops the command before it reads the table


def _configured(estimator: str, settings: list[str], seed: int) -> Any:
    model = look_up("estimator", _ESTIMATORS, estimator)(random_state=seed)
    if hasattr(model, "rescale"):
        model.rescale = True  # standardised columns are outside most divergences' domains
    for setting in settings:
        name, equals, text = map(str.strip, setting.partition("="))
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, got {setting!r}.")
        try:
            look_up("setting", model.get_params(deep=False), name)
        except ValueError as error:
            error.add_note(f"Those are the settings of --estimator {estimator}.")
            raise
        try:
            value = _value(text)
        except yaml.YAMLError:
            raise ValueError(f"Cannot read the value in --set {setting}.") from None
        listed = name in _LISTS and isinstance(value, str)
        model.set_params(**{name.lower(): [value] if listed else value})
    return model


def _for_the_target(regressor: Any, target: Target) -> Any:
    """The classifier for labels or just two whole numbers. Counts and grades are regressed."""
    name, kind = target.column.name, target.kind
    reason = f"holds {kind} values"
    classes = kind in ("category", "boolean")
    if kind == "number" and target.has_two_whole_values():
        reason, classes = "has just two values", True
    task, other = ("classification", "regressor") if classes else ("regression", "classifier")
    logger.info(f"The target {name!r} {reason}: {task}. Otherwise pass --estimator auto-{other}")
    if not classes:
        return regressor
    classifier = AutoCOBRAClassifier()
    shared = classifier.get_params(deep=False).keys() & regressor.get_params(deep=False).keys()
    return classifier.set_params(**{name: getattr(regressor, name) for name in shared})


def _check_task(model: Any, target: Target, log_target: bool, with_quantiles: bool) -> None:
    name, kind, classes = target.column.name, target.kind, is_classifier(model)
    if kind not in QUANTITIES and not (classes and kind == "category"):
        raise ValueError(
            f"The target {name!r} holds {kind} values, and a regressor needs numbers. For labels "
            f"pass --estimator classifier or auto-classifier, with --text {name!r}."
        )
    if log_target and classes:
        raise ValueError("--log-target is for regression, and this is a classifier.")
    if with_quantiles and (classes or not model.smooths()):
        raise ValueError("--with-quantiles is for a regressor that has calibration rows.")


def _declared_kinds(table: Table, model: Any, drop: list[str], text: list[str]) -> dict[str, str]:
    """The estimator's ``columns``, with what --drop and --text add."""
    given = getattr(model, "columns", None) or {}
    if not isinstance(given, dict):
        raise ValueError("--set columns takes kinds by name, as in 'columns={zip: category}'.")
    names = match_columns(map(str, given), table.names, "The table")
    kinds = dict(zip(names, given.values(), strict=True))
    kinds |= dict.fromkeys(find_columns(table, text), "category")
    return kinds | dict.fromkeys(find_columns(table, drop), "ignore")


def _exposure_column(table: Table, name: Any, target: str, declared: dict[str, str]) -> str:
    (name,) = match_columns([str(name)], table.names, "The table")
    if name == target or declared.get(name) in ("ignore", "category"):
        raise ValueError(f"The exposure {name!r} cannot also be the target, dropped or text.")
    return name


def _kinds_of_predictions(
    model: Any, kinds: dict[str, str | None], target: Target, time: str | None
) -> dict[str, str | None]:
    """Models predict what the target holds, and a time is no model's prediction."""
    are_labels = target.column.kind == "category" and model.response == "predict"
    names = [name for name, kind in kinds.items() if kind != "ignore" and name != time]
    return dict.fromkeys(names, "category" if are_labels else "number")


def _fitted_schema(
    model: Any,
    known: Labelled,
    kinds: dict[str, str | None],
    target: Target,
    seed: int,
    verbatim: bool,
) -> Schema:
    """The features' schema, which also remembers how the target was spelled."""
    columns = {name: kind for name, kind in kinds.items() if kind}
    if isinstance(model, AutoCOBRA):
        model.set_params(columns=columns or None)
    schema = Schema.fitted(
        known.X,
        columns=columns,
        ordered=getattr(model, "split", None) == "ordered",
        seed=seed,
        reading=target.reading,
        y=known.y,
        numbers=known.numbers,
        verbatim=verbatim,
    )
    return replace(schema, reading=schema.reading.completed([target.column]))


def _set_algorithm(model: Any, algorithm: str) -> None:
    if hasattr(model, "algorithm"):
        model.algorithm = algorithm
    elif isinstance(model, KFCRegressor) and model.combiner in (None, "gradientcobra"):
        model.combiner_params = (model.combiner_params or {}) | {"algorithm": algorithm}
    elif algorithm == "tree":
        raise ValueError(
            "--algorithm tree is for the COBRA and Auto estimators, and KFC's gradient combiner."
        )


def _warn_of_long_tuning(model: Any, rows: int, width: int) -> None:
    listed = getattr(model, "bandwidth_list", getattr(model, "alpha_list", None))
    tuned = (
        model.smooths()
        and getattr(model, "metric", "fixed") == "fixed"
        and (listed is None or np.size(listed) > 1)
    )
    if tuned and getattr(model, "algorithm", "exact") == "exact" and not is_classifier(model):
        rows = min(rows, model.max_calibration_rows or rows)
        pairs = rows * min(rows, model.max_validation_rows or rows)
        warn_if_long("Tuning", pairs, width, model, passes=_TUNING_PASSES)


def _fit(
    model: Any,
    data: FitData,
    preprocessing: Preprocessing,
    schema: Schema,
    split_ratio: float | None,
    scratch: str,
) -> None:
    split: dict[str, Any] = {} if split_ratio is None else {"split_ratio": split_ratio}
    if isinstance(model, KFCRegressor | KFCClassifier):
        model.set_params(**split).fit_data(data, preprocessing, schema)
        return
    given = data.as_predictions or isinstance(model, KernelSmoother)
    data = replace(data, as_predictions=given, **split)
    rows = len(data.X) if given else int(len(data.X) * (1 - data.split_ratio))
    if not isinstance(model, AutoCOBRA):
        _warn_of_long_tuning(model, rows, data.X.width if given else 6)
    store = model.store
    model.store = store or (scratch if len(data.X) > _ROWS_HELD else None)
    model.fit_data(data, preprocessing, schema)
    model.store = store


def _check_replaceable(where: Location, overwrite: bool) -> None:
    check_destination(where)
    if holds_model(where) and not overwrite:
        raise FileExistsError(
            f"{where} already holds a model. Pass --overwrite to replace it, with any rows that "
            "updates added, or choose another --model."
        )


def fit(
    setting: options.Setting,
    data: options.Data,
    model: Annotated[str, typer.Option(help="The directory to save the model in.")],
    target: Annotated[str, typer.Option(help="The column to predict.")] = "y",
    estimator: Annotated[
        str | None,
        typer.Option(
            help=f"{', '.join(_ESTIMATORS)}. By default auto, or gradient with --as-predictions."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a saved model.")] = False,
    as_predictions: Annotated[
        bool, typer.Option("--as-predictions", help="The features are models' predictions.")
    ] = False,
    split_ratio: Annotated[
        float | None, typer.Option(help="The share that trains the pool; 0.5.")
    ] = None,
    features: Annotated[list[str] | None, typer.Option(help="Use only these columns.")] = None,
    drop: Annotated[list[str] | None, typer.Option(help="Leave these columns out.")] = None,
    text: Annotated[list[str] | None, typer.Option(help="Take these as categories.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", help="An estimator's argument, as NAME=VALUE.")
    ] = None,
    algorithm: Annotated[
        Literal["exact", "tree", "auto"] | None,
        typer.Option(help="The tree is faster, within approx_tol."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default drawn, and saved.")] = None,
    as_json: options.Json = False,
    weight: options.Weight = None,
    groups: options.Groups = None,
    row_id: options.Id = None,
    time: options.Time = None,
    log_target: Annotated[
        bool,
        typer.Option("--log-target", help="Fit the logarithm; results keep the target's unit."),
    ] = False,
    with_quantiles: Annotated[
        bool,
        typer.Option("--with-quantiles", help="Tune quantiles now, and not in each later command."),
    ] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Keep finished stages beside the model, and go on from them."
        ),
    ] = False,
    objective: Annotated[
        str | None, typer.Option(help=f"What Auto minimises: auto, {', '.join(OBJECTIVES)}.")
    ] = None,
    exposure: Annotated[
        str | None, typer.Option(help="The column that multiplies Auto's mean.")
    ] = None,
    effort: Annotated[
        str | None, typer.Option(help=f"How much Auto tries: {', '.join(EFFORTS)}.")
    ] = None,
) -> None:
    """Fit a model on a table and save it."""
    where = Location.of(model)
    _check_replaceable(where, overwrite)
    refuse_overlap([model], data)
    given = {"objective": objective, "exposure": exposure, "effort": effort}
    auto_flags = {name: value for name, value in given.items() if value is not None}
    estimator = _chosen_estimator(estimator, as_predictions, settings or [], auto_flags)
    checkpoint = Location(f"{where}.checkpoint") if resume else None
    if checkpoint:
        check_checkpoint(checkpoint)
        refuse_overlap([checkpoint.url], data)
        seed = saved_seed(checkpoint) if seed is None else seed
    seed = draw_seed(random_state=None) if seed is None else seed
    ensemble = _configured(estimator, settings or [], seed)
    _set_auto_flags(ensemble, auto_flags, log_target)
    if isinstance(ensemble, KFCRegressor | KFCClassifier) and as_predictions:
        raise ValueError("KFC makes its own predictions: it cannot take --as-predictions.")
    if (auto := isinstance(ensemble, AutoCOBRA)) and (as_predictions or split_ratio is not None):
        raise ValueError(
            "Auto cross-fits its own pool: it takes no --as-predictions or --split-ratio. "
            "For those pass --estimator gradient."
        )
    if log_target and as_predictions:
        raise ValueError("--log-target needs a pool to fit: it cannot take --as-predictions.")
    if (time or row_id) and not isinstance(ensemble, SmoothingEstimator):
        raise ValueError("--time and --id are for the COBRA and Auto estimators.")
    if time:
        ensemble.set_params(split="ordered")
    if algorithm:
        _set_algorithm(ensemble, algorithm)
    if holds_model(where):
        logger.info("The model in %s will be replaced once the new one is whole", where)
    with setting.opened(data, [target]) as (table, working):
        (target,) = find_columns(table, [target])
        roles = find_roles(table, {"weight": weight, "groups": groups, "id": row_id, "time": time})
        declared = _declared_kinds(table, ensemble, drop or [], text or [])
        names = choose_features(table, target, find_columns(table, features or []), roles)
        if getattr(ensemble, "exposure", None) is not None:
            ensemble.exposure = _exposure_column(table, ensemble.exposure, target, declared)
            names = list(dict.fromkeys([*names, ensemble.exposure]))
        kinds = {name: declared.get(name) for name in names}
        spelled = [n for n in dict.fromkeys([target, *names, *roles.values()]) if n not in declared]
        reading = reading_of(table, spelled or [target], setting.reading(table))

        y = Target.inferred(table, target, reading, as_text=declared.get(target) == "category")
        if estimator == "auto":
            ensemble = _for_the_target(ensemble, y)
        _check_task(ensemble, y, log_target, with_quantiles)
        if as_predictions:
            kinds = _kinds_of_predictions(ensemble, kinds, y, roles.get("time"))
        whole = fit_input(table, kinds)
        known = Labelled.read(table, whole, y, is_classifier(ensemble), roles)

        schema = _fitted_schema(ensemble, known, kinds, y, seed, verbatim=as_predictions)
        preprocessing = Preprocessing(
            columns={column.name: column.kind for column in schema.columns},
            target=target,
            roles=roles,
            log_offset=log_offset(known.y) if log_target else None,
        )
        if not (as_predictions or auto):
            preprocessing = preprocessing.fitted(schema, known.X, seed)
        rows = FitData(
            known.X,
            known.y,
            as_predictions=as_predictions,
            checkpoint=checkpoint and checkpoint.url,
            total=len(whole),
            **known.arguments,
        )
        _fit(ensemble, rows, preprocessing, schema, split_ratio, (checkpoint or working).url)
        if with_quantiles:
            ensemble.fitted_model().distribution()
        with sole_writer(where, wait=True):
            _check_replaceable(where, overwrite)  # another fit may have finished meanwhile
            ensemble.save(model)
    if checkpoint:
        checkpoint.remove()
    result: dict[str, Any] = {
        "rows": len(known.X),
        "rows_without_target": len(whole) - len(known.X),
    }
    result |= describe_model(where)
    if auto:
        title = "summary_of_the_logarithm" if log_target else "summary"
        result[title] = ensemble.summary().reset_index()
    show_model(result, as_json)
