"""The joint density of a subject's data and effects, at importance points that follow the parameters.

The effects are shift + C x, with x standard normal in the population. A Gaussian "site" stands in for the subject's
likelihood. With that normal it gives the points' mean and scale, whatever the population's parameters are.
Matrices, and vectors at each point, are as in `parameters.batched`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.integrand import LEAST_LOG_SELECTION
from jvtorch.integrals.points.lattice import scores
from jvtorch.integrals.points.markers import Effects, MarkerIntegrand
from jvtorch.integrals.points.model import PointCoefficients, PointsKind
from jvtorch.integrals.points.outcomes import OutcomeIntegrand
from jvtorch.integrals.points.subjects import Padded
from jvtorch.outcomes.base import log_sum
from jvtorch.parameters.algebra import total
from jvtorch.parameters.batched import identity_like, inverse_root, product


class Sites(NamedTuple):
    """log likelihood = pull' e - e' precision e / 2, roughly, for effects e less `PointIntegrand.origin`."""

    precision: Tensor  # (d, d, subjects)
    pull: Tensor  # (d, subjects)

    def select(self, index: Tensor) -> Sites:
        """Some of the subjects."""
        return Sites(self.precision[..., index], self.pull[..., index])


class PointIntegrand:
    """For a chunk of subjects and a batch of chains."""

    def __init__(self, kind: PointsKind, coefficients: PointCoefficients, subjects: Padded) -> None:
        self.kind, self.coefficients, self.subjects, self.dtype = kind, coefficients, subjects, subjects.shifts.dtype
        self.markers = list(map(MarkerIntegrand, kind.markers, coefficients.markers, subjects.markers, strict=True))
        self.factor, shift = coefficients.factor[..., None], subjects.traits.shift(coefficients.shift)
        self.shift: Tensor | float = 0.0 if shift is None else shift.transpose(0, 1)[:, :, None]
        if subjects.traits.doubt is not None:
            covariance = product(self.factor, self.factor.transpose(1, 2))[..., 0]
            covariance = subjects.traits.covariance(covariance, coefficients.shift).permute(2, 0, 1, 3)
            covariance = covariance + 1e-12 * identity_like(covariance)
            self.factor = product(covariance, inverse_root(covariance, 1e-12))
        self.factor = self.factor.to(self.dtype)

    def origin(self) -> Tensor:
        """Roughly where the subject's own visits put its effects, less `shift`. Sites move with it."""
        pairs = (zip(marker.kind.places, marker.origin(), strict=True) for marker in self.markers)
        rows = [each for _, each in sorted((pair for own in pairs for pair in own), key=lambda pair: pair[0])]
        return torch.stack(torch.broadcast_tensors(*rows, self.subjects.shifts[0])[:-1], 1) - self.shift

    def effects(self, standard: Tensor) -> Effects:
        """Those that vary, at values of x."""
        return list((product(self.factor, standard) + self.shift).unbind(1))

    def place(self, sites: Sites, points: Tensor, shifts: Tensor) -> tuple[Effects, Tensor]:
        """The effects at each point, and its log weight before the data: the population's density over its own."""
        standard, log_volume = scores(points, shifts)
        if self.kind.size == 0:
            return [], log_volume[None]
        precision, across = sites.precision[None], self.factor.transpose(1, 2)
        pull = product(across, sites.pull[:, None] + product(precision, self.origin()))
        gram = product(across, product(across, precision).transpose(1, 2))
        scale = inverse_root(gram + identity_like(gram), 1.0)
        x = product(scale, product(scale.transpose(1, 2), pull) + torch.stack(standard, 1))
        log_scale = (scale * identity_like(scale)).sum(2).log().sum(1, keepdim=True)
        return self.effects(x), log_volume + log_scale - 0.5 * x.square().sum(1)

    def log_marker(self, effects: Effects) -> Tensor:
        """log p(y | effects), less `log_constant`."""
        return total([marker.log_marker(marker.own(effects)) for marker in self.markers])

    def log_constant(self) -> Tensor | float:
        """See `MarkerIntegrand`."""
        return sum(marker.log_constant() for marker in self.markers)

    def outcomes(self, effects: Effects) -> OutcomeIntegrand:
        """At these points."""
        return OutcomeIntegrand(self.kind, self.coefficients.outcomes, self.subjects, self.markers, effects)

    def log_outcome(self, effects: Effects, at_entry: bool = False) -> tuple[Tensor, Tensor]:
        """See `OutcomeIntegrand.log_density`."""
        return self.outcomes(effects).log_density(at_entry or self.kind.until_entry)

    def log_selection(self) -> Tensor | float:
        """The log probability (chains, subjects) that a member of the population reaches each subject's entry."""
        if self.kind.entry is None:
            return 0.0
        x, log_volume = scores(self.kind.entry, self.subjects.shifts)
        log_weights = log_volume - 0.5 * total([each.square() for each in x])
        varying, constant = self.log_outcome(self.effects(torch.stack(x, 1)) if x else [], True)
        log_chance = log_sum(log_weights + varying, -2) - log_sum(log_weights, -2)
        return (log_chance.double() + constant).clamp(min=LEAST_LOG_SELECTION)

    def log_total(self, sites: Sites, points: Tensor, shifts: Tensor) -> Tensor:
        """The log of the sum over the points, which estimates their number times the likelihood: (chains, subjects)."""
        effects, log_weights = self.place(sites, points, shifts)
        varying, constant = self.log_outcome(effects)
        value = log_sum(log_weights + self.log_marker(effects) + varying, 1).double()
        return value + (constant + self.log_constant() - self.log_selection())
