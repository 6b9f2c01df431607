"""Gradient boosting by LightGBM, stopped early and kept as its compressed trees."""

import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kfc_dask.state import stored

# Two thirds of LightGBM's model text is statistics that prediction does not read.
_UNUSED_LINES = re.compile(
    r"^(tree_sizes|split_gain|leaf_weight|leaf_count|internal_value|internal_weight|internal_count)=.*\n",
    re.MULTILINE,
)
# Past this many rows, longer steps cost hardly any accuracy.
_MANY_ROWS = 100_000


@stored("packed", "rounds", "classes", "centre", "spread")
@dataclass(frozen=True, eq=False)
class Booster:
    """``classes`` is 0 for regression, where the trees predict (y - centre) / spread."""

    packed: np.ndarray
    rounds: int
    classes: int
    centre: float
    spread: float

    @cached_property
    def _trees(self) -> Any:
        import lightgbm  # only the models that use it pay for the import

        return lightgbm.Booster(model_str=zlib.decompress(self.packed.tobytes()).decode())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_trees"}

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """One column of predictions, or the class probabilities."""
        answers = self._trees.predict(X, num_threads=1).reshape(len(X), -1)
        if self.classes == 2:
            return np.hstack([1 - answers, answers])
        return answers if self.classes else self.centre + self.spread * answers


def fit_booster(
    train: tuple[np.ndarray, np.ndarray],
    stop: tuple[np.ndarray, np.ndarray],
    classes: int,
    categorical: list[int],
    seed: int,
    threads: int,
) -> Booster:
    """Boost until the loss on the ``stop`` rows no longer falls."""
    import lightgbm

    (X, y), many = train, len(train[1]) > _MANY_ROWS
    # LightGBM keeps targets in single precision, which a large offset would swamp.
    centre, spread = (0.0, 1.0) if classes else (float(y.mean()), float(y.std()) or 1.0)
    task = {"objective": {0: "l2", 2: "binary"}.get(classes, "multiclass")}
    settings = task | {
        "num_class": classes if classes > 2 else 1,
        "learning_rate": 0.1 if many else 0.05,
        "num_leaves": 63,
        "min_data_in_leaf": min(max(len(y) // 10, 2), 20),
        "bagging_fraction": 0.8 if len(y) > 20 else 1.0,
        "bagging_freq": 1,
        "feature_fraction": 0.8,
        "lambda_l2": 1.0 if classes else 0.0,
        # One category against the rest: free subsets of many categories overfit.
        "max_cat_to_onehot": 2000,
        "seed": seed,
        "num_threads": threads,
        # Column by column, the sums do not depend on the number of threads.
        "deterministic": True,
        "force_col_wise": True,
        "verbose": -1,
    }
    rows = lightgbm.Dataset(
        X, (y - centre) / spread, categorical_feature=categorical, params=settings
    )
    held = rows.create_valid(stop[0], (stop[1] - centre) / spread)
    stopping = lightgbm.early_stopping(50, verbose=False)
    trees = lightgbm.train(settings, rows, 1500 if many else 3000, [held], callbacks=[stopping])
    packed = zlib.compress(_UNUSED_LINES.sub("", trees.model_to_string()).encode(), 1)
    return Booster(np.frombuffer(packed, np.uint8), trees.best_iteration, classes, centre, spread)
