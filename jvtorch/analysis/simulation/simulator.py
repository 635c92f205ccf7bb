"""Draw cohorts from the full Pyro model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyro
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort
from jvtorch.density.pyro_models import outcome_distribution, sample_effects, sample_subjects
from jvtorch.errors import InputError
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.options import require_count
from jvtorch.markers.reduction import length_blocks
from jvtorch.markers.series import pad
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import map_tensors

ENTRY_ATTEMPTS = {True: 3000, False: 20}  # by whether a draw must be exact


@contextmanager
def seeded(seed: int | None) -> Iterator[np.random.Generator]:
    """Pyro draws from torch's global generator, so seed that and put it back afterwards."""
    if seed is not None:
        require_count("seed", seed, 0, 2**63 - 1)
    random = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]), pyro.validation_enabled(False), torch.no_grad():
        torch.default_generator.manual_seed(int(random.integers(2**63)))
        yield random


class Simulator:
    """Draws new subjects for a cohort's design. Use it inside `seeded`.

    Under delayed entry they are drawn until they reach their entry or, unless `exact`, only a few times.
    """

    def __init__(self, blueprint: Blueprint, cohort: Cohort, random: np.random.Generator, exact: bool = True) -> None:
        self.joint, self.exact, self.known = blueprint.joint, exact, cohort.observations.known
        design = self.joint.outcome.family.replicable(cohort.observations.select(self.known), random)
        whole = (own.index_put((self.known,), new) for own, new in zip(cohort.observations, design, strict=True))
        self.cohort = cohort = replace(cohort, observations=Observations(*whole))
        self.covariates = self.joint.outcome.standardise(cohort.covariates)
        self.traits = blueprint.traits(cohort)
        starts, rows = cohort.counts.cumsum(0) - cohort.counts, torch.arange(len(cohort.marker))
        self.blocks = []
        width = cohort.fixed.shape[1] + (int(cohort.counts.max()) if self.joint.residuals.size else 0)
        blocks = length_blocks(cohort.counts, width)
        for block, padded in zip(blocks, blueprint.padded(cohort, blocks), strict=True):
            places, mask = pad(rows, starts[block], cohort.counts[block])
            self.blocks.append((block, places[mask], padded))

    def draw(self, population: Population, effects: Tensor | None = None) -> tuple[Cohort, Tensor]:
        """A cohort for a population with a batch of one, and its subjects' (b, u), (subjects, q + 1), if not given."""
        cohort = self.cohort
        if effects is None and self.joint.outcome.family.truncated:
            effects = self._reaching_entry(population)
        marker, observations = torch.empty_like(cohort.marker), map_tensors(Tensor.clone, cohort.observations)
        drawn = marker.new_empty(len(self.known), self.joint.layout.size)
        for block, places, padded in self.blocks:
            given = {} if effects is None else {"effects": effects[block, : self.joint.layout.varying]}
            drawn[block], values, value = pyro.condition(sample_subjects, given)(self.joint, population, padded, False)
            marker[places] = values[padded.mask]
            if value is not None:
                for field, new in zip(
                    observations, self.joint.outcome.family.with_value(padded.observations, value), strict=True
                ):
                    field[block] = new.where(self.known[block], field[block])
        return replace(cohort, marker=marker, observations=observations), drawn

    def _reaching_entry(self, population: Population) -> Tensor:
        effects = sample_effects(self.joint, population, self.traits, len(self.known)).clone()
        waiting = self.known.nonzero()[:, 0]
        for _ in range(ENTRY_ATTEMPTS[self.exact]):
            seen = self.cohort.observations.select(waiting)
            latents = self.joint.latents(population, effects[waiting], self.traits.select(waiting))
            times = outcome_distribution(self.joint, population, latents, self.covariates[waiting], seen)
            waiting = waiting[times.cumulative(seen.entry) > torch.empty_like(seen.entry).exponential_()]
            if len(waiting) == 0 or self.joint.layout.varying == 0:
                return effects
            effects[waiting] = sample_effects(self.joint, population, self.traits.select(waiting), len(waiting))
        if self.exact:
            raise InputError("At these values almost nobody lives to the design's entry times. Lower the hazard.")
        return effects
