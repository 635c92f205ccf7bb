"""The logistic function averaged over a normal distribution.

The sigmoid is written as a mixture of normal CDFs, each of which integrates exactly. The constants come
from `scripts/fit_logistic_constants.py`. The result's relative error is 6e-6 in float32 and 3e-7 in
float64, at any variance and in both tails, down to where the probability underflows. Fewer terms would not do for
a million subjects, whose errors add up.
"""

import math
from typing import Any

import torch
from torch import Tensor

from jvtorch.parameters.normal_tail import tail_over_bell
from jvtorch.runtime.tensors import filled

# (weight, slope) of each normal CDF.
MIXTURES = {
    torch.float32: (
        (0.0787601030858, 1.0548665751635),
        (0.3540211885147, 0.7486914236911),
        (0.3796989902422, 0.5423818156344),
        (0.1610964565897, 0.4009799490558),
        (0.0255635478205, 0.3028837990676),
        (0.0008597137471, 0.2302993331093),
    ),
    torch.float64: (
        (0.0231015387834, 1.1864624743418),
        (0.1775263373726, 0.8841380871206),
        (0.3398765844555, 0.6707777289802),
        (0.2909524822336, 0.5148553940447),
        (0.1341931569336, 0.4009439970626),
        (0.0314113488347, 0.3171137506534),
        (0.0028827862708, 0.2534768589498),
        (5.57651159e-05, 0.2019722326717),
    ),
}
# Past these, a tail is below 1e-28 or 1e-280; going on would only produce slow subnormal numbers.
FARTHEST = {torch.float32: 11.0, torch.float64: 36.0}


def _mixture(like: Tensor) -> Tensor:
    """The weights and the slopes, (2, terms, 1, ...)."""
    table = filled([number for row in MIXTURES[like.dtype] for number in row], like)
    return table.view(-1, 2).T.reshape(2, -1, *[1] * like.dim())


def _value_and_slopes(mean: Tensor, variance: Tensor, with_slopes: bool) -> list[Tensor]:
    # F(m, v) = exp(m + v / 2) F(-m - v, v) moves the far lower tail to where the mixture is accurate.
    tilt = mean + 0.5 * variance
    reflect = tilt < 0
    centre = torch.where(reflect, -mean - variance, mean)
    weight, slope = _mixture(centre)
    scale = (variance + slope**-2).rsqrt()
    distance, is_double = (centre.abs() * scale).clamp(max=FARTHEST[mean.dtype]), mean.dtype == torch.float64
    bell = (-0.5 * distance.square()).exp() if with_slopes or not is_double else distance.new_ones(())
    tails = 0.5 * torch.erfc(distance * math.sqrt(0.5)) if is_double else bell * tail_over_bell(distance)
    tail = (weight * tails).sum(0)
    probability = torch.where(centre < 0, tail, 1 - tail)
    value = probability.log() + tilt.clamp(max=0)
    if not with_slopes:
        return [value]
    density, inverse = weight / math.sqrt(2 * math.pi) * bell * scale, 1 / probability
    by_mean = density.sum(0) * inverse
    by_variance = -0.5 * centre * (density * scale.square()).sum(0) * inverse
    return [
        value,
        torch.where(reflect, 1 - by_mean, by_mean),
        torch.where(reflect, 0.5 - by_mean + by_variance, by_variance),
    ]


class _LogExpectedSigmoid(torch.autograd.Function):
    """Closed-form derivatives reuse the value's exponentials, at a fraction of autograd's cost."""

    @staticmethod
    def forward(context: Any, mean: Tensor, variance: Tensor) -> Tensor:
        value, *slopes = _value_and_slopes(mean, variance, any(context.needs_input_grad))
        context.save_for_backward(*slopes)
        return value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        by_mean, by_variance = context.saved_tensors
        return upstream * by_mean, upstream * by_variance


def log_expected_sigmoid(mean: Tensor, variance: Tensor) -> Tensor:
    """log E[sigmoid(g)] for g ~ Normal(mean, variance), elementwise."""
    return _LogExpectedSigmoid.apply(*torch.broadcast_tensors(mean, variance))


def draw_given_success(mean: Tensor, variance: Tensor, uniforms: Tensor) -> Tensor:
    """Draw g from the density proportional to sigmoid(g) Normal(g; mean, variance), using uniforms (3, ...).

    In each normal CDF of the mixture, success means that g plus normal noise is positive.
    """
    reflect = mean + 0.5 * variance < 0
    centre = torch.where(reflect, -mean - variance, mean)
    weight, slope = _mixture(centre)
    spread = (variance + slope**-2).sqrt()
    success = 0.5 * torch.erfc(-(centre / spread).clamp(min=-FARTHEST[mean.dtype]) * math.sqrt(0.5))
    cumulative = (weight * success).cumsum(0)
    component = (cumulative[:-1] < uniforms[0] * cumulative[-1]).sum(0, keepdim=True)
    spread, success = (each.expand_as(success).gather(0, component)[0] for each in (spread, success))
    pull = variance / spread
    residual_sd = (variance - pull.square()).relu().sqrt()
    drawn = centre - pull * torch.special.ndtri(uniforms[1] * success) + residual_sd * torch.special.ndtri(uniforms[2])
    return torch.where(reflect, -drawn, drawn)
