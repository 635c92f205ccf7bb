"""A model made concrete by its first data: names, working units, knots and priors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.density.pyro_models import PaddedCohort
from jvtorch.effects.traits import Traits
from jvtorch.fitting.covariance_design import grid_slots, visit_gaps
from jvtorch.fitting.effect_means import subject_traits
from jvtorch.formulas.terms import variables
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.collapsed_model import CollapsedModel, Subjects
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.prior import Prior, parse_priors
from jvtorch.markers.reduction import Floor, SufficientStatistics, reduce_visits
from jvtorch.markers.series import Rows, pad
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Labels, Parameter


class WorkingVisits(NamedTuple):
    """A cohort's designs and marker in working units."""

    random: Tensor  # (visits, q)
    fixed: Tensor  # (visits, p)
    marker: Tensor  # (visits,)

    @classmethod
    def of(cls, joint: JointParameters, cohort: Cohort) -> WorkingVisits:
        """Rescale a cohort."""
        (basis, origin), unit = joint.marker.mean, joint.marker.unit
        random = cohort.random @ joint.effects.coefficient_basis / unit
        return cls(random, cohort.fixed @ basis / unit, (cohort.marker - cohort.fixed @ origin) / unit)


@dataclass(frozen=True)
class Blueprint:
    """All that is frozen before sampling. It holds nothing of any one subject."""

    encoding: Encoding
    joint: JointParameters
    floor: Floor
    weakly_identified: bool = False  # whether only the spread of the subjects' variances tells b from the residuals

    @cached_property
    def labels(self) -> Labels:
        """What the parameters are named after."""
        encoding, covariates = self.encoding, self.encoding.effect_covariates
        marker = encoding.fixed.names, encoding.variance.names, self.joint.layout.names
        return Labels(*marker, covariates.names if covariates else (), encoding.outcome_levels)

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The rows of a summary."""
        return self.joint.parameters(self.labels)

    @property
    def names(self) -> list[str]:
        """Of the parameters."""
        return [each.name for each in self.parameters]

    @property
    def outcome_names(self) -> list[str]:
        """Of the outcome's coefficients, less a hidden intercept."""
        outcome = self.joint.outcome
        return [
            each.name for each in outcome.parameters(self.labels)[: outcome.columns - outcome.family.hides_intercept]
        ]

    def with_outcome(self, outcome: OutcomeParameters) -> Blueprint:
        """The same marker model with another outcome, or with `OutcomeParameters()` for none."""
        return replace(self, joint=replace(self.joint, outcome=outcome))

    def prior(self) -> Prior:
        """The user's priors, and the defaults for the rest."""
        return Prior.build(parse_priors(self.encoding.model.priors), self.joint, self.labels)

    def traits(self, cohort: Cohort) -> Traits:
        """What a cohort's covariates say of its subjects' effects."""
        return subject_traits(self.encoding, cohort, self.joint)

    def integrator(self, cohort: Cohort, statistics: SufficientStatistics | None = None) -> CollapsedIntegrator:
        """For any cohort, whose visits may have been reduced already."""
        joint, outcome, traits = self.joint, self.joint.outcome, self.traits(cohort)
        statistics = statistics or reduce_visits(*WorkingVisits.of(joint, cohort), cohort.counts)
        floor, floored = self.floor.under(statistics, float(joint.marker.unit))
        if not joint.layout.random_variance:  # one subject cannot pull a shared variance to zero
            floor, floored = 0 * floor, 0
        if "level" not in variables(self.encoding.model.outcome_terms):  # fewer kinds of kernel to compile
            traits = traits._replace(level_fixed=None, level_random=None)
        observations, keeps_rows = cohort.observations, joint.residuals.size or cohort.variance.shape[1] > 1
        subjects = Subjects(
            self._rows(cohort) if keeps_rows else statistics.triangles,
            cohort.counts.double(),
            floor,
            outcome.family.observe(observations.harmless()),
            observations.known.double(),
            outcome.standardise(cohort.covariates).T.contiguous(),
            traits,
        )
        return CollapsedIntegrator(
            CollapsedModel(joint, None if keeps_rows else statistics.within_basis), subjects, floored
        )

    def _rows(self, cohort: Cohort) -> Rows:
        residuals, time, working = (
            self.joint.residuals,
            str(self.encoding.model.time),
            WorkingVisits.of(self.joint, cohort),
        )
        variance = (
            (cohort.variance @ self.joint.marker.log_variance.basis)[:, 1:] if cohort.variance.shape[1] > 1 else None
        )
        gaps = visit_gaps(cohort, time) / residuals.gap if residuals.size else None
        slots = grid_slots(residuals, cohort.tables.visits[time]) if residuals.grid else None
        fixed, starts = torch.column_stack([working.fixed, working.marker]), cohort.counts.cumsum(0) - cohort.counts
        return Rows(working.random, fixed, variance, gaps if slots is None else None, slots, starts, cohort.counts)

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
            long = cohort.fixed, cohort.random, cohort.variance, time, cohort.marker
            visits, masks = zip(*(pad(rows, starts[block], cohort.counts[block]) for rows in long), strict=True)
            own = self.joint.outcome.standardise(cohort.covariates[block]), traits.select(block)
            yield PaddedCohort._make([masks[0], *visits, *own, cohort.observations.select(block)])
