"""Replicate the known outcomes, given each subject's fitted effects. Use these inside `seeded`."""

from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint
from jvtorch.fitting.timelines import Cells, Timelines
from jvtorch.joint.timeline import Hazards
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.checks import Check, Fitted
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.causes import as_planned, by_cause
from jvtorch.parameters.blocks import Population

type Compared = dict[int, list[dict[Check, float]]]  # by an outcome's place: the data's statistics, then a replicate's
REPLANNED_EVERY = 10  # replicates


class OutcomeChecks:
    """Of all a model's outcomes."""

    def __init__(self, blueprint: AnyBlueprint, cohort: Any, random: np.random.Generator) -> None:
        self.blueprint, self.cohort, self.random, self.traits = blueprint, cohort, random, blueprint.traits(cohort)
        groups = blueprint.timelines(cohort) if isinstance(blueprint, CompositeBlueprint) else []
        self.moving = [_MovingChecks(each, random) for each in groups]

    def compare(self, population: Population, effects: Tensor) -> Compared:
        """For a batch of one, and effects (subjects, effects)."""
        joint, found = self.blueprint.joint, dict[int, list[dict[Check, float]]]()
        for group in self.moving:
            found |= group.compare(Hazards(group.timelines.joint, population, effects, self.traits))
        latents = joint.latents(population, effects, self.traits)
        for place, own in enumerate(joint.outcome_populations(population)):
            if place not in found:
                found[place] = self._steady(place, own, latents)
        return found

    def _steady(self, place: int, population: Population, latents: Tensor) -> list[dict[Check, float]]:
        outcome, cohort = self.blueprint.joint.outcomes[place], self.cohort.outcomes[place]
        known, family, levels = (
            cohort.observations.known,
            outcome.family,
            self.blueprint.encoding.outcomes[place].outcome_levels,
        )
        observed, design = cohort.observations.select(known), outcome.design(latents[known], cohort.covariates[known])
        linear, planned = design @ outcome.coefficients(population)[0].T, family.replicable(observed, self.random)
        distribution = family.distribution(linear, outcome.own(population)[0][0], planned)
        assert outcome.predictor is not None
        fitted = Fitted(
            observed.arrays(),
            levels,
            outcome.predictor.names,
            design.numpy(),
            linear.numpy(),
            distribution,
            self.random,
        )
        return _statistics(family, fitted, observed, family.with_value(planned, distribution.sample()))


class _MovingChecks:
    """Of causes that compete. Subjects are grouped by their terms at entry, and an unseen event's time is drawn."""

    def __init__(self, timelines: Timelines, random: np.random.Generator) -> None:
        self.timelines, self.random, self.count, first = timelines, random, 0, timelines.first
        self.entry, self.unseen = timelines.at_entry(), Cells(timelines, first.time - first.unseen, first.time)

    def compare(self, hazards: Hazards) -> Compared:
        timelines, first, found = self.timelines, self.timelines.first, {}
        if self.count % REPLANNED_EVERY == 0:
            self.planned = as_planned(first, self.random)
            self.cells = Cells(timelines, first.entry, self.planned.time)
        self.count += 1
        data = hazards.draw(self.unseen, first, is_certain=True) if self.unseen else first
        each_way = (by_cause(each, timelines.seen) for each in (first, data, hazards.draw(self.cells, self.planned)))
        parts = timelines.causes, hazards.designs(self.entry), self.entry.known.T, *each_way
        for place, design, known, recorded, observed, replicate in zip(*parts, strict=True):
            outcome, own = hazards.joint.outcomes[place], hazards.joint.outcome_populations(hazards.population)[place]
            assert outcome.predictor is not None
            design, kept = design[known], observed.known
            linear, shown = design @ outcome.coefficients(own)[0].T, design.std(0) > 1e-4 * design.abs().amax(0)
            shown[0] = True
            names, seen = list(compress(outcome.predictor.names, shown)), recorded.select(kept).arrays()
            fitted = Fitted(seen, (), names, design[:, shown].numpy(), linear.numpy(), None, self.random)
            found[place] = _statistics(outcome.family, fitted, observed.select(kept), replicate.select(kept))
        return found


def _statistics(family: Family, fitted: Fitted, *both: Observations) -> list[dict[Check, float]]:
    with np.errstate(all="ignore"):
        return list(map(family.statistics(fitted), map(Observations.arrays, both)))
