"""Counts with a log link: Poisson and negative binomial."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self, override

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
lazy from statsmodels.discrete import discrete_model

from jvtorch.errors import InputError
from jvtorch.outcomes.base import LEAST_VARIANCE, Family, Forecast, Likelihood, OneScale
from jvtorch.outcomes.checks import Check, Fitted, Statistics
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.normal_rules import Points
from jvtorch.values import columns

LARGEST_LOG = 30.0  # a rate this far above the count has no weight, and must not overflow
BLEND_VARIANCE = 0.3
LOG_DISPERSION_MEAN, LOG_DISPERSION_SD = -1.0, 1.5


class _Adaptive(Likelihood):
    """A likelihood of `count` in g + `shift`, averaged by Gauss-Hermite nodes around its mode."""

    adaptive = True
    count: Tensor
    shift: Tensor
    size: Tensor | None = None  # a further parameter

    def slopes(self, linear: Tensor) -> list[Tensor]:
        """Of `log_density`: in g, and in `size` if there is one."""
        raise NotImplementedError

    def log_expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Each gradient is an average of `slopes` over the same nodes, which spares autograd the nodes' arrays."""
        assert self.inner is not None
        sd = (variance + LEAST_VARIANCE).sqrt()
        with torch.no_grad():
            centre, scale = self.place(mean, sd)
            points, log_weights = (each.to(mean.dtype).view(-1, *[1] * mean.dim()) for each in self.inner)
            score, peak = centre + scale * points, self.log_density(mean + sd * centre) - 0.5 * centre.square()
            linear, weighed = mean + sd * score, log_weights + 0.5 * (points.square() - score.square())
            mass = (self.log_density(linear) + weighed - peak).clamp(-2 * LARGEST_LOG, LARGEST_LOG).exp()
            total, (slope, *by_size) = mass.sum(0), self.slopes(linear)
            value = peak + (total * scale).log()
            terms = slope, slope * score, score, score.square() - 1, *by_size
            by_mean, by_sd, first, second, *by_size = ((mass * each).sum(0) / total for each in terms)
            # Where g is wide the likelihood is a cliff, and the normal's own slopes are the smoother to average.
            blend = 1 / (variance + BLEND_VARIANCE)
            pairs = (by_mean, first), (by_sd, second)
            gradients = [*((BLEND_VARIANCE * own + sd * normal) * blend for own, normal in pairs), *by_size]
        for source, gradient in zip((mean + self.shift, sd, self.size), gradients, strict=False):
            assert source is not None
            value = value + gradient * (source - source.detach())
        return value


