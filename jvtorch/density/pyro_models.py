"""The joint model in Pyro, in a full and a collapsed form that share their prior and families."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.effects.traits import AnyTraits, Traits
from jvtorch.integrals.base import Integrator
from jvtorch.joint.composite import Joint
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.prior import Prior
from jvtorch.markers.visits import Instrument, VisitDesigns, Visits
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Population
from jvtorch.parameters.correlations import triangular_factor


class PaddedCohort(NamedTuple):
    """Visits padded with zeros to one length, in the user's units."""

    mask: Tensor  # (subjects, visits): true for a real visit
    designs: VisitDesigns  # each (subjects, visits, columns)
    instrument: Instrument
    time: Tensor  # (subjects, visits)
    marker: Tensor  # (subjects, visits)
    covariates: Tensor  # (subjects, k): see `OutcomeParameters.standardise`
    traits: Traits
    observations: Observations


class _PositionPrior(dist.TorchDistribution):
    """The prior of the unconstrained position. Its density lacks a constant."""

    support = dist.constraints.real_vector
    arg_constraints: dict[str, dist.constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, joint: Joint, prior: Prior) -> None:
        self.joint, self.prior = joint, prior
        super().__init__(event_shape=torch.Size([sum(joint.sizes)]), validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, random = torch.Size(sample_shape), np.random.default_rng(int(torch.randint(2**62, ())))
        return self.joint.unconstrain(self.prior.draw(shape.numel(), random)).view(*shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        population, log_jacobian = self.joint.constrain(value.reshape(-1, *self.event_shape))
        return (self.prior.log_density(population) + log_jacobian).reshape(value.shape[:-1])


def full_model(
    integrator: Integrator, prior: Prior, names: list[str], subjects: Callable[[Population], Tensor]
) -> None:
    """The generative model: the position, each parameter by its name, and then the sites of `subjects`.

    That returns their effects.
    """
    joint = integrator.joint
    position = pyro.sample("position", _PositionPrior(joint, prior))
    values = joint.report(joint.constrain(position.reshape(1, -1))[0])[0]
    values = torch.stack([pyro.deterministic(*pair).reshape(()) for pair in zip(names, values, strict=True)])
    population = joint.restore(pyro.deterministic("parameters", values, event_dim=1).reshape(1, -1))
    for name, correction in integrator.corrections(population, subjects(population)).items():
        pyro.factor(name, correction)


def flat_position(joint: Joint) -> Tensor:
    """The site `position`. Its masked normal adds nothing to the density, but gives Pyro a place to start."""
    start = dist.Normal(joint.effects.basis.new_zeros(sum(joint.sizes)), 0.1).to_event(1).mask(False)
    return pyro.sample("position", start)


def collapsed_model(
    joint: Joint, prior: Prior, log_likelihood: Callable[[Tensor, Population], Tensor], report: bool
) -> Tensor:
    """The model with the subjects integrated out. It may run inside a plate of particles. Returns the position."""
    position = flat_position(joint)
    population, log_jacobian = joint.constrain(flat := position.reshape(-1, sum(joint.sizes)))
    pyro.factor("prior", (prior.log_density(population) + log_jacobian).reshape(position.shape[:-1]))
    if report:
        pyro.deterministic("parameters", joint.report(population).reshape(position.shape), event_dim=1)
    pyro.factor("subjects", log_likelihood(flat, population).reshape(position.shape[:-1]))
    return position


def sample_subjects(
    joint: JointParameters, population: Population, cohort: PaddedCohort, observed: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The sites `effects`, `marker` and `outcome`, for a population with a batch of one.

    Returns (b, u) as (subjects, q + 1), the marker (subjects, visits) and the outcome as `Family.value` has it.
    """
    with pyro.plate("subjects", len(cohort.mask)):
        effects = sample_effects(joint, population, cohort.traits, len(cohort.mask))
        marker = sample_marker("marker", joint, population, effects, cohort, observed)
        if joint.outcome.predictor is None:
            return effects, marker, None
        latents, harmless = joint.latents(population, effects, cohort.traits), cohort.observations.harmless()
        outcome = outcome_distribution(joint.outcome, population, latents, cohort.covariates, harmless)
        value = joint.outcome.family.value(harmless) if observed else None
        return effects, marker, pyro.sample("outcome", outcome.mask(cohort.observations.known), obs=value)


def sample_marker(
    name: str, joint: JointParameters, population: Population, effects: Tensor, cohort: PaddedCohort, observed: bool
) -> Tensor:
    """One marker's site."""
    moments = joint.visit_moments(population, effects, cohort.designs)
    correlation = joint.visit_correlation(population, effects, cohort.time)
    visits = Visits(joint.distribution, cohort.instrument, population, moments, correlation, cohort.mask)
    return pyro.sample(name, visits, obs=cohort.marker if observed else None)


def sample_effects(joint: Joint, population: Population, traits: AnyTraits, size: int) -> Tensor:
    """The site `effects`, of those effects that vary. Returns all of (b, u), (..., subjects, q + 1)."""
    centre, rows = joint.own_centre(population, traits)[0], joint.effect_rows
    if len(rows) == 0:
        return centre.expand(size, -1)
    factor = population.scale_tril[:, : len(rows), : len(rows)]
    if traits.shared.doubt is not None:
        own = traits.shared.covariance(factor @ factor.mT, joint.slopes(population))[:, :, 0]
        factor = torch.linalg.cholesky(own.permute(2, 0, 1))
    scale_tril = triangular_factor(joint.effects.basis[: len(rows), : len(rows)] @ factor)
    effects = pyro.sample("effects", dist.MultivariateNormal(centre[:, rows], scale_tril=scale_tril).expand([size]))
    return centre.expand(*effects.shape[:-1], -1).index_copy(-1, rows, effects)


def outcome_distribution(
    outcome: OutcomeParameters, population: Population, latents: Tensor, covariates: Tensor, observations: Observations
) -> dist.TorchDistribution:
    """The outcomes of subjects with latents (..., subjects, q + 2), for a population with a batch of one."""
    assert outcome.predictor is not None
    linear = outcome.predictor.design(latents, covariates) @ outcome.coefficients(population)[0].T
    return outcome.family.distribution(linear.nan_to_num(), outcome.own(population)[0][0], observations)
