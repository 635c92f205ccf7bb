"""A model as the points take it, in working units."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.effects.joined import Course
from jvtorch.effects.layout import EffectLayout, Latent
from jvtorch.integrals.points.lattice import lattice
from jvtorch.joint.composite import CompositeParameters, Joint
from jvtorch.joint.parameters import JointParameters
from jvtorch.markers.base import MarkerDistribution
from jvtorch.outcomes.base import Likelihood
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.outcomes.predictor import Curves
from jvtorch.outcomes.survival.moving import MovingHazard
from jvtorch.parameters.blocks import Population


class MarkerKind(NamedTuple):
    """What a marker's density is like."""

    layout: EffectLayout
    places: tuple[int, ...]  # of its varying effects, in the covariance
    log_squared_unit: Tensor  # ()
    noise: type[MarkerDistribution]
    has_intervals: bool  # see `RisingCurve`
    basis: Tensor  # (q + 2, q + 1): see `JointParameters.latent_basis`


class OutcomeKind(NamedTuple):
    """What an outcome's is like."""

    likelihood: type[Likelihood] | None  # None for a hazard that is integrated over nodes
    curves: Curves
    read: tuple[tuple[str, Latent], ...]  # the names in the curves
    truncated: bool


class PointsKind(NamedTuple):
    """What the integrand is like. Models of one kind share their compiled kernels."""

    markers: tuple[MarkerKind, ...]
    outcomes: tuple[OutcomeKind, ...] = ()  # none integrates the markers alone
    competing: tuple[tuple[int, ...], ...] = ()  # the outcomes of each `FollowUp`
    courses: tuple[Course, ...] = ()
    entry: Tensor | None = None  # under delayed entry, the lattice over the population
    until_entry: bool = False  # whether all that is known of the outcomes is that subjects reached their entry

    @property
    def size(self) -> int:
        """The number of effects that vary, d."""
        return sum(len(each.places) for each in self.markers)

    def without_outcome(self) -> PointsKind:
        """The markers' kind."""
        return PointsKind(self.markers)


class MarkerWeights(NamedTuple):
    """The population's parameters as they act on a marker, in float64. Each leads with an axis of chains."""

    reached: Tensor  # (p + 1,): see `Population`
    log_variance: Tensor  # (1 + s,)
    noise: Tensor  # see `MarkerDistribution.constants`
    slopes: Tensor | None  # (pieces,): of the `RisingCurve`
    between: Tensor | None  # (w,)
    residual: Tensor | None  # AR(1)'s free number (1,), or the correlation matrix
    centre: Tensor | None  # (q + 2,): the latents' mean in the user's units, if a curve reads any but the variance


class OutcomeWeights(NamedTuple):
    """The same for an outcome."""

    rows: Tensor  # (rows, k): see `Predictor.weights`
    ancillary: Tensor | None  # (a,), or `MovingHazard.weights`


class PointCoefficients(NamedTuple):
    """The same for the whole model."""

    factor: Tensor  # (d, d): of the effects' covariance
    shift: Tensor | None  # (d, k): see `Shifts.slopes`
    markers: tuple[MarkerWeights, ...]
    outcomes: tuple[OutcomeWeights, ...]


class PointsModel(NamedTuple):
    """A model as the points take it."""

    joint: Joint
    competing: tuple[tuple[int, ...], ...] = ()

    def kind(self, entry_points: int, dtype: torch.dtype) -> PointsKind:
        """With so many points over the population, if entry is delayed."""
        joint = self.joint
        return PointsKind(
            tuple(map(_marker_kind, joint.markers, joint.places, strict=True)),
            tuple(map(_outcome_kind, joint.outcomes)),
            self.competing,
            tuple(joint.layout.courses) if isinstance(joint, CompositeParameters) else (),
            lattice(entry_points, joint.layout.varying).to(dtype) if joint.truncated else None,
        )

    def coefficients(self, population: Population) -> PointCoefficients:
        """Arrange a batch of population parameters for the integrand."""
        joint, size, markers, start = self.joint, self.joint.layout.varying, [], 0
        read = {latent.place for each in joint.outcomes for _, latent in _outcome_kind(each).read}
        for marker, own in zip(joint.markers, joint.marker_populations(population), strict=True):
            places = set(range(start, start + marker.layout.size + 1)) - {start + marker.layout.log_variance}
            markers.append(_marker_weights(marker, own, not read.isdisjoint(places)))
            start += marker.layout.size + 1
        pairs = zip(joint.outcomes, joint.outcome_populations(population), strict=True)
        outcomes = tuple(self._outcome_weights(*pair) for pair in pairs)
        factor = population.scale_tril if size == joint.layout.size else population.scale_tril[:, :size, :size]
        return PointCoefficients(factor, joint.slopes(population), tuple(markers), outcomes)

    def _outcome_weights(self, outcome: OutcomeParameters, population: Population) -> OutcomeWeights:
        joint, family, centre, basis = self.joint, outcome.family, population.mean, outcome.basis[:0, :0]
        if isinstance(joint, JointParameters):
            centre, basis = joint.marker.mean(population.mean) @ joint.linear_twins.T, joint.linear_basis
        assert outcome.predictor is not None
        rows = outcome.predictor.weights(population.outcome @ outcome.basis.T, centre, basis)
        if isinstance(family, MovingHazard):
            return OutcomeWeights(rows, family.weights(population.ancillary))
        return OutcomeWeights(rows, population.ancillary if family.ancillaries else None)


def _marker_kind(marker: JointParameters, places: tuple[int, ...]) -> MarkerKind:
    layout, has_intervals = marker.layout._replace(correlate="all"), bool(marker.curve and marker.curve.has_intervals)
    unit, noise = marker.marker.log_squared_unit, type(marker.distribution)
    return MarkerKind(layout, places, unit, noise, has_intervals, marker.latent_basis)


def _outcome_kind(outcome: OutcomeParameters) -> OutcomeKind:
    predictor, family = outcome.predictor, outcome.family
    assert predictor is not None
    likelihood = None if isinstance(family, MovingHazard) else family.likelihood
    return OutcomeKind(likelihood, predictor.curves, outcome.read, family.truncated)


def _marker_weights(marker: JointParameters, population: Population, with_centre: bool) -> MarkerWeights:
    residuals = marker.residuals
    return MarkerWeights(
        population.reached,
        population.log_variance,
        marker.distribution.constants(population),
        marker.curve.slopes(population) if marker.curve else None,
        population.between,
        population.residual if residuals.kind == "ar1" else residuals.working(population.residual),
        marker.latent_centre(population) if with_centre else None,
    )
