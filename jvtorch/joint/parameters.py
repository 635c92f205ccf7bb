"""The blocks of a model's parameters in their one order, and what follows from them for a subject."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from jvtorch.effects.covariance import EffectCovariance
from jvtorch.effects.layout import EffectLayout
from jvtorch.effects.traits import AverageDesigns, Traits
from jvtorch.markers.base import MarkerDistribution
from jvtorch.markers.between import BetweenVariance
from jvtorch.markers.coefficients import MarkerCoefficients
from jvtorch.markers.curves import RisingCurve
from jvtorch.markers.normal import NormalMarker
from jvtorch.markers.residuals import Residuals
from jvtorch.markers.visits import VisitDesigns
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Block, Fields, Labels, Parameter, Population
from jvtorch.runtime.tensors import HoldsTensors


@dataclass(frozen=True)
class JointParameters(HoldsTensors):
    """A position, a summary and the prior all go through `blocks` in turn."""

    marker: MarkerCoefficients
    effects: EffectCovariance
    residuals: Residuals
    twins: Tensor  # (q, p): picks each random term's population mean out of the marker's coefficients
    average: AverageDesigns
    outcome: OutcomeParameters = field(default_factory=OutcomeParameters)
    distribution: MarkerDistribution = field(default_factory=NormalMarker)
    curve: RisingCurve | None = None
    between: BetweenVariance | None = None
    variance_twins: Tensor | None = None  # (r, 1 + s): as `twins`, for the slopes in the log variance

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each may depend on those before it."""
        own = [*[self.distribution] * bool(self.distribution.size), *filter(None, [self.curve, self.between])]
        return self.marker, *own, self.effects, self.residuals, self.outcome

    @property
    def layout(self) -> EffectLayout:
        """Of the subject effects."""
        return self.effects.layout

    @cached_property
    def sizes(self) -> list[int]:
        """Of the blocks."""
        return [block.size for block in self.blocks]

    def split(self, values: Tensor) -> list[tuple[Block, Tensor]]:
        """Each block with its part of positions or of reported values, (..., dimension)."""
        return list(zip(self.blocks, values.split(self.sizes, -1), strict=True))

    def parameters(self, labels: Labels) -> list[Parameter]:
        """The rows of a summary."""
        return [each for block in self.blocks for each in block.parameters(labels)]

    def start(self) -> Tensor:
        """Where to start a search: the least-squares mean, middling spreads, and no effects on the outcome."""
        return torch.cat([block.start() for block in self.blocks])

    def constrain(self, position: Tensor) -> tuple[Population, Tensor]:
        """The population at positions (chains, dimension), and the log Jacobian (chains,) up to a constant."""
        found: Fields = {}
        jacobians = [block.constrain(free, found) for block, free in self.split(position)]
        first, *others = (each for each in jacobians if each is not None)
        return Population(**found), sum(others, first)

    def unconstrain(self, population: Population) -> Tensor:
        """Undo `constrain`."""
        return torch.cat([block.unconstrain(population._asdict()) for block in self.blocks], 1)

    def report(self, population: Population) -> Tensor:
        """The parameters in the user's units, (chains, dimension)."""
        return torch.cat([block.report(population) for block in self.blocks], 1)

    def restore(self, values: Tensor) -> Population:
        """Undo `report`."""
        parts = [block.restore(own) for block, own in self.split(values)]
        return Population(**{name: each for part in parts for name, each in part.items()})

    def centre(self, population: Population) -> Tensor:
        """The population mean of (b, u), with u at the cohort's average variance covariates: (chains, q + 1)."""
        others = [population.log_variance[:, :1] + self.marker.log_squared_unit]
        if self.variance_twins is not None:
            others.append(self.marker.log_variance(population.log_variance) @ self.variance_twins.T)
        if self.layout.inertia:
            others.insert(len(others) * self.layout.random_variance, population.residual)
        return torch.cat([self.marker.mean(population.mean) @ self.twins.T, *others], 1)

    def own_centre(self, population: Population, traits: Traits) -> Tensor:
        """The mean of (b, u) for subjects with these covariates: (chains, subjects or 1, q + 1)."""
        centre, shift = self.centre(population)[:, None], traits.shift(self.marker.shifts.slopes(population.shift))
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

    def latents(self, population: Population, effects: Tensor, traits: Traits) -> Tensor:
        """(b, u, level), from (b, u): (chains, ..., subjects, q + 1). A batch of one needs no axis of chains."""
        weights, mean = self.average.random, self.marker.mean(population.mean)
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
