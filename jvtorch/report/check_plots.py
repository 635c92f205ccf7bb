"""Figures that say whether to believe a fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.checks.markers import SHARES, edges_around
from jvtorch.analysis.checks.predictive import prior_checks
from jvtorch.analysis.checks.table import LEAST_PILE, PILES
from jvtorch.analysis.occasions import stand_in
from jvtorch.analysis.prediction.accuracy import read_pairs, weighted_mean
from jvtorch.data.cohort import Cohort
from jvtorch.data.reading import read_cohort
from jvtorch.errors import require_known
from jvtorch.formulas.composite import Specified
from jvtorch.outcomes.checks import Check
from jvtorch.report.names import Names
from jvtorch.report.style import BLUE, GREY, INK, ORANGE, histogram, name_axes, panels, plain
from jvtorch.report.withheld import Withheld
from jvtorch.runtime.devices import isolated
from jvtorch.values.disclosure import LEAST_CELL, holders

TRACE_POINTS, TRACE_CHAINS = 250, 8


def traces(fit: Analysed, parameters: Sequence[str] | None = None) -> Figure:
    """Each parameter's draws in order, a colour per chain, thinned for display."""
    names = fit.result.names
    parameters = names if parameters is None else [parameters] if isinstance(parameters, str) else parameters
    require_known("parameter", parameters, names)
    draws = fit.result.draws.numpy()[:TRACE_CHAINS]
    steps = np.arange(0, draws.shape[1], -(-draws.shape[1] // TRACE_POINTS))
    figure, axes = panels(len(parameters), columns=4, size=(2.8, 1.6), laid_out=False)
    for index, (axis, name) in enumerate(zip(axes, parameters, strict=True)):
        values = draws[:, steps, names.index(name)]
        lines = [np.column_stack([steps, chain]) for chain in values]
        axis.add_collection(
            LineCollection(lines, colors=[f"C{chain}" for chain in range(len(lines))], linewidths=0.4, alpha=0.7)
        )
        axis.autoscale_view()
        axis.yaxis.get_major_locator().set_params(nbins=3)  # type: ignore[call-arg]
        axis.set_title(plain(name, 36), fontsize=7, loc="left")
        if index >= len(axes) - 4:
            axis.set_xlabel("draw", fontsize=8, labelpad=1)
        else:
            axis.set_xticks([])
    return figure


def _overlay(axis: Axes, densities: pd.DataFrame, marker: str, source: str) -> None:
    if densities.columns.name == SHARES:
        return _bars(axis, densities.dropna(), marker, source)
    replicates = axis.plot(densities.index, densities.drop(columns="observed"), color=BLUE, alpha=0.25, linewidth=0.7)
    (observed,) = axis.plot(densities.index, densities["observed"], color=INK, linewidth=1.5)
    axis.legend([observed, replicates[0]], ["observed", source], fontsize=7, frameon=False)
    axis.set_ylim(0, 1.5 * densities["observed"].fillna(0).max() or None)
    name_axes(axis, marker, "density", "The marker")


def _bars(axis: Axes, shares: pd.DataFrame, marker: str, source: str) -> None:
    low, high = shares.drop(columns="observed").quantile([0.025, 0.975], axis=1).to_numpy()
    width = 0.8 * np.diff(shares.index).min() if len(shares) > 1 else 0.8
    axis.bar(shares.index, shares["observed"], width, color=GREY, label="observed")
    axis.vlines(
        shares.index, low, high, color=BLUE, linewidth=2, label=f"95% {'of ' * (source == 'replicates')}{source}"
    )
    axis.legend(fontsize=7, frameon=False)
    name_axes(axis, marker, SHARES, "The marker")


def _without_rare_bins(densities: pd.DataFrame, cohort: Cohort) -> pd.DataFrame:
    centres = densities.index.to_numpy()
    bins = np.searchsorted(edges_around(centres), cohort.marker.numpy(), "right") - 1
    subjects = holders(pd.Series(bins), cohort.tables.owner).reindex(range(len(centres)), fill_value=0).to_numpy()
    return densities.assign(observed=densities["observed"].where(subjects >= LEAST_CELL))


def _against_replicates(axis: Axes, table: pd.DataFrame) -> None:
    """Each observed statistic on the scale of its replicates, whose central 95% runs from -1 to 1."""
    above = table["observed"] > table["replicated"]
    reach = (table["97.5%"].where(above, table["2.5%"]) - table["replicated"]).abs()
    reach = reach.mask(table.index.isin(PILES), reach.clip(lower=LEAST_PILE))  # replicates often have no ties at all
    place = ((table["observed"] - table["replicated"]) / reach).fillna(0).clip(-4, 4)
    axis.axvspan(-1, 1, color=BLUE, alpha=0.15, linewidth=0)
    compared = table["p_value"].notna().to_numpy()
    colours, rows = np.where(table["passed"].to_numpy(bool, na_value=True), INK, ORANGE), np.arange(len(table))
    axis.scatter(place[compared], rows[compared], c=colours[compared], s=22)
    for row in rows[~compared]:
        axis.text(0, row, plain(table["note"].iloc[row], 80), color=colours[row], fontsize=7, ha="center", va="center")
    axis.set_yticks(range(len(table)), [plain(name, 48) for name in table.index], fontsize=7)
    axis.set_xticks([-4, 0, 4], ["far below", "95% of replicates", "far above"])
    axis.set(xlim=(-4.6, 4.6), ylim=(len(table) - 0.5, -0.5))


def checks(
    fit: Analysed, *, seed: int = 0, individuals: bool = True, labels: Mapping[str, str] | None = None
) -> Figure:
    """The marker against replicates, each check, the subjects' p-values, the outcome by decile, and Kaplan-Meier.

    Without `individuals`, whatever rests on under five subjects is left out.
    """
    found, withheld, encoding = fit.all_checks(seed), Withheld(fit, individuals), fit.result.blueprint.encoding
    drawings, lists = list[Callable[[Axes], None]](), dict[str, pd.DataFrame]()
    for prefix, (about, table) in ((prefix, withheld.checks(prefix, each)) for prefix, each in found.outcomes.items()):
        names = Names(encoding, labels, outcome=prefix[:-1])
        deciles, curve = ([each for each in about if each.about == kind] for kind in ("decile", "survival"))
        lists[names.outcome] = table.drop([each.name for each in deciles + curve])
        drawings += [partial(_by_decile, names, deciles, table)] * bool(deciles)
        drawings += [partial(_kaplan_meier, names, curve, table)] * bool(curve)
    tables = [each.summary for each in found.markers.values()]
    if len(tables) == 1 and len(lists) <= 1:
        tables, lists = [pd.concat([*tables, *lists.values()])], {}
    drawings = [partial(_listed, each, "", name) for name, each in lists.items() if len(each)] + drawings
    height = max(3.4, 1.1 + 0.14 * max(map(len, [*tables, *lists.values()])))
    figure, axes = panels(3 * len(tables) + len(drawings), columns=2, size=(5.6, height))
    for index, ((prefix, own), table) in enumerate(zip(found.markers.items(), tables, strict=True)):
        names, (overlay, listed, subjects) = Names(encoding, labels, prefix[:-1]), axes[3 * index : 3 * index + 3]
        densities = own.marker if individuals else _without_rare_bins(own.marker, fit.cohort.markers[index])
        _overlay(overlay, densities, names.marker, "replicates")
        _listed(table, stand_in(names.encoding), names.marker if prefix else "The data", listed)
        histogram(subjects, own.subjects["p_value"].dropna().to_numpy(), 25, (0, 1), individuals)
        name_axes(
            subjects,
            "chi-square discrepancy p-value",
            "subjects",
            "Each subject's fit" + f", {names.marker}" * bool(prefix),
        )
    for draw, axis in zip(drawings, axes[3 * len(tables) :], strict=True):
        draw(axis)
    return figure


def _listed(table: pd.DataFrame, note: str, subject: str, axis: Axes) -> None:
    _against_replicates(axis, table)
    name_axes(axis, note, title=f"{subject} against replicates (orange: failed)")


def _by_decile(names: Names, series: list[Check], table: pd.DataFrame, axis: Axes) -> None:
    _in_bands(axis, series, table)
    name_axes(axis, "decile of the prediction", series[0].quantity, f"The outcome, {names.event}")


def _kaplan_meier(names: Names, series: list[Check], table: pd.DataFrame, axis: Axes) -> None:
    _in_bands(axis, series, table)
    model = names.of_outcome.model
    clock = "time" if model.interval else model.follow_up[1].text  # type: ignore[union-attr]
    title = f"{names.event}, with any competing event as censoring" if names.outcome_prefix else "Survival"
    name_axes(axis, names.of(clock), "Kaplan-Meier survival", title)


def _in_bands(axis: Axes, series: list[Check], table: pd.DataFrame) -> None:
    places, table = np.array([each.at for each in series]), table.loc[[each.name for each in series]]
    axis.vlines(places, table["2.5%"], table["97.5%"], color=BLUE, alpha=0.4, linewidth=7, label="95% of replicates")
    axis.plot(places, table["observed"], "o", color=INK, markersize=4, label="observed")
    rising = table["replicated"].iloc[-1] >= table["replicated"].iloc[0]
    axis.legend(loc="upper left" if rising else "lower left", fontsize=7, frameon=False)


@isolated()
def prior_check(
    model: Specified,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None = None,
    *,
    seed: int = 0,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """The data against cohorts drawn from the prior."""
    encoding, cohort = read_cohort(model.specification, visits, subjects)
    found = prior_checks(encoding, cohort, seed)
    table = found.table()
    figure, axes = panels(1 + len(found.markers), columns=2, size=(5.6, max(3.4, 1.1 + 0.14 * len(table))))
    for axis, (prefix, own) in zip(axes, found.markers.items(), strict=False):
        _overlay(axis, own.marker, Names(encoding, labels, prefix[:-1]).marker, "from the prior")
    _against_replicates(axes[-1], table)
    name_axes(axes[-1], title="The data against the prior (orange: failed)")
    return figure


def calibration(predictions: pd.DataFrame, *, groups: int = 10) -> Figure:
    """Observed against predicted outcomes by group, from a frame as for `jv.accuracy`. Risks get Wilson's intervals."""
    classes = read_pairs(predictions)
    figure, axes = panels(len(classes), size=(4.4, 4.2))
    for axis, (level, pairs) in zip(axes, classes.items(), strict=True):
        order = pairs.predicted.argsort()
        order, rows = order[pairs.weight[order] > 0], []
        for members in np.array_split(order, min(groups, len(order))):
            weight = pairs.weight[members]
            mean, se = weighted_mean(pairs.outcome[members], weight)
            centre, reach, spread = mean, 1.96 * se, 1.96**2 * (weight**2).sum() / weight.sum() ** 2
            if pairs.is_risk:
                centre, reach = np.array([mean + spread / 2, (spread * (mean * (1 - mean) + spread / 4)) ** 0.5]) / (
                    1 + spread
                )
            rows.append((np.average(pairs.predicted[members], weights=weight), mean, centre - reach, centre + reach))
        predicted, observed, low, high = np.array(rows).T
        ends = [np.nanmin(rows), np.nanmax(rows)]
        axis.plot(ends, ends, color=GREY, linewidth=0.8)
        axis.vlines(predicted, low, high, color=BLUE)
        axis.plot(predicted, observed, "o", color=BLUE)
        words = ("predicted risk", "share with the event") if pairs.is_risk else ("expected outcome", "mean outcome")
        name_axes(axis, *words, "Calibration" + f" for {level}" * bool(level))
    return figure
