"""Risks and marker forecasts for any subjects, from their marker history and covariates alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.chunks import PLACEMENT_STEPS, effect_draws, integrands
from jvtorch.analysis.subject_effects import DRAWS_EACH, POPULATION_DRAWS, mean_and_interval
from jvtorch.blueprint import Reduced
from jvtorch.data import columns
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.specification import PICK, source_column
from jvtorch.data.syntax import variables
from jvtorch.data.tables import Tables, indexed_columns, match_subjects, tidy_tables, visit_columns
from jvtorch.density.families import FAMILIES
from jvtorch.density.quadrature import stretched_rule
from jvtorch.errors import InputError, require_known
from jvtorch.result import Result

RISK_DRAWS = 200
HISTORY_ROWS = 500_000  # visits copied at once, since each landmark has its own history

Times: TypeAlias = Sequence[Any] | pd.DataFrame | str | float


def predict(result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None, times: Times | None) -> pd.DataFrame:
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
    if times is None:
        if encoding.covariates is None:
            raise InputError("This model has no outcome to predict. Give `times` to forecast the marker.")
        cohort = encoding.cohort(tables)
        return risks(result, cohort, result.blueprint.reduce(cohort))
    if encoding.time is None:
        raise InputError("Predicting at given times needs the model's `time` column.")
    return _at_times(result, encoding, visits, subjects, tables, times)


def risks(result: Result, cohort: Cohort, reduced: Reduced) -> pd.DataFrame:
    """Each subject's risk given its marker, averaged over the posterior, with that risk's 95% interval."""
    nodes = max(result.run.nodes, 15)
    rule = stretched_rule(nodes, PLACEMENT_STEPS, torch.float64)
    family = FAMILIES[result.blueprint.encoding.model.family]
    table = np.empty((len(cohort.counts), 3))
    for chunk, integrand in integrands(reduced, result.population(RISK_DRAWS), nodes):
        deviation, log_weights = rule.place(integrand)
        node = integrand.node(deviation)
        risk = family.log_expected(deviation.new_ones(()), *integrand.predictor_moments(node)).exp()
        table[chunk] = mean_and_interval(((integrand.log_marker(node) + log_weights).softmax(1) * risk).sum(1))
    table[cohort.covariates.isnan().any(1).numpy()] = np.nan
    frame = pd.DataFrame(table, cohort.ids, ["risk", "2.5%", "97.5%"])
    return frame.assign(visits=cohort.counts.numpy())


def _at_times(
    result: Result,
    encoding: Encoding,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    tables: Tables,
    times: Times,
) -> pd.DataFrame:
    """Treat each subject at each time as a subject of its own, whose history ends there."""
    model, time = encoding.model, str(encoding.time)
    needed = variables(model.marker_terms + model.random_terms)
    owner, when, future = _landmarks(tables, encoding, times)
    can_forecast = all(name in future or name not in encoding.varying for name in needed)
    if not can_forecast and encoding.covariates is None:
        lacking = [name for name in needed if name not in future and name in encoding.varying]
        raise InputError(
            f"A forecast needs {', '.join(lacking)} at each time. Give `times` as a frame with those columns."
        )
    steady = [name for name in needed if name not in encoding.varying and name not in future]
    unpicked = [name for name in model.covariates if not PICK.fullmatch(name)]
    constant = list(dict.fromkeys([*unpicked, *steady, *filter(None, [model.until_column])]))
    per_subject = tidy_tables(model, visits, subjects, constant, encoding.text_columns).subjects
    history = _History(encoding, visits, subjects, tables)
    parts = []
    for chosen in _groups(history.counts[owner]):
        cohort = encoding.cohort(history.up_to(owner[chosen], when[chosen], per_subject))
        reduced = result.blueprint.reduce(cohort)
        part = pd.DataFrame({"visits": cohort.counts.numpy()})
        if encoding.covariates is not None:
            part = risks(result, cohort, reduced).reset_index(drop=True)
        if can_forecast:
            rows = per_subject.iloc[owner[chosen]].assign(
                **{name: column.array[chosen] for name, column in future.items()}
            )
            part[["marker", "marker_lower", "marker_upper"]] = _forecast(result, reduced, rows[needed])
        parts.append(part)
    shown = pd.to_datetime(when, unit="D").round("s") if time in tables.date_columns else when
    return pd.concat(parts).set_axis(
        pd.MultiIndex.from_arrays([tables.subjects.index[owner], shown], names=[model.subject, time])
    )


class _History:
    """The user's rows by subject, to be cut off at any time. Rows without a marker may still hold a covariate."""

    def __init__(self, encoding: Encoding, visits: pd.DataFrame, subjects: pd.DataFrame | None, tables: Tables) -> None:
        self.encoding, model = encoding, encoding.model
        picked = [source_column(name) for name in model.covariates if PICK.fullmatch(name)]
        self.rows = visit_columns(
            model, visits, subjects, [*model.visit_variables, str(encoding.time), *picked], encoding.text_columns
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
        return tidy_tables(self.model, rows, subjects, self.model.covariates)


def _landmarks(tables: Tables, encoding: Encoding, times: Times) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Each prediction's subject and time, sorted, and what is known of the marker's predictors there."""
    time, size = str(encoding.time), len(tables.subjects)
    if isinstance(times, pd.DataFrame):
        given = indexed_columns(times, "times", encoding.model.subject)
        require_known("column in `times`:", [time], given.columns)
        owner = match_subjects(tables.subjects.index, given[encoding.model.subject])
        names = [
            name
            for name in dict.fromkeys([time, *variables(encoding.model.marker_terms + encoding.model.random_terms)])
            if name in given
        ]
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
    order = np.lexsort([when, owner])
    return owner[order], when[order], future.iloc[order]


def _groups(sizes: np.ndarray) -> Iterator[np.ndarray]:
    group = (sizes + 1).cumsum() // HISTORY_ROWS
    yield from np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(group)) + 1)


def _forecast(result: Result, reduced: Reduced, rows: pd.DataFrame) -> np.ndarray:
    """The mean and 95% interval of a new measurement at each subject's row, (subjects, 3)."""
    maps, encoding = result.blueprint.maps, result.blueprint.encoding
    known = rows.notna().all(axis=1).to_numpy(copy=True)
    fixed, random = (
        torch.full((len(rows), len(design.names)), torch.nan, dtype=torch.float64)
        for design in (encoding.fixed, encoding.random)
    )
    fixed[known], random[known] = (
        torch.from_numpy(design.matrix(rows[known])) for design in (encoding.fixed, encoding.random)
    )
    population = result.population(POPULATION_DRAWS)
    mean, centre = maps.user_mean(population), maps.user_centre(population)[:, None, None, :-1]
    count = len(mean) * DRAWS_EACH
    strata = torch.randperm(count, generator=torch.Generator().manual_seed(0)).double()
    noise = torch.special.ndtri((strata + 0.5) / count)[:, None]
    table = np.empty((len(rows), 3))
    for chunk, effects in effect_draws(reduced, population, DRAWS_EACH, False, result.run.nodes):
        curve = ((mean @ fixed[chunk].T)[:, None] + ((effects[..., :-1] - centre) * random[chunk]).sum(3)).flatten(0, 1)
        table[chunk] = mean_and_interval(curve + noise * (effects[..., -1].flatten(0, 1) / 2).exp())
        table[chunk, 0] = curve.mean(0)
    return table
