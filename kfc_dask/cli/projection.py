"""A word before a long exact sum."""

import time
from typing import Any

import numpy as np

from kfc_dask.arrays.plan import Workers
from kfc_dask.arrays.progress import duration
from kfc_dask.cli.console import err
from kfc_dask.components.distances import resolve_distance
from kfc_dask.components.kernels import resolve_kernel
from kfc_dask.components.weighting import Weighting

_LONG_SECONDS = 60.0
_ADVICE = {
    True: "A model fitted with --algorithm tree is often 10 to 100 times faster.",
    False: "--algorithm tree, for the COBRA estimators, is often 10 to 100 times faster.",
}


def warn_if_long(
    what: str, pairs: float, width: int, model: Any, passes: int = 1, advice: str | None = None
) -> None:
    """Project from this machine's speed on a small block; base estimators come on top."""
    weighting = Weighting(resolve_distance("euclidean"), resolve_kernel("rbf"))
    points = np.random.default_rng(0).random((4096, width))
    weighting.sums(points[:1], points, points[:, :1])
    started = time.perf_counter()
    weighting.sums(points[:512], points, np.ones((4096, 2)))
    seconds = (
        passes * pairs * (time.perf_counter() - started) / (512 * 4096) / Workers.current().cores
    )
    if seconds > _LONG_SECONDS:
        algorithm = getattr(getattr(model, "cstep_", model), "algorithm", None)
        if advice is None:
            advice = "" if algorithm in ("tree", "auto") else _ADVICE[algorithm is not None]
        err.print(
            f"{what} sums over {pairs:.1e} pairs exactly: about {duration(seconds)}. {advice}"
        )
