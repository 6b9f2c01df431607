"""Real tables that come with packages, as standardised features and a target.

Diamonds, Texas housing and fuel economy are ggplot2's, by way of plotnine. Diabetes (Efron et al.)
and breast cancer (Wolberg et al.) come with scikit-learn.
"""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.preprocessing import scale

from kfc_dask.flights import load_flights


def from_csv(path, target, drop=()):
    frame = pd.read_csv(path).drop(columns=list(drop)).dropna()
    return scale(pd.get_dummies(frame.drop(columns=target)).astype(float)), frame[target].to_numpy()


def _plotnine(name, target, *drop):
    return from_csv(Path(find_spec("plotnine").origin).parent / f"data/{name}.csv", target, drop)


def _standardised(load):
    X, y = load(return_X_y=True)
    return scale(X), y


REGRESSION = {
    "flights": load_flights,
    "diamonds": lambda: _plotnine("diamonds", "price"),
    "Texas housing": lambda: _plotnine("txhousing", "median", "volume", "date"),
    "diabetes": lambda: _standardised(load_diabetes),
    "fuel economy": lambda: _plotnine("mpg", "hwy", "cty", "model"),
}
CLASSIFICATION = {
    "breast cancer": lambda: _standardised(load_breast_cancer),
    "diamond cut": lambda: _plotnine("diamonds", "cut"),
}
