"""A cohort's likelihood on a device, under rules that check themselves."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.chunks import Precomputed
from jvtorch.integrals.cohort_likelihood import CohortLikelihood
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.shards import cohort_likelihood
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import list_tensors, map_tensors, to_device

# Nodes, placement steps and precision, from the cheapest rule to the last resort.
LADDER = (
    *((nodes, 2, torch.float32) for nodes in (11, 15, 21, 31, 47)),
    *((nodes, 6, torch.float64) for nodes in (47, 95, 191)),
)
EXACT_LADDER = tuple((nodes, 4, torch.float64) for nodes in (15, 21, 31, 47, 95, 191))
FINENESS = (11, 15, 21, 31, 47, 95)  # of the rules in g and in b, which have a ladder of their own
MOST_POINTS = 1000  # for each node in u: a finer rule would never finish
COMPILE_UP_TO_TERMS = 5


class CheckedLikelihood:
    """An `exact` one is in float64 throughout. If `shared`, torchrun's other processes help.

    The kernel is compiled from `compile_from` subjects on, or fewer of a costly model.
    """

    def __init__(
        self,
        integrator: CollapsedIntegrator,
        device: torch.device,
        exact: bool,
        compile_from: float = math.inf,
        announce: Callable[[str], None] = lambda message: None,
        shared: bool = False,
    ) -> None:
        self.model, self.size = to_device(integrator.model, device), len(integrator.subjects.visits)
        self.chunks = cohort_likelihood(
            CohortLikelihood, integrator.model, integrator.subjects, device, announce, shared
        )
        self.compile_from, self.error = compile_from, math.nan
        self.ladder, self.fineness = EXACT_LADDER if exact else LADDER, FINENESS[0]
        self.use_rung(0)

    @property
    def points(self) -> int:
        """How many the integrand is evaluated at, for each chain."""
        return self.chunks.model.kind().evaluations(self.rule.nodes) * self.size

    def use_rung(self, rung: int) -> None:
        """Switch to one rule of the ladder."""
        self.rung = min(rung, len(self.ladder) - 1)
        nodes, steps, _ = self.ladder[self.rung]
        kind, layout = self.chunks.model.kind(self.fineness), self.model.joint.layout
        # A point in g or b costs about a sixth of a node. A small cohort compiles only if its rules are very fine.
        work = self.size * max(1, nodes * (5 + kind.points) / 6 * (1 + kind.truncated) / 40)
        work = work if kind.layout.random_variance else work / 10
        can_compile = 0 < layout.terms <= COMPILE_UP_TO_TERMS and not self.model.joint.residuals.grid
        self.chunks.use(self.rule, steps, can_compile and work >= self.compile_from)

    @property
    def compiled(self) -> bool:
        """Whether the kernel is."""
        return self.chunks.compiled

    @property
    def rule(self) -> Quadrature:
        """The rules in use."""
        return Quadrature(self.ladder[self.rung][2] == torch.float64, self.ladder[self.rung][0], self.fineness)

    def use_rule(self, rule: Quadrature) -> None:
        """Take the first rung that is at least this fine."""
        self.fineness = rule.fineness
        self.use_rung(sum((dtype == torch.float64, nodes) < rule[:2] for nodes, _, dtype in self.ladder))

    def __call__(self, population: Population, batch: int | None = None) -> Tensor:
        """log p(data | population), (chains,), of all the subjects or one minibatch. Differentiable once."""
        coefficients = self.model.coefficients(population)
        results = self.chunks.with_gradients(map_tensors(Tensor.detach, coefficients), batch)
        return Precomputed.apply(results, *list_tensors(coefficients))

    @torch.no_grad()
    def refine(self, population: Population, margin: float = 1.0) -> bool:
        """Check the quadrature at some draws against a wide float64 grid, and climb the ladder until it agrees.

        Returns whether the rule changed. A `margin` below 1 asks for that share of the tolerance.
        """
        start, points, fineness = self.rule, 0, 0
        while True:
            if points < 2 * self.rule.nodes or fineness <= self.fineness:
                points, fineness = 3 * self.rule.nodes, 2 * self.fineness
                exact = self._on_wide_grid(population, points, fineness)
            found = self(population)
            self.error = float((found - exact).std())
            if self.error <= margin * self.rule.tolerance or not self._climb(population, found, exact, points):
                return self.rule != start

    def _climb(self, population: Population, found: Tensor, exact: Tensor, points: int) -> bool:
        """Refine the rule that errs more. False if that one is at its end."""
        model = self.chunks.model
        if model.kind().points > 1:
            between = self._on_wide_grid(population, points, self.fineness)
            if (between - exact).std() > (found - between).std():
                finer = [each for each in FINENESS if each > self.fineness][:1]
                if not finer or model.kind(finer[0]).points > MOST_POINTS:
                    return False
                self.use_rule(self.rule._replace(fineness=finer[0]))
                return True
        if self.rung == len(self.ladder) - 1:
            return False
        self.use_rung(self.rung + 1)
        return True

    @torch.no_grad()
    def exact(self, population: Population) -> Tensor:
        """On the wide grid."""
        return self._on_wide_grid(population, 4 * self.rule.nodes, 3 * self.fineness)

    def _on_wide_grid(self, population: Population, points: int, fineness: int) -> Tensor:
        return self.chunks.on_wide_grid(self.model.coefficients(population), points, fineness)[0]
