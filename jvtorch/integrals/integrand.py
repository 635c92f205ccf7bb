"""Integrate each subject's effects out of the joint density.

Given u, the log variance, the marker is Gaussian in the coefficients b. With b | u ~ Normal(beta + kappa (u - mu), S),
s = exp(u), and c the gradient of g in b:

    e = e0 - R kappa (u - mu)      M = s I + R S R'      h = R S c
    log p(y | u) = -(n log 2 pi + (n - q) u + SSE / s + log det M + e' M^-1 e) / 2
    g | y, u ~ Normal(g(beta + kappa (u - mu)) + h' M^-1 e,  c' S c - h' M^-1 h)

Here beta and mu are the subject's own, shifted by its covariates. So only u needs quadrature, and those directions
of b, if any, along which g is not linear.

Tensors here end in the axes (chains, nodes, subjects), with 1 on any that they do not vary along. Vectors
and matrices over the random terms put their own axes first.
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.collapsed_model import Coefficients, IntegrandKind, Subjects
from jvtorch.markers.normal import LOG_TWO_PI
from jvtorch.markers.series import Evidence, Rows
from jvtorch.outcomes.base import Likelihood, log_sum
from jvtorch.outcomes.predictor import covariate_rows
from jvtorch.parameters.algebra import Conditional, ShiftedSystem, dot

# Rarer survivors lie beyond the nodes, and dividing by a chance that is too small would make false modes.
LEAST_LOG_SELECTION = math.log(1e-4)


class Node(NamedTuple):
    """The marker's algebra at given values of u."""

    deviation: Tensor  # u - mu
    log_variance: Tensor  # u
    variance: Tensor  # s
    system: ShiftedSystem  # M
    swept: list[Tensor]  # e, swept by M


class Moments(NamedTuple):
    """The distribution of g given the marker and u: a normal, or a mixture of normals along a leading axis."""

    mean: Tensor  # several linear predictors are stacked in front
    variance: Tensor | None
    log_weights: Tensor | None = None  # of the mixture

    def log_average(self, log_values: Tensor) -> Tensor:
        """Average over the mixture, on the log scale."""
        return log_values if self.log_weights is None else log_sum(log_values + self.log_weights, 0)

    def log_expected(self, likelihood: Likelihood) -> Tensor:
        """log p(w | y, u) at each point of the mixture, less the likelihood's constant."""
        if self.variance is None:
            return likelihood.log_density(self.mean)
        return likelihood.log_expected(self.mean, self.variance)


