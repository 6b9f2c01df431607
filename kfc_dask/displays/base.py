"""What the displays share."""

from typing import Any, Self

ACCENT, PLAIN = "#c8501e", "#4a6f94"


def pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("Pictures need matplotlib: install kfc_dask's plot extra.") from None
    return plt


class Display:
    def _draw(self, ax: Any) -> None:
        raise NotImplementedError

    def plot(self, ax: Any = None) -> Self:
        """Draw on ``ax`` or a new figure, kept as ``ax_`` and ``figure_``."""
        self.ax_ = ax or pyplot().subplots(layout="constrained")[1]
        self.figure_ = self.ax_.figure
        self._draw(self.ax_)
        return self
