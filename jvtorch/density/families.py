"""The outcome families."""

from collections.abc import Callable
from typing import NamedTuple

import pyro.distributions as dist
from torch import Tensor

from jvtorch.density.logistic import draw_given_success, log_expected_sigmoid


class Family(NamedTuple):
    """How an outcome w depends on its linear predictor g."""

    link: str  # the left side of the printed equation, with {} for the event
    distribution: Callable[[Tensor], dist.TorchDistribution]  # p(w | g)
    log_expected: Callable[[Tensor, Tensor, Tensor], Tensor]  # (w, m, v) to log E[p(w | g)], g ~ Normal(m, v)
    draw_predictor: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (w, m, v, three uniforms) to g given w


FAMILIES = {
    "binary": Family(
        link="logit P({})",
        distribution=lambda linear: dist.Bernoulli(logits=linear),
        log_expected=lambda outcome, mean, variance: log_expected_sigmoid((2 * outcome - 1) * mean, variance),
        draw_predictor=lambda outcome, mean, variance, uniforms: (
            (2 * outcome - 1) * draw_given_success((2 * outcome - 1) * mean, variance, uniforms)
        ),
    ),
}
