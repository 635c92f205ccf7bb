"""Figures of single subjects' predictions."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jvtorch.analysis.analysed import Analysed
from jvtorch.errors import InputError
from jvtorch.report.effect_plots import panel_count
from jvtorch.report.names import Names
from jvtorch.report.style import BLUE, name_axes, panels, plain
from jvtorch.values.columns import label

CURVE_TIMES = 25


def risk_history(
    fit: Analysed,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None = None,
    *,
    horizon: float | None = None,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """Each subject's predicted risks, or expected outcome, as they update visit by visit, with 95% bands."""
    encoding = fit.result.blueprint.encoding
    if not encoding.outcomes:
        raise InputError("This model has no outcome, so there is no risk to show.")
    names, table = Names(encoding, labels), fit.predict(visits, subjects, "visits", horizon=horizon)
    series = _series(table, names, "risk")
    title = ("risk" if series else "expected") + (f" {'of ' * bool(series)}{names.event}" * (not names.outcome_prefix))
    title += f" within {(table['by'] - table['since']).iloc[0]:.3g}" if "by" in table else ""
    return _by_subject(series or _series(table, names, "expected"), names, title + _ignoring(table), True)


def _ignoring(table: pd.DataFrame) -> str:
    return ", ignoring competing events" * ("ignores" in table)


def survival(
    fit: Analysed,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None = None,
    *,
    horizon: float | None = None,
    labels: Mapping[str, str] | None = None,
) -> Figure:
    """Each subject's survival curve over the next `horizon`, given its survival so far, with its 95% band.

    With several outcomes it shows the cumulative incidence of each event.
    """
    encoding = fit.result.blueprint.encoding
    if not encoding.model.has_follow_up:
        raise InputError("Survival curves need a survival outcome.")
    windows, time = fit.predict(visits, subjects, horizon=horizon), encoding.model.time or "time"
    panel_count(windows)
    grid = np.linspace(windows["since"], windows["by"], CURVE_TIMES).T
    times = pd.DataFrame({encoding.model.subject: windows.index.repeat(CURVE_TIMES), time: grid.flatten()})
    names = Names(encoding, labels)
    names.time = names.of(time)
    table = fit.predict(visits, subjects, times)
    if names.outcome_prefix:
        events = [prefix[:-1] for prefix, each in encoding.model.outcomes.items() if each.has_follow_up]
        series = {names.of(name): table.filter(regex=rf"^{name}\.risk") for name in events}
        return _by_subject(series, names, "cumulative incidence" + _ignoring(table), False)
    title = f"chance of no {names.event} yet" + _ignoring(table)
    return _by_subject({"": 1 - table[["risk", "97.5%", "2.5%"]]}, names, title, False)


def _series(table: pd.DataFrame, names: Names, quantity: str) -> dict[str, pd.DataFrame]:
    """Each prediction of a `quantity` with its interval, by its label. Those of several outcomes share a panel."""
    found = {}
    for place, column in enumerate(table.columns):
        if match := re.fullmatch(rf"(?:(\w+)\.)?{quantity}(?:\[(.*)\])?", column):
            found[": ".join(map(names.of, filter(None, match.groups())))] = table.iloc[:, place : place + 3]
    return found


def _by_subject(series: dict[str, pd.DataFrame], names: Names, title: str, is_steps: bool) -> Figure:
    """A panel per subject."""
    subjects = next(iter(series.values())).index.unique(0)
    figure, axes = panels(panel_count(subjects), columns=4, size=(2.9, 2.5))
    for axis, subject in zip(axes, subjects, strict=True):
        for index, (name, table) in enumerate(series.items()):
            time, (value, low, high) = table.loc[subject].index, table.loc[subject].to_numpy().T
            colour, style = f"C{index}" if name else BLUE, "steps-post" if is_steps else "default"
            axis.fill_between(time, low, high, color=colour, alpha=0.2, linewidth=0, step="post" if is_steps else None)
            axis.plot(
                time, value, "o" * is_steps + "-", color=colour, markersize=3.5, label=plain(name), drawstyle=style
            )
        if not title.startswith("expected"):
            axis.set_ylim(0, 1.02)
        name_axes(axis, names.time, title, f"{names.encoding.model.subject} {label(subject)}")
    if "" not in series:
        axes[0].legend(fontsize=7, frameon=False)
    return figure
