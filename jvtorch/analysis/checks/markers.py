"""What the checks measure of a marker."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.checks.table import PILES, TAILS
from jvtorch.analysis.least_squares import SubjectRegression
from jvtorch.analysis.occasions import NO_ORDER, Occasions, stand_in
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.values.disclosure import round_quantiles

OVERLAID, OVERLAY_BINS = 30, 40  # a marker with no more values than bins gets a bar for each
SHARES = "share of visits"
STRAYS = 0.1  # a floor is still one with this many values below it for each that is on it
IN_ORDER = ("serial correlation", "variance, last visit less first")
WITHIN = ("skew within subjects", "heavy tails within subjects", "correlation of level and variance")


class MarkerStatistics:
    """Summaries of a marker on the cohort's design. They use no draw of the parameters, so they are true tests."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort, mean: Tensor) -> None:
        self.regression, self.trend = SubjectRegression(blueprint, cohort), cohort.fixed @ mean
        self.spare = self.regression.freedom >= 2
        self.occasions = Occasions.of(cohort.tables, blueprint.encoding.time)
        later = self.occasions.later
        self.later = later[self.spare.numpy()[self.occasions.owner[later]]]
        self.lateness = np.zeros(len(self.occasions.owner))  # 1 at a subject's last time and -1 at its first
        self.lateness[self.later] += 1
        self.lateness[self.later - 1] -= 1
        self.notes = self._notes(blueprint.encoding)

    def _notes(self, encoding: Encoding) -> dict[str, str]:
        """Why the design rules a check out, and which column stands in for `time`."""
        notes, needed = {}, self.regression.design.shape[1] + 2
        if not (self.regression.freedom > 0).any():
            notes["median SD within subjects"] = f"needs subjects with {needed - 1} or more visits"
        if self.spare.sum() <= 2:
            notes |= dict.fromkeys(WITHIN + IN_ORDER, f"needs more subjects with {needed} or more visits")
        if encoding.time is None:
            return notes | dict.fromkeys(IN_ORDER, NO_ORDER)
        order = stand_in(encoding) if len(self.later) else f"needs visits at different values of {encoding.time}"
        return dict.fromkeys(IN_ORDER, order) | notes

    def shape(self, marker: Tensor) -> dict[str, float]:
        """Those of the posterior's checks."""
        regression, centred = self.regression, marker - self.trend
        residual = regression.solve(centred)[1]
        squares = regression.total(residual.square()) / regression.freedom
        # A constant subject has no shape, and rounding error must not give it one.
        varies = self.spare & (squares > 1e-14 * centred.var())
        standard = (residual * squares.rsqrt()[regression.owner]).where(varies[regression.owner], 0)
        visits, standard_square = varies[regression.owner].sum(), standard.square()
        counts = np.unique(marker.numpy(), return_counts=True)[1]
        tails = np.quantile(marker.numpy(), [0.002, 0.03, 0.25, 0.75, 0.97, 0.998])
        by_time, square_by_time = (self.occasions.mean(each.numpy()) for each in (standard, standard_square))
        centred = (centred - centred.mean()) / centred.std()
        levels = regression.total(centred) / regression.counts
        with np.errstate(all="ignore"):
            return {
                "skew overall": float((centred.square() * centred).mean()),
                "skew within subjects": float((standard_square * standard).sum() / visits),
                "heavy tails within subjects": float(standard_square.square().sum() / visits),
                TAILS[0]: (tails[1] - tails[0]) / (tails[3] - tails[2]),
                PILES[0]: _pile(counts),
                TAILS[1]: (tails[5] - tails[4]) / (tails[3] - tails[2]),
                PILES[1]: _pile(counts[::-1]),
                "serial correlation": (
                    by_time[self.later - 1] @ by_time[self.later] / (len(self.later) and int(visits))
                ),
                "variance, last visit less first": (
                    square_by_time @ self.lateness / (len(self.later) and int(varies.sum()))
                ),
                "correlation of level and variance": _correlation(levels[varies], squares[varies].log()),
            }

    def scale(self, marker: Tensor) -> dict[str, float]:
        """Those of the prior's."""
        regression = self.regression
        squares = regression.total(regression.solve(marker - self.trend)[1].square()) / regression.freedom
        within = squares[regression.freedom > 0].median().sqrt()
        return {
            "marker mean": float(marker.mean()),
            "marker SD": float(marker.std()),
            "median SD within subjects": float(within),
        }


