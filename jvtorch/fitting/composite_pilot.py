"""Freeze a composite model's blueprint, by way of a quick fit of each marker alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jvtorch.data.composite import CompositeCohort, CompositeEncoding, naming
from jvtorch.fitting.composite import CompositeBlueprint, evenly
from jvtorch.fitting.pilot import (
    MarkerMode,
    doubtful_latents,
    fit_marker,
    orthonormalised,
    pilot_size,
    unscaled_outcome,
)
from jvtorch.fitting.timelines import Timelines
from jvtorch.formulas.latent import knots_over
from jvtorch.joint.timeline import Hazards
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Population
from jvtorch.parameters.normal_rules import sobol_normals

LEAST_ROWS, MOST_SUBJECTS, DOUBTFUL_SUBJECTS, NODES = 4096, 20_000, 300, 3
COLLINEAR = 1e-6  # slopes come from differences


def composite_blueprint(encoding: CompositeEncoding, cohort: CompositeCohort) -> tuple[CompositeBlueprint, Tensor]:
    """The blueprint, and a position to start from."""
    modes = []
    for part, own in zip(encoding.markers, cohort.markers, strict=True):
        with naming(part.model):
            modes.append(fit_marker(part, own, pilot_size(part, own)))
    markers = CompositeBlueprint.of(encoding, [each.blueprint for each in modes])
    pilot = markers.joint.joined([each.population for each in modes])
    families = [part.learn_family(own) for part, own in zip(encoding.outcomes, cohort.outcomes, strict=True)]
    outcomes = []
    for (plain, rows), own in zip(plain_outcomes(markers, cohort, pilot, families), cohort.outcomes, strict=True):
        doubtful = _doubtful_design(plain, modes, own.covariates) if plain.family.precision else rows[:1, None]
        outcomes.append(orthonormalised(plain, rows / len(rows) ** 0.5, doubtful, COLLINEAR))
    start = torch.cat([markers.joint.unconstrain(pilot)[0], *(each.start() for each in outcomes)])
    return markers.with_outcomes(outcomes), start


def _doubtful_design(outcome: OutcomeParameters, modes: list[MarkerMode], covariates: Tensor) -> Tensor:
    sample = torch.from_numpy(evenly(covariates.isfinite().all(1).numpy(), DOUBTFUL_SUBJECTS)).nonzero()[:, 0]
    latents = [doubtful_latents(each, sample).roll(5 * index, 0) for index, each in enumerate(modes)]
    return outcome.design(torch.cat(latents, -1), covariates[sample])


def plain_outcomes(
    markers: CompositeBlueprint, cohort: CompositeCohort, pilot: Population, families: Sequence[Family]
) -> list[tuple[OutcomeParameters, Tensor]]:
    """Each outcome as `plain_outcome` has it, with its design (rows, columns) over the population and follow-up."""
    blueprint, found = markers.with_outcomes(list(map(OutcomeParameters, families))), []
    for index, (part, family) in enumerate(zip(markers.encoding.outcomes, families, strict=True)):
        latents, covariates = _population_rows(blueprint, cohort, pilot, index)
        centre, layout = latents.mean(0), markers.joint.layout
        knots = knots_over(part.model.outcome_terms, centre, latents - centre, layout)
        plain = unscaled_outcome(part, layout, covariates, family, knots)
        found.append((plain, plain.design(latents, covariates)))
    return found


def _population_rows(
    blueprint: CompositeBlueprint, cohort: CompositeCohort, pilot: Population, index: int
) -> tuple[Tensor, Tensor]:
    """One outcome's latents and covariates, at effects from the pilot's population, for subjects whose is known."""
    joint, seen, timeline = blueprint.joint, cohort.outcomes[index].observations, None
    owner, covariates = seen.known.nonzero()[:, 0], cohort.outcomes[index].covariates[seen.known]
    if blueprint.encoding.outcomes[index].model.has_follow_up:
        timeline = Timelines(blueprint.encoding, joint, cohort, [index]).between(seen.entry, seen.time, NODES)
        assert timeline is not None
        owner, (covariates,) = timeline.owner, timeline.covariates
    keep = torch.from_numpy(evenly(seen.known.numpy(), MOST_SUBJECTS))
    keep[owner[torch.cat([covariates.argmin(0), covariates.argmax(0)])]] = True  # so that no rare level is missed
    size, traits = int(keep.sum()), blueprint.traits(cohort).select(keep)
    copies, varying = 2 * math.ceil(LEAST_ROWS / (2 * size)), joint.layout.size
    scores = sobol_normals(copies * size, max(1, varying)).view(copies, size, -1)[..., :varying]
    effects = joint.effects_at(pilot, traits, scores @ pilot.scale_tril[0].T)
    hazards = Hazards(joint, pilot, effects, traits)
    latents = hazards.latents(timeline.select(keep)) if timeline else joint.latents(pilot, effects, traits)
    return latents.flatten(0, 1), covariates[keep[owner]].repeat(copies, 1)
