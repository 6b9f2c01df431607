"""New York's flights in time order: fit once, then predict each day and take its rows in."""

import sys

import numpy as np

from kfc_dask import AutoCOBRARegressor, format_score
from kfc_dask.flights import raw_flights

rows = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
X, y = raw_flights()
X = X[X["month"].between(4, 7)].sample(rows, random_state=0).sort_values(["month", "day"])
y, day, past = y[X.index], 100 * X["month"] + X["day"], X["month"] < 7

# With the days as groups, the model is tuned for a day that it knows nothing of yet.
model = AutoCOBRARegressor(split="ordered", random_state=0)
model.fit(X[past], y[past], groups=day[past])
print(model.neighborhoods_)  # the keys and times by which new rows will count
alone, daily = model.predict(X[~past]), []
for _, today in X[~past].groupby(day):
    daily.extend(model.predict(today))
    model.update(today, y[today.index])

for name, guess in {"left alone": alone, "updated daily": daily}.items():
    print(f"{name}: July's RMSE {format_score(np.sqrt(np.mean((guess - y[~past]) ** 2)))}")
