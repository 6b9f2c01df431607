"""The two column encoders of formats 1 and 2, as a schema and a dense encoding.

Both were parts of a model, and a schema belongs to the estimator. So a conversion leaves its schema
on the object that it returns, and ``attach_schema`` moves it once the estimator is whole.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kfc_dask.io.migrations.format_2 import State, migrates
from kfc_dask.model.model import Model
from kfc_dask.schema.checking import Profile
from kfc_dask.schema.columns import DATE_PARTS, Column, Feature
from kfc_dask.schema.dense import DenseEncoding, Preprocessing
from kfc_dask.schema.names import UNKNOWN, Vocabulary, positional_names
from kfc_dask.schema.schema import Schema
from kfc_dask.schema.spelling import MICROSECONDS_A_DAY, Reading

_CARRIED = "former_schema"


def _carrying(value: Any, schema: Schema | None) -> Any:
    if schema:
        vars(value)[_CARRIED] = schema
    return value


def attach_schema(estimator: Any) -> Any:
    """Finish the conversion of an estimator of format 1 or 2."""
    for name in ("preprocessing_", "model_"):  # an Auto model's own schema comes last, and wins
        if name in vars(estimator) and (schema := vars(vars(estimator)[name]).pop(_CARRIED, None)):
            estimator.input_schema_ = schema
    return estimator


def _column(name: str, kind: str, categories: Any = ()) -> Column:
    """Dates were read in UTC, and a duration in a column of numbers as seconds."""
    if kind == "text":
        return Column(name, "category", vocabulary=Vocabulary.of(list(categories)))
    if kind == "date":
        return Column(name, kind, zone="UTC", parts=[0, 1, 2, 3])
    return Column(name, kind, in_seconds=True)


def _features(column: Column) -> list[Feature]:
    if column.kind == "category":
        count = len(column.vocabulary)
        return [Feature(column.name, column.name, "category", count, distinct=count, whole=True)]
    first = "time" if column.kind == "date" else "number"
    return [
        Feature(column.name + DATE_PARTS[part], column.name, "number" if part else first)
        for part in column.parts
    ]


def _schema(columns: list[Column], **more: Any) -> Schema:
    features = [feature for column in columns if column.used for feature in _features(column)]
    return Schema(columns, [Profile(c.kind) for c in columns], features, Reading(), **more)


# The Auto estimators' encoder.


@migrates("Column")
def _auto_column(old: State) -> Column:
    return _column(old["name"], old["kind"], old["categories"])


@migrates("TableCoder")
def _table_coder(old: State) -> DenseEncoding:
    columns, start, kept = [], 0, set(old["kept"].tolist())
    for column in old["columns"]:
        parts = [part for part in column.parts if start + part in kept]
        reason = None if parts else "is constant, or has no value that repeats"
        columns.append(replace(column, parts=parts, reason=reason))
        start += len(column.parts)
    names = [column.name for column in columns]
    schema = _schema(columns, named=names != positional_names(len(names)))
    owners = [column for column in columns for _ in column.parts]
    dense_names, profiles = [], dict(zip(names, schema.profiles, strict=True))
    for at, _, _, _, least, greatest in old["numbers"]:
        feature, owner = schema.features[int(at)], owners[int(at)]
        dense_names.append(feature.name)
        if feature.name == owner.name:
            unit = MICROSECONDS_A_DAY if owner.kind == "date" else 1
            profiles[owner.name] = Profile(owner.kind, low=least * unit, high=greatest * unit)
    for at, code in old["indicators"]:
        values = [*owners[int(at)].vocabulary.spellings.to_pylist(), "(other)"]
        value = "(missing)" if np.isnan(code) else values[int(code)]
        dense_names.append(f"{schema.features[int(at)].name} = {value}")
    indicators = np.hstack([old["indicators"], np.tile([0.0, 1.0], (len(old["indicators"]), 1))])
    encoding = DenseEncoding(dense_names, old["sizes"], old["numbers"], indicators)
    return _carrying(encoding, replace(schema, profiles=list(profiles.values())))


@migrates("Model")
def _model(old: State) -> Model:
    coder = old.pop("coder", None)
    return _carrying(Model(**old), coder and vars(coder).get(_CARRIED))


# The commands' encoder: scikit-learn's imputer, scaler and one-hot encoder.


def _scaled_numbers(pipeline: Any, places: list[int]) -> tuple[list[Any], list[Any]]:
    """Rows of ``DenseEncoding.numbers``, and of its indicators for missing values."""
    if not places:
        return [], []
    imputer, scaler = pipeline[0], pipeline[1]
    scales = list(zip(scaler.mean_, scaler.scale_, strict=True))
    numbers = [
        (at, median, *scale, -np.inf, np.inf)
        for at, median, scale in zip(places, imputer.statistics_, scales, strict=False)
    ]
    marked = zip(imputer.indicator_.features_, scales[len(places) :], strict=True)
    return numbers, [(places[i], np.nan, *scale) for i, scale in marked]


def _from_transformer(kinds: dict[str, str], transformer: Any) -> tuple[Schema, DenseEncoding]:
    steps, columns = transformer.named_transformers_, []
    common: dict[str, list[str]] = {}  # with "" for a missing value
    has_rare: dict[str, bool] = {}
    for name, kind in kinds.items():
        known: list[str] = []
        if kind == "text":
            encoder, at = steps["onehotencoder"], len(common)
            rare = encoder.infrequent_categories_[at]
            rare = [] if rare is None else rare.tolist()
            common[name] = sorted(set(encoder.categories_[at]) - set(rare))
            has_rare[name] = bool(rare)
            known = [value for value in common[name] + rare if value]
        columns.append(_column(name, kind, known))
    schema = _schema(columns)
    features = list(schema.features)
    places = [at for at, feature in enumerate(features) if feature.kind != "category"]
    numbers, indicators = _scaled_numbers(steps["pipeline"], places)
    names = [features[at].name for at in places]
    names += [f"{features[at].name} = (missing)" for at, *_ in indicators]
    sizes = np.zeros(len(features), np.int64)
    for at, feature in enumerate(schema.features):
        if feature.kind == "category":
            values = common[feature.name]
            with_missing = "" in values
            other = len([value for value in values if value])
            codes = [*[np.nan] * with_missing, *range(other + has_rare[feature.name])]
            indicators += [(at, code, 0, 1) for code in codes]
            labels = [value or "(missing)" for value in values] + ["(other)"] * has_rare[
                feature.name
            ]
            names += [f"{feature.name} = {label}" for label in labels]
            sizes[at] = other + 1
            # Without a column of its own, a missing value counted as an unknown category.
            features[at] = replace(feature, had_missing=with_missing, usual=float(UNKNOWN))
    encoding = DenseEncoding(
        names,
        sizes,
        np.array(numbers, np.float64).reshape(-1, 6),
        np.array(indicators, np.float64).reshape(-1, 4),
        squashed=False,
    )
    return replace(schema, features=features), encoding


@migrates("Preprocessing")
def _preprocessing(old: State) -> Preprocessing:
    kinds, schema, encoding = old["columns"], None, None
    if old.get("transformer") is not None:
        schema, encoding = _from_transformer(kinds, old["transformer"])
    elif not old.get("raw"):
        schema = _schema([_column(name, kind) for name, kind in kinds.items()], verbatim=True)
    kinds = {name: "category" if kind == "text" else kind for name, kind in kinds.items()}
    roles, log_offset = old.get("roles"), old.get("log_offset")
    return _carrying(Preprocessing(kinds, old["target"], encoding, roles, log_offset), schema)
