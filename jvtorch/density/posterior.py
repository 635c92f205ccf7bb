"""The collapsed posterior on a device: what the mode search, SVI and HMC evaluate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jvtorch.density.pyro_models import collapsed_model
from jvtorch.integrals.cohort_likelihood import CohortLikelihood, Quadrature
from jvtorch.integrals.shards import cohort_likelihood
from jvtorch.integrals.structure import Structure
from jvtorch.joint.parametrisation import Population
from jvtorch.joint.prior import Prior
from jvtorch.markers.series import Subjects
from jvtorch.runtime.replay import Replayed
from jvtorch.runtime.tensors import list_tensors, map_tensors, to_device

# Nodes, placement steps and precision, from the cheapest rule to the last resort.
LADDER = (
    *((nodes, 2, torch.float32) for nodes in (11, 15, 21, 31, 47)),
    *((nodes, 6, torch.float64) for nodes in (47, 95, 191)),
)
EXACT_LADDER = tuple((nodes, 4, torch.float64) for nodes in (15, 21, 31, 47, 95, 191))
FINENESS = (11, 15, 21, 31, 47, 95)  # of the rules in g and in b, which have a ladder of their own
MOST_POINTS = 1000  # for each node in u: a finer rule would never finish
TOLERANCE = 0.05  # for the SD, across draws, of the quadrature's error in the log likelihood
COMPILE_UP_TO_TERMS = 5


class Posterior:
    """The log posterior over positions (chains, dimension), with a quadrature rule that checks itself.

    Without a prior it is the log likelihood, with no Jacobian, and in float64 throughout. The kernel is compiled
    from `compile_from` subjects on, or fewer of a costly model. If `shared`, torchrun's other processes help.
    """

    def __init__(
        self,
        structure: Structure,
        prior: Prior | None,
        subjects: Subjects,
        device: torch.device,
        compile_from: float = math.inf,
        announce: Callable[[str], None] = lambda message: None,
        shared: bool = False,
    ) -> None:
        self.device, self.compile_from = device, compile_from
        self.structure, self.prior = to_device((structure, prior), device)
        self.dimension, self.size = sum(structure.parametrisation.sizes), len(subjects.visits)
        self.quadrature_error = math.nan
        self.likelihood = cohort_likelihood(structure, subjects, device, announce, shared)
        self.ladder, self.fineness = EXACT_LADDER if prior is None else LADDER, FINENESS[0]
        self.use_rung(0)

    def use_rung(self, rung: int) -> None:
        """Switch to one rule of the ladder."""
        self.rung = min(rung, len(self.ladder) - 1)
        nodes, steps, _ = self.ladder[self.rung]
        form, maps = self.likelihood.structure.form(self.fineness), self.structure.parametrisation
        # A point in g or b costs about a sixth of a node. A small cohort compiles only if its rules are very fine.
        work = self.size * max(1, nodes * (5 + form.points) / 6 * (1 + form.truncated) / 40)
        work = work if form.random_variance else work / 10
        can_compile = 1 < maps.effects <= COMPILE_UP_TO_TERMS + 1 and not maps.residuals.grid
        self.likelihood.use(self.rule, steps, can_compile and work >= self.compile_from)
        is_alone_on_gpu = self.device.type == "cuda" and type(self.likelihood) is CohortLikelihood
        self._replayed = Replayed(self._value_and_gradient) if is_alone_on_gpu else None

    @property
    def compiled(self) -> bool:
        """Whether the kernel is."""
        return self.likelihood.compiled

    @property
    def rule(self) -> Quadrature:
        """The rules in use."""
        return Quadrature(self.ladder[self.rung][2] == torch.float64, self.ladder[self.rung][0], self.fineness)

    def use_rule(self, rule: Quadrature) -> None:
        """Take the first rung that is at least this fine."""
        self.fineness = rule.fineness
        self.use_rung(sum((dtype == torch.float64, nodes) < rule[:2] for nodes, _, dtype in self.ladder))

    @property
    def batches(self) -> int:
        """The number of minibatches that the subjects are split into."""
        return self.likelihood.batches

    def log_likelihood(self, population: Population, batch: int | None = None) -> Tensor:
        """log p(data | population), (chains,), of all the subjects or one minibatch. Differentiable once."""
        coefficients = self.structure.coefficients(population)
        results = self.likelihood.with_gradients(map_tensors(Tensor.detach, coefficients), batch)
        return _Precomputed.apply(results, *list_tensors(coefficients))

    def value_and_gradient(self, position: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor]:
        """The log density (chains,) and its gradient (chains, dimension): -inf and zero where either overflows.

        This is `model`'s log density, without the cost of Pyro's handlers.
        """
        if self._replayed is not None and batch is None:
            return self._replayed(position)
        return self._value_and_gradient(position, batch)

    def _value_and_gradient(self, position: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            position = position.detach().requires_grad_()
            population, log_jacobian = self.structure.parametrisation.constrain(position)
            value = self.log_likelihood(population, batch)
            if self.prior is not None:
                value = value + self.prior.log_density(population) + log_jacobian
            (gradient,) = torch.autograd.grad(value.sum(), position)
        finite = (value.detach() + gradient.sum(1)).isfinite()
        return value.detach().where(finite, -math.inf), gradient.where(finite[:, None], 0)

    def model(self, batch: int | None = None, report: bool = False) -> Tensor:
        """The collapsed Pyro model. A minibatch's likelihood is scaled up to the whole cohort's."""
        assert self.prior is not None
        scale = 1 if batch is None else self.batches
        return collapsed_model(
            self.structure.parametrisation, self.prior, lambda each: scale * self.log_likelihood(each, batch), report
        )

    def inflate(self, position: Tensor, factor: float) -> Tensor:
        """Positions with the outcome's coefficients scaled up together."""
        start = self.dimension - self.structure.parametrisation.sizes.outcome
        return torch.cat([position[:, :start], position[:, start:] * factor], 1)

    @torch.no_grad()
    def refine(self, position: Tensor, margin: float = 1.0) -> bool:
        """Check the quadrature at some draws against a wide float64 grid, and climb the ladder until it agrees.

        Returns whether the rule changed. A `margin` below 1 asks for that share of the tolerance.
        """
        population, _ = self.structure.parametrisation.constrain(position)
        start, points, fineness = self.rule, 0, 0
        while True:
            if points < 2 * self.rule.nodes or fineness <= self.fineness:
                points, fineness = 3 * self.rule.nodes, 2 * self.fineness
                exact = self._on_wide_grid(population, points, fineness)
            found = self.log_likelihood(population)
            self.quadrature_error = float((found - exact).std())
            if self.quadrature_error <= margin * TOLERANCE or not self._climb(population, found, exact, points):
                return self.rule != start

    def _climb(self, population: Population, found: Tensor, exact: Tensor, points: int) -> bool:
        """Refine the rule that errs more. False if that one is at its end."""
        structure = self.likelihood.structure
        if structure.form().points > 1:
            between = self._on_wide_grid(population, points, self.fineness)
            if (between - exact).std() > (found - between).std():
                finer = [each for each in FINENESS if each > self.fineness][:1]
                if not finer or structure.form(finer[0]).points > MOST_POINTS:
                    return False
                self.use_rule(self.rule._replace(fineness=finer[0]))
                return True
        if self.rung == len(self.ladder) - 1:
            return False
        self.use_rung(self.rung + 1)
        return True

    @torch.no_grad()
    def exact_log_likelihood(self, position: Tensor) -> Tensor:
        """At positions (chains, dimension), on the wide grid."""
        population = self.structure.parametrisation.constrain(position)[0]
        return self._on_wide_grid(population, 4 * self.rule.nodes, 3 * self.fineness)

    def _on_wide_grid(self, population: Population, points: int, fineness: int) -> Tensor:
        return self.likelihood.on_wide_grid(self.structure.coefficients(population), points, fineness)[0]


class _Precomputed(torch.autograd.Function):
    """Joins the kernel's value and gradients to the autograd graph of its inputs."""

    @staticmethod
    def forward(context: Any, results: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = results[1:]
        return results[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(upstream.view(-1, *[1] * (each.dim() - 1)) * each for each in context.gradients)
