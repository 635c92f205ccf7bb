"""Whether the visits and Surv() are on one clock."""

import numbers
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from jvtorch.data.cohort import Cohort
from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification
from jvtorch.values import columns

LEAST_COUNT = 10  # fewer subjects or visits than this show no pattern
LEAST_COVERED = 0.1  # of follow-up; years read as months cover a twelfth at most
LEAST_CORRELATION = 0.4


class _Timeline(NamedTuple):
    """The times of measurements, those after the event included, for subjects whose follow-up is known."""

    time: np.ndarray  # (visits,)
    owner: np.ndarray  # (visits,)
    wanted: np.ndarray  # (visits,): false after a fixed `until`. A column could be on the other clock too.
    first: np.ndarray  # (subjects,), as are the rest
    last: np.ndarray
    entry: np.ndarray
    end: np.ndarray
    event: np.ndarray


def clock_doubts(model: Specification, cohort: Cohort, frame: pd.DataFrame) -> Iterator[str]:
    """Compare when the visits happen with when follow-up does."""
    duration = model.follow_up[1]
    if duration is None:
        return
    if not model.time:
        (_, _, entry, end, *_), known = cohort.observations.arrays(), cohort.outcome.isfinite().numpy()
        if _go_together(cohort.counts.numpy()[known], (end - entry)[known]):
            yield (
                f"time=False says that every visit came before follow-up, yet the longer a subject's follow-up "
                f"({duration.text!r}), the more visits it has. If visits went on during follow-up, give their `time`."
            )
        return
    if model.time not in frame or (line := _timeline(model, cohort, frame)) is None:
        return
    clocks = (
        f"{model.time!r} runs from {line.first.min():g} to {line.last.max():g}, and {duration.text!r} from "
        f"{line.end.min():g} to {line.end.max():g}. Both must count from one origin, in one unit."
    )
    if (never_seen := line.first > line.end).mean() > 0.9:
        raise InputError(
            f"For {never_seen.mean():.0%} of the subjects, follow-up ends before the first visit. {clocks} If every "
            "visit came before follow-up began, say time=False."
        )
    if doubt := _visits_run_late(line):
        yield f"{doubt} Are there two clocks? {clocks} If they do, remove the visits that follow the end."
    elif doubt := _visits_stop_early(line):
        yield f"{doubt} Are there two clocks? {clocks} If every visit came before follow-up began, say time=False."


def _timeline(model: Specification, cohort: Cohort, frame: pd.DataFrame) -> _Timeline | None:
    tables, marker = cohort.tables, model.marker_response.variables[0]
    rows = np.flatnonzero(np.append(cohort.outcome.isfinite(), False)[tables.row_owner])
    time = columns.require_numbers(columns.tidy(frame[model.time].iloc[rows])).to_numpy()
    measured = ~np.isnan(time)
    if marker in frame:
        measured &= columns.tidy(frame[marker].iloc[rows]).notna().to_numpy()
    rows, time = rows[measured], time[measured]
    owner, subjects = pd.factorize(tables.row_owner[rows])
    if len(subjects) < LEAST_COUNT:
        return None
    span = pd.Series(time).groupby(owner).agg(["min", "max"]).to_numpy()
    event, _, entry, end, *_ = cohort.observations.select(subjects).arrays()
    until = float(model.until) if isinstance(model.until, numbers.Real) else np.inf
    return _Timeline(time, owner, time <= until, span[:, 0], span[:, 1], entry, end, event > 0)


def _visits_run_late(line: _Timeline) -> str | None:
    """Visits may well go on after an event, but seldom after censoring, and seldom begin after either."""
    never_seen = (line.first > line.end)[line.event]
    if never_seen.sum() >= LEAST_COUNT and never_seen.mean() > 1 / 3:
        return f"{never_seen.mean():.0%} of the events come before the subject's first visit, which leaves it none."
    later = line.wanted & (line.time > line.first[line.owner])  # a first visit at zero suits any unit
    late, censored = line.time > line.end[line.owner], ~line.event[line.owner]
    for among, most, whose in ((later & censored, 1 / 3, "the censored subjects'"), (later, 3 / 4, "all")):
        if late[among].sum() >= LEAST_COUNT and (share := late[among].mean()) > most:
            dropped = (late & ~censored).mean()
            return (
                f"{share:.0%} of {whose} return visits come after the end of follow-up, and {dropped:.0%} of all "
                "visits are left out as after the event."
            )
    return None


def _visits_stop_early(line: _Timeline) -> str | None:
    """Visits may be planned for the start of follow-up alone, but then they stop for reasons of their own."""
    window = float(np.quantile(line.last, 0.99))
    if window <= 0:
        return None
    outlast = line.end > 1.5 * window
    if outlast.mean() > 0.5 and _go_together((line.last - line.first)[outlast], (line.end - line.entry)[outlast]):
        return "Most follow-up seems to end long after the visits, yet the sooner it ends, the sooner they stop."
    gap, covered = np.quantile(line.end, 0.01) / window, window / np.quantile(line.end, 0.9)
    if (line.last <= line.entry).mean() > 0.5:  # so the entries must be what is on another clock
        if gap > 20 or (gap > 2 and np.ptp(np.quantile(line.entry, [0.1, 0.9])) > window):
            return "Follow-up seems to begin long after the last visit."
        return None
    # Those who leave while the visits go on show one clock, if their own visits go on until then and no further.
    left = (line.end < window) & (line.last > line.first)
    agree = left.sum() >= 3 and (line.last <= line.end)[left].mean() > 0.9
    if gap > 2 or (covered < LEAST_COVERED and not agree):
        return f"The visits seem to cover only the first {100 * covered:.2g}% of follow-up."
    return None


def _go_together(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether Spearman's correlation is both large and beyond chance."""
    if len(first) < LEAST_COUNT or np.ptp(first) <= 1e-9 * np.abs(first).max() or not np.ptp(second):
        return False
    correlation = pd.Series(first).rank().corr(pd.Series(second).rank())
    return bool(correlation > max(LEAST_CORRELATION, 4 / len(first) ** 0.5))
