"""A block of parameters: all that samplers, priors, summaries and Wald intervals need to know of them.

Samplers move free numbers. A block turns those into its fields of a `Population`, in "working" units, where the
marker is a standardised residual and the designs are orthonormal. From there it reports them in the user's units.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from jvtorch.parameters.priors import FLAT_SD, Choice, StandardT, group_of
from jvtorch.runtime.tensors import HoldsTensors, map_tensors

type Fields = dict[str, Tensor]  # some of a `Population`'s


class Support(NamedTuple):
    """The values that a parameter can take, and the scale on which its Wald interval is symmetric."""

    low: float = -math.inf
    high: float = math.inf
    link: Callable[[Tensor], Tensor] = torch.clone
    unlink: Callable[[Tensor], Tensor] = torch.clone
    increasing: bool = False  # whether each of its group exceeds the one before


REAL, INCREASING, POSITIVE = Support(), Support(increasing=True), Support(0, math.inf, torch.log, torch.exp)
CORRELATION = Support(-1, 1, lambda value: value.clamp(-1 + 1e-16, 1 - 1e-16).atanh(), torch.tanh)
FRACTION = Support(0, 1, lambda value: -(-value.clamp(min=1e-300).log()).log(), lambda value: (-(-value).exp()).exp())


class Parameter(NamedTuple):
    """A row of a summary."""

    name: str
    support: Support = REAL
    optional: bool = False  # whether a simulation takes it as zero unless it is given

    def choice(self, choices: Mapping[str, Choice]) -> Choice | None:
        """The user's prior for it, or for its group."""
        return choices.get(self.name, choices.get(group_of(self.name)))


class Labels(NamedTuple):
    """The names of the designs' columns and of the outcome's classes, which parameters are named after."""

    fixed: Sequence[str]
    variance: Sequence[str]
    effects: Sequence[str]
    effect_covariates: Sequence[str]
    classes: Sequence[str]
    between: Sequence[str]
    parts: Sequence[Labels] = ()  # see `Population`


class Population(NamedTuple):
    """Population parameters in working units, for a batch of chains."""

    mean: Tensor  # (chains, p)
    log_variance: Tensor  # (chains, 1 + s): its mean at the cohort's average covariates, then its slopes
    shift: Tensor  # (chains, f): of the subject effects' means, by covariates
    scale_tril: Tensor  # (chains, q + 1, q + 1): the Cholesky factor of the effects' covariance
    residual: Tensor  # (chains, ...): see `Residuals`
    ancillary: Tensor  # (chains, a): see `Family`
    outcome: Tensor  # (chains, columns): for each linear predictor in turn
    noise: Tensor | None = None  # (chains, ...): see `MarkerDistribution`
    curve: Tensor | None = None  # (chains, ...): see `RisingCurve`
    between: Tensor | None = None  # (chains, w): see `BetweenVariance`
    parts: tuple[Population, ...] = ()  # of a composite model, which itself has only `scale_tril`: markers, outcomes

    @classmethod
    def of(cls, found: Fields) -> Population:
        """A part's fields are named as in `2.mean`. Those that are lacking have no columns."""
        own, parts = dict[str, Tensor](), defaultdict[str, Fields](dict)
        for key, value in found.items():
            part, _, name = key.rpartition(".")
            (parts[part] if part else own)[name] = value
        if lacking := [name for name in cls._fields if name not in own and name not in cls._field_defaults]:
            own |= dict.fromkeys(lacking, value.new_zeros(len(value), 0))
        return cls(**own, parts=tuple(cls.of(parts[index]) for index in sorted(parts, key=int)))

    def fields(self) -> Fields:
        """Undo `of`."""
        own = {name: each for name, each in self._asdict().items() if isinstance(each, Tensor)}
        return own | {
            f"{at}.{name}": each for at, part in enumerate(self.parts) for name, each in part.fields().items()
        }

    @property
    def covariance(self) -> Tensor:
        """The covariance of (b, u), (chains, q + 1, q + 1)."""
        return self.scale_tril @ self.scale_tril.mT

    @property
    def reached(self) -> Tensor:
        """The weights (chains, p + 1) that turn a fixed design and the marker into residuals."""
        return torch.nn.functional.pad(-self.mean, (0, 1), value=1)

    def select(self, chains: slice) -> Population:
        """Some of the batch."""
        return map_tensors(lambda field: field[chains], self)

    def average(self) -> Population:
        """The batch's mean, as a batch of one."""
        return map_tensors(lambda field: field.mean(0, keepdim=True), self)

    def repeat(self, count: int) -> Population:
        """The batch so many times over."""
        return map_tensors(lambda field: field.repeat(count, *[1] * (field.dim() - 1)), self)