class Integrand:
    """The joint density of each subject's data and u, as a function of u - mu, for a batch of chains."""

    spread: tuple[Tensor, ...]  # the rows of R S
    drift: tuple[Tensor, ...]  # R kappa, or nothing if u is independent of b

    def __init__(self, kind: IntegrandKind, coefficients: Coefficients, subjects: Subjects) -> None:
        self.kind, self.coefficients, self.subjects = kind, coefficients, subjects
        self.dtype = subjects.visits.dtype
        traits, b, u = subjects.traits, kind.layout.coefficients, kind.layout.log_variance
        covariance = traits.covariance(coefficients.covariance, coefficients.shift)
        kappa = covariance[b, u] / covariance[u, u]
        conditional = covariance[b, b] - kappa[:, None] * covariance[u, b]
        # A covariate that is missing moves b and u together.
        self.coupled = kind.layout.correlated > 0 or (
            traits.doubt is not None and kind.layout.varying > max(1, len(kappa))
        )

        self.mu = self._per_chain(coefficients.log_variance)
        self.precision, self.conditional, self.kappa = (  # the second is S
            each.to(self.dtype).unsqueeze(-2) for each in (1 / covariance[u, u], conditional, kappa)
        )
        self.spread_of_u = covariance[u, u]  # in float64
        shift = traits.shift(coefficients.shift)
        self.shift = None if shift is None else shift.unsqueeze(-2)  # of (b, u), from the population's mean
        if self.shift is not None:
            self.mu = self.mu + self.shift[u]

        assert not isinstance(subjects.series, Rows)
        if subjects.series is None:
            self.marker = Evidence(self.mu.new_zeros(0, len(self.kappa), 1, 1, 1), (), subjects.floor[None])
            self.spread, self.gram, self.drift = (), [], ()
        else:
            self.marker = subjects.series.at(coefficients.weights)
            random = self.marker.random
            spread = (random[:, :, None] * self.conditional).sum(1)
            self.spread = spread.unbind()
            self.gram = [row.unbind()[: index + 1] for index, row in enumerate((spread[:, None] * random).sum(2))]
            self.drift = (random * self.kappa).sum(1).unbind() if self.coupled else ()
        self.residual = self.marker.residual  # e0
        if self.shift is not None and self.residual:
            explained = (self.marker.random * self.shift[b]).sum(1)
            self.residual = tuple(own - each for own, each in zip(self.residual, explained, strict=True))
        self.squares = self.marker.squares.clamp(min=subjects.floor * self.marker.floor_gain)[:, None]
        self.likelihood = None if kind.likelihood is None else self.likelihood_of(subjects.outcome)

    def _per_chain(self, values: Tensor) -> Tensor:
        return values.to(self.dtype)[..., None, None]

    def likelihood_of(self, observed: Tensor) -> Likelihood:
        """The likelihood of any outcomes, as `Family.observe` gives them."""
        assert self.kind.likelihood is not None
        return self.kind.likelihood(observed.to(self.dtype), self.coefficients.ancillary, self.kind.inner)

    def node(self, deviation: Tensor) -> Node:
        """Factor M at u = mu + deviation."""
        if self.kind.layout.random_variance:
            # Gradients hold u itself fixed, which spares them every function of the variance.
            log_variance = self.mu.detach() + deviation
            deviation = deviation - (self.mu - self.mu.detach())
        else:
            log_variance = self.mu + deviation
        variance = log_variance.exp()
        residual = list(self.residual)
        for index, drift in enumerate(self.drift):
            residual[index] = residual[index] - drift * deviation
        system = ShiftedSystem(self.gram, variance)
        return Node(deviation, log_variance, variance, system, system.sweep(residual))

    def log_marker(self, node: Node) -> Tensor:
        """log p(y, u), less `log_constant`."""
        distance = dot(node.system.weigh(node.swept), node.swept) + self.squares / node.variance
        prior_and_scale = self.precision * node.deviation.square() + self.subjects.visits * node.log_variance
        return 0.5 * (node.system.log_shrinkage(node.variance) - distance - prior_and_scale)

    def log_constant(self) -> Tensor:
        """The part of log p(y, u) that is free of u, for the marker in the user's units: (chains, subjects)."""
        per_visit = LOG_TWO_PI + self.kind.log_squared_unit
        log_spread = self.spread_of_u.log()
        constant = -0.5 * (self.subjects.visits.double() * per_visit + LOG_TWO_PI + log_spread)
        return constant if self.marker.log_gain is None else constant + self.marker.log_gain

    def given_marker(self, node: Node) -> Conditional:
        """b - beta given the marker and u."""
        mean, covariance = self.kappa * node.deviation, self.conditional
        swept = node.system.sweep(self.spread)
        for row, weighed, residual in zip(swept, node.system.weigh(swept), node.swept, strict=True):
            mean, covariance = mean + weighed * residual, covariance - weighed[:, None] * row
        return Conditional(mean[:, None], covariance[:, :, None])

    def predictor_line(self, node: Node, bent: Conditional | None = None) -> list[tuple[Tensor, Tensor | None]]:
        """Each linear predictor as offset + c' (b - beta), with None for c where b plays no such part.

        Its curves in b are taken at the mean of `bent`, which must leave them no variance.
        """
        origin, curves, curved = self.kind.log_squared_unit, self.kind.curves, self.kind.curved
        b = self.kind.layout.coefficients
        assert curves is not None
        assert self.coefficients.outcome is not None
        values, own_weights = {}, self.subjects.traits.level_random
        own_level = self.subjects.traits.own_level(self.coefficients.weights.reached)
        own_level = own_level[:, None] if isinstance(own_level, Tensor) else own_level
        if bent is not None and curved is not None and self.coefficients.bent is not None:
            centres = self._per_chain(self.coefficients.bent.T)
            for name, centre, direction in zip(curves.bent, centres, curved.directions.to(self.dtype), strict=True):
                deviation = bent.mean if self.shift is None else bent.mean + self.shift[b, None]
                values[name] = centre + dot(direction.unbind(), deviation.unbind())
                if name == "level" and curves.own_level:
                    values[name] = values[name] + own_level
                    if own_weights is not None:
                        values[name] = values[name] + dot(own_weights.unbind(), deviation.unbind())
        factors = curves(node.log_variance + origin.to(self.dtype), node.variance * origin.exp().to(self.dtype), values)
        rows, lines = covariate_rows(self.coefficients.outcome, self.subjects.covariates), []
        for offset, gradient in curves.lines(factors, rows if bent is None else rows[:, None], len(self.kappa)):
            if gradient is not None and curves.own_level:
                gradient, by_level = gradient[b], gradient[len(self.kappa)]
                offset = offset + by_level * own_level
                if own_weights is not None:
                    gradient = gradient + torch.stack([by_level * each for each in own_weights])
            if gradient is not None and self.shift is not None:
                offset = offset + dot(gradient.unbind(), self.shift[b].unbind())
            lines.append((offset, gradient))
        return lines

    def bend(self, node: Node, scores: Tensor) -> Conditional:
        """b - beta given the marker, u, and standard scores (axes, points, ...) along each axis that g bends on."""
        assert self.kind.curved is not None
        conditional = self.given_marker(node)
        for axis, score in zip(self.kind.curved.axes.to(self.dtype), scores, strict=True):
            conditional = conditional.fix(axis[:, None, None, None, None], score)
        return conditional

    def moments_at(self, node: Node, bent: Conditional) -> Moments:
        """g at each point of `bend`."""
        lines = self.predictor_line(node, bent)
        means = [offset if slopes is None else offset + (slopes * bent.mean).sum(0) for offset, slopes in lines]
        if len(lines) > 1:
            return Moments(torch.stack(means), None)
        slopes = lines[0][1]
        return Moments(means[0], None if slopes is None else bent.along(slopes)[1].relu())

    def moments(self, node: Node) -> Moments:
        """g given the marker and u."""
        if self.kind.curved is not None:
            scores, log_weights = (each.to(self.dtype)[..., None, None, None] for each in self.kind.curved.rule)
            return self.moments_at(node, self.bend(node, scores.transpose(0, 1)))._replace(log_weights=log_weights)
        lines = self.predictor_line(node)
        mean, gradient = lines[0]
        if gradient is None:
            means = [torch.broadcast_tensors(offset, node.variance)[0] for offset, _ in lines]
            return Moments(means[0] if len(lines) == 1 else torch.stack(means), None)
        if self.coupled:
            mean = mean + (gradient * self.kappa).sum(0) * node.deviation
        swept = node.system.sweep([(row * gradient).sum(0) for row in self.spread])
        weighed = node.system.weigh(swept)
        variance = ((self.conditional * gradient).sum(1) * gradient).sum(0) - dot(weighed, swept)
        mean, variance, _ = torch.broadcast_tensors(mean + dot(weighed, node.swept), variance.relu(), node.variance)
        return Moments(mean, variance)

    def log_joint(self, deviation: Tensor) -> Tensor:
        """log p(y, w, u), less the constants of marker and outcome."""
        node = self.node(deviation)
        if self.likelihood is None:
            return self.log_marker(node)
        moments = self.moments(node)
        log_outcome = moments.log_average(moments.log_expected(self.likelihood))
        return self.log_marker(node) + self.subjects.has_outcome * log_outcome

    def integrate(self, deviation: Tensor, log_weights: Tensor) -> Tensor:
        """log p(y, w) in float64, (chains, subjects), from nodes and their log weights."""
        value = log_sum(self.log_joint(deviation) + log_weights, 1).double() + self.log_constant()
        if self.likelihood is None or self.likelihood.constant is None:
            return value
        return value + self.subjects.has_outcome * self.likelihood.constant

    def without_outcome(self) -> Integrand:
        """The integrand of the marker alone."""
        marker = copy.copy(self)
        marker.likelihood = None
        return marker

    def at_entry(self, with_marker: bool) -> Integrand:
        """The integrand of reaching one's entry, with or without the marker."""
        assert self.kind.likelihood is not None
        observed, is_delayed = self.kind.likelihood.at_entry(self.subjects.outcome)
        subjects = self.subjects._replace(outcome=observed, has_outcome=is_delayed * self.subjects.has_outcome)
        if not with_marker:
            subjects = subjects._replace(series=None, visits=0 * subjects.visits, floor=0 * subjects.floor)
        return Integrand(self.kind, self.coefficients, subjects)

    def log_selection(self, place: Placement) -> Tensor | float:
        """The log probability (chains, subjects) that a member of the population reaches each subject's entry."""
        if not self.kind.truncated:
            return 0.0
        unseen = self.at_entry(with_marker=False)
        return unseen.subjects.has_outcome * unseen.integrate(*place(unseen)).clamp(min=LEAST_LOG_SELECTION)

    def log_likelihood(self, place: Placement) -> Tensor:
        """Each subject's log likelihood (chains, subjects), given that it was there to be seen."""
        return self.integrate(*place(self)) - self.log_selection(place)


type Placement = Callable[[Integrand], tuple[Tensor, Tensor]]  # nodes u - mu and their log weights
