"""How many rows each base estimator is fitted on."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from sklearn.frozen import FrozenEstimator

from kfc_dask.pool.specs import by_name, last_step

_OTHER_ROWS, _OTHER_BYTES = 1_000_000, 128_000_000


def _slow_kinds() -> list[tuple[tuple[type, ...], int]]:
    from sklearn import ensemble, neighbors, svm  # slow to import, and no prediction needs them

    return [
        ((svm.SVR, svm.SVC, svm.NuSVR, svm.NuSVC), 5_000),
        ((ensemble.RandomForestRegressor, ensemble.RandomForestClassifier), 10_000),
        ((ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier), 10_000),
        ((neighbors.KNeighborsRegressor, neighbors.KNeighborsClassifier), 50_000),
        ((neighbors.RadiusNeighborsRegressor, neighbors.RadiusNeighborsClassifier), 50_000),
    ]


def row_budget(estimator: Any, budget: Any, rows: int, width: int) -> int:
    """The rows, of those there are, that one estimator gets."""
    if isinstance(estimator, FrozenEstimator):
        return 0
    if budget is None:
        return rows
    if isinstance(budget, Integral) and int(budget) >= 1:
        return min(int(budget), rows)
    if not (isinstance(budget, str) and budget == "auto"):
        raise ValueError(
            "max_train_rows must be 'auto', None, a positive integer or a dict of those by "
            f"estimator name, got {budget!r}."
        )
    limits = [limit for kinds, limit in _slow_kinds() if isinstance(last_step(estimator), kinds)]
    return min(rows, *limits or [_OTHER_ROWS, max(_OTHER_BYTES // (8 * width), 1)])


def settings_by_name(estimators: Mapping[str, Any], given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(estimators, given)
    return dict.fromkeys(estimators, "auto") | by_name("max_train_rows", given, list(estimators))


def row_budgets(estimators: Mapping[str, Any], given: Any, rows: int, width: int) -> dict[str, int]:
    given = settings_by_name(estimators, given)
    return {name: row_budget(each, given[name], rows, width) for name, each in estimators.items()}
