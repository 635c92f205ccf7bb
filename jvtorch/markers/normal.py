"""The normal marker. Its visits have sufficient statistics, which `reduction` finds for the collapsed integral."""

import math
from typing import override

import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.markers.base import MarkerDistribution

LOG_TWO_PI = math.log(2 * math.pi)


class NormalMarker(MarkerDistribution):
    """Normal, or multivariate normal where residuals are correlated."""

    equation = "Normal({}, {})"

    @override
    def visits(self, mean: Tensor, sd: Tensor, correlation: Tensor | None, mask: Tensor) -> dist.TorchDistribution:
        if correlation is None:
            return dist.Normal(mean, sd).mask(mask).to_event(1)
        real, identity = mask[:, :, None] & mask[:, None], torch.eye(sd.shape[-1], dtype=sd.dtype)
        # At its mean, a normal with this SD has a density of one, so the padding adds nothing.
        sd = sd.where(mask, math.exp(-LOG_TWO_PI / 2))
        factor = sd[..., None] * torch.linalg.cholesky(correlation.where(real, identity))
        return dist.MultivariateNormal(mean, scale_tril=factor)

    @override
    def standard_quantile(self, probability: Tensor) -> Tensor:
        return torch.special.ndtri(probability)
