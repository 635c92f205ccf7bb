"""Stochastic variational inference with Pyro, from the mode, with a stopping rule and Pareto k-hat."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from torch import Tensor

from jvtorch.inference.adaptation import adapt_transport
from jvtorch.inference.diagnostics import smooth_weights
from jvtorch.inference.target import Gaussian, Target, normal_noise, uniform_noise
from jvtorch.inference.transport import Transport, make_bends, unbent_weights
from jvtorch.tensors import map_tensors

PARTICLES = 8
WIDENING = 0.7
LEAST_WEIGHED, FIRST_WEIGHED, WEIGHED_PER_DIMENSION = 500, 100, 30
BEND_DAMPING = 2.0  # the bends' weights move this many times slower than the rest
WEIGHING_BUDGET = 20_000_000  # subjects times draws
STAGE_STEPS = 40
MAX_STAGES = 40
FIRST_RATE, LAST_RATE = 0.06, 0.02
CLOSE_DIVERGENCE = 0.3
TOLERANCE = 0.1  # the most that a stage may move any mean, in SDs, or any log SD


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

    def guide(self, noise: Tensor) -> Guide:
        """The current approximation, about to transform `noise` (draws, dimension)."""
        return Guide(_transport(self.start, self.weights), noise)


def start_svi(target: Target, start: Gaussian, generator: torch.Generator) -> VariationalState:
    """Begin at the normal approximation, with the bends aimed where it fits worst."""
    noise = normal_noise(generator, (4 if target.batches == 1 else 1) * PARTICLES, target.dimension)
    gradient = target.value_and_gradient(start.colour(noise))[1] @ start.scale
    bends = BEND_DAMPING * unbent_weights(noise, gradient)
    weights = torch.cat([noise.new_zeros(target.dimension * (target.dimension + 1)), bends.flatten()])
    # Where the start is nearly right, long steps on minibatches would only add noise.
    is_close = target.batches > 1 and (gradient + noise).square().sum(1).mean() < CLOSE_DIVERGENCE
    return VariationalState(start, weights, LAST_RATE / 4 if is_close else FIRST_RATE)


def run_svi(target: Target, state: VariationalState, generator: torch.Generator) -> Iterator[None]:
    """Advance `state` stage by stage, until one at the lowest rate leaves the guide where it was."""
    probe = normal_noise(torch.Generator(target.device).manual_seed(0), 1000, target.dimension)
    corrections = _control_variates(target, state.start.centre)
    while not state.settled and state.stages < MAX_STAGES:
        before = state.guide(probe).rsample()
        state.weights = _stage(target, state, corrections, generator)
        after = state.guide(probe).rsample()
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
        weights = pyro.param("weights", state.weights.clone()).clone()
        weights.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))  # from a particle that overflowed
        with pyro.plate("particles", PARTICLES):
            pyro.sample("position", Guide(_transport(state.start, weights), noise))

    total = torch.zeros_like(state.weights)
    optimiser = ClippedAdam({"lr": state.rate, "betas": (0.8, 0.95), "clip_norm": 10.0 * PARTICLES})
    with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.enable_grad():
        svi = SVI(model, guide, optimiser, Trace_ELBO())
        for step in range(STAGE_STEPS):
            half = normal_noise(generator, PARTICLES // 2, target.dimension)
            batch = None if corrections is None else int(uniform_noise(generator, 1) * target.batches)
            svi.step(torch.cat([half, -half]), batch)
            if step >= STAGE_STEPS // 2:
                total += pyro.param("weights").detach()
    return total / (STAGE_STEPS - STAGE_STEPS // 2)


class Approximation(NamedTuple):
    """Draws from a finished guide."""

    position: Tensor  # (draws, dimension)
    pareto_k: float


class _Weighed(NamedTuple):
    position: Tensor  # (draws, dimension)
    gradient: Tensor  # (draws, dimension): the target's
    weights: Tensor  # (draws,): Pareto-smoothed, summing to 1
    pareto_k: float

    def resample(self, draws: int, generator: torch.Generator) -> Tensor:
        """Indices drawn systematically by weight, in random order."""
        levels = (uniform_noise(generator, draws).argsort() + uniform_noise(generator, 1)) / draws
        return torch.searchsorted(self.weights.cumsum(0), levels).clamp(max=len(self.weights) - 1)


@torch.no_grad()
def draw_approximation(
    target: Target, state: VariationalState, draws: int, generator: torch.Generator
) -> Approximation:
    """Draw from the guide and judge the result by Pareto k-hat (Yao et al. 2018).

    A variational guide is too narrow where the posterior is skewed, so importance sampling corrects it: a first
    round refits the map, and a second gives the draws. A cohort too large to weigh every draw takes the map's own,
    and its second round only judges; where the guide is clearly good, a few draws say so and nothing is refitted.
    """
    transport, is_large = _transport(state.start, state.weights), draws * target.size > WEIGHING_BUDGET

    def unweighed(judged: _Weighed) -> Approximation:
        return Approximation(transport.forward(normal_noise(generator, draws, target.dimension))[0], judged.pareto_k)

    if is_large:
        glance = _weigh(target, transport, FIRST_WEIGHED, False, generator)
        if glance.pareto_k < 0.6 and glance.weights.square().sum() < 1.5 / FIRST_WEIGHED:
            return unweighed(glance)
    count = max(LEAST_WEIGHED, WEIGHED_PER_DIMENSION * target.dimension)
    first = _weigh(target, transport, count, True, generator)
    if first.weights.square().sum() < 1 / (3 * target.dimension):
        chosen = first.resample(count, generator)
        transport = adapt_transport(
            transport, first.position[chosen, None], first.gradient[chosen, None], True
        ).transport
    if is_large:
        return unweighed(_weigh(target, transport, LEAST_WEIGHED, False, generator))
    second = _weigh(target, transport, max(draws, LEAST_WEIGHED), True, generator)
    return Approximation(second.position[second.resample(draws, generator)], second.pareto_k)


def _weigh(target: Target, transport: Transport, draws: int, widen: bool, generator: torch.Generator) -> _Weighed:
    """Propose from the map and weigh. With `widen`, half the proposals are spread out, most along the bends."""
    noise = normal_noise(generator, draws, target.dimension)
    log_mixture = noise.new_zeros(())
    if widen:
        stretch = torch.eye(target.dimension, dtype=noise.dtype, device=noise.device) * (
            1 + 0.7 / math.sqrt(target.dimension)
        )
        if transport.bends:
            axes = torch.linalg.qr(torch.stack([bend.normal @ transport.base.scale for bend in transport.bends], 1)).Q
            stretch = stretch + WIDENING * axes @ axes.T
        noise[::2] = noise[::2] @ stretch
        narrowed = torch.linalg.solve(stretch, noise.T).T
        log_mixture = torch.nn.functional.softplus(0.5 * (noise.square() - narrowed.square()).sum(1) - stretch.logdet())
    position = transport.forward(noise)[0]
    value, gradient = target.value_and_gradient(position)
    log_weights = (value - transport.log_density(position) - log_mixture).nan_to_num(-1e300, neginf=-1e300)
    smoothed, pareto_k = smooth_weights(log_weights.cpu().numpy())
    return _Weighed(position, gradient, position.new_tensor(smoothed).softmax(0), float(pareto_k))
