"""Forecast a new measurement of the marker from a subject's history."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.subject_effects import mean_and_interval, population_draws
from jvtorch.data.cohort import Cohort
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import Integrator
from jvtorch.joint.parameters import JointParameters
from jvtorch.markers.series import pad
from jvtorch.parameters.blocks import Population


def forecast(result: Result, cohort: Cohort, integrator: Integrator, rows: pd.DataFrame) -> np.ndarray:
    """The mean and 95% interval of a new measurement at each subject's row of predictors, (subjects, 3)."""
    joint, encoding = result.blueprint.joint, result.blueprint.encoding
    known, residuals = rows.notna().all(axis=1).to_numpy(copy=True), joint.residuals
    if residuals.grid:
        known &= np.isclose(rows[[encoding.model.time]], [residuals.grid], 0, 1e-8 * np.ptp(residuals.grid)).any(1)
    designs = []
    for design in (encoding.fixed, encoding.random, encoding.variance):
        designs.append(torch.full((len(rows), len(design.names)), torch.nan, dtype=torch.float64))
        designs[-1][known] = torch.from_numpy(design.matrix(rows[known]))
    population, each_draw = population_draws(result)
    count = len(population.mean) * each_draw
    strata = torch.randperm(count, generator=torch.Generator().manual_seed(0)).double()
    noise = joint.distribution.standard_quantile((strata + 0.5) / count).view(-1, each_draw, 1)
    memory = _Memory(joint, population, cohort, rows[encoding.model.time]) if residuals.size else None

    def summarise(chunk: slice, effects: Tensor) -> np.ndarray:
        mean, sd = (
            each[..., 0] for each in joint.visit_moments(population, effects, *(each[chunk, None] for each in designs))
        )
        if memory is not None:
            shift, shrinkage = memory.carry_over(chunk, effects)
            mean, sd = mean + sd * shift, sd * shrinkage
        return np.column_stack([mean.mean((0, 1)), mean_and_interval((mean + noise * sd).flatten(0, 1))[:, 1:]])

    return integrator.map_effects(summarise, population, each_draw, False)


class _Memory:
    """What correlated residuals carry over from a subject's visits to a new one."""

    def __init__(self, joint: JointParameters, population: Population, cohort: Cohort, when: pd.Series) -> None:
        self.joint, self.population, self.cohort = joint, population, cohort
        self.when, self.time = (torch.tensor(each.to_numpy()) for each in (when, cohort.tables.visits[when.name]))
        self.counts = cohort.counts.clamp(max=len(joint.residuals.grid) or 1)  # AR(1) needs only the last visit
        self.starts = cohort.counts.cumsum(0) - self.counts

    def carry_over(self, chunk: slice, effects: Tensor) -> tuple[Tensor, Tensor]:
        """The new standardised residual's mean (draws, count, subjects) and SD."""
        cohort, residuals = self.cohort, self.joint.residuals
        (time, mask), (marker, _), *designs = (
            pad(rows, self.starts[chunk], self.counts[chunk])
            for rows in (self.time, cohort.marker, cohort.fixed, cohort.random, cohort.variance)
        )
        mean, sd = self.joint.visit_moments(self.population, effects, *(design for design, _ in designs))
        values = residuals.report(self.population)
        correlation = residuals.correlation(values, torch.cat([time, self.when[chunk, None]], 1))
        past = correlation[..., :-1, :-1].where(mask[:, :, None] & mask[:, None], torch.eye(mask.shape[1]))
        toward = correlation[..., :-1, -1] * mask
        weights = torch.linalg.solve(past, toward)
        return (weights[:, None] * (marker - mean) / sd).sum(3), (1 - (weights * toward).sum(2)).relu().sqrt()[:, None]
