"""What samplers and analyses may ask of a way to integrate the subject effects out."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import AnyTraits
from jvtorch.joint.composite import Joint
from jvtorch.parameters.blocks import Population

type Table = np.ndarray | Tensor  # (a chunk's subjects, ...)
type Index = Tensor | slice  # which subjects a chunk holds
MANY_SUBJECTS = 5000
UNBOUNDED_REACH = 3.0  # posterior SDs of u: the mean of exp(variance) over all of a lognormal would be infinite


def enough(draws: int, subjects: int) -> int:
    """Down to a quarter of `draws` for a fit to many subjects, whose posterior is narrow and close to normal."""
    return round(draws * min(1, max(0.25, MANY_SUBJECTS / subjects)))


class Quadrature(NamedTuple):
    """The rules in use, by value."""

    double: bool  # whether the nodes are in float64
    nodes: int  # in u; or the number of points
    fineness: int  # the rules in g and in b are about as exact as so many nodes in u; or the points for delayed entry
    by_points: bool = False  # whether it is the general integral, and not the collapsed one

    @property
    def tolerance(self) -> float:
        """For the SD, across draws, of the log likelihood's error. No estimate moves by more of its own SDs."""
        return 0.15 if self.by_points else 0.05

    @property
    def dtype(self) -> torch.dtype:
        """The nodes' precision."""
        return torch.float64 if self.double else torch.float32


class Integrator(Protocol):
    """A cohort under a model. Each `map_` method calls a function on chunks of subjects, and stacks the results.

    So memory never grows with subjects times draws.
    """

    @property
    def joint(self) -> Joint:
        """The model's parameters."""

    @property
    def traits(self) -> AnyTraits:
        """The subjects'."""

    def select(self, index: Tensor | slice) -> Self:
        """Some of the subjects."""

    def map_effects(
        self, function: Callable[[Index, Tensor], Table], population: Population, count: int, with_outcome: bool
    ) -> np.ndarray:
        """Of draws of (b, u) in the user's units, (draws, count, subjects, q + 1), by the same fixed random numbers."""

    def map_forecasts(self, function: Callable[..., Table], population: Population) -> np.ndarray:
        """Of the chunk and each outcome's `Forecast`: its distribution given each subject's markers."""

    def map_likelihoods(self, function: Callable[[Tensor, Tensor], Table], population: Population) -> np.ndarray:
        """Of the log likelihoods (subjects, draws) of marker and outcome together, and of the marker alone."""

    def draw_effects(self, population: Population, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Independent draws of (b, u), (draws, subjects, q + 1), and the p-values (draws, subjects, markers) there."""

    def corrections(self, population: Population, effects: Tensor) -> dict[str, Tensor]:
        """The log factors by which the likelihood departs from the generative model's, for a batch of one."""
