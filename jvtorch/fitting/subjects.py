"""A cohort in working units, as each integrator takes it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import AnyCohort
from jvtorch.effects.traits import Traits
from jvtorch.fitting.covariance_design import grid_slots, visit_gaps
from jvtorch.formulas.specification import Specification
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.collapsed_model import CollapsedModel, Subjects
from jvtorch.integrals.points.integrator import PointsIntegrator
from jvtorch.integrals.points.lattice import scramble
from jvtorch.integrals.points.model import PointsModel
from jvtorch.integrals.points.subjects import MarkerSubjects, OutcomeSubjects, PointSubjects, Span, VisitTerms
from jvtorch.joint.composite import Joint
from jvtorch.joint.parameters import JointParameters
from jvtorch.markers.reduction import Floor, SufficientStatistics
from jvtorch.markers.series import Rows
from jvtorch.markers.visits import Instrument
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.outcomes.survival.causes import FollowUp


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


def collapsed_integrator(
    joint: JointParameters,
    model: Specification,
    cohort: Cohort,
    traits: Traits,
    statistics: SufficientStatistics,
    floor: Floor,
) -> CollapsedIntegrator:
    """For a normal marker."""
    least, floored = floor.under(statistics, float(joint.marker.unit))
    if not joint.layout.random_variance:  # one subject cannot pull a shared variance to zero
        least, floored = 0 * least, 0
    keeps_rows = joint.residuals.size or cohort.variance.shape[1] > 1
    series = _rows(joint, model, cohort) if keeps_rows else statistics.triangles
    subjects = Subjects(series, cohort.counts.double(), least, *_outcome(joint.outcome, cohort), traits)
    return CollapsedIntegrator(
        CollapsedModel(joint, None if keeps_rows else statistics.within_basis), subjects, (floored,)
    )


class PointMarker(NamedTuple):
    """One marker, as the points take it."""

    subjects: MarkerSubjects
    keys: Tensor  # (subjects,): a hash of each one's values
    floored: int


def points_integrator(
    joint: Joint,
    cohort: AnyCohort,
    markers: Sequence[PointMarker],
    traits: Traits,
    hazards: dict[tuple[int, ...], FollowUp[Span]],
) -> PointsIntegrator:
    """For any model. `hazards` are those that are integrated over nodes, by the places of the causes."""
    subjects, keys, floored = zip(*markers, strict=True)
    outcomes = tuple(map(_outcome, joint.outcomes, cohort.outcomes, strict=False))  # a pilot has none
    key = reduce(lambda earlier, own: scramble(earlier) + own, keys)
    everyone = PointSubjects(subjects, outcomes, tuple(hazards.values()), traits.shared, key, torch.arange(len(key)))
    return PointsIntegrator(PointsModel(joint, tuple(hazards)), everyone, floored)


def point_marker(
    joint: JointParameters,
    model: Specification,
    cohort: Cohort,
    traits: Traits,
    statistics: SufficientStatistics,
    floor: Floor,
) -> PointMarker:
    """For any marker."""
    unit, layout = joint.marker.unit, joint.layout
    reading, has_intervals = (
        Instrument(joint.curve, cohort.limits, floor.rounding).read(cohort.marker),
        model.distribution == "ordinal",
    )
    has_exact_value = torch.ones_like(cohort.marker) if reading.side is None else (reading.side == 0).double()
    has_exact_value = cohort.marker.new_zeros(len(cohort.counts)).index_add(0, cohort.owner, has_exact_value) > 0
    statistics = statistics._replace(
        is_exact=statistics.is_exact & has_exact_value, freedom=statistics.freedom * has_exact_value
    )
    least, floored = floor.variances(statistics, float(unit)), floor.under(statistics, float(unit))[1]
    if has_intervals or not (layout.random_variance or joint.distribution.size):  # the likelihood is bounded anyway
        least, floored = 0 * least, 0
    slopes = joint.effects.basis[layout.variance_slopes, layout.variance_slopes]
    terms = VisitTerms(
        cohort.own_variance @ slopes if layout.slopes else None,
        cohort.between @ joint.between.basis if joint.between else None,
        reading.side,
        None if reading.bend is None else reading.bend / unit,
        None if reading.extent is None else reading.extent / (unit if has_intervals else 1),
    )
    keys = cohort.counts.index_add(0, cohort.owner, scramble((cohort.marker + 0.0).view(torch.int64)))
    keeps_rows = model.beyond_normal or joint.residuals.size or cohort.variance.shape[1] > 1
    rows = _rows(joint, model, replace(cohort, marker=reading.plain)) if keeps_rows else _reduced_rows(statistics)
    return PointMarker(MarkerSubjects(rows, terms, cohort.counts.double(), least, traits.of_level), keys, floored)


def _outcome(outcome: OutcomeParameters, cohort: Cohort) -> OutcomeSubjects:
    seen, covariates = cohort.observations, outcome.standardise(cohort.covariates).T.contiguous()
    return OutcomeSubjects(outcome.family.observe(seen.harmless()), seen.known.double(), covariates)


def _reduced_rows(statistics: SufficientStatistics) -> Rows:
    """A few rows with the likelihood of all a subject's visits, once each counts for its share of them."""
    (random, reached, leftover), visits = statistics.triangles, statistics.counts
    leftover = torch.cat([statistics.within_basis @ leftover[:-1].flatten(1), leftover[-1].view(1, -1)])
    fixed = torch.cat([reached, leftover.view(len(reached), -1, len(visits))], 1).permute(2, 1, 0)
    size = fixed.shape[1]
    random, scale = (
        pad(random.permute(2, 0, 1), (0, 0, 0, size - len(random))),
        (size / visits.clamp(min=1).double()) ** 0.5,
    )
    random, fixed = ((each * scale[:, None, None]).flatten(0, 1) for each in (random, fixed))
    return Rows(random, fixed, None, None, None, size * torch.arange(len(visits)), size * (visits > 0))


def _rows(joint: JointParameters, model: Specification, cohort: Cohort) -> Rows:
    residuals, time, working = joint.residuals, str(model.time), WorkingVisits.of(joint, cohort)
    variance = (cohort.variance @ joint.marker.log_variance.basis)[:, 1:] if cohort.variance.shape[1] > 1 else None
    gaps = visit_gaps(cohort, time) / residuals.gap if residuals.size else None
    slots = grid_slots(residuals, cohort.tables.visits[time]) if residuals.grid else None
    fixed, starts = torch.column_stack([working.fixed, working.marker]), cohort.counts.cumsum(0) - cohort.counts
    return Rows(working.random, fixed, variance, gaps if slots is None else None, slots, starts, cohort.counts)
