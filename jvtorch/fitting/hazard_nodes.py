"""The check that a hazard is integrated over enough nodes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.composite import CompositeCohort
from jvtorch.fitting.composite import CompositeBlueprint, evenly
from jvtorch.joint.timeline import Hazards
from jvtorch.outcomes.survival.moving import MovingHazard
from jvtorch.parameters.blocks import Population

COUNTS, FINER = (6, 9, 12, 18, 24, 36, 48, 72, 96), 4
SUBJECTS, EFFECT_DRAWS = 400, 2
TOLERANCE = 0.05  # see `Quadrature.tolerance`
EXACT_ERROR, EXACT_ERROR_PER_SUBJECT = 0.005, 5e-6  # of the maximised log likelihood: the greater of the two


@torch.no_grad()
def settle_nodes(
    blueprint: CompositeBlueprint, cohort: CompositeCohort, draws: Population, exact: bool
) -> CompositeBlueprint:
    """Add nodes until they agree with `FINER` times as many, at some draws and at the subjects' fitted effects.

    The error is the SD across the draws of the whole log likelihood's. If `exact`, its mean counts too.
    """
    known = cohort.outcome.isfinite().numpy()
    few = cohort.select(evenly(known, SUBJECTS))
    traits, joint, centre = blueprint.traits(few), blueprint.joint, draws.average()
    effects = blueprint.integrator(few).draw_effects(centre.repeat(EFFECT_DRAWS), np.random.default_rng(0))[0]
    hazards = [
        Hazards(blueprint.joint, draws.select(slice(at, at + 1)), effects, traits) for at in range(len(draws.mean))
    ]

    pairs = zip((each.family for each in joint.outcomes), joint.outcome_populations(centre), strict=True)
    # With its terms in it, a baseline may be far steeper at zero than the plain Weibull that first placed the nodes.
    fitted = min(each.least_shape(own.ancillary) for each, own in pairs if isinstance(each, MovingHazard))

    def log_likelihood(count: int, shape: float) -> Tensor:
        groups = replace(blueprint, hazard_shape=shape).timelines(few)
        parts = [(each.follow_up(each.first, count), each.first) for each in groups]
        values = [[each.log_density(*part).nansum() for part in parts] for each in hazards]
        return torch.tensor(values, dtype=torch.float64).sum(1) * known.sum() / (len(few.ids) * EFFECT_DRAWS)

    for count in (each for each in COUNTS if each >= blueprint.hazard_nodes):
        reference = log_likelihood(FINER * count, fitted)
        for shape in (blueprint.hazard_shape, fitted):
            errors = log_likelihood(count, shape) - reference
            settled = replace(blueprint, hazard_nodes=count, hazard_shape=shape, hazard_error=float(errors.std()))
            offset = exact * abs(float(errors.mean())) / max(EXACT_ERROR, EXACT_ERROR_PER_SUBJECT * known.sum())
            if errors.std() <= TOLERANCE / 2 and offset <= 1:
                return settled
    return settled
