"""The likelihood of a cohort, summed over chunks of subjects that fit a device."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jvtorch.density.compiled import Function
from jvtorch.density.integral import Integrand
from jvtorch.density.kernel import compiled_kernel, kernel
from jvtorch.density.quadrature import stretched_rule, wide_grid
from jvtorch.density.series import Subjects
from jvtorch.density.structure import Coefficients, Form, Structure
from jvtorch.tensors import map_tensors, to_device

# On a CPU a call's arrays should stay in cache; a GPU wants them large.
BATCH_SUBJECTS = {"cpu": 4096, "cuda": 65_536}
CPU_CHUNK_SUBJECTS, CPU_CALL_NODES = 1024, 100_000
GPU_BYTES_PER_NODE = 4000  # autograd's arrays in float64, and a CUDA graph's copy of them


class Quadrature(NamedTuple):
    """The rules in use, by value."""

    double: bool  # whether the nodes are in float64
    nodes: int  # in u
    fineness: int  # see `Structure`


def call_nodes(device: torch.device) -> int:
    """The most chains times nodes times subjects for one call."""
    if device.type != "cuda":
        return CPU_CALL_NODES
    return torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_NODE


def count_batches(subjects: int, device: torch.device) -> int:
    """The number of minibatches for a cohort."""
    return math.ceil(subjects / BATCH_SUBJECTS.get(device.type, subjects))


class CohortLikelihood:
    """Minibatch b holds every `batches`-th subject from b on, so that each is a fair sample of the cohort."""

    def __init__(
        self,
        structure: Structure,
        subjects: Subjects,
        batches: int,
        device: torch.device,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.structure, self.subjects, self.batches = structure, subjects, batches
        self.device, self.announce, self.call_nodes = device, announce, call_nodes(device)
        self.compiled = self._compiling_failed = False
        self._chunks: dict[torch.dtype, list[list[tuple[Subjects, int]]]] = {}

    def use(self, rule: Quadrature, steps: int, compiled: bool) -> None:
        """Take these rules, with so many Newton steps of placement."""
        self._dtype = torch.float64 if rule.double else torch.float32
        self.compiled = compiled and not self._compiling_failed
        rules = stretched_rule(rule.nodes, steps, self._dtype), self.structure.form(rule.fineness)
        self._rule, self._form = to_device(rules, self.device)
        self._kernel: Function | None = None
        if self._dtype not in self._chunks:
            most = CPU_CHUNK_SUBJECTS if self.device.type == "cpu" else len(self.subjects.visits)
            self._chunks = {self._dtype: [list(self._split(batch, most, self._dtype)) for batch in range(self.batches)]}

    def _split(self, batch: int, most: int, dtype: torch.dtype) -> Iterator[tuple[Subjects, int]]:
        """A minibatch in chunks, with their padding. Where rows are kept, one long series must not pad the rest."""
        subjects = self.subjects.select(slice(batch, None, self.batches))
        length_class = (subjects.visits.clamp(min=16).log2() / 2).ceil() * (subjects.padding() > 0)
        for each in length_class.unique():
            members = (length_class == each).nonzero()[:, 0]
            for part in members.chunk(math.ceil(len(members) / most)):
                chunk = subjects.select(part)
                yield chunk.ready(dtype, self.device), chunk.padding()

    def with_gradients(self, coefficients: Coefficients, batch: int | None) -> Sequence[Tensor]:
        """What `kernel` gives, for one minibatch or for all."""
        batches, totals = self._chunks[self._dtype], None
        for chunk, padding in (each for chunks in batches for each in chunks) if batch is None else batches[batch]:
            results = self._evaluate(coefficients, chunk, padding)
            if totals is None:
                totals = [each.clone() for each in results]
            else:
                torch._foreach_add_(totals, results)
        assert totals is not None
        return totals

    def _evaluate(self, coefficients: Coefficients, chunk: Subjects, padding: int) -> list[Any]:
        run, chains = self._kernel or self._choose_kernel(coefficients, chunk), len(coefficients.covariance)
        # The compiled kernel sums over its points in g without storing them.
        spread = self._form._replace(inner=None) if self.compiled else self._form
        work = (_points(spread, len(self._rule.points)) + padding) * len(chunk.visits)
        together = math.ceil(chains / math.ceil(chains / max(1, self.call_nodes // work)))
        if together >= chains:
            return list(run(coefficients, chunk, self._rule, self._form))
        groups = [
            run(map_tensors(itemgetter(slice(start, start + together)), coefficients), chunk, self._rule, self._form)
            for start in range(0, chains, together)
        ]
        return [torch.cat(parts) for parts in zip(*groups, strict=True)]

    def _choose_kernel(self, coefficients: Coefficients, chunk: Subjects) -> Function:
        self._kernel = kernel
        if self.compiled:
            notice = "Compiling the kernel for this kind of model. This takes about a minute, once."
            try:
                self._kernel = compiled_kernel(
                    coefficients, chunk, self._rule, self._form, lambda: self.announce(notice)
                )
            except Exception as error:  # torch has no common type for a missing or failing compiler
                self.compiled, self._compiling_failed = False, True
                reason = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"The kernel could not be compiled, so the fit is slower: {reason}", RuntimeWarning, stacklevel=2
                )
        return self._kernel

    @torch.no_grad()
    def on_wide_grid(self, coefficients: Coefficients, points: int, fineness: int, batches: int) -> Sequence[Tensor]:
        """The log likelihood (chains,) alone, of the first so many minibatches, in float64 on `wide_grid`."""
        form, total = to_device(self.structure.form(fineness), self.device), torch.zeros_like(coefficients.log_variance)
        work = len(total) * (_points(form, points) + int(self.subjects.visits.mean()))
        for batch in range(batches):
            for chunk, _ in self._split(batch, max(1, 2 * self.call_nodes // work), torch.float64):
                total += Integrand(form, coefficients, chunk).log_likelihood(partial(wide_grid, points=points)).sum(1)
        return [total]


def _points(form: Form, nodes: int) -> int:
    return form.points * (nodes if form.random_variance else 1)
