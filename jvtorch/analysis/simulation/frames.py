"""Read a user's design, and fill it with a simulated cohort."""

import ast
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.analysis.simulation.filling import event_code, fill
from jvtorch.analysis.simulation.simulator import seeded, simulator_of
from jvtorch.analysis.simulation.values import at_values
from jvtorch.data.cohort import Encoding
from jvtorch.data.composite import AnyCohort, CompositeEncoding
from jvtorch.data.composite_tables import CompositeReader, as_the_data_need
from jvtorch.data.frames import indexed_columns
from jvtorch.data.tables import tidy_tables, visit_columns
from jvtorch.errors import InputError
from jvtorch.fitting.result import Result
from jvtorch.formulas.composite import Composite, Model
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import PICK, variables
from jvtorch.parameters.prefixes import choices_for
from jvtorch.values import columns


def simulate_values(
    model: Model, visits: pd.DataFrame, subjects: pd.DataFrame | None, values: Mapping[str, float], seed: int | None
) -> pd.DataFrame:
    """See `JointModel.simulate`."""
    try:
        values = {str(name): float(value) for name, value in dict(values).items()}
    except TypeError, ValueError:
        raise InputError("The values must be a mapping from parameter names to numbers.") from None
    model = as_the_data_need(model.changed(baseline="weibull") if model.has_follow_up else model, visits, subjects)
    frame, tables = _read_design(model, visits, subjects)
    levels = [_levels(each, frame, subjects, choices_for(prefix, values)) for prefix, each in model.outcomes.items()]
    if isinstance(model, Composite):
        encoding: Any = CompositeEncoding.learn(model, tables, levels)
    else:
        encoding = Encoding.learn(model, tables, next(iter(levels), ()))
    design = _design_cohort(encoding, tables)
    blueprint, population = at_values(encoding, design, values)
    with seeded(seed) as random:
        simulator = simulator_of(blueprint, design, random)
        return fill(encoding, frame, simulator.cohort, simulator.draw(population)[0])


def simulate_fit(result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None, seed: int | None) -> pd.DataFrame:
    """See `Fit.simulate`."""
    encoding, population = result.blueprint.encoding, result.population()
    frame, tables = _read_design(encoding.model, visits, subjects, encoding)
    with seeded(seed) as random:
        index = int(random.integers(len(population.mean)))
        simulator = simulator_of(result.blueprint, _design_cohort(encoding, tables), random)
        return fill(encoding, frame, simulator.cohort, simulator.draw(population.select(slice(index, index + 1)))[0])


def _has(name: str, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> bool:
    return any(
        isinstance(each, pd.DataFrame) and name in each and each[name].notna().any() for each in (frame, subjects)
    )


def _read_design(
    model: Model, visits: pd.DataFrame, subjects: pd.DataFrame | None, fitted: Any = None
) -> tuple[pd.DataFrame, Any]:
    """A copy of the design with an end to each follow-up, and its tables, as any `fitted` encoding reads them.

    A marker stays missing where it is, and real events keep their place.
    """
    frame, wanted = indexed_columns(visits, "visits", model.subject).copy(), []
    for outcome in model.outcomes.values():
        _add_end(outcome, frame, subjects)
        timing = variables([tuple(filter(None, outcome.follow_up))])
        wanted += outcome.response_variables if _has_events(outcome, frame, subjects) else timing
    has_markers = all(_has(each.marker_response.variables[0], frame, None) for each in model.markers.values())
    text_columns = fitted.text_columns if fitted else ()
    if not isinstance(model, Composite):
        wanted = list(dict.fromkeys([*wanted, *model.subject_predictors]))
        return frame, tidy_tables(model, frame, subjects, wanted, text_columns, has_markers)
    reader = CompositeReader(model, frame, subjects, text_columns)
    if reader.episodes and reader.episodes.start not in frame:
        raise InputError("Simulating fills one table, so start and stop rows must be those of `visits`.")
    return frame, reader.tables(wanted, fitted.changing if fitted else reader.changing(), has_markers)


def _add_end(model: Specification, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> None:
    """Without a column for it, follow-up ends at a subject's last visit."""
    duration, event = model.follow_up[1], model.outcome_response
    for factor in filter(None, [None if duration and event and event_code(event) else event, duration]):
        if not isinstance(factor.tree, ast.Name) or PICK.fullmatch(factor.text):
            raise InputError(f"Simulating needs a column as the outcome, not {factor.text}.")
    if duration is None:
        return
    end, *first_seen = model.interval[:2] or [duration.text]
    for name in (name for name in first_seen if not _has(name, frame, subjects)):
        frame[name] = np.nan
    if not _has(end, frame, subjects):
        if not model.time:
            raise InputError(f"Simulating survival needs the end of each follow-up in {end!r}, or a `time`.")
        time = columns.require_numbers(visit_columns(model, frame, subjects, [model.time])[model.time])
        frame[end] = time.reindex(range(len(frame))).groupby(frame[model.subject].array).transform("max").array


def _has_events(model: Specification, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> bool:
    event = model.interval[1:2] or model.response_variables[-1:]
    return model.has_follow_up and _has(event[0], frame, subjects)


def _levels(
    model: Specification, frame: pd.DataFrame, subjects: pd.DataFrame | None, values: Collection[str]
) -> tuple[str, ...]:
    """The outcome's classes: the model's, those that the cutpoints name, or those of the design's own outcome."""
    family = model.family_type
    if model.outcome_response is None or family.is_number:
        return ()
    is_coded = model.interval or not isinstance(model.outcome_response.tree, ast.Name)
    if "levels" not in family.takes and (is_coded or not _has_events(model, frame, subjects)):
        return "0", "1"
    name = model.outcome_response.text
    cuts = {match[1]: match[2] for each in values if (match := re.fullmatch(r"cutpoint\[(.*)\|(.*)\]", each))}
    levels = list(model.levels or (set(cuts) - set(cuts.values())))
    while not model.levels and levels and levels[-1] in cuts and len(levels) <= len(cuts):
        levels.append(cuts[levels[-1]])
    if levels:
        return family.levels(pd.Series(levels, dtype="category", name=name), levels, model.reference.get(name))
    if not _has(name, frame, subjects):
        raise InputError(f"Simulating needs the classes of {name!r}. Give them as the model's `levels`.")
    given = next(each[name] for each in (frame, subjects) if each is not None and name in each)
    return family.levels(columns.tidy(given).dropna(), model.levels, model.reference.get(name))


def _design_cohort(encoding: Any, tables: Any) -> AnyCohort:
    """The cohort to be filled. An outcome without real events is zero wherever one can be drawn."""
    cohort, observations = encoding.cohort(tables, with_marker=False), []
    for own in cohort.outcomes:
        seen = own.observations
        can_be_drawn = seen.can_be_drawn & (seen.time > seen.entry) & own.covariates.isfinite().all(1)
        observations.append(seen if seen.known.any() else seen._replace(value=seen.value.masked_fill(can_be_drawn, 0)))
    return cohort.with_observations(observations) if observations else cohort
