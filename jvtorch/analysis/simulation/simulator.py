"""Draw cohorts from the full Pyro model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import CompositeCohort, competing_places
from jvtorch.density.composite_model import sample_outcomes
from jvtorch.density.pyro_models import outcome_distribution, sample_effects, sample_subjects
from jvtorch.effects.traits import AnyTraits
from jvtorch.errors import InputError
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint
from jvtorch.fitting.options import require_count
from jvtorch.fitting.timelines import Cells
from jvtorch.joint.composite import Joint
from jvtorch.joint.timeline import Hazards
from jvtorch.markers.reduction import length_blocks
from jvtorch.markers.series import pad
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.causes import as_planned, by_cause, first_events
from jvtorch.parameters.algebra import total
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
        def hazard(effects: Tensor, keep: Tensor) -> Tensor:
            seen, latents = (
                self.cohort.observations.select(keep),
                self.joint.latents(population, effects, self.traits.select(keep)),
            )
            return outcome_distribution(
                self.joint.outcome, population, latents, self.covariates[keep], seen
            ).cumulative(seen.entry)

        return _reaching_entry(self.joint, population, self.traits, self.known, hazard, self.exact)


class CompositeSimulator:
    """See `Simulator`."""

    def __init__(
        self, blueprint: CompositeBlueprint, cohort: CompositeCohort, random: np.random.Generator, exact: bool = True
    ) -> None:
        self.joint, self.exact, seen = blueprint.joint, exact, [each.observations for each in cohort.outcomes]
        self.markers = [Simulator(*pair, random) for pair in zip(blueprint.markers, cohort.markers, strict=True)]
        for group in competing_places(blueprint.encoding):
            causes = [seen[place] for place in group]
            for place, planned in zip(group, by_cause(as_planned(first_events(causes), random), causes), strict=True):
                seen[place] = planned
        self.cohort = cohort.with_observations(seen)
        self.outcomes = blueprint.outcomes(self.cohort)
        spans = (Cells(each, 0 * each.first.entry, each.first.entry) for each in blueprint.timelines(self.cohort))
        self.before = list(filter(None, spans))

    def draw(self, population: Population) -> tuple[CompositeCohort, Tensor]:
        """See `Simulator`."""
        joint, traits = self.joint, self.outcomes.traits

        def hazard(effects: Tensor, keep: Tensor) -> Tensor:
            hazards = Hazards(joint, population, effects, traits.select(keep))
            return total([hazards.cumulative(each.select(keep)) for cells in self.before for each in cells])

        is_delayed = torch.full((len(self.cohort.ids),), bool(self.before))
        effects = _reaching_entry(joint, population, traits, is_delayed, hazard, self.exact)
        parts = enumerate(zip(self.markers, joint.split_effects(effects), strict=True))
        markers = tuple(each.draw(joint.marginal(population, index), own)[0] for index, (each, own) in parts)
        seen = sample_outcomes(joint, population, effects, self.outcomes, observed=False)
        return replace(self.cohort.with_observations(seen), markers=markers), effects


def simulator_of(
    blueprint: AnyBlueprint, cohort: Any, random: np.random.Generator, exact: bool = True
) -> Simulator | CompositeSimulator:
    """For the blueprint's kind of cohort."""
    if isinstance(blueprint, CompositeBlueprint):
        return CompositeSimulator(blueprint, cohort, random, exact)
    return Simulator(blueprint, cohort, random, exact)


def _reaching_entry(
    joint: Joint,
    population: Population,
    traits: AnyTraits,
    waiting: Tensor,
    hazard: Callable[[Tensor, Tensor], Tensor],
    exact: bool,
) -> Tensor:
    """Effects, redrawn where `waiting` (subjects,) until the subject survives its cumulative `hazard` before entry."""
    effects = sample_effects(joint, population, traits, len(waiting)).clone()
    for _ in range(ENTRY_ATTEMPTS[exact]):
        if waiting.any():
            before = hazard(effects[waiting], waiting)
            waiting = waiting.index_put((waiting,), before > torch.empty_like(before).exponential_())
        if not waiting.any() or joint.layout.varying == 0:
            return effects
        effects[waiting] = sample_effects(joint, population, traits.select(waiting), int(waiting.sum()))
    if exact:
        raise InputError("At these values almost nobody lives to the design's entry times. Lower the hazard.")
    return effects
