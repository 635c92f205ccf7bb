"""Integrate each subject's effects out of the joint density.

Given u, the log variance, everything is Gaussian in the coefficients b, so only u needs quadrature. With
b | u ~ Normal(beta + kappa (u - mu), S), s = exp(u), and c the gradient of g in b:

    e = e0 - R kappa (u - mu)      M = s I + R S R'      h = R S c
    log p(y | u) = -(n log 2 pi + (n - q) u + SSE / s + log det M + e' M^-1 e) / 2
    g | y, u ~ Normal(g(beta + kappa (u - mu)) + h' M^-1 e,  c' S c - h' M^-1 h)

Tensors here end in the axes (chains, nodes, subjects), with 1 on any that they do not vary along. Vectors
and matrices over the random terms put their own axes first.
"""

import math
from functools import reduce
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.density.algebra import ShiftedSystem, dot, total
from jvtorch.density.families import FAMILIES
from jvtorch.density.parameters import Parametrisation, Population
from jvtorch.density.predictor import Curves, Predictor
from jvtorch.density.reduction import Subjects, combine

LOG_TWO_PI = math.log(2 * math.pi)


class Form(NamedTuple):
    """What the integrand is like. Models of one form and one q share a compiled kernel."""

    coupled: bool  # whether u is correlated with b
    family: str | None  # None integrates the marker alone
    curves: Curves | None
    log_variance_origin: Tensor  # ()


class Coefficients(NamedTuple):
    """The population's parameters as they act on `Subjects`, in float64 and working units."""

    log_variance: Tensor  # (chains,)
    covariance: Tensor  # (chains, q + 1, q + 1)
    reached: Tensor  # (chains, p + 1): weights that turn `Subjects.reached` into residuals
    within: Tensor  # (chains, r + 1): the same for `Subjects.leftover`
    outcome: Tensor  # (chains, rows, k): see `Predictor.weights`


class Structure(NamedTuple):
    """All that the likelihood needs besides the subjects and the position."""

    parametrisation: Parametrisation
    within_basis: Tensor  # (p, r)
    predictor: Predictor | None

    @property
    def form(self) -> Form:
        """The integrand's form."""
        maps = self.parametrisation
        family, curves = self.predictor[:2] if self.predictor else (None, None)
        return Form(maps.correlate == "all", family, curves, maps.log_variance_origin)

    def coefficients(self, population: Population) -> Coefficients:
        """Arrange a batch of population parameters for the integrand."""
        maps, negated = self.parametrisation, -population.mean
        one = negated.new_ones(len(negated), 1)
        outcome = one[:, :, None]
        if self.predictor:
            centre = maps.user_mean(population) @ maps.twins.T
            outcome = self.predictor.weights(maps.user_outcome(population), centre, maps.effect_basis[:-1, :-1])
        reached, within = torch.cat([negated, one], 1), torch.cat([negated @ self.within_basis, one], 1)
        return Coefficients(population.log_variance, population.covariance, reached, within, outcome)


class Node(NamedTuple):
    """The marker's algebra at given values of u."""

    deviation: Tensor  # u - mu
    log_variance: Tensor  # u
    variance: Tensor  # s
    system: ShiftedSystem  # M
    swept: list[Tensor]  # e, swept by M


