"""The blocks of a model's parameters in their one order, and what follows from them for a subject."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import override

import torch
from torch import Tensor

from jvtorch.effects.covariance import EffectCovariance
from jvtorch.effects.layout import EffectLayout
from jvtorch.effects.traits import AnyTraits, AverageDesigns
from jvtorch.joint.ordered import Ordered
from jvtorch.markers.base import MarkerDistribution
from jvtorch.markers.between import BetweenVariance
from jvtorch.markers.coefficients import MarkerCoefficients
from jvtorch.markers.curves import RisingCurve
from jvtorch.markers.normal import NormalMarker
from jvtorch.markers.residuals import Residuals
from jvtorch.markers.visits import VisitDesigns
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Block, Population


@dataclass(frozen=True)
class JointParameters(Ordered):
    """Of one marker and at most one outcome."""

    marker: MarkerCoefficients
    effects: EffectCovariance[EffectLayout]
    residuals: Residuals
    twins: Tensor  # (q, p): picks each random term's population mean out of the marker's coefficients
    average: AverageDesigns
    outcome: OutcomeParameters = field(default_factory=OutcomeParameters)
    distribution: MarkerDistribution = field(default_factory=NormalMarker)
    curve: RisingCurve | None = None
    between: BetweenVariance | None = None
    variance_twins: Tensor | None = None  # (r, 1 + s): as `twins`, for the slopes in the log variance

    @cached_property
    @override
    def blocks(self) -> tuple[Block, ...]:
        own = [*[self.distribution] * bool(self.distribution.size), *filter(None, [self.curve, self.between])]
        return self.marker, *own, self.effects, self.residuals, self.outcome

    @property
    def layout(self) -> EffectLayout:
        """Of the subject effects."""
        return self.effects.layout

    @property
    @override
    def outcomes(self) -> tuple[OutcomeParameters, ...]:
        return (self.outcome,) * bool(self.outcome.columns)

    @property
    def markers(self) -> tuple[JointParameters, ...]:
        """As `CompositeParameters` has them."""
        return (self,)

    @property
    def places(self) -> tuple[tuple[int, ...], ...]:
        """See `JoinedLayout.places`."""
        return (tuple(range(self.layout.varying)),)

    def marker_populations(self, population: Population) -> tuple[Population, ...]:
        """Each marker's own fields."""
        return (population,)

    def outcome_populations(self, population: Population) -> tuple[Population, ...]:
        """Each outcome's own fields."""
        return (population,) * len(self.outcomes)

    def split_effects(self, effects: Tensor) -> tuple[Tensor, ...]:
        """Each marker's own."""
        return (effects,)

    @property
    def effect_rows(self) -> Tensor:
        """Where the effects that vary lie."""
        return torch.arange(self.layout.varying)

    def marginal(self, population: Population, index: int) -> Population:
        """One marker's, with the covariance of its own effects."""
        return population

    def slopes(self, population: Population) -> Tensor | None:
        """`Shifts.slopes` of the effects that vary, if any shift."""
        shifts, layout = self.marker.shifts, self.layout
        if not shifts.pairs:
            return None
        slopes = shifts.slopes(population.shift)
        return slopes if layout.varying == layout.size else slopes[:, : layout.varying]

    def centre(self, population: Population) -> Tensor:
        """The population mean of (b, u), with u at the cohort's average variance covariates: (chains, q + 1)."""
        others = [population.log_variance[:, :1] + self.marker.log_squared_unit]
        if self.variance_twins is not None:
            others.append(self.marker.log_variance(population.log_variance) @ self.variance_twins.T)
        if self.layout.inertia:
            others.insert(len(others) * self.layout.random_variance, population.residual)
        return torch.cat([self.marker.mean(population.mean) @ self.twins.T, *others], 1)

    def latent_centre(self, population: Population) -> Tensor:
        """With the average subject's `level`, (chains, q + 2)."""
        return torch.cat([self.centre(population), self.marker.mean(population.mean) @ self.average.fixed[:, None]], 1)

    def own_centre(self, population: Population, traits: AnyTraits) -> Tensor:
        """The mean of (b, u) for subjects with these covariates: (chains, subjects or 1, q + 1)."""
        centre, shift = (
            self.centre(population)[:, None],
            traits.shared.shift(self.marker.shifts.slopes(population.shift)),
        )
        return centre if shift is None else centre + shift.permute(1, 2, 0) @ self.effects.basis.T

    @cached_property
    def linear_twins(self) -> Tensor:
        """As `twins`, for b and level: (q + 1, p)."""
        return torch.cat([self.twins, self.average.fixed[None]])

    @cached_property
    def linear_basis(self) -> Tensor:
        """Takes working deviations of b to the average subject's b and level: (q + 1, q)."""
        basis = self.effects.coefficient_basis
        return torch.cat([basis, self.average.random[None] @ basis])

    @property
    def latent_basis(self) -> Tensor:
        """Takes working deviations of (b, u) to the average subject's latents: (q + 2, q + 1)."""
        basis = self.effects.basis
        return torch.cat([basis, self.average.random[None] @ basis[self.layout.coefficients]])

    def latents(self, population: Population, effects: Tensor, traits: AnyTraits) -> Tensor:
        """(b, u, level), from (b, u): (chains, ..., subjects, q + 1). A batch of one needs no axis of chains."""
        weights, mean, (traits,) = self.average.random, self.marker.mean(population.mean), traits.markers
        if (own := traits.own_weights(population.between)) is not None:
            weights = _aligned(weights + own.permute(1, 2, 0) @ self.effects.coefficient_basis.inverse(), effects)
        level = (mean @ self.average.fixed)[:, None] + traits.own_level(population.reached)
        deviations = (effects - _aligned(self.centre(population)[:, None], effects))[..., self.layout.coefficients]
        level = _aligned(level[..., None], effects) + (deviations * weights).sum(-1, keepdim=True)
        return torch.cat([effects.expand(*level.shape[:-1], -1), level], -1)

    def visit_moments(self, population: Population, effects: Tensor, designs: VisitDesigns) -> tuple[Tensor, Tensor]:
        """The marker's equation: its mean and scale (chains, ..., subjects, visits) at effects as for `latents`.

        The designs are (subjects, visits, columns).
        """
        layout, deviations = self.layout, (effects - _aligned(self.centre(population)[:, None], effects))[..., None, :]

        def predictor(design: Tensor, coefficients: Tensor) -> Tensor:
            return _aligned(torch.einsum("nvp,cp->cnv", design, coefficients), effects)

        own = (designs.random * deviations[..., layout.coefficients]).sum(-1)
        if self.between is not None:
            own = own * (predictor(designs.between, self.between.report(population)) / 2).exp()
        log_variance = predictor(designs.variance, self.marker.log_variance(population.log_variance))
        if layout.slopes:
            log_variance = log_variance + (designs.own_variance * deviations[..., layout.variance_slopes]).sum(-1)
        mean = predictor(designs.fixed, self.marker.mean(population.mean)) + own
        return mean, ((log_variance + deviations[..., layout.log_variance]) / 2).exp()

    def visit_correlation(self, population: Population, effects: Tensor, time: Tensor) -> Tensor | None:
        """Of the residuals at times (subjects, visits): (chains, ..., subjects, visits, visits), or None."""
        if self.layout.inertia:
            return self.residuals.own_correlation(effects[..., self.layout.further["inertia"]], time)
        if not self.residuals.size:
            return None
        return _aligned(self.residuals.correlation(self.residuals.report(population), time), effects)


def _aligned(values: Tensor, effects: Tensor) -> Tensor:
    """Values (chains, subjects or 1, k) with the leading axes of `effects`."""
    return values[0] if effects.dim() < 3 else values[(slice(None), *[None] * (effects.dim() - 3))]
