"""Figures of what a fit found."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jvtorch.analysis.contrasts import Contrasts
from jvtorch.data.columns import label
from jvtorch.data.specification import is_latent
from jvtorch.data.tables import match_subjects
from jvtorch.errors import InputError
from jvtorch.report.data_plots import sample_by_outcome, time_axis
from jvtorch.report.style import BLUE, GREY, INK, ORANGE, Names, name_axes, panels, plain

if TYPE_CHECKING:
    from jvtorch.fit import Fit

RUG_TICKS = 200
MOST_PANELS = 24


def subject_effects(fit: "Fit", *, tails: bool = True, labels: Mapping[str, str] | None = None) -> Figure:
    """Histograms of the subjects' posterior mean effects, with any knots. Without `tails`, the extremes are cut off."""
    blueprint, table = fit.result.blueprint, fit.subject_effects()
    names, shown = Names(blueprint.encoding, labels), [*blueprint.effect_names[:-1], "variance", "log_variance"]
    figure, axes = panels(len(shown))
    for axis, name in zip(axes, shown, strict=True):
        trimmed = 0 if tails else min(0.25, max(0.005, 5 / len(table)))
        axis.hist(
            table[name],
            40,
            range=tuple(table[name].quantile([trimmed, 1 - trimmed])),
            color=BLUE,
            histtype="stepfilled",
        )
        knots = [
            knot
            for text, each in blueprint.knots.items()
            if text.startswith((f"rcs({name},", f"rcs({name})"))
            for knot in each
        ]
        for knot in knots:
            axis.axvline(knot, color=ORANGE, linestyle="--", linewidth=1)
        name_axes(axis, names.predictor(name), "subjects", "dashed: knots" * bool(knots))
    return figure


