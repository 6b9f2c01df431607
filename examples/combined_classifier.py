"""Combine classifiers by their hard labels, and by their probabilities."""

import sys

import numpy as np
from sklearn.datasets import make_classification
from sklearn.metrics import brier_score_loss

from kfc_dask import CombinedClassifier, format_score

rows = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
X, codes = make_classification(rows, n_informative=6, n_classes=3, random_state=0)
y, cut = np.array(["high", "low", "middle"])[codes], int(0.8 * rows)

for response in ("predict", "predict_proba"):
    model = CombinedClassifier(response=response, random_state=0).fit(X[:cut], y[:cut])
    brier = brier_score_loss(y[cut:], model.predict_proba(X[cut:]))
    accuracy = model.score(X[cut:], y[cut:])
    print(f"{response}: accuracy {format_score(accuracy)}, Brier score {format_score(brier)}")
