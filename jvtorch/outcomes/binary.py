"""Binary outcomes, with a logit or a probit link."""

import math
from collections.abc import Sequence
from typing import ClassVar, override

import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.outcomes.base import Family, Forecast, Likelihood
from jvtorch.outcomes.checks import Fitted, Statistics, event_statistics
from jvtorch.outcomes.logistic import draw_given_success, log_expected_sigmoid
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.normal_tail import log_normal_cdf
from jvtorch.values import columns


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

    equation, linear_name, effect_scale = "logit P({})", "log_odds", "odds ratio"
    likelihood: ClassVar[type[Likelihood]] = _Logistic
    precision, glm = 3 / math.pi**2, ("Binomial", "Logit")

    @classmethod
    @override
    def levels(cls, outcome: pd.Series, given: Sequence[str] | None, reference: object | None) -> tuple[str, ...]:
        return columns.event_level(outcome, reference)

    def observe(self, observations: Observations) -> Tensor:
        """1 for the event, and -1 otherwise."""
        return 2 * observations.value[None] - 1

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Bernoulli."""
        return dist.Bernoulli(logits=linear[..., 0])

    @override
    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        return [forecast.log_probability(Observations.of(1, observations.offset)).exp()]

    @override
    def statistics(self, fitted: Fitted) -> Statistics:
        return event_statistics(fitted)


class Probit(Binary):
    """P(event) = Phi(g)."""

    equation, linear_name, effect_scale = "probit P({})", "probit", "difference in probits"
    likelihood = _Probit
    precision, glm = 1.0, ("Binomial", "Probit")

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Bernoulli."""
        return super().distribution(torch.special.log_ndtr(linear) - torch.special.log_ndtr(-linear), own, observations)
