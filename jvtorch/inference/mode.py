"""The posterior's modes, with a normal approximation at each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.inference.target import Gaussian, Target

MAX_ITERATIONS = 300
REFRESH_EVERY = 15  # iterations between fresh Hessians, since BFGS learns a changing curvature slowly
LEAST_CURVATURE = 0.1
LONGEST_STEP = 2.0
INFLATION = 5.0
NEGLIGIBLE_LOG_MASS = 12.0


class Mode(NamedTuple):
    """A local maximum."""

    approximation: Gaussian
    log_density: float

    @property
    def log_mass(self) -> float:
        """Laplace's estimate, up to a constant."""
        return self.log_density + float(torch.linalg.slogdet(self.approximation.scale)[1])


def find_modes(target: Target, start: Tensor) -> list[Mode]:
    """The modes that matter, the heaviest first, searching from `start` (dimension,) and again from far out."""
    first = find_mode(target, start)
    far = target.inflate(first.approximation.centre[None], INFLATION)
    # A start that far down the slope lies on no plateau.
    if not first.log_density - float(target.value_and_gradient(far)[0]) < 100 + target.dimension:
        return [first]
    second = find_mode(target, far[0])
    if first.approximation.whiten(second.approximation.centre[None]).norm() < 1:
        return [first]
    modes = sorted([first, second], key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - NEGLIGIBLE_LOG_MASS]


def find_mode(target: Target, position: Tensor, tolerance: float = 0.01) -> Mode:
    """Climb by BFGS from `position` (dimension,), until Newton's step would gain less than about `tolerance`."""
    value, gradient = (each[0] for each in target.value_and_gradient(position[None]))
    if not value.isfinite():
        raise InputError(
            "The model's density is not finite at the start. Look for extreme values in the data or the priors."
        )
    scale = torch.eye(target.dimension, dtype=position.dtype, device=position.device) / math.sqrt(target.size)
    age = REFRESH_EVERY
    for _ in range(MAX_ITERATIONS):
        if age >= REFRESH_EVERY:
            scale, age = _newton_scale(target, position, gradient, scale), 0
            inverse = scale @ scale.T
        direction = inverse @ gradient
        found = _line_search(target, position, value, gradient, direction) if gradient @ direction > tolerance else None
        if found is None:
            if age == 0:
                break
            age = REFRESH_EVERY
            continue
        step, change = found[0] - position, gradient - found[2]
        position, value, gradient = found
        if (curvature := step @ change) > 0:
            carried = inverse @ change
            inverse = inverse + (curvature + change @ carried) / curvature**2 * step.outer(step)
            inverse = inverse - (carried.outer(step) + step.outer(carried)) / curvature
        age += 1
    return Mode(Gaussian(position, scale), float(value))


def _line_search(
    target: Target, position: Tensor, value: Tensor, gradient: Tensor, direction: Tensor
) -> tuple[Tensor, Tensor, Tensor] | None:
    step = direction * (LONGEST_STEP / direction.abs().max()).clamp(max=1)
    for _ in range(10):
        new_value, new_gradient = (each[0] for each in target.value_and_gradient((position + step)[None]))
        if new_value > value + 1e-4 * (gradient @ step):
            return position + step, new_value, new_gradient
        step = step / 3
    return None


def _newton_scale(target: Target, position: Tensor, gradient: Tensor, scale: Tensor) -> Tensor:
    """A square root of the inverse Hessian, from differences of gradients along the columns of the last one."""
    steps = 0.02 * scale.T
    change = gradient - target.value_and_gradient(position + steps)[1]
    hessian = torch.linalg.solve(steps, change)
    curvatures, directions = torch.linalg.eigh((hessian + hessian.T) / 2)
    # The symmetric root, unlike the eigenvectors, moves little when the Hessian does.
    return directions * curvatures.abs().clamp(min=LEAST_CURVATURE).rsqrt() @ directions.T
