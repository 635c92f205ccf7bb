"""Risks and marker forecasts for any subjects, from their marker history and covariates alone."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.analysis.prediction.forecast import forecast
from jvtorch.analysis.prediction.risks import risks
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.frames import indexed_columns
from jvtorch.data.ordering import sort_rows
from jvtorch.data.subject_ids import match_subjects
from jvtorch.data.tables import Tables, tidy_tables, visit_columns
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.result import Result
from jvtorch.formulas.terms import PICK, source_column
from jvtorch.values import columns

HISTORY_ROWS = 500_000  # visits copied at once, since each landmark has its own history

type Times = Sequence[Any] | pd.DataFrame | str | float


def require_horizon(horizon: object) -> float:
    """Refuse anything but a positive length of time."""
    if not (isinstance(horizon, numbers.Real) and 0 < float(horizon) < math.inf):
        raise InputError(f"`horizon` is a positive length of time; it is {horizon!r}.")
    return float(horizon)


def predict(
    result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None, times: Times | None, horizon: float | None
) -> pd.DataFrame:
    """See `Fit.predict`."""
    encoding = result.blueprint.encoding
    visits = indexed_columns(visits, "visits", encoding.model.subject)
    limit = encoding.model.until_column
    if limit is not None and not any(limit in each for each in (visits, subjects) if each is not None):
        encoding = replace(encoding, model=replace(encoding.model, until=None))  # a new subject has no such limit yet
    tables = encoding.tables(visits, subjects, with_outcome=False)
    if len(tables.subjects) == 0:
        raise InputError("There is no subject to predict for.")
    for name in set(tables.date_columns) ^ set(result.data.date_columns):
        if any(table[name].notna().any() for table in (tables.visits, tables.subjects) if name in table):
            raise InputError(f"Column {name!r} holds dates in the fitted data or in these, but not in both.")
    if encoding.model.has_follow_up:
        if times is not None and horizon is None and not (isinstance(times, str) and times == "visits"):
            return _survival_curves(result, encoding, visits, subjects, tables, times)
        horizon = require_horizon(result.blueprint.joint.outcome.family.default_horizon if horizon is None else horizon)
    elif horizon is not None:
        raise InputError("`horizon` is for a survival outcome.")
    if times is None:
        if encoding.covariates is None:
            raise InputError("This model has no outcome to predict. Give `times` to forecast the marker.")
        if horizon is None:
            cohort = encoding.cohort(tables)
            return risks(result, cohort, result.integrator(cohort))
        cohort, since = _survivors(encoding, tables)
        return risks(result, cohort, result.integrator(cohort), since[:, None] + [0, horizon])
    if not (encoding.time if horizon is None else encoding.model.time):
        raise InputError("Predicting at given times needs the model's `time` column.")
    return _at_times(result, encoding, visits, subjects, tables, times, horizon)


def _survivors(encoding: Encoding, tables: Tables) -> tuple[Cohort, np.ndarray]:
    """The cohort as it stood at the time that each subject is known to have reached: its entry, or its last visit."""
    assert encoding.outcome is not None
    reached = np.nan_to_num(encoding.outcome.observations(tables.subjects).entry.numpy())
    if time := encoding.model.time:
        np.fmax.at(reached, tables.owner, tables.visits[time].to_numpy())
        # A later row without a marker may hold a covariate. A visit without a time is taken as past.
        tables = replace(tables, subjects=tables.known_at(time, reached).subjects)
    return encoding.cohort(tables), reached


def _survival_curves(
    result: Result,
    encoding: Encoding,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    tables: Tables,
    times: Times,
) -> pd.DataFrame:
    """The risk by each time, given a subject's whole history and its survival so far."""
    model, (cohort, since) = encoding.model, _survivors(encoding, tables)
    owner, when, _ = _landmarks(tables, encoding, times, model.time or "time")
    window = np.column_stack([since[owner], when])
    table = risks(result, cohort, result.integrator(cohort), window, owner)
    table.index = pd.MultiIndex.from_arrays([table.index, when], names=[model.subject, model.time or "time"])
    if not model.time:
        return table
    markers = _at_times(result, encoding, visits, subjects, tables, times, None, with_risks=False).filter(like="marker")
    return table.assign(**{str(name): column.array for name, column in markers.items()})


