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
from jvtorch.integrals.structure import Structure
from jvtorch.joint.parametrisation import Population
from jvtorch.markers.reduction import length_blocks
from jvtorch.markers.series import pad
from jvtorch.outcomes.survival.kaplan_meier import follow_up_ends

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
        self.maps, self.exact, self.known = blueprint.maps, exact, cohort.outcome.isfinite()
        self.structure = Structure(blueprint.maps, None, blueprint.outcome_terms()[0])
        if self.structure.predictor and self.maps.family.kind == "survival":
            exposure = cohort.exposure.clone()
            ends = follow_up_ends(cohort.outcome[self.known].numpy(), exposure[self.known].numpy(), random)
            cohort = replace(cohort, exposure=exposure.index_put((self.known,), torch.from_numpy(ends)))
        self.cohort, self.covariates = cohort, blueprint.standard_covariates(cohort.covariates)
        self.traits = blueprint.traits(cohort)
        starts, rows = cohort.counts.cumsum(0) - cohort.counts, torch.arange(len(cohort.marker))
        self.blocks = []
        width = cohort.fixed.shape[1] + (int(cohort.counts.max()) if self.maps.residuals.size else 0)
        blocks = length_blocks(cohort.counts, width)
        for block, padded in zip(blocks, blueprint.padded(cohort, blocks), strict=True):
            places, mask = pad(rows, starts[block], cohort.counts[block])
            self.blocks.append((block, places[mask], padded._replace(marker=None, outcome=None)))

    def draw(self, population: Population, effects: Tensor | None = None) -> tuple[Cohort, Tensor]:
        """A cohort for a population with a batch of one, and its subjects' (b, u), (subjects, q + 1), if not given."""
        cohort = self.cohort
        if effects is None and self.structure.predictor and self.maps.family.truncated:
            effects = self._reaching_entry(population)
        marker, outcome, exposure = torch.empty_like(cohort.marker), cohort.outcome.clone(), cohort.exposure.clone()
        drawn = marker.new_empty(len(outcome), self.maps.effects)
        for block, places, padded in self.blocks:
            given = {} if effects is None else {"effects": effects[block, : self.maps.varying]}
            drawn[block], values, value = pyro.condition(sample_subjects, given)(self.structure, population, padded)
            marker[places] = values[padded.mask]
            if value is not None:
                outcome[block], exposure[block] = self.maps.family.split_value(value, padded.exposure)
        outcome, exposure = outcome.where(self.known, torch.nan), exposure.where(self.known[:, None], cohort.exposure)
        return replace(cohort, marker=marker, outcome=outcome, exposure=exposure), drawn

    def _reaching_entry(self, population: Population) -> Tensor:
        effects = sample_effects(self.maps, population, self.traits, len(self.known)).clone()
        waiting = self.known.nonzero()[:, 0]
        for _ in range(ENTRY_ATTEMPTS[self.exact]):
            exposure = self.cohort.exposure[waiting]
            latents = self.maps.latents(population, effects[waiting], self.traits.select(waiting))
            times = outcome_distribution(self.structure, population, latents, self.covariates[waiting], exposure)
            waiting = waiting[times.cumulative(exposure[:, 0]) > exposure.new_empty(len(waiting)).exponential_()]
            if len(waiting) == 0 or self.maps.varying == 0:
                return effects
            effects[waiting] = sample_effects(self.maps, population, self.traits.select(waiting), len(waiting))
        if self.exact:
            raise InputError("At these values almost nobody lives to the design's entry times. Lower the hazard.")
        return effects
