"""Stochastic variational inference with Pyro, from the mode, with a stopping rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from torch import Tensor
from torch.optim.adam import adam

from jvtorch.inference.target import Gaussian, Target, normal_noise, uniform_noise
from jvtorch.inference.transport import Transport, make_bends, unbent_weights
from jvtorch.runtime.tensors import map_tensors

PARTICLES = 8
BEND_DAMPING = 2.0  # the bends' weights move this many times slower than the rest
STAGE_STEPS = 20
MAX_STAGES = 80
FIRST_RATE, LAST_RATE, CLOSE_RATE = 0.12, 0.04, 0.005
CLOSE_DIVERGENCE = 0.3
CLIP = 10.0 * PARTICLES
ADAM: dict[str, Any] = {"beta1": 0.8, "beta2": 0.95, "eps": 1e-8, "weight_decay": 0}
ADAM |= dict.fromkeys(("amsgrad", "maximize", "foreach"), False)
TOLERANCE = 0.15  # the most that a stage may move any mean, in SDs, or any log SD


class Guide(dist.TorchDistribution):
    """Given noise (draws, dimension), sent through a transport map. Randomness thus stays in one generator.

    `log_prob` passes no gradient to the map, which leaves the ELBO's gradient unbiased and makes its noise
    vanish as the guide nears the posterior (Roeder, Wu & Duvenaud 2017).
    """

    support = dist.constraints.real_vector
    arg_constraints: dict[str, dist.constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, transport: Transport, noise: Tensor) -> None:
        self.transport, self.noise = transport, noise
        super().__init__(noise.shape[:1], noise.shape[1:], validate_args=False)

    def rsample(self, sample_shape: object = ()) -> Tensor:
        """The positions (draws, dimension)."""
        return self.transport.forward(self.noise)[0]

    def log_prob(self, value: Tensor) -> Tensor:
        """The log density at positions (draws, dimension)."""
        return map_tensors(Tensor.detach, self.transport).log_density(value)


def _transport(start: Gaussian, weights: Tensor) -> Transport:
    """The map for flat weights: a shift, a mixing matrix and the bends, all relative to `start`."""
    dimension = len(start.centre)
    shift, mixing, bends = weights.tensor_split([dimension, dimension * (dimension + 1)])
    mixing = mixing.view(dimension, dimension)
    mixing = mixing.tril(-1) / math.sqrt(dimension) + (mixing.diagonal() / 2).exp().diag()
    bends = bends.view(-1, 2 * dimension + 1) / BEND_DAMPING
    # Each bend's average push is taken back, so that it does not fight the shift.
    shift = shift - bends[:, dimension:-1].sum(0) * 1.35
    return Transport(Gaussian(start.colour(shift), start.scale @ mixing), make_bends(bends, start))


@dataclass
class VariationalState:
    """All that a run needs to go on, with the generator's state. Each stage starts a fresh optimiser."""

    start: Gaussian
    weights: Tensor
    rate: float = FIRST_RATE
    stages: int = 0
    settled: bool = False

    @property
    def transport(self) -> Transport:
        """The current approximation."""
        return _transport(self.start, self.weights)


def start_svi(target: Target, start: Gaussian, generator: torch.Generator) -> VariationalState:
    """Begin at the normal approximation, with the bends aimed where it fits worst."""
    noise = normal_noise(generator, (4 if target.batches == 1 else 1) * PARTICLES, target.dimension)
    gradient = target.value_and_gradient(start.colour(noise))[1] @ start.scale
    bends = BEND_DAMPING * unbent_weights(noise, gradient)
    weights = torch.cat([noise.new_zeros(target.dimension * (target.dimension + 1)), bends.flatten()])
    # Where the start is nearly right, long steps on minibatches would only add noise.
    is_close = target.batches > 1 and (gradient + noise).square().sum(1).mean() < CLOSE_DIVERGENCE
    return VariationalState(start, weights, CLOSE_RATE if is_close else FIRST_RATE)


def run_svi(target: Target, state: VariationalState, generator: torch.Generator) -> Iterator[None]:
    """Advance `state` stage by stage, until one at the lowest rate leaves the guide where it was."""
    probe = normal_noise(torch.Generator(target.device).manual_seed(0), 1000, target.dimension)
    corrections = _control_variates(target, state.start.centre)
    while not state.settled and state.stages < MAX_STAGES:
        before = state.transport.forward(probe)[0]
        state.weights = _stage(target, state, corrections, generator)
        after = state.transport.forward(probe)[0]
        moves = torch.cat([(after.mean(0) - before.mean(0)) / after.std(0), (after.std(0) / before.std(0)).log()])
        change, state.stages = float(moves.abs().max()), state.stages + 1
        if change < TOLERANCE and state.rate <= LAST_RATE:
            state.settled = not target.refine(after[:10])
        elif change < 3 * TOLERANCE:
            state.rate = min(state.rate, max(LAST_RATE / 2, state.rate / 3))
        yield


def _control_variates(target: Target, centre: Tensor) -> Tensor | None:
    """What each scaled-up minibatch's gradient lacks of the whole cohort's at the mode, (batches, dimension)."""
    if target.batches == 1:
        return None
    gradients = torch.cat([target.value_and_gradient(centre[None], batch)[1] for batch in range(target.batches)])
    return target.batches * (gradients.mean(0) - gradients)


def _stage(target: Target, state: VariationalState, corrections: Tensor | None, generator: torch.Generator) -> Tensor:
    """Some steps of SVI. Returns the weights averaged over the second half."""

    def model(noise: Tensor, batch: int | None) -> None:
        with pyro.plate("particles", PARTICLES):
            position = target.model(batch)
            if corrections is not None:
                pyro.factor("control_variate", (position - state.start.centre) @ corrections[batch])

    def guide(noise: Tensor, batch: int | None) -> None:
        with pyro.plate("particles", PARTICLES):
            pyro.sample("position", Guide(_transport(state.start, weights), noise))

    weights, (total, mean, square) = state.weights.clone(), state.weights.new_zeros(3, len(state.weights))
    steps, loss = torch.zeros(()), Trace_ELBO().differentiable_loss
    for step in range(STAGE_STEPS):
        half = normal_noise(generator, PARTICLES // 2, target.dimension)
        batch = None if corrections is None else int(uniform_noise(generator, 1) * target.batches)
        with pyro.validation_enabled(False), torch.enable_grad():
            weights.requires_grad_()
            (gradient,) = torch.autograd.grad(loss(model, guide, torch.cat([half, -half]), batch), weights)
        gradient = gradient.nan_to_num(0, 0, 0).clamp(-CLIP, CLIP)  # a particle may have overflowed
        weights = weights.detach()
        # An optimiser object would first spend over a second importing torch's compiler.
        adam([weights], [gradient], [mean], [square], [], [steps], lr=state.rate, **ADAM)
        if step >= STAGE_STEPS // 2:
            total += weights
    return total / (STAGE_STEPS - STAGE_STEPS // 2)
