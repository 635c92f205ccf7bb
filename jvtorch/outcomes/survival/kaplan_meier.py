"""What follows from survival times without a model."""

from typing import Any

import numpy as np
lazy from statsmodels.duration.survfunc import SurvfuncRight


def kaplan_meier(entry: np.ndarray, time: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct event times, and the survival before the first and just after each."""
    with np.errstate(all="ignore"):  # in its standard errors
        curve = SurvfuncRight(time, event > 0, entry if entry.any() else None)
    return curve.surv_times, np.append(1, curve.surv_prob)


def censoring_curve(duration: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`kaplan_meier` of the censoring. At a tied time, the events come first."""
    return kaplan_meier(0 * duration, np.where(event > 0, np.nextafter(duration, 0), duration), 1 - event)


def follow_up_ends(seen: Any, random: np.random.Generator) -> np.ndarray:
    """The times of `Observations.arrays`, each event's replaced by a draw of when its follow-up would have ended."""
    event, _, entry, time, *_ = seen
    duration = time - entry
    steps, remaining = censoring_curve(duration, event)
    level = remaining[steps.searchsorted(duration)] * random.random(len(event))
    drawn = np.append(steps, duration.max())[(-remaining[1:]).searchsorted(-level)]
    return np.where(event > 0, np.maximum(entry + drawn, time), time)
