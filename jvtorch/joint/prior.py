"""The prior, as a density over the population's parameters in working units."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.joint.parametrisation import Parametrisation, Population, Recentring

NORMAL_FREEDOM = 1e12  # a Student t that float64 cannot tell from the normal


class Stated(NamedTuple):
    """The user's priors on AR(1)'s correlation and on a family's own parameters, which are not linear in a position."""

    maps: Parametrisation
    places: Tensor  # (given,): among the residual correlations, followed by the family's own parameters
    freedom: Tensor  # (given,)
    location: Tensor  # (given,)
    scale: Tensor  # (given,)

    def log_density(self, population: Population) -> Tensor:
        """With the Jacobian, (chains,)."""
        pairs = zip(self.maps.residuals.report(population.residual), self.maps.user_own(population), strict=True)
        values, log_slopes = (torch.cat(pair, 1)[:, self.places] for pair in pairs)
        return _log_t((values - self.location) / self.scale, self.freedom) + log_slopes.sum(1)


class Prior(NamedTuple):
    """Every prior that can be written, as numbers in one formula.

    The coefficients of mean, log variance, effect means and outcome, the unconstrained residual and ancillary
    numbers, and the SDs are independent standard t after one affine map.
    The covariance adds powers of its variances and Cholesky pivots (LKJ, and the change from SDs and correlations),
    `-sd_rate / variance` (a gamma prior on a precision) and a trace (the inverse Wishart).
    SDs and correlations are those of `basis` times the working effects.
    """

    whitening: Tensor  # (k, k)
    offset: Tensor  # (k,)
    freedom: Tensor  # (k,)
    basis: Tensor  # (varying, varying)
    powers: Tensor  # (2 varying,): of the variances, then of the pivots
    sd_rate: Tensor | None  # (varying,)
    wishart_root: Tensor | None  # (varying, varying): sqrt(wishart_scale) basis^-1
    recentring: Recentring | None = None  # given if the prior is on the outcome's centred coefficients
    residual_powers: Tensor | None = None  # of each unstructured partial correlation's sech: an LKJ prior
    stated: Stated | None = None

    def log_density(self, population: Population) -> Tensor:
        """The log prior density (chains,), up to a constant."""
        factor, varying = population.scale_tril, len(self.basis)
        factor = factor if varying == factor.shape[1] else factor[:, :varying, :varying]
        variance = (self.basis @ factor).square().sum(2)
        linear = [population.mean, population.log_variance, population.shift, self._outcome(population)]
        values = torch.cat([*linear, population.residual, population.ancillary, variance.sqrt()], 1)
        total = _log_t(torch.addmm(self.offset, values, self.whitening.T), self.freedom)
        total = total + torch.cat([variance, factor.diagonal(dim1=1, dim2=2)], 1).log() @ self.powers
        if self.residual_powers is not None:
            total = total - population.residual.cosh().log() @ self.residual_powers
        if self.stated is not None:
            total = total + self.stated.log_density(population)
        if self.sd_rate is not None:
            total = total - variance.reciprocal() @ self.sd_rate
        if self.wishart_root is not None:
            solved = torch.linalg.solve_triangular(factor, self.wishart_root, upper=False)
            total = total - 0.5 * solved.square().sum((1, 2))
        return total

    def outcome_log_density(self, population: Population) -> Tensor:
        """The part of `log_density` that is about the outcome's coefficients."""
        start = population.mean.shape[1] + population.log_variance.shape[1] + population.shift.shape[1]
        block = slice(start, start + population.outcome.shape[1])
        return _log_t(
            self._outcome(population) @ self.whitening[block, block].T + self.offset[block], self.freedom[block]
        )

    def _outcome(self, population: Population) -> Tensor:
        outcome = population.outcome
        return outcome if self.recentring is None else outcome + self.recentring(population.mean, outcome)


def _log_t(value: Tensor, freedom: Tensor) -> Tensor:
    return (value.square() / freedom).log1p() @ (-0.5 * (freedom + 1))
