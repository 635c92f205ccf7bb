"""Draw from the prior. torch's own LKJ sampler is wrong beyond two dimensions, so none of torch's is used."""

import numpy as np
import torch

from jvtorch.density.parameters import Parametrisation, Population, triangular_factor
from jvtorch.density.prior import Prior
from jvtorch.density.prior_choices import Choice, CovarianceChoices

LEAST_PRECISION = 1e-200  # a vague gamma prior's draws underflow


def draw_prior(
    maps: Parametrisation, prior: Prior, covariance: CovarianceChoices, count: int, random: np.random.Generator
) -> Population:
    """`count` independent draws."""
    sizes = [maps.sizes[0], 1, maps.sizes[-1]]
    block = slice(sum(sizes))
    standard = torch.from_numpy(random.standard_t(prior.freedom[block].numpy(), (count, sum(sizes))))
    coefficients = torch.linalg.solve(prior.whitening[block, block], (standard - prior.offset[block]).T).T
    mean, log_variance, outcome = coefficients.split(sizes, 1)
    if prior.recentring is not None:
        outcome = outcome - prior.recentring(mean, outcome)

    size, first = maps.correlated, covariance.sds[0]
    factor = np.tile(np.eye(maps.effects), (count, 1, 1))
    if first.family == "inverse_wishart":
        factor[:, :size, :size] = (
            np.linalg.inv(_bartlett(first.values[0], size, count, random)).mT * first.values[1] ** 0.5
        )
    else:
        # The correlations of a Wishart matrix with 2 eta + size - 1 degrees of freedom are LKJ(eta).
        rows = _bartlett(2 * covariance.eta + size - 1, size, count, random)
        factor[:, :size, :size] = rows / np.linalg.norm(rows, axis=2, keepdims=True)
    for index, choice in enumerate(covariance.sds):
        if choice.family != "inverse_wishart":
            factor[:, index] *= _draw_sd(choice, count, random)[:, None]
    scale_tril = triangular_factor(torch.linalg.solve(covariance.basis, torch.from_numpy(factor)))
    return Population(mean, log_variance[:, 0], scale_tril, outcome)


def _bartlett(freedom: float, size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Cholesky factors (count, size, size) of Wishart(freedom, I) matrices."""
    diagonal = np.sqrt(random.chisquare(freedom - np.arange(size), (count, size)).clip(LEAST_PRECISION))
    return np.tril(random.standard_normal((count, size, size)), -1) + diagonal[:, None] * np.eye(size)


def _draw_sd(choice: Choice, count: int, random: np.random.Generator) -> np.ndarray:
    if choice.family == "gamma_precision":
        return random.gamma(choice.values[0], 1 / choice.values[1], count).clip(LEAST_PRECISION) ** -0.5
    from scipy.special import stdtr, stdtrit

    freedom, location, scale = choice.as_t()
    return location - scale * stdtrit(freedom, random.random(count) * stdtr(freedom, location / scale))
