"""Estimates and their intervals in rows, with the numbers beside them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jvtorch.report.style import BLUE, GREY, plain
from jvtorch.report.wording import with_interval


def forest_rows(
    axis: Axes, rows: Sequence[str], values: np.ndarray, is_ratio: bool, measure: str, colours: Sequence[str] = ()
) -> None:
    """`values` (rows, 3) are each estimate and its interval, the first at the top. A row of NaN reads as failed."""
    places, colours = np.arange(len(rows)), list(colours) or [BLUE] * len(rows)
    middle, low, high = (values.clip(1e-30, 1e30) if is_ratio else values).T
    axis.axvline(int(is_ratio), color=GREY, linewidth=0.8)
    axis.hlines(places, low, high, color=colours)
    axis.scatter(middle, places, c=colours, s=30, zorder=3)
    axis.set_yticks(places, [plain(row, 40) for row in rows])
    axis.set_ylim(len(rows) - 0.4, -0.6)
    numbers = axis.secondary_yaxis("right")
    numbers.set_yticks(places, ["failed" if np.isnan(row[0]) else with_interval(*row) for row in values], fontsize=8)
    numbers.tick_params(length=0)
    numbers.spines[:].set_visible(False)
    if is_ratio:
        axis.set_xscale("log")
        span = axis.get_xlim()[1] / axis.get_xlim()[0]
        steps = (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8) if span < 4 else (1, 2, 5) if span < 300 else (1,)
        axis.xaxis.set_major_locator(LogLocator(subs=steps, numticks=9))
        axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.xaxis.set_minor_formatter(NullFormatter())
    axis.set_xlabel(plain(f"{measure}, with its 95% interval", 50), fontsize=9)
