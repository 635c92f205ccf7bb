"""Tune HMC's step size, transport map and trajectory length during warm-up."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from jvtorch.inference.target import Gaussian
from jvtorch.inference.transport import Transport, make_bends, unbent_weights

TARGET_ACCEPTANCE = 0.87  # longer steps suit the bulk, but trap chains in the tails
LARGEST_STEP = 1.7
PSEUDO_DRAWS = 3.0  # the weight of the old map in the new
WORTH_BENDING = 0.1  # the Fisher divergence that a normal must leave before bends are fitted
DRAWS_PER_DIMENSION = 6  # the fewest that bends are fitted from


def adapt_step(step_size: float, acceptance: float, iteration: int) -> float:
    """One Robbins-Monro update of the step size toward the target acceptance rate."""
    gain = 2.0 / (iteration + 2) ** 0.6
    return min(LARGEST_STEP, step_size * math.exp(gain * (acceptance - TARGET_ACCEPTANCE)))


class Tuning(NamedTuple):
    """What one window of warm-up taught."""

    transport: Transport
    length: float  # of a trajectory: a quarter turn along the widest direction
    settled: bool


def adapt_transport(old: Transport, position: Tensor, gradient: Tensor, may_bend: bool) -> Tuning:
    """A new map from a window's positions and gradients, both (iterations, chains, dimension)."""
    points, slopes = position.flatten(0, 1), gradient.flatten(0, 1)
    transport = _refit_base(Transport(old.base), points, slopes)
    standard, pulled = _standardise(transport, points, slopes)
    divergence = float((standard + pulled).square().sum(1).mean())
    if may_bend and divergence > WORTH_BENDING and len(points) >= DRAWS_PER_DIMENSION * points.shape[1]:
        transport = _refit_base(_fit_bends(transport.base, points, slopes), points, slopes)
        standard = transport.inverse(points)[0]

    # Noise alone inflates the largest eigenvalue, so each half of the window measures the other's widest direction.
    first, second = standard.chunk(2)
    widths = [
        (other @ torch.linalg.eigh(own.T.cov())[1][:, -1]).std() for own, other in ((first, second), (second, first))
    ]
    length = math.pi / 2 * max(1.0, float(sum(widths)) / 2)

    change = torch.linalg.svdvals(_match_normal(*_standardise(old, points, slopes)).scale).log().abs().max()
    drift = (first.mean(0) - second.mean(0)).abs() / standard.std(0)
    between = standard.view(position.shape).mean(0).var(0, correction=0) / standard.var(0)
    return Tuning(transport, length, bool(change < math.log(2) and drift.max() < 0.6 and between.max() < 0.3))


def _standardise(transport: Transport, points: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    standard, trail = transport.inverse(points)
    return standard, transport.pull(trail, slopes[:, 0], slopes)[1]


def _match_normal(points: Tensor, slopes: Tensor) -> Gaussian:
    """The normal of least Fisher divergence, shrunk a little toward the standard one.

    Its covariance is the geometric mean of the points' covariance and the inverse of the gradients', which
    is exact for a normal target from very few draws.
    """
    count, dimension = points.shape
    identity = torch.eye(dimension, dtype=points.dtype, device=points.device)
    spread, steepness = (
        (each.T.cov() * count + PSEUDO_DRAWS * identity) / (count + PSEUDO_DRAWS) for each in (points, slopes)
    )
    root, inverse_root = _power(steepness, 0.5), _power(steepness, -0.5)
    covariance = inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root
    # The gradient has mean zero, so its observed mean cancels most of the noise in that of the points.
    return Gaussian(points.mean(0) + covariance @ slopes.mean(0), _power(covariance, 0.5))


def _refit_base(transport: Transport, points: Tensor, slopes: Tensor) -> Transport:
    inner, base = _match_normal(*_standardise(transport, points, slopes)), transport.base
    return Transport(Gaussian(base.colour(inner.centre), base.scale @ inner.scale), transport.bends)


def _fit_bends(frame: Gaussian, points: Tensor, slopes: Tensor) -> Transport:
    """Minimise the Fisher divergence over the bends, with the best normal under them in closed form."""
    start = unbent_weights(*_standardise(Transport(frame), points, slopes))
    ridge = PSEUDO_DRAWS * torch.eye(points.shape[1], dtype=points.dtype, device=points.device)

    @torch.enable_grad()
    def divergence(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = start.new_tensor(flat).view_as(start).requires_grad_()
        standard, pulled = _standardise(Transport(frame, make_bends(weights, frame)), points, slopes)
        standard, pulled = standard - standard.mean(0), pulled - pulled.mean(0)
        root = torch.linalg.cholesky(standard.T @ standard + ridge)
        total = 2 * torch.linalg.eigvalsh(root.T @ (pulled.T @ pulled + ridge) @ root).sqrt().sum()
        total = (total + 2 * (standard * pulled).sum() + PSEUDO_DRAWS * (weights - start).square().sum()) / len(points)
        return float(total.detach()), torch.autograd.grad(total, weights)[0].flatten().cpu().numpy()

    found = minimize(divergence, start.flatten().cpu().numpy(), jac=True, method="L-BFGS-B", options={"maxiter": 25})
    return Transport(frame, make_bends(start.new_tensor(found.x).view_as(start), frame))


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-12) ** exponent @ vectors.T
