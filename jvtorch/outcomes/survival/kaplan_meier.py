"""Risk sets under delayed entry, and what follows from them without a model."""

import numpy as np


def at_risk(entry: np.ndarray, time: np.ndarray, when: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sums of `values` (subjects, ...) over those with entry < t <= time, for each t of `when`."""

    def from_on(times: np.ndarray) -> np.ndarray:
        order = times.argsort()
        tail_sums = np.concatenate([values[order][::-1].cumsum(0)[::-1], 0 * values[:1]])
        return tail_sums[times[order].searchsorted(when)]

    return from_on(time) - from_on(entry) if entry.any() else from_on(time)


def kaplan_meier(entry: np.ndarray, time: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct event times, and the survival before the first and just after each."""
    steps, events = np.unique(time[event > 0], return_counts=True)
    return steps, np.append(1, (1 - events / at_risk(entry, time, steps, np.ones_like(time))).cumprod())


def censoring_curve(duration: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`kaplan_meier` of the censoring. At a tied time, the events come first."""
    return kaplan_meier(0 * duration, np.where(event > 0, np.nextafter(duration, 0), duration), 1 - event)


def follow_up_ends(event: np.ndarray, exposure: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Entries and times (subjects, 2), each event's time replaced by a draw of when its follow-up would have ended."""
    entry, time = exposure.T
    duration = time - entry
    steps, remaining = censoring_curve(duration, event)
    level = remaining[steps.searchsorted(duration)] * random.random(len(event))
    drawn = np.append(steps, duration.max())[(-remaining[1:]).searchsorted(-level)]
    return np.column_stack([entry, np.where(event > 0, np.maximum(entry + drawn, time), time)])
