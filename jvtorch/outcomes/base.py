"""What every outcome family provides.

A family is stated twice. `Family.distribution` is the readable definition, in the user's units, that the full
Pyro model uses. `Likelihood` is the same density in working units, averaged over a normal linear predictor g.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, override

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
lazy from statsmodels.genmod import families
lazy from statsmodels.genmod.generalized_linear_model import GLM

from jvtorch.errors import InputError
from jvtorch.outcomes.checks import Fitted, Statistics
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.blocks import POSITIVE, Parameter
from jvtorch.parameters.normal_rules import Points
from jvtorch.values import columns

DRAW_CELLS, DRAW_REACH = 32, 5.5
LEAST_VARIANCE = 1e-10
MAX_CLASSES = 30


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


class Forecast(Protocol):
    """The outcomes of a chunk of subjects, given their markers. Results are (draws, subjects)."""

    def log_probability(self, observations: Observations) -> Tensor:
        """Of any outcomes."""

    def average(self, function: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
        """Of a function of the mean and the variance of a normal g, in working units."""


@dataclass(frozen=True)
class Family:
    """How an outcome depends on g, with the scales that were frozen from the first data.

    Besides g's coefficients a family may have parameters of its own. Samplers move them as `ancillary`
    numbers, which are unconstrained and near zero.
    """

    origin: float = 0.0  # g in the user's units is origin + unit * (g in working units)
    unit: float = 1.0
    classes: int = 0

    stored: ClassVar[str] = "origin unit classes"  # see `storage.schema`
    takes: ClassVar[tuple[str, ...]] = ()  # which of "Surv", "offset", "levels" and "baseline" it has a use for
    is_number: ClassVar[bool] = False  # if not, its values are events or classes
    is_continuous: ClassVar[bool] = False  # whether it has a density, not probabilities
    is_ordered: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False
    glm: ClassVar[tuple[str, str]]  # statsmodels' names for it and its link, unless it has a `regress` of its own
    likelihood: ClassVar[type[Likelihood]]
    equation: ClassVar[str]  # its left side, with {} for the outcome
    linear_name: ClassVar[str] = ""  # what g is
    effect_scale: ClassVar[str]  # what a contrast in g is; one that ends in "ratio" is exponentiated
    precision: ClassVar[float] = 0.0  # of a threshold model's hidden noise, against which g is measured
    hides_intercept: ClassVar[bool] = False  # whether its first own parameter stands in for g's intercept
    scales_with_ancillary: ClassVar[bool] = False  # whether g can grow along with exp of the ancillary numbers
    default_priors: ClassVar[dict[str, str]] = {}  # by group of its own parameters

    @classmethod
    def levels(cls, outcome: pd.Series, given: Sequence[str] | None, reference: object | None) -> tuple[str, ...]:
        """Check a tidy column without missing values. Returns its classes in order, or none for a number."""
        values = columns.require_numbers(outcome)
        if values.nunique() < 2:
            raise InputError(f"The outcome {values.name!r} is {values.iloc[0]:g} for every subject that can be used.")
        return ()

    @classmethod
    def learn(cls, observations: Observations, classes: int, baseline: str) -> Self:
        """Freeze the scales, from known outcomes."""
        return cls(classes=classes)

    @classmethod
    def unscaled(cls, observations: Observations, classes: int) -> Self:
        """For a simulation, whose outcomes are not known yet."""
        return cls(classes=classes)

    @property
    def predictors(self) -> int:
        """The number of linear predictors."""
        return 1

    @property
    def truncated(self) -> bool:
        """Whether some subjects are seen only because they reached a delayed entry."""
        return False

    @property
    def default_horizon(self) -> float | None:
        """How far ahead a risk looks, if it is over time."""
        return None

    @cached_property
    def ancillaries(self) -> int:
        """The number of ancillary numbers, a."""
        return len(self.ancillary_covariance)

    @property
    def ancillary_covariance(self) -> Tensor:
        """Of the default prior on the ancillary numbers, a normal about zero: (a, a)."""
        return torch.zeros(0, 0, dtype=torch.float64)

    def own_parameters(self, levels: Sequence[str]) -> list[Parameter]:
        """Its own parameters."""
        return []

    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """Its own parameters (chains, own), from (chains, a) and g's intercept in the user's units (chains, 1).

        Also the log of each one's slope in the number that decides it, up to a constant.
        """
        return ancillary, ancillary

    def restore(self, own: Tensor) -> tuple[Tensor, Tensor | None]:
        """The inverse of `report`: the ancillary numbers, and the intercept if it is hidden."""
        return own, None

    def observe(self, observations: Observations) -> Tensor:
        """What `Likelihood` needs of each subject, (rows, subjects)."""
        return observations.value[None]

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """The outcome given g (..., subjects, predictors), less any hidden intercept, and own parameters (own,)."""
        raise NotImplementedError

    def value(self, observations: Observations) -> Tensor:
        """Outcomes as a value of `distribution`."""
        return observations.value

    def with_value(self, observations: Observations, value: Tensor) -> Observations:
        """The inverse of `value`."""
        return observations._replace(value=value.double())

    def replicable(self, observations: Observations, random: np.random.Generator) -> Observations:
        """Known outcomes, as the design that replicates of them are drawn for."""
        return observations

    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        """The risk, each class's risk or the expected value, each (draws, subjects), whatever was observed."""
        raise NotImplementedError

    def statistics(self, fitted: Fitted) -> Statistics:
        """What a predictive check compares between the data and a replicate."""
        raise NotImplementedError

    @classmethod
    def regress(cls, design: np.ndarray, seen: Any, weights: np.ndarray | None) -> Any:
        """statsmodels' fit of `Observations.arrays` on a known design."""
        family = getattr(families, cls.glm[0])(getattr(families.links, cls.glm[1])())
        model = GLM(seen.value, design, family, offset=seen.offset, var_weights=weights)
        return model.fit(cov_type="nonrobust" if weights is None else "HC0")


