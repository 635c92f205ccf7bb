"""All of a gradient but the subjects' likelihood, as one compiled call: the change of variables and the prior.

For a small cohort those few hundred tiny operations take as long in Python as the subjects do in their kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from jvtorch.integrals.chunks import Precomputed
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.agreement import agree
from jvtorch.runtime.compiled import Kernel
from jvtorch.runtime.recording import record, run_program
from jvtorch.runtime.replay import Pair
from jvtorch.runtime.tensors import list_tensors, map_tensors

type Assemble = Callable[[Tensor, Callable[[Tensor, Population], Tensor]], Pair]  # see `Density.assemble`


class Surround:
    """For positions of one shape. It runs before the subjects' kernel, for its inputs, and after, on its results."""

    def __init__(self, assemble: Assemble, arrange: Callable[[Population], Any], position: Tensor) -> None:
        self.assemble, self.arrange, self.position = assemble, arrange, position
        self._plain(position)
        tensors = [position[:, 0], *list_tensors(self.example)]
        self.blank = [each.new_ones(each.shape) for each in tensors]
        self.constants, program = record(self._plain, position.clone(), *self.blank)
        arguments = self.constants, program, position, *self.blank
        self.kernel = Kernel.of(run_program, arguments, ["." * each.dim() for each in list_tensors(arguments)])

    def _plain(self, position: Tensor, *results: Tensor) -> list[Tensor]:
        def log_likelihood(position: Tensor, population: Population) -> Tensor:
            self.example = self.arrange(population)
            return Precomputed.apply(results, *list_tensors(self.example)) if results else position[:, 0]

        pair = self.assemble(position, log_likelihood)
        self.example = map_tensors(Tensor.detach, self.example)
        return [*pair, *list_tensors(self.example)]

    def load(self, announce: Callable[[], None]) -> None:
        """Raises unless the kernel builds, and agrees with a plain call at positions that it was not recorded at."""
        self._run, moved = self.kernel.load(announce), self.position.roll(1, 0) + 0.01
        found, expected = self._run(self.constants, moved, *self.blank), self._plain(moved, *self.blank)
        if not agree(found, expected, 1e-8):
            raise RuntimeError("The compiled priors differ from the plain ones.")

    def coefficients(self, position: Tensor) -> Any:
        """What the subjects' kernel takes."""
        found = iter(self._run(self.constants, position, *self.blank)[2:])
        return map_tensors(lambda _: next(found), self.example)

    def value_and_gradient(self, position: Tensor, results: Sequence[Tensor]) -> Pair:
        """From what the subjects' kernel gave."""
        value, gradient, *_ = self._run(self.constants, position, *results)
        return value, gradient
