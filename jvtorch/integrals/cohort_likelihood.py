"""The likelihood of a cohort, summed over chunks of subjects that fit a device."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import islice, product
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.collapsed_model import Coefficients, CollapsedModel, IntegrandKind, Subjects
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.kernel import compiled_kernel, kernel
from jvtorch.integrals.quadrature import Rule, stretched_rule, wide_grid
from jvtorch.runtime.compiled import Function
from jvtorch.runtime.tensors import map_tensors, to_device
from jvtorch.runtime.threads import in_threads

# On a CPU a call's arrays should stay in cache; a GPU wants them large.
BATCH_SUBJECTS = {"cpu": 4096, "cuda": 65_536}
CPU_CHUNK_SUBJECTS, CPU_CALL_NODES = 1024, 100_000
CPU_COMPILED_NODES = 35_000  # with less to pay for each call, the compiled kernel can keep to a core's own cache
THREAD_CHAINS = 16  # the most in one thread's piece of work
GRID_FROM_BATCHES, GRID_SHARE = 3, 1 / 64  # from so many minibatches, the wide grid takes this share of them
GPU_BYTES_PER_NODE = 4000  # autograd's arrays in float64, and a CUDA graph's copy of them


class Chunk(NamedTuple):
    """The subjects of one call."""

    subjects: Subjects
    padding: int  # see `Subjects.padding`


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
        model: CollapsedModel,
        subjects: Subjects,
        batches: int,
        device: torch.device,
        announce: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.model, self.subjects, self.batches = model, subjects, batches
        self.device, self.announce, self.call_nodes = device, announce, call_nodes(device)
        self.compiled = self._compiling_failed = False
        self._map: Callable[..., Iterator[Any]] = in_threads if device.type == "cpu" else map
        self._chunks: dict[torch.dtype, list[list[Chunk]]] = {}

    def use(self, rule: Quadrature, steps: int, compiled: bool) -> None:
        """Take these rules, with so many Newton steps of placement."""
        self._dtype, self._steps = rule.dtype, steps
        self.compiled = compiled and not self._compiling_failed
        self._rules = self._make_rules(rule.nodes, rule.fineness)
        self._kernel: Function | None = None
        if self._dtype not in self._chunks:
            most = CPU_CHUNK_SUBJECTS if self.device.type == "cpu" else len(self.subjects.visits)
            self._chunks = {self._dtype: [list(self._split(batch, most, self._dtype)) for batch in range(self.batches)]}

    def _make_rules(self, nodes: int, fineness: int) -> tuple[Rule, IntegrandKind]:
        return to_device((stretched_rule(nodes, self._steps, self._dtype), self.model.kind(fineness)), self.device)

    def _split(self, batch: int, most: int, dtype: torch.dtype) -> Iterator[Chunk]:
        """A minibatch in chunks. Where rows are kept, one long series must not pad the rest."""
        subjects = self.subjects.select(slice(batch, None, self.batches))
        length_class = (subjects.visits.clamp(min=16).log2() / 2).ceil() * (subjects.padding() > 0)
        for each in length_class.unique():
            members = (length_class == each).nonzero()[:, 0]
            for part in members.chunk(math.ceil(len(members) / most)):
                chunk = subjects.select(part)
                yield Chunk(chunk.ready(dtype, self.device), chunk.padding())

    def with_gradients(self, coefficients: Coefficients, batch: int | None) -> Sequence[Tensor]:
        """What `kernel` gives, for one minibatch or for all."""
        return self._total(coefficients, range(self.batches) if batch is None else [batch], *self._rules)

    def _total(
        self, coefficients: Coefficients, batches: Iterable[int], rule: Rule, kind: IntegrandKind
    ) -> Sequence[Tensor]:
        chunks = [chunk for batch in batches for chunk in self._chunks[self._dtype][batch]]
        run, on_cpu = self._kernel or self._choose_kernel(coefficients, chunks[0].subjects), self.device.type == "cpu"
        # The compiled kernel sums over its points in g without storing them.
        points = (kind._replace(inner=None) if self.compiled else kind).evaluations(len(rule.points))
        nodes = CPU_COMPILED_NODES if self.compiled and on_cpu else self.call_nodes

        def evaluate(piece: tuple[Coefficients, Chunk]) -> Sequence[Tensor]:
            block, (subjects, padding) = piece
            groups = _even_groups(block, nodes // ((points + padding) * len(subjects.visits)))
            return _join([run(group, subjects, rule, kind) for group in groups])

        blocks = _even_groups(coefficients, THREAD_CHAINS) if on_cpu else [coefficients]
        results = self._map(evaluate, product(blocks, chunks))
        return _join([reduce(_add, islice(results, len(chunks))) for _ in blocks])

    def _choose_kernel(self, coefficients: Coefficients, subjects: Subjects) -> Function:
        self._kernel = kernel
        if self.compiled:
            notice = "Compiling the kernel for this kind of model. This takes about a minute, once."
            try:
                self._kernel = compiled_kernel(coefficients, subjects, *self._rules, lambda: self.announce(notice))
            except Exception as error:  # torch has no common type for a missing or failing compiler
                self.compiled, self._compiling_failed = False, True
                reason = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"The kernel could not be compiled, so the fit is slower: {reason}", RuntimeWarning, stacklevel=2
                )
        return self._kernel

    def on_wide_grid(self, coefficients: Coefficients, points: int, fineness: int) -> Sequence[Tensor]:
        """The log likelihood (chains,) alone, in float64 on `wide_grid`.

        Of a large cohort, some minibatches are enough to show what the grid adds to the fast rule with as many
        points. That rule, on everyone, shows each subject whose own nodes are too few or misplaced.
        """
        rule, kind = self._make_rules(points, fineness)
        sampled = math.ceil(self.batches * GRID_SHARE)
        if self.batches < GRID_FROM_BATCHES or not self.compiled:
            return [self._grid_total(coefficients, self.batches, points, kind)]
        first = self._total(coefficients, range(sampled), rule, kind)[0]
        rest = self._total(coefficients, range(sampled, self.batches), rule, kind)[0]
        return [first + rest + (self._grid_total(coefficients, sampled, points, kind) - first) * self.batches / sampled]

    def _grid_total(self, coefficients: Coefficients, batches: int, points: int, kind: IntegrandKind) -> Tensor:
        total, place = torch.zeros_like(coefficients.log_variance), partial(wide_grid, points=points)
        work = len(total) * (kind.evaluations(points) + int(self.subjects.visits.mean()))

        def evaluate(chunk: Chunk) -> Tensor:
            return Integrand(kind, coefficients, chunk.subjects).log_likelihood(place).sum(1)

        for batch in range(batches):
            chunks = self._split(batch, max(1, 2 * self.call_nodes // work), torch.float64)
            total = sum(self._map(evaluate, chunks), total)
        return total


def _even_groups(coefficients: Coefficients, most: int) -> list[Coefficients]:
    """Split the chains."""
    count = len(coefficients.covariance)
    if count <= max(1, most):
        return [coefficients]
    size = math.ceil(count / math.ceil(count / max(1, most)))
    return [map_tensors(itemgetter(slice(start, start + size)), coefficients) for start in range(0, count, size)]


def _join(groups: list[Sequence[Tensor]]) -> Sequence[Tensor]:
    return groups[0] if len(groups) == 1 else [torch.cat(parts) for parts in zip(*groups, strict=True)]


def _add(left: Sequence[Tensor], right: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_add(list(left), list(right))
