"""What every outcome family provides.

A family is stated twice. `Family.distribution` is the readable definition, in the user's units, that the full
Pyro model uses. `Likelihood` is the same density in working units, averaged over a normal linear predictor g.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import pyro.distributions as dist
import torch
from torch import Tensor

DRAW_CELLS, DRAW_REACH = 32, 5.5
LEAST_VARIANCE = 1e-10


class Points(NamedTuple):
    """A quadrature rule for the standard normal."""

    points: Tensor  # (count, dimensions)
    log_weights: Tensor  # (count,)


class Likelihood:
    """p(w | g) for some subjects. Tensors end in (chains, nodes, subjects), as in `Integrand`."""

    adaptive: ClassVar[bool] = False  # whether `log_expected` needs nodes in g

    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        """`observed` (rows, subjects) comes from `Family.observe`; `ancillary` is (chains, a), in float64."""
        self.observed, self.inner = observed, inner
        self.constant: Tensor | None = None  # the part of the log density that is free of g: (chains, subjects)

    def log_density(self, linear: Tensor) -> Tensor:
        """log p(w | g), less `constant`."""
        raise NotImplementedError

    def place(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        """The mode and the scale of (g - mean) / sd given w."""
        return torch.zeros_like(mean), torch.ones_like(mean)

    def log_expected(self, mean: Tensor, variance: Tensor) -> Tensor:
        """log E[p(w | g)] for g ~ Normal(mean, variance), less `constant`."""
        raise NotImplementedError

    def draw_predictor(self, mean: Tensor, variance: Tensor, uniforms: Tensor) -> Tensor:
        """Draw g given w, from uniforms (3, ...). By default, from a randomly shifted grid."""
        sd = (variance + LEAST_VARIANCE).sqrt()
        centre, scale = self.place(mean, sd)
        cells = torch.arange(DRAW_CELLS, dtype=mean.dtype).view(-1, *[1] * mean.dim())
        score = centre + scale * DRAW_REACH * (2 * (cells + uniforms[0]) / DRAW_CELLS - 1)
        chosen = choose(self.log_density(mean + sd * score) - 0.5 * score.square(), uniforms[1])
        return mean + sd * score.gather(0, chosen)[0]

    @staticmethod
    def at_entry(observed: Tensor) -> tuple[Tensor, Tensor]:
        """Under delayed entry: the outcome of reaching one's entry, and 1 for the subjects whose entry is delayed."""
        raise NotImplementedError


def log_sum(terms: Tensor, axis: int) -> Tensor:
    """logsumexp, with a gradient that reuses the exponentials."""
    peak = terms.detach().amax(axis, keepdim=True)
    return (terms - peak).exp().sum(axis).log() + peak.squeeze(axis)


def choose(log_weights: Tensor, uniform: Tensor) -> Tensor:
    """An index (1, ...) along the first axis, drawn by weight."""
    return (log_weights.softmax(0).cumsum(0)[:-1] < uniform).sum(0, keepdim=True)


@dataclass(frozen=True)
class Family:
    """How an outcome depends on g, with the scales that were frozen from the first data.

    Besides g's coefficients a family may have parameters of its own. Samplers move them as `ancillary`
    numbers, which are unconstrained and near zero.
    """

    origin: float = 0.0  # g in the user's units is origin + unit * (g in working units)
    unit: float = 1.0
    classes: int = 0

    kind: ClassVar[str] = "none"  # of data: event, ordinal, nominal, number, count or survival
    likelihood: ClassVar[type[Likelihood]]
    equation: ClassVar[str]  # its left side, with {} for the outcome
    linear_name: ClassVar[str] = ""  # what g is
    effect_scale: ClassVar[str]  # what a contrast in g is; one that ends in "ratio" is exponentiated
    precision: ClassVar[float] = 0.0  # of a threshold model's hidden noise, against which g is measured
    hides_intercept: ClassVar[bool] = False  # whether its first own parameter stands in for g's intercept
    scales_with_ancillary: ClassVar[bool] = False  # whether g can grow along with exp of the ancillary numbers
    default_priors: ClassVar[dict[str, str]] = {}  # by group of its own parameters

    @classmethod
    def learn(cls, outcome: Tensor, exposure: Tensor, classes: int, baseline: str) -> Self:
        """Freeze the scales, from known outcomes (subjects,) and their offsets or times (subjects, e)."""
        return cls(classes=classes)

    @property
    def predictors(self) -> int:
        """The number of linear predictors."""
        return 1

    @property
    def truncated(self) -> bool:
        """Whether some subjects are seen only because they reached a delayed entry."""
        return False

    @cached_property
    def ancillaries(self) -> int:
        """The number of ancillary numbers, a."""
        return len(self.ancillary_covariance)

    @property
    def ancillary_covariance(self) -> Tensor:
        """Of the default prior on the ancillary numbers, a normal about zero: (a, a)."""
        return torch.zeros(0, 0, dtype=torch.float64)

    def own_names(self, levels: tuple[str, ...]) -> list[str]:
        """The names of its own parameters."""
        return []

    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """Its own parameters (chains, own), from (chains, a) and g's intercept in the user's units (chains, 1).

        Also the log of each one's slope in the number that decides it, up to a constant.
        """
        return ancillary, ancillary

    def restore(self, own: Tensor) -> tuple[Tensor, Tensor | None]:
        """The inverse of `report`: the ancillary numbers, and the intercept if it is hidden."""
        return own, None

    def observe(self, outcome: Tensor, exposure: Tensor) -> Tensor:
        """What `Likelihood` needs of each subject, (rows, subjects)."""
        raise NotImplementedError

    def distribution(self, linear: Tensor, own: Tensor, exposure: Tensor) -> dist.TorchDistribution:
        """The outcome given g (..., subjects, predictors), less any hidden intercept, and own parameters (own,)."""
        raise NotImplementedError

    def value(self, outcome: Tensor, exposure: Tensor) -> Tensor:
        """Outcomes as a value of `distribution`."""
        return outcome

    def split_value(self, value: Tensor, exposure: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `value`: the outcomes and their exposure."""
        return value.double(), exposure

    def expected(self, mean: Tensor, variance: Tensor | float, exposure: Tensor) -> Tensor:
        """For a numeric outcome, its expectation where g in working units is Normal(mean, variance)."""
        raise NotImplementedError


class OneScale(Family):
    """A family whose one own parameter is unit * exp(ancillary + log_scale_mean)."""

    scale_name: ClassVar[str]
    log_scale_mean: ClassVar[float]
    log_scale_sd: ClassVar[float]

    @property
    def ancillary_covariance(self) -> Tensor:
        """Of the log scale."""
        return torch.full((1, 1), self.log_scale_sd**2, dtype=torch.float64)

    def own_names(self, levels: tuple[str, ...]) -> list[str]:
        """The scale."""
        return [self.scale_name]

    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The scale."""
        return self.unit * (ancillary + self.log_scale_mean).exp(), ancillary

    def restore(self, own: Tensor) -> tuple[Tensor, None]:
        """From the scale."""
        return (own / self.unit).log() - self.log_scale_mean, None
