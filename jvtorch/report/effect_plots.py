"""Figures of what a fit found."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.contrasts import Contrasts, effect_steps, in_words, outcome_curve, outcome_effects
from jvtorch.data.subject_ids import match_subjects
from jvtorch.errors import InputError
from jvtorch.fitting.composite import evenly
from jvtorch.formulas.design import spline_argument
from jvtorch.parameters.prefixes import split_prefix
from jvtorch.report.data_plots import sample_by_outcome, time_axis, trajectory
from jvtorch.report.forest import forest_rows
from jvtorch.report.names import Names
from jvtorch.report.style import BLUE, GREY, INK, ORANGE, histogram, name_axes, panels
from jvtorch.values.columns import label
from jvtorch.values.disclosure import round_quantiles

RUG_TICKS = 200
MOST_PANELS = 24

MOST_IN_HISTOGRAM = 3000  # subjects


def subject_effects(fit: Analysed, *, tails: bool = True, labels: Mapping[str, str] | None = None) -> Figure:
    """Histograms of the subjects' posterior mean effects, with any knots.

    Without `tails`, the extremes and any bar of under five subjects are left out, and a large cohort is sampled.
    """
    blueprint, chosen = fit.result.blueprint, evenly(np.ones(len(fit.cohort.ids), bool), MOST_IN_HISTOGRAM)
    is_sampled = not tails and not chosen.all()
    table = (Analysed(fit.result, fit.cohort.select(chosen)) if is_sampled else fit).subject_effects()
    names, splines = Names(blueprint.encoding, labels), list[tuple[str, float]]()
    shown = [name for name in blueprint.joint.layout.own_latents if split_prefix(name)[1] not in ("level", "sd")]
    for part in fit.result.outcomes.values():
        factors = {each.text: each for term in part.encoding.model.outcome_terms for each in term}
        splines += [
            (spline_argument(factors[text]), knot) for text, knots in part.block.knots.items() for knot in knots
        ]
    if not shown:
        raise InputError("With random='0' and random_variance=False, subjects have no effects of their own.")
    figure, axes = panels(len(shown))
    for axis, name in zip(axes, shown, strict=True):
        values = table[name].to_numpy()
        low, high = (values.min(), values.max()) if tails else round_quantiles(values, [0.005, 0.995])
        histogram(axis, values, 40, (low, high), tails)
        knots = [knot for argument, knot in splines if argument == name]
        for knot in knots:
            axis.axvline(knot, color=ORANGE, linestyle="--", linewidth=1)
        name_axes(
            axis,
            names.predictor(name),
            f"subjects, of a sample of {len(table):,}" if is_sampled else "subjects",
            "dashed: knots" * bool(knots),
        )
    return figure


def fitted(
    fit: Analysed,
    ids: Sequence[Any] | None = None,
    *,
    per_group: int = 4,
    seed: int = 0,
    marker: str | None = None,
    outcome: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """Observed markers with the subject's and the population's fitted values, for `ids` or a random few by outcome."""
    names = Names(fit.result.blueprint.encoding, labels, marker, outcome)
    encoding, cohort = names.encoding, names.cohort(fit.cohort)
    if ids is None:
        members = np.concatenate(list(sample_by_outcome(names, cohort, per_group, seed).values()))[:MOST_PANELS]
    else:
        members = match_subjects(cohort.ids, pd.Series(list(ids), name=encoding.model.subject))
    table, (_, time) = fit.fitted(), time_axis(encoding, cohort)
    table = table.loc[names.marker_prefix[:-1]] if names.marker_prefix else table
    figure, axes = panels(panel_count(members), columns=4, size=(2.9, 2.5))
    for axis, member in zip(axes, members, strict=True):
        own = cohort.tables.owner == member
        population, subject = (table[name].to_numpy()[own] for name in ("population_fit", "subject_fit"))
        trajectory(axis, time[own], population, color=GREY, linestyle="--", label="population")
        trajectory(axis, time[own], subject, color=BLUE, label="subject")
        if encoding.time is None:
            axis.set_xticks([])
        axis.plot(time[own], table["observed"][own], "o", color=INK, markersize=3.5, label="observed")
        group = f", {names.group(float(cohort.outcome[member]))}" * bool(names.outcome)
        name_axes(axis, names.time, names.marker, f"{encoding.model.subject} {label(cohort.ids[member])}{group}")
    for axis in axes[1:]:
        axis.sharey(axes[0])
    axes[0].autoscale()
    axes[0].legend(fontsize=7, frameon=False)
    return figure


def panel_count(members: Sized) -> int:
    """For a figure with one for each subject."""
    if not 1 <= len(members) <= MOST_PANELS:
        raise InputError(f"This figure shows from 1 to {MOST_PANELS} subjects, not {len(members):,}.")
    return len(members)


def effects(
    fit: Analysed,
    predictors: Sequence[str] | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    individuals: bool = True,
    outcome: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """The linear predictor along each continuous predictor against its population mean, with a 95% band.

    The rug marks up to 200 subjects' own values or, without `individuals` or data, the population's percentiles.
    """
    names = Names(fit.result.blueprint.encoding, labels, outcome=outcome)
    contrasts = Contrasts(fit.result, names.outcome_prefix)
    predictors = [predictors] if isinstance(predictors, str) else predictors
    predictors = predictors or [name for name in contrasts.predictors if contrasts.is_continuous(name)]
    if not predictors:
        raise InputError("The outcome has no continuous predictor. jv.plots.forest(fit) shows the others.")
    curves = []
    for name in predictors:
        table = outcome_curve(contrasts, name, at or {}).iloc[:, :3]
        if table.index.nlevels == 1:
            curves.append((name, names.event, table))
        else:
            curves += [
                (name, f"{names.outcome} = {level}", table.xs(level, level=1)) for level in table.index.unique(1)
            ]
    figure, axes = panels(len(curves))
    for axis, (name, title, curve) in zip(axes, curves, strict=True):
        axis.axhline(0, color=GREY, linewidth=0.8)
        axis.fill_between(curve.index, curve["2.5%"], curve["97.5%"], color=BLUE, alpha=0.2, linewidth=0)
        axis.plot(curve.index, curve.iloc[:, 0], color=BLUE)
        rug = contrasts.quantiles(name, np.arange(1, 100, 2) / 100) if contrasts.is_latent(name) else np.zeros(0)
        if individuals and fit.has_data:
            own = (fit.subject_effects() if contrasts.is_latent(name) else fit.cohort.tables.subjects).get(name)
            rug = rug if own is None else np.random.default_rng(0).permutation(own.dropna().to_numpy(float))[:RUG_TICKS]
        # A spline's band can be vast in the last percent of subjects, and would flatten the rest.
        bulk = curve.loc[slice(*contrasts.quantiles(name, [0.025, 0.975]))] if contrasts.is_latent(name) else curve
        reach = max(bulk.abs().max().max(), 1e-3)
        axis.set_ylim(
            max(curve.min().min(), -1.5 * reach) - 0.1 * reach, min(curve.max().max(), 1.5 * reach) + 0.05 * reach
        )
        axis.set_xlim(curve.index[0], curve.index[-1])
        axis.vlines(rug, 0, 0.04, transform=axis.get_xaxis_transform(), color=INK, linewidth=0.5)
        name_axes(
            axis,
            names.predictor(name),
            "log " * contrasts.is_ratio + names.family.effect_scale,
            f"{title}, against the mean{_at(contrasts, name, at or {}, names)}",
        )
    return figure


def forest(fit: Analysed, *, labels: Mapping[str, str] | None = None) -> Figure:
    """`fit.effects()` as a forest plot, with a panel for each outcome."""
    parts = Contrasts.of_each(fit.result)
    tables = [outcome_effects(each, {}) for each in parts.values()]
    figure, axes = panels(len(parts), columns=1, size=(8, 1.0 + 0.4 * max(map(len, tables))))
    for axis, (prefix, contrasts), table in zip(axes, parts.items(), tables, strict=True):
        if len(table):
            _forest(axis, contrasts, table, Names(fit.result.blueprint.encoding, labels, outcome=prefix[:-1]))
    return figure


def _forest(axis: Axes, contrasts: Contrasts, table: pd.DataFrame, names: Names) -> None:
    steps, rows = effect_steps(contrasts), []
    for row, *classes in table.index.to_frame().to_numpy():
        name, per = steps[row].predictor, "+1 SD" if steps[row].is_one_sd else steps[row].per
        rows.append(
            f"{names.predictor(name)}: {per}"
            + "".join(f" ({level})" for level in classes)
            + _at(contrasts, name, {}, names)
        )
    forest_rows(
        axis, rows, table.iloc[:, :3].to_numpy(), contrasts.is_ratio, f"{names.family.effect_scale} of {names.event}"
    )


def _at(contrasts: Contrasts, name: str, at: Mapping[str, Any], names: Names) -> str:
    held = contrasts.held([name], at)
    return f", at {in_words(held, names.of)}" * bool(held)
