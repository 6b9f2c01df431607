"""Classes and labels that an update brings, and that the fit did not know."""

from dataclasses import replace

import numpy as np

from kfc_dask.arrays.inputs import from_memory
from kfc_dask.arrays.labels import MOST_CLASSES, distinct_labels, encode, find_classes
from kfc_dask.arrays.rows import Rows
from kfc_dask.engines.patterns import PatternEngine
from kfc_dask.model.calibration import Recoding
from kfc_dask.model.embedding import LabelSpace
from kfc_dask.model.model import Model


def with_classes_of(model: Model, y: Rows) -> Model:
    """The model with every class of ``y``. Its stored rows keep their codes, and are read anew."""
    if model.classes is None:
        return model
    labels = distinct_labels(y, "y")
    if (encode(labels, model.classes) >= 0).all():
        return model
    classes = find_classes([from_memory(labels), from_memory(model.classes)])
    recoding, smoother = (
        Recoding(encode(model.classes, classes).astype(np.intp), len(classes)),
        model.smoother,
    )
    engine, embedding = smoother.engine, smoother.embedding
    smoother = replace(
        smoother,
        embedding=replace(embedding, recoding=recoding.after(embedding.recoding)),
        calibration=smoother.calibration.recoded(recoding),
        aggregator=smoother.aggregator.for_classes(len(classes)),
        engine=PatternEngine(recoding.records(engine.patterns))
        if isinstance(engine, PatternEngine)
        else engine.exact(),  # a tree's rows have the old codes
    )
    return replace(model, classes=classes, combiner=smoother)


def with_labels_of(model: Model, P: Rows) -> Model:
    """New labels among given predictions get codes after the known ones, which so keep theirs."""
    space = model.space
    if model.pool or not isinstance(space, LabelSpace) or space.known is None:
        return model
    assert model.classes is not None
    found = {*distinct_labels(P, "X").tolist(), *model.classes.tolist()}
    known = [*space.known, *sorted(found - set(space.known), key=str)]
    if len(known) > 2 * MOST_CLASSES:
        raise ValueError(f"X and y have more than {2 * MOST_CLASSES:,} labels, which is the limit.")
    space, smoother = replace(space, known=np.array(known, object)), model.smoother
    embedding = replace(smoother.embedding, predictions=space)
    return replace(model, space=space, combiner=replace(smoother, embedding=embedding))
