"""A smooth map from the standard normal to an approximation of the posterior.

It is a full-rank normal followed by a few bends. SVI fits it as its guide; HMC moves in its coordinates,
where a skewed, curved posterior looks nearly normal and long steps are safe.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.inference.target import Gaussian

BENDS = 3
MOST_SKEW = 0.95


class Bend(NamedTuple):
    """y -> y + push sqrt(1 + t^2) with t = normal' y + offset: a planar flow (Rezende & Mohamed 2015).

    The push along `normal` skews that direction, and the push across it curves the others.
    """

    normal: Tensor  # (dimension,)
    offset: Tensor  # ()
    push: Tensor  # (dimension,)
    skew: Tensor  # (): normal' push, inside (-1, 1) so that the map is one to one

    @classmethod
    def from_weights(cls, weights: Tensor, frame: Gaussian) -> Bend:
        """From any 2 dimension + 1 numbers: a normal, a push and an offset in the frame's standard coordinates."""
        normal, push, offset = *weights[:-1].chunk(2), weights[-1]
        skew = MOST_SKEW * (normal @ push).tanh()
        push = push + normal * (skew - normal @ push) / (normal @ normal)
        normal = torch.linalg.solve_ex(frame.scale.T, normal).result
        return cls(normal, offset - normal @ frame.centre, frame.scale @ push, skew)

    def forward(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The image of points (..., dimension), and their t."""
        t = point @ self.normal + self.offset
        return point + (1 + t * t).sqrt()[..., None] * self.push, t

    def inverse(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The points with this image, and their t."""
        s, room = image @ self.normal + self.offset, 1 - self.skew**2
        t = (s - self.skew * (s * s + room).sqrt()) / room
        return image - (1 + t * t).sqrt()[..., None] * self.push, t

    def pull(self, t: Tensor, log_density: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """A log density and its gradient at the image, as those of the point, Jacobian included."""
        inverse_root = (1 + t * t).rsqrt()
        slope = t * inverse_root
        stretch = 1 + self.skew * slope
        along = slope * (gradient @ self.push) + self.skew * inverse_root**3 / stretch
        return log_density + stretch.log(), gradient + along[..., None] * self.normal


class Transport(NamedTuple):
    """position = bends(base.colour(standard))."""

    base: Gaussian
    bends: tuple[Bend, ...] = ()

    def forward(self, standard: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Positions (..., dimension), and the trail that `pull` needs."""
        position, trail = self.base.colour(standard), []
        for bend in self.bends:
            position, t = bend.forward(position)
            trail.append(t)
        return position, trail

    def inverse(self, position: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Standard coordinates (points, dimension), and the same trail."""
        trail: list[Tensor] = []
        for bend in reversed(self.bends):
            position, t = bend.inverse(position)
            trail.insert(0, t)
        return self.base.whiten(position), trail

    def pull(self, trail: list[Tensor], log_density: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """A log density over positions and its gradient, in standard coordinates and up to a constant."""
        for bend, t in zip(reversed(self.bends), reversed(trail), strict=True):
            log_density, gradient = bend.pull(t, log_density, gradient)
        return log_density, gradient @ self.base.scale

    def log_density(self, position: Tensor) -> Tensor:
        """The density at positions (points, dimension) of a standard normal sent through the map."""
        standard, trail = self.inverse(position)
        log_stretch = self.pull(trail, torch.linalg.slogdet(self.base.scale)[1], torch.zeros_like(position))[0]
        return -0.5 * (standard.square() + math.log(2 * math.pi)).sum(1) - log_stretch


def make_bends(weights: Tensor, frame: Gaussian) -> tuple[Bend, ...]:
    """Bends from weights (bends, 2 dimension + 1)."""
    return tuple(Bend.from_weights(row, frame) for row in weights)


def unbent_weights(standard: Tensor, gradient: Tensor) -> Tensor:
    """Weights (bends, 2 dimension + 1) of bends that do nothing yet, aimed where the target is least normal.

    Takes points and the target's gradients there, (points, dimension), in a frame's standard coordinates.
    """
    surprise = gradient + standard
    surprise = surprise / (1 + surprise.norm(dim=1, keepdim=True) / surprise.norm(dim=1).median().clamp(min=1e-9) / 3)
    normals = torch.linalg.eigh(surprise.T @ surprise)[1].T.flip(0)[:BENDS].flip(0)
    normals = normals * normals.sum(1, keepdim=True).sign()  # an eigenvector's sign is arbitrary
    return torch.nn.functional.pad(normals, (0, standard.shape[1] + 1))
