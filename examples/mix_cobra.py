"""MixCOBRA lets the inputs speak where the base models have missed something."""

import sys

from sklearn.datasets import make_friedman1
from sklearn.metrics import root_mean_squared_error

from kfc_dask import GradientCOBRA, MixCOBRARegressor, format_score

rows = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
X, y = make_friedman1(rows, n_features=5, noise=1.0, random_state=0)
cut, linear_pool = int(0.8 * rows), ["ridge", "huber_regressor"]

for kind in (GradientCOBRA, MixCOBRARegressor):
    model = kind(linear_pool, random_state=0).fit(X[:cut], y[:cut])
    rmse = root_mean_squared_error(y[cut:], model.predict(X[cut:]))
    print(f"{kind.__name__}: test RMSE {format_score(rmse)}")
print(f"alpha {model.alpha_:.3g}, beta {model.beta_:.3g}")
