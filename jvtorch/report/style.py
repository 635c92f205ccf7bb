"""What all figures share: a canvas without pyplot's global state, and its labels."""

import io
import math
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jvtorch.values.disclosure import LEAST_CELL

BLUE, ORANGE, GREY, INK = "#2166ac", "#c8551b", "#9aa3ab", "#222222"
SUBJECTS_PER_BAR = 15  # on average, in a histogram that is to be shared
LETTERS_PER_INCH, MOST_LETTERS = 14, 42
PANEL_INCHES = (3.7, 2.9)
MARGIN_INCHES = {"left": 0.7, "right": 0.1, "bottom": 0.4, "top": 0.35}  # of panels that are not laid out


class Picture(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
        return buffer.getvalue()


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = PANEL_INCHES, laid_out: bool = True
) -> tuple[Picture, list[Axes]]:
    """A grid of `count` axes. Laying them out keeps labels whole, and doubles the drawing time."""
    columns = min(columns, count)
    rows, (left, right, bottom, top) = math.ceil(count / columns), MARGIN_INCHES.values()
    width, height = columns * size[0], rows * size[1]
    figure, axes = Picture((width, height), layout="constrained" if laid_out else None), []
    gaps = {"wspace": (left + right) / (size[0] - left - right), "hspace": (bottom + top) / (size[1] - bottom - top)}
    margins = {"left": left / width, "right": 1 - right / width, "bottom": bottom / height, "top": 1 - top / height}
    grid = figure.add_gridspec(rows, columns, **{} if laid_out else gaps | margins)
    for index in range(count):
        axis = figure.add_subplot(grid[divmod(index, columns)])
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=8)
        axis.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.append(axis)
    return figure, axes


def plain(text: object, width: int = 46) -> str:
    """Text wrapped for a label, with dollar signs kept from starting mathematics."""
    return textwrap.fill(str(text), width).replace("$", r"\$")


def name_axes(axis: Axes, x: str = "", y: str = "", title: str = "") -> None:
    """Label an axis, in lines that fit its panel."""
    rows, columns, *_ = axis.get_subplotspec().get_geometry()  # type: ignore[union-attr]
    width, height = np.divide(axis.figure.bbox.size, (columns, rows)) / axis.figure.dpi
    across = min(MOST_LETTERS, int(LETTERS_PER_INCH * (width - 0.9)))
    axis.set_xlabel(plain(x, across), fontsize=9)
    axis.set_ylabel(plain(y, int(LETTERS_PER_INCH * (height - 0.8))), fontsize=9)
    axis.set_title(plain(title, across), fontsize=9, loc="left")


def histogram(axis: Axes, values: np.ndarray, bars: int, ends: tuple[float, float], individuals: bool) -> None:
    """Of a value per subject. Without `individuals` the bars are wider, and those of a few subjects are left out."""
    bars = bars if individuals else min(bars, max(1, len(values) // SUBJECTS_PER_BAR))
    counts, edges = np.histogram(values, bars, ends)
    axis.stairs(counts if individuals else counts * (counts >= LEAST_CELL), edges, fill=True, color=BLUE)
