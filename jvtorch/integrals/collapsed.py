"""The `Integrator` of a normal marker: b in closed form, and nodes in u."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import Traits
from jvtorch.integrals.base import UNBOUNDED_REACH, Index, Quadrature, Table
from jvtorch.integrals.collapsed_model import CollapsedModel, Subjects
from jvtorch.integrals.draws import chi_square_tail, draw_deviations
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import Rule, stretched_rule
from jvtorch.joint.parameters import JointParameters
from jvtorch.outcomes.base import Family, Forecast
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.threads import in_threads

CHUNK_ENTRIES = 130_000  # draws times nodes times subjects
PLACEMENT_STEPS = 4
EFFECT_NODES, FORECAST_NODES, ENTRY_NODES = 21, 15, 47  # at least


class CollapsedIntegrator(NamedTuple):
    """See `Integrator`."""

    model: CollapsedModel
    subjects: Subjects
    floored: tuple[int, ...]  # for each marker, how many subjects the floor under the variance holds up
    rule: Quadrature = Quadrature(True, 11, 11)

    @property
    def joint(self) -> JointParameters:
        """See `Integrator`."""
        return self.model.joint

    @property
    def traits(self) -> Traits:
        """See `Integrator`."""
        return self.subjects.traits

    def select(self, index: Tensor | slice) -> CollapsedIntegrator:
        """See `Integrator`."""
        return self._replace(subjects=self.subjects.select(index))

    def integrand(self, population: Population, fineness: int = 11) -> Integrand:
        """Of all the subjects at once."""
        return Integrand(self.model.kind(fineness), self.model.coefficients(population), self.subjects.ready())

    def _map(
        self,
        function: Callable[[slice, Integrand], Table],
        population: Population,
        rule: Rule,
        with_outcome: bool = True,
        count: int = 0,
    ) -> np.ndarray:
        """Of each chunk's integrand, from which `function` may take `count` draws of the effects."""
        kind, coefficients = self.model.kind(self.rule.fineness), self.model.coefficients(population)
        kind = kind if with_outcome else kind.without_outcome()

        def visit(chunk: slice) -> Table:
            return function(chunk, Integrand(kind, coefficients, self.subjects.select(chunk).ready(rule.points.dtype)))

        points, table = max(kind.evaluations(rule.points.shape[-1]), count), None
        chunks = list(_chunks(self.subjects, points, CHUNK_ENTRIES // len(population.mean), 8 // kind.points))
        for chunk, rows in zip(chunks, map(np.asarray, in_threads(visit, chunks)), strict=True):
            table = np.empty((len(self.subjects.visits), *rows.shape[1:]), rows.dtype) if table is None else table
            table[chunk] = rows
        return table

    def _effects(self, population: Population, deviations: Tensor) -> Tensor:
        return self.joint.centre(population)[:, None, None] + deviations.double() @ self.joint.effects.basis.T

    def map_effects(
        self, function: Callable[[Index, Tensor], Table], population: Population, count: int, with_outcome: bool
    ) -> np.ndarray:
        """See `Integrator`."""
        shifts = (torch.arange(len(population.mean), dtype=torch.float64) * 0.6180339887 + 0.5) % 1 - 0.5
        dtype = self.rule.dtype if with_outcome else torch.float64
        rule = stretched_rule(max(self.rule.nodes, EFFECT_NODES), PLACEMENT_STEPS, dtype, shifts)

        def visit(chunk: slice, integrand: Integrand) -> Table:
            deviations = draw_deviations(integrand, rule, count, torch.Generator().manual_seed(0))
            return function(chunk, self._effects(population, deviations))

        return self._map(visit, population, rule, with_outcome, count)

    def map_forecasts(self, function: Callable[[Index, Forecast], Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        rule = stretched_rule(max(self.rule.nodes, FORECAST_NODES), PLACEMENT_STEPS, torch.float64)
        family = self.joint.outcome.family
        return self._map(lambda chunk, each: function(chunk, _Forecast(family, each, rule)), population, rule)

    def map_likelihoods(self, function: Callable[[Tensor, Tensor], Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        rule = stretched_rule(self.rule.nodes, PLACEMENT_STEPS, self.rule.dtype)

        def visit(chunk: slice, integrand: Integrand) -> Table:
            nodes, selection = rule.place(integrand), integrand.log_selection(rule.place)
            marker = integrand.at_entry(with_marker=True) if integrand.kind.truncated else integrand.without_outcome()
            return function(*((each.integrate(*nodes) - selection).T for each in (integrand, marker)))

        return self._map(visit, population, rule)

    def draw_effects(self, population: Population, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """See `Integrator`."""
        shifts, seed = torch.from_numpy(random.random(len(population.mean)) - 0.5), int(random.integers(2**62))
        rule = stretched_rule(max(self.rule.nodes, EFFECT_NODES), PLACEMENT_STEPS, self.rule.dtype, shifts)

        def visit(chunk: slice, integrand: Integrand) -> Table:
            generator = torch.Generator().manual_seed(
                int(np.random.SeedSequence([seed, chunk.start]).generate_state(1)[0])
            )
            deviations = draw_deviations(integrand, rule, 1, generator, shared=False)
            both = self._effects(population, deviations)[:, 0], chi_square_tail(integrand, deviations[:, 0])[..., None]
            return torch.cat(both, 2).transpose(0, 1)

        table = torch.from_numpy(self._map(visit, population, rule)).transpose(0, 1)
        effects, tails = table.split([self.joint.layout.size, 1], 2)
        return effects, tails

    def corrections(self, population: Population, effects: Tensor) -> dict[str, Tensor]:
        """`floor` raises a sum of squares that lies below it, and `entry` divides by the chance of reaching that."""
        integrand, u = self.integrand(population, ENTRY_NODES), effects[..., self.joint.layout.log_variance]
        shortfall = integrand.squares[0, 0] - integrand.marker.squares[0]
        factors = {"floor": -0.5 * (shortfall * (self.joint.marker.log_squared_unit - u).exp()).sum(-1)}
        if integrand.kind.truncated:
            selection = integrand.log_selection(stretched_rule(ENTRY_NODES, 1, torch.float64).place)
            factors["entry"] = -torch.as_tensor(selection).sum()
        return factors


def _chunks(subjects: Subjects, points: int, entries: int, least: int) -> Iterator[slice]:
    """Runs of subjects with about so many entries. Where rows are kept, a long series ends a run that it would pad."""
    costs, start = points + (subjects.visits * (subjects.padding() > 0)).numpy(), 0
    while start < len(costs):
        longest = np.maximum.accumulate(costs[start : start + max(1, entries // points)])
        size = max(1, least, int((longest * np.arange(1, len(longest) + 1) <= entries).sum()))
        yield slice(start, start + size)
        start += size


class _Forecast:
    """See `Forecast`."""

    def __init__(self, family: Family, integrand: Integrand, rule: Rule) -> None:
        self.family, self.integrand = family, integrand
        deviation, log_weights = rule.place(integrand)
        self.log_weights = (integrand.log_marker(integrand.node(deviation)) + log_weights).log_softmax(1)
        if family.has_log_link:
            mean = (self.log_weights.exp() * deviation).sum(1, keepdim=True)
            sd = (self.log_weights.exp() * (deviation - mean).square()).sum(1, keepdim=True).sqrt()
            deviation = deviation.minimum(mean + UNBOUNDED_REACH * sd)
        self.moments = integrand.moments(integrand.node(deviation))

    def log_probability(self, observations: Observations) -> Tensor:
        likelihood = self.integrand.likelihood_of(self.family.observe(observations))
        value = (self.moments.log_average(self.moments.log_expected(likelihood)) + self.log_weights).logsumexp(1)
        return value if likelihood.constant is None else value + likelihood.constant

    def average(self, function: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
        mean, variance, log_weights = self.moments
        values = function(mean, 0.0 if variance is None else variance)
        values = values if log_weights is None else (values * log_weights.exp()).sum(0)
        return (values * self.log_weights.exp()).sum(1)
