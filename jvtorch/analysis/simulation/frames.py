"""Fill a user's design with a simulated marker and outcome."""

import ast
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.simulation.simulator import Simulator, seeded
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.frames import indexed_columns
from jvtorch.data.limits import column_limits
from jvtorch.data.responses import OutcomeCoding
from jvtorch.data.tables import Tables, tidy_tables, visit_columns
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.pilot import marker_parameters, plain_outcome
from jvtorch.fitting.result import Result
from jvtorch.formulas.inversion import invert
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import PICK, variables
from jvtorch.markers.curves import RisingCurve
from jvtorch.markers.ordinal import RatingScale
from jvtorch.markers.reduction import Floor
from jvtorch.markers.transform import SplineTransform
from jvtorch.parameters.blocks import Population
from jvtorch.parameters.priors import group_of
from jvtorch.values import columns


def simulate_values(
    model: Specification,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    values: Mapping[str, float],
    seed: int | None,
) -> pd.DataFrame:
    """See `JointModel.simulate`."""
    try:
        values = {str(name): float(value) for name, value in dict(values).items()}
    except TypeError, ValueError:
        raise InputError("The values must be a mapping from parameter names to numbers.") from None
    model = replace(model, baseline="weibull") if model.has_follow_up else model
    frame, tables = _read_design(model, visits, subjects)
    encoding = Encoding.learn(model, tables, _levels(model, frame, subjects, values))
    design = _design_cohort(encoding, tables)
    blueprint, population = at_values(encoding, design, values)
    with seeded(seed) as random:
        return _fill(encoding, frame, Simulator(blueprint, design, random).draw(population)[0])


def simulate_fit(result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None, seed: int | None) -> pd.DataFrame:
    """See `Fit.simulate`."""
    encoding = result.blueprint.encoding
    frame, tables = _read_design(encoding.model, visits, subjects, encoding.text_columns)
    design, population = _design_cohort(encoding, tables), result.population()
    with seeded(seed) as random:
        index = int(random.integers(len(population.mean)))
        drawn, _ = Simulator(result.blueprint, design, random).draw(population.select(slice(index, index + 1)))
    return _fill(encoding, frame, drawn)


def at_values(encoding: Encoding, cohort: Cohort, values: Mapping[str, float]) -> tuple[Blueprint, Population]:
    """A blueprint and a population for parameters given by name. Only a cohort with a marker lends them its scales."""
    is_design = bool(cohort.marker.isnan().all())
    curve: RisingCurve | None = SplineTransform.named(values) if encoding.model.transform else None
    if encoding.model.distribution == "ordinal":
        seen = cohort.tables.visits.get(encoding.marker.names[0], cohort.marker)
        curve = RatingScale.named(values, torch.tensor(np.asarray(seen)))
        names = [*curve.cutpoints]
        fixed = [names[place] for place in curve.anchors]
        values = {name: value for name, value in (curve.cutpoints | dict(values)).items() if name not in fixed}
    joint = marker_parameters(encoding, cohort, None if is_design else cohort.marker, curve)
    blueprint = Blueprint(encoding, joint, Floor())
    if encoding.outcome is not None:
        marker = _population(blueprint, {name: values[name] for name in blueprint.names if name in values}, values)
        unscaled = encoding.model.family_type.unscaled(cohort.observations, len(encoding.outcome_levels))
        family = unscaled if is_design else encoding.learn_family(cohort)
        blueprint = blueprint.with_outcome(plain_outcome(blueprint, cohort, marker, family))
    return blueprint, _population(blueprint, values, values)


def _population(blueprint: Blueprint, values: Mapping[str, float], given: Collection[str]) -> Population:
    """`values` are those of `given` that are meant for this blueprint."""
    parameters, names = blueprint.parameters, blueprint.names
    require_known("parameter", values, names)
    if missing := [each.name for each in parameters if each.name not in values and not each.optional]:
        groups = set(map(group_of, names))
        require_known("parameter", [name for name in given if group_of(name) in groups], names)
        raise InputError(f"Simulating needs a value for {', '.join(missing)}.")
    for name, support, _ in parameters:
        if not support.low < (value := values.get(name, 0.0)) < support.high and (value, support.high) != (0, 1):
            raise InputError(f"{name} cannot be {value}.")
    cutpoints = [each.name for each in parameters if each.support.increasing and group_of(each.name) == "cutpoint"]
    if (np.diff([values[name] for name in cutpoints]) <= 0).any():
        raise InputError("The cutpoints must increase.")
    try:
        return blueprint.joint.restore(torch.tensor([[values.get(name, 0.0) for name in names]], dtype=torch.float64))
    except torch.linalg.LinAlgError:
        raise InputError("The values of random_corr or residual_corr do not form a correlation matrix.") from None


