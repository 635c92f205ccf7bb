"""Freeze a blueprint from a model's first data, by way of a quick fit of the marker alone."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.plausibility.variance import require_variance
from jvtorch.density.posterior import Posterior
from jvtorch.effects.traits import Shifts, Traits
from jvtorch.errors import InputError
from jvtorch.fitting.blueprint import Blueprint, Reduced
from jvtorch.fitting.covariance_design import covariances_identify, learn_residuals
from jvtorch.fitting.effect_means import average_designs, learn_shifts
from jvtorch.formulas.design import Design
from jvtorch.formulas.latent import choose_knots
from jvtorch.inference.mode import find_mode
from jvtorch.integrals.draws import draw_deviations
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import stretched_rule
from jvtorch.integrals.structure import Structure
from jvtorch.joint.parametrisation import Parametrisation, Population, Recentring
from jvtorch.joint.prior_choices import build_prior
from jvtorch.joint.scaling import orthonormal_basis, population_design
from jvtorch.joint.spread import population_spread
from jvtorch.outcomes.predictor import Predictor
from jvtorch.outcomes.table import FAMILIES

PILOT_SUBJECTS = 3000
MOST_BENDS = 4
TIED_SHARE = 0.2
LONGEST_SAMPLED = 500  # visits


def draft_blueprint(encoding: Encoding, cohort: Cohort) -> Blueprint:
    """The marker's working units, with no scales yet for the outcome."""
    marker, root = cohort.marker, math.sqrt(len(cohort.marker))
    unit = marker.std() if len(marker) > 1 else marker.new_zeros(())
    if not unit > 1e-12 * marker.abs().max():
        raise InputError(f"The marker {encoding.marker.names[0]} has the same value at every visit.")
    fixed_basis = orthonormal_basis(cohort.fixed / root, _by_degree(encoding.fixed), encoding.fixed.names, "marker")
    random_basis = orthonormal_basis(cohort.random / root, _by_degree(encoding.random), encoding.random.names, "random")
    if encoding.model.correlate == "none":
        random_basis = (root / cohort.random.norm(dim=0)).diag()
    fitted, flat = torch.stack([marker, marker.mean().expand_as(marker)]) @ (cohort.fixed @ fixed_basis) / len(marker)
    twins = fitted.new_zeros(cohort.random.shape[1], len(fitted))
    for row, column in zip(twins, cohort.random.T, strict=True):
        row[:] = (cohort.fixed == column[:, None]).all(0)
    variance = encoding.variance
    nothing = marker.new_zeros(0, 0)
    maps = Parametrisation(
        correlate=encoding.model.correlate,
        random_variance=encoding.model.random_variance,
        residuals=learn_residuals(encoding, cohort),
        mean_basis=fixed_basis * unit,
        mean_origin=fixed_basis @ fitted,
        twins=twins,
        effect_basis=torch.block_diag(random_basis * unit, marker.new_full((1, 1), encoding.model.random_variance)),
        log_variance_origin=2 * unit.log(),
        variance_basis=orthonormal_basis(cohort.variance / root, _by_degree(variance), variance.names, "variance"),
        outcome_basis=nothing,
        outcome_blur=nothing,
        outcome_is_latent=marker.new_zeros(0),
        outcome_origin=marker.new_zeros(0),
        shifts=Shifts.none(0, 0),
        **average_designs(cohort),
    )
    maps = maps._replace(shifts=learn_shifts(encoding, cohort, maps))
    known = cohort.covariates[cohort.covariates.isfinite().all(1)].numpy()
    scaling = torch.from_numpy(np.stack([known.mean(0), np.where(np.ptp(known, axis=0) > 0, known.std(0), 0)]))
    rounding, (values, counts) = encoding.model.rounding, np.unique(marker.numpy(), return_counts=True)
    rounding = infer_rounding(values, counts) if rounding is None else float(rounding)
    tied = int(counts.max()) > max(1, TIED_SHARE * len(marker))
    return Blueprint(encoding, maps, (flat - fitted) / unit, rounding, tied, None, scaling, {})


def _by_degree(design: Design) -> list[int]:
    """Columns from low powers to high: shifting a variable then mixes each only with those before it."""
    degrees = [sum(factor.degree for factor in design.terms[owner]) for owner in design.owners]
    return sorted(range(len(degrees)), key=degrees.__getitem__)


