"""Predictive checks of survival times: Kaplan-Meier, and proportional hazards."""

from typing import Any

import numpy as np

from jvtorch.outcomes.checks import Check, Fitted, Statistics, event_statistics
from jvtorch.outcomes.survival.kaplan_meier import kaplan_meier
from jvtorch.values.disclosure import round_quantiles

SURVIVAL_TIMES = 8


def survival_statistics(fitted: Fitted) -> Statistics:
    """See `Family.statistics`."""
    entry, event_times = fitted.observed.entry, np.sort(fitted.observed.time[fitted.observed.value > 0])
    start = np.quantile(entry, 0.1)  # before it, too few are at risk for Kaplan-Meier
    times = np.unique(round_quantiles(event_times, np.linspace(0.1, 0.95, SURVIVAL_TIMES).tolist()))
    events, hazard = event_statistics(fitted), np.exp(fitted.linear[:, :1] - fitted.linear.max())
    design, checks = fitted.standard_design, [Check(f"Kaplan-Meier at {each:.5g}", "survival", each) for each in times]

    def statistics(seen: Any) -> dict[Check, float]:
        time, is_event = seen.time, seen.value > 0
        steps, survival = kaplan_meier(entry, time, is_event & (time > start))
        curve = dict(zip(checks, survival[steps.searchsorted(times, "right")], strict=True))
        # Schoenfeld's residuals against the rank of time.
        sums = _at_risk(entry, time, time[is_event], hazard * np.column_stack([np.ones_like(time), design]))
        lateness = event_times.searchsorted(time[is_event]) / len(event_times)
        trends = (lateness - lateness.sum() / len(lateness)) @ (design[is_event] - sums[:, 1:] / sums[:, :1])
        return fitted.by_column("proportional hazards", trends / len(event_times)) | curve | events(seen)

    return statistics


def _at_risk(entry: np.ndarray, time: np.ndarray, when: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sums of `values` (subjects, ...) over those with entry < t <= time, for each t of `when`."""

    def from_on(times: np.ndarray) -> np.ndarray:
        order = times.argsort()
        tail_sums = np.concatenate([values[order][::-1].cumsum(0)[::-1], 0 * values[:1]])
        return tail_sums[times[order].searchsorted(when)]

    return from_on(time) - from_on(entry) if entry.any() else from_on(time)
