"""Risks and marker forecasts for any subjects, from their marker history and covariates alone."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.analysis.prediction.forecast import forecast
from jvtorch.analysis.prediction.risks import risks, with_what_is_ignored
from jvtorch.analysis.subject_effects import visit_counts
from jvtorch.data.composite import AnyEncoding, AnyTables
from jvtorch.data.frames import indexed_columns
from jvtorch.data.ordering import sort_rows
from jvtorch.data.responses import entry_times
from jvtorch.data.subject_ids import match_subjects
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.result import Result
from jvtorch.values import columns

HISTORY_ROWS = 500_000  # visits copied at once, since each landmark has its own history

type Times = Sequence[Any] | pd.DataFrame | str | float


def require_horizon(horizon: object) -> float:
    """Refuse anything but a positive length of time."""
    if not (isinstance(horizon, numbers.Real) and 0 < float(horizon) < math.inf):
        raise InputError(f"`horizon` is a positive length of time; it is {horizon!r}.")
    return float(horizon)


def predict(
    result: Result,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    times: Times | None,
    horizon: float | None,
    event_free_at: float | str | None,
) -> pd.DataFrame:
    """See `Fit.predict`."""
    encoding, tables = _read(result, visits, subjects)
    if not encoding.model.has_follow_up:
        for name in (
            name for name, value in {"horizon": horizon, "event_free_at": event_free_at}.items() if value is not None
        ):
            raise InputError(f"`{name}` is for a survival outcome.")
        if times is not None:
            return _at_times(result, encoding, tables, times)
        if not encoding.outcomes:
            raise InputError("This model has no outcome to predict. Give `times` to forecast the marker.")
        return risks(result, encoding.cohort(tables))

    earliest = np.zeros(len(tables.subjects)) + _event_free(encoding, tables, [subjects, visits], event_free_at)
    if times is not None and horizon is None and not (isinstance(times, str) and times == "visits"):
        return with_what_is_ignored(_survival_curves(result, encoding, tables, times, earliest), encoding)
    usual = next(filter(None, (each.block.family.default_horizon for each in result.outcomes.values())))
    horizon = require_horizon(usual if horizon is None else horizon)
    if times is not None:
        return with_what_is_ignored(_at_times(result, encoding, tables, times, earliest, horizon), encoding)
    tables, since = _survivors(encoding, tables, earliest)
    return with_what_is_ignored(risks(result, encoding.cohort(tables), since[:, None] + [0, horizon]), encoding)


def _read(result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> tuple[Any, AnyTables]:
    encoding = result.blueprint.encoding
    visits, limit = indexed_columns(visits, "visits", encoding.model.subject), encoding.model.until_column
    if limit is not None and not any(limit in each for each in (visits, subjects) if each is not None):
        encoding = replace(encoding, model=encoding.model.changed(until=None))  # a new subject has no such limit yet
    tables = encoding.tables(visits, subjects, with_outcome=False)
    if len(tables.subjects) == 0:
        raise InputError("There is no subject to predict for.")
    for name in set(tables.date_columns) ^ set(result.data.date_columns):
        frames = tables.subjects, *(each.visits for each in tables.markers)
        if any(frame[name].notna().any() for frame in frames if name in frame):
            raise InputError(f"Column {name!r} holds dates in the fitted data or in these, but not in both.")
    return encoding, tables


def _entries(encoding: AnyEncoding, tables: AnyTables) -> np.ndarray:
    return np.max([entry_times(each, tables.subjects) for each in encoding.model.outcomes.values()], axis=0)


def _event_free(
    encoding: AnyEncoding, tables: AnyTables, frames: list[pd.DataFrame | None], given: float | str | None
) -> np.ndarray | float:
    """`event_free_at` for each subject. Of a column's values, it takes the latest."""
    if not isinstance(given, str):
        if not (given is None or (isinstance(given, numbers.Real) and 0 <= float(given) < math.inf)):
            raise InputError(f"`event_free_at` is a time on the clock of Surv(), or a column of them; it is {given!r}.")
        return float(given or 0)
    subject, known = encoding.model.subject, [each for each in frames if each is not None]
    require_known("column for `event_free_at`:", [given], [name for each in known for name in each.columns])
    frame = indexed_columns(next(each for each in known if given in each), "subjects", subject).dropna(subset=subject)
    if columns.holds_dates(frame[given]):
        raise InputError(f"`event_free_at` takes times on the clock of Surv(), but {given!r} holds dates.")
    found, times = np.zeros(len(tables.subjects)), columns.require_numbers(columns.tidy(frame[given]))
    np.fmax.at(found, match_subjects(tables.subjects.index, frame[subject]), times.to_numpy())
    return found


def _survivors(encoding: AnyEncoding, tables: AnyTables, earliest: np.ndarray) -> tuple[AnyTables, np.ndarray]:
    """The tables as they stood at the time that each subject is known to have reached: at least its last visit."""
    reached, time = np.fmax(_entries(encoding, tables), earliest), encoding.model.time
    for each in tables.markers if time else ():
        np.fmax.at(reached, each.owner, each.visits[time].to_numpy())
    # A later row without a marker may hold a covariate.
    return tables.known_at(time, reached, with_untimed=True), reached


