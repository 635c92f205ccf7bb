"""What all figures share: a canvas without pyplot's global state, and axis labels in the user's names."""

import io
import math
import textwrap
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jvtorch.analysis.parts import choose_prefix
from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import AnyCohort, AnyEncoding
from jvtorch.parameters.prefixes import split_prefix
from jvtorch.values.disclosure import LEAST_CELL

BLUE, ORANGE, GREY, INK = "#2166ac", "#c8551b", "#9aa3ab", "#222222"
SUBJECTS_PER_BAR = 15  # on average, in a histogram that is to be shared
PANEL_INCHES = (3.7, 2.9)
MARGIN_INCHES = {"left": 0.8, "right": 0.15, "bottom": 0.7, "top": 0.35}


class Picture(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
        return buffer.getvalue()


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = PANEL_INCHES, **margins: float
) -> tuple[Picture, list[Axes]]:
    """A grid of `count` axes. Margins are fixed, in inches, since automatic layout doubles the drawing time."""
    columns = min(columns, count)
    rows, margins = math.ceil(count / columns), MARGIN_INCHES | margins
    width, height = columns * size[0], rows * size[1]
    figure, axes = Picture((width, height)), []
    for index in range(count):
        row, column = divmod(index, columns)
        left, bottom = column * size[0] + margins["left"], (rows - row - 1) * size[1] + margins["bottom"]
        inner = size[0] - margins["left"] - margins["right"], size[1] - margins["bottom"] - margins["top"]
        axis = figure.add_axes((left / width, bottom / height, inner[0] / width, inner[1] / height))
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
    """Label an axis."""
    axis.set_xlabel(plain(x), fontsize=9)
    axis.set_ylabel(plain(y, 32), fontsize=9)
    axis.set_title(plain(title), fontsize=9, loc="left")


def histogram(axis: Axes, values: np.ndarray, bars: int, ends: tuple[float, float], individuals: bool) -> None:
    """Of a value per subject. Without `individuals` the bars are wider, and those of a few subjects are left out."""
    bars = bars if individuals else min(bars, max(1, len(values) // SUBJECTS_PER_BAR))
    counts, edges = np.histogram(values, bars, ends)
    axis.stairs(counts if individuals else counts * (counts >= LEAST_CELL), edges, fill=True, color=BLUE)


class Names:
    """Axis labels for one marker and one outcome, by default the first.

    `labels` gives columns, or any of the model's names, as the user wants them shown.
    """

    def __init__(
        self,
        whole: AnyEncoding,
        labels: Mapping[str, str] | None,
        marker: str | None = None,
        outcome: str | None = None,
    ) -> None:
        self.whole, self.labels = whole, dict(labels or {})
        self.marker_prefix = choose_prefix(whole.model.markers, marker, "marker")
        self.outcome_prefix = choose_prefix(whole.model.outcomes, outcome, "outcome")
        self.encoding = encoding = dict(zip(whole.model.markers, whole.markers, strict=True))[self.marker_prefix]
        self.of_outcome = dict(zip(whole.model.outcomes, whole.outcomes, strict=True)).get(
            self.outcome_prefix, encoding
        )
        self.marker = self.of(encoding.model.marker_response.text)
        words = (
            "transformed " if encoding.model.transform else "underlying " * (encoding.model.distribution == "ordinal")
        )
        self.modelled = words + self.marker
        self.time = self.of(encoding.time) if encoding.time else "no order without `time`"
        response, self.levels = self.of_outcome.model.outcome_response, self.of_outcome.outcome_levels
        self.outcome = self.of(self.outcome_prefix[:-1] or response.text) if response else ""
        self.family, is_event = self.of_outcome.model.family_type, len(self.levels) == 2
        is_named = self.outcome_prefix or (self.of_outcome.outcome and self.of_outcome.outcome.response)
        self._is_bare = bool(is_named) and self.levels == ("0", "1")
        self.event = self.group(1) if is_event else self.outcome

    def cohort(self, whole: AnyCohort) -> Cohort:
        """The marker's, with the outcome's observations."""
        marker = dict(zip(self.whole.model.markers, whole.markers, strict=True))[self.marker_prefix]
        outcome = dict(zip(self.whole.model.outcomes, whole.outcomes, strict=True)).get(self.outcome_prefix, marker)
        return replace(marker, observations=outcome.observations)

    def of(self, name: str) -> str:
        """A column's label."""
        return self.labels.get(name, name)

    def group(self, outcome: float) -> str:
        """The subjects with an outcome, as `Cohort.outcome` has it."""
        if self.of_outcome.outcome is None:
            return "all subjects"
        if math.isnan(outcome):
            return f"{self.outcome} unknown"
        if self._is_bare:
            return self.outcome if outcome else f"not {self.outcome}"
        levels = self.levels
        return f"{self.outcome} = {levels[int(outcome)] if levels else format(outcome, '.4g')}"

    def predictor(self, name: str) -> str:
        """A covariate's label, or a subject's own effect with its units."""
        prefix, own = split_prefix(name)
        if prefix in self.whole.model.markers and prefix != self.marker_prefix:
            return Names(self.whole, self.labels, prefix[:-1]).predictor(name)
        slopes = [column for column in self.encoding.random.names if column != "Intercept"]
        marker, spread = self.modelled, "scale" if self.encoding.model.distribution == "student_t" else "SD"
        meanings = {
            f"b{index}": f"b{index}: {marker} per unit of {self.of(each)}" for index, each in enumerate(slopes, 1)
        }
        for index, each in enumerate(self.encoding.own_variance.names if self.encoding.own_variance else [], 1):
            meanings[f"u{index}"] = f"u{index}: log variance per unit of {self.of(each)}"
        meanings |= {
            "b0": f"b0: intercept of {marker}",
            "level": f"level: mean of {marker}",
            "variance": f"variance of {marker}, in its units squared",
            "sd": f"{spread} of {marker}",
            "log_variance": f"log variance of {marker}",
        }
        return self.labels.get(name, meanings.get(own, name))
