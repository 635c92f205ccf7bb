"""The likelihood of a cohort, summed over chunks of subjects that fit a device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import islice, product
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.chunks import THREAD_CHAINS, Chunked, add, even_groups, join, within_memory
from jvtorch.integrals.collapsed_model import Coefficients, CollapsedModel, IntegrandKind, Subjects
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.kernel import kernel, kernel_for
from jvtorch.integrals.quadrature import Rule, stretched_rule, wide_grid
from jvtorch.runtime.compiled import Function, Kernel
from jvtorch.runtime.tensors import to_device

CPU_CHUNK_SUBJECTS = 1024
GPU_SUBJECT_NODES = 64  # room for each subject of a chunk
CPU_COMPILED_NODES = 35_000  # with less to pay for each call, the compiled kernel can keep to a core's own cache
GRID_FROM_BATCHES, GRID_SHARE = 3, 1 / 64  # from so many minibatches, the wide grid takes this share of them


class Chunk(NamedTuple):
    """The subjects of one call."""

    subjects: Subjects
    padding: int  # see `Subjects.padding`


class CohortLikelihood(Chunked[CollapsedModel, Subjects]):
    """By the collapsed integral."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._chunks: dict[torch.dtype, list[list[Chunk]]] = {}

    def use(self, rule: Quadrature, steps: int, compiled: bool) -> None:
        """Take these rules, with so many Newton steps of placement."""
        self._dtype, self._steps = rule.dtype, steps
        self.compiled = compiled and not self._compiling_failed
        self._rules = self._make_rules(rule.nodes, rule.fineness)
        self._kernel: Function | None = None
        if self._dtype not in self._chunks:
            most = CPU_CHUNK_SUBJECTS if self.device.type == "cpu" else max(1, self.call_nodes // GPU_SUBJECT_NODES)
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

    @override
    def kernels(self, coefficients: Coefficients) -> list[Kernel]:
        return [kernel_for(self._example(coefficients))]

    def _example(self, coefficients: Coefficients) -> tuple[Coefficients, Subjects, Rule, IntegrandKind]:
        return even_groups(coefficients, 1)[0], self._chunks[self._dtype][0][0].subjects, *self._rules

    @within_memory
    def _total(
        self, coefficients: Coefficients, batches: Iterable[int], rule: Rule, kind: IntegrandKind
    ) -> Sequence[Tensor]:
        chunks = [chunk for batch in batches for chunk in self._chunks[self._dtype][batch]]
        if self.compiled and self._kernel is None:
            self._kernel = self._compile(self.kernels(coefficients)[0], self._example(coefficients))
        run, on_cpu = self._kernel or kernel, self.device.type == "cpu"
        # The compiled kernel sums over its points in g without storing them.
        points = (kind._replace(inner=None) if self.compiled else kind).evaluations(len(rule.points))
        nodes = CPU_COMPILED_NODES if self.compiled and on_cpu else self.call_nodes

        def evaluate(piece: tuple[Coefficients, Chunk]) -> Sequence[Tensor]:
            block, (subjects, padding) = piece
            groups = even_groups(block, nodes // ((points + padding) * len(subjects.visits)))
            return join([run(group, subjects, rule, kind) for group in groups])

        blocks = even_groups(coefficients, THREAD_CHAINS) if on_cpu else [coefficients]
        results = self._map(evaluate, product(blocks, chunks))
        return join([reduce(add, islice(results, len(chunks))) for _ in blocks])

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

    @within_memory
    def _grid_total(self, coefficients: Coefficients, batches: int, points: int, kind: IntegrandKind) -> Tensor:
        total, place = torch.zeros_like(coefficients.log_variance), partial(wide_grid, points=points)
        work = len(total) * (kind.evaluations(points) + int(self.subjects.visits.mean()))

        def evaluate(chunk: Chunk) -> Tensor:
            return Integrand(kind, coefficients, chunk.subjects).log_likelihood(place).sum(1)

        for batch in range(batches):
            chunks = self._split(batch, max(1, 2 * self.call_nodes // work), torch.float64)
            total = sum(self._map(evaluate, chunks), total)
        return total
