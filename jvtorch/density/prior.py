"""The prior, as a density over the population's parameters in working units."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.density.parameters import Population, Recentring

NORMAL_FREEDOM = 1e12  # a Student t that float64 cannot tell from the normal


class Prior(NamedTuple):
    """Every prior that can be written, as numbers in one formula.

    The mean's coefficients, the mean log variance, the outcome's coefficients and the SDs are independent
    standard t after one affine map. The covariance adds powers of its variances and of its Cholesky pivots
    (LKJ, and the change from SDs and correlations), `-sd_rate / variance` (a gamma prior on a precision)
    and a trace (the inverse Wishart). SDs and correlations are those of `basis` times the working effects.
    """

    whitening: Tensor  # (k, k)
    offset: Tensor  # (k,)
    freedom: Tensor  # (k,)
    basis: Tensor  # (q + 1, q + 1)
    powers: Tensor  # (2 (q + 1),): of the variances, then of the pivots
    sd_rate: Tensor | None  # (q + 1,)
    wishart_root: Tensor | None  # (q + 1, q + 1): sqrt(wishart_scale) basis^-1
    recentring: Recentring | None = None  # given if the prior is on the outcome's centred coefficients

    def log_density(self, population: Population) -> Tensor:
        """The log prior density (chains,), up to a constant."""
        variance = (self.basis @ population.scale_tril).square().sum(2)
        values = [population.mean, population.log_variance[:, None], self._outcome(population), variance.sqrt()]
        total = _log_t(torch.addmm(self.offset, torch.cat(values, 1), self.whitening.T), self.freedom)
        total = total + torch.cat([variance, population.scale_tril.diagonal(dim1=1, dim2=2)], 1).log() @ self.powers
        if self.sd_rate is not None:
            total = total - variance.reciprocal() @ self.sd_rate
        if self.wishart_root is not None:
            solved = torch.linalg.solve_triangular(population.scale_tril, self.wishart_root, upper=False)
            total = total - 0.5 * solved.square().sum((1, 2))
        return total

    def outcome_log_density(self, population: Population) -> Tensor:
        """The part of `log_density` that is about the outcome's coefficients."""
        start = population.mean.shape[1] + 1
        block = slice(start, start + population.outcome.shape[1])
        return _log_t(
            self._outcome(population) @ self.whitening[block, block].T + self.offset[block], self.freedom[block]
        )

    def _outcome(self, population: Population) -> Tensor:
        outcome = population.outcome
        return outcome if self.recentring is None else outcome + self.recentring(population.mean, outcome)


def _log_t(value: Tensor, freedom: Tensor) -> Tensor:
    return (value.square() / freedom).log1p() @ (-0.5 * (freedom + 1))
