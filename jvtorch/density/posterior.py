"""The collapsed posterior on a device: what the mode search, SVI and HMC evaluate."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jvtorch.density.compiled import Function
from jvtorch.density.integral import Integrand
from jvtorch.density.kernel import compiled_kernel, kernel
from jvtorch.density.parameters import Population
from jvtorch.density.prior import Prior
from jvtorch.density.pyro_models import collapsed_model
from jvtorch.density.quadrature import stretched_rule, wide_grid
from jvtorch.density.series import Subjects
from jvtorch.density.structure import Coefficients, Form, Structure
from jvtorch.tensors import list_tensors, map_tensors

# Nodes, placement steps and precision, from the cheapest rule to the last resort.
LADDER = (
    *((nodes, 2, torch.float32) for nodes in (11, 15, 21, 31, 47)),
    *((nodes, 6, torch.float64) for nodes in (47, 95, 191)),
)
EXACT_LADDER = tuple((nodes, 4, torch.float64) for nodes in (15, 21, 31, 47, 95, 191))
FINENESS = (11, 15, 21, 31, 47, 95)  # of the rules in g and in b, which have a ladder of their own
MOST_POINTS = 1000  # for each node in u: a finer rule would never finish
TOLERANCE = 0.05  # for the SD, across draws, of the quadrature's error in the log likelihood
# On a CPU a call's arrays should stay in cache; a GPU wants them large.
CHUNK_SUBJECTS = {"cpu": 4096, "cuda": 65_536}
CALL_NODES = {"cpu": 60_000, "cuda": 16_000_000}
COMPILE_UP_TO_TERMS = 5


class Quadrature(NamedTuple):
    """The rules in use, by value."""

    double: bool  # whether the nodes are in float64
    nodes: int  # in u
    fineness: int  # see `Structure`


class Posterior:
    """The log posterior over positions (chains, dimension), with a quadrature rule that checks itself.

    Without a prior it is the log likelihood, with no Jacobian, and in float64 throughout. The kernel is compiled
    once the subjects times their nodes reach `compile_from`.
    """

    def __init__(
        self,
        structure: Structure,
        prior: Prior | None,
        subjects: Subjects,
        device: torch.device,
        compile_from: float = math.inf,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.device, self.compile_from, self.announce = device, compile_from, announce
        self.structure, self.prior = self._on_device((structure, prior))
        self.dimension, self.size = sum(structure.parametrisation.sizes), len(subjects.visits)
        self.quadrature_error = math.nan
        self._subjects, self._host_structure = subjects, structure
        self.ladder, self.fineness = EXACT_LADDER if prior is None else LADDER, FINENESS[0]
        self.use_rung(0)

    def _on_device(self, tree: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device), tree)

    @staticmethod
    def _points(form: Form, nodes: int) -> int:
        return form.points * (nodes if form.random_variance else 1)

    def use_rung(self, rung: int) -> None:
        """Switch to one rule of the ladder."""
        self.rung = min(rung, len(self.ladder) - 1)
        nodes, steps, dtype = self.ladder[self.rung]
        form = self._host_structure.form(self.fineness)
        self._rule, self._form = self._on_device((stretched_rule(nodes, steps, dtype), form))
        self._batches = list(self._split(CHUNK_SUBJECTS[self.device.type], dtype))
        self._kernel: Function | None = None
        maps = self.structure.parametrisation
        # Each point in g or b costs about a sixth of a node.
        work = self.size * (nodes if form.random_variance else 1) * (5 + form.points) / 6 * (1 + form.truncated)
        can_compile = 1 < maps.effects <= COMPILE_UP_TO_TERMS + 1 and not maps.residuals.grid
        self.compiled = can_compile and work >= self.compile_from

    @property
    def rule(self) -> Quadrature:
        """The rules in use."""
        return Quadrature(self.ladder[self.rung][2] == torch.float64, self.ladder[self.rung][0], self.fineness)

    def use_rule(self, rule: Quadrature) -> None:
        """Take the first rung that is at least this fine."""
        self.fineness = rule.fineness
        self.use_rung(sum((dtype == torch.float64, nodes) < rule[:2] for nodes, _, dtype in self.ladder))

    def _split(self, most: int, dtype: torch.dtype) -> Iterator[list[tuple[Subjects, int]]]:
        """Minibatches that take every so-manyth subject, so that each is a fair sample of the cohort.

        Each is a list of chunks with their padding. Where rows are kept, one long series must not pad the rest.
        """
        count = math.ceil(self.size / most)
        for start in range(count):
            batch = self._subjects.select(slice(start, None, count))
            length_class = (batch.visits.clamp(min=16).log2() / 2).ceil() * (batch.padding() > 0)
            classes = length_class.unique()
            chunks = [batch] if len(classes) == 1 else [batch.select(length_class == each) for each in classes]
            yield [(chunk.ready(dtype, self.device), chunk.padding()) for chunk in chunks]

    @property
    def batches(self) -> int:
        """The number of minibatches that the subjects are split into."""
        return len(self._batches)

    def log_likelihood(self, population: Population, batch: int | None = None) -> Tensor:
        """log p(data | population), (chains,), of all the subjects or one minibatch. Differentiable once."""
        coefficients = self.structure.coefficients(population)
        values, totals = map_tensors(Tensor.detach, coefficients), None
        for chunks in self._batches if batch is None else [self._batches[batch]]:
            for chunk, padding in chunks:
                results = self._evaluate(values, chunk, padding)
                totals = results if totals is None else [sum(pair) for pair in zip(totals, results, strict=True)]
        return _Precomputed.apply(totals, *list_tensors(coefficients))

    def _evaluate(self, coefficients: Coefficients, chunk: Subjects, padding: int) -> Sequence[Any]:
        run, chains = self._kernel or self._choose_kernel(coefficients, chunk), len(coefficients.covariance)
        work = (self._points(self._form, len(self._rule.points)) + padding) * len(chunk.visits)
        together = math.ceil(chains / math.ceil(chains / max(1, CALL_NODES[self.device.type] // work)))
        if together >= chains:
            return run(coefficients, chunk, self._rule, self._form)
        groups = [
            run(map_tensors(itemgetter(slice(start, start + together)), coefficients), chunk, self._rule, self._form)
            for start in range(0, chains, together)
        ]
        return [torch.cat(parts) for parts in zip(*groups, strict=True)]

    def _choose_kernel(self, coefficients: Coefficients, chunk: Subjects) -> Function:
        self._kernel = kernel
        if self.compiled:
            notice = "Compiling the kernel for this kind of model. This takes about a minute, once."
            try:
                self._kernel = compiled_kernel(
                    coefficients, chunk, self._rule, self._form, lambda: self.announce(notice)
                )
            except Exception as error:  # torch has no common type for a missing or failing compiler
                self.compiled, self.compile_from = False, math.inf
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
            value = self.log_likelihood(population, batch)
            if self.prior is not None:
                value = value + self.prior.log_density(population) + log_jacobian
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
        if self._form.points > 1:
            between = self._on_wide_grid(population, points, self.fineness)
            if (between - exact).std() > (found - between).std():
                finer = [each for each in FINENESS if each > self.fineness][:1]
                if not finer or self._host_structure.form(finer[0]).points > MOST_POINTS:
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
        coefficients, total = self.structure.coefficients(population), torch.zeros_like(population.mean[:, 0])
        form = self._on_device(self._host_structure.form(fineness))
        work = len(total) * (self._points(form, points) + int(self._subjects.visits.mean()))
        for chunks in self._split(max(1, 2 * CALL_NODES[self.device.type] // work), torch.float64):
            for chunk, _ in chunks:
                total += Integrand(form, coefficients, chunk).log_likelihood(partial(wide_grid, points=points)).sum(1)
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
