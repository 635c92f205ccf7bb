"""A model at parameter values that are given by name."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyEncoding, CompositeEncoding
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint
from jvtorch.fitting.composite_pilot import plain_outcomes
from jvtorch.fitting.pilot import marker_parameters, plain_outcome
from jvtorch.markers.curves import RisingCurve
from jvtorch.markers.ordinal import RatingScale
from jvtorch.markers.reduction import Floor
from jvtorch.markers.transform import SplineTransform
from jvtorch.outcomes.base import Family
from jvtorch.parameters.blocks import Population
from jvtorch.parameters.prefixes import choices_for, split_prefix
from jvtorch.parameters.priors import group_of


def at_values(encoding: AnyEncoding, cohort: Any, given: Mapping[str, float]) -> tuple[AnyBlueprint, Population]:
    """A blueprint and a population. Only a cohort with markers lends them its scales."""
    values, is_design = dict(given), bool(cohort.markers[0].marker.isnan().all())
    parts = zip(encoding.model.markers, encoding.markers, cohort.markers, strict=True)
    markers = [_marker(*part, values, is_design) for part in parts]
    blueprint = CompositeBlueprint.of(encoding, markers) if isinstance(encoding, CompositeEncoding) else markers[0]
    pilot = _population(blueprint, {name: values[name] for name in blueprint.names if name in values}, values)
    families = [_family(*part, is_design) for part in zip(encoding.outcomes, cohort.outcomes, strict=True)]
    if isinstance(blueprint, CompositeBlueprint):
        blueprint = blueprint.with_outcomes([each for each, _ in plain_outcomes(blueprint, cohort, pilot, families)])
    elif families:
        blueprint = blueprint.with_outcome(plain_outcome(blueprint, cohort, pilot, families[0]))
    return blueprint, _population(blueprint, values, values)


def _marker(prefix: str, encoding: Encoding, cohort: Cohort, values: dict[str, float], is_design: bool) -> Blueprint:
    """It adds a rating scale's free cutpoints to `values`, and takes out the two that are fixed."""
    own = choices_for(prefix, values)
    curve: RisingCurve | None = SplineTransform.named(own) if encoding.model.transform else None
    if encoding.model.distribution == "ordinal":
        seen = cohort.tables.visits.get(encoding.marker.names[0], cohort.marker)
        curve = RatingScale.named(own, torch.tensor(np.asarray(seen)))
        for place, (name, knot) in enumerate(curve.cutpoints.items()):
            values[prefix + name] = knot
            if place in curve.anchors:
                del values[prefix + name]
    return Blueprint(
        encoding, marker_parameters(encoding, cohort, None if is_design else cohort.marker, curve), Floor()
    )


def _family(encoding: Encoding, cohort: Cohort, is_design: bool) -> Family:
    if not is_design:
        return encoding.learn_family(cohort)
    return encoding.stratified(encoding.model.family_type.unscaled(cohort.observations, len(encoding.outcome_levels)))


def _population(blueprint: AnyBlueprint, values: Mapping[str, float], given: Collection[str]) -> Population:
    """`values` are those of `given` that are meant for this blueprint."""
    parameters, names = blueprint.parameters, blueprint.names
    require_known("parameter", values, names)
    if missing := [each.name for each in parameters if each.name not in values and not each.optional]:
        groups = set(map(group_of, names))
        require_known("parameter", [name for name in given if group_of(name) in groups], names)
        raise InputError(f"Simulating needs a value for {', '.join(missing)}.")
    for name, support, _ in parameters:
        if not support.low < (value := values.get(name, 0.0)) < support.high and (value, support.high) != (0, 1):
            raise InputError(f"{name} cannot be {value}.")
    cutpoints = [name for name in names if group_of(name) == "cutpoint"]
    for low, high in pairwise(cutpoints):
        if split_prefix(low)[0] == split_prefix(high)[0] and values[low] >= values[high]:
            raise InputError("The cutpoints must increase.")
    try:
        return blueprint.joint.restore(torch.tensor([[values.get(name, 0.0) for name in names]], dtype=torch.float64))
    except torch.linalg.LinAlgError:
        raise InputError("The values of random_corr or residual_corr do not form a correlation matrix.") from None
