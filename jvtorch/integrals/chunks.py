"""What the two integrals share in summing a cohort's likelihood over chunks of subjects."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from jvtorch.runtime.compiled import Function
from jvtorch.runtime.tensors import list_tensors, map_tensors
from jvtorch.runtime.threads import in_threads

type Announce = Callable[[str], None]
BATCH_SUBJECTS = {"cpu": 4096, "cuda": 65_536}
CPU_CALL_NODES = 100_000  # on a CPU a call's arrays should stay in cache; a GPU wants them large
THREAD_CHAINS = 16  # the most in one thread's piece of work
GPU_BYTES_PER_NODE = 4000  # autograd's arrays in float64, and a CUDA graph's copy of them


def call_nodes(device: torch.device) -> int:
    """The most chains times nodes times subjects for one call."""
    if device.type != "cuda":
        return CPU_CALL_NODES
    return torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_NODE


def count_batches(subjects: int, device: torch.device) -> int:
    """The number of minibatches for a cohort."""
    return math.ceil(subjects / BATCH_SUBJECTS.get(device.type, subjects))


class Chunked[Model, Subjects]:
    """Minibatch b holds every `batches`-th subject from b on, so that each is a fair sample of the cohort.

    Under torchrun each process has one. Its public methods return nothing, or tensors that are summed over them.
    """

    def __init__(
        self, model: Model, subjects: Subjects, batches: int, device: torch.device, announce: Announce = lambda _: None
    ) -> None:
        self.model, self.subjects, self.batches = model, subjects, batches
        self.device, self.announce, self.call_nodes = device, announce, call_nodes(device)
        self.compiled = self._compiling_failed = False
        self._map: Callable[..., Iterator[Any]] = in_threads if device.type == "cpu" else map

    def _choose_kernel(self, plain: Function, compile_it: Callable[..., Function], *arguments: Any) -> Function:
        if not self.compiled:
            return plain
        notice = "Compiling the kernel for this kind of model. This takes about a minute, once."
        try:
            return compile_it(*arguments, lambda: self.announce(notice))
        except Exception as error:  # torch has no common type for a missing or failing compiler
            self.compiled, self._compiling_failed = False, True
            reason = str(error).strip().split("\n")[0]
            warnings.warn(
                f"The kernel could not be compiled, so the fit is slower: {reason}", RuntimeWarning, stacklevel=2
            )
            return plain


def even_groups[Tree](tree: Tree, most: int) -> list[Tree]:
    """Split tensors that lead with an axis of chains."""
    count = len(list_tensors(tree)[0])
    if count <= max(1, most):
        return [tree]
    size = math.ceil(count / math.ceil(count / max(1, most)))
    return [map_tensors(itemgetter(slice(start, start + size)), tree) for start in range(0, count, size)]


def join(groups: list[Sequence[Tensor]]) -> Sequence[Tensor]:
    """The results of `even_groups`, as one."""
    return groups[0] if len(groups) == 1 else [torch.cat(parts) for parts in zip(*groups, strict=True)]


def add(left: Sequence[Tensor], right: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of two chunks, as one."""
    return torch._foreach_add(list(left), list(right))


class Precomputed(torch.autograd.Function):
    """Joins a kernel's value and gradients to the autograd graph of its inputs."""

    @staticmethod
    def forward(context: Any, results: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        """The value."""
        context.gradients = results[1:]
        return results[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients."""
        return None, *(upstream.view(-1, *[1] * (each.dim() - 1)) * each for each in context.gradients)
