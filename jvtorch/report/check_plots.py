"""Figures that say whether to believe a fit."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from jvtorch.data.cohort import read_cohort
from jvtorch.errors import require_known
from jvtorch.report.style import BLUE, GREY, INK, ORANGE, Names, name_axes, panels, plain

if TYPE_CHECKING:
    from jvtorch.fit import Fit
    from jvtorch.model import JointModel

TRACE_POINTS, TRACE_CHAINS = 250, 8


def traces(fit: "Fit", parameters: Sequence[str] | None = None) -> Figure:
    """Each parameter's draws in order, a colour per chain, thinned for display."""
    names = fit.result.names
    parameters = names if parameters is None else [parameters] if isinstance(parameters, str) else parameters
    require_known("parameter", parameters, names)
    draws = fit.result.draws.numpy()[:TRACE_CHAINS]
    steps = np.arange(0, draws.shape[1], -(-draws.shape[1] // TRACE_POINTS))
    figure, axes = panels(len(parameters), columns=4, size=(2.8, 1.5), left=0.65, bottom=0.4, top=0.25)
    for index, (axis, name) in enumerate(zip(axes, parameters, strict=True)):
        values = draws[:, steps, names.index(name)]
        lines = [np.column_stack([steps, chain]) for chain in values]
        axis.add_collection(
            LineCollection(lines, colors=[f"C{chain}" for chain in range(len(lines))], linewidths=0.4, alpha=0.7)
        )
        axis.autoscale_view()
        axis.yaxis.get_major_locator().set_params(nbins=3)  # type: ignore[call-arg]
        axis.set_title(plain(name, 60), fontsize=8, loc="left")
        if index >= len(axes) - 4:
            axis.set_xlabel("draw", fontsize=8, labelpad=1)
        else:
            axis.set_xticks([])
    return figure


def _overlay(axis: Axes, densities: pd.DataFrame, marker: str, source: str) -> None:
    replicates = axis.plot(densities.index, densities.drop(columns="observed"), color=BLUE, alpha=0.25, linewidth=0.7)
    (observed,) = axis.plot(densities.index, densities["observed"], color=INK, linewidth=1.5)
    axis.legend([observed, replicates[0]], ["observed", source], fontsize=7, frameon=False)
    axis.set_ylim(0, 1.5 * densities["observed"].max())
    name_axes(axis, marker, "density", "The marker")


def _against_replicates(axis: Axes, table: pd.DataFrame) -> None:
    """Each observed statistic on the scale of its replicates, whose central 95% runs from -1 to 1."""
    above = table["observed"] > table["replicated"]
    reach = (table["97.5%"].where(above, table["2.5%"]) - table["replicated"]).abs()
    place = ((table["observed"] - table["replicated"]) / reach).fillna(0).clip(-4, 4)
    axis.axvspan(-1, 1, color=BLUE, alpha=0.15, linewidth=0)
    axis.scatter(place, range(len(table)), c=np.where(table["passed"], INK, ORANGE), s=22)
    axis.set_yticks(range(len(table)), [plain(name, 22) for name in table.index], fontsize=7)
    axis.set_xticks([-4, 0, 4], ["far below", "95% of replicates", "far above"])
    axis.set(xlim=(-4.6, 4.6), ylim=(len(table) - 0.5, -0.5))


def checks(fit: "Fit", *, seed: int = 0, labels: Mapping[str, str] | None = None) -> Figure:
    """The marker against replicates, the checks on new subjects, the subjects' p-values and the risk deciles."""
    names, table = Names(fit.result.blueprint.encoding, labels), fit.check(seed=seed)
    deciles = table[table.index.str.startswith("events in risk")]
    figure, axes = panels(3 + (len(deciles) > 0), columns=2, size=(5.4, 3.4), left=1.4)
    _overlay(axes[0], fit.check("marker", seed=seed), names.marker, "replicates")
    _against_replicates(axes[1], table[~table.index.str.startswith("events")])
    name_axes(axes[1], title="The data against new subjects (orange: failed)")
    axes[2].hist(
        fit.check("subjects", seed=seed)["p_value"].dropna(), 25, range=(0, 1), color=BLUE, histtype="stepfilled"
    )
    name_axes(axes[2], "chi-square discrepancy p-value", "subjects", "Each subject's fit")
    if len(deciles):
        places = np.arange(1, len(deciles) + 1)
        axes[3].vlines(
            places, deciles["2.5%"], deciles["97.5%"], color=BLUE, alpha=0.4, linewidth=7, label="95% of replicates"
        )
        axes[3].plot(places, deciles["observed"], "o", color=INK, markersize=4, label="observed")
        axes[3].set_xticks(places)
        axes[3].legend(loc="upper left", fontsize=7, frameon=False)
        name_axes(axes[3], "decile of risk", f"subjects with {names.group(1)}", "The outcome")
    return figure


def prior_check(
    model: "JointModel",
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None = None,
    *,
    seed: int = 0,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """The data against cohorts drawn from the prior."""
    names = Names(read_cohort(model.specification, visits, subjects)[0], labels)
    figure, axes = panels(2, size=(5.4, 3.4), left=1.4)
    _overlay(axes[0], model.check_priors(visits, subjects, table="marker", seed=seed), names.marker, "from the prior")
    _against_replicates(axes[1], model.check_priors(visits, subjects, seed=seed))
    name_axes(axes[1], title="The data against the prior (orange: failed)")
    return figure


def calibration(predictions: pd.DataFrame, *, groups: int = 10) -> Figure:
    """Observed against predicted risk by group, from the columns `outcome` and `risk`, with Wilson's 95% intervals."""
    require_known("column", ["outcome", "risk"], predictions.columns)
    known = predictions[["outcome", "risk"]].dropna().sort_values("risk")
    grouped = known.groupby(np.arange(len(known)) * groups // len(known))
    means, size = grouped.mean(), grouped.size()
    share, spread = means["outcome"], 1.96**2 / size
    centre, reach = (
        (share + spread / 2) / (1 + spread),
        np.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread),
    )
    figure, (axis,) = panels(1, size=(4.4, 4.2))
    top = min(1.0, 1.05 * max(means["risk"].max(), (centre + reach).max()))
    axis.plot([0, top], [0, top], color=GREY, linewidth=0.8)
    axis.vlines(means["risk"], centre - reach, centre + reach, color=BLUE)
    axis.plot(means["risk"], share, "o", color=BLUE)
    name_axes(axis, "predicted risk", "share with the event", "Calibration")
    return figure
