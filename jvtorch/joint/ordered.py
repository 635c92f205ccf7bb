"""A model's blocks of parameters in their one order."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Block, Fields, Labels, Parameter, Population
from jvtorch.runtime.tensors import HoldsTensors


@dataclass(frozen=True)
class Ordered(HoldsTensors):
    """A position, a summary and the prior all go through `blocks` in turn."""

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each may depend on those before it. The outcomes come last."""
        raise NotImplementedError

    @property
    def outcomes(self) -> tuple[OutcomeParameters, ...]:
        """Those blocks."""
        raise NotImplementedError

    @property
    def truncated(self) -> bool:
        """Whether any entry is delayed."""
        return any(each.family.truncated for each in self.outcomes)

    @property
    def is_coefficient(self) -> list[bool]:
        """Which of the free numbers are the outcomes' coefficients."""
        marks = [at >= each.family.ancillaries for each in self.outcomes for at in range(each.size)]
        return [False] * (sum(self.sizes) - len(marks)) + marks

    @cached_property
    def sizes(self) -> list[int]:
        """Of the blocks."""
        return [block.size for block in self.blocks]

    def split(self, values: Tensor) -> list[tuple[Block, Tensor]]:
        """Each block with its part of positions or of reported values, (..., dimension)."""
        return list(zip(self.blocks, values.split(self.sizes, -1), strict=True))

    def parameters(self, labels: Labels) -> list[Parameter]:
        """The rows of a summary."""
        return [each for block in self.blocks for each in block.parameters(labels)]

    def start(self) -> Tensor:
        """Where to start a search: the least-squares mean, middling spreads, and no effects on the outcome."""
        return torch.cat([block.start() for block in self.blocks])

    def constrain(self, position: Tensor) -> tuple[Population, Tensor]:
        """The population at positions (chains, dimension), and the log Jacobian (chains,) up to a constant."""
        found: Fields = {}
        jacobians = [block.constrain(free, found) for block, free in self.split(position)]
        first, *others = (each for each in jacobians if each is not None)
        return Population.of(found), sum(others, first)

    def unconstrain(self, population: Population) -> Tensor:
        """Undo `constrain`."""
        return torch.cat([block.unconstrain(population.fields()) for block in self.blocks], 1)

    def report(self, population: Population) -> Tensor:
        """The parameters in the user's units, (chains, dimension)."""
        return torch.cat([block.report(population) for block in self.blocks], 1)

    def restore(self, values: Tensor) -> Population:
        """Undo `report`."""
        parts = [block.restore(own) for block, own in self.split(values)]
        return Population.of({name: each for part in parts for name, each in part.items()})
