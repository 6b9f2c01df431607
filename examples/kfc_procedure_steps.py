"""KFC on data whose clusters each follow their own linear law, step by step."""

import sys

import numpy as np
from sklearn.datasets import make_blobs
from sklearn.linear_model import LinearRegression

from kfc_dask import KFCRegressor, format_score

rows = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
X, cluster = make_blobs(rows, n_features=5, centers=3, random_state=0)
rng = np.random.default_rng(0)
y, cut = (X * rng.normal(size=(3, 5))[cluster]).sum(axis=1) + rng.normal(0, 0.3, rows), rows // 5

model = KFCRegressor(["euclidean", "gkl", "is"], rescale=True, random_state=0).fit(X[cut:], y[cut:])
clusters = model.kstep_.predict(X[:cut])
P = model.fstep_.predict(X[:cut], clusters)
guesses = {
    "one linear model": LinearRegression().fit(X[cut:], y[cut:]).predict(X[:cut]),
    **dict(zip(clusters, P.T, strict=True)),
    "combined": model.cstep_.predict(P),
}
for name, guess in guesses.items():
    print(f"{name}: test RMSE {format_score(np.sqrt(np.mean((guess - y[:cut]) ** 2)))}")
