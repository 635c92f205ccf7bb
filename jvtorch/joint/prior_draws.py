"""Draw from the prior. torch's own LKJ sampler is wrong beyond two dimensions, so none of torch's is used."""

import numpy as np
import torch
lazy from scipy.special import stdtr, stdtrit

from jvtorch.joint.parametrisation import Parametrisation, Population
from jvtorch.joint.prior import Prior, Stated
from jvtorch.joint.prior_choices import Choice, CovarianceChoices
from jvtorch.parameters.correlations import to_partials, triangular_factor

LEAST_PRECISION = 1e-200  # a vague gamma prior's draws underflow


def draw_prior(
    maps: Parametrisation, prior: Prior, covariance: CovarianceChoices, count: int, random: np.random.Generator
) -> Population:
    """`count` independent draws."""
    blocks = maps.sizes
    sizes = [blocks.mean, blocks.log_variance, blocks.shift, blocks.outcome, blocks.residual, blocks.ancillary]
    block = slice(sum(sizes))
    standard = torch.from_numpy(random.standard_t(prior.freedom[block].numpy(), (count, sum(sizes))))
    coefficients = torch.linalg.solve(prior.whitening[block, block], (standard - prior.offset[block]).T).T
    mean, log_variance, shift, outcome, residual, ancillary = coefficients.split(sizes, 1)
    if prior.recentring is not None:
        outcome = outcome - prior.recentring(mean, outcome)
    if prior.residual_powers is not None:
        times = len(maps.residuals.grid)
        eta = (float(prior.residual_powers[0]) - times) / 2 + 1
        residual = to_partials(torch.from_numpy(_lkj(eta, times, count, random)))
    scale_tril = maps.embed(_draw_covariance(covariance, maps.correlated, count, random))
    population = Population(mean, log_variance, shift, scale_tril, residual, ancillary, outcome)
    return population if prior.stated is None else _with_stated(population, prior.stated, random)


def _draw_covariance(covariance: CovarianceChoices, size: int, count: int, random: np.random.Generator) -> torch.Tensor:
    factor = np.tile(np.eye(len(covariance.sds)), (count, 1, 1))
    if size and (first := covariance.sds[0]).family == "inverse_wishart":
        factor[:, :size, :size] = (
            np.linalg.inv(_bartlett(first.values[0], size, count, random)).mT * first.values[1] ** 0.5
        )
    else:
        factor[:, :size, :size] = _lkj(covariance.eta, size, count, random)
    for index, choice in enumerate(covariance.sds):
        if choice.family != "inverse_wishart":
            factor[:, index] *= _draw_sd(choice, count, random)[:, None]
    return triangular_factor(torch.linalg.solve(covariance.basis, torch.from_numpy(factor)))


def _with_stated(population: Population, stated: Stated, random: np.random.Generator) -> Population:
    """Replace the numbers that have priors of their own."""
    maps, places, correlations = stated.maps, stated.places.tolist(), population.residual.shape[1]
    family = maps.family
    values = torch.cat([maps.residuals.report(population.residual)[0], maps.user_own(population)[0]], 1)
    for place, freedom, location, scale in zip(places, *(field.tolist() for field in stated[2:]), strict=True):
        signed = family.kind == "ordinal" or (family.hides_intercept and place == correlations)
        low, high = (0, 1) if place < correlations else (-np.inf if signed else 0, np.inf)
        values[:, place] = torch.from_numpy(_draw_t(freedom, location, scale, low, high, len(values), random))
    residual, own = values.tensor_split([correlations], 1)
    ancillary, intercept = family.restore(own.sort().values if family.kind == "ordinal" else own)
    outcome = population.outcome.clone()
    if intercept is not None and correlations in places:
        outcome[:, 0] = 0
        rest = maps.outcome_origin[0] + outcome @ maps.outcome_basis[0]
        outcome[:, 0] = (intercept[:, 0] - rest) / maps.outcome_basis[0, 0]
    return population._replace(residual=maps.residuals.restore(residual), ancillary=ancillary, outcome=outcome)


def _lkj(eta: float, size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Cholesky factors. The correlations of a Wishart matrix with 2 eta + size - 1 degrees of freedom are LKJ(eta)."""
    rows = _bartlett(2 * eta + size - 1, size, count, random)
    return rows / np.linalg.norm(rows, axis=2, keepdims=True)


def _bartlett(freedom: float, size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """Cholesky factors (count, size, size) of Wishart(freedom, I) matrices."""
    diagonal = np.sqrt(random.chisquare(freedom - np.arange(size), (count, size)).clip(LEAST_PRECISION))
    return np.tril(random.standard_normal((count, size, size)), -1) + diagonal[:, None] * np.eye(size)


def _draw_sd(choice: Choice, count: int, random: np.random.Generator) -> np.ndarray:
    if choice.family == "gamma_precision":
        return random.gamma(choice.values[0], 1 / choice.values[1], count).clip(LEAST_PRECISION) ** -0.5
    return _draw_t(*choice.as_t(), 0, np.inf, count, random)


def _draw_t(
    freedom: float, location: float, scale: float, low: float, high: float, count: int, random: np.random.Generator
) -> np.ndarray:
    least, most = stdtr(freedom, (location - np.array([high, low])) / scale)
    return location - scale * stdtrit(freedom, least + (most - least) * random.random(count))
