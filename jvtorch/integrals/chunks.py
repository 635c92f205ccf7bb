"""What the two integrals share in summing a cohort's likelihood over chunks of subjects."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from operator import itemgetter
from typing import Any, Concatenate

import torch
from torch import Tensor

from jvtorch.errors import first_line
from jvtorch.runtime.agreement import agree
from jvtorch.runtime.compiled import Function, Kernel
from jvtorch.runtime.tensors import list_tensors, map_tensors
from jvtorch.runtime.threads import in_threads

type Announce = Callable[[str], None]
COMPILING = "Compiling a kernel for this kind of model. This takes about a minute, once."
BATCH_SUBJECTS = {"cpu": 4096, "cuda": 65_536}
CPU_CALL_NODES = 100_000  # on a CPU a call's arrays should stay in cache; a GPU wants them large
THREAD_CHAINS = 16  # the most in one thread's piece of work
GPU_BYTES_PER_NODE = 4000  # autograd's arrays in float64, and a CUDA graph's copy of them


def call_nodes(device: torch.device) -> int:
    """The most chains times nodes times subjects for one call."""
    if device.type != "cuda":
        return CPU_CALL_NODES
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 2 ** int(math.log2(max(1, free // GPU_BYTES_PER_NODE)))  # a little more or less must not change the sums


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

    def kernels(self, coefficients: Any) -> list[Kernel]:
        """Those that the present rule needs."""
        raise NotImplementedError

    def _compile(self, kernel: Kernel, example: tuple[Any, ...]) -> Function:
        """Or leave it plain, unless it builds and runs on the `example`. On a GPU it must also agree there."""
        try:
            found = (function := kernel.load(lambda: self.announce(COMPILING)))(*example)
            if self.device.type != "cpu" and not agree(found, kernel.function(*example)):
                raise RuntimeError("It differs from the plain one.")
        except Exception as error:  # torch has no common type for a missing or failing compiler
            self.compiled, self._compiling_failed = False, True
            warn_uncompiled(first_line(error))
            return kernel.function
        return function


def warn_uncompiled(reason: str) -> None:
    """The failure is remembered, so the message says how to try again."""
    message = f"The kernel could not be compiled, so the fit is slower. `compile=True` tries again. The cause: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def within_memory[Self: Chunked, **Arguments, Found](
    method: Callable[Concatenate[Self, Arguments], Found],
) -> Callable[Concatenate[Self, Arguments], Found]:
    """Halve the size of the calls whenever a GPU runs out of memory."""

    @wraps(method)
    def patient(self: Self, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Found:
        while True:
            try:
                return method(self, *arguments, **options)
            except torch.OutOfMemoryError:
                if self.call_nodes < CPU_CALL_NODES:
                    raise
                self.call_nodes //= 2

    return patient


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
