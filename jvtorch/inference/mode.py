"""The posterior's modes, with a normal approximation at each."""

import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.inference.target import Gaussian, Renewing, Target

REFRESH_EVERY = 15  # iterations between fresh Hessians, since BFGS learns a changing curvature slowly
LONGEST_STEP = 2.0
INFLATION = 5.0
HEAD_START_BATCHES = 4
NEGLIGIBLE_LOG_MASS = 12.0


class Search(NamedTuple):
    """How hard to look."""

    tolerance: float = 0.01  # stop where Newton's step would gain less than about this
    least_curvature: float = 0.1
    difference: float = 0.02  # the step of the Hessian's differences, in SDs
    iterations: int = 300


ROUGH, GLANCING = Search(), Search(tolerance=1.0, iterations=12)
SETTLING_ROUNDS, SETTLED_MOVE = 10, 0.3


class Mode(NamedTuple):
    """A local maximum."""

    approximation: Gaussian
    log_density: float
    reached: bool = True  # or else the iterations ran out

    @property
    def log_mass(self) -> float:
        """Laplace's estimate, up to a constant."""
        return self.log_density + float(torch.linalg.slogdet(self.approximation.scale)[1])


def head_start(target: Target, start: Tensor) -> Tensor:
    """A position near the mode. Points serve only nearby, so they and the position are moved in turn."""
    if not isinstance(target, Renewing):
        return _on_one_batch(target, start) if target.batches >= HEAD_START_BATCHES else start
    for _ in range(SETTLING_ROUNDS):
        target.centre_on(last := start)
        start = _on_one_batch(target, start, GLANCING)
        if (start - last).abs().max() < SETTLED_MOVE:
            break
    return start


def _on_one_batch(target: Target, start: Tensor, search: Search = ROUGH) -> Tensor:
    """The mode of one minibatch, from which a few Newton steps on everyone are enough."""
    share = SimpleNamespace(dimension=target.dimension, size=target.size // target.batches)
    share.value_and_gradient = partial(target.value_and_gradient, batch=0)
    return find_mode(cast(Target, share), start, search=search).approximation.centre


def find_modes(target: Target, start: Tensor) -> list[Mode]:
    """The modes that matter, the heaviest first, searching from `start` (dimension,) and again from far out."""
    first = find_mode(target, head_start(target, start))
    far = target.inflate(first.approximation.centre[None], INFLATION)
    # A start that far down the slope lies on no plateau.
    if not first.log_density - float(target.value_and_gradient(far)[0]) < 100 + target.dimension:
        return [first]
    second = find_mode(target, far[0])
    if first.approximation.whiten(second.approximation.centre[None]).norm() < 1:
        return [first]
    modes = sorted([first, second], key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - NEGLIGIBLE_LOG_MASS]


def find_mode(target: Target, position: Tensor, scale: Tensor | None = None, search: Search = ROUGH) -> Mode:
    """Climb by BFGS from `position` (dimension,). `scale` is a guess at that of the normal approximation."""
    value, gradient = (each[0] for each in target.value_and_gradient(position[None]))
    if not value.isfinite():
        raise InputError(
            "The model's density is not finite at the start. Look for extreme values in the data or the priors."
        )
    if scale is None:
        scale = torch.eye(target.dimension, dtype=position.dtype, device=position.device) / math.sqrt(target.size)
    age = REFRESH_EVERY
    for _ in range(search.iterations):
        if age >= REFRESH_EVERY:
            scale, age = _newton_scale(target, position, gradient, scale, search), 0
            inverse = scale @ scale.T
        direction = inverse @ gradient
        worthwhile = gradient @ direction > search.tolerance
        found = _line_search(target, position, value, gradient, direction) if worthwhile else None
        if found is None:
            if age == 0:
                return Mode(Gaussian(position, scale), float(value))
            age = REFRESH_EVERY
            continue
        step, change = found[0] - position, gradient - found[2]
        position, value, gradient = found
        if (curvature := step @ change) > 0:
            carried = inverse @ change
            inverse = inverse + (curvature + change @ carried) / curvature**2 * step.outer(step)
            inverse = inverse - (carried.outer(step) + step.outer(carried)) / curvature
        age += 1
    return Mode(Gaussian(position, scale), float(value), reached=False)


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


def _newton_scale(target: Target, position: Tensor, gradient: Tensor, scale: Tensor, search: Search) -> Tensor:
    """A square root of the inverse Hessian, from differences of gradients along the columns of the last one."""
    steps = search.difference * scale.T
    change = gradient - target.value_and_gradient(position + steps)[1]
    hessian = torch.linalg.solve(steps, change)
    curvatures, directions = torch.linalg.eigh((hessian + hessian.T) / 2)
    # The symmetric root, unlike the eigenvectors, moves little when the Hessian does.
    return directions * curvatures.abs().clamp(min=search.least_curvature).rsqrt() @ directions.T