class PoissonKernel(_Adaptive):
    """The Poisson likelihood of `count` at the rate exp(g + `shift`), which is also that of a survival time."""

    def _excess(self, linear: Tensor) -> Tensor:
        return linear + (self.shift - self.count.clamp(min=1).log())

    def slopes(self, linear: Tensor) -> list[Tensor]:
        """The count less the rate."""
        return [self.count - self.count.clamp(min=1) * self._excess(linear).clamp(max=LARGEST_LOG).exp()]

    def log_density(self, linear: Tensor) -> Tensor:
        """Measured from its peak, since the plain terms of a large count would cancel in float32."""
        excess = self._excess(linear)
        return self.count * excess - self.count.clamp(min=1) * (excess.clamp(max=LARGEST_LOG).exp() - 1)

    def place(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        """At the mode, the rate times g's variance is Wright's omega function: omega + log(omega) = x."""
        variance = sd.square()
        level = variance.log() + mean + self.shift
        x = level + variance * self.count
        log_omega = x.minimum(x.clamp(min=1).log())
        for _ in range(2):
            omega = log_omega.exp()
            log_omega = log_omega - (omega + log_omega - x) / (1 + omega)
        omega = log_omega.exp()
        return torch.where(omega > 1, log_omega - level, variance * self.count - omega) / sd, (1 + omega).rsqrt()


class _Poisson(PoissonKernel):
    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        super().__init__(observed, ancillary, inner)
        self.count, self.shift, self.constant = observed[0], observed[1], observed[2].double()


class _NegativeBinomial(_Adaptive):
    size: Tensor

    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        super().__init__(observed, ancillary, inner)
        assert ancillary is not None
        size, count = (-ancillary - LOG_DISPERSION_MEAN).exp(), observed[0].double()
        self.count, self.size = observed[0], size.to(observed.dtype)[:, :, None]
        self.shift = observed[1] - self.size.log()
        self.constant = (count + size).lgamma() - size.lgamma() - (count + 1).lgamma()

    def log_density(self, linear: Tensor) -> Tensor:
        logit = linear + self.shift
        rest = (-logit.abs()).exp().log1p()
        return torch.where(logit > 0, -self.size, self.count) * logit - (self.count + self.size) * rest

    def slopes(self, linear: Tensor) -> list[Tensor]:
        logit = linear + self.shift
        small = (-logit.abs()).exp()
        above, below = torch.where(logit > 0, 1, small), torch.where(logit > 0, small, 1)
        return [(self.count * below - self.size * above) / (1 + small), -logit.relu() - small.log1p()]

    def place(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        trials, variance, centre = self.count + self.size, sd.square(), mean + self.shift
        information = 1 / (1 / (self.count + 0.5) + 1 / self.size)
        score = sd * information * (((self.count + 0.5) / self.size).log() - centre) / (1 + variance * information)
        for _ in range(6):
            share = (centre + sd * score).sigmoid()
            curvature = 1 + variance * trials * share * (1 - share)
            score = score + ((sd * (self.count - trials * share) - score) * sd / curvature).clamp(-2, 2) / sd
        return score, curvature.rsqrt()


class Poisson(Family):
    """Poisson with the mean exp(g + offset)."""

    equation, linear_name, effect_scale = "log mean of {}", "log_rate", "rate ratio"
    likelihood: ClassVar[type[Likelihood]] = _Poisson
    takes, glm = ("offset",), ("Poisson", "Log")
    is_number = has_log_link = True

    @classmethod
    @override
    def levels(cls, outcome: pd.Series, given: Sequence[str] | None, reference: object | None) -> tuple[str, ...]:
        values = columns.require_numbers(outcome)
        if (odd := (values < 0) | (values % 1 != 0)).any():
            raise InputError(
                f"The outcome {values.name!r} has {columns.example(values, odd)}, but a count is a whole number from "
                "zero. For a rate, model the count with offset(log(exposure))."
            )
        return super().levels(values, given, reference)

    @classmethod
    def learn(cls, observations: Observations, classes: int, baseline: str) -> Self:
        """The overall log rate."""
        return cls(math.log(float(observations.value.sum()) + 0.5) - float(observations.offset.logsumexp(0)))

    def observe(self, observations: Observations) -> Tensor:
        """The count, its offset, and the Poisson log density at its peak."""
        outcome, size = observations.value, observations.value.clamp(min=1)
        peak = outcome * size.log() - size - (outcome + 1).lgamma()
        return torch.stack([outcome, observations.offset + self.origin, peak])

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Poisson."""
        return dist.Poisson((linear[..., 0] + observations.offset).clamp(max=LARGEST_LOG).exp())

    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        """The lognormal's mean."""
        return [
            forecast.average(lambda mean, variance: (self.origin + mean + variance / 2 + observations.offset).exp())
        ]

    @override
    def statistics(self, fitted: Fitted) -> Statistics:
        mean, variance = fitted.distribution.mean.numpy(), fitted.distribution.variance.numpy()
        by_decile = fitted.deciles("count", mean)
        return lambda seen: (
            {
                Check("count in all"): seen.value.sum(),
                Check("outcome: zeros"): (seen.value == 0).sum(),
                Check("outcome: dispersion"): ((seen.value - mean) ** 2 / variance).mean(),
            }
            | by_decile(seen.value)
        )


class NegativeBinomial(OneScale, Poisson):
    """The mean is exp(g + offset), and the variance is mean + outcome_dispersion * mean^2."""

    likelihood = _NegativeBinomial
    scale_name, log_scale_mean, log_scale_sd = "outcome_dispersion", LOG_DISPERSION_MEAN, LOG_DISPERSION_SD
    default_priors: ClassVar[dict[str, str]] = {
        "outcome_dispersion": f"its log is normal({LOG_DISPERSION_MEAN:g}, {LOG_DISPERSION_SD:g})"
    }

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Negative binomial."""
        log_mean = (linear[..., 0] + observations.offset).clamp(max=LARGEST_LOG)
        return dist.NegativeBinomial(1 / own[0], logits=log_mean + own[0].log())

    @classmethod
    @override
    def regress(cls, design: np.ndarray, seen: Any, weights: np.ndarray | None) -> Any:
        poisson = super().regress(design, seen, weights)
        if ((seen.value - poisson.mu) ** 2).sum() <= seen.value.sum():  # the maximum is at no overdispersion
            return poisson
        return discrete_model.NegativeBinomial(seen.value, design, offset=seen.offset).fit(disp=False, maxiter=200)
