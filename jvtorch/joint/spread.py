"""How the subject effects are spread over the whole population, differences in covariates included."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.effects.traits import AnyTraits, Traits
from jvtorch.joint.composite import CompositeParameters
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.timeline import Hazards, Timeline
from jvtorch.parameters.blocks import Population

MOST_GROUPS, LEAST_GROUP_SIZE = 50, 10
BISECTIONS = 60


class Spread(NamedTuple):
    """Of the latents, in the user's units. Each alone is a mixture of normals, one for a group of like subjects."""

    centre: Tensor  # (q + 2,)
    covariance: Tensor  # (q + 2, q + 2)
    shares: Tensor  # (groups,)
    means: Tensor  # (groups, q + 2)
    variances: Tensor  # (groups, q + 2)

    def exponential_moments(self, index: int, power: float) -> tuple[float, float]:
        """The mean and SD of exp(power times one of them)."""
        means, variances = power * self.means[:, index], power**2 * self.variances[:, index]
        expected = (means + variances / 2).exp()
        mean = self.shares @ expected
        return float(mean), math.sqrt(self.shares @ (expected**2 * variances.expm1() + (expected - mean) ** 2))

    def quantiles(self, index: int, probabilities: Tensor) -> Tensor:
        """The quantiles of one of them, which lie between the least and the greatest of its groups'."""
        means, sds = self.means[:, index], self.variances[:, index].sqrt().clamp(min=1e-150)
        low, high = (means + sds * torch.special.ndtri(probabilities)[..., None]).aminmax(dim=-1)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_above = torch.special.ndtr((middle[..., None] - means) / sds) @ self.shares > probabilities
            low, high = low.where(is_above, middle), middle.where(is_above, high)
        return (low + high) / 2


def population_spread(joint: JointParameters, draws: Population, traits: Traits) -> Spread:
    """At the mean of some draws of the population, over the subjects whose `traits` these are."""
    population, basis = draws.average(), joint.latent_basis
    slopes = joint.marker.shifts.slopes(population.shift)
    own = traits.covariance(draws.covariance.mean(0, keepdim=True), slopes)[:, :, 0].permute(2, 0, 1)
    means = joint.latents(population, joint.own_centre(population, traits), traits)[0]
    weights = traits.own_weights(population.between)
    loadings = basis.repeat(1 if weights is None else len(means), 1, 1)
    if weights is not None:
        loadings[:, joint.layout.level, joint.layout.coefficients] += weights[:, 0].T
    return _grouped(means, loadings @ own @ loadings.mT)


def composite_spread(
    joint: CompositeParameters, draws: Population, traits: AnyTraits, size: int, moment: Timeline | None
) -> Spread:
    """The same for so many subjects, with each one's courses at one `moment`."""
    population, steps = draws.average(), torch.eye(1 + joint.layout.size, dtype=torch.float64)[:, None, 1:]
    effects = joint.effects_at(population, traits, steps).expand(-1, size, -1)
    hazards = Hazards(joint, population, effects, traits)
    latents = hazards.latents(moment) if moment else joint.latents(population, effects, traits)
    loadings = (latents[1:] - latents[0]).permute(1, 2, 0)  # they are linear in the effects
    own = traits.shared.covariance(draws.covariance.mean(0, keepdim=True), joint.slopes(population))
    return _grouped(latents[0], loadings @ own[:, :, 0].permute(2, 0, 1) @ loadings.mT)


def _grouped(means: Tensor, covariances: Tensor) -> Spread:
    centre, (ordered, order) = means.mean(0), means.sort(dim=0, stable=True)
    variances = covariances.diagonal(dim1=1, dim2=2).expand_as(means).gather(0, order)
    count = min(MOST_GROUPS, max(1, len(means) // LEAST_GROUP_SIZE))
    groups = list(zip(ordered.tensor_split(count), variances.tensor_split(count), strict=True))
    return Spread(
        centre,
        covariances.mean(0) + (means - centre).T @ (means - centre) / len(means),
        means.new_tensor([len(members) / len(means) for members, _ in groups]),
        torch.stack([members.mean(0) for members, _ in groups]),
        torch.stack([members.var(0, correction=0) + within.mean(0) for members, within in groups]),
    )
