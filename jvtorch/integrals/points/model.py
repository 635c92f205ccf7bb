"""A model and its subjects as the points take them, in working units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.layout import EffectLayout
from jvtorch.integrals.collapsed_model import Subjects, outcome_weights
from jvtorch.integrals.points.lattice import lattice, scramble, uniforms
from jvtorch.joint.parameters import JointParameters
from jvtorch.markers.base import MarkerDistribution
from jvtorch.markers.series import PaddedRows, Rows
from jvtorch.outcomes.base import Likelihood
from jvtorch.outcomes.predictor import Curves
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.tensors import map_tensors, to_device

RIDGE = 0.03  # of a subject's own least squares, whose terms have a mean square of one
PADDING_SHARE = 0.1  # of a chunk's greatest size: so much padding is worth another call


class PointsKind(NamedTuple):
    """What the integrand is like. Models of one kind share their compiled kernels."""

    layout: EffectLayout
    log_squared_unit: Tensor  # (): of the marker
    noise: type[MarkerDistribution]
    has_intervals: bool  # see `RisingCurve`
    basis: Tensor  # (q + 1, q + 1): see `EffectCovariance`
    likelihood: type[Likelihood] | None = None  # None integrates the marker alone
    curves: Curves | None = None
    directions: Tensor | None = None  # (names, q): gives the deviation of each of `Curves.bent`
    entry: Tensor | None = None  # under delayed entry, the lattice over the population

    def without_outcome(self) -> PointsKind:
        """The marker's kind."""
        return self._replace(likelihood=None, curves=None, directions=None, entry=None)


class PointCoefficients(NamedTuple):
    """The population's parameters as they act on the subjects, in float64. Each leads with an axis of chains."""

    reached: Tensor  # (p + 1,): see `Population`
    log_variance: Tensor  # (1 + s,)
    factor: Tensor  # (q + 1, q + 1): of the effects' covariance
    noise: Tensor  # see `MarkerDistribution.constants`
    slopes: Tensor | None  # (pieces,): of the `RisingCurve`
    between: Tensor | None  # (w,)
    residual: Tensor | None  # AR(1)'s free number (1,), or the correlation matrix
    shift: Tensor | None  # (q + 1, k): see `Shifts.slopes`
    outcome: Tensor | None  # (rows, k): see `Predictor.weights`
    bent: Tensor | None  # (names,): the population mean of each of `Curves.bent`
    ancillary: Tensor | None  # (a,)
    centre: Tensor | None  # (q + 1,): the population mean of the effects in the user's units, for u1, ... and inertia


class VisitTerms(NamedTuple):
    """What `Rows` lack: long (visits, ...), or padded (..., longest, subjects). See `VisitDesigns` and `Reading`."""

    own_variance: Tensor | None
    between: Tensor | None
    side: Tensor | None
    bend: Tensor | None
    extent: Tensor | None


class Padded(NamedTuple):
    """A chunk of subjects, as `PointIntegrand` takes them."""

    common: Subjects  # its floor is the least variance believed
    terms: VisitTerms
    projection: Tensor  # (q, longest, subjects): gives a subject's least-squares coefficients
    variance_projection: Tensor | None  # (1 + r, longest, subjects): the same for the log variance
    shifts: Tensor  # (d, 1, subjects): of the lattice, fixed by the subject's own data


class PointSubjects(NamedTuple):
    """What the points need of each subject."""

    common: Subjects  # with `Rows`
    terms: VisitTerms
    keys: Tensor  # (subjects,): a hash of the marker, which fixes the points of analyses
    numbers: Tensor  # (subjects,): places in the whole cohort

    @property
    def visits(self) -> Tensor:
        """(subjects,)."""
        return self.common.visits

    @property
    def rows(self) -> Rows:
        """The visits."""
        assert isinstance(self.common.series, Rows)
        return self.common.series

    def select(self, index: Tensor | slice) -> PointSubjects:
        """Some of the subjects."""
        return PointSubjects(self.common.select(index), self.terms, self.keys[index], self.numbers[index])

    def compact(self) -> PointSubjects:
        """Without the rows of subjects that were not selected."""
        kept = self.rows.kept()[0]
        return self._replace(common=self.common.compact(), terms=map_tensors(lambda each: each[kept], self.terms))

    def shifts(self, dimensions: int, salts: Tensor) -> Tensor:
        """Independent shifts (dimensions, salts, subjects) that depend on no other subject."""
        return uniforms(self.keys + scramble(salts)[:, None], dimensions)

    def ready(self, dimensions: int, dtype: torch.dtype = torch.float64, device: torch.device | None = None) -> Padded:
        """For so many effects that vary."""
        common, terms = self.common.ready(), map_tensors(self.rows.gather, self.terms)
        rows = common.series
        assert isinstance(rows, PaddedRows)
        of_variance = torch.cat([rows.mask[None], *([] if terms.own_variance is None else [terms.own_variance])])
        projections = _projection(rows.random), None if rows.variance is None else _projection(of_variance)
        padded = Padded(common, terms, *projections, self.shifts(dimensions, torch.zeros(1, dtype=torch.long)))
        return to_device(map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, padded), device)

    def chunks(self, entries: int) -> Iterator[Tensor]:
        """Subjects of like length, with up to so many padded visits."""
        counts, order = self.visits.clamp(min=1).sort(stable=True)
        start = 0
        while start < len(order):
            lengths = counts[start : start + entries].numpy()
            padded = lengths * np.arange(1, len(lengths) + 1)
            size = max(1, int(((padded <= entries) & (padded - lengths.cumsum() <= PADDING_SHARE * entries)).sum()))
            yield order[start : start + size]
            start += size


def _projection(design: Tensor) -> Tensor:
    rows = design.permute(2, 0, 1)
    return torch.linalg.solve(rows @ rows.mT + RIDGE * torch.eye(len(design)), rows).permute(1, 2, 0).contiguous()


class PointsModel(NamedTuple):
    """A model as the points take it."""

    joint: JointParameters

    def kind(self, entry_points: int, dtype: torch.dtype) -> PointsKind:
        """With so many points over the population, if entry is delayed."""
        joint, predictor, family = self.joint, self.joint.outcome.predictor, self.joint.outcome.family
        layout, has_intervals = joint.layout._replace(correlate="all"), bool(joint.curve and joint.curve.has_intervals)
        kind = PointsKind(
            layout, joint.marker.log_squared_unit, type(joint.distribution), has_intervals, joint.effects.basis
        )
        if predictor is None:
            return kind
        directions = predictor.directions @ joint.linear_basis if predictor.curves.bent else None
        entry = lattice(entry_points, layout.varying).to(dtype) if family.truncated else None
        return kind._replace(likelihood=family.likelihood, curves=predictor.curves, directions=directions, entry=entry)

    def coefficients(self, population: Population) -> PointCoefficients:
        """Arrange a batch of population parameters for the integrand."""
        joint, residuals = self.joint, self.joint.residuals
        return PointCoefficients(
            population.reached,
            population.log_variance,
            population.scale_tril,
            joint.distribution.constants(population),
            joint.curve.slopes(population) if joint.curve else None,
            population.between,
            population.residual if residuals.kind == "ar1" else residuals.working(population.residual),
            *outcome_weights(joint, population),
            joint.centre(population) if joint.layout.further else None,
        )
