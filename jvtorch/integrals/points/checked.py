"""A cohort's likelihood by points on a device, with the same face as `CheckedLikelihood`."""

import math

import torch
from torch import Tensor

from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.checked import COMPILE_UP_TO_TERMS
from jvtorch.integrals.chunks import Announce, Precomputed
from jvtorch.integrals.points.cohort import VISITS_PER_NODE, PointsCohort
from jvtorch.integrals.points.integrator import PointsIntegrator
from jvtorch.integrals.shards import cohort_likelihood
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import list_tensors, map_tensors, to_device

EXACT_WORK = 8  # how much more ML costs by points, beside the other methods, than by the collapsed integral
LEAST_EXACT, MOST_EXACT = 256, 65_536  # points
EXACT_ERROR, EXACT_ERROR_PER_SUBJECT = 0.005, 5e-6  # of the whole log likelihood: the greater of the two


class PointsLikelihood:
    """See `CheckedLikelihood` for the arguments."""

    def __init__(
        self,
        integrator: PointsIntegrator,
        device: torch.device,
        exact: bool,
        compile_from: float = math.inf,
        announce: Announce = lambda message: None,
        shared: bool = False,
    ) -> None:
        self.model, self.size = to_device(integrator.model, device), len(integrator.subjects.visits)
        self.chunks = cohort_likelihood(PointsCohort, integrator.model, integrator.subjects, device, announce, shared)
        self.compile_from, self.error = compile_from, math.nan
        self.work = int(integrator.subjects.visits.sum()) // VISITS_PER_NODE
        self.use_rule(integrator.rule._replace(double=exact))

    @property
    def points(self) -> int:
        """How many nodes' worth of work each chain takes."""
        return self.work * self.rule.nodes

    @property
    def compiled(self) -> bool:
        """Whether the kernels are."""
        return self.chunks.compiled

    def use_rule(self, rule: Quadrature) -> None:
        """Take so many points."""
        joint, self.rule = self.model.joint, rule
        can_compile = all(
            0 < each.layout.terms <= COMPILE_UP_TO_TERMS and not each.residuals.grid for each in joint.markers
        )
        self.chunks.use(rule, can_compile and self.work * (EXACT_WORK if rule.double else 1) >= self.compile_from)

    def __call__(
        self,
        population: Population,
        batch: int | slice | None = None,
        chains: Tensor | None = None,
        count: int | None = None,
        salt: int = 0,
    ) -> Tensor:
        """The estimate of log p(data | population), (chains,): see `PointsCohort.with_gradients`."""
        coefficients = self.model.coefficients(population)
        plain = map_tensors(Tensor.detach, coefficients)
        results = self.chunks.with_gradients(plain, batch, count or self.rule.nodes, salt, chains)
        return Precomputed.apply(results, *list_tensors(coefficients))

    @torch.no_grad()
    def value(
        self, population: Population, count: int, salt: int, entry_points: int, batch: slice | None = None
    ) -> Tensor:
        """See `PointsCohort.values`."""
        return self.chunks.values(self.model.coefficients(population), count, salt, entry_points, batch)[0]

    def exact(self, population: Population) -> Tensor:
        """By twice as many points each time, until two estimates agree."""
        count, tolerance = LEAST_EXACT, max(EXACT_ERROR, EXACT_ERROR_PER_SUBJECT * self.size)
        found = self.value(population, count, 1, 8 * self.rule.fineness)
        while count < MOST_EXACT:
            count, last = 2 * count, found
            found = self.value(population, count, count, 8 * self.rule.fineness)
            if (found - last).abs().max() < tolerance:
                break
        return found
