"""The joint model in Pyro, in a full and a collapsed form that share their prior and families."""

from collections.abc import Callable
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.density.families import FAMILIES
from jvtorch.density.integral import Structure
from jvtorch.density.parameters import Parametrisation, Population, triangular_factor
from jvtorch.density.prior import Prior
from jvtorch.density.reduction import Subjects


class PaddedCohort(NamedTuple):
    """Visits padded with zeros to one length, in the user's units."""

    mask: Tensor  # (subjects, visits): true for a real visit
    fixed: Tensor  # (subjects, visits, p)
    random: Tensor  # (subjects, visits, q)
    covariates: Tensor  # (subjects, k): as in `Subjects`
    has_outcome: Tensor  # (subjects,): true or false
    marker: Tensor | None  # (subjects, visits); None simulates it
    outcome: Tensor | None  # (subjects,); None simulates it


def sample_population(maps: Parametrisation, prior: Prior, report: bool) -> tuple[Tensor, Population]:
    """The site `position`, an unconstrained vector, under the prior; with `report`, `parameters` too."""
    origin = maps.mean_origin.new_zeros(sum(maps.sizes))
    # The masked normal adds nothing to the density. It gives Pyro's algorithms a place to start.
    position = pyro.sample("position", dist.Normal(origin, 0.1).to_event(1).mask(False))
    population, log_jacobian = maps.constrain(position.reshape(-1, len(origin)))
    pyro.factor("prior", (prior.log_density(population) + log_jacobian).reshape(position.shape[:-1]))
    if report:
        pyro.deterministic("parameters", maps.report(population).reshape(position.shape), event_dim=1)
    return position, population


def sample_subjects(
    structure: Structure, population: Population, cohort: PaddedCohort
) -> tuple[Tensor, Tensor, Tensor]:
    """The sites `effects`, `marker` and `outcome`, for a population with a batch of one.

    Returns (b, u) as (subjects, q + 1), the marker (subjects, visits) and the outcome (subjects,).
    """
    maps, predictor = structure.parametrisation, structure.predictor
    centre, scale_tril = (
        maps.user_centre(population)[0],
        triangular_factor(maps.effect_basis @ population.scale_tril[0]),
    )
    with pyro.plate("subjects", len(cohort.mask)):
        effects = pyro.sample("effects", dist.MultivariateNormal(centre, scale_tril=scale_tril))
        coefficients, log_variance = effects[..., :-1], effects[..., -1]
        own = (cohort.random * (coefficients - centre[:-1])[..., None, :]).sum(-1)
        visits = dist.Normal(cohort.fixed @ maps.user_mean(population)[0] + own, (log_variance / 2).exp()[..., None])
        marker = pyro.sample("marker", visits.mask(cohort.mask).to_event(1), obs=cohort.marker)
        if predictor is None:
            return effects, marker, torch.full_like(log_variance, torch.nan)
        linear = predictor.design(coefficients, log_variance, cohort.covariates) @ maps.user_outcome(population)[0]
        distribution = FAMILIES[predictor.family].distribution(linear.nan_to_num()).mask(cohort.has_outcome)
        return effects, marker, pyro.sample("outcome", distribution, obs=cohort.outcome)


def full_model(structure: Structure, prior: Prior, cohort: PaddedCohort, subjects: Subjects) -> None:
    """The model with every subject's effects as latent variables.

    `subjects` serves only to raise a sum of squares that lies below its floor.
    """
    maps = structure.parametrisation
    _, population = sample_population(maps, prior, report=True)
    effects, _, _ = sample_subjects(structure, population, cohort)
    shortfall = (subjects.floor - subjects.sum_of_squares(structure.coefficients(population).within)[0]).relu()
    pyro.factor("floor", -0.5 * (shortfall * (maps.log_variance_origin - effects[..., -1]).exp()).sum(-1))


def collapsed_model(
    maps: Parametrisation, prior: Prior, log_likelihood: Callable[[Population], Tensor], report: bool
) -> Tensor:
    """The model with the subjects integrated out. It may run inside a plate of particles. Returns the position."""
    position, population = sample_population(maps, prior, report)
    pyro.factor("subjects", log_likelihood(population).reshape(position.shape[:-1]))
    return position
