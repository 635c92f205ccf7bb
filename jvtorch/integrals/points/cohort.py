"""A cohort's likelihood by points: fixed ones, or for HMC ones that each subject renews by a Metropolis step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice, product
from typing import Any, override

import torch
from torch import Tensor

from jvtorch.integrals.base import Quadrature
from jvtorch.integrals.chunks import THREAD_CHAINS, Chunked, add, even_groups, join, within_memory
from jvtorch.integrals.points import kernel
from jvtorch.integrals.points.integrand import Sites
from jvtorch.integrals.points.kernel import Chains, Placing
from jvtorch.integrals.points.lattice import lattice, scramble, uniforms
from jvtorch.integrals.points.model import PointCoefficients, PointsKind, PointsModel
from jvtorch.integrals.points.sites import learn_sites
from jvtorch.integrals.points.subjects import Padded, PointSubjects
from jvtorch.runtime.compiled import Function, Kernel
from jvtorch.runtime.tensors import to_device

CPU_CHUNK_VISITS = 4096
CALL_POINTS = 64  # more are taken a part at a time
VISITS_PER_NODE = 2  # for `call_nodes`


@cache
def lattice_parts(count: int, size: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """A lattice, in parts of one call each."""
    return [part.contiguous() for part in lattice(count, size).to(device, dtype).split(CALL_POINTS, 1)]


@dataclass
class _Chunk:
    subjects: PointSubjects
    padded: Padded
    numbers: Tensor  # (subjects,): places in the whole cohort, on the device
    sites: Sites | None = None
    counters: Tensor | None = None  # (chains, subjects): the renewal that each subject's points date from
    shifts: Tensor | None = None  # (chains, d, subjects): what those give


class PointsCohort(Chunked[PointsModel, PointSubjects]):
    """It holds each subject's site and, once renewing has started, each chain's points."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._size, self._batches = self.model.joint.layout.varying, list[list[_Chunk]]()

    def use(self, rule: Quadrature, compiled: bool) -> None:
        """Take this rule. The first one settles the precision."""
        self._rule, self.compiled = rule, compiled and not self._compiling_failed
        self._kind = to_device(self.model.kind(rule.fineness, rule.dtype), self.device)
        self._kernels: dict[Function, Function] = {}
        most = CPU_CHUNK_VISITS if self.device.type == "cpu" else self.call_nodes // CALL_POINTS
        for batch in range(len(self._batches), self.batches):
            members = self.subjects.select(slice(batch, None, self.batches))
            self._batches.append([self._chunk(members.select(index)) for index in members.chunks(most)])

    def _chunk(self, subjects: PointSubjects) -> _Chunk:
        return _Chunk(
            subjects, subjects.ready(self._size, self._rule.dtype, self.device), subjects.numbers.to(self.device)
        )

    def _chunks(self, batch: int | slice | None = None) -> list[_Chunk]:
        return (
            self._batches[batch] if isinstance(batch, int) else [*each for each in self._batches[batch or slice(None)]]
        )

    def learn_sites(self, coefficients: PointCoefficients) -> None:
        """At a population with a batch of one, from the sites so far."""

        def learn(chunk: _Chunk) -> None:
            chunk.sites = learn_sites(self._kind, coefficients, chunk.subjects, self._rule.dtype, chunk.sites)

        list(self._map(learn, self._chunks()))

    @within_memory
    def _run(self, function: Function, chunk: _Chunk, chains: Chains, points: Tensor) -> Sequence[Tensor]:
        assert chunk.sites is not None
        rest, rows = (chunk.padded, Placing(chunk.sites, points), self._kind), chunk.padded.entries
        groups = even_groups(chains, VISITS_PER_NODE * self.call_nodes // (points.shape[1] * rows))
        return join([self._kernels.get(function, function)(group, *rest) for group in groups])

    @override
    def kernels(self, coefficients: PointCoefficients) -> list[Kernel]:
        return [kernel.kernel_for(each, self._example(coefficients)) for each in (kernel.gradients, kernel.estimates)]

    def _example(self, coefficients: PointCoefficients) -> tuple[Chains, Padded, Placing, PointsKind]:
        chunk, points = self._batches[0][0], self._lattices(2)[0]
        sites = Sites(*(points.new_zeros(*[self._size] * axes, len(chunk.numbers)) for axes in (2, 1)))
        chains = self._chains(even_groups(coefficients, 1)[0], self._fixed(chunk, 0))
        return chains, chunk.padded, Placing(sites, points), self._kind

    def _load(self, coefficients: PointCoefficients, *functions: Function) -> None:
        """Compile here, since threads must not."""
        for function in (each for each in functions if self.compiled and each not in self._kernels):
            example = self._example(coefficients)
            self._kernels[function] = self._compile(kernel.kernel_for(function, example), example)

    def _lattices(self, count: int) -> list[Tensor]:
        return lattice_parts(count, self._size, self.device, self._rule.dtype)

    def _fixed(self, chunk: _Chunk, salt: int) -> Tensor:
        shifts = chunk.subjects.shifts(self._size, torch.tensor([salt])) if salt else chunk.padded.shifts
        return shifts.transpose(0, 1)

    def _chains(self, coefficients: PointCoefficients, shifts: Tensor) -> Chains:
        shifts = shifts.to(self.device, self._rule.dtype).expand(len(coefficients.factor), -1, -1)
        return Chains(coefficients, shifts, coefficients.factor.new_ones(len(shifts), shifts.shape[2]))

    def _parts(self, chunk: _Chunk, chains: Chains, lattices: list[Tensor]) -> Tensor:
        """The `estimates` by each part of a lattice, (parts, chains, subjects)."""
        return torch.stack([self._run(kernel.estimates, chunk, chains, points)[0] for points in lattices])

    def with_gradients(
        self, coefficients: PointCoefficients, batch: int | slice | None, count: int, salt: int, chains: Tensor | None
    ) -> Sequence[Tensor]:
        """The log likelihood and its gradients by so many points: the renewed ones of `chains`, or else fixed ones."""
        chunks, lattices = self._chunks(batch), self._lattices(count)
        self._load(coefficients, kernel.gradients, *[kernel.estimates] * (len(lattices) > 1))

        def evaluate(piece: tuple[tuple[PointCoefficients, Tensor | None], _Chunk]) -> Sequence[Tensor]:
            (block, which), chunk = piece
            shifts = self._fixed(chunk, salt) if which is None or chunk.shifts is None else chunk.shifts[which]
            own = self._chains(block, shifts)
            if len(lattices) == 1:
                value, *slopes = self._run(kernel.gradients, chunk, own, lattices[0])
            else:
                parts = self._parts(chunk, own, lattices)
                pairs = zip(parts.softmax(0), lattices, strict=True)
                found = (
                    self._run(kernel.gradients, chunk, own._replace(shares=share), points) for share, points in pairs
                )
                value, slopes = parts.logsumexp(0).sum(1), list(reduce(add, found)[1:])
            return value - len(chunk.numbers) * math.log(count), *slopes

        blocks = even_groups(
            (coefficients, chains), THREAD_CHAINS if self.device.type == "cpu" else len(coefficients.factor)
        )
        results = self._map(evaluate, product(blocks, chunks))
        return join([reduce(add, islice(results, len(chunks))) for _ in blocks])

    def values(
        self, coefficients: PointCoefficients, count: int, salt: int, entry_points: int, batch: slice | None
    ) -> Sequence[Tensor]:
        """The log likelihood (chains,) alone, by fixed points that share nothing with those of another `salt`."""
        self._load(coefficients, kernel.estimates)
        kind, lattices = self._kind, self._lattices(count)

        def evaluate(chunk: _Chunk) -> Tensor:
            chains = self._chains(coefficients, self._fixed(chunk, salt))
            return (self._parts(chunk, chains, lattices).logsumexp(0) - math.log(count)).sum(1)

        self._kind = to_device(self.model.kind(entry_points, self._rule.dtype), self.device)
        total = reduce(torch.add, self._map(evaluate, self._chunks(batch)))
        self._kind = kind
        return [total]

    def _random(self, chunk: _Chunk, counters: Tensor) -> Tensor:
        """A uniform for the Metropolis step and the shifts, (chains, 1 + d, subjects), from counters (chains, ...)."""
        chains = torch.arange(len(counters), device=self.device)[:, None]
        keys = scramble(counters * 2**16 + chains + self._seed) + chunk.numbers
        return uniforms(keys, 1 + self._size).transpose(0, 1).to(self._rule.dtype)

    def start_renewing(self, counters: Tensor, seed: int) -> None:
        """From the whole cohort's counters (chains, subjects)."""
        self._seed = int(scramble(torch.tensor(seed)))
        for chunk in self._chunks():
            chunk.counters = counters.to(self.device)[:, chunk.numbers].long()
            chunk.shifts = self._random(chunk, chunk.counters)[:, 1:].contiguous()

    def renew(self, coefficients: PointCoefficients, renewal: int) -> None:
        """Offer every subject of every chain fresh points. It takes them by the ratio of its two estimates."""
        self._load(coefficients, kernel.estimates)
        lattices, counter = (
            self._lattices(self._rule.nodes),
            torch.full((len(coefficients.factor), 1), renewal, device=self.device),
        )

        def offer(chunk: _Chunk) -> None:
            assert chunk.shifts is not None
            assert chunk.counters is not None
            threshold, fresh = self._random(chunk, counter).split([1, self._size], 1)
            old, new = (
                self._parts(chunk, self._chains(coefficients, each), lattices).logsumexp(0)
                for each in (chunk.shifts, fresh)
            )
            taken = (threshold[:, 0].log() < new - old) | old.isnan()
            torch.where(taken[:, None], fresh, chunk.shifts, out=chunk.shifts)  # in place, where a CUDA graph reads
            chunk.counters = counter.where(taken, chunk.counters)

        list(self._map(offer, self._chunks()))

    def counters(self, chains: int, subjects: int) -> Sequence[Tensor]:
        """The whole cohort's, (chains, subjects)."""
        counters = torch.zeros(chains, subjects, dtype=torch.int32, device=self.device)
        for chunk in self._chunks():
            assert chunk.counters is not None
            counters[:, chunk.numbers] = chunk.counters.int()
        return [counters]
