"""Run HMC: warm up until settled, then draw until converged."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from jvtorch.inference.adaptation import LARGEST_STEP, adapt_step, adapt_transport
from jvtorch.inference.diagnostics import chain_diagnostics, shortfall
from jvtorch.inference.hmc import Dynamics, Point, Transition
from jvtorch.inference.mode import Mode
from jvtorch.inference.target import Renewing, Target, normal_noise, uniform_noise
from jvtorch.inference.transport import Transport

WINDOWS = (160, 320, 480, 800, 1600, 3200)  # warm-up draws, over all chains, between updates of the map
LEAST_WINDOW = 20  # iterations
FINAL_WINDOW = 20  # iterations that tune only the step size
FIRST_DRAWS = 250  # per chain, before the first look at convergence
LEAST_TOTAL_DRAWS = 2000
MAX_STEPS = 64
OVERSHOOT = 1.08  # of a trajectory's length, which makes up for the rejections
RETRIES = 3
CHECKED_DRAWS = 10
FIRST_STEP = 0.7
# A large cohort's posterior is often so near normal that one step gives an independent draw.
NORMAL_FROM_SIZE, NORMAL_DIVERGENCE, NORMAL_WINDOW, NORMAL_TOTAL_DRAWS = 10_000, 0.3, 8, 1000


@dataclass
class SamplerState:
    """All that a run needs to go on, with the generator's state."""

    transport: Transport
    point: Point
    step_size: float = FIRST_STEP
    suspect_step: float = 0.25  # a step size below this has the quadrature checked
    length: float = math.pi / 2
    phase: str = "adapting"  # then "final", which tunes only the step size, then "sampling"
    nearly_normal: bool = False  # whether the mode's own normal serves as the map, with no adapting
    window: int = 0
    warmup_iterations: int = 0
    gradients: int = 0  # per chain, retries aside
    goal: int = 0  # draws per chain at the next look at convergence
    records: list[Tensor] = field(default_factory=list)  # a tensor (chains, width) per iteration of this window
    noise: Tensor | float = 0.0  # (dimension,): this window's sum of the variance that renewal adds to the gradient

    @property
    def warming_up(self) -> bool:
        """Whether draws are still being discarded."""
        return self.phase != "sampling"

    def kept(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Positions (chains, draws, dimension) and the sampler's statistics (chains, draws)."""
        table = torch.stack(self.records[: self.goal], 1)
        lp, acceptance, diverging, energy = table[..., -4:].unbind(2)
        statistics = {"lp": lp, "acceptance_rate": acceptance, "diverging": diverging > 0, "energy": energy}
        return table[..., :-4], statistics


def start_sampler(target: Target, modes: list[Mode], chains: int, generator: torch.Generator) -> SamplerState:
    """Spread the chains over the modes, and push every fourth as far toward a plateau as the density allows."""
    noise = normal_noise(generator, chains, target.dimension)
    centres = torch.stack([modes[chain % len(modes)].approximation.centre for chain in range(chains)])
    position = torch.stack([modes[chain % len(modes)].approximation.colour(noise[chain]) for chain in range(chains)])
    lowest = modes[-1].log_density - 2 * target.dimension - 10
    for _ in range(20):  # a normal approximation can reach where a skewed posterior does not
        too_low = target.value_and_gradient(position)[0] < lowest
        if not too_low.any():
            break
        position = position.where(~too_low[:, None], (position + centres) / 2)
    for _ in range(6 if chains >= 4 else 0):
        farther = target.inflate(position[3::4], 1.4)
        position[3::4] = farther.where(target.value_and_gradient(farther)[0][:, None] > lowest, position[3::4])
    transport = Transport(modes[0].approximation)
    point = Dynamics(target, transport).at_position(position)
    divergence = float((point.gradient + point.standard).square().sum(1).mean())
    is_normal = target.size >= NORMAL_FROM_SIZE and len(modes) == 1 and divergence < NORMAL_DIVERGENCE
    if is_normal and not isinstance(target, Renewing):
        return SamplerState(transport, point, LARGEST_STEP, phase="final", nearly_normal=True)
    return SamplerState(transport, point)


def run_sampler(
    target: Target,
    state: SamplerState,
    generator: torch.Generator,
    report: Callable[[Tensor], np.ndarray],
    draws: int | None,
    max_draws: int,
) -> Iterator[None]:
    """Advance `state`, yielding after each iteration, when it is fit to be saved.

    Keeps `draws` per chain or, given None, goes on until the parameters that `report` computes from
    positions have converged or `max_draws` is reached. The chains do not depend on where they will stop.
    """
    chains = len(state.point.standard)
    each, total = (FIRST_DRAWS // 2, NORMAL_TOTAL_DRAWS) if state.nearly_normal else (FIRST_DRAWS, LEAST_TOTAL_DRAWS)
    state.goal = draws or min(max_draws, max(state.goal, each, math.ceil(total / chains)))
    while True:
        while state.warming_up or len(state.records) < state.goal:
            (_warm_up if state.warming_up else _draw)(target, state, generator)
            yield
        position = state.kept()[0]
        missing = 0.0 if draws or state.goal >= max_draws else shortfall(chain_diagnostics(report(position)))
        if missing > 1:
            state.goal = min(max_draws, math.ceil(state.goal * min(2.0, 1.2 * missing)))
        elif target.refine(_some(position)):
            state.records, state.point = [], Dynamics(target, state.transport).at(state.point.standard)
        else:
            return


def _some(position: Tensor) -> Tensor:
    flat = position.flatten(0, 1)
    return flat[torch.linspace(0, len(flat) - 1, CHECKED_DRAWS, device=flat.device).long()]


def _plan(state: SamplerState, generator: torch.Generator) -> tuple[float, int]:
    """The size and the random number of a trajectory's steps.

    Warm-up keeps to the size that it tunes. Later the steps divide the length evenly, since a turn that is too short
    or too long leaves a chain about as far into the tails as it was.
    """
    (jitter, rounding), needed = uniform_noise(generator, 2).tolist(), state.length / state.step_size
    if state.warming_up:
        return state.step_size, min(MAX_STEPS, max(1, int(needed * (0.85 + 0.5 * jitter) + rounding)))
    steps = max(1, int(needed + 0.3 + 0.5 * rounding))
    return min(LARGEST_STEP, OVERSHOOT * state.length / steps), min(MAX_STEPS, steps)


def _move(target: Target, state: SamplerState, generator: torch.Generator, retries: int) -> Transition:
    """One transition, after any renewal."""
    step_size, steps = _plan(state, generator)
    state.gradients += steps
    dynamics = Dynamics(target, state.transport)
    if isinstance(target, Renewing):
        target.renew(state.point.position)
        before, state.point = state.point, dynamics.at(state.point.standard)
        if state.phase == "adapting" and state.records:
            state.noise = state.noise + (state.point.gradient - before.gradient).square().mean(0).clamp(max=20) / 2
        state.gradients += 1
    state.point, transition = dynamics.transition(state.point, step_size, steps, retries, generator)
    return transition


def _draw(target: Target, state: SamplerState, generator: torch.Generator) -> None:
    transition = _move(target, state, generator, RETRIES)
    state.records.append(torch.column_stack([state.point.position, state.point.target_log_density, *transition]))


def _warm_up(target: Target, state: SamplerState, generator: torch.Generator) -> None:
    transition = _move(target, state, generator, 1)
    is_final = state.phase == "final"
    age = len(state.records) + FINAL_WINDOW * is_final
    state.step_size = adapt_step(state.step_size, float(transition.acceptance.mean()), age)
    state.records.append(torch.cat([state.point.position, state.point.target_gradient], 1))
    state.warmup_iterations += 1
    chains = len(state.point.standard)
    if state.step_size < state.suspect_step and len(state.records) > CHECKED_DRAWS:  # past the first rejections
        # An inexact rule's gradient is not quite that of its value, and no step is short enough to make up for it.
        recent = torch.stack(state.records[-2:])[..., : target.dimension]
        if target.refine(_some(recent), margin=max(0.25, 2 * state.suspect_step)):
            state.step_size, state.point = FIRST_STEP / 2, Dynamics(target, state.transport).at(state.point.standard)
        state.suspect_step /= 2
    final_window = NORMAL_WINDOW if state.nearly_normal else FINAL_WINDOW
    if len(state.records) < (final_window if is_final else max(WINDOWS[state.window] // min(chains, 16), LEAST_WINDOW)):
        return

    position, gradient = torch.stack(state.records)[len(state.records) // 5 :].chunk(2, 2)
    if is_final:
        target.refine(_some(position), margin=0.7)
        state.phase = "sampling"
    else:
        state.transport, state.length, settled = adapt_transport(state.transport, position, gradient, state.window > 0)
        if (settled and state.window > 0) or state.window + 1 >= len(WINDOWS):
            state.phase = "final"
        if isinstance(target, Renewing):
            target.adapt(position.flatten(0, 1), torch.as_tensor(state.noise) / len(state.records))
        state.window, state.noise = state.window + 1, 0.0
    state.records, state.point = [], Dynamics(target, state.transport).at_position(state.point.position)
