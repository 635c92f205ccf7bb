"""Write a simulated cohort into the user's own columns."""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyCohort, AnyEncoding, competing_places
from jvtorch.data.limits import column_limits
from jvtorch.formulas.inversion import invert
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import Factor
from jvtorch.outcomes.survival.causes import first_events
from jvtorch.values import columns


def event_code(event: Factor) -> str | None:
    """The label that an event such as `status == 2` tests for."""
    match event.tree:
        case ast.Compare(left=ast.Name(), ops=[ast.Eq()], comparators=[ast.Constant(value=code)]):
            return columns.label(code)
    return None


def fill(encoding: AnyEncoding, frame: pd.DataFrame, planned: AnyCohort, cohort: AnyCohort) -> pd.DataFrame:
    """`cohort` was drawn for the design `planned`, whose rows are those of `frame`."""
    owner, model = cohort.markers[0].tables.row_owner, encoding.model
    time = (
        columns.require_numbers(columns.tidy(frame[model.time])).to_numpy()
        if model.time and model.has_follow_up
        else None
    )
    is_over, groups = np.zeros(len(frame), bool), competing_places(encoding)
    for group in groups:
        first = first_events([cohort.outcomes[place].observations for place in group])
        cause, end, entry = (np.append(each, np.nan)[owner] for each in (first.value, first.time, first.entry))
        timing = encoding.outcomes[group[0]].model
        if timing.interval:
            closing = np.append(planned.outcomes[group[0]].observations.time, np.nan)[owner]
            free, seen = _inspected(owner, time, entry, end, closing)
            end = np.where(cause > 0, seen, end)
            frame[timing.interval[0]], frame[timing.interval[1]] = (
                np.where(cause > 0, free, end),
                np.where(cause > 0, seen, np.nan),
            )
        else:
            _write_events(
                frame, [encoding.outcomes[place] for place in group], _write_ends(frame, timing, owner, end, cause)
            )
        is_over |= time is not None and (cause > 0) & (time > end)
    for part, own in zip(encoding.markers, cohort.markers, strict=True):
        frame[part.model.marker_response.variables[0]] = np.where(is_over, np.nan, _marker(part.model, own, len(frame)))
    for part, own in zip(encoding.outcomes, cohort.outcomes, strict=True):
        if not part.model.has_follow_up:
            values = np.append(own.outcome, np.nan)[owner]
            frame[part.model.outcome_text] = _decode(values, part.outcome_levels, part.model.family_type.is_ordered)
    return frame


def _marker(model: Specification, cohort: Cohort, size: int) -> np.ndarray:
    marker, values = np.full(size, np.nan), invert(model.marker_response, cohort.marker.numpy())
    if cohort.limits is not None:  # undoing the left side may round a censored value off its limit
        bounds = column_limits(model, cohort.tables.visits)
        nearest = np.take_along_axis(bounds, np.abs(bounds - values[:, None]).argmin(1)[:, None], 1)[:, 0]
        values = np.where(cohort.is_exact.numpy(), values, nearest)
    marker[cohort.tables.rows] = values
    return marker


def _inspected(
    owner: np.ndarray, time: np.ndarray | None, entry: np.ndarray, end: np.ndarray, closing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By row, the looks on either side of each `end`. There is one at entry, at each visit, and at `closing`."""
    looks = pd.Series(closing if time is None else time)
    before, after = looks.where(looks < end).groupby(owner), looks.where(looks >= end).groupby(owner)
    return np.fmax(entry, before.transform("max").to_numpy()), np.fmin(closing, after.transform("min").to_numpy())


def _write_ends(
    frame: pd.DataFrame, model: Specification, owner: np.ndarray, end: np.ndarray, cause: np.ndarray
) -> np.ndarray:
    """Returns each row's cause. Start and stop rows have it on the last, and are blank after that."""
    entry, duration = model.follow_up
    assert duration is not None
    start = columns.tidy(frame[entry.text]).set_axis(owner) if entry and entry.text in frame else None
    if start is None or start.groupby(level=0).nunique().max() <= 1:
        frame[duration.text] = end
        return cause
    is_open = start.to_numpy() < end
    is_last = start.to_numpy() == start.where(is_open).groupby(level=0).transform("max").to_numpy()
    frame[duration.text] = np.select([is_last, is_open], [end, columns.tidy(frame[duration.text])], np.nan)
    return np.select([is_last, is_open], [cause, 0 * cause], np.nan)


def _write_events(frame: pd.DataFrame, causes: list[Encoding], cause: np.ndarray) -> None:
    """A column that several causes share has 0, or "censored", where there is no event."""
    shared: dict[str, dict[int, str]] = {}
    for number, part in enumerate(causes, 1):
        event = part.model.outcome_response
        assert event is not None
        if code := event_code(event):
            shared.setdefault(event.variables[0], {})[number] = code
        else:
            frame[event.text] = _decode((cause == number) + 0 * cause, part.outcome_levels, False)
    for name, codes in shared.items():
        free = next(str(each) for each in range(len(codes) + 1) if str(each) not in codes.values())
        none = free if columns.are_numbers(codes.values()) else "censored"
        frame[name] = _labelled(cause, [codes.get(number, none) for number in range(len(causes) + 1)])


def _labelled(places: np.ndarray, labels: Sequence[str]) -> Any:
    coded = pd.Series(labels, dtype="str")
    values = pd.to_numeric(coded) if columns.are_numbers(labels) else coded
    return values.reindex(np.nan_to_num(places, nan=-1).astype(int)).array


def _decode(outcome: np.ndarray, levels: tuple[str, ...], ordered: bool) -> Any:
    if len(levels) > 2 and not columns.are_numbers(levels):
        return pd.Categorical.from_codes(np.nan_to_num(outcome, nan=-1).astype(int), levels, ordered)
    return _labelled(outcome, levels) if levels else outcome
