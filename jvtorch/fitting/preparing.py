"""From a model's first data to all that a run starts with."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyEncoding, CompositeCohort, CompositeEncoding
from jvtorch.density.renewed import PointsPosterior
from jvtorch.errors import InputError
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint, evenly
from jvtorch.fitting.composite_pilot import composite_blueprint
from jvtorch.fitting.hazard_nodes import settle_nodes
from jvtorch.fitting.pilot import fit_marker, marker_blueprint, pilot_size, scale_outcome
from jvtorch.inference.maximum import nearby
from jvtorch.inference.mode import GLANCING, find_mode, head_start
from jvtorch.inference.target import Gaussian
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.points.integrator import PointsIntegrator

type AnyIntegrator = CollapsedIntegrator | PointsIntegrator
MOST_CURVED_AXES = 4
REHEARSED_FROM, REHEARSED = 30_000, 2000  # subjects


def prepare(
    encoding: AnyEncoding, cohort: Any, by_points: bool = False, exact: bool = False
) -> tuple[AnyBlueprint, AnyIntegrator, Tensor]:
    """The blueprint, its integrator for the encoding's kind of cohort, and a position to start from.

    `exact` is that of `settle_nodes`.
    """
    if not isinstance(encoding, CompositeEncoding):
        return _prepare_plain(encoding, cohort, by_points)
    blueprint, start = composite_blueprint(encoding, cohort)
    if len(cohort.ids) >= REHEARSED_FROM:
        blueprint, start = _rehearse(blueprint, cohort, start, exact)
    return blueprint, blueprint.integrator(cohort), start


def _rehearse(
    blueprint: CompositeBlueprint, cohort: CompositeCohort, start: Tensor, exact: bool
) -> tuple[CompositeBlueprint, Tensor]:
    """A sample's mode, and a guess at the hazard's nodes, so that a large cohort need be searched only once."""
    few = cohort.select(evenly(np.ones(len(cohort.ids), bool), REHEARSED))
    posterior = PointsPosterior(blueprint.integrator(few), blueprint.prior(), torch.device("cpu"))
    centre, scale = find_mode(posterior, head_start(posterior, start), search=GLANCING).approximation
    if blueprint.encoding.model.competing:
        near = nearby(posterior, Gaussian(centre, scale * math.sqrt(len(few.ids) / len(cohort.ids))))
        blueprint = replace(
            settle_nodes(blueprint, cohort, blueprint.joint.constrain(near)[0], exact), hazard_error=None
        )
    return blueprint, centre


def _prepare_plain(encoding: Encoding, cohort: Cohort, by_points: bool) -> tuple[Blueprint, AnyIntegrator, Tensor]:
    most_subjects = pilot_size(encoding, cohort)
    if encoding.covariates is None and (not encoding.model.beyond_normal or len(cohort.counts) <= most_subjects):
        blueprint, statistics = marker_blueprint(encoding, cohort)
        return blueprint, blueprint.integrator(cohort, statistics, by_points), blueprint.joint.start()
    pilot = fit_marker(encoding, cohort, most_subjects)
    blueprint = pilot.blueprint.with_outcome(scale_outcome(pilot, cohort)) if encoding.covariates else pilot.blueprint
    integrator = blueprint.integrator(cohort, pilot.statistics, by_points)
    curved = integrator.model.kind().curved if isinstance(integrator, CollapsedIntegrator) else None
    if curved and len(curved.axes) > MOST_CURVED_AXES:
        raise InputError(
            f"The outcome bends along {len(curved.axes)} of the subject's coefficients, and the limit is "
            f"{MOST_CURVED_AXES}: each one multiplies the integral's work. Keep the curves that matter, or with a "
            "nominal outcome use fewer coefficients."
        )
    return blueprint, integrator, torch.cat([pilot.position, blueprint.joint.outcome.start()])