def fitted(
    fit: "Fit",
    ids: Sequence[Any] | None = None,
    *,
    per_group: int = 4,
    seed: int = 0,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """Observed markers with the subject's and the population's fitted values, for `ids` or a random few by outcome."""
    encoding, cohort = fit.result.blueprint.encoding, fit.cohort
    if ids is None:
        members = np.concatenate(list(sample_by_outcome(cohort, per_group, seed).values()))
    else:
        members = match_subjects(cohort.ids, pd.Series(list(ids), name=encoding.model.subject))
    names, table, (_, time) = Names(encoding, labels), fit.fitted(), time_axis(encoding, cohort)
    figure, axes = panels(_panel_count(members), columns=4, size=(2.9, 2.5))
    for axis, member in zip(axes, members, strict=True):
        own = cohort.tables.owner == member
        axis.plot(time[own], table["population_fit"][own], color=GREY, linestyle="--", label="population")
        axis.plot(time[own], table["subject_fit"][own], color=BLUE, label="subject")
        axis.plot(time[own], table["observed"][own], "o", color=INK, markersize=3.5, label="observed")
        outcome = f", {names.group(float(cohort.outcome[member]))}" * bool(names.outcome)
        name_axes(axis, names.time, names.marker, f"{encoding.model.subject} {label(cohort.ids[member])}{outcome}")
    for axis in axes[1:]:
        axis.sharey(axes[0])
    axes[0].autoscale()
    axes[0].legend(fontsize=7, frameon=False)
    return figure


def _panel_count(members: Sequence[Any] | np.ndarray) -> int:
    if not 1 <= len(members) <= MOST_PANELS:
        raise InputError(f"This figure shows from 1 to {MOST_PANELS} subjects, not {len(members):,}.")
    return len(members)


def effects(
    fit: "Fit",
    predictors: Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    individuals: bool = True,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """The log odds along each continuous predictor against its population mean, with a 95% band.

    The rug marks up to 200 subjects' own values or, without `individuals` or data, the population's percentiles.
    """
    contrasts, names = Contrasts(fit.result), Names(fit.result.blueprint.encoding, labels)
    predictors = [predictors] if isinstance(predictors, str) else predictors
    predictors = predictors or [name for name in contrasts.predictors if contrasts.is_continuous(name)]
    if not predictors:
        raise InputError("The outcome has no continuous predictor. jv.plots.odds_ratios(fit) shows the others.")
    figure, axes = panels(len(predictors))
    for axis, name in zip(axes, predictors, strict=True):
        curve = fit.effect_curve(name, at)
        axis.axhline(0, color=GREY, linewidth=0.8)
        axis.fill_between(curve.index, curve["2.5%"], curve["97.5%"], color=BLUE, alpha=0.2, linewidth=0)
        axis.plot(curve.index, curve["log_odds"], color=BLUE)
        rug = contrasts.quantiles(name, np.arange(1, 100, 2) / 100) if is_latent(name) else np.zeros(0)
        if individuals and fit.has_data:
            own = (fit.subject_effects() if is_latent(name) else fit.cohort.tables.subjects)[name].dropna()
            rug = np.random.default_rng(0).permutation(own.to_numpy(float))[:RUG_TICKS]
        # A spline's band can be vast in the last percent of subjects, and would flatten the rest.
        bulk = curve.loc[slice(*contrasts.quantiles(name, [0.025, 0.975]))] if is_latent(name) else curve
        reach = max(bulk.abs().max().max(), 1e-3)
        axis.set_ylim(
            max(curve.min().min(), -1.5 * reach) - 0.1 * reach, min(curve.max().max(), 1.5 * reach) + 0.05 * reach
        )
        axis.set_xlim(curve.index[0], curve.index[-1])
        axis.vlines(rug, 0, 0.04, transform=axis.get_xaxis_transform(), color=INK, linewidth=0.5)
        name_axes(axis, names.predictor(name), "log odds ratio", f"{names.group(1)}, against the mean")
    return figure


def odds_ratios(fit: "Fit", *, labels: Mapping[str, str] | None = None) -> Figure:
    """`fit.effects()` as a forest plot."""
    table, names = fit.effects().iloc[::-1], Names(fit.result.blueprint.encoding, labels)
    shown = table[["ratio", "2.5%", "97.5%"]].clip(1e-30, 1e30)
    figure, (axis,) = panels(1, size=(8, 1.2 + 0.34 * len(table)), left=3, top=0.2)
    axis.axvline(1, color=GREY, linewidth=0.8)
    axis.hlines(range(len(table)), shown["2.5%"], shown["97.5%"], color=BLUE)
    axis.plot(shown["ratio"], range(len(table)), "o", color=BLUE)
    rows = [
        f"{names.of(str(name).split('[')[0])}: {'+1 SD' if per.startswith('1 population SD') else per}"
        for name, per in table["per"].items()
    ]
    axis.set_yticks(range(len(table)), [plain(row) for row in rows])
    axis.set(xscale="log", ylim=(-0.6, len(table) - 0.4))
    narrow = axis.get_xlim()[1] / axis.get_xlim()[0] < 300
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,), numticks=9))
    axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.xaxis.set_minor_formatter(NullFormatter())
    axis.set_xlabel(plain(f"odds ratio of {names.group(1)}, with its 95% interval", 70), fontsize=9)
    return figure


def risk_history(
    fit: "Fit", visits: pd.DataFrame, subjects: pd.DataFrame | None = None, *, labels: Mapping[str, str] | None = None
) -> Figure:
    """Each subject's predicted risk as it updates visit by visit, with its 95% band."""
    encoding = fit.result.blueprint.encoding
    if encoding.covariates is None:
        raise InputError("This model has no outcome, so there is no risk to show.")
    names, histories = Names(encoding, labels), list(fit.predict(visits, subjects, times="visits").groupby(level=0))
    figure, axes = panels(_panel_count(histories), columns=4, size=(2.9, 2.5))
    for axis, (subject, table) in zip(axes, histories, strict=True):
        time = table.index.get_level_values(1)
        axis.fill_between(time, table["2.5%"], table["97.5%"], color=BLUE, alpha=0.2, linewidth=0, step="post")
        axis.plot(time, table["risk"], "o-", color=BLUE, markersize=3.5, drawstyle="steps-post")
        axis.set_ylim(0, 1)
        name_axes(axis, names.time, f"risk of {names.group(1)}", f"{encoding.model.subject} {label(subject)}")
    return figure
