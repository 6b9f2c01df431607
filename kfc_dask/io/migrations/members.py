"""The members of format 2's Auto estimators, which knew one loss and read one encoder's forms."""

import numpy as np

from kfc_dask.components.objectives import LogLoss, Objective, SquaredError
from kfc_dask.io.migrations.format_2 import State, migrates
from kfc_dask.pool.bagging import Bagged
from kfc_dask.pool.booster import Booster, TreeEncoding
from kfc_dask.pool.estimator_members import FrameEncoding
from kfc_dask.pool.network import Network


def _objective(classes: int) -> Objective:
    return LogLoss(classes) if classes else SquaredError()


@migrates("Booster")
def _booster(old: State) -> Booster:
    return Booster(old["arrays"], _objective(old["classes"]), old["centre"], old["spread"])


@migrates("Network")
def _network(old: State) -> Network:
    weights, sizes = old["weights"], list(old["sizes"])
    if old["classes"] == 2:  # it had an output for each, and their difference is the log-odds
        earlier, last = np.split(weights.astype(np.float64), [-2 * (sizes[-2] + 1)])
        weights, sizes[-1] = np.append(earlier, np.diff(last.reshape(-1, 2))), 1
    return Network(weights, sizes, _objective(old["classes"]), old["centre"], old["spread"])


@migrates("Bagged")
def _bagged(old: State) -> Bagged:
    sizes = old["coder"].sizes
    columns, limits = np.arange(len(sizes)), np.where(sizes > 0, sizes - 1, np.inf)
    encodings = {
        "dense": old["coder"],
        "coded": TreeEncoding(columns, limits, np.zeros(len(sizes), bool)),
        "frame": FrameEncoding(columns, sizes),
    }
    return Bagged(old["models"], encodings[old["form"]], old["classes_"], old.get("ordered", False))