class Classes(Family):
    """A family of three classes or more."""

    takes = ("levels",)

    @classmethod
    def named_levels(cls, found: Sequence[str], labels: pd.Series, given: Sequence[str] | None) -> tuple[str, ...]:
        """The classes that were `given`, or else those `found`."""
        levels, name = tuple(found if given is None else given), labels.name
        columns.require_among(labels, levels)
        if absent := [level for level in levels if level not in found]:
            raise InputError(f"No subject that can be used has {name} = {absent[0]!r}. Take it out of `levels`.")
        if not 3 <= len(levels) <= MAX_CLASSES:
            advice = "With two, use family='binary'." if len(levels) < 3 else "Group them, or use another family."
            raise InputError(
                f"The outcome {name!r} has {len(levels)} classes, and its family takes 3 to {MAX_CLASSES}. {advice}"
            )
        return levels

    @override
    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        each = [Observations.of(code, observations.offset) for code in range(self.classes)]
        return list(torch.stack(list(map(forecast.log_probability, each))).softmax(0))


class OneScale(Family):
    """A family whose one own parameter is unit * exp(ancillary + log_scale_mean)."""

    scale_name: ClassVar[str]
    log_scale_mean: ClassVar[float]
    log_scale_sd: ClassVar[float]

    @property
    def ancillary_covariance(self) -> Tensor:
        """Of the log scale."""
        return torch.full((1, 1), self.log_scale_sd**2, dtype=torch.float64)

    def own_parameters(self, levels: Sequence[str]) -> list[Parameter]:
        """The scale."""
        return [Parameter(self.scale_name, POSITIVE)]

    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The scale."""
        return self.unit * (ancillary + self.log_scale_mean).exp(), ancillary

    def restore(self, own: Tensor) -> tuple[Tensor, None]:
        """From the scale."""
        return (own / self.unit).log() - self.log_scale_mean, None
