"""A simulated weather ensemble on a (time, station, member) grid, with absent members."""

import sys

import numpy as np
import pandas as pd
import xarray as xr

from kfc_dask import GradientCOBRA, format_score

rows = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000
rng, days, members = np.random.default_rng(0), rows // 25, ["north", "south", "coarse", "fine"]
coords = {"time": pd.date_range("2020-01-01", periods=days), "station": np.arange(25)}
observed = xr.DataArray(rng.normal(10, 6, (days, 25)), coords)
errors = rng.normal([1, -2, 0, 0], [1.5, 1.5, 4, 1], (days, 25, 4))
errors[rng.random(errors.shape) < 0.1] = np.nan
forecasts = (observed + xr.DataArray(errors, coords | {"member": members})).chunk(time=500)
past, future = slice(days * 4 // 5), slice(days * 4 // 5, None)

model = GradientCOBRA(aggregator="residual_mean", missing="impute", split="ordered", random_state=0)
model.fit(forecasts[past], observed[past], groups=observed.time[past], as_predictions=True)
result = model.predict_dataset(forecasts[future], "member", interval=0.9)  # lazy; try to_zarr
print(result)

guesses = {"the members' mean": forecasts[future].mean("member"), "ours": result["prediction"]}
for name, guess in guesses.items():
    print(f"{name}: test RMSE {format_score(float(((guess - observed) ** 2).mean() ** 0.5))}")
