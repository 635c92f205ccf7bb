"""A normal outcome."""

import math
from typing import Any, ClassVar, Self, override

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.outcomes.base import Forecast, Likelihood, OneScale
from jvtorch.outcomes.checks import Check, Fitted, Statistics
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.normal_rules import Points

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

    equation, linear_name, effect_scale = "mean of {}", "difference", "difference in means"
    likelihood, glm = _Normal, ("Gaussian", "Identity")
    is_number = is_continuous = True
    scale_name, log_scale_mean, log_scale_sd = "outcome_sd", LOG_SD_MEAN, LOG_SD_SD
    default_priors: ClassVar[dict[str, str]] = {
        "outcome_sd": f"its log is normal({LOG_SD_MEAN:g}, {LOG_SD_SD:g}) for the standardised outcome"
    }

    @classmethod
    def learn(cls, observations: Observations, classes: int, baseline: str) -> Self:
        """The outcome's mean and SD."""
        return cls(float(observations.value.mean()), float(observations.value.std()))

    def observe(self, observations: Observations) -> Tensor:
        """The standardised outcome, and the density's constant."""
        constant = torch.full_like(observations.value, -math.log(self.unit * math.sqrt(2 * math.pi)))
        return torch.stack([(observations.value - self.origin) / self.unit, constant])

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Normal."""
        return dist.Normal(linear[..., 0], own[0])

    @override
    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        return [forecast.average(lambda mean, variance: self.origin + self.unit * mean)]

    @override
    def statistics(self, fitted: Fitted) -> Statistics:
        mean = fitted.linear[:, 0]
        by_decile, share = fitted.deciles("mean outcome", mean), min(1, 10 / len(mean))

        def statistics(seen: Any) -> dict[Check, float]:
            standard = (seen.value - mean) / (seen.value - mean).std()
            return {
                Check("outcome: skew"): (standard**3).mean(),
                Check("outcome: heavy tails"): (standard**4).mean(),
                Check("outcome: spread against mean"): np.corrcoef(abs(standard), mean)[0, 1],
            } | by_decile(seen.value * share)

        return statistics
