"""The subjects' sites in the full Pyro model of several markers or outcomes, or of a hazard that moves."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.density.pyro_models import PaddedCohort, outcome_distribution, sample_effects, sample_marker
from jvtorch.effects.traits import AnyTraits
from jvtorch.joint.composite import CompositeParameters
from jvtorch.joint.timeline import Hazards, Timeline
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.causes import FollowUp, by_cause, first_events
from jvtorch.parameters.blocks import Population


class Competing(Protocol):
    """See `fitting.timelines.Timelines`."""

    causes: tuple[int, ...]
    first: Observations

    @property
    def cells(self) -> Iterable[Timeline]: ...  # noqa: D102
    def follow_up(self, first: Observations, count: int) -> FollowUp[Timeline]: ...  # noqa: D102


class Outcomes(NamedTuple):
    """A cohort's, in the user's units."""

    traits: AnyTraits
    covariates: Sequence[Tensor]
    observations: Sequence[Observations]
    groups: Sequence[Competing]
    nodes: int


class _FirstEvent(dist.TorchDistribution):
    """(cause, time, unseen): see `first_events`. Draws are of those who reached their entry, and end at that time."""

    support = dist.constraints.real_vector
    arg_constraints: dict[str, dist.constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, hazards: Hazards, group: Competing, nodes: int) -> None:
        self.hazards, self.group, self.nodes = hazards, group, nodes
        super().__init__(hazards.effects.shape[:-1], torch.Size([3]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        first = _with_value(self.group.first, value)
        return self.hazards.log_density(self.group.follow_up(first, self.nodes), first)

    def sample(self, sample_shape: object = ()) -> Tensor:
        planned, cells = self.group.first._replace(value=0 * self.group.first.value), self.group.cells
        return _value(self.hazards.draw(cells, planned) if cells else planned)


def _value(first: Observations) -> Tensor:
    return torch.stack([first.value, first.time, first.unseen], 1).nan_to_num(0)


def _with_value(first: Observations, value: Tensor) -> Observations:
    cause, time, unseen = value.T.where(first.known, torch.stack([first.value, first.time, first.unseen]))
    return first._replace(value=cause, time=time, unseen=unseen)


def sample_composite(
    joint: CompositeParameters, markers: Sequence[PaddedCohort], outcomes: Outcomes, population: Population
) -> Tensor:
    """The site `effects`, then each marker's and each outcome's. Returns the effects."""
    with pyro.plate("subjects", size := len(markers[0].mask)):
        effects = sample_effects(joint, population, outcomes.traits, size)
        parts = joint.layout.prefixes, joint.markers, population.parts, joint.split_effects(effects), markers
        for prefix, marker, part, own, padded in zip(*parts, strict=False):
            sample_marker(f"{prefix}marker", marker, part, own, padded, observed=True)
        sample_outcomes(joint, population, effects, outcomes, observed=True)
    return effects


def sample_outcomes(
    joint: CompositeParameters, population: Population, effects: Tensor, outcomes: Outcomes, observed: bool
) -> list[Observations]:
    """Causes that compete share one site, as in `death.transplant.outcome`."""
    found, hazards = dict[int, Observations](), Hazards(joint, population, effects, outcomes.traits)
    for group in outcomes.groups:
        name = "".join(joint.outcome_prefixes[index] for index in group.causes) + "outcome"
        seen = [outcomes.observations[index] for index in group.causes]
        given = _value(first_events(seen)) if observed else None
        value = pyro.sample(name, _FirstEvent(hazards, group, outcomes.nodes), obs=given)
        found |= dict(zip(group.causes, by_cause(_with_value(group.first, value), seen), strict=True))
    latents = joint.latents(population, effects, outcomes.traits)
    for index, (outcome, own) in enumerate(zip(joint.outcomes, joint.outcome_populations(population), strict=True)):
        if index not in found:
            known, covariates = outcomes.observations[index], outcome.standardise(outcomes.covariates[index])
            distribution = outcome_distribution(outcome, own, latents, covariates, known.harmless()).mask(known.known)
            given = outcome.family.value(known.harmless()) if observed else None
            value = pyro.sample(f"{joint.outcome_prefixes[index]}outcome", distribution, obs=given)
            found[index] = known._replace(value=value.double().where(known.known, torch.nan))
    return [found[index] for index in range(len(found))]
