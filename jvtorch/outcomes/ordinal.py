"""Ordered classes, by proportional odds."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Self, override

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad
lazy from statsmodels.miscmodels.ordinal_model import OrderedModel

from jvtorch.errors import InputError
from jvtorch.outcomes.base import Classes, Likelihood
from jvtorch.outcomes.checks import Check, Fitted, Statistics
from jvtorch.outcomes.logistic import log_expected_sigmoid
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.blocks import INCREASING, Parameter
from jvtorch.parameters.normal_rules import Points
from jvtorch.values import columns

SPAN = 4.0  # of the cutpoints in all, a priori
LOG_GAP_SD = 1.5


class _Interval(Likelihood):
    """g plus logistic noise lies between two cutpoints, of which the first is zero."""

    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        super().__init__(observed, ancillary, inner)
        assert ancillary is not None
        self.is_first, self.is_last = observed[0], observed[1]
        below, own = ((ancillary.exp().to(observed.dtype) @ rows)[:, None] for rows in observed[3:].chunk(2))
        self.lower = below - self.is_first - observed[2]
        self.upper = self.lower + own + self.is_first + self.is_last

    def _between(self, log_above: Callable[[Tensor], Tensor], linear: Tensor) -> Tensor:
        # Subtract in whichever tail is the smaller.
        flip = (self.is_first > 0) | ((self.is_last == 0) & (2 * linear > self.lower + self.upper))
        near = log_above(torch.where(flip, self.upper - linear, linear - self.lower))
        far = log_above(torch.where(flip, self.lower - linear, linear - self.upper))
        share = (far - near).clamp(max=-4 * torch.finfo(near.dtype).eps).exp()
        return near + (1 - (1 - self.is_first - self.is_last) * share).log()

    def log_density(self, linear: Tensor) -> Tensor:
        return self._between(logsigmoid, linear)

    def log_expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        return self._between(lambda shifted: log_expected_sigmoid(shifted, variance), mean)


class Ordinal(Classes):
    """logit P(above a class) = g - that class's cutpoint. The ancillary numbers are the log gaps between cutpoints."""

    equation = "logit P({} above a level) + its cutpoint"
    linear_name, effect_scale = "log_odds", "cumulative odds ratio"
    likelihood = _Interval
    precision, hides_intercept, is_ordered = 3 / math.pi**2, True, True
    default_priors: ClassVar[dict[str, str]] = {
        "cutpoint": f"the first as an intercept; log gaps normal(log({SPAN:g} / levels), {LOG_GAP_SD:g})"
    }

    @classmethod
    @override
    def levels(cls, outcome: pd.Series, given: Sequence[str] | None, reference: object | None) -> tuple[str, ...]:
        labels, name = columns.as_labels(outcome), outcome.name
        levels = cls.named_levels(columns.ranked_levels(labels), labels, given)
        if given is None and not (labels.cat.ordered or columns.are_numbers(levels)):
            raise InputError(f"Give the order of {name!r}, from the lowest class: levels=[...], with {list(levels)}.")
        if reference is not None:
            raise InputError(f"The ordinal outcome {name!r} has no reference level. Give its order with `levels`.")
        return levels

    @classmethod
    def learn(cls, observations: Observations, classes: int, baseline: str) -> Self:
        """Start the intercept where it gives the share above the first class."""
        return cls(float((observations.value > 0).double().mean().logit(0.001)), classes=classes)

    @property
    def ancillary_covariance(self) -> Tensor:
        """Independent log gaps."""
        return LOG_GAP_SD**2 * torch.eye(self.classes - 2, dtype=torch.float64)

    def own_parameters(self, levels: Sequence[str]) -> list[Parameter]:
        """A cutpoint between each two neighbouring classes."""
        return [Parameter(f"cutpoint[{low}|{high}]", INCREASING) for low, high in pairwise(levels)]

    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The cutpoints."""
        return pad((SPAN / self.classes * ancillary.exp()).cumsum(1), (1, 0)) - intercept, pad(ancillary, (1, 0))

    def restore(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """From the cutpoints."""
        return (own.diff() * self.classes / SPAN).log(), -own[:, :1]

    def observe(self, observations: Observations) -> Tensor:
        """Whether the class is the first or the last; g's origin; the gaps below the class; and its own gap."""
        outcome, middle = observations.value, torch.arange(1, self.classes - 1)[:, None]
        ends = torch.stack([outcome == 0, outcome == self.classes - 1, 0 * outcome + self.origin])
        return torch.cat([ends, torch.cat([middle < outcome, middle == outcome]).double() * SPAN / self.classes])

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Categorical. Each difference of two sigmoids is written as a product, which is exact in the tails."""
        above, below = pad(logsigmoid(linear - own), (1, 0)), pad(logsigmoid(own - linear), (0, 1))
        return dist.Categorical(logits=above + below + pad((-(-own.diff()).expm1()).log(), (1, 1)))

    @override
    def statistics(self, fitted: Fitted) -> Statistics:
        by_decile, design = fitted.deciles("classes above the first", fitted.linear[:, 0]), fitted.standard_design
        cuts, above = np.arange(self.classes - 1), 1 - fitted.distribution.probs.numpy().cumsum(1)[:, :-1]
        trend = (cuts - cuts.mean()) / (above * (1 - above)).mean(0)

        def statistics(seen: Any) -> dict[Check, float]:
            # How each predictor's slope would drift from the lowest cutpoint to the highest.
            drifts = ((seen.value[:, None] > cuts) - above) @ trend @ design / len(design)
            return (
                fitted.class_counts(seen.value) | fitted.by_column("proportional odds", drifts) | by_decile(seen.value)
            )

        return statistics

    @classmethod
    @override
    def regress(cls, design: np.ndarray, seen: Any, weights: np.ndarray | None) -> Any:
        return OrderedModel(seen.value, design, distr="logit").fit(method="bfgs", disp=False, maxiter=200)