def _has(name: str, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> bool:
    return any(
        isinstance(each, pd.DataFrame) and name in each and each[name].notna().any() for each in (frame, subjects)
    )


def _read_design(
    model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None, text_columns: Collection[str] = ()
) -> tuple[pd.DataFrame, Tables]:
    """A copy of the design with an end to each follow-up, and its tables.

    A marker stays missing where it is, and real events keep their place.
    """
    frame = indexed_columns(visits, "visits", model.subject).copy()
    duration = model.follow_up[1]
    for factor in filter(None, [model.outcome_response, duration]):
        if not isinstance(factor.tree, ast.Name) or PICK.fullmatch(factor.text):
            raise InputError(f"Simulating needs a column as the outcome, not {factor.text}.")
    if duration and not _has(duration.text, frame, subjects):
        if not model.time:
            raise InputError(f"Simulating survival needs the end of each follow-up in {duration.text!r}, or a `time`.")
        time = columns.require_numbers(visit_columns(model, frame, subjects, [model.time])[model.time])
        frame[duration.text] = (
            time.reindex(range(len(frame))).groupby(frame[model.subject].array).transform("max").array
        )
    left = (
        model.response_variables
        if _has_events(model, frame, subjects)
        else variables([tuple(filter(None, model.follow_up))])
    )
    wanted, has_marker = (
        list(dict.fromkeys([*left, *model.subject_predictors])),
        _has(model.marker_response.variables[0], frame, None),
    )
    return frame, tidy_tables(model, frame, subjects, wanted, text_columns, has_marker)


def _has_events(model: Specification, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> bool:
    return bool(model.has_follow_up and model.outcome_response and _has(model.outcome_response.text, frame, subjects))


def _levels(
    model: Specification, frame: pd.DataFrame, subjects: pd.DataFrame | None, values: Collection[str]
) -> tuple[str, ...]:
    """The outcome's classes: the model's, those that the cutpoints name, or those of the design's own outcome."""
    family = model.family_type
    if model.outcome_response is None or family.is_number:
        return ()
    if "levels" not in family.takes and not _has_events(model, frame, subjects):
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
    tables = tidy_tables(model, frame, subjects, model.outcome_variables, with_marker=False)
    return OutcomeCoding.learn(model, tables.subjects.dropna()).levels


def _design_cohort(encoding: Encoding, tables: Tables) -> Cohort:
    """The cohort to be filled. Unless it has real events, its outcome is zero wherever one can be drawn."""
    cohort = encoding.cohort(tables, with_marker=False)
    seen = cohort.observations
    if encoding.outcome is None or seen.known.any():
        return cohort
    can_be_drawn = seen.can_be_drawn & (seen.time > seen.entry) & cohort.covariates.isfinite().all(1)
    return replace(cohort, observations=seen._replace(value=seen.value.masked_fill(can_be_drawn, 0)))


def _fill(encoding: Encoding, frame: pd.DataFrame, cohort: Cohort) -> pd.DataFrame:
    model, tables = encoding.model, cohort.tables
    marker = np.full(len(frame), np.nan)
    marker[tables.rows] = invert(model.marker_response, cohort.marker.numpy())
    if cohort.limits is not None:  # undoing the left side may round a censored value off its limit
        bounds, values = column_limits(model, tables.visits), marker[tables.rows]
        nearest = np.take_along_axis(bounds, np.abs(bounds - values[:, None]).argmin(1)[:, None], 1)[:, 0]
        marker[tables.rows] = np.where(cohort.is_exact.numpy(), values, nearest)
    if duration := model.follow_up[1]:
        frame[duration.text] = np.append(cohort.observations.time, np.nan)[tables.row_owner]
        if model.time:
            event_time = cohort.observations.time.where(cohort.outcome > 0, torch.inf).numpy()
            marker[tables.rows[tables.visits[model.time].to_numpy() > event_time[tables.owner]]] = np.nan
    frame[model.marker_response.variables[0]] = marker
    if model.outcome_response is not None:
        outcome = np.append(cohort.outcome, np.nan)[tables.row_owner]
        frame[model.outcome_response.text] = _decode(outcome, encoding.outcome_levels, model.family_type.is_ordered)
    return frame


def _decode(outcome: np.ndarray, levels: tuple[str, ...], ordered: bool) -> object:
    if not levels:
        return outcome
    codes, coded = np.nan_to_num(outcome, nan=-1).astype(int), pd.Series(levels, dtype="str")
    numbers = pd.to_numeric(coded, errors="coerce")
    if numbers.notna().all():
        return numbers.reindex(codes).array
    return pd.Categorical.from_codes(codes, levels, ordered) if len(levels) > 2 else coded.reindex(codes).array
