"""The posterior by points: exact for HMC, which renews them, and checked for SVI and ML, which keep them fixed."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, override

import torch
from torch import Tensor

from jvtorch.density.posterior import Density, Posterior
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.points.checked import PointsLikelihood
from jvtorch.integrals.points.integrator import PointsIntegrator
from jvtorch.joint.prior import Prior
from jvtorch.parameters.blocks import Population

FIRST_RENEWED, MANY_EFFECTS, MOST_RENEWED = 4, 5, 64  # points; from so many effects on, twice as many at first
MANY_FIXED, MOST_FIXED, MOST_ENTRY = 256, 1024, 4096  # from the first, points double only where the check fails
FEW_PARAMETERS = 12  # with more, an error in the curvature is spread over more directions
LEAST_REFERENCE, MOST_REFERENCE, REFERENCE_FACTOR = 256, 16_384, 4  # points; and at least so many times the fixed ones
SHARE = 0.7  # of the tolerance, for each part of the error, so that the next check passes too
CHECKED_DRAWS = 6
LEAST_SAMPLED, SAMPLED_SHARE = 4, 1 / 16  # of the minibatches
SITES_KEPT_FROM, SITES_REACH = 16_384, 0.15  # subjects; and in any coordinate
MOST_NOISE = 0.6  # the variance that renewal adds to any gradient, in the sampler's standard coordinates
STALE_RENEWALS, MOST_STALE = 15, 0.002  # the share of subjects whose points may be so old


@dataclass
class PointsState:
    """All that remakes the points. The sites themselves describe single subjects, so they are learned again."""

    seed: int = 0
    is_pinned: bool = False  # whether the user chose the number of renewed points
    anchors: list[Tensor] = field(default_factory=list)  # the positions at which the sites were learned, in turn
    tilt: Tensor | None = None  # (dimension,): what the fixed points' gradient lacks at the last of them
    reference: int = LEAST_REFERENCE  # the points that measure that
    slope_error: float = 0.0  # and its own error, in posterior SDs
    renewals: int = 0
    counters: Tensor | None = None  # (chains, subjects): see `PointsCohort`; brought up to date by `snapshot`


class PointsPosterior(Density):
    """See `inference.target.Renewing`. `settings` are those of `CheckedLikelihood`."""

    likelihood: PointsLikelihood

    def __init__(
        self, integrator: PointsIntegrator, prior: Prior | None, device: torch.device, **settings: Any
    ) -> None:
        super().__init__(PointsLikelihood(integrator, device, prior is None, **settings), prior, device)
        self.state = PointsState()
        self._chains: Tensor | None = None  # whose renewed points a batch of positions takes
        self._learned_at: Tensor | None = None

    def _population(self, position: Tensor) -> Population:
        return self.joint.constrain(position.detach())[0]

    def _use(self, **changes: int) -> None:
        self.likelihood.use_rule(self.likelihood.rule._replace(**changes))  # type: ignore[arg-type]
        self._record_afresh()

    @override
    def log_likelihood(self, position: Tensor, population: Population, batch: int | None) -> Tensor:
        value, tilt = self.likelihood(population, batch, self._chains), self.state.tilt
        return value if tilt is None else value + self._tilted(position, tilt) / (1 if batch is None else self.batches)

    def _tilted(self, position: Tensor, tilt: Tensor) -> Tensor:
        """The correction levels off, or it would rise without end along a flat direction."""
        return (position - self.state.anchors[-1]).tanh() @ tilt

    @override
    def kernel_results(self, coefficients: Any) -> Sequence[Tensor]:
        assert self.state.tilt is None
        return self.likelihood.chunks.with_gradients(coefficients, None, self.likelihood.rule.nodes, 0, self._chains)

    def centre_on(self, position: Tensor) -> None:
        """Learn the sites at a position (dimension,). A large cohort's are kept if they were learned nearby."""
        self.state.anchors.append(position := position.detach().clone())
        self.state.tilt = None
        self._record_afresh()
        last = self._learned_at if self.size >= SITES_KEPT_FROM else None
        if last is None or (position - last).abs().max() > SITES_REACH:
            self._learned_at = position
            self.likelihood.chunks.learn_sites(self.likelihood.model.coefficients(self._population(position[None])))

    @property
    def _sample(self) -> slice | None:
        """The minibatches that the checks of a large cohort take."""
        sampled = max(LEAST_SAMPLED, math.ceil(self.batches * SAMPLED_SHARE))
        return slice(sampled) if sampled < self.batches else None

    @property
    def _scale(self) -> float:
        """From the `_sample` to the cohort."""
        return self.batches / self._sample.stop if self._sample else 1

    @torch.enable_grad()
    def _slope(self, count: int, batches: slice | None, salt: int = 0) -> Tensor:
        """The log likelihood's gradient at the last anchor."""
        position = self.state.anchors[-1][None].clone().requires_grad_()
        value = self.likelihood(self.joint.constrain(position)[0], batches, count=count, salt=salt)
        return torch.autograd.grad(value.sum(), position)[0][0].nan_to_num(0, 0, 0)

    def _tilt(self, batches: slice | None) -> Tensor:
        return self._slope(self.state.reference, batches) - self._slope(self.likelihood.rule.nodes, batches)

    def _true_slope(self, position: Tensor, tolerance: float) -> Tensor:
        """The sample's `_slope` by so many points that an independent set agrees, over the spread of these draws."""
        while True:
            first, second = (self._slope(self.state.reference, self._sample, salt) for salt in (0, 1))
            self.state.slope_error = float((position @ (first - second)).std()) * math.sqrt(self._scale / 2)
            if self.state.slope_error <= tolerance or self.state.reference >= MOST_REFERENCE:
                return first
            self.state.reference *= 2

    @override
    @torch.no_grad()
    def refine(self, position: Tensor, margin: float = 1.0) -> bool:
        """A few fixed points err mostly by a slope, which many points measure once. What is left must pass a check."""
        likelihood, few = self.likelihood, position[:: max(1, len(position) // CHECKED_DRAWS)].detach()
        population, tolerance = self._population(few), likelihood.rule.tolerance * margin**0.25
        changed, sample = self._refine_entry(population), self._sample
        if self._chains is not None:
            return changed

        def reference() -> Tensor:
            return likelihood.value(population, self.state.reference, 0, likelihood.rule.fineness, sample)

        def is_settled(exact: Tensor, tilt: Tensor, share: float = 1.0) -> bool:
            curved = float((likelihood(population, sample) + self._tilted(few, tilt) - exact).std()) * self._scale
            curved /= max(1, self.dimension / FEW_PARAMETERS) ** 0.5
            likelihood.error = math.hypot(curved, self.state.slope_error)
            passes = math.hypot(curved / share, self.state.slope_error) <= tolerance
            return passes or likelihood.rule.nodes >= MOST_FIXED

        if self.state.tilt is not None and is_settled(reference(), self._tilt(sample) if sample else self.state.tilt):
            return changed
        self.centre_on(position.mean(0))
        slope, exact = self._true_slope(position, SHARE * tolerance), reference()
        while True:
            tilt = slope - self._slope(likelihood.rule.nodes, sample)
            if is_settled(exact, tilt, SHARE if likelihood.rule.nodes < MANY_FIXED else 1):
                self.state.tilt = self._tilt(None) if sample else tilt
                return True
            self._use(nodes=2 * likelihood.rule.nodes)
            if REFERENCE_FACTOR * likelihood.rule.nodes > self.state.reference:
                self.state.reference *= 2
                slope, exact = self._true_slope(position, SHARE * tolerance), reference()

    def _refine_entry(self, population: Population) -> bool:
        """The chance of reaching one's entry divides the likelihood, so no renewal could make it exact."""
        likelihood, start = self.likelihood, self.likelihood.rule.fineness
        likelihood.error = 0.0
        while self.joint.truncated:
            count = likelihood.rule.fineness
            coarse, fine = (likelihood.value(population, 2, 1, each) for each in (count, 4 * count))
            likelihood.error = float((coarse - fine).std())
            if likelihood.error <= likelihood.rule.tolerance / 2 or count >= MOST_ENTRY:
                break
            self._use(fineness=2 * count)
        return likelihood.rule.fineness != start

    def renew(self, position: Tensor) -> None:
        """See `Renewing`."""
        if self._chains is None:
            if not self.state.is_pinned:
                self._use(nodes=FIRST_RENEWED * (1 + (self.joint.layout.varying >= MANY_EFFECTS)))
            self._start_renewing(torch.zeros(len(position), self.size, dtype=torch.int32))
        self.state.renewals += 1
        if self.surround is None:
            coefficients = self.likelihood.model.coefficients(self._population(position))
        else:
            coefficients = self.surround.coefficients(position)
        self.likelihood.chunks.renew(coefficients, self.state.renewals)

    def _start_renewing(self, counters: Tensor) -> None:
        self.likelihood.chunks.start_renewing(counters, self.state.seed)
        self._chains, self.state.tilt = torch.arange(len(counters), device=self.device), None
        self._record_afresh()

    def of_chains(self, chains: Tensor) -> PointsPosterior:
        """See `Renewing`."""
        view = copy.copy(self)
        view._chains, view._replayed = chains, None
        return view

    def adapt(self, position: Tensor, noise: Tensor) -> None:
        """See `Renewing`."""
        counters, nodes = self.snapshot().counters, self.likelihood.rule.nodes
        assert counters is not None
        is_stale = (counters < self.state.renewals - STALE_RENEWALS).double().mean() > MOST_STALE
        if (is_stale or noise.max() > MOST_NOISE) and nodes < MOST_RENEWED and not self.state.is_pinned:
            self._use(nodes=2 * nodes)
        self.centre_on(position.mean(0))

    def snapshot(self) -> PointsState:
        """The state, for a checkpoint."""
        if self._chains is not None:
            (self.state.counters,) = self.likelihood.chunks.counters(len(self._chains), self.size)
        return self.state

    def restore(self, saved: PointsState) -> None:
        """Go on from a `snapshot`."""
        for anchor in saved.anchors:
            self.centre_on(anchor.to(self.device))
        tilt = None if saved.tilt is None else saved.tilt.to(self.device)
        self.state = replace(saved, anchors=self.state.anchors, tilt=tilt)
        if saved.counters is not None:
            self._start_renewing(saved.counters)


def posterior_of(
    integrator: CollapsedIntegrator | PointsIntegrator, prior: Prior | None, device: torch.device, **settings: Any
) -> Density:
    """The one that goes with an integrator."""
    if isinstance(integrator, PointsIntegrator):
        return PointsPosterior(integrator, prior, device, **settings)
    return Posterior(integrator, prior, device, **settings)
