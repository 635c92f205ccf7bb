"""Correct a variational guide by importance sampling, and judge it by Pareto k-hat (Yao et al. 2018)."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.inference.adaptation import DRAWS_PER_DIMENSION, adapt_transport
from jvtorch.inference.diagnostics import smooth_weights
from jvtorch.inference.target import Target, normal_noise, uniform_noise
from jvtorch.inference.transport import Transport

WIDENING = 0.7
GLANCE, LEAST_ROUND, ROUND_PER_DIMENSION = 100, 300, 12  # proposals at a time
GLANCE_FROM = 20_000_000  # subjects times draws
# Effective sizes, as shares of the proposals: the guide needs no correction; its map needs no refitting.
EVEN_SHARE, FAIR_SHARE = 2 / 3, 0.55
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
    def share(self) -> float:
        return self.effective_size / len(self.weights)

    @property
    def is_clear(self) -> bool:
        return self.pareto_k < CLEAR_PARETO_K

    def resample(self, draws: int, generator: torch.Generator) -> Tensor:
        """Indices drawn systematically by weight, in random order."""
        levels = (uniform_noise(generator, draws).argsort() + uniform_noise(generator, 1)) / draws
        return torch.searchsorted(self.weights.cumsum(0), levels).clamp(max=len(self.weights) - 1)

    def refit(self, guide: Transport, generator: torch.Generator) -> Transport:
        chosen = self.resample(len(self.weights), generator)
        return adapt_transport(guide, self.position[chosen, None], self.gradient[chosen, None], True).transport


@torch.no_grad()
def draw_approximation(target: Target, guide: Transport, draws: int, generator: torch.Generator) -> Approximation:
    """A guide is too narrow where the posterior is skewed, so its proposals are resampled, after a refit if need be.

    A large cohort's guide gives its own draws if a glance shows it to be clearly good, before or after one refit.
    """
    count, least = max(LEAST_ROUND, ROUND_PER_DIMENSION * target.dimension), 3 * target.dimension
    for may_refit in (True, False) if draws * target.size > GLANCE_FROM else ():
        rounds = _rounds(target, guide, GLANCE, False, generator)
        glance = _until(rounds, lambda found: found.is_clear or found.share < EVEN_SHARE, count)
        if glance.is_clear and glance.share > EVEN_SHARE:
            return Approximation(guide.forward(normal_noise(generator, draws, target.dimension))[0], glance.pareto_k)
        if may_refit:  # minibatches leave noise in the guide, which the whole cohort's gradients take out
            enough = DRAWS_PER_DIMENSION * target.dimension
            glance = glance if len(glance.weights) >= enough else _until(rounds, lambda _: False, enough)
            guide = glance.refit(guide, generator) if glance.effective_size > least else guide

    def is_enough(found: _Weighed) -> bool:
        return found.is_clear and found.effective_size > draws / DRAWS_PER_EFFECTIVE

    rounds = _rounds(target, guide, count, True, generator)
    found = _until(rounds, lambda found: found.effective_size > least, 2 * count)
    for most in (draws // 2, draws // 2, draws):
        if found.effective_size > least and found.share < FAIR_SHARE:
            guide = found.refit(guide, generator)
            rounds = _rounds(target, guide, count, True, generator)
        if is_enough(found := _until(rounds, is_enough, most)):
            break
    return Approximation(found.position[found.resample(draws, generator)], found.pareto_k)


def _rounds(
    target: Target, guide: Transport, count: int, widen: bool, generator: torch.Generator
) -> Iterator[_Weighed]:
    """All the proposals so far, after each `count` more."""
    rounds = []
    while True:
        rounds.append(_propose(target, guide, count, widen, generator))
        position, gradient, log_weights = (torch.cat(parts) for parts in zip(*rounds, strict=True))
        smoothed, pareto_k = smooth_weights(log_weights.cpu().numpy())
        yield _Weighed(position, gradient, position.new_tensor(smoothed).softmax(0), float(pareto_k))


def _until(rounds: Iterator[_Weighed], is_enough: Callable[[_Weighed], bool], most: int) -> _Weighed:
    return next(found for found in rounds if is_enough(found) or len(found.weights) >= most)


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
