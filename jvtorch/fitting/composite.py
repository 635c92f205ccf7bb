"""The blueprint of a composite model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
import torch

from jvtorch.data.composite import CompositeCohort, CompositeEncoding, competing_places
from jvtorch.density.composite_model import Outcomes
from jvtorch.effects.joined import JoinedLayout
from jvtorch.effects.traits import MarkerTraits
from jvtorch.fitting.blueprint import Blueprint, Named
from jvtorch.fitting.subjects import point_marker, points_integrator
from jvtorch.fitting.timelines import Timelines
from jvtorch.integrals.points.integrator import PointsIntegrator
from jvtorch.joint.composite import CompositeParameters
from jvtorch.joint.spread import Spread, composite_spread
from jvtorch.markers.reduction import Floor
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Labels, Population

type AnyBlueprint = Blueprint | CompositeBlueprint
SPREAD_SUBJECTS = 5000


@dataclass(frozen=True)
class CompositeBlueprint(Named):
    """See `Blueprint`."""

    encoding: CompositeEncoding
    joint: CompositeParameters
    floors: tuple[Floor, ...]
    weakly_identified: tuple[bool, ...]
    hazard_nodes: int = 6
    hazard_shape: float = 100.0  # the nodes suit a Weibull of at most this shape
    hazard_error: float | None = None  # see `hazard_nodes.settle_nodes`; None until that has run

    @classmethod
    def of(cls, encoding: CompositeEncoding, markers: Sequence[Blueprint]) -> CompositeBlueprint:
        """Still without its outcomes."""
        model = encoding.model
        read = tuple((name, *model.find(name)) for name in model.latent_names)
        layout = JoinedLayout(tuple(model.markers), tuple(each.joint.layout for each in markers), read)
        joint = CompositeParameters(layout, tuple(each.joint for each in markers))
        return cls(
            encoding, joint, tuple(each.floor for each in markers), tuple(each.weakly_identified for each in markers)
        )

    def with_outcomes(self, outcomes: Sequence[OutcomeParameters]) -> CompositeBlueprint:
        """One for each of the model's."""
        prefixes = tuple(self.encoding.model.outcomes)
        return replace(self, joint=replace(self.joint, outcome_prefixes=prefixes, outcome_blocks=tuple(outcomes)))

    @cached_property
    def markers(self) -> tuple[Blueprint, ...]:
        """Each as a model of its own."""
        return tuple(
            map(Blueprint, self.encoding.markers, self.joint.markers, self.floors, self.weakly_identified, strict=True)
        )

    @cached_property
    @override
    def labels(self) -> Labels:
        empty = Labels((), (), self.joint.layout.names, (), (), ())
        outcomes = (empty._replace(classes=each.outcome_levels) for each in self.encoding.outcomes)
        return empty._replace(parts=[*(each.labels for each in self.markers), *outcomes])

    def traits(self, cohort: CompositeCohort) -> MarkerTraits:
        """See `Blueprint`."""
        return MarkerTraits(tuple(map(Blueprint.traits, self.markers, cohort.markers, strict=True)))

    def timelines(self, cohort: CompositeCohort) -> list[Timelines]:
        """For each group of causes that compete."""
        return [
            Timelines(self.encoding, self.joint, cohort, causes, self.hazard_shape)
            for causes in competing_places(self.encoding)
        ]

    def outcomes(self, cohort: CompositeCohort) -> Outcomes:
        """A cohort's, as the Pyro model takes them."""
        own = [each.covariates for each in cohort.outcomes], [each.observations for each in cohort.outcomes]
        return Outcomes(self.traits(cohort), *own, self.timelines(cohort), self.hazard_nodes)

    def spread(self, cohort: CompositeCohort, draws: Population) -> Spread:
        """Of the latents. Courses are those at entry, or in mid follow-up where subjects may all start alike."""
        courses, hazards = (
            self.joint.layout.courses,
            [cohort.outcomes[at] for each in competing_places(self.encoding) for at in each],
        )
        usable = torch.stack([each.outcome.isfinite() for each in hazards]).all(0) if courses else cohort.counts >= 0
        few = cohort.select(evenly(usable.numpy(), SPREAD_SUBJECTS))
        moment = None
        if courses:
            timelines = self.timelines(few)[0]
            start_alike = not all(self.joint.layout.markers[each.marker].has_intercept for each in courses)
            moment = (
                timelines.moment(timelines.first.entry + timelines.families[0].horizon / 2)
                if start_alike
                else timelines.at_entry()
            )
        return composite_spread(self.joint, draws, self.traits(few), len(few.ids), moment)

    def integrator(self, cohort: CompositeCohort, by_points: bool = True) -> PointsIntegrator:
        """For any cohort. It is always by points."""
        levels = {marker for _, marker, word in self.joint.layout.read if word == "level"}
        pairs = enumerate(zip(self.markers, cohort.markers, strict=True))
        parts = [marker.integrator_parts(own, index in levels) for index, (marker, own) in pairs]
        hazards = {each.causes: each.spans(self.hazard_nodes) for each in self.timelines(cohort)}
        traits = MarkerTraits(tuple(each[3] for each in parts)).shared
        return points_integrator(self.joint, cohort, [point_marker(*each) for each in parts], traits, hazards)


def evenly(among: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the subjects where `among` (subjects,) is true, evenly spaced."""
    return among & ((among.cumsum() - 1) % max(1, math.ceil(among.sum() / most)) == 0)
