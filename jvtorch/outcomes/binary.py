"""Binary outcomes, with a logit or a probit link."""

import math
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.outcomes.base import Family, Likelihood
from jvtorch.outcomes.logistic import draw_given_success, log_expected_sigmoid, log_normal_cdf


class _Logistic(Likelihood):
    def log_density(self, linear: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid(self.observed[0] * linear)

    def log_expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return log_expected_sigmoid(self.observed[0] * mean, variance)

    def draw_predictor(self, mean: Tensor, variance: Tensor, uniforms: Tensor) -> Tensor:
        return self.observed[0] * draw_given_success(self.observed[0] * mean, variance, uniforms)


class _Probit(Likelihood):
    def log_density(self, linear: Tensor) -> Tensor:
        return log_normal_cdf(self.observed[0] * linear)

    def log_expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(mean / (1 + variance).sqrt())

    def place(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        surprise = (self.observed[0] * mean).clamp(max=0) * self.observed[0]
        return -surprise * sd / (1 + sd.square()), torch.ones_like(mean)


class Binary(Family):
    """logit P(event) = g."""

    kind, equation, linear_name, effect_scale = "event", "logit P({})", "log_odds", "odds ratio"
    likelihood: ClassVar[type[Likelihood]] = _Logistic
    precision = 3 / math.pi**2

    def observe(self, outcome: Tensor, exposure: Tensor) -> Tensor:
        """1 for the event, and -1 otherwise."""
        return 2 * outcome[None] - 1

    def distribution(self, linear: Tensor, own: Tensor, exposure: Tensor) -> dist.TorchDistribution:
        """Bernoulli."""
        return dist.Bernoulli(logits=linear[..., 0])


class Probit(Binary):
    """P(event) = Phi(g)."""

    equation, linear_name, effect_scale = "probit P({})", "probit", "difference in probits"
    likelihood = _Probit
    precision = 1.0

    def distribution(self, linear: Tensor, own: Tensor, exposure: Tensor) -> dist.TorchDistribution:
        """Bernoulli."""
        return super().distribution(torch.special.log_ndtr(linear) - torch.special.log_ndtr(-linear), own, exposure)