class Integrand:
    """The joint density of each subject's data and u, as a function of u - mu, for a batch of chains."""

    def __init__(self, form: Form, coefficients: Coefficients, subjects: Subjects) -> None:
        self.form, self.coefficients, self.subjects = form, coefficients, subjects
        self.dtype = subjects.visits.dtype
        covariance = coefficients.covariance
        kappa = covariance[:, :-1, -1] / covariance[:, -1:, -1]
        conditional = covariance[:, :-1, :-1] - kappa[:, :, None] * covariance[:, None, -1, :-1]

        self.mu = self._per_chain(coefficients.log_variance)
        self.precision = self._per_chain(1 / covariance[:, -1, -1])
        self.conditional = self._per_chain(conditional.permute(1, 2, 0))  # S
        self.kappa = self._per_chain(kappa.T)

        random = subjects.random[:, :, None, None]
        self.spread = (random[:, :, None] * self.conditional).sum(1)  # R S
        gram = (self.spread[:, None] * random).sum(2)  # R S R'
        self.gram = [row.unbind()[: index + 1] for index, row in enumerate(gram.unbind())]
        self.drift = (random * self.kappa).sum(1).unbind() if form.coupled else ()  # R kappa
        self.residual = combine(coefficients.reached.to(self.dtype), subjects.reached)[:, :, None].unbind(1)  # e0
        squares = subjects.sum_of_squares(coefficients.within.to(self.dtype))
        self.squares = squares.clamp(min=subjects.floor)[:, None]

    def _per_chain(self, values: Tensor) -> Tensor:
        return values.to(self.dtype)[..., None, None]

    def node(self, deviation: Tensor) -> Node:
        """Factor M at u = mu + deviation."""
        # Gradients hold u itself fixed, which spares them every function of the variance.
        log_variance = self.mu.detach() + deviation
        deviation = deviation - (self.mu - self.mu.detach())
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
        per_visit = LOG_TWO_PI + self.form.log_variance_origin
        log_spread = self.coefficients.covariance[:, -1:, -1].log()
        return -0.5 * (self.subjects.visits.double() * per_visit + LOG_TWO_PI + log_spread)

    def predictor_line(self, node: Node) -> tuple[Tensor, Tensor | None]:
        """g at the mean of b given u alone, and c, its gradient in b (None where b plays no part)."""
        origin, curves = self.form.log_variance_origin, self.form.curves
        assert curves is not None
        factors = curves(node.log_variance + origin.to(self.dtype), node.variance * origin.exp().to(self.dtype))
        weights = self.coefficients.outcome.to(self.dtype).transpose(0, 1)
        sloped = [curve for curve, has_slopes in zip(factors, curves.has_slopes, strict=True) if has_slopes]
        rows = (weights.flatten(0, 1) @ self.subjects.covariates).unflatten(0, weights.shape[:2])[:, :, None]
        offsets, *slopes = rows.split([len(factors), *[len(self.gram)] * len(sloped)])
        mean = total([reduce(mul, curve, offset) for curve, offset in zip(factors, offsets.unbind(), strict=True)])
        if not slopes:
            return mean, None
        gradient = total([reduce(mul, curve, slope) for curve, slope in zip(sloped, slopes, strict=True)])
        if self.form.coupled:
            mean = mean + (gradient * self.kappa).sum(0) * node.deviation
        return mean, gradient

    def predictor_moments(self, node: Node) -> tuple[Tensor, Tensor]:
        """The mean and variance of g given the marker and u."""
        mean, gradient = self.predictor_line(node)
        if gradient is None:
            return mean, torch.zeros_like(mean)
        swept = node.system.sweep((self.spread * gradient).sum(1).unbind())
        weighed = node.system.weigh(swept)
        variance = ((self.conditional * gradient).sum(1) * gradient).sum(0) - dot(weighed, swept)
        return mean + dot(weighed, node.swept), variance.relu()

    def log_joint(self, deviation: Tensor) -> Tensor:
        """log p(y, w, u), less `log_constant`."""
        node = self.node(deviation)
        if self.form.family is None:
            return self.log_marker(node)
        log_outcome = FAMILIES[self.form.family].log_expected(self.subjects.outcome, *self.predictor_moments(node))
        return self.log_marker(node) + self.subjects.has_outcome * log_outcome

    def integrate(self, deviation: Tensor, log_weights: Tensor) -> Tensor:
        """log p(y, w) in float64, (chains, subjects), from nodes and their log weights."""
        terms = self.log_joint(deviation) + log_weights
        peak = terms.detach().amax(1, keepdim=True)  # unlike logsumexp's, this gradient reuses the exponentials
        return ((terms - peak).exp().sum(1).log() + peak[:, 0]).double() + self.log_constant()
