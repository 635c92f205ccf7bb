"""Hazards that move, stated in the user's units. The Pyro model, the simulator and the checks all use this form."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from jvtorch.effects.traits import AnyTraits
from jvtorch.joint.composite import CompositeParameters
from jvtorch.markers.visits import VisitDesigns
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.causes import FollowUp
from jvtorch.outcomes.survival.moving import MovingHazard
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import map_tensors

MOST_MASS = 1e3  # a cell with this much hazard is never survived, and more would cost the sums their precision


class Timeline(NamedTuple):
    """`Nodes` with all that some competing hazards read there. Tensors lead with the axis of nodes."""

    causes: tuple[int, ...]  # places among the outcomes
    owner: Tensor
    time: Tensor
    weight: Tensor
    start: Tensor
    end: Tensor
    courses: tuple[VisitDesigns, ...]  # of which a marker's equation gives each `Course`
    covariates: tuple[Tensor, ...]  # for each cause, as `Cohort.covariates`
    strata: Tensor  # (nodes, causes)
    known: Tensor  # (nodes, causes): whether the cause counts for the subject

    def select(self, keep: Tensor) -> Timeline:
        """The subjects where `keep` (subjects,) is true."""
        kept = map_tensors(lambda each: each[keep[self.owner]], self)
        return kept._replace(owner=keep.cumsum(0)[kept.owner] - 1)


class Hazards(NamedTuple):
    """Of subjects with effects (..., subjects, effects), for a population with a batch of one."""

    joint: CompositeParameters
    population: Population
    effects: Tensor
    traits: AnyTraits

    def latents(self, timeline: Timeline) -> Tensor:
        """With the courses, (..., nodes, latents)."""
        joint, population, effects, traits = self
        found = [joint.latents(population, effects, traits)[..., timeline.owner, :]]
        for (index, function), designs in zip(joint.layout.courses, timeline.courses, strict=True):
            own, visits = joint.split_effects(effects)[index], map_tensors(lambda each: each[:, None], designs)
            mean, sd = joint.markers[index].visit_moments(population.parts[index], own[..., timeline.owner, :], visits)
            found.append(2 * sd.log() if function == "sd" else mean)
        return torch.cat(found, -1)

    def designs(self, timeline: Timeline) -> list[Tensor]:
        """Each cause's, (..., nodes, columns)."""
        latents, outcomes = self.latents(timeline), [self.joint.outcomes[index] for index in timeline.causes]
        return [each.design(latents, own) for each, own in zip(outcomes, timeline.covariates, strict=True)]

    def log_hazards(self, timeline: Timeline) -> Tensor:
        """(..., nodes, causes); minus infinity for one that does not count."""
        found = []
        for index, design, stratum in zip(timeline.causes, self.designs(timeline), timeline.strata.T, strict=True):
            outcome, own = self.joint.outcomes[index], self.joint.outcome_populations(self.population)[index]
            assert isinstance(outcome.family, MovingHazard)
            baseline = outcome.family.log_baseline(outcome.own(own)[0][0], timeline.time, stratum)
            found.append(design @ outcome.coefficients(own)[0, 0] + baseline)
        return torch.stack(found, -1).where(timeline.known, -torch.inf)

    def _by_subject(self, timeline: Timeline, values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:-1], self.effects.shape[-2]).index_add(-1, timeline.owner, values)

    def cumulative(self, timeline: Timeline) -> Tensor:
        """The hazard of all causes, integrated: (..., subjects)."""
        return self._by_subject(timeline, self.log_hazards(timeline).exp().sum(-1) * timeline.weight)

    def log_density(self, parts: FollowUp[Timeline], first: Observations) -> Tensor:
        """Of `first_events`, (..., subjects). It counts the hazard from zero."""
        value = -sum(
            (self.cumulative(each) for each in (parts.before, parts.free) if each), 0 * first.time.nan_to_num()
        )
        if parts.end:
            is_cause = first.value[parts.end.owner, None] == torch.arange(len(parts.end.causes)) + 1
            value = value + self._by_subject(parts.end, self.log_hazards(parts.end).where(is_cause, 0).sum(-1))
        if parts.unseen:
            is_unseen = first.known & (first.unseen > 0)
            value = value + (-(-self.cumulative(parts.unseen).where(is_unseen, torch.inf)).expm1()).log()
        return value

    def draw(self, cells: Iterable[Timeline], planned: Observations, is_certain: bool = False) -> Observations:
        """`first_events` of subjects who have reached their cells. If `is_certain`, given one within them."""
        level, choice = torch.rand(2, len(planned.time), dtype=torch.float64)
        for block in cells:
            planned = self._with_events(block, planned, level, choice, is_certain)
        return planned._replace(unseen=torch.zeros_like(planned.time))

    def _with_events(
        self, cells: Timeline, planned: Observations, level: Tensor, choice: Tensor, is_certain: bool
    ) -> Observations:
        masses = (self.log_hazards(cells).exp() * cells.weight[:, None]).nan_to_num(0).clamp(max=MOST_MASS)
        edges, subjects = pad(masses.sum(1).cumsum(0), (1, 0)), torch.arange(len(planned.time))
        first, stop = (torch.searchsorted(cells.owner, subjects, side=side) for side in ("left", "right"))
        whole = edges[stop] - edges[first]
        reached = -(level * (-whole).expm1() if is_certain else -level).log1p()
        happened = reached < whole
        node = (torch.searchsorted(edges, edges[first] + reached, right=True) - 1).minimum(stop - 1)[happened]
        share = ((edges[first] + reached)[happened] - edges[node]) / masses[node].sum(1)
        time = cells.start[node].lerp(cells.end[node], share.nan_to_num(1).clamp(1e-9, 1))
        cause = 1 + (masses[node].cumsum(1)[:, :-1] < choice[happened, None] * masses[node].sum(1, True)).sum(1)
        value, time = planned.value.index_put((happened,), cause.double()), planned.time.index_put((happened,), time)
        return planned._replace(value=value, time=time)
