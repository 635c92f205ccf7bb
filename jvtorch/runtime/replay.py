"""Record a function's GPU work once as a CUDA graph, so that later calls cost one launch."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from jvtorch.errors import first_line
from jvtorch.runtime.agreement import agree

type Pair = tuple[Tensor, Tensor]
CALLS_BEFORE_RECORDING = 5  # of one shape: these warm the libraries up, and rare shapes are not worth the memory
MOST_GRAPHS = 2


class Replayed:
    """A function of one CUDA tensor, with no host sync inside. A graph is kept only if it reproduces a plain call."""

    def __init__(self, function: Callable[[Tensor], Pair]) -> None:
        self.function, self.calls, self.failed = function, Counter[torch.Size](), False
        self.graphs: dict[torch.Size, Callable[[Tensor], Pair]] = {}

    def __call__(self, argument: Tensor) -> Pair:
        """The function's results."""
        shape = argument.shape
        self.calls[shape] += 1
        if replay := self.graphs.get(shape):
            return replay(argument)
        results = self.function(argument)
        if self.calls[shape] >= CALLS_BEFORE_RECORDING and not self.failed and self._make_room(shape):
            try:
                replay = self._record(torch.zeros_like(argument))
                if not agree(replay(argument), results, 1e-5):
                    raise RuntimeError("its results differ.")
                self.graphs[shape] = replay
            except RuntimeError as error:
                self.failed, message = (
                    True,
                    f"No CUDA graph could be recorded, so the fit is slower: {first_line(error)}",
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return results

    def _make_room(self, shape: torch.Size) -> bool:
        """The search for the mode comes first, and its shapes must give way to the sampler's."""
        if len(self.graphs) >= MOST_GRAPHS:
            least = min(self.graphs, key=self.calls.__getitem__)
            if self.calls[shape] > 2 * self.calls[least]:
                del self.graphs[least]
        return len(self.graphs) < MOST_GRAPHS

    def _record(self, slot: Tensor) -> Callable[[Tensor], Pair]:
        with torch.cuda.device(slot.device):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                first, second = self.function(slot)

        def replay(argument: Tensor) -> Pair:
            slot.copy_(argument.detach())
            graph.replay()
            return first.clone(), second.clone()

        return replay
