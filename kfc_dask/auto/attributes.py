"""The fitted attributes that the Auto estimators show of their model."""

from typing import Any

import numpy as np
import pandas as pd

from kfc_dask.auto.model import AutoModel
from kfc_dask.components.aggregators import LocalCorrection
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.losses import Loss


def _largest_gain_as_metric(model: AutoModel, neighborhoods: pd.DataFrame) -> pd.DataFrame:
    """A key is a column along which any difference is infinitely far."""
    scales = pd.DataFrame(0.0, [0], [feature.name for feature in model.features])
    for _, best in neighborhoods.nlargest(1, "gain").iterrows():
        scales[list(best["key"])] = np.inf
        if pd.notna(best["axis"]) and best["axis"] in scales:
            scales[best["axis"]] = 1 / best["width"]
    return scales


def shown_attributes(model: AutoModel) -> dict[str, Any]:
    """Those of a kernel smoother are as for one with no metric; a learned one overrules them."""
    assert model.pool is not None
    neighborhoods = model.neighborhoods()
    rows = model.held_out.gather()
    shown = {
        "neighborhoods_": neighborhoods,
        "objective_": model.combiner.objective,
        "stack_": model.combiner.stack,
        "estimators_": list(model.pool.members.values()),
        "train_rows_": model.pool.train_rows,
        "metric_": _largest_gain_as_metric(model, neighborhoods),
        "metric_kind_": "keyed" if len(neighborhoods) else "none",
        "algorithm_": "exact",
        "algorithm_reason_": "there is no learned metric to sum under",
        "approximation_error_": 0.0,
        "approximation_max_error_": 0.0,
        "as_predictions_": False,
        "aggregator_": LocalCorrection(gain=0.0),
        "bandwidth_": 1.0,
        "distance_": resolve_distance("euclidean", None),
        "kernel_": resolve_kernel("rbf", None),
        "dtype_": "float64",
        "loss_": Loss("mse"),
        "n_iter_": 1,
        "store_path_": model.store_path,
    }
    score = np.nan
    if model.classes is None:
        shown["global_mean_"] = model.combiner.level.mean_target
    else:
        assert model.class_codes is not None
        totals = np.bincount(rows.target.astype(np.intp), rows.weight, len(model.classes))
        shown |= {
            "classes_": model.classes,
            "global_majority_class_": model.class_codes[totals.argmax()],
        }
    known = rows if model.classes is None else rows[rows.target < rows.base.shape[1]]
    if len(known):
        errors = (model.combiner.objective.observed(known.target) - known.base) ** 2
        score = float(np.average(errors.sum(axis=1), weights=known.weight))
    history = pd.DataFrame({"bandwidth": [1.0], "score": [score]})
    outputs = {"method": "metric", "score": score, "evaluations": 1, "history": history}
    return shown | {"optimization_outputs_": outputs | {"bandwidth": 1.0}}
