"""Quadrature rules for the standard normal, in g and in the directions of b that g bends along."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LEAST_LOG_WEIGHT = -25.0  # farther points add nothing, and could leave the domain of a logarithm or a root
MOST_PRODUCT_DIMENSIONS = 3


class Points(NamedTuple):
    """A quadrature rule for the standard normal."""

    points: Tensor  # (count, dimensions)
    log_weights: Tensor  # (count,)


@cache
def normal_rule(dimensions: int, nodes: int) -> Points:
    """Points (count, dimensions), about as exact as `nodes` are in u: Gauss-Hermite's product, or Sobol points."""
    if dimensions > MOST_PRODUCT_DIMENSIONS:
        points = sobol_normals(2 ** math.ceil(math.log2(nodes**2)), dimensions)
        return Points(points, torch.full_like(points[:, 0], -math.log(len(points))))
    line, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(round(0.42 * nodes) | 1))
    index = torch.cartesian_prod(*[torch.arange(len(line))] * dimensions).view(-1, dimensions)
    log_weights = (weights / weights.sum()).log()[index].sum(1)
    kept = log_weights > LEAST_LOG_WEIGHT
    return Points(line[index][kept], log_weights[kept])


def sobol_normals(count: int, dimensions: int) -> Tensor:
    """Fixed scrambled Sobol points (count, dimensions) in mirrored pairs, with the normal's covariance exactly."""
    uniforms = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count // 2, dtype=torch.float64)
    half = torch.special.ndtri(uniforms.clamp(1e-9, 1 - 1e-9))
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(half.T @ half / len(half)), half.T, upper=False).T
    return torch.cat([half, -half])
