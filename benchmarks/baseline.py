"""The rival of the Auto estimators: gradient boosting, bagged over four folds."""

import lightgbm
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold, StratifiedKFold

_MOST_CATEGORIES = 1000


def as_numbers(table):
    """Dates as days, text one-hot, gaps as the median. Text with over 1,000 values is left out."""
    table = table.copy()
    for name in table.select_dtypes("str"):
        if table[name].dropna().str.match(r"\d{4}-\d\d-\d\d").all():
            moments = pd.to_datetime(table[name], utc=True)
            table[name] = (moments - moments.min()).dt.total_seconds() / 86_400
        elif table[name].nunique() > _MOST_CATEGORIES:
            del table[name]
    table = pd.get_dummies(table, dtype=float)
    return table.fillna(table.median()).to_numpy(float)


def _lightgbm(X, y, X_stop, y_stop, classes):
    kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
    model = kind(n_estimators=3000, learning_rate=0.05, num_leaves=63, random_state=0, verbose=-1)
    model.set_params(subsample=0.8, subsample_freq=1, colsample_bytree=0.8)
    stopping = lightgbm.early_stopping(50, verbose=False)
    return model.fit(X, y, eval_set=[(X_stop, y_stop)], callbacks=[stopping])


def scikit_learn(X, y, X_stop, y_stop, classes):
    """Its booster at the same settings, for regression."""
    model = HistGradientBoostingRegressor(
        learning_rate=0.05, max_iter=3000, max_leaf_nodes=63, max_features=0.8, random_state=0
    )
    model.set_params(early_stopping=True, n_iter_no_change=50, tol=0)
    return model.fit(X, y, X_val=X_stop, y_val=y_stop)


def bagged(X, y, queries, classes=False, booster=_lightgbm):
    """The mean of four models on all cores, each stopped early on the fold that it leaves out."""
    folds = (StratifiedKFold if classes else KFold)(4, shuffle=True, random_state=0).split(X, y)
    models = (booster(X[train], y[train], X[rest], y[rest], classes) for train, rest in folds)
    return np.mean(
        [m.predict_proba(queries) if classes else m.predict(queries) for m in models], axis=0
    )


def latest_stopped(X, y, queries):
    """For rows in time order: the latest tenth finds the number of trees, then all rows train."""
    cut = len(y) * 9 // 10
    model = _lightgbm(X[:cut], y[:cut], X[cut:], y[cut:], False)
    return model.set_params(n_estimators=model.best_iteration_).fit(X, y).predict(queries)
