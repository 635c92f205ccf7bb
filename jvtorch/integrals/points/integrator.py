"""The `Integrator` of any marker: many fixed points for each subject, and more where they disagree."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import Traits
from jvtorch.integrals.base import UNBOUNDED_REACH, Index, Quadrature, Table
from jvtorch.integrals.points.integrand import Effects, PointIntegrand, Sites
from jvtorch.integrals.points.lattice import lattice
from jvtorch.integrals.points.model import PointsKind, PointsModel, PointSubjects
from jvtorch.integrals.points.sites import learn_sites
from jvtorch.joint.parameters import JointParameters
from jvtorch.outcomes.base import Family, Forecast
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.threads import in_threads

GROUP_VISITS, CHUNK_ENTRIES = 4096, 400_000  # the second is draws times points times visits
COUNTS = (32, 128, 512, 2048)  # a subject gets the first at which its estimate passes the check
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
        *effects, log_weights, _ = torch.broadcast_tensors(*effects, log_weights, integrand.common.visits)
        most = max(1, CHUNK_ENTRIES // (len(log_weights) * integrand.rows.mask.numel()))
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
    floored: int
    rule: Quadrature = Quadrature(False, 8, 64, True)

    @property
    def joint(self) -> JointParameters:
        """See `Integrator`."""
        return self.model.joint

    @property
    def traits(self) -> Traits:
        """See `Integrator`."""
        return self.subjects.common.traits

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
        targets: Sequence[bool],
        dtype: torch.dtype,
        salts: Tensor | None = None,
    ) -> np.ndarray:
        """Of each chunk's subjects and its `Weighed` points for each target: with the outcome, or without.

        With `salts` (draws,), each draw has points of its own, so that their errors average out.
        """
        size, draws, kind = self.joint.layout.varying, len(population.mean), self._kind(dtype)
        coefficients, centre = self.model.coefficients(population), self.model.coefficients(population.average())
        kinds = [kind if with_outcome else kind.without_outcome() for with_outcome in targets]
        tolerance, salts = (
            (TOLERANCE, torch.zeros(1, dtype=torch.long)) if salts is None else (DRAWING_TOLERANCE, salts)
        )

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
                for piece in filter(len, waiting[is_done].split(max(1, CHUNK_ENTRIES // (draws * count)))):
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
                table = np.empty((len(self.subjects.visits), *rows.shape[1:]), rows.dtype) if table is None else table
                table[index.numpy()] = rows
        return table

    def _in_users_units(self, population: Population, effects: Effects) -> Tensor:
        return (
            self.joint.centre(population)[:, None, None]
            + torch.stack(effects, -1).double() @ self.joint.effects.basis.T
        )

    def map_effects(
        self, function: Callable[[Index, Tensor], Table], population: Population, count: int, with_outcome: bool
    ) -> np.ndarray:
        """See `Integrator`."""
        draws = torch.arange(len(population.mean))
        levels = ((torch.arange(count) + (0.5 + 0.6180339887 * draws[:, None]) % 1) / count)[..., None]

        def visit(chunk: Tensor, weighed: Weighed) -> Table:
            return function(chunk, self._in_users_units(population, weighed.draw(levels)))

        return self._map(visit, population, [with_outcome], self.rule.dtype if with_outcome else torch.float64, draws)

    def map_forecasts(self, function: Callable[[Index, Forecast], Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        family, kind = self.joint.outcome.family, self._kind(torch.float64)

        def visit(chunk: Tensor, weighed: Weighed) -> Table:
            return function(chunk, _Forecast(family, weighed.of_kind(kind)))

        return self._map(visit, population, [False], torch.float64)

    def map_likelihoods(self, function: Callable[[Tensor, Tensor], Table], population: Population) -> np.ndarray:
        """See `Integrator`."""

        def visit(chunk: Tensor, both: Weighed, alone: Weighed | None = None) -> Table:
            kind, selection, marker = both.integrand.kind, both.integrand.log_selection(), alone or both
            alone_value = marker.log_likelihood() if kind.entry is None else marker.of_kind(kind).log_likelihood(True)
            return function((both.log_likelihood() - selection).T, (alone_value - selection).T)

        return self._map(visit, population, [True, False][: 1 + bool(self.joint.outcome.columns)], self.rule.dtype)

    def draw_effects(self, population: Population, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """See `Integrator`."""
        draws, seed = len(population.mean), int(random.integers(2**62))

        def visit(chunk: Tensor, weighed: Weighed) -> Table:
            own = np.random.default_rng([seed, int(chunk[0])])
            effects = weighed.draw(torch.from_numpy(own.random((draws, 1, len(chunk)))))
            tails = _chi_square_tail(weighed.integrand, effects, own)
            return torch.cat([self._in_users_units(population, effects), tails[..., None]], 3)[:, 0].transpose(0, 1)

        # Subjects with the same marker must not share their points here.
        unlike = self._replace(subjects=self.subjects._replace(keys=self.subjects.keys + self.subjects.numbers))
        salts = torch.from_numpy(random.integers(2**62, size=draws))
        table = torch.from_numpy(unlike._map(visit, population, [True], self.rule.dtype, salts)).transpose(0, 1)
        effects, tails = table.split([self.joint.layout.size, 1], 2)
        return effects, tails[..., 0]

    def corrections(self, population: Population, effects: Tensor) -> dict[str, Tensor]:
        """`floor` raises a variance that lies below it, and `entry` divides by the chance of reaching that."""
        joint, kind = self.joint, self.model.kind(8 * self.rule.fineness, torch.float64)
        integrand = PointIntegrand(kind, self.model.coefficients(population), self.subjects.ready(joint.layout.varying))
        working = (effects - joint.centre(population)) @ torch.linalg.pinv(joint.effects.basis, rtol=0).T
        own = list(working.reshape(1, -1, *working.shape[-2:]).unbind(-1))
        floor = integrand.log_marker(own) - integrand.log_marker(own, 0 * integrand.common.floor)
        factors = {"floor": floor.sum(-1).view(effects.shape[:-2])}
        return factors | ({} if kind.entry is None else {"entry": -torch.as_tensor(integrand.log_selection()).sum()})


def _chi_square_tail(integrand: PointIntegrand, effects: Effects, random: np.random.Generator) -> Tensor:
    """P(a replicate's discrepancy exceeds the data's), in normal scores. A censored one is drawn from its range."""
    (score, _, reach), side, noise = integrand.visit_scores(effects), integrand.terms.side, integrand.kind.noise
    normal = noise.normal_score(score, integrand.own).double()
    if side is not None:
        half = 0 * score if reach is None else reach * (side == 0)
        low, high = (
            torch.special.ndtr(noise.normal_score(score + way * half, integrand.own).double()) for way in (-1, 1)
        )
        level = low.where(side >= 0, 0).lerp(high.where(side <= 0, 1), torch.from_numpy(random.random(score.shape)))
        normal = torch.special.ndtri(level.clamp(1e-15, 1 - 1e-15))
    discrepancy = (normal.square() * integrand.rows.mask).sum(2)
    return torch.special.gammaincc(integrand.common.visits.double().clamp(min=1) / 2, discrepancy / 2)


class _Forecast:
    """See `Forecast`."""

    def __init__(self, family: Family, weighed: Weighed) -> None:
        self.family, self.integrand, self.log_weights = family, weighed.integrand, weighed.log_weights.log_softmax(1)
        effects, place = list(weighed.effects), self.integrand.kind.layout.log_variance
        if family.has_log_link:
            mean = (self.log_weights.exp() * effects[place]).sum(1, keepdim=True)
            sd = (self.log_weights.exp() * (effects[place] - mean).square()).sum(1, keepdim=True).sqrt()
            effects[place] = effects[place].minimum(mean + UNBOUNDED_REACH * sd)
        self.linear = self.integrand.linear(effects)

    def log_probability(self, observations: Observations) -> Tensor:
        likelihood = self.integrand.likelihood_of(self.family.observe(observations))
        value = (likelihood.log_density(self.linear) + self.log_weights).logsumexp(1)
        return value if likelihood.constant is None else value + likelihood.constant

    def average(self, function: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
        return (function(self.linear, 0.0) * self.log_weights.exp()).sum(1)
