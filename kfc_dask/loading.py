"""Opening what was stored: models and outputs."""

import os
from collections.abc import Iterable
from typing import Any

import dask.array as da

from kfc_dask.blocked.forest import Forest
from kfc_dask.blocked.inputs import from_zarr
from kfc_dask.blocked.intervals import Conformal, Spread
from kfc_dask.cobra import CombinedClassifier, GradientCOBRA, MixCOBRARegressor
from kfc_dask.cobra.spaces import Embedding, LabelSpace, Space
from kfc_dask.components.aggregators import ResidualMean, WeightedMean, WeightedVote
from kfc_dask.components.distances import Distance
from kfc_dask.components.divergences import Divergence
from kfc_dask.components.kernels import Kernel
from kfc_dask.components.losses import Loss
from kfc_dask.components.optimizers import Optimizer
from kfc_dask.kfc import KFCClassifier, KFCProcedure, KFCRegressor, combiners
from kfc_dask.kfc.fstep import FStep
from kfc_dask.kfc.kstep import KStep
from kfc_dask.store.arrays import open_array
from kfc_dask.store.locations import Location
from kfc_dask.store.models import load_model
from kfc_dask.store.outputs import describe_output
from kfc_dask.tables.preprocessing import Preprocessing

# Their names and attributes are part of the storage format.
_CLASSES = [
    *(CombinedClassifier, GradientCOBRA, MixCOBRARegressor),
    *(KFCClassifier, KFCProcedure, KFCRegressor, KStep, FStep, Divergence),
    *(combiners.Mean, combiners.LeastSquares, combiners.MajorityVote),
    *(combiners.StackedRegression, combiners.StackedClassification),
    *(Conformal, Spread, ResidualMean),
    *(Forest, Embedding, LabelSpace, Space, Preprocessing),
    *(Distance, Kernel, Loss, Optimizer, WeightedMean, WeightedVote),
]


def load(path: str | os.PathLike[str], trusted: Iterable[Any] = ()) -> Any:
    """Open a model that ``save`` wrote. Its calibration rows stay in storage until they are used.

    Load only models whose source you trust: a crafted file can misuse even the known types.

    Parameters
    ----------
    path : str or path-like
        A directory or an fsspec URL that every worker can reach.
    trusted : list of str or type, optional
        Types and functions beyond scikit-learn's that the model may hold. The error for a missing
        one lists them.

    Returns
    -------
    estimator
    """
    return load_model(Location.of(path), {kind.__name__: kind for kind in _CLASSES}, trusted or ())


def open_predictions(path: str | os.PathLike[str]) -> da.Array:
    """Open an output of ``predict_to_zarr``, refusing one that is not finished.

    Parameters
    ----------
    path : str or path-like
        A directory or an fsspec URL.

    Returns
    -------
    dask.array.Array
    """
    where = Location.of(path)
    found = describe_output(where)
    if not found["complete"]:
        raise ValueError(
            f"The output {where} is unfinished: {found['chunks_written']:,} of {found['chunks']:,} "
            "chunks are written. Run the job again with resume=True (--resume)."
        )
    return from_zarr(open_array(where)).to_dask("predictions")