def _at_times(
    result: Result,
    encoding: Encoding,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    tables: Tables,
    times: Times,
    horizon: float | None,
    with_risks: bool = True,
) -> pd.DataFrame:
    """Treat each subject at each time as a subject of its own, whose history ends there."""
    model, time = encoding.model, str(encoding.time)
    needed = model.marker_predictors
    owner, when, future = _landmarks(tables, encoding, times, time)
    can_forecast = all(name in future or name not in encoding.varying for name in needed)
    if not can_forecast and encoding.covariates is None:
        lacking = [name for name in needed if name not in future and name in encoding.varying]
        raise InputError(
            f"A forecast needs {', '.join(lacking)} at each time. Give `times` as a frame with those columns."
        )
    steady = [name for name in needed if name not in encoding.varying and name not in future]
    unpicked = [name for name in tables.subjects.columns if not PICK.fullmatch(name)]
    constant = list(dict.fromkeys([*unpicked, *steady, *filter(None, [model.until_column])]))
    per_subject = tidy_tables(model, visits, subjects, constant, encoding.text_columns).subjects
    history = _History(encoding, visits, subjects, tables)
    parts = []
    for chosen in _groups(history.counts[owner]):
        cohort = encoding.cohort(history.up_to(owner[chosen], when[chosen], per_subject))
        integrator = result.integrator(cohort)
        part = pd.DataFrame({"visits": cohort.counts.numpy()})
        if encoding.covariates is not None and with_risks:
            window = None
            if horizon is not None:
                window = np.fmax(cohort.observations.entry.numpy(), when[chosen]).clip(0)[:, None] + [0, horizon]
            part = risks(result, cohort, integrator, window).reset_index(drop=True)
        if can_forecast:
            rows = per_subject.iloc[owner[chosen]].assign(
                **{name: column.array[chosen] for name, column in future.items()}
            )
            part[["marker", "marker_lower", "marker_upper"]] = forecast(result, cohort, integrator, rows[needed])
        parts.append(part)
    shown = pd.to_datetime(when, unit="D").round("s") if time in tables.date_columns else when
    return pd.concat(parts).set_axis(
        pd.MultiIndex.from_arrays([tables.subjects.index[owner], shown], names=[model.subject, time])
    )


class _History:
    """The user's rows by subject, to be cut off at any time. Rows without a marker may still hold a covariate."""

    def __init__(self, encoding: Encoding, visits: pd.DataFrame, subjects: pd.DataFrame | None, tables: Tables) -> None:
        self.encoding, self.wanted, model = encoding, list(tables.subjects.columns), encoding.model
        picked = [source_column(name) for name in self.wanted if PICK.fullmatch(name)]
        self.rows = visit_columns(
            model,
            visits,
            subjects,
            [*model.visit_variables, *model.limit_columns, str(encoding.time), *picked],
            encoding.text_columns,
        )
        owner = tables.row_owner[tables.row_owner >= 0]
        self.rows = self.rows.iloc[owner.argsort(kind="stable")]
        self.counts = np.bincount(owner, minlength=len(tables.subjects))
        # Tidy dates are numbers, so the limit must be one too.
        is_time = model.until is not None and model.until_column is None
        self.model = replace(model, until=float(columns.tidy(pd.Series([model.until])).iloc[0])) if is_time else model

    def up_to(self, owner: np.ndarray, when: np.ndarray, per_subject: pd.DataFrame) -> Tables:
        """Tables with a subject for each (owner, when), numbered in that order."""
        counts, starts = self.counts[owner], (self.counts.cumsum() - self.counts)[owner]
        number = np.repeat(np.arange(len(owner)), counts)
        places = (starts - counts.cumsum() + counts)[number] + np.arange(len(number))
        rows = self.rows.iloc[places].reset_index(drop=True)
        rows = rows.assign(**{self.model.subject: number})[rows[self.encoding.time].to_numpy() <= when[number]]
        subjects = per_subject.iloc[owner].reset_index(drop=True).assign(**{self.model.subject: np.arange(len(owner))})
        return tidy_tables(self.model, rows, subjects, self.wanted)


def _landmarks(
    tables: Tables, encoding: Encoding, times: Times, time: str
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Each prediction's subject and time, sorted, and what is known of the marker's predictors there."""
    size = len(tables.subjects)
    if isinstance(times, pd.DataFrame):
        given = indexed_columns(times, "times", encoding.model.subject)
        require_known("column in `times`:", [time], given.columns)
        owner = match_subjects(tables.subjects.index, given[encoding.model.subject])
        names = [name for name in dict.fromkeys([time, *encoding.model.marker_predictors]) if name in given]
        future = pd.DataFrame({name: columns.tidy(given[name], name in encoding.text_columns) for name in names})
    elif isinstance(times, str) and not columns.is_iso_date(times):
        require_known("value of `times`", [times], ["visits"])
        first = (
            ~pd.MultiIndex.from_arrays([tables.owner, tables.visits[time]]).duplicated()
            & tables.visits[time].notna().to_numpy()
        )
        owner, future = tables.owner[first], tables.visits[first].drop(columns=encoding.model.marker_response.variables)
    else:
        values = np.unique(columns.require_numbers(columns.tidy(pd.Series(np.atleast_1d(times), name="times"))))
        owner, future = np.repeat(np.arange(size), len(values)), pd.DataFrame({time: np.tile(values, size)})
    when = columns.require_numbers(future[time]).to_numpy()
    if len(when) == 0 or not np.isfinite(when).all():
        raise InputError("`times` must hold one or more times, none of them missing.")
    order = sort_rows(owner, [when])
    return owner[order], when[order], future.iloc[order]


def _groups(sizes: np.ndarray) -> Iterator[np.ndarray]:
    group = (sizes + 1).cumsum() // HISTORY_ROWS
    yield from np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(group)) + 1)
