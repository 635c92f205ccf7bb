"""Unordered classes, by a multinomial logit."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.outcomes.base import Family, Likelihood, log_sum
from jvtorch.parameters.algebra import dot


class _Softmax(Likelihood):
    """Its g has a leading axis of predictors. No part of it is left to average over, since b gets nodes."""

    def log_density(self, linear: Tensor) -> Tensor:
        everyone = torch.cat([torch.zeros_like(linear[:1]), linear])
        return dot(self.observed.unbind(), linear.unbind()) - log_sum(everyone, 0)


class Nominal(Family):
    """log(P(class) / P(first class)) is that class's own g."""

    kind, equation = "nominal", "log odds of each level of {} against the first"
    linear_name, effect_scale = "log_odds", "relative risk ratio"
    likelihood = _Softmax
    precision = 3 / math.pi**2

    @property
    def predictors(self) -> int:
        """One for each class but the first."""
        return self.classes - 1

    def observe(self, outcome: Tensor, exposure: Tensor) -> Tensor:
        """An indicator of each class but the first."""
        return (torch.arange(1, self.classes)[:, None] == outcome).double()

    def distribution(self, linear: Tensor, own: Tensor, exposure: Tensor) -> dist.TorchDistribution:
        """Categorical."""
        return dist.Categorical(logits=torch.nn.functional.pad(linear, (1, 0)))
