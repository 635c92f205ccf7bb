"""Normal residuals. Their visits have sufficient statistics, which `reduction` finds for the collapsed integral."""

import math
from typing import override

import torch
from torch import Tensor

from jvtorch.markers.base import MarkerDistribution
from jvtorch.parameters.blocks import Population

LOG_TWO_PI = math.log(2 * math.pi)


class NormalMarker(MarkerDistribution):
    """The standard normal."""

    equation = "Normal({}, {})"

    @override
    def constants(self, population: Population) -> Tensor:
        return torch.full_like(population.mean[:, :1], -LOG_TWO_PI / 2)

    @staticmethod
    @override
    def log_kernel(score: Tensor, own: Tensor) -> Tensor:
        return -0.5 * score.square()

    @staticmethod
    @override
    def normal_score(score: Tensor, own: Tensor) -> Tensor:
        return score

    @staticmethod
    @override
    def quantile(probability: Tensor, own: Tensor) -> Tensor:
        return torch.special.ndtri(probability)

    @staticmethod
    @override
    def draw(shape: torch.Size, own: Tensor) -> Tensor:
        return torch.randn(shape, dtype=own.dtype)
