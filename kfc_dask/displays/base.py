"""What the displays share."""

import textwrap
from collections.abc import Iterable
from typing import Any, Self

ACCENT, PLAIN = "#c8501e", "#4a6f94"
_LINE, _INCHES_A_LINE = 28, 0.19


def pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("Pictures need matplotlib: install kfc_dask's plot extra.") from None
    return plt


def label_rows(ax: Any, names: Iterable[Any]) -> None:
    """Name the bars from the top down. Long names are wrapped, so that the bars keep their room."""
    lines = (textwrap.wrap(str(name), _LINE, max_lines=2, placeholder="…") for name in names)
    labels = ["\n".join(each) for each in lines]
    ax.set_yticks(range(len(labels)), labels, parse_math=False)  # a name may have dollar signs
    ax.invert_yaxis()
    height = _INCHES_A_LINE * len(labels) * max(each.count("\n") + 1 for each in labels) + 1
    figure = ax.get_figure(root=True)
    figure.set_figheight(max(figure.get_figheight(), height))


class Display:
    def _draw(self, ax: Any) -> None:
        raise NotImplementedError

    def plot(self, ax: Any = None) -> Self:
        """Draw on ``ax`` or a new figure, kept as ``ax_`` and ``figure_``."""
        self.ax_ = ax or pyplot().subplots(layout="constrained")[1]
        self.figure_ = self.ax_.figure
        self._draw(self.ax_)
        return self
