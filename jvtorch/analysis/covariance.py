"""The covariance that a fit implies among one subject's visits, and the intraclass correlation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.parts import by_part, share_out
from jvtorch.data.cohort import Encoding
from jvtorch.errors import InputError
from jvtorch.fitting.covariance_design import grid_slots
from jvtorch.fitting.result import Result
from jvtorch.formulas.terms import variables
from jvtorch.markers.residuals import carried_over
from jvtorch.parameters.algebra import total
from jvtorch.parameters.normal_rules import normal_rule
from jvtorch.values import columns

DRAWS, MOST_TIMES, INERTIA_NODES = 2000, 100, 31


def lacking_columns(encoding: Encoding) -> list[str]:
    """The random terms' columns that change between visits and are not the time, which only the user can supply."""
    return [
        name for name in variables(encoding.model.random_terms) if name in encoding.varying and name != encoding.time
    ]


def _visits(encoding: Encoding, times: Sequence[Any] | None, at: Mapping[str, Any] | None) -> pd.DataFrame:
    """A row per time, with the other predictors at `at`, or else at their mean or reference level."""
    model, at = encoding.model, dict(at or {})
    names = [name for name in model.marker_predictors if name != encoding.time]
    if lacking := [name for name in lacking_columns(encoding) if name not in at]:
        raise InputError(f"The random terms use {lacking[0]}, which changes between visits. Give its values in `at`.")
    if encoding.time is None and times is not None:
        # With no column to stand for, `times` would silently leave the variance's own at their means.
        for name in variables(model.spread_terms):
            if name in encoding.varying and name not in at:
                raise InputError(f"The model has no `time` for `times` to set. Give one, or give {name} in `at`.")
    if times is None and encoding.time is None:
        times = list(range(1, 1 + max((len(value) for value in at.values() if np.ndim(value)), default=2)))
    elif times is None and not (times := encoding.typical_times):
        raise InputError(f"Too few subjects share any value of {encoding.time} to take it as typical. Give `times`.")
    when = columns.require_numbers(columns.tidy(pd.Series(np.atleast_1d(times), name="times")))
    if not 1 <= len(when) <= MOST_TIMES or not np.isfinite(when).all():
        raise InputError(f"`times` must hold from 1 to {MOST_TIMES} times, none of them missing.")
    frame = pd.DataFrame({encoding.time or "visit": when})
    for name in names:
        levels = encoding.marker_levels.get(name)
        value: Any = at.get(name, levels[0] if levels else encoding.typical_visit.get(name))
        if np.ndim(value) and len(value) != len(frame):
            raise InputError(f"In `at`, {name} needs one value, or one for each of the {len(frame)} times.")
        frame[name] = columns.tidy(pd.Series(value, frame.index, object, name), name in encoding.text_columns)
    return frame.set_axis(pd.Index(["in `times`"] * len(frame)))


def _parts(result: Result, frame: pd.DataFrame) -> tuple[Tensor, Tensor]:
    """The covariances from the subjects' coefficients and from the residuals, each (draws, times, times)."""
    joint, encoding = result.blueprint.joint, result.blueprint.encoding
    population, time = result.population(DRAWS), frame.iloc[:, 0]
    designs, layout, times = encoding.visit_designs(frame), joint.layout, torch.tensor(time.to_numpy())
    if joint.residuals.grid:
        grid_slots(joint.residuals, time)
    if result.maximum is not None:
        population = joint.restore(torch.cat([result.maximum.inside[None], joint.report(population)]))
    # Over the whole population, what covariates explain of the effects is part of their spread.
    factor = joint.effects.basis @ torch.cat([population.scale_tril, joint.marker.shifts.slopes(population.shift)], 2)
    loadings = designs.random @ factor[:, layout.coefficients]
    if joint.between is not None:
        loadings = loadings * (joint.between.report(population) @ designs.between.T / 2).exp()[..., None]
    # The mean over subjects of a product of two lognormal SDs, times their correlation.
    of_sd = (factor[:, layout.log_variance, None] + designs.own_variance @ factor[:, layout.variance_slopes]) / 2
    gram = of_sd @ of_sd.mT
    log_sd = (
        joint.marker.log_variance(population.log_variance) @ designs.variance.T + gram.diagonal(dim1=1, dim2=2)
    ) / 2
    within = (log_sd[:, :, None] + log_sd[:, None] + gram).exp() * joint.distribution.variance(population)[
        :, None, None
    ]
    if not layout.inertia:
        return loadings @ loadings.mT, within * joint.residuals.correlation(joint.residuals.report(population), times)
    own, gaps = factor[:, layout.further["inertia"], :, None], (times[:, None] - times).abs() / joint.residuals.gap
    centre = population.residual[..., None] + of_sd @ own + (of_sd @ own).mT  # as those SDs weigh the subjects
    rule = zip(*normal_rule(1, INERTIA_NODES), strict=True)
    terms = [
        weight.exp() * carried_over(centre + score * own.norm(dim=1, keepdim=True), layout.inertia, gaps)
        for score, weight in rule
    ]
    return loadings @ loadings.mT, within * total(terms)


def _centre(result: Result, draws: Tensor) -> np.ndarray:
    return draws[0].numpy() if result.maximum is not None else np.median(draws.numpy(), axis=0)


def _index(result: Result, frame: pd.DataFrame) -> pd.Index:
    time = frame.iloc[:, 0]
    return pd.Index(pd.to_datetime(time, unit="D").dt.round("s") if time.name in result.data.date_columns else time)


def for_each_marker(
    table: Callable[[Result, pd.DataFrame], pd.DataFrame],
    result: Result,
    times: Sequence[Any] | None,
    at: Mapping[str, Any] | None,
) -> pd.DataFrame:
    """Either table below, at some times."""
    encodings = {prefix: each.blueprint.encoding for prefix, each in result.markers.items()}
    known = {prefix: set(each.model.marker_predictors) - {each.time} for prefix, each in encodings.items()}
    held = share_out(
        at, {prefix: sorted(names) for prefix, names in known.items()}, "predictor of the marker, other than its time:"
    )
    if times is None and len(encodings) > 1:  # so that all have the same columns
        times = next(iter(encodings.values())).typical_times or None
    frames = {prefix: _visits(each, times, held[prefix]) for prefix, each in encodings.items()}
    return by_part({prefix: table(each, frames[prefix]) for prefix, each in result.markers.items()}, "marker")


def within_covariance(result: Result, frame: pd.DataFrame, correlation: bool = False) -> pd.DataFrame:
    """See `Fit.within_covariance`."""
    whole = torch.add(*_parts(result, frame))
    if correlation:
        sd = whole.diagonal(dim1=1, dim2=2).sqrt()
        whole = whole / sd[:, :, None] / sd[:, None]
    return pd.DataFrame(_centre(result, whole), _index(result, frame), _index(result, frame))


def intraclass_correlation(result: Result, frame: pd.DataFrame) -> pd.DataFrame:
    """See `Fit.icc`."""
    between, within = (part.diagonal(dim1=1, dim2=2) for part in _parts(result, frame))
    share = between / (between + within)
    low, high = np.quantile(share.numpy(), [0.025, 0.975], axis=0)
    table = {"icc": _centre(result, share), "2.5%": low, "97.5%": high}
    return pd.DataFrame(
        table | {"between": _centre(result, between), "within": _centre(result, within)}, _index(result, frame)
    )
