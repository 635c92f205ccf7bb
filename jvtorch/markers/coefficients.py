"""The coefficients of the marker's mean, of its log variance and of the subject effects' means."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import Shifts
from jvtorch.parameters.blocks import Affine, Block, BlockPrior, Fields, Labels, Parameter, Population
from jvtorch.parameters.priors import Choice, StandardT

MEAN_SD, LOG_VARIANCE_MEAN, LOG_VARIANCE_SD, VARIANCE_SLOPE_SD, SHIFT_SD = 2.5, -1.0, 2.0, 1.0, 1.0
SLOPES_DEFAULT = f"; slopes normal(0, {VARIANCE_SLOPE_SD:g}) per SD of each orthogonalised term"
DEFAULT_PRIORS = {
    "mean": f"normal(0, {MEAN_SD:g}) marker SDs per SD of each orthogonalised term",
    "log_variance": f"normal({LOG_VARIANCE_MEAN:g}, {LOG_VARIANCE_SD:g}) for the standardised marker",
    "effect_mean": f"normal(0, {SHIFT_SD:g}) marker SDs, or units of log variance, per SD of each orthogonalised term",
}
FIELDS = ("mean", "log_variance", "shift")


@dataclass(frozen=True)
class MarkerCoefficients(Block):
    """The free numbers take the shifts' terms as orthogonal to the others, which frees them of the time origin."""

    mean: Affine
    log_variance: Affine
    shifts: Shifts
    flat_mean: Tensor  # (p,): the working coefficients of a constant at the marker's average

    @property
    def log_squared_unit(self) -> Tensor:
        """Twice the log of the marker's working unit, ()."""
        return self.log_variance.origin[0]

    @property
    def unit(self) -> Tensor:
        """The marker's working unit, ()."""
        return (self.log_squared_unit / 2).exp()

    @cached_property
    def sizes(self) -> list[int]:
        """Of the mean, the log variance and the shifts."""
        return [len(self.mean.origin), len(self.log_variance.origin), len(self.shifts.pairs)]

    @property
    @override
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def _whole(self) -> Affine:
        basis = torch.block_diag(self.mean.basis, self.log_variance.basis, self.shifts.basis)
        return Affine(basis, torch.cat([self.mean.origin, self.log_variance.origin, 0 * self.shifts.basis.diagonal()]))

    def _orthogonal(self) -> Tensor:
        """Takes the working coefficients to the free numbers, (size, size)."""
        matrix, held = torch.eye(self.size, dtype=torch.float64), len(self.shifts.carry)
        matrix[:held, held:] = self.shifts.carry
        return matrix

    def fields(self, working: Tensor) -> Fields:
        """All the working coefficients (chains, size), by field."""
        return dict(zip(FIELDS, working.split(self.sizes, 1), strict=True))

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        names = [*(f"mean[{name}]" for name in labels.fixed), *(f"log_variance[{name}]" for name in labels.variance)]
        pairs = [(labels.effects[effect], labels.effect_covariates[column]) for effect, column in self.shifts.pairs]
        return [
            *map(Parameter, names),
            *(Parameter("effect_mean[{}][{}]".format(*pair), optional=True) for pair in pairs),
        ]

    @override
    def start(self) -> Tensor:
        free = super().start()
        free[self.sizes[0]] = LOG_VARIANCE_MEAN
        return free

    @override
    def constrain(self, free: Tensor, found: Fields) -> None:
        if self.shifts.pairs:
            held, shift = free.tensor_split([len(self.shifts.carry)], 1)
            free = torch.cat([held - shift @ self.shifts.carry.T, shift], 1)
        found |= self.fields(free)

    @override
    def unconstrain(self, found: Fields) -> Tensor:
        return torch.cat([found[name] for name in FIELDS], 1) @ self._orthogonal().T

    @override
    def report(self, population: Population) -> Tensor:
        return self._whole(torch.cat([getattr(population, name) for name in FIELDS], 1))

    @override
    def restore(self, values: Tensor) -> Fields:
        mean, log_variance, shift = values.split(self.sizes, 1)
        working = (
            self.mean.inverse(mean),
            self.log_variance.inverse(log_variance),
            self.shifts.basis.inverse() @ shift.T,
        )
        return self.fields(torch.cat([*working[:2], working[2].T], 1))

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> _CoefficientPrior:
        (fixed, variance, shifts), (basis, origin), orthogonal = self.sizes, self._whole, self._orthogonal()
        sd = [MEAN_SD] * fixed + [LOG_VARIANCE_SD] + [VARIANCE_SLOPE_SD] * (variance - 1) + [SHIFT_SD] * shifts
        centre = torch.cat([self.flat_mean, self.start()[fixed:]])
        chosen = [each.choice(choices) for each in parameters]
        free = StandardT.linear(chosen, basis @ orthogonal.inverse(), origin, centre, origin.new_tensor(sd))
        return _CoefficientPrior(free._replace(whitening=free.whitening @ orthogonal), self)


@dataclass(frozen=True)
class _CoefficientPrior(BlockPrior):
    block: MarkerCoefficients

    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        return [getattr(population, name) for name in FIELDS], []

    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        found |= self.block.fields(self.standard.draw(count, random))
