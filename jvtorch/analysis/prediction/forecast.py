"""Forecast a new measurement of the marker from a subject's history."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.subject_effects import mean_and_interval, population_draws
from jvtorch.data.cohort import Cohort
from jvtorch.fitting.blueprint import Reduced
from jvtorch.fitting.result import Result
from jvtorch.integrals.chunks import map_effects
from jvtorch.joint.parametrisation import Parametrisation, Population
from jvtorch.markers.series import pad


def forecast(result: Result, cohort: Cohort, reduced: Reduced, rows: pd.DataFrame) -> np.ndarray:
    """The mean and 95% interval of a new measurement at each subject's row of predictors, (subjects, 3)."""
    maps, encoding = result.blueprint.maps, result.blueprint.encoding
    known, residuals = rows.notna().all(axis=1).to_numpy(copy=True), maps.residuals
    if residuals.grid:
        known &= np.isclose(rows[[encoding.model.time]], [residuals.grid], 0, 1e-8 * np.ptp(residuals.grid)).any(1)
    designs = []
    for design in (encoding.fixed, encoding.random, encoding.variance):
        designs.append(torch.full((len(rows), len(design.names)), torch.nan, dtype=torch.float64))
        designs[-1][known] = torch.from_numpy(design.matrix(rows[known]))
    population, each_draw = population_draws(result)
    count = len(population.mean) * each_draw
    strata = torch.randperm(count, generator=torch.Generator().manual_seed(0)).double()
    noise = torch.special.ndtri((strata + 0.5) / count).view(-1, each_draw, 1)
    memory = _Memory(maps, population, cohort, rows[encoding.model.time]) if residuals.size else None

    def summarise(chunk: slice, effects: Tensor) -> np.ndarray:
        deviations = effects - maps.user_centre(population)[:, None, None]
        mean, sd = (
            each[..., 0] for each in _moments(maps, population, deviations, *(each[chunk, None] for each in designs))
        )
        if memory is not None:
            shift, shrinkage = memory.carry_over(chunk, deviations)
            mean, sd = mean + sd * shift, sd * shrinkage
        return np.column_stack([mean.mean((0, 1)), mean_and_interval((mean + noise * sd).flatten(0, 1))[:, 1:]])

    return map_effects(summarise, reduced, population, each_draw, False, result.run.nodes)


def _moments(
    maps: Parametrisation, population: Population, deviations: Tensor, fixed: Tensor, random: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and SD (draws, count, subjects, visits) of visits (subjects, visits, columns), given the effects."""
    mean = torch.einsum("nvp,dp->dnv", fixed, maps.user_mean(population))[:, None]
    log_variance = torch.einsum("nvs,ds->dnv", variance, maps.user_log_variance(population))[:, None]
    return mean + (random * deviations[..., None, :-1]).sum(4), ((log_variance + deviations[..., -1:]) / 2).exp()


class _Memory:
    """What correlated residuals carry over from a subject's visits to a new one."""

    def __init__(self, maps: Parametrisation, population: Population, cohort: Cohort, when: pd.Series) -> None:
        self.maps, self.population, self.cohort = maps, population, cohort
        self.when, self.time = (torch.tensor(each.to_numpy()) for each in (when, cohort.tables.visits[when.name]))
        self.counts = cohort.counts.clamp(max=len(maps.residuals.grid) or 1)  # AR(1) needs only the last visit
        self.starts = cohort.counts.cumsum(0) - self.counts

    def carry_over(self, chunk: slice, deviations: Tensor) -> tuple[Tensor, Tensor]:
        """The new standardised residual's mean (draws, count, subjects) and SD."""
        cohort, residuals = self.cohort, self.maps.residuals
        (time, mask), (marker, _), *designs = (
            pad(rows, self.starts[chunk], self.counts[chunk])
            for rows in (self.time, cohort.marker, cohort.fixed, cohort.random, cohort.variance)
        )
        mean, sd = _moments(self.maps, self.population, deviations, *(design for design, _ in designs))
        values = residuals.report(self.population.residual)[0]
        correlation = residuals.correlation(values, torch.cat([time, self.when[chunk, None]], 1))
        past = correlation[..., :-1, :-1].where(mask[:, :, None] & mask[:, None], torch.eye(mask.shape[1]))
        toward = correlation[..., :-1, -1] * mask
        weights = torch.linalg.solve(past, toward)
        return (weights[:, None] * (marker - mean) / sd).sum(3), (1 - (weights * toward).sum(2)).relu().sqrt()[:, None]
