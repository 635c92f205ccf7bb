"""The joint model in Pyro, in a full and a collapsed form that share their prior and families."""

from collections.abc import Callable
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.effects.traits import Traits
from jvtorch.integrals.integrand import LOG_TWO_PI, Integrand
from jvtorch.integrals.quadrature import stretched_rule
from jvtorch.integrals.structure import Structure
from jvtorch.joint.parametrisation import Parametrisation, Population
from jvtorch.joint.prior import Prior
from jvtorch.markers.series import Subjects
from jvtorch.parameters.correlations import triangular_factor

ENTRY_NODES = 47


class PaddedCohort(NamedTuple):
    """Visits padded with zeros to one length, in the user's units."""

    mask: Tensor  # (subjects, visits): true for a real visit
    fixed: Tensor  # (subjects, visits, p)
    random: Tensor  # (subjects, visits, q)
    variance: Tensor  # (subjects, visits, 1 + s)
    time: Tensor  # (subjects, visits)
    covariates: Tensor  # (subjects, k): as in `Subjects`
    traits: Traits
    exposure: Tensor  # (subjects, e): offsets, or entry and time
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
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The sites `effects`, `marker` and `outcome`, for a population with a batch of one.

    Returns (b, u) as (subjects, q + 1), the marker (subjects, visits) and the outcome as `Family.value` has it.
    """
    maps = structure.parametrisation
    with pyro.plate("subjects", len(cohort.mask)):
        effects = sample_effects(maps, population, cohort.traits, len(cohort.mask))
        marker = _sample_marker(maps, population, cohort, effects)
        if structure.predictor is None:
            return effects, marker, None
        latents = maps.latents(population, effects, cohort.traits)
        outcome = outcome_distribution(structure, population, latents, cohort.covariates, cohort.exposure)
        observed = None if cohort.outcome is None else maps.family.value(cohort.outcome, cohort.exposure)
        return effects, marker, pyro.sample("outcome", outcome.mask(cohort.has_outcome), obs=observed)


def sample_effects(maps: Parametrisation, population: Population, traits: Traits, size: int) -> Tensor:
    """The site `effects`, of those effects that vary. Returns all of (b, u), (..., subjects, q + 1)."""
    centre, varying = maps.own_centre(population, traits)[0], maps.varying
    if varying == 0:
        return centre.expand(size, 1)
    factor = population.scale_tril
    if traits.doubt is not None:
        own = traits.covariance(population.covariance, maps.shifts.slopes(population.shift))[:, :, 0]
        factor = torch.linalg.cholesky(own.permute(2, 0, 1))
    scale_tril = triangular_factor((maps.effect_basis @ factor)[:, :varying, :varying])
    effects = pyro.sample("effects", dist.MultivariateNormal(centre[:, :varying], scale_tril=scale_tril).expand([size]))
    return torch.cat([effects, centre[:, varying:].expand(*effects.shape[:-1], -1)], -1)


def _sample_marker(maps: Parametrisation, population: Population, cohort: PaddedCohort, effects: Tensor) -> Tensor:
    deviations = (effects - maps.user_centre(population)[0])[..., None, :]
    mean = cohort.fixed @ maps.user_mean(population)[0] + (cohort.random * deviations[..., :-1]).sum(-1)
    log_variance = cohort.variance @ maps.user_log_variance(population)[0] + deviations[..., -1]
    sd = (log_variance.where(cohort.mask, 0) / 2).exp()
    if maps.residuals.kind == "independent":
        return pyro.sample("marker", dist.Normal(mean, sd).mask(cohort.mask).to_event(1), obs=cohort.marker)
    # The padding is independent standard normal, and its density is taken back.
    correlation = maps.residuals.correlation(maps.residuals.report(population.residual)[0], cohort.time)[0]
    real, identity = cohort.mask[:, :, None] & cohort.mask[:, None], torch.eye(sd.shape[-1], dtype=sd.dtype)
    factor = sd[..., None] * torch.linalg.cholesky(correlation.where(real, identity))
    pyro.factor("padding", 0.5 * LOG_TWO_PI * (~cohort.mask).sum(1, dtype=sd.dtype))
    return pyro.sample("marker", dist.MultivariateNormal(mean, scale_tril=factor), obs=cohort.marker)


def outcome_distribution(
    structure: Structure, population: Population, latents: Tensor, covariates: Tensor, exposure: Tensor
) -> dist.TorchDistribution:
    """The outcomes of subjects with (b, level, u), (..., subjects, q + 2), for a population with a batch of one."""
    maps, predictor = structure.parametrisation, structure.predictor
    assert predictor is not None
    linear = predictor.design(latents, covariates) @ maps.user_outcome(population)[0].T
    return maps.family.distribution(linear.nan_to_num(), maps.user_own(population)[0][0], exposure)


def full_model(structure: Structure, prior: Prior, cohort: PaddedCohort, subjects: Subjects) -> None:
    """The model with every subject's effects as latent variables.

    `subjects` serves to raise a sum of squares that lies below its floor, and to divide by the chance of entry.
    """
    maps = structure.parametrisation
    _, population = sample_population(maps, prior, report=True)
    effects, _, _ = sample_subjects(structure, population, cohort)
    integrand = Integrand(structure.form(ENTRY_NODES), structure.coefficients(population), subjects)
    shortfall = integrand.squares[0, 0] - integrand.marker.squares[0]
    pyro.factor("floor", -0.5 * (shortfall * (maps.log_variance_origin - effects[..., -1]).exp()).sum(-1))
    if integrand.form.truncated:
        selection = integrand.log_selection(stretched_rule(ENTRY_NODES, 1, torch.float64).place)
        pyro.factor("entry", -torch.as_tensor(selection).sum())


def collapsed_model(
    maps: Parametrisation, prior: Prior, log_likelihood: Callable[[Population], Tensor], report: bool
) -> Tensor:
    """The model with the subjects integrated out. It may run inside a plate of particles. Returns the position."""
    position, population = sample_population(maps, prior, report)
    pyro.factor("subjects", log_likelihood(population).reshape(position.shape[:-1]))
    return position