def _survival_curves(
    result: Result, encoding: Any, tables: AnyTables, times: Times, earliest: np.ndarray
) -> pd.DataFrame:
    """The risk by each time, given a subject's whole history and its survival so far."""
    time, (known, since) = encoding.model.time or "time", _survivors(encoding, tables, earliest)
    owner, when, _ = _landmarks(tables, encoding, times, time)
    window = np.column_stack([since[owner], when])
    table = pd.concat(
        risks(result, encoding.cohort(known.take(owner[each])), window[each]) for each in _groups(tables, owner)
    )
    table.index = pd.MultiIndex.from_arrays([tables.subjects.index[owner], when], names=[encoding.model.subject, time])
    if not encoding.model.time:
        return table
    markers = _at_times(result, encoding, tables, times, with_risks=False).filter(regex=r"marker(_lower|_upper)?$")
    return table.assign(**{str(name): column.array for name, column in markers.items()})


def _at_times(
    result: Result,
    encoding: Any,
    tables: AnyTables,
    times: Times,
    earliest: np.ndarray | None = None,
    horizon: float | None = None,
    with_risks: bool = True,
) -> pd.DataFrame:
    """Treat each subject at each time as a subject of its own, whose history ends there."""
    if not (time := encoding.time if horizon is None else encoding.model.time):
        raise InputError("Predicting at given times needs the model's `time` column.")
    owner, when, future = _landmarks(tables, encoding, times, time)
    rows, parts = _predictors(encoding, tables, owner, future), []
    for chosen in _groups(tables, owner):
        since, known = when[chosen], tables.take(owner[chosen]).known_at(time, when[chosen])
        if earliest is not None:  # an entry such as last(t) must not see later visits either
            since = np.fmax.reduce([since, earliest[owner[chosen]], _entries(encoding, known)])
        cohort = encoding.cohort(known)
        window = None if horizon is None else since[:, None] + [0, horizon]
        part = risks(result, cohort, window) if encoding.outcomes and with_risks else visit_counts(result, cohort)
        forecasts = (
            [forecast(result, cohort, {prefix: each.iloc[chosen] for prefix, each in rows.items()})] if rows else []
        )
        parts.append(pd.concat([part.reset_index(drop=True), *forecasts], axis=1))
    shown = pd.to_datetime(when, unit="D").round("s") if time in tables.date_columns else when
    return pd.concat(parts).set_axis(
        pd.MultiIndex.from_arrays([tables.subjects.index[owner], shown], names=[encoding.model.subject, time])
    )


def _predictors(
    encoding: AnyEncoding, tables: AnyTables, owner: np.ndarray, future: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """A row for each prediction, of each marker whose predictors are all known there."""
    rows, lacking = {}, list[str]()
    for prefix, part, own in zip(encoding.model.markers, encoding.markers, tables.markers, strict=True):
        needed, varying = part.model.marker_predictors, [*part.varying, *own.varying()]
        if unknown := [name for name in needed if name not in future and name in varying]:
            lacking += unknown
        else:
            given = {name: column.array for name, column in future.items()}
            rows[prefix] = own.traits.iloc[owner].assign(**given)[needed]
    if not rows and not encoding.outcomes:
        names = ", ".join(dict.fromkeys(lacking))
        raise InputError(f"A forecast needs {names} at each time. Give `times` as a frame with those columns.")
    return rows


def _landmarks(
    tables: AnyTables, encoding: AnyEncoding, times: Times, time: str
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Each prediction's subject and time, sorted, and what is known of the markers' predictors there."""
    size = len(tables.subjects)
    wanted = list(dict.fromkeys([time, *(name for each in encoding.markers for name in each.model.marker_predictors)]))
    if isinstance(times, pd.DataFrame):
        given = indexed_columns(times, "times", encoding.model.subject)
        require_known("column in `times`:", [time], given.columns)
        owner = match_subjects(tables.subjects.index, given[encoding.model.subject])
        names = [name for name in wanted if name in given]
        future = pd.DataFrame({name: columns.tidy(given[name], name in encoding.text_columns) for name in names})
    elif isinstance(times, str) and not columns.is_iso_date(times):
        require_known("value of `times`", [times], ["visits"])
        seen = pd.concat(each.visits.filter(wanted).set_axis(each.owner) for each in tables.markers)
        future = seen.groupby([seen.index, seen[time].to_numpy()]).first()
        owner = future.index.get_level_values(0).to_numpy()
    else:
        values = np.unique(columns.require_numbers(columns.tidy(pd.Series(np.atleast_1d(times), name="times"))))
        owner, future = np.repeat(np.arange(size), len(values)), pd.DataFrame({time: np.tile(values, size)})
    when = columns.require_numbers(future[time]).to_numpy()
    if len(when) == 0 or not np.isfinite(when).all():
        raise InputError("`times` must hold one or more times, none of them missing.")
    order = sort_rows(owner, [when])
    return owner[order], when[order], future.iloc[order]


def _groups(tables: AnyTables, owner: np.ndarray) -> list[np.ndarray]:
    """The places in `owner`, in runs whose histories are of a bounded size."""
    visits = np.bincount(np.concatenate([each.owner for each in tables.markers]), minlength=len(tables.subjects))
    group = (visits[owner] + 1).cumsum() // HISTORY_ROWS
    return np.split(np.arange(len(owner)), np.flatnonzero(np.diff(group)) + 1)
