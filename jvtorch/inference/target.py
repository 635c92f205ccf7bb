"""What the inference methods know of a posterior."""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor


class Target(Protocol):
    """A log density over unconstrained float64 positions (chains, dimension)."""

    dimension: int
    size: int  # the number of independent units of data
    device: torch.device

    @property
    def batches(self) -> int:
        """The number of minibatches that the data are split into."""

    def value_and_gradient(self, position: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor]:
        """The log density (chains,), -inf where it overflows, and its gradient."""

    def model(self, batch: int | None = None) -> Tensor:
        """The same density as a Pyro model, which returns its one latent site, `position`."""

    def refine(self, position: Tensor, margin: float = 1.0) -> bool:
        """Check the density's accuracy at these draws. True if it had to change."""

    def inflate(self, position: Tensor, factor: float) -> Tensor:
        """Move positions toward where a second region of mass may lie."""


@runtime_checkable
class Renewing(Protocol):
    """A target that is an estimate from random points, which are part of each chain's state (pseudo-marginal MCMC)."""

    def centre_on(self, position: Tensor) -> None:
        """Place the points where they serve this position (dimension,) best."""

    def renew(self, position: Tensor) -> None:
        """Update each chain's points, given its position. From then on, a batch holds every chain in turn."""

    def of_chains(self, chains: Tensor) -> Target:
        """The target for a batch of only these chains."""

    def adapt(self, position: Tensor, noise: Tensor) -> None:
        """Tune the points to warm-up draws, and to the variance (dimension,) that renewal adds to their gradients."""


class Gaussian(NamedTuple):
    """A normal approximation: position = centre + scale @ standard normal."""

    centre: Tensor  # (dimension,)
    scale: Tensor  # (dimension, dimension)

    def colour(self, standard: Tensor) -> Tensor:
        """Standardised points (..., dimension) to positions."""
        return self.centre + standard @ self.scale.T

    def whiten(self, position: Tensor) -> Tensor:
        """Positions (points, dimension) to standardised points."""
        return torch.linalg.solve_ex(self.scale, (position - self.centre).T).result.T  # `solve` waits for a GPU


def normal_noise(generator: torch.Generator, *shape: int) -> Tensor:
    """Standard normal float64 numbers on the generator's device."""
    return torch.randn(shape, generator=generator, dtype=torch.float64, device=generator.device)


def uniform_noise(generator: torch.Generator, *shape: int) -> Tensor:
    """Uniform float64 numbers on the generator's device."""
    return torch.rand(shape, generator=generator, dtype=torch.float64, device=generator.device)
