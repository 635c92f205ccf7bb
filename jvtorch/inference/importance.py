"""Correct a variational guide by importance sampling, and judge it by Pareto k-hat (Yao et al. 2018)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.inference.adaptation import adapt_transport
from jvtorch.inference.diagnostics import smooth_weights
from jvtorch.inference.target import Target, normal_noise, uniform_noise
from jvtorch.inference.transport import Transport

WIDENING = 0.7
GLANCE, LEAST_ROUND, ROUND_PER_DIMENSION = 100, 300, 16  # proposals at a time
GLANCE_FROM = 20_000_000  # subjects times draws
EVEN_SHARE = 2 / 3  # of the proposals: weights with this effective size need no correction
DRAWS_PER_EFFECTIVE = 8
CLEAR_PARETO_K = 0.6


class Approximation(NamedTuple):
    """Draws from a finished guide."""

    position: Tensor  # (draws, dimension)
    pareto_k: float


class _Weighed(NamedTuple):
    position: Tensor  # (proposals, dimension)
    gradient: Tensor  # (proposals, dimension): the target's
    weights: Tensor  # (proposals,): Pareto-smoothed, summing to 1
    pareto_k: float

    @property
    def effective_size(self) -> float:
        return 1 / float(self.weights.square().sum())

    @property
    def is_even(self) -> bool:
        return self.effective_size > EVEN_SHARE * len(self.weights)

    @property
    def is_clear(self) -> bool:
        return self.pareto_k < CLEAR_PARETO_K

    def resample(self, draws: int, generator: torch.Generator) -> Tensor:
        """Indices drawn systematically by weight, in random order."""
        levels = (uniform_noise(generator, draws).argsort() + uniform_noise(generator, 1)) / draws
        return torch.searchsorted(self.weights.cumsum(0), levels).clamp(max=len(self.weights) - 1)


@torch.no_grad()
def draw_approximation(target: Target, guide: Transport, draws: int, generator: torch.Generator) -> Approximation:
    """A guide is too narrow where the posterior is skewed. One round refits its map, and later ones give the draws.

    A large cohort's guide is first glanced at, and gives its own draws if it is clearly good.
    """
    count = max(LEAST_ROUND, ROUND_PER_DIMENSION * target.dimension)

    def weigh(each: int, most: int, widen: bool, is_enough: Callable[[_Weighed], bool]) -> _Weighed:
        rounds = []
        while True:
            rounds.append(_propose(target, guide, each, widen, generator))
            position, gradient, log_weights = (torch.cat(parts) for parts in zip(*rounds, strict=True))
            smoothed, pareto_k = smooth_weights(log_weights.cpu().numpy())
            weighed = _Weighed(position, gradient, position.new_tensor(smoothed).softmax(0), float(pareto_k))
            if len(position) >= most or is_enough(weighed):
                return weighed

    if draws * target.size > GLANCE_FROM:
        glance = weigh(GLANCE, count, False, lambda found: found.is_clear or not found.is_even)
        if glance.is_clear and glance.is_even:
            return Approximation(guide.forward(normal_noise(generator, draws, target.dimension))[0], glance.pareto_k)
    least = 3 * target.dimension
    first = weigh(count, 2 * count, True, lambda found: found.effective_size > least)
    if first.effective_size > least:
        chosen = first.resample(len(first.weights), generator)
        guide = adapt_transport(guide, first.position[chosen, None], first.gradient[chosen, None], True).transport
    last = weigh(
        count, draws, True, lambda found: found.is_clear and found.effective_size > draws / DRAWS_PER_EFFECTIVE
    )
    return Approximation(last.position[last.resample(draws, generator)], last.pareto_k)


def _propose(
    target: Target, guide: Transport, count: int, widen: bool, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Positions, the target's gradients and log weights. With `widen`, half are spread out, most along the bends."""
    noise, wider = (_matched_noise(generator, half, target.dimension) for half in ((count + 1) // 2, count // 2))
    stretch = torch.eye(target.dimension, dtype=noise.dtype, device=noise.device)
    if widen:
        stretch = stretch * (1 + WIDENING / math.sqrt(target.dimension))
    if widen and guide.bends:
        axes = torch.linalg.qr(torch.stack([bend.normal @ guide.base.scale for bend in guide.bends], 1)).Q
        stretch = stretch + WIDENING * axes @ axes.T
    noise = torch.cat([noise, wider @ stretch])
    narrowed = torch.linalg.solve(stretch, noise.T).T
    log_mixture = torch.nn.functional.softplus(0.5 * (noise.square() - narrowed.square()).sum(1) - stretch.logdet())
    position = guide.forward(noise)[0]
    value, gradient = target.value_and_gradient(position)
    return position, gradient, (value - guide.log_density(position) - log_mixture).nan_to_num(-1e300, neginf=-1e300)


def _matched_noise(generator: torch.Generator, count: int, dimension: int) -> Tensor:
    """Normal noise with exactly the right mean and covariance, which leaves only the weights' own Monte Carlo error."""
    noise = normal_noise(generator, count, dimension)
    if count < 6 * dimension:  # so few would no longer be normal
        return noise
    noise = noise - noise.mean(0)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(noise.T @ noise / count), noise.T, upper=False).T
