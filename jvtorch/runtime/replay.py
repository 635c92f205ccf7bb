"""Record a function's GPU work once as a CUDA graph, so that later calls cost one launch."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

type Pair = tuple[Tensor, Tensor]
CALLS_BEFORE_RECORDING = 5  # of one shape: these warm the libraries up, and rare shapes are not worth the memory
MOST_GRAPHS = 2


class Replayed:
    """A function of one CUDA tensor, with no host sync inside. A graph is kept only if it reproduces a plain call."""

    def __init__(self, function: Callable[[Tensor], Pair]) -> None:
        self.function, self.calls = function, Counter[torch.Size]()
        self.graphs: dict[torch.Size, Callable[[Tensor], Pair]] = {}

    def __call__(self, argument: Tensor) -> Pair:
        """The function's results."""
        if replay := self.graphs.get(argument.shape):
            return replay(argument)
        results = self.function(argument)
        self.calls[argument.shape] += 1
        if self.calls[argument.shape] == CALLS_BEFORE_RECORDING and len(self.graphs) < MOST_GRAPHS:
            try:
                replay = self._record(torch.zeros_like(argument))
                torch.testing.assert_close(replay(argument), results, rtol=1e-5, atol=1e-3)
                self.graphs[argument.shape] = replay
            except (RuntimeError, AssertionError) as error:
                reason = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"No CUDA graph could be recorded, so the fit is slower: {reason}", RuntimeWarning, stacklevel=2
                )
        return results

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
