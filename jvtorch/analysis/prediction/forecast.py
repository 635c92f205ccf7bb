"""Forecast a new measurement of the marker from a subject's history."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.subject_effects import mean_and_interval, population_draws
from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import AnyCohort
from jvtorch.data.limits import modelled_limits
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import Index
from jvtorch.markers.series import pad
from jvtorch.markers.visits import among_real
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import map_tensors


def forecast(result: Result, cohort: AnyCohort, rows: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The mean and 95% interval of a new measurement, for each marker that has a row of predictors for each subject."""
    joint, (population, each_draw) = result.blueprint.joint, population_draws(result)
    parts = zip(
        result.markers, result.blueprint.markers, cohort.markers, joint.marker_populations(population), strict=True
    )
    summaries = {
        index: _summariser(blueprint, own, draws, each_draw, rows[prefix])
        for index, (prefix, blueprint, own, draws) in enumerate(parts)
        if prefix in rows
    }

    def summarise(chunk: Index, effects: Tensor) -> np.ndarray:
        return np.hstack([each(chunk, joint.split_effects(effects)[index]) for index, each in summaries.items()])

    table = result.integrator(cohort).map_effects(summarise, population, each_draw, False)
    return pd.DataFrame(table, columns=[f"{prefix}marker{end}" for prefix in rows for end in ("", "_lower", "_upper")])


def _summariser(
    blueprint: Blueprint, cohort: Cohort, population: Population, each_draw: int, rows: pd.DataFrame
) -> Callable[[Index, Tensor], np.ndarray]:
    joint, encoding = blueprint.joint, blueprint.encoding
    known, residuals = rows.notna().all(axis=1).to_numpy(copy=True), joint.residuals
    if residuals.grid:
        known &= np.isclose(rows[[encoding.model.time]], [residuals.grid], 0, 1e-8 * np.ptp(residuals.grid)).any(1)
    known_designs = encoding.visit_designs(rows[known])
    designs = map_tensors(lambda each: each.new_full((len(rows), 1, each.shape[1]), torch.nan), known_designs)
    for design, values in zip(designs, known_designs, strict=True):
        design[known, 0] = values
    count = len(population.mean) * each_draw
    strata = torch.randperm(count, generator=torch.Generator().manual_seed(0)).double().view(-1, each_draw, 1)
    noise = joint.distribution.quantile(
        (strata + 0.5) / count, joint.distribution.constants(population).T[..., None, None]
    )
    memory = _Memory(blueprint, population, cohort, rows[encoding.model.time]) if residuals.size else None
    last_seen = cohort.tables.visits.groupby(cohort.tables.owner).last().reindex(range(len(rows)))
    limits = modelled_limits(encoding.model, encoding.marker, last_seen)  # a column of them stays as it last was

    def summarise(chunk: Index, effects: Tensor) -> np.ndarray:
        moments = joint.visit_moments(population, effects, map_tensors(lambda each: each[chunk], designs))
        mean, sd = (each[..., 0] for each in moments)
        if memory is not None:
            shift, shrinkage = memory.carry_over(chunk, effects)
            mean, sd = mean + sd * shift, sd * shrinkage
        instrument = blueprint.instrument(None if limits is None else torch.from_numpy(limits)[chunk])
        drawn = instrument.record(mean + noise * sd, population).where(mean.isfinite(), torch.nan)
        is_plain = instrument.curve is None and instrument.limits is None
        return np.column_stack(
            [(mean if is_plain else drawn).mean((0, 1)), mean_and_interval(drawn.flatten(0, 1))[:, 1:]]
        )

    return summarise


class _Memory:
    """What correlated residuals carry over from a subject's visits to a new one."""

    def __init__(self, blueprint: Blueprint, population: Population, cohort: Cohort, when: pd.Series) -> None:
        self.joint, self.population, self.cohort = blueprint.joint, population, cohort
        self.instrument = blueprint.instrument(None)
        self.when, self.time = (torch.tensor(each.to_numpy()) for each in (when, cohort.tables.visits[when.name]))
        self.counts = cohort.counts.clamp(max=len(self.joint.residuals.grid) or 1)  # AR(1) needs only the last visit
        self.starts = cohort.counts.cumsum(0) - self.counts

    def carry_over(self, chunk: Index, effects: Tensor) -> tuple[Tensor, Tensor]:
        """The new standardised residual's mean (draws, count, subjects) and scale."""
        places = self.starts[chunk], self.counts[chunk]
        (time, mask), (marker, _) = (pad(rows, *places) for rows in (self.time, self.cohort.marker))
        designs = map_tensors(lambda rows: pad(rows, *places)[0], self.cohort.visit_designs)
        mean, sd = self.joint.visit_moments(self.population, effects, designs)
        correlation = self.joint.visit_correlation(
            self.population, effects, torch.cat([time, self.when[chunk, None]], 1)
        )
        assert correlation is not None
        toward = correlation[..., :-1, -1] * mask
        weights = torch.linalg.solve(among_real(correlation[..., :-1, :-1], mask), toward[..., None])[..., 0]
        scores = (self.instrument.modelled(marker, self.population)[:, None] - mean) / sd
        return (weights * scores).sum(3), (1 - (weights * toward).sum(3)).relu().sqrt()