def _pile(counts: np.ndarray) -> float:
    """The largest share of visits at one value with no more than strays before it, from each value's count in order."""
    total = counts.cumsum()
    return counts[total <= (1 + STRAYS) * counts].max() / total[-1]


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.stack([first, second]).corrcoef()[0, 1]) if len(first) > 2 else np.nan


class Overlay:
    """The densities of the observed marker and of the first replicates."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort) -> None:
        self.step, self.origin, self.name = (
            blueprint.floor.rounding,
            cohort.marker.median(),
            blueprint.encoding.marker.names[0],
        )
        self.limits, self.has_ratings = cohort.limits, blueprint.encoding.model.distribution == "ordinal"
        values = cohort.marker.unique().numpy()
        self.values = values if 2 < len(values) <= OVERLAY_BINS else None
        self.edges = _bin_edges(cohort, self.step) if self.values is None else edges_around(values)
        self.densities = {"observed": self._heights(cohort.marker)}

    def add(self, marker: Tensor) -> Tensor:
        """Returns the replicate rounded like the data."""
        if self.step > 0 and not self.has_ratings:
            rounded = ((marker - self.origin) / self.step).round() * self.step + self.origin
            if self.limits is not None:  # only a censored value is at a limit, as the likelihood has it
                low, high = self.limits.T
                inside = rounded + self.step * (
                    (rounded <= low + 1e-6 * self.step).double() - (rounded >= high - 1e-6 * self.step).double()
                )
                rounded = inside.clamp(low, high).where((low < marker) & (marker < high), marker)
            marker = rounded
        if len(self.densities) <= OVERLAID:
            self.densities[f"replicate {len(self.densities)}"] = self._heights(marker)
        return marker

    def _heights(self, marker: Tensor) -> np.ndarray:
        if self.values is not None:
            return np.histogram(marker.numpy(), self.edges)[0] / len(marker)
        counts = np.histogram(marker.numpy(), len(self.edges) - 1, (self.edges[0], self.edges[-1]))[0]
        return counts / (len(marker) * np.diff(self.edges))

    def table(self) -> pd.DataFrame:
        """A column for each. The columns' name says whether they are densities or shares."""
        places = (self.edges[1:] + self.edges[:-1]) / 2 if self.values is None else self.values
        table = pd.DataFrame(self.densities, pd.Index(places, name=self.name))
        return table.rename_axis(columns="density" if self.values is None else SHARES)


def edges_around(values: np.ndarray) -> np.ndarray:
    """Of a bin for each of some rising values."""
    middles = (values[1:] + values[:-1]) / 2
    return np.r_[2 * values[0] - middles[0], middles, 2 * values[-1] - middles[-1]]


def _bin_edges(cohort: Cohort, step: float) -> np.ndarray:
    """Bins a little wider than the data's bulk, each a whole number of rounding steps."""
    marker = cohort.marker
    low, high = round_quantiles(marker.numpy(), [0.005, 0.995], cohort.tables.owner)
    if step > 0:  # onto the rounded values
        low += (float(marker.median()) - low + step / 2) % step - step / 2
    span = high - low or float(marker.std())
    width = 1.4 * span / OVERLAY_BINS
    width = max(1, round(width / step)) * step if step > 0 else width
    margin = np.ceil(0.2 * span / width)
    return low - step / 2 + width * np.arange(-margin, span / width + margin + 2)
