"""Student-t residuals, for heavy tails and stray values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import stdtrit

from jvtorch.markers.base import MarkerDistribution
from jvtorch.parameters.blocks import FieldPrior, Fields, Labels, Parameter, Population, Support
from jvtorch.parameters.priors import FLAT_SD, Choice, StandardT

LEAST = 2  # degrees of freedom, above which the variance is finite
USUAL_EXCESS, MOST_EXCESS = 4.0, 1e6
DEFAULT = Choice("gamma", (2, 0.1))
FREEDOM = Support(LEAST, math.inf, lambda value: (value - LEAST).log(), lambda value: LEAST + value.exp())


class StudentMarker(MarkerDistribution):
    """The free number is the log of the degrees of freedom's excess over two, less that of a usual excess."""

    equation = "StudentT(marker_df, {}, scale^2 = {})"
    default_priors: ClassVar[dict[str, str]] = {"marker_df": "gamma(2, 0.1) on marker_df - 2"}

    @property
    @override
    def size(self) -> int:
        return 1

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        return [Parameter("marker_df", FREEDOM)]

    @override
    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return LEAST + (USUAL_EXCESS * free.exp()).clamp(max=MOST_EXCESS), free

    @override
    def to_free(self, values: Tensor) -> Tensor:
        return ((values - LEAST) / USUAL_EXCESS).log()

    @override
    def outward(self, free: Tensor) -> Tensor:
        return free.sign()

    @override
    def inside(self, free: Tensor) -> Tensor:
        return free.clamp(min=-10)

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> FieldPrior:
        choice = parameters[0].choice(choices) or DEFAULT
        if choice.family != "gamma":
            return super().prior(choices, parameters)
        flat = StandardT.normal(torch.full((1, 1), FLAT_SD**2, dtype=torch.float64))
        return _GammaPrior(flat, self, {}, flat, *choice.values)

    @override
    def constants(self, population: Population) -> Tensor:
        """Then the degrees of freedom."""
        freedom = self.report(population)
        return torch.cat(
            [((freedom + 1) / 2).lgamma() - (freedom / 2).lgamma() - (math.pi * freedom).log() / 2, freedom], 1
        )

    @staticmethod
    @override
    def log_kernel(score: Tensor, own: Tensor) -> Tensor:
        ratio = score.square() * own[1].reciprocal()
        # log1p takes twice as long, and matters only where ML sends the degrees of freedom to infinity.
        return -0.5 * (own[1] + 1) * (ratio.log1p() if ratio.dtype == torch.float64 else (1 + ratio).log())

    @staticmethod
    @override
    def normal_score(score: Tensor, own: Tensor) -> Tensor:
        """Hill's (1970) series. From 3 degrees of freedom, a tail is right to 0.08% within 4 scales."""
        half_less, ratio = own[1] - 0.5, score.square() / own[1] + 1e-12
        y, b = half_less * ratio.log1p(), 48 * half_less.square()
        series = ((((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y.square() + 100 + b) + y + 3) / b + 1
        return score * series * (y / (ratio * own[1])).sqrt()

    @staticmethod
    @override
    def quantile(probability: Tensor, own: Tensor) -> Tensor:
        return torch.from_numpy(stdtrit(own[1].numpy(), probability.numpy()))

    @staticmethod
    @override
    def draw(shape: torch.Size, own: Tensor) -> Tensor:
        return torch.distributions.StudentT(own[1].detach().expand(shape)).sample()

    @override
    def variance(self, population: Population) -> Tensor:
        return 1 / (1 - LEAST / self.report(population)[:, 0])


@dataclass(frozen=True)
class _GammaPrior(FieldPrior):
    shape: float
    rate: float

    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        assert population.noise is not None
        free = population.noise[:, 0]
        return [population.noise], [self.shape * free - self.rate * USUAL_EXCESS * free.exp()]

    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        found["noise"] = torch.from_numpy(random.gamma(self.shape, 1 / self.rate, (count, 1)) / USUAL_EXCESS).log()
