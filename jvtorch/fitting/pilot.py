"""Freeze a blueprint from a model's first data, by way of a quick fit of the marker alone."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Centred, Cohort, Encoding
from jvtorch.data.plausibility.variance import require_variance
from jvtorch.density.renewed import posterior_of
from jvtorch.effects.covariance import EffectCovariance
from jvtorch.effects.layout import EffectLayout, Layout
from jvtorch.effects.traits import Traits
from jvtorch.errors import InputError
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.covariance_design import covariances_identify, learn_residuals
from jvtorch.fitting.effect_means import average_designs, learn_shifts
from jvtorch.fitting.subjects import WorkingVisits
from jvtorch.formulas.design import Design
from jvtorch.formulas.latent import choose_knots
from jvtorch.inference.mode import find_mode, head_start
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.points.integrator import PointsIntegrator
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.prior import Prior
from jvtorch.joint.scaling import COLLINEAR, orthonormal_basis, population_design, recentring
from jvtorch.joint.spread import population_spread
from jvtorch.markers.between import BetweenVariance
from jvtorch.markers.coefficients import MarkerCoefficients
from jvtorch.markers.curves import RisingCurve
from jvtorch.markers.ordinal import RatingScale
from jvtorch.markers.reduction import Floor, SufficientStatistics, reduce_visits, rounding_step
from jvtorch.markers.table import DISTRIBUTIONS
from jvtorch.markers.transform import SplineTransform
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Affine, Population

PILOT_SUBJECTS = 3000
PILOT_VISITS, LEAST_PILOT_SUBJECTS = 4000, 300  # for points, which cost more
LONGEST_SAMPLED = 500  # visits


def marker_parameters(
    encoding: Encoding, cohort: Cohort, marker: Tensor | None, curve: RisingCurve | None = None
) -> JointParameters:
    """The working units of the marker model alone. Without a `marker`, as for a simulation, its unit is 1."""
    model, root, unit = encoding.model, math.sqrt(len(cohort.fixed)), cohort.fixed.new_ones(())
    if marker is not None and not (unit := marker.std(correction=len(marker) > 1)) > 1e-12 * marker.abs().max():
        raise InputError(f"The marker {encoding.marker.names[0]} has the same value at every visit.")
    fixed_basis = _orthonormal(encoding.fixed, cohort.fixed / root, "marker")
    random_basis = _orthonormal(encoding.random, cohort.random / root, "random")
    if model.correlate == "none":
        random_basis = (root / cohort.random.norm(dim=0)).diag()
    variance_basis = _orthonormal(encoding.variance, cohort.variance / root, "variance")
    marker = unit.new_zeros(len(cohort.fixed)) if marker is None else marker
    fitted, flat = torch.stack([marker, marker.mean().expand_as(marker)]) @ (cohort.fixed @ fixed_basis) / len(marker)
    twins, residuals = _twins(cohort.random, cohort.fixed), learn_residuals(encoding, cohort)
    slope_basis = _centred_basis(encoding.own_variance, cohort.own_variance / root, "random_variance")
    if model.correlate != "all":
        slope_basis = (root / cohort.own_variance.norm(dim=0)).diag()
    has_variance, has_intercept = bool(model.random_variance), () in model.random_terms
    layout = EffectLayout(len(twins), has_variance, model.correlate, has_intercept, len(slope_basis), residuals.inertia)
    basis = torch.eye(layout.size, dtype=torch.float64)
    basis[layout.coefficients, layout.coefficients] = random_basis * unit
    basis[layout.log_variance, layout.log_variance] = has_variance
    basis[layout.variance_slopes, layout.variance_slopes] = slope_basis
    effects = EffectCovariance(layout, basis)
    mean = Affine(fixed_basis * unit, fixed_basis @ fitted)
    log_variance = Affine(variance_basis, 2 * unit.log() * (torch.arange(len(variance_basis)) == 0))
    shifts = learn_shifts(encoding, cohort, effects, fixed_basis, variance_basis, unit)
    coefficients = MarkerCoefficients(mean, log_variance, shifts, (flat - fitted) / unit)
    between_basis = _centred_basis(encoding.between, cohort.between / root, "between_variance")
    return JointParameters(
        *(coefficients, effects, residuals, twins, average_designs(cohort)),
        distribution=DISTRIBUTIONS[model.distribution](),
        curve=curve,
        between=BetweenVariance(between_basis) if encoding.between else None,
        variance_twins=_twins(cohort.own_variance, cohort.variance - cohort.variance.mean(0))
        if layout.slopes
        else None,
    )


def _twins(own: Tensor, shared: Tensor) -> Tensor:
    """1 where a column of the subject's own design is one of the population's too, (own, shared)."""
    twins = own.new_zeros(own.shape[1], shared.shape[1])
    for row, column in zip(twins, own.T, strict=True):
        row[:] = (shared - column[:, None]).abs().amax(0) <= 1e-12 * column.abs().max()
    return twins


def _centred_basis(design: Centred | None, matrix: Tensor, role: str) -> Tensor:
    return (
        orthonormal_basis(matrix, list(range(matrix.shape[1])), design.names, role)
        if design
        else matrix.new_zeros(0, 0)
    )


def learn_curve(encoding: Encoding, cohort: Cohort) -> RisingCurve | None:
    """The rating scale or the transform, if the model has one."""
    if encoding.model.distribution == "ordinal":
        return RatingScale.learn(cohort.marker, encoding.marker.names[0])
    if not encoding.model.transform:
        return None
    marker, owner = cohort.marker[cohort.is_exact], cohort.owner[cohort.is_exact]
    return SplineTransform.learn(marker, owner.numpy(), rounding_step(marker, encoding.model.rounding))


def _orthonormal(design: Design, matrix: Tensor, role: str) -> Tensor:
    """Columns go from low powers to high: shifting a variable then mixes each only with those before it."""
    degrees = [sum(factor.degree for factor in design.terms[owner]) for owner in design.owners]
    return orthonormal_basis(matrix, sorted(range(len(degrees)), key=degrees.__getitem__), design.names, role)


def marker_blueprint(encoding: Encoding, cohort: Cohort) -> tuple[Blueprint, SufficientStatistics]:
    """Of the marker alone, with its reduced visits."""
    model = encoding.model
    require_variance(model, cohort)
    if not cohort.is_exact.any():
        raise InputError(
            f"Every value of {encoding.marker.names[0]} is at or beyond `limits`, which are in its column's units."
        )
    joint = marker_parameters(encoding, cohort, cohort.marker, learn_curve(encoding, cohort))
    statistics = reduce_visits(*WorkingVisits.of(joint, cohort), cohort.counts)
    floor = Floor.learn(cohort.marker, rounding_step(cohort.marker[cohort.is_exact], model.rounding), statistics)
    weak = bool(joint.residuals.size or not model.random_variance)
    weak = weak and not covariances_identify(joint, cohort, model.time or None)
    if weak and not model.random_variance:
        raise InputError(f"The model is not identified. {confounding(encoding)}")
    return Blueprint(encoding, joint, floor, weak), statistics


def confounding(encoding: Encoding) -> str:
    """Why the visits' covariances cannot tell a model's parameters apart, and what to do."""
    model = encoding.model
    if model.residual == "unstructured" and () in model.random_terms:
        return "A random intercept adds a correlation that unstructured residuals can express too. Drop one of them."
    return (
        f"At these visits, different values for random={model.random!r}, variance={model.variance!r} and "
        f"residual={model.residual!r} give the same covariances. Simplify one of them."
    )


class MarkerMode(NamedTuple):
    """The mode of the marker model alone, under the default priors."""

    blueprint: Blueprint
    statistics: SufficientStatistics
    integrator: CollapsedIntegrator | PointsIntegrator
    sample: Tensor  # the subjects that it used
    position: Tensor  # (dimension,)
    population: Population
    log_likelihood: float


def fit_marker(encoding: Encoding, cohort: Cohort, most_subjects: int) -> MarkerMode:
    """Find the marker model's mode, on up to `most_subjects` evenly spaced subjects."""
    blueprint, statistics = marker_blueprint(encoding, cohort)
    joint, integrator, measured = (
        blueprint.joint,
        blueprint.integrator(cohort, statistics),
        cohort.counts.nonzero()[:, 0],
    )
    sample = measured[:: math.ceil(len(measured) / most_subjects)]
    posterior = posterior_of(integrator.select(sample), Prior.build({}, joint, blueprint.labels), torch.device("cpu"))
    start = head_start(posterior, joint.start()) if encoding.model.beyond_normal else joint.start()
    position = find_mode(posterior, start).approximation.centre
    population = joint.constrain(position[None])[0]
    return MarkerMode(
        blueprint, statistics, integrator, sample, position, population, float(posterior.likelihood(population))
    )


