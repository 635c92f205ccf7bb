"""Fill a user's design with a simulated marker and outcome."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from jvtorch.analysis.simulation.simulator import Simulator, seeded
from jvtorch.data.cohort import Cohort, Encoding, encode_cohort
from jvtorch.data.frames import indexed_columns
from jvtorch.data.tables import tidy_tables, visit_columns
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.pilot import draft_blueprint, with_family
from jvtorch.fitting.result import Result
from jvtorch.formulas.inversion import invert
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import PICK
from jvtorch.joint.parametrisation import Population
from jvtorch.values import columns

OPTIONAL = ("effect_mean", "random_corr", "residual_corr[")  # zero unless given
POSITIVE = ("random_sd", "outcome_sd", "outcome_dispersion", "baseline[shape")
ENDLESS = 1e100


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
    frame = _with_marker(model, visits, subjects)
    model, stand_ins = _stand_in_outcome(model, frame, subjects, values)
    others = subjects if subjects is None else subjects.drop(columns=list(stand_ins), errors="ignore")
    encoding, cohort = encode_cohort(model, frame.assign(**stand_ins), others)
    design = _design_cohort(encoding, frame, subjects)
    if model.kind == "survival":  # its scales come from the real times
        cohort = replace(design, outcome=0 * design.outcome + 1)
    blueprint, population = at_values(encoding, cohort, values)
    with seeded(seed) as random:
        return _fill(encoding, frame, Simulator(blueprint, design, random).draw(population)[0])


def simulate_fit(result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None, seed: int | None) -> pd.DataFrame:
    """See `Fit.simulate`."""
    encoding = result.blueprint.encoding
    frame = _with_marker(encoding.model, visits, subjects)
    design, population = _design_cohort(encoding, frame, subjects), result.population()
    with seeded(seed) as random:
        index = int(random.integers(len(population.mean)))
        drawn, _ = Simulator(result.blueprint, design, random).draw(population.select(slice(index, index + 1)))
    return _fill(encoding, frame, drawn)


def at_values(encoding: Encoding, cohort: Cohort, values: Mapping[str, float]) -> tuple[Blueprint, Population]:
    """A blueprint and a population for parameters given by name. Correlations and effect means left out are zero."""
    for name, value in values.items():
        out_of_range = (name.startswith(POSITIVE) and value <= 0) or (name == "residual_corr" and not 0 <= value < 1)
        if not math.isfinite(value) or out_of_range:
            raise InputError(f"{name} cannot be {value}.")
    blueprint = draft_blueprint(encoding, cohort)
    if encoding.outcome is not None:
        marker = blueprint.without_outcome()
        groups = ("mean", "log_variance", "effect_mean", "random", "residual")
        own = {name: value for name, value in values.items() if name.startswith(groups)}
        blueprint = with_family(blueprint, cohort, _population(marker, own))
    return blueprint, _population(blueprint, values)


def _population(blueprint: Blueprint, values: Mapping[str, float]) -> Population:
    names = blueprint.names
    require_known("parameter", values, names)
    if missing := [name for name in names if name not in values and not name.startswith(OPTIONAL)]:
        raise InputError(f"Simulating needs a value for {', '.join(missing)}.")
    if (np.diff([values[name] for name in names if name.startswith("cutpoint")]) <= 0).any():
        raise InputError("The cutpoints must increase.")
    try:
        return blueprint.maps.restore(blueprint.flat_mean.new_tensor([[values.get(name, 0.0) for name in names]]))
    except torch.linalg.LinAlgError:
        raise InputError("The values of random_corr or residual_corr do not form a correlation matrix.") from None


def _has(name: str, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> bool:
    return any(
        isinstance(each, pd.DataFrame) and name in each and each[name].notna().any() for each in (frame, subjects)
    )


def _with_marker(model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> pd.DataFrame:
    """The design with a harmless marker, which stays missing where it is, and with an end to each follow-up."""
    frame = indexed_columns(visits, "visits", model.subject).copy()
    name = model.marker_response.variables[0]
    stand_in = invert(model.marker_response, 1 + np.arange(len(frame)) / max(1, len(frame)))
    observed = columns.tidy(frame[name]).notna() if name in frame else np.False_
    frame[name] = np.where(observed, stand_in, np.nan) if observed.any() else stand_in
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
    return frame


def _stand_in_outcome(
    model: Specification, frame: pd.DataFrame, subjects: pd.DataFrame | None, values: Mapping[str, float]
) -> tuple[Specification, dict[str, object]]:
    """The model to simulate from, and columns that let it read a design as if it were data."""
    if model.outcome_response is None:
        return model, {}
    name, duration = model.outcome_response.text, model.follow_up[1]
    model = replace(model, baseline="weibull") if duration else model
    if duration and _has(name, frame, subjects):
        return model, {}
    number = pd.factorize(frame[model.subject])[0]
    if model.kind not in ("ordinal", "nominal"):
        model = replace(model, reference={column: level for column, level in model.reference.items() if column != name})
        return model, {name: 1, duration.text: ENDLESS} if duration else {name: number % 2}
    cuts = {match[1]: match[2] for each in values if (match := re.fullmatch(r"cutpoint\[(.*)\|(.*)\]", each))}
    levels = list(model.levels or (set(cuts) - set(cuts.values())))
    while not model.levels and levels and levels[-1] in cuts and len(levels) <= len(cuts):
        levels.append(cuts[levels[-1]])
    if not levels and _has(name, frame, subjects):
        return model, {}
    if not levels:
        raise InputError(f"Simulating needs the classes of {name!r}. Give them as the model's `levels`.")
    return replace(model, levels=levels), {name: pd.Categorical.from_codes(number % len(levels), levels)}


def _design_cohort(encoding: Encoding, frame: pd.DataFrame, subjects: pd.DataFrame | None) -> Cohort:
    """The cohort to be filled, with an outcome of zero wherever one can be drawn. Real events keep their place."""
    model = encoding.model
    if model.follow_up[1] and model.outcome_response and _has(model.outcome_response.text, frame, subjects):
        return encoding.cohort(encoding.tables(frame, subjects, with_outcome=True))
    wanted = [name for factor in filter(None, model.follow_up) for name in factor.variables]
    wanted = [*model.subject_predictors, *wanted]
    cohort = encoding.cohort(tidy_tables(model, frame, subjects, list(dict.fromkeys(wanted)), encoding.text_columns))
    outcome = 0 * (cohort.covariates.sum(1) + cohort.exposure.sum(1))
    if model.follow_up[1]:
        outcome[cohort.exposure[:, 1] <= cohort.exposure[:, 0]] = torch.nan
    return replace(cohort, outcome=outcome)


def _fill(encoding: Encoding, frame: pd.DataFrame, cohort: Cohort) -> pd.DataFrame:
    model, tables = encoding.model, cohort.tables
    marker = np.full(len(frame), np.nan)
    marker[tables.rows] = invert(model.marker_response, cohort.marker.numpy())
    if duration := model.follow_up[1]:
        frame[duration.text] = np.append(cohort.exposure[:, 1], np.nan)[tables.row_owner]
        if model.time:
            event_time = cohort.exposure[:, 1].where(cohort.outcome > 0, torch.inf).numpy()
            marker[tables.rows[tables.visits[model.time].to_numpy() > event_time[tables.owner]]] = np.nan
    frame[model.marker_response.variables[0]] = marker
    if model.outcome_response is not None:
        outcome = np.append(cohort.outcome, np.nan)[tables.row_owner]
        frame[model.outcome_response.text] = _decode(outcome, encoding.outcome_levels, model.kind == "ordinal")
    return frame


def _decode(outcome: np.ndarray, levels: tuple[str, ...], ordered: bool) -> object:
    if not levels:
        return outcome
    codes, coded = np.nan_to_num(outcome, nan=-1).astype(int), pd.Series(levels, dtype="str")
    numbers = pd.to_numeric(coded, errors="coerce")
    if numbers.notna().all():
        return numbers.reindex(codes).array
    return pd.Categorical.from_codes(codes, levels, ordered) if len(levels) > 2 else coded.reindex(codes).array
