"""Linear algebra on small matrices whose entries are whole tensors.

Unrolling over the few random terms leaves only elementwise operations along the subject axis, which
vectorise and fuse. Batched `torch.linalg` calls on 3 x 3 matrices are many times slower.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul
from typing import NamedTuple

import torch
from torch import Tensor

type Vector = Sequence[Tensor]
type Matrix = Sequence[Vector]


def total(terms: Vector) -> Tensor:
    """The sum of tensors, without the `0 +` of the built-in."""
    return reduce(add, terms) if len(terms) else torch.zeros((), dtype=torch.float32, device="cpu")


def dot(left: Vector, right: Vector) -> Tensor:
    """The inner product."""
    return total([a * b for a, b in zip(left, right, strict=True)])


class ShiftedSystem:
    """The factorisation M = shift I + A = L D L' of a symmetric matrix given by its lower triangle."""

    def __init__(self, lower_triangle: Matrix, shift: Tensor) -> None:
        self.lower: list[list[Tensor]] = []
        self.inverse_pivots: list[Tensor] = []
        for row in lower_triangle:
            swept = self.sweep(row[:-1])
            multipliers = [entry * pivot for entry, pivot in zip(swept, self.inverse_pivots, strict=True)]
            remainder = row[-1] - dot(swept, multipliers) if swept else row[-1]
            self.lower.append(multipliers)
            self.inverse_pivots.append(1 / (remainder + shift))

    def sweep(self, vector: Vector) -> list[Tensor]:
        """L^-1 times `vector`."""
        swept: list[Tensor] = []
        for entry, row in zip(vector, self.lower, strict=True):
            swept.append(entry - dot(row, swept) if swept else entry)
        return swept

    def weigh(self, swept: Vector) -> list[Tensor]:
        """D^-1 times a swept vector: `dot(weigh(sweep(a)), sweep(b))` is a' M^-1 b."""
        return [entry * pivot for entry, pivot in zip(swept, self.inverse_pivots, strict=True)]

    def solve(self, swept: Vector) -> list[Tensor]:
        """M^-1 times the vector that was swept."""
        solution = self.weigh(swept)
        for row in reversed(range(len(solution))):
            for column in range(row):
                solution[column] = solution[column] - self.lower[row][column] * solution[row]
        return solution

    def inverse_trace(self) -> Tensor:
        """The trace of M^-1, from the columns of L^-1."""
        terms = list(self.inverse_pivots)
        for start in range(len(terms)):
            below: list[Tensor] = []
            for row in range(start + 1, len(self.lower)):
                known = self.lower[row][start + 1 :]
                below.append(self.lower[row][start] - dot(known, below) if below else self.lower[row][start])
                terms.append(below[-1].square() * self.inverse_pivots[row])
        return total(terms)

    def log_shrinkage(self, shift: Tensor) -> Tensor:
        """log det(shift M^-1). One logarithm serves three pivots; more could underflow."""
        ratios = [shift * pivot for pivot in self.inverse_pivots]
        products = [reduce(mul, ratios[start : start + 3]) for start in range(0, len(ratios), 3)]
        return total([(product + torch.finfo(shift.dtype).tiny).log() for product in products])


class Conditional(NamedTuple):
    """A normal vector at several points. The axes after its own are (points, chains, nodes, subjects)."""

    mean: Tensor  # (q, ...)
    covariance: Tensor  # (q, q, ...)

    def along(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        """The vector's covariance (q, ...) with its product with `direction` (q, ...), and that product's variance."""
        towards = (self.covariance * direction).sum(1)
        return towards, (towards * direction).sum(0)

    def _gain(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        towards, variance = self.along(direction)
        variance = variance.clamp(min=10 * torch.finfo(variance.dtype).eps * direction.square().sum(0) + 1e-30)
        return towards / variance, variance

    def fix(self, direction: Tensor, score: Tensor) -> Conditional:
        """Condition on the product with `direction` being `score` SDs above its mean."""
        gain, variance = self._gain(direction)
        step = gain * variance.sqrt()
        return Conditional(self.mean + step * score, self.covariance - step[:, None] * step)

    def move(self, draw: Tensor, direction: Tensor, value: Tensor) -> Tensor:
        """Turn a draw of the vector into one given that its product with `direction` is `value`."""
        return draw + self._gain(direction)[0] * (value - (direction * draw).sum(0))