def infer_rounding(values: np.ndarray, counts: np.ndarray) -> float:
    """The least gap between a marker's sorted, distinct values; where most recur, between those, ignoring strays."""
    recurring = counts > 1
    if recurring.sum() > 1 and counts[recurring].sum() > 0.9 * counts.sum():
        values = values[recurring]
    gaps = np.diff(values)
    return float(gaps[gaps > 1e-9 * gaps.sum()].min())


class MarkerMode(NamedTuple):
    """The mode of the marker model alone, under the default priors."""

    draft: Blueprint
    reduced: Reduced  # without the outcome
    sample: Tensor  # the subjects that it used
    position: Tensor  # (dimension,)
    population: Population
    log_likelihood: float


def _marker_only(encoding: Encoding, cohort: Cohort) -> tuple[Blueprint, Reduced]:
    require_variance(encoding.model, cohort)
    draft = draft_blueprint(encoding, cohort)
    reduced, maps = draft.without_outcome().reduce(cohort), draft.maps
    weak = bool(maps.residuals.size or not maps.random_variance)
    weak = weak and not covariances_identify(maps, cohort, encoding.model.time or None)
    if weak and not maps.random_variance:
        raise InputError(f"The model is not identified. {confounding(encoding)}")
    return replace(draft, exact_floor=reduced.exact_floor, weakly_identified=weak), reduced


def confounding(encoding: Encoding) -> str:
    """Why the visits' covariances cannot tell a model's parameters apart, and what to do."""
    model = encoding.model
    if model.residual == "unstructured" and () in model.random_terms:
        return "A random intercept adds a correlation that unstructured residuals can express too. Drop one of them."
    return (
        f"At these visits, different values for random={model.random!r}, variance={model.variance!r} and "
        f"residual={model.residual!r} give the same covariances. Simplify one of them."
    )


def fit_marker(encoding: Encoding, cohort: Cohort, most_subjects: int) -> MarkerMode:
    """Find the marker model's mode, on up to `most_subjects` evenly spaced subjects."""
    draft, reduced = _marker_only(encoding, cohort)
    measured = cohort.counts.nonzero()[:, 0]
    sample = measured[:: math.ceil(len(measured) / most_subjects)]
    prior = build_prior({}, draft.without_outcome().names, draft.maps, draft.flat_mean)
    posterior = Posterior(reduced.structure, prior, reduced.subjects.select(sample), torch.device("cpu"))
    position = find_mode(posterior, draft.neutral_position()).approximation.centre
    population = draft.maps.constrain(position[None])[0]
    return MarkerMode(draft, reduced, sample, position, population, float(posterior.log_likelihood(population)))


def prepare(encoding: Encoding, cohort: Cohort) -> tuple[Blueprint, Reduced, Tensor]:
    """The blueprint, the cohort reduced by it, and a position to start from."""
    if encoding.covariates is None:
        draft, reduced = _marker_only(encoding, cohort)
        return draft, reduced, draft.neutral_position()
    pilot = fit_marker(encoding, cohort, PILOT_SUBJECTS)
    blueprint = scale_outcome(pilot, cohort)
    bends = Structure(blueprint.maps, None, blueprint.outcome_terms()[0]).form().bends
    if bends is not None and len(bends.axes) > MOST_BENDS:
        raise InputError(
            f"The outcome bends along {len(bends.axes)} of the subject's coefficients, and the limit is {MOST_BENDS}: "
            "each one multiplies the integral's work. Keep the curves that matter, or with a nominal outcome use "
            "fewer coefficients."
        )
    start = torch.cat([pilot.position, pilot.position.new_zeros(sum(blueprint.maps.sizes[-2:]))])
    return blueprint, blueprint.with_outcome(pilot.reduced, cohort), start


def with_family(
    draft: Blueprint, cohort: Cohort, pilot: Population, knots: dict[str, list[float]] | None = None
) -> Blueprint:
    """Freeze the family's scales and the knots. The outcome's working coefficients are still the user's."""
    maps, model, known = draft.maps, draft.encoding.model, cohort.outcome.isfinite()
    if not knots:
        centre, covariance, *_ = population_spread(maps, pilot, draft.traits(cohort))
        knots = choose_knots(model.outcome_terms, centre, covariance, draft.coefficient_weights)
    draft = replace(draft, knots=knots)
    classes = len(draft.encoding.outcome_levels)
    family = FAMILIES[model.family].learn(cohort.outcome[known], cohort.exposure[known], classes, model.baseline)
    if () not in model.outcome_terms:  # no coefficient could take the origin back
        family = replace(family, origin=0.0, unit=math.hypot(family.unit, family.origin * (family.kind == "number")))
    identity = torch.eye(family.predictors * len(draft.outcome_terms()[1]), dtype=torch.float64)
    maps = maps._replace(family=family, outcome_basis=identity, outcome_blur=0 * identity)
    return replace(
        draft, maps=maps._replace(outcome_is_latent=identity.diagonal(), outcome_origin=family.origin * identity[0])
    )