def pilot_size(encoding: Encoding, cohort: Cohort) -> int:
    """How many subjects are enough to set the scales."""
    if not encoding.model.beyond_normal:
        return PILOT_SUBJECTS
    return max(LEAST_PILOT_SUBJECTS, PILOT_VISITS * len(cohort.counts) // len(cohort.marker))


def plain_outcome(
    marker: Blueprint, cohort: Cohort, pilot: Population, family: Family, knots: dict[str, list[float]] | None = None
) -> OutcomeParameters:
    """The outcome's terms and knots, with working coefficients that are the user's own."""
    encoding, joint = marker.encoding, marker.joint
    if not knots:
        centre, covariance, *_ = population_spread(joint, pilot, marker.traits(cohort))
        knots = choose_knots(encoding.model.outcome_terms, centre, covariance, joint.layout)
    return unscaled_outcome(encoding, joint.layout, cohort.covariates, family, knots)


def unscaled_outcome(
    encoding: Encoding, layout: Layout, covariates: Tensor, family: Family, knots: dict[str, list[float]]
) -> OutcomeParameters:
    """See `plain_outcome`. The `covariates` (rows, columns) give their own means and SDs."""
    known = covariates[covariates.isfinite().all(1)].numpy()
    scaling = torch.from_numpy(np.stack([known.mean(0), np.where(np.ptp(known, axis=0) > 0, known.std(0), 0)]))
    predictor = encoding.predictor(layout, scaling, knots)
    identity = torch.eye(family.predictors * len(predictor.names), dtype=torch.float64)
    return OutcomeParameters(family, identity, 0 * identity, identity.diagonal(), None, scaling, knots, predictor)


def scale_outcome(marker: MarkerMode, cohort: Cohort, knots: dict[str, list[float]] | None = None) -> OutcomeParameters:
    """Orthonormalise the outcome's design over the pilot's population, observed columns first."""
    joint, pilot, known = marker.blueprint.joint, marker.population, cohort.observations.known
    plain = plain_outcome(marker.blueprint, cohort, pilot, marker.blueprint.encoding.learn_family(cohort), knots)
    predictor, covariates = plain.predictor, plain.standardise(cohort.covariates)
    assert predictor is not None
    centre, factor = joint.latents(pilot, joint.centre(pilot), Traits())[0], joint.latent_basis @ pilot.scale_tril[0]
    counts = cohort.counts[marker.sample]
    sample = marker.sample[counts <= counts.median().clamp(min=LONGEST_SAMPLED)]
    doubtful = predictor.design(doubtful_latents(marker, sample), covariates[sample])
    scaled = orthonormalised(plain, population_design(predictor, centre, factor, covariates[known].T), doubtful)
    return replace(scaled, recentring=recentring(joint, predictor, scaled.basis, centre, factor, covariates[known].T))


def doubtful_latents(marker: MarkerMode, sample: Tensor) -> Tensor:
    """Draws (draws, subjects, q + 2) that differ by what some subjects' markers leave unknown of their coefficients."""
    joint, pilot, few = marker.blueprint.joint, marker.population, marker.integrator.select(sample)
    effects = torch.from_numpy(few.map_effects(lambda _, each: each[0].transpose(0, 1), pilot, 16, False))
    latents = joint.latents(pilot, effects.transpose(0, 1)[None], few.traits.markers[0])[0]
    latents[..., joint.layout.log_variance] = joint.centre(pilot)[0, joint.layout.log_variance]
    return latents


def orthonormalised(
    plain: OutcomeParameters, rows: Tensor, doubtful: Tensor, least: float = COLLINEAR
) -> OutcomeParameters:
    """From rows whose Gram matrix is the design's second moment, and the design at `doubtful_latents`."""
    predictor, copies = plain.predictor, plain.family.predictors
    assert predictor is not None
    has_curve = predictor.membership[[bool(part) for part in predictor.curves.parts]].any(0)
    is_latent = has_curve | predictor.has_coefficients
    basis = orthonormal_basis(rows, is_latent.argsort(stable=True).tolist(), list(predictor.names), "outcome", least)
    unknown = ((doubtful - doubtful.mean(0)) @ basis).flatten(0, 1)
    basis, blur = (torch.block_diag(*[each] * copies) for each in (basis, unknown.T @ unknown / len(unknown)))
    return replace(plain, basis=basis, blur=plain.family.precision * blur, is_latent=is_latent.double().repeat(copies))
