"""Figures of the data, before any fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from jvtorch.analysis.description import read_waves
from jvtorch.analysis.occasions import NO_ORDER
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyCohort
from jvtorch.data.reading import read_cohort
from jvtorch.errors import InputError
from jvtorch.fitting.options import require_count
from jvtorch.formulas.composite import Specified
from jvtorch.report.names import Names
from jvtorch.report.style import BLUE, name_axes, panels, plain
from jvtorch.values.disclosure import holders

MOST_PATTERNS = 15


def sample_by_outcome(names: Names, cohort: Cohort, per_group: int, seed: int) -> dict[str, np.ndarray]:
    """Up to `per_group` random subjects with visits, for each class of the outcome, or each side of its median."""
    require_count("per_group", per_group)
    outcome, random = cohort.outcome.numpy(), np.random.default_rng(seed)
    groups = {names.group(code): outcome == code for code in range(len(names.levels))}
    if not names.outcome:
        groups = {names.group(np.nan): np.isnan(outcome)}
    elif not groups:
        middle = np.nanmedian(outcome)
        groups = {
            f"{names.outcome} up to {middle:.4g}": outcome <= middle,
            f"{names.outcome} above {middle:.4g}": outcome > middle,
        }
    members = {name: np.flatnonzero(member & (cohort.counts.numpy() > 0)) for name, member in groups.items()}
    return {name: np.sort(random.permutation(each)[:per_group]) for name, each in members.items()}


def time_axis(encoding: Encoding, cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """The visits in time order, and their times, with dates as dates. With no order, all are at zero."""
    tables = cohort.tables
    order = tables.time_order(encoding.time)
    if encoding.time is None:
        return order, np.zeros(len(order))
    time = tables.visits[encoding.time].to_numpy()[order]
    return order, pd.to_datetime(time, unit="D").to_numpy() if encoding.time in tables.date_columns else time


def trajectory(axis: Axes, time: np.ndarray, values: np.ndarray, **style: Any) -> None:
    """A line through the mean at each time, since visits at one time have no order. At a single time it is a dash."""
    means = pd.Series(values).groupby(time).mean()
    axis.plot(means.index.to_numpy(), means.to_numpy(), marker="_" * (len(means) == 1), markersize=14, **style)


def spaghetti(
    model: Specified,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None = None,
    *,
    per_group: int = 10,
    seed: int = 0,
    marker: str | None = None,
    outcome: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """The marker over time for a random few subjects, a panel per outcome."""
    encoding, cohort = read_cohort(model.specification, visits, subjects)
    return draw_spaghetti(Names(encoding, labels, marker, outcome), cohort, per_group, seed)


def draw_spaghetti(names: Names, whole: AnyCohort, per_group: int, seed: int) -> Figure:
    """`spaghetti`, for data that are already encoded."""
    encoding, cohort = names.encoding, names.cohort(whole)
    groups = sample_by_outcome(names, cohort, per_group, seed)
    order, time = time_axis(encoding, cohort)
    figure, axes = panels(len(groups), size=(5.2, 3.6))
    for axis, (group, members) in zip(axes, groups.items(), strict=True):
        for index, member in enumerate(members):
            own = cohort.tables.owner == member
            when, marker = time[own] if encoding.time else time[own] + index, cohort.marker.numpy()[order[own]]
            axis.plot(when, marker, "o", color=f"C{index}", markersize=3)
            trajectory(axis, when, marker, color=f"C{index}", linewidth=1)
        if encoding.time is None:
            axis.set_xticks([])
        across = names.time if encoding.time else f"a column per subject; {names.time}"
        name_axes(axis, across, names.marker, f"{group}: {len(members)} subjects")
    for axis in axes[1:]:
        axis.sharex(axes[0])
        axis.sharey(axes[0])
    axes[0].autoscale()
    return figure


def missingness(
    model: Specified,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None = None,
    *,
    wave: str | None = None,
    marker: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """The commonest patterns of waves with a usable visit, and how many subjects have each."""
    whole, everyone = read_cohort(model.specification, visits, subjects)
    names = Names(whole, labels, marker)
    encoding, cohort = names.encoding, names.cohort(everyone)
    if wave is None and encoding.time is None:
        raise InputError(f"There are no waves, as {NO_ORDER}, or name a column of waves as `wave`.")
    return draw_missingness(names, cohort, read_waves(encoding, cohort, visits, subjects, wave, ())[0], 1)


def draw_missingness(names: Names, cohort: Cohort, wave: pd.Series, least: int) -> Figure:
    """`missingness`, for the waves and patterns that `least` or more subjects share."""
    sizes = holders(wave, cohort.tables.owner)
    wave = wave.cat.remove_categories(sizes.index[sizes < least].tolist())
    seen = np.zeros((len(cohort.counts), len(wave.cat.categories)), bool)
    seen[cohort.tables.owner[wave.notna()], wave.dropna().cat.codes] = True
    counts = pd.DataFrame(seen).value_counts()
    counts = counts[counts >= least].head(MOST_PATTERNS)
    figure, (axis,) = panels(1, size=(7.5, 1.7 + 0.24 * max(3, len(counts))))
    if len(counts):
        colours = ListedColormap(["#eceff1", BLUE])
        axis.pcolormesh(np.array(counts.index.tolist(), float), cmap=colours, vmin=0, vmax=1, edgecolors="white")
    axis.set_xticks(
        np.arange(seen.shape[1]) + 0.5, [plain(name) for name in wave.cat.categories], rotation=40, ha="right"
    )
    axis.set_yticks(np.arange(len(counts)) + 0.5, [f"{count:,} ({count / len(seen):.0%})" for count in counts])
    axis.invert_yaxis()
    title = f"Blue: {names.marker} measured" + f"; {wave.name}" * bool(wave.name)
    if others := len(seen) - counts.sum():
        title += f"; {f'{others:,}' if others >= least else 'a few'} subjects have rarer patterns"
    name_axes(axis, y="subjects")
    axis.set_title(plain(title, 90), fontsize=9, loc="left")
    return figure
