"""Polars, Arrow, xarray and Dask tables."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from conftest import noisy_predictions

from kfc_dask import GradientCOBRA, KFCRegressor, SuperLearner

P, y = noisy_predictions(6000, 3)
FRAME = pd.DataFrame(P, columns=list("abc"))
NAMED = {
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "xarray": xr.DataArray,
    "chunked xarray": lambda frame: xr.DataArray(frame).chunk(dim_0=2500, dim_1=2),
}


def fitted(X=FRAME, targets=y):
    return GradientCOBRA(["ridge"], bandwidth_list=[9], random_state=0).fit(X, targets)


@pytest.mark.parametrize("form", NAMED)
def test_named_columns_are_checked_by_name(form):
    model = fitted(
        NAMED[form](FRAME), pl.Series(y) if form == "polars" else xr.DataArray(y).chunk()
    )
    assert model.feature_names_in_.tolist() == list("abc")
    np.testing.assert_allclose(model.predict(NAMED[form](FRAME)), fitted().predict(FRAME))
    with pytest.raises(ValueError, match="same order"):
        model.predict(NAMED[form](FRAME[list("cba")]))


def test_a_chunked_data_array_without_names():
    model = fitted(P)
    np.testing.assert_allclose(
        model.predict(xr.DataArray(P).chunk(1000)).compute(), model.predict(P)
    )


def test_tables_that_need_a_step_first_say_which():
    with pytest.raises(TypeError, match=r"LazyFrame: call its collect\(\)"):
        fitted(pl.from_pandas(FRAME).lazy())
    with pytest.raises(TypeError, match="Dataset: call its to_dataarray"):
        fitted(FRAME.to_xarray())


@pytest.mark.parametrize(
    "model",
    [GradientCOBRA(["ridge"], query_chunk=700), KFCRegressor(), SuperLearner(["ridge"], n_fold=2)],
    ids=repr,
)
def test_predictions_join_their_dask_dataframe(model):
    model.fit(FRAME, y)
    table = dd.from_pandas(FRAME.assign(row=range(6000)), npartitions=4)
    table = table[(table["row"] < 1400) | (table["row"] >= 3000)][list("abc")]  # one goes empty
    joined = table.assign(prediction=model.predict(table)).compute()
    np.testing.assert_allclose(joined["prediction"], model.predict(joined[list("abc")]))
    assert len(joined) == 4400
