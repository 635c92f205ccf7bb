"""Where to put the nodes in u: a fast adaptive rule, and a wide grid that checks it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.integrand import Integrand
from jvtorch.parameters.algebra import dot

SKEW = 0.02
STRETCH = 0.025
GRID_DEPTH = 18.0  # the grid reaches until the log density has fallen by this much
GRID_ZOOMS = 3
SEARCH_POINTS = 24


class Rule(NamedTuple):
    """A quadrature rule for integrands near a standard normal density, and how it is placed."""

    steps: int  # Newton steps toward each subject's mode
    points: Tensor  # (nodes,), or (chains, nodes)
    log_weights: Tensor  # the same

    def place(self, integrand: Integrand) -> tuple[Tensor, Tensor]:
        """Nodes u - mu and their log weights, (chains, nodes, subjects), around each subject's mode.

        They depend on the current parameters alone, so the density stays a deterministic function of those.
        """
        if not integrand.kind.layout.random_variance:
            return _only_node(integrand)
        with torch.no_grad():
            centre = _first_guess(integrand)
            for _ in range(self.steps):
                centre, curvature = _newton_step(integrand, centre)
            scale = 1 / curvature.sqrt()
            return centre + scale * self.points[..., None], scale.log() + self.log_weights[..., None]


def stretched_rule(nodes: int, steps: int, dtype: torch.dtype, shifts: Tensor | None = None) -> Rule:
    """The trapezoid rule on a grid that widens toward the tails, most of all the long right one.

    A spline's knots and a strong variance effect call for close nodes, and Gauss-Hermite spends too many
    of its own far out: on the HRS-like cohort it needs about twice as many.

    `shifts` (chains,) move each chain's grid by that share of a cell, so that random shifts cover the line.
    """
    reach = 3 + 1.1 * math.log(nodes / 11)
    grid = torch.linspace(-reach, reach, nodes, dtype=torch.float64)
    spacing = grid[1] - grid[0]
    if shifts is not None:
        grid = grid + spacing * shifts[:, None]
    points = grid + SKEW * grid**2 + STRETCH * grid**3
    weights = (1 + 2 * SKEW * grid + 3 * STRETCH * grid**2) * spacing
    if shifts is not None:
        return Rule(steps, points.to(dtype), weights.log().to(dtype))
    # Nudge the weights to give the normal's first moments exactly: where the prior on u is narrow, the
    # gradient in its spread is a small difference of those.
    powers = points ** torch.arange(5)[:, None]
    mass = powers * weights * (-0.5 * points**2).exp() / math.sqrt(2 * math.pi)
    nudge = torch.linalg.solve(mass @ powers.T, points.new_tensor([1, 0, 1, 0, 3]))
    return Rule(steps, points.to(dtype), (weights * (nudge @ powers)).log().to(dtype))


def _only_node(integrand: Integrand) -> tuple[Tensor, Tensor]:
    """u = mu, with the weight that cancels u's density."""
    zero = torch.zeros_like(integrand.mu.detach() + integrand.subjects.visits)
    return zero, zero + 0.5 * math.log(2 * math.pi)


def _first_guess(integrand: Integrand) -> Tensor:
    """The mode under a conjugate prior of the same spread, from the residual sum of squares alone."""
    prior_freedom = 2 * integrand.precision
    freedom = (integrand.subjects.visits - len(integrand.gram)).relu()
    return ((integrand.squares * (-integrand.mu).exp() + prior_freedom) / (freedom + prior_freedom)).log()


def _newton_step(integrand: Integrand, centre: Tensor) -> tuple[Tensor, Tensor]:
    """One step toward the mode of p(u | y), and the average-information curvature there."""
    node = integrand.node(centre)
    system, variance = node.system, node.variance
    solved = system.solve(node.swept)
    squares = integrand.squares / variance
    freedom = integrand.subjects.visits - len(solved) + variance * system.inverse_trace()
    pull, precision = -integrand.precision * centre, integrand.precision
    if integrand.drift:
        swept = system.sweep(integrand.drift)
        pull, precision = pull + dot(integrand.drift, solved), precision + dot(system.weigh(swept), swept)
    # The slope is up - down. Stepping by their log ratio is Newton's step near the mode, and cannot overshoot
    # into the exponential wall far from it.
    up = precision + pull.relu() + 0.5 * (squares + variance * dot(solved, solved))
    down = precision + (-pull).relu() + 0.5 * freedom
    ratio = up / down
    swept = system.sweep([variance * entry for entry in solved])
    return centre + ratio.log(), precision + 0.5 * (squares + dot(system.weigh(swept), swept)) / ratio


@torch.no_grad()
def wide_grid(integrand: Integrand, points: int) -> tuple[Tensor, Tensor]:
    """An even grid over all the mass of p(u | y), found by scanning: it shares nothing with `Rule.place`."""
    if not integrand.kind.layout.random_variance:
        return _only_node(integrand)
    reach = math.sqrt(2 * GRID_DEPTH) / integrand.precision.sqrt()
    # The data can pull u no lower than the residuals alone suggest, and no higher than the whole misfit does.
    visits = integrand.subjects.visits.clamp(min=1)
    misfit = integrand.squares + dot(integrand.residual, integrand.residual)
    lowest = torch.where(integrand.squares > 0, (integrand.squares / visits).log() - integrand.mu, 0)
    low, high = lowest.clamp(max=0) - reach, (misfit.log() - integrand.mu).relu() + reach
    steps = torch.linspace(0, 1, SEARCH_POINTS, dtype=low.dtype, device=low.device)[:, None]
    for _ in range(GRID_ZOOMS):
        grid, spacing = low + (high - low) * steps, (high - low) / (SEARCH_POINTS - 1)
        height = integrand.log_marker(integrand.node(grid)).nan_to_num(-math.inf)
        inside = height >= height.amax(1, keepdim=True) - GRID_DEPTH
        low = grid.where(inside, math.inf).amin(1, keepdim=True) - spacing
        high = grid.where(inside, -math.inf).amax(1, keepdim=True) + spacing
    steps = torch.linspace(0, 1, points, dtype=low.dtype, device=low.device)[:, None]
    return low + (high - low) * steps, ((high - low) / (points - 1)).log()
