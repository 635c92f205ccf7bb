"""One transition of Hamiltonian Monte Carlo, for all chains in one tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.inference.target import Renewing, Target, normal_noise, uniform_noise
from jvtorch.inference.transport import Transport

STEP_JITTER = 0.25
RETRY_ERROR = 8.0  # an energy error beyond this is retried in smaller steps
RETRY_FACTOR = 3
DIVERGENT_ERROR = 1000.0


class Point(NamedTuple):
    """Where the chains are, in the transport map's standard coordinates and as positions."""

    standard: Tensor  # (chains, dimension)
    log_density: Tensor  # (chains,): of `standard`
    gradient: Tensor  # (chains, dimension): of that
    position: Tensor  # (chains, dimension)
    target_log_density: Tensor  # (chains,): of `position`
    target_gradient: Tensor  # (chains, dimension): of that

    def select(self, chains: Tensor) -> Point:
        """Some of the chains."""
        return Point(*(field[chains] for field in self))


class Transition(NamedTuple):
    """What happened to each chain, (chains,)."""

    acceptance: Tensor  # of the first attempt, which is what the step size governs
    is_divergent: Tensor
    energy: Tensor


class Dynamics(NamedTuple):
    """Hamiltonian motion on a target, in coordinates where it is close to the standard normal."""

    target: Target
    transport: Transport

    def at(self, standard: Tensor) -> Point:
        """Evaluate the target."""
        position, trail = self.transport.forward(standard)
        value, gradient = self.target.value_and_gradient(position)
        return Point(standard, *self.transport.pull(trail, value, gradient), position, value, gradient)

    def at_position(self, position: Tensor) -> Point:
        """Evaluate the target at positions."""
        return self.at(self.transport.inverse(position)[0])

    def of_chains(self, chains: Tensor) -> Dynamics:
        """For a batch of only these chains."""
        return self._replace(target=self.target.of_chains(chains)) if isinstance(self.target, Renewing) else self

    def integrate(self, point: Point, momentum: Tensor, step: Tensor, steps: int) -> tuple[Point, Tensor]:
        """Take `steps` steps of size `step` (chains, 1). Returns the end point and momentum.

        The standard normal's motion, a rotation, is solved exactly, and only what the target adds to
        it is split off as kicks (Shahbaba et al. 2014). A normal target needs one step for a new draw.
        """
        cosine, sine, half = step.cos(), step.sin(), step / 2
        for _ in range(steps):
            momentum = momentum + half * (point.gradient + point.standard)
            standard, momentum = cosine * point.standard + sine * momentum, cosine * momentum - sine * point.standard
            point = self.at(standard)
            momentum = momentum + half * (point.gradient + point.standard)
        return point, momentum

    def attempt(
        self, point: Point, momentum: Tensor, step: Tensor, steps: int, level: int
    ) -> tuple[Point, Tensor, Tensor]:
        """A trajectory with its steps divided `level` times over: its end, its momentum and its energy error."""
        end, final = self.integrate(point, momentum, step / RETRY_FACTOR**level, steps * RETRY_FACTOR**level)
        return end, final, (_energy(end, final) - _energy(point, momentum)).nan_to_num(torch.inf)

    def transition(
        self, point: Point, step_size: float, steps: int, retries: int, generator: torch.Generator
    ) -> tuple[Point, Transition]:
        """Propose and accept or reject, for every chain.

        A trajectory whose energy error is too large is retried in smaller steps, up to `retries` times, so
        that chains can enter and leave a stiff tail. The retry counts only if the reverse move would have
        been retried as often, which keeps detailed balance (delayed rejection; Modi, Barnett & Carpenter 2024).
        """
        momentum = normal_noise(generator, *point.standard.shape)
        jitter, threshold = uniform_noise(generator, 2, len(momentum))
        step = step_size * (1 + STEP_JITTER * (2 * jitter[:, None] - 1))
        end, _, error = self.attempt(point, momentum, step, steps, 0)
        acceptance, reversible = (-error).exp().clamp(max=1), torch.ones_like(error, dtype=torch.bool)
        for level in range(1, retries + 1):
            failed = (error.abs() > RETRY_ERROR).nonzero()[:, 0]
            if len(failed) == 0:
                break
            retried, final, error[failed] = self.of_chains(failed).attempt(
                point.select(failed), momentum[failed], step[failed], steps, level
            )
            end = Point(*(field.index_copy(0, failed, new) for field, new in zip(end, retried, strict=True)))
            settled = (error[failed].abs() <= RETRY_ERROR) | (level == retries)
            if settled.any():
                for coarser in range(level):
                    back = self.of_chains(failed[settled]).attempt(
                        retried.select(settled), -final[settled], step[failed[settled]], steps, coarser
                    )[2]
                    reversible[failed[settled]] &= back.abs() > RETRY_ERROR
        accept = reversible & (threshold.log() < -error)
        moved = Point(
            *(new.where(accept.view(-1, *[1] * (new.dim() - 1)), old) for new, old in zip(end, point, strict=True))
        )
        return moved, Transition(acceptance, error > DIVERGENT_ERROR, _energy(point, momentum) + error.where(accept, 0))


def _energy(point: Point, momentum: Tensor) -> Tensor:
    return 0.5 * momentum.square().sum(1) - point.log_density
