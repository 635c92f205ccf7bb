"""A model made concrete by its first data: names, working units, knots and priors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import override

import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyEncoding
from jvtorch.density.pyro_models import PaddedCohort
from jvtorch.effects.traits import Traits
from jvtorch.fitting.effect_means import subject_traits
from jvtorch.fitting.subjects import WorkingVisits, collapsed_integrator, point_marker, points_integrator
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import variables
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.points.integrator import PointsIntegrator
from jvtorch.joint.composite import Joint
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.prior import Prior, parse_priors
from jvtorch.joint.spread import Spread, population_spread
from jvtorch.markers.reduction import Floor, SufficientStatistics, reduce_visits
from jvtorch.markers.series import pad
from jvtorch.markers.visits import Instrument
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Labels, Parameter, Population
from jvtorch.runtime.tensors import list_tensors, map_tensors


class Named:
    """What follows from a blueprint's parameters and their labels."""

    encoding: AnyEncoding
    joint: Joint

    @cached_property
    def labels(self) -> Labels:
        """What the parameters are named after."""
        raise NotImplementedError

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The rows of a summary."""
        return self.joint.parameters(self.labels)

    @property
    def names(self) -> list[str]:
        """Of the parameters."""
        return [each.name for each in self.parameters]

    def coefficient_names(self, index: int) -> list[str]:
        """Of one outcome's coefficients, less a hidden intercept."""
        outcome, start = self.joint.outcomes[index], -sum(each.size for each in self.joint.outcomes[index:])
        return self.names[start:][: outcome.columns - outcome.family.hides_intercept]

    def prior(self) -> Prior:
        """The user's priors, and the defaults for the rest."""
        return Prior.build(parse_priors(self.encoding.model.priors), self.joint, self.labels)


@dataclass(frozen=True)
class Blueprint(Named):
    """All that is frozen before sampling. It holds nothing of any one subject."""

    encoding: Encoding
    joint: JointParameters
    floor: Floor
    weakly_identified: bool = False  # whether only the spread of the subjects' variances tells b from the residuals

    @cached_property
    @override
    def labels(self) -> Labels:
        encoding, covariates = self.encoding, self.encoding.effect_covariates
        marker = encoding.fixed.names, encoding.variance.names, self.joint.layout.names
        between = encoding.between.names if encoding.between else ()
        return Labels(*marker, covariates.names if covariates else (), encoding.outcome_levels, between)

    @property
    def markers(self) -> tuple[Blueprint, ...]:
        """As a `CompositeBlueprint` has them."""
        return (self,)

    def with_outcome(self, outcome: OutcomeParameters) -> Blueprint:
        """The same marker model with another outcome, or with `OutcomeParameters()` for none."""
        return replace(self, joint=replace(self.joint, outcome=outcome))

    def traits(self, cohort: Cohort) -> Traits:
        """What a cohort's covariates say of its subjects' effects."""
        return subject_traits(self.encoding, cohort, self.joint)

    def spread(self, cohort: Cohort, draws: Population) -> Spread | None:
        """Of the latents, where the subjects' covariates add to it."""
        traits = self.traits(cohort)
        return population_spread(self.joint, draws, traits) if list_tensors(traits) else None

    def instrument(self, limits: Tensor | None) -> Instrument:
        """For visits with these limits."""
        return Instrument(self.joint.curve, limits, self.floor.rounding)

    def integrator(
        self, cohort: Cohort, statistics: SufficientStatistics | None = None, by_points: bool = False
    ) -> CollapsedIntegrator | PointsIntegrator:
        """For any cohort, whose visits may have been reduced already. It is the collapsed one wherever that applies."""
        joint, model = self.joint, self.encoding.model
        parts = self.integrator_parts(cohort, "level" in variables(model.outcome_terms), statistics)
        if by_points or model.beyond_normal:
            return points_integrator(joint, cohort, [point_marker(*parts)], parts[3], {})
        return collapsed_integrator(*parts)

    def integrator_parts(
        self, cohort: Cohort, with_level: bool, statistics: SufficientStatistics | None = None
    ) -> tuple[JointParameters, Specification, Cohort, Traits, SufficientStatistics, Floor]:
        """What either integrator makes its subjects from. Without `level` there are fewer kinds of kernel."""
        traits = self.traits(cohort) if with_level else self.traits(cohort).shared
        statistics = statistics or reduce_visits(*WorkingVisits.of(self.joint, cohort), cohort.counts)
        return self.joint, self.encoding.model, cohort, traits, statistics, self.floor

    def padded(self, cohort: Cohort, blocks: Iterable[Tensor]) -> Iterator[PaddedCohort]:
        """Blocks of a cohort's subjects, as the full Pyro model takes them."""
        starts, time, traits = (
            cohort.counts.cumsum(0) - cohort.counts,
            torch.zeros_like(cohort.marker),
            self.traits(cohort),
        )
        if self.joint.residuals.size:
            time = torch.tensor(cohort.tables.visits[self.encoding.model.time].to_numpy())
        for block in blocks:
            gather = partial(_gather, starts[block], cohort.counts[block])
            (marker, mask), designs = (
                pad(cohort.marker, starts[block], cohort.counts[block]),
                map_tensors(gather, cohort.visit_designs),
            )
            instrument = self.instrument(map_tensors(gather, cohort.limits))
            own = self.joint.outcome.standardise(cohort.covariates[block]), traits.select(block)
            yield PaddedCohort(mask, designs, instrument, gather(time), marker, *own, cohort.observations.select(block))


def _gather(starts: Tensor, counts: Tensor, rows: Tensor) -> Tensor:
    return pad(rows, starts, counts)[0]
