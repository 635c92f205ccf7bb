"""The collapsed posterior on a device: what the mode search, SVI and HMC evaluate."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jvtorch.density.compiled import Function
from jvtorch.density.integral import Coefficients, Integrand, Structure
from jvtorch.density.kernel import compiled_kernel, kernel
from jvtorch.density.parameters import Population
from jvtorch.density.prior import Prior
from jvtorch.density.pyro_models import collapsed_model
from jvtorch.density.quadrature import stretched_rule, wide_grid
from jvtorch.density.reduction import Subjects
from jvtorch.tensors import map_tensors

# Nodes, placement steps and precision, from the cheapest rule to the last resort.
LADDER = (
    *((nodes, 2, torch.float32) for nodes in (11, 15, 21, 31, 47)),
    *((nodes, 6, torch.float64) for nodes in (47, 95, 191)),
)
TOLERANCE = 0.05  # for the SD, across draws, of the quadrature's error in the log likelihood
# On a CPU a call's arrays should stay in cache; a GPU wants them large.
CHUNK_SUBJECTS = {"cpu": 4096, "cuda": 65_536}
CALL_NODES = {"cpu": 60_000, "cuda": 16_000_000}


class Posterior:
    """The log posterior over positions (chains, dimension), with a quadrature rule that checks itself."""

    def __init__(
        self,
        structure: Structure,
        prior: Prior,
        subjects: Subjects,
        device: torch.device,
        compiled: bool = False,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.structure, self.prior = map_tensors(lambda tensor: tensor.to(device), (structure, prior))
        self.device, self.compiled, self.announce = device, compiled, announce
        self.dimension, self.size = sum(structure.parametrisation.sizes), len(subjects.visits)
        self.quadrature_error = math.nan
        self._subjects, self._form = subjects, self.structure.form
        self.use_rung(0)

    def use_rung(self, rung: int) -> None:
        """Switch to one rule of the `LADDER`."""
        nodes, steps, dtype = LADDER[rung]
        self.rung = rung
        self._rule = map_tensors(lambda tensor: tensor.to(self.device), stretched_rule(nodes, steps, dtype))
        self._chunks = list(self._split(CHUNK_SUBJECTS[self.device.type], dtype))
        self._kernel: Function | None = None

    @property
    def rule(self) -> tuple[bool, int]:
        """Whether the nodes are in float64, and their number."""
        return LADDER[self.rung][2] == torch.float64, LADDER[self.rung][0]

    def use_rule(self, double: bool, nodes: int) -> None:
        """Climb to the first rung that is at least this fine."""
        while self.rule < (double, nodes) and self.rung < len(LADDER) - 1:
            self.use_rung(self.rung + 1)

    def _split(self, most: int, dtype: torch.dtype) -> Iterator[Subjects]:
        """Chunks that take every so-manyth subject, so that each is a fair sample of the cohort."""
        count = math.ceil(self.size / most)
        for start in range(count):
            chunk = self._subjects.select(slice(start, None, count))
            yield map_tensors(lambda tensor: tensor.to(self.device, dtype), chunk)

    @property
    def batches(self) -> int:
        """The number of minibatches that the subjects are split into."""
        return len(self._chunks)

    def log_likelihood(self, population: Population, batch: int | None = None) -> Tensor:
        """log p(data | population), (chains,), of all the subjects or one minibatch. Differentiable once."""
        chunks = self._chunks if batch is None else [self._chunks[batch]]
        coefficients = self.structure.coefficients(population)
        return _Precomputed.apply(self._evaluate(map_tensors(Tensor.detach, coefficients), chunks), *coefficients)

    def _evaluate(self, coefficients: Coefficients, chunks: list[Subjects]) -> Sequence[Tensor]:
        run = self._kernel or self._choose_kernel(coefficients)
        together = max(1, CALL_NODES[self.device.type] // (len(self._rule.points) * len(chunks[0].visits)))
        groups = []
        for group in zip(*(tensor.chunk(math.ceil(len(tensor) / together)) for tensor in coefficients), strict=True):
            totals = run(Coefficients(*group), chunks[0], self._rule, self._form)
            for chunk in chunks[1:]:
                results = run(Coefficients(*group), chunk, self._rule, self._form)
                totals = [total + result for total, result in zip(totals, results, strict=True)]
            groups.append(totals)
        return groups[0] if len(groups) == 1 else [torch.cat(parts) for parts in zip(*groups, strict=True)]

    def _choose_kernel(self, coefficients: Coefficients) -> Function:
        self._kernel = kernel
        if self.compiled:
            notice = "Compiling the kernel for this kind of model. This takes about a minute, once."
            try:
                self._kernel = compiled_kernel(
                    coefficients, self._chunks[0], self._rule, self._form, lambda: self.announce(notice)
                )
            except Exception as error:  # torch has no common type for a missing or failing compiler
                self.compiled = False
                reason = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"The kernel could not be compiled, so the fit is slower: {reason}", RuntimeWarning, stacklevel=2
                )
        return self._kernel

    def value_and_gradient(self, position: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor]:
        """The log density (chains,) and its gradient (chains, dimension): -inf and zero where either overflows.

        This is `model`'s log density, without the cost of Pyro's handlers.
        """
        with torch.enable_grad():
            position = position.detach().requires_grad_()
            population, log_jacobian = self.structure.parametrisation.constrain(position)
            value = self.prior.log_density(population) + log_jacobian + self.log_likelihood(population, batch)
            (gradient,) = torch.autograd.grad(value.sum(), position)
        finite = (value.detach() + gradient.sum(1)).isfinite()
        return value.detach().where(finite, -math.inf), gradient.where(finite[:, None], 0)

    def model(self, batch: int | None = None, report: bool = False) -> Tensor:
        """The collapsed Pyro model. A minibatch's likelihood is scaled up to the whole cohort's."""
        scale = 1 if batch is None else self.batches
        return collapsed_model(
            self.structure.parametrisation, self.prior, lambda each: scale * self.log_likelihood(each, batch), report
        )

    def inflate(self, position: Tensor, factor: float) -> Tensor:
        """Positions with the outcome's coefficients scaled up together."""
        start = self.dimension - self.structure.parametrisation.sizes[-1]
        return torch.cat([position[:, :start], position[:, start:] * factor], 1)

    @torch.no_grad()
    def refine(self, position: Tensor, margin: float = 1.0) -> bool:
        """Check the quadrature at some draws against a wide float64 grid, and climb the ladder until it agrees.

        Returns whether the rule changed. A `margin` below 1 asks for that share of the tolerance.
        """
        population, _ = self.structure.parametrisation.constrain(position)
        start, points = self.rung, 0
        while True:
            if points < 2 * LADDER[self.rung][0]:
                points = 3 * LADDER[self.rung][0]
                exact = self._on_wide_grid(population, points)
            self.quadrature_error = float((self.log_likelihood(population) - exact).std())
            if self.quadrature_error <= margin * TOLERANCE or self.rung == len(LADDER) - 1:
                return self.rung != start
            self.use_rung(self.rung + 1)

    def _on_wide_grid(self, population: Population, points: int) -> Tensor:
        coefficients = self.structure.coefficients(population)
        total = torch.zeros_like(population.log_variance)
        for chunk in self._split(max(1, CALL_NODES[self.device.type] // (points * len(total))), torch.float64):
            integrand = Integrand(self._form, coefficients, chunk)
            total += integrand.integrate(*wide_grid(integrand, points)).sum(1)
        return total


class _Precomputed(torch.autograd.Function):
    """Joins the kernel's value and gradients to the autograd graph of its inputs."""

    @staticmethod
    def forward(context: Any, results: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = results[1:]
        return results[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(upstream.view(-1, *[1] * (each.dim() - 1)) * each for each in context.gradients)
