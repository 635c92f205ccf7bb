"""Climb to a likelihood's maximum, which may lie on a boundary or at infinity."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from jvtorch.inference.mode import Search, find_mode
from jvtorch.inference.target import Gaussian, Target, normal_noise

EXACT = Search(tolerance=1e-6, least_curvature=1e-6, difference=1e-4, iterations=30)
MAX_ROUNDS = 8
QUADRATURE_MARGIN = 0.2


@dataclass
class MaximumState:
    """All that a search needs to go on."""

    approximation: Gaussian
    rounds: int = 0
    settled: bool = False


def run_maximum(target: Target, state: MaximumState) -> Iterator[None]:
    """Advance `state` round by round, until no step gains and the quadrature has passed its check."""
    while not state.settled and state.rounds < MAX_ROUNDS:
        mode = find_mode(target, *state.approximation, search=EXACT)
        state.approximation, state.rounds = mode.approximation, state.rounds + 1
        if mode.reached:
            state.settled = not target.refine(nearby(target, mode.approximation), QUADRATURE_MARGIN)
        yield


def nearby(target: Target, approximation: Gaussian) -> Tensor:
    """Points about a standard error away, but not far along a flat direction."""
    directions, lengths, _ = torch.linalg.svd(approximation.scale)
    noise = normal_noise(torch.Generator(target.device).manual_seed(0), 6, target.dimension)
    return approximation.centre + noise @ (directions * lengths.clamp(max=0.2) @ directions.T)
