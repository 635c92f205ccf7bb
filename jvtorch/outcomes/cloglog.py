"""A binary outcome with the complementary log-log link: whether an event of rate exp(g) happened in a fixed period."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.outcomes.binary import Binary
from jvtorch.outcomes.counts import LARGEST_LOG, PoissonKernel
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.normal_rules import Points

BISECTIONS = 10


def _log_event(linear: Tensor) -> Tensor:
    """log(1 - exp(-exp(g))). Below -LARGEST_LOG that is g itself."""
    bounded = linear.clamp(-LARGEST_LOG, LARGEST_LOG)
    return (-(-bounded.exp()).expm1()).log() + (linear - bounded).clamp(max=0)


def _event_slope(linear: Tensor) -> tuple[Tensor, Tensor]:
    """The slope of `_log_event`, and the rate."""
    rate = linear.clamp(-LARGEST_LOG, 4).exp()
    # A compiled expm1 is exp less 1, which loses a small rate.
    return (0.5 * rate / (0.5 * rate).tanh() - 0.5 * rate).relu(), rate


class _AnyEvent(PoissonKernel):
    """No event is a Poisson count of zero."""

    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        super().__init__(observed, ancillary, inner)
        self.happened, self.count, self.shift = observed[0] > 0, 0 * observed[0], 0 * observed[0]

    def log_density(self, linear: Tensor) -> Tensor:
        half = 0.5 * linear.clamp(-LARGEST_LOG, LARGEST_LOG).exp()
        event = (2 / (1 + 1 / half.tanh())).log() + (linear + LARGEST_LOG).clamp(max=0)
        return torch.where(self.happened, event, super().log_density(linear) - 1)

    def slopes(self, linear: Tensor) -> list[Tensor]:
        return [torch.where(self.happened, _event_slope(linear)[0], super().slopes(linear)[0])]

    def place(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        """An event's slope falls from 1 to 0, so the mode lies between 0 and `sd`."""
        score = sd / 2
        for halvings in range(2, BISECTIONS):
            score = score + sd / 2**halvings * (sd * _event_slope(mean + sd * score)[0] - score).sign()
        slope, rate = _event_slope(mean + sd * score)
        scale = (1 + sd.square() * (slope * (rate + slope - 1)).relu()).rsqrt()
        centre, width = super().place(mean, sd)
        return score.where(self.happened, centre), scale.where(self.happened, width)


class ComplementaryLogLog(Binary):
    """P(event) = 1 - exp(-exp(g))."""

    equation, linear_name, effect_scale = "log(-log(1 - P({})))", "log_hazard", "hazard ratio"
    likelihood, glm, precision = _AnyEvent, ("Binomial", "CLogLog"), 6 / math.pi**2

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Bernoulli."""
        return dist.Bernoulli(logits=(_log_event(linear) + linear.clamp(max=LARGEST_LOG).exp())[..., 0])
