"""Simulated patients with ten visits each: without groups, intervals fail for new patients."""

import sys

import numpy as np
from sklearn.datasets import make_friedman1

from kfc_dask import GradientCOBRA, format_score

rows = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
rng, patient = np.random.default_rng(0), np.arange(rows) // 10
X, y = make_friedman1(rows // 10 + 1, n_features=5, noise=2.0, random_state=0)
X, y = X[patient] + rng.normal(0, 0.002, (rows, 5)), y[patient] + rng.normal(0, 0.1, rows)
new, truth = make_friedman1(5000, n_features=5, noise=2.0, random_state=1)

model = GradientCOBRA(["ridge", "k_neighbors_regressor"], cross_fit=5, random_state=0)
for name, groups in {"without groups": None, "with groups": patient}.items():
    found = model.fit(X, y, groups=groups).predict_frame(new, interval=0.9)
    rmse = np.sqrt(np.mean((found["prediction"] - truth) ** 2))
    covered = np.mean((found["lower"] <= truth) & (truth <= found["upper"]))
    print(f"{name}: test RMSE {format_score(rmse)}, 90% intervals cover {covered:.1%}")