def scale_outcome(marker: MarkerMode, cohort: Cohort, knots: dict[str, list[float]] | None = None) -> Blueprint:
    """Choose knots, and orthonormalise the outcome's design over the pilot's population, observed columns first."""
    draft, reduced, sample, _, pilot, _ = marker
    draft = with_family(draft, cohort, pilot, knots)
    maps = draft.maps
    centre = maps.latents(pilot, maps.user_centre(pilot), Traits())[0]
    factor = maps.latent_basis @ pilot.scale_tril[0]
    predictor, names = draft.outcome_terms()
    assert predictor is not None
    covariates = draft.standard_covariates(cohort.covariates)
    has_curve = predictor.membership[[bool(part) for part in predictor.curves.parts]].any(0)
    is_latent = has_curve | predictor.has_coefficients
    design_at = partial(population_design, predictor, factor=factor, covariates=covariates[cohort.outcome.isfinite()].T)
    moments = design_at(centre)
    basis = orthonormal_basis(moments, is_latent.argsort(stable=True).tolist(), names, "outcome")

    # Draws of a subject's coefficients differ by what its marker leaves unknown.
    sample = sample[cohort.counts[sample] <= cohort.counts[sample].median().clamp(min=LONGEST_SAMPLED)]
    subjects = reduced.subjects.select(sample).ready()
    integrand = Integrand(reduced.structure.form(), reduced.structure.coefficients(pilot), subjects)
    deviations = draw_deviations(integrand, stretched_rule(11, 2, torch.float64), 16, torch.Generator().manual_seed(0))
    latents = maps.latents(pilot, maps.user_centre(pilot) + deviations @ maps.effect_basis.T, subjects.traits)[0]
    latents[..., -1] = centre[-1]
    design = predictor.design(latents, covariates[sample]) @ basis
    unknown = (design - design.mean(0)).flatten(0, 1)
    blur, copies = maps.family.precision * unknown.T @ unknown / len(unknown), maps.family.predictors
    maps = maps._replace(
        outcome_basis=torch.block_diag(*[basis] * copies),
        outcome_blur=torch.block_diag(*[blur] * copies),
        outcome_is_latent=is_latent.double().repeat(copies),
    )
    if predictor.has_coefficients.all() or not predictor.has_coefficients.any():
        return replace(draft, maps=maps)
    steps = factor.norm(dim=1).diag()[:-1]
    changes = torch.stack([design_at(centre + step) - moments for step in steps])
    return replace(draft, maps=_with_recentring(maps, predictor, moments, changes, steps.diagonal(), centre[:-1]))


def _with_recentring(
    maps: Parametrisation, predictor: Predictor, moments: Tensor, changes: Tensor, steps: Tensor, centre: Tensor
) -> Parametrisation:
    """Express what `steps` in each b and in level change in the design, (q + 1, rows, columns), by its plain terms."""
    is_plain = ~predictor.has_coefficients
    orthonormal, triangle = torch.linalg.qr(moments[:, is_plain])
    shear = changes.new_zeros(len(steps), len(is_plain), len(is_plain))
    shear[:, is_plain] = torch.linalg.solve_triangular(triangle, orthonormal.T @ changes, upper=True)
    shear *= shear.abs() * moments.norm(dim=0)[:, None] > 1e-7 * changes.norm(dim=1)[:, None]  # rounding error
    shear = torch.stack([torch.block_diag(*[each] * maps.family.predictors) for each in shear])
    working = torch.linalg.solve(maps.outcome_basis, shear / steps[:, None, None] @ maps.outcome_basis)
    weights, offset = (maps.latent_twins @ maps.mean_basis).T, maps.latent_twins @ maps.mean_origin - centre
    recentring = Recentring(weights, offset, working.permute(2, 0, 1).flatten(1))
    return maps._replace(recentring=recentring, recentred=tuple(shear.any(2).any(0).nonzero()[:, 0].tolist()))
