"""A normal outcome."""

import math
from typing import ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.outcomes.base import Likelihood, OneScale, Points

LOG_SD_MEAN, LOG_SD_SD = -0.3, 1.0


class _Normal(Likelihood):
    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        super().__init__(observed, ancillary, inner)
        assert ancillary is not None
        self.noise = (2 * (ancillary + LOG_SD_MEAN)).exp().to(observed.dtype)[:, :, None]
        self.constant = observed[1].double()

    def log_density(self, linear: Tensor) -> Tensor:
        return self.log_expected(linear, torch.zeros_like(self.noise))

    def log_expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        total = self.noise + variance
        return -0.5 * ((self.observed[0] - mean).square() / total + total.log())

    def draw_predictor(self, mean: Tensor, variance: Tensor, uniforms: Tensor) -> Tensor:
        gain = variance / (self.noise + variance)
        return mean + gain * (self.observed[0] - mean) + (gain * self.noise).sqrt() * torch.special.ndtri(uniforms[0])


class GaussianOutcome(OneScale):
    """Normal(g, outcome_sd). Working units are those of the standardised outcome."""

    kind, equation, linear_name, effect_scale = "number", "mean of {}", "difference", "difference in means"
    likelihood = _Normal
    scale_name, log_scale_mean, log_scale_sd = "outcome_sd", LOG_SD_MEAN, LOG_SD_SD
    default_priors: ClassVar[dict[str, str]] = {
        "outcome_sd": f"its log is normal({LOG_SD_MEAN:g}, {LOG_SD_SD:g}) for the standardised outcome"
    }

    @classmethod
    def learn(cls, outcome: Tensor, exposure: Tensor, classes: int, baseline: str) -> Self:
        """The outcome's mean and SD."""
        return cls(float(outcome.mean()), float(outcome.std()))

    def observe(self, outcome: Tensor, exposure: Tensor) -> Tensor:
        """The standardised outcome, and the density's constant."""
        constant = torch.full_like(outcome, -math.log(self.unit * math.sqrt(2 * math.pi)))
        return torch.stack([(outcome - self.origin) / self.unit, constant])

    def distribution(self, linear: Tensor, own: Tensor, exposure: Tensor) -> dist.TorchDistribution:
        """Normal."""
        return dist.Normal(linear[..., 0], own[0])

    def expected(self, mean: Tensor, variance: Tensor | float, exposure: Tensor) -> Tensor:
        """The mean, in the user's units."""
        return self.origin + self.unit * mean
