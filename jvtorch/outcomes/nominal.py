"""Unordered classes, by a multinomial logit."""

import math
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
lazy from statsmodels.discrete.discrete_model import MNLogit

from jvtorch.errors import InputError
from jvtorch.outcomes.base import Classes, Likelihood, log_sum
from jvtorch.outcomes.checks import Check, Fitted, Statistics
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.algebra import dot
from jvtorch.values import columns


class _Softmax(Likelihood):
    """Its g has a leading axis of predictors. No part of it is left to average over, since b gets nodes."""

    def log_density(self, linear: Tensor) -> Tensor:
        everyone = torch.cat([torch.zeros_like(linear[:1]), linear])
        return dot(self.observed.unbind(), linear.unbind()) - log_sum(everyone, 0)


class Nominal(Classes):
    """log(P(class) / P(first class)) is that class's own g."""

    equation = "log odds of each level of {} against the first"
    linear_name, effect_scale = "log_odds", "relative risk ratio"
    likelihood = _Softmax
    precision = 3 / math.pi**2

    @classmethod
    @override
    def levels(cls, outcome: pd.Series, given: Sequence[str] | None, reference: object | None) -> tuple[str, ...]:
        labels = columns.as_labels(outcome)
        levels = cls.named_levels(list(labels.cat.categories), labels, given)
        if reference is not None and columns.label(reference) not in levels:
            raise InputError(f"The reference level {reference!r} is not a value of {outcome.name!r}: {list(levels)}.")
        return tuple(sorted(levels, key=lambda level: reference is None or level != columns.label(reference)))

    @property
    def predictors(self) -> int:
        """One for each class but the first."""
        return self.classes - 1

    def observe(self, observations: Observations) -> Tensor:
        """An indicator of each class but the first."""
        return (torch.arange(1, self.classes)[:, None] == observations.value).double()

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """Categorical."""
        return dist.Categorical(logits=torch.nn.functional.pad(linear, (1, 0)))

    @override
    def statistics(self, fitted: Fitted) -> Statistics:
        risks = fitted.distribution.probs.numpy()
        by_decile = fitted.deciles(f"subjects not in class {fitted.levels[0]}", -risks[:, 0], "risk ")
        likeliest = risks >= np.quantile(risks, 0.8, axis=0)
        checks = [Check(f"class {level} in its top fifth of risk", "class") for level in fitted.levels]

        def statistics(seen: Any) -> dict[Check, float]:
            tops = {check: (seen.value[likeliest[:, code]] == code).sum() for code, check in enumerate(checks)}
            return fitted.class_counts(seen.value) | tops | by_decile(seen.value > 0)

        return statistics

    @classmethod
    @override
    def regress(cls, design: np.ndarray, seen: Any, weights: np.ndarray | None) -> Any:
        return MNLogit(seen.value, design).fit(disp=False)