@dataclass(frozen=True)
class BlockPrior(HoldsTensors):
    """A block's prior: some numbers that are standard t after an affine map, and any further terms."""

    standard: StandardT

    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        """The numbers for `standard`, each (chains, ...), and the further log densities, each (chains,)."""
        raise NotImplementedError

    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        """Add independent draws to those of the blocks before."""
        raise NotImplementedError


@dataclass(frozen=True)
class Block(HoldsTensors):
    """It has as many free numbers as parameters. Tensors lead with an axis of chains."""

    @property
    def size(self) -> int:
        """The number of parameters."""
        raise NotImplementedError

    def parameters(self, labels: Labels) -> list[Parameter]:
        """In the order of `report`."""
        raise NotImplementedError

    def start(self) -> Tensor:
        """Free numbers (size,) to start a search from."""
        return torch.zeros(self.size, dtype=torch.float64)

    def constrain(self, free: Tensor, found: Fields) -> Tensor | None:
        """Add its fields to those of the blocks before. Returns any log Jacobian (chains,), up to a constant."""
        raise NotImplementedError

    def unconstrain(self, found: Fields) -> Tensor:
        """Undo `constrain`."""
        raise NotImplementedError

    def report(self, population: Population) -> Tensor:
        """Its parameters in the user's units."""
        raise NotImplementedError

    def restore(self, values: Tensor) -> Fields:
        """Undo `report`."""
        raise NotImplementedError

    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> BlockPrior:
        """The user's priors for its `parameters`, and the defaults for the rest."""
        raise NotImplementedError

    def outward(self, free: Tensor) -> Tensor:
        """The way toward each free number's boundary: -1, 1, or 0 where it has none."""
        return torch.zeros_like(free)

    def inside(self, free: Tensor) -> Tensor:
        """Free numbers kept so far from their boundary that a covariance can be factored."""
        return free


@dataclass(frozen=True)
class FieldBlock(Block):
    """A block whose free numbers are one field of `Population`, and by default independent normals about zero."""

    field: ClassVar[str]
    prior_sd: ClassVar[float] = 1.0

    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Its parameters in the user's units, and the log of each one's slope in its own free number."""
        raise NotImplementedError

    def to_free(self, values: Tensor) -> Tensor:
        """Undo `with_slopes`."""
        raise NotImplementedError

    @override
    def constrain(self, free: Tensor, found: Fields) -> None:
        found[self.field] = free

    @override
    def unconstrain(self, found: Fields) -> Tensor:
        return found[self.field]

    @override
    def report(self, population: Population) -> Tensor:
        return self.with_slopes(getattr(population, self.field))[0]

    @override
    def restore(self, values: Tensor) -> Fields:
        return {self.field: self.to_free(values)}

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> FieldPrior:
        own = {each: each.choice(choices) for each in parameters}
        sd = torch.tensor([FLAT_SD if choice else self.prior_sd for choice in own.values()], dtype=torch.float64)
        return FieldPrior(StandardT.normal(sd.square().diag()), self, own, StandardT.chosen(list(own.values())))


@dataclass(frozen=True)
class FieldPrior(BlockPrior):
    """The user's priors are on the reported parameters, so they stand apart from `standard`."""

    block: FieldBlock
    own: dict[Parameter, Choice | None]
    stated: StandardT

    @override
    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        free = getattr(population, self.block.field)
        return [free], [self.stated.log_density_through(*self.block.with_slopes(free))] if any(
            self.own.values()
        ) else []

    @override
    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        found[self.block.field] = free = self.standard.draw(count, random)
        if any(self.own.values()):
            found |= self.block.restore(redraw(self.block.with_slopes(free)[0], self.own, random))


def redraw(values: Tensor, own: Mapping[Parameter, Choice | None], random: np.random.Generator) -> Tensor:
    """Values (count, parameters), with those that have a prior of the user's drawn from it."""
    values = values.clone()
    for column, ((_, support, _), choice) in zip(values.T, own.items(), strict=True):
        if choice:
            column[:] = torch.from_numpy(choice.draw(support.low, support.high, len(values), random))
    return values


class Affine(NamedTuple):
    """The user's coefficients are origin + basis @ working."""

    basis: Tensor  # (k, k)
    origin: Tensor  # (k,)

    def __call__(self, working: Tensor) -> Tensor:
        """(chains, k) to the user's units."""
        return self.origin + working @ self.basis.T

    def inverse(self, values: Tensor) -> Tensor:
        """(chains, k) to working units."""
        return torch.linalg.solve(self.basis, (values - self.origin).T).T
