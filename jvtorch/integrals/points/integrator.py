"""The `Integrator` of any marker: many fixed points for each subject, and more where they disagree."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import AnyTraits, MarkerTraits
from jvtorch.integrals.base import UNBOUNDED_REACH, Index, Quadrature, Table
from jvtorch.integrals.points.integrand import PointIntegrand, Sites
from jvtorch.integrals.points.lattice import lattice
from jvtorch.integrals.points.markers import Effects
from jvtorch.integrals.points.model import PointsKind, PointsModel
from jvtorch.integrals.points.outcomes import OutcomeIntegrand
from jvtorch.integrals.points.sites import learn_sites
from jvtorch.integrals.points.subjects import PointSubjects
from jvtorch.joint.composite import CompositeParameters, Joint
from jvtorch.outcomes.base import Family, Forecast
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.algebra import total
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.threads import in_threads

GROUP_VISITS, CHUNK_ENTRIES = 4096, 400_000  # the second is draws times points times visits
COUNTS = (32, 128, 512, 2048)  # a subject gets the first at which its estimate passes the check
FEW_EFFECTS = 3  # with more, the same points are less exact
CHECKS, TOLERANCE, DRAWING_TOLERANCE = 4, 0.01, 0.05  # independent estimates, and the most for the SD of their logs


class Weighed(NamedTuple):
    """A chunk's points, at each draw of the population."""

    integrand: PointIntegrand
    effects: Effects
    log_weights: Tensor  # (draws, points, subjects): with the marker's likelihood, less its constant

    @classmethod
    def of(cls, integrand: PointIntegrand, sites: Sites, count: int, shifts: Tensor) -> Weighed:
        """The visits take a few points at a time."""
        points = lattice(count, len(sites.pull)).to(integrand.dtype)
        effects, log_weights = integrand.place(sites, points, shifts.to(integrand.dtype))
        *effects, log_weights, _ = torch.broadcast_tensors(
            *effects, log_weights, integrand.markers[0].residual[:, :, 0]
        )
        if not effects:
            return cls(integrand, effects, log_weights + integrand.log_marker([]))
        most = max(1, CHUNK_ENTRIES // (len(log_weights) * sum(each.rows.mask.numel() for each in integrand.markers)))
        parts = zip(*(each.split(most, 1) for each in effects), strict=True)
        return cls(integrand, effects, log_weights + torch.cat([integrand.log_marker(list(part)) for part in parts], 1))

    def of_kind(self, kind: PointsKind) -> Weighed:
        """The marker's points, ready for an outcome."""
        integrand = copy.copy(self.integrand)
        integrand.kind = kind
        return self._replace(integrand=integrand)

    def log_likelihood(self, at_entry: bool = False) -> Tensor:
        """(draws, subjects), of the marker with the outcome, or with reaching one's entry."""
        varying, constant = self.integrand.log_outcome(self.effects, at_entry)
        total = (self.log_weights + varying).logsumexp(1).double() - math.log(self.log_weights.shape[1])
        return total + constant + self.integrand.log_constant()

    def draw(self, levels: Tensor) -> Effects:
        """Effects (draws, count, subjects), chosen by weight at uniform levels (draws, count, subjects or 1)."""
        cumulative = (self.log_weights + self.integrand.log_outcome(self.effects)[0]).softmax(1).cumsum(1)
        levels = levels.to(cumulative).expand(-1, -1, cumulative.shape[2])
        chosen = torch.searchsorted(cumulative.mT.contiguous(), levels.mT.contiguous()).mT
        return [each.gather(1, chosen.clamp(max=cumulative.shape[1] - 1)) for each in self.effects]


class PointsIntegrator(NamedTuple):
    """See `Integrator`."""

    model: PointsModel
    subjects: PointSubjects
    floored: tuple[int, ...]
    rule: Quadrature = Quadrature(False, 8, 64, True)

    @property
    def joint(self) -> Joint:
        """See `Integrator`."""
        return self.model.joint

    @property
    def traits(self) -> AnyTraits:
        """See `Integrator`."""
        shared = self.subjects.traits
        own = tuple(
            each.traits._replace(scores=shared.scores, doubt=shared.doubt, doubts=shared.doubts)
            for each in self.subjects.markers
        )
        return MarkerTraits(own) if isinstance(self.joint, CompositeParameters) else own[0]

    def select(self, index: Index) -> PointsIntegrator:
        """See `Integrator`."""
        subjects = self.subjects.select(index)
        return self._replace(subjects=subjects._replace(numbers=torch.arange(len(subjects.keys))))

    def _kind(self, dtype: torch.dtype) -> PointsKind:
        return self.model.kind(2 * self.rule.fineness, dtype)

    @torch.no_grad()
    def _map(
        self,
        function: Callable[..., Table],
        population: Population,
        kinds: Sequence[PointsKind],
        dtype: torch.dtype,
        salts: Tensor | None = None,
    ) -> np.ndarray:
        """Of each chunk's subjects and its `Weighed` points for each of `kinds`.

        With `salts` (draws,), each draw has points of its own, so that their errors average out.
        """
        size, draws = self.joint.layout.varying, len(population.mean)
        coefficients, centre = self.model.coefficients(population), self.model.coefficients(population.average())
        tolerance, salts = (
            (TOLERANCE, torch.zeros(1, dtype=torch.long)) if salts is None else (DRAWING_TOLERANCE, salts)
        )
        tolerance *= max(1, size / FEW_EFFECTS) ** 0.5
        nodes = 1 + sum(int(part.counts.max()) for each in self.subjects.follow_ups for part in each if part)

        def passes(subjects: PointSubjects, own: PointsKind, sites: Sites, count: int) -> Tensor:
            integrand = PointIntegrand(own, centre, subjects.ready(size, dtype))
            shifts = subjects.shifts(size, -1 - torch.arange(CHECKS))
            return ~(
                Weighed.of(integrand, sites, count, shifts).log_likelihood().std(0, correction=size > 0) > tolerance
            )

        def visit(group: Tensor) -> list[tuple[Tensor, np.ndarray]]:
            subjects, found = self.subjects.select(group), []
            pairs = [(own, learn_sites(own, centre, subjects, dtype, None)) for own in kinds]
            waiting = torch.arange(len(group))
            for count in COUNTS[tolerance == TOLERANCE :]:
                is_done = torch.ones(len(waiting), dtype=torch.bool)
                for own, sites in pairs if count < COUNTS[-1] and len(waiting) else []:
                    is_done &= passes(subjects.select(waiting), own, sites.select(waiting), count)
                for piece in filter(
                    len, waiting[is_done].split(max(1, CHUNK_ENTRIES // (draws * count * max(1, (nodes + size) // 4))))
                ):
                    few = subjects.select(piece)
                    padded, shifts = few.ready(size, dtype), few.shifts(size, salts)
                    weighed = [
                        Weighed.of(PointIntegrand(own, coefficients, padded), sites.select(piece), count, shifts)
                        for own, sites in pairs
                    ]
                    found.append((group[piece], np.asarray(function(group[piece], *weighed))))
                waiting = waiting[~is_done]
            return found

        table = None
        for parts in in_threads(visit, self.subjects.chunks(GROUP_VISITS)):
            for index, rows in parts:
                table = np.empty((len(self.subjects.keys), *rows.shape[1:]), rows.dtype) if table is None else table
                table[index.numpy()] = rows
        return table

    def _in_users_units(self, population: Population, integrand: PointIntegrand, effects: Effects) -> Tensor:
        found, joint = [], self.joint
        for marker, own, part in zip(
            joint.markers, joint.marker_populations(population), integrand.markers, strict=True
        ):
            rows = torch.broadcast_tensors(*part.own(effects), *effects[:1], part.subjects.visits)[: marker.layout.size]
            found.append(marker.centre(own)[:, None, None] + torch.stack(rows, -1).double() @ marker.effects.basis.T)
        return torch.cat(found, -1)

    def map_effects(
        self, function: Callable[[Index, Tensor], Table], population: Population, count: int, with_outcome: bool
    ) -> np.ndarray:
        """See `Integrator`."""
        draws = torch.arange(len(population.mean))
        levels = ((torch.arange(count) + (0.5 + 0.6180339887 * draws[:, None]) % 1) / count)[..., None]

        def visit(chunk: Tensor, weighed: Weighed) -> Table:
            effects = self._in_users_units(population, weighed.integrand, weighed.draw(levels))
            return function(chunk, effects.expand(-1, count, -1, -1))

        kind = self._kind(dtype := self.rule.dtype if with_outcome else torch.float64)
        return self._map(visit, population, [kind if with_outcome else kind.without_outcome()], dtype, draws)

    def map_forecasts(self, function: Callable[..., Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        families, kind = [each.family for each in self.joint.outcomes], self._kind(torch.float64)

        def visit(chunk: Tensor, weighed: Weighed) -> Table:
            return function(chunk, *_forecasts(families, weighed.of_kind(kind)))

        known = kind._replace(until_entry=True) if kind.competing else kind.without_outcome()
        return self._map(visit, population, [known], torch.float64)

    def map_likelihoods(self, function: Callable[[Tensor, Tensor], Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        kind = self._kind(self.rule.dtype)

        def visit(chunk: Tensor, both: Weighed, alone: Weighed | None = None) -> Table:
            selection, marker = both.integrand.log_selection(), alone or both
            alone_value = marker.log_likelihood() if kind.entry is None else marker.of_kind(kind).log_likelihood(True)
            return function((both.log_likelihood() - selection).T, (alone_value - selection).T)

        return self._map(visit, population, [kind, kind.without_outcome()][: 1 + bool(kind.outcomes)], self.rule.dtype)

    def draw_effects(self, population: Population, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """See `Integrator`."""
        draws, seed, dtype = len(population.mean), int(random.integers(2**62)), self.rule.dtype

        def visit(chunk: Tensor, weighed: Weighed) -> Table:
            own, integrand = np.random.default_rng([seed, int(chunk[0])]), weighed.integrand
            effects = weighed.draw(torch.from_numpy(own.random((draws, 1, len(chunk)))))
            tails = [marker.chi_square_tail(marker.own(effects), own)[..., None] for marker in integrand.markers]
            return torch.cat([self._in_users_units(population, integrand, effects), *tails], 3)[:, 0].transpose(0, 1)

        # Subjects with the same marker must not share their points here.
        unlike = self._replace(subjects=self.subjects._replace(keys=self.subjects.keys + self.subjects.numbers))
        salts = torch.from_numpy(random.integers(2**62, size=draws))
        table = torch.from_numpy(unlike._map(visit, population, [self._kind(dtype)], dtype, salts)).transpose(0, 1)
        effects, tails = table.tensor_split([-len(self.joint.markers)], 2)
        return effects, tails

    def corrections(self, population: Population, effects: Tensor) -> dict[str, Tensor]:
        """`floor` raises a variance that lies below it, and `entry` divides by the chance of reaching that."""
        joint, kind, floor = self.joint, self.model.kind(8 * self.rule.fineness, torch.float64), []
        integrand = PointIntegrand(kind, self.model.coefficients(population), self.subjects.ready(kind.size))
        parts = joint.markers, joint.marker_populations(population), joint.split_effects(effects), integrand.markers
        for marker, own, values, part in zip(*parts, strict=True):
            working = (values - marker.centre(own)) @ torch.linalg.pinv(marker.effects.basis, rtol=0).T
            rows = list(working.reshape(1, -1, *working.shape[-2:]).unbind(-1))
            floor.append(part.log_marker(rows) - part.log_marker(rows, 0 * part.subjects.floor))
        factors = {"floor": total(floor).sum(-1).view(effects.shape[:-2])}
        return factors | ({} if kind.entry is None else {"entry": -torch.as_tensor(integrand.log_selection()).sum()})


def _forecasts(families: list[Family], weighed: Weighed) -> list[Forecast]:
    """Of each outcome. Under hazards with nodes, subjects are known to have reached their entry."""
    integrand, effects, log_weights = weighed.integrand, list(weighed.effects), weighed.log_weights
    if integrand.kind.competing:
        log_weights = log_weights + integrand.log_outcome(effects, True)[0]
    weights = (log_weights := log_weights.log_softmax(1)).exp()
    outcomes, incidences = integrand.outcomes(effects), {}
    for group, parts in zip(integrand.kind.competing, integrand.subjects.follow_ups, strict=True):
        incidences |= dict(zip(group, outcomes.incidences(group, parts), strict=True))
    for place in (
        each.places[each.layout.log_variance] for each in integrand.kind.markers if each.layout.random_variance
    ):
        mean = (weights * effects[place]).sum(1, keepdim=True)
        sd = (weights * (effects[place] - mean).square()).sum(1, keepdim=True).sqrt()
        effects[place] = effects[place].minimum(mean + UNBOUNDED_REACH * sd)
    return [
        _Forecast(
            family, index, integrand.outcomes(effects) if family.has_log_link else outcomes, log_weights, incidences
        )
        for index, family in enumerate(families)
    ]


class _Forecast:
    """See `Forecast`. For a hazard with nodes, what `average` takes in place of g is the cause's incidence."""

    def __init__(
        self, family: Family, index: int, outcomes: OutcomeIntegrand, log_weights: Tensor, incidences: dict[int, Tensor]
    ) -> None:
        self.family, self.index, self.outcomes, self.log_weights = family, index, outcomes, log_weights
        self.linear = incidences[index] if index in incidences else outcomes.linear(index)

    def log_probability(self, observations: Observations) -> Tensor:
        likelihood = self.outcomes.likelihood_of(self.index, self.family.observe(observations))
        value = (likelihood.log_density(self.linear) + self.log_weights).logsumexp(1)
        return value if likelihood.constant is None else value + likelihood.constant

    def average(self, function: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
        return (function(self.linear, 0.0) * self.log_weights.exp()).sum(1)
