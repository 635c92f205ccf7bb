"""Subjects' visits in the forms that the integral takes, in working units, with subjects on the last axis.

With independent residuals of one variance, each subject's rows are reduced once, to `Triangles`. Variance
covariates and residual correlation weigh the rows by the parameters, so they stay `Rows`, and are reduced at
every evaluation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.runtime.tensors import map_tensors

SPAN_TOLERANCE = 1e-6
JITTER = 1e-12  # a maximum likelihood estimate may be singular


class Weights(NamedTuple):
    """The population's parameters as they act on the visits, for a batch of chains."""

    reached: Tensor  # (chains, p + 1): turns the fixed design and the marker into residuals
    within: Tensor | None  # (chains, r + 1): the same for `Triangles.leftover`
    variance: Tensor | None  # (chains, s): the log variance's slopes
    residual: Tensor | None  # see `Residuals.working`


class Evidence(NamedTuple):
    """All that the marker says of a subject's effects, at given parameters."""

    random: Tensor  # (q, q, chains or 1, 1, subjects): R
    residual: tuple[Tensor, ...]  # q of (chains, 1, subjects): e0
    squares: Tensor  # (chains, subjects): SSE, before the floor
    log_gain: Tensor | None = None  # (chains, subjects): the log Jacobian of whitening
    floor_gain: Tensor | float = 1.0  # how much whitening magnifies rounding error's variance


def combine(weights: Tensor, rows: Tensor) -> Tensor:
    """Weights (chains, k) times rows (k, m, subjects), giving (chains, m, subjects) in the rows' precision."""
    return (weights.to(rows.dtype) @ rows.flatten(1)).view(weights.shape[0], *rows.shape[1:])


def pad(rows: Tensor, starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Gather long rows (visits, ...) into zero-padded (subjects, longest, ...), with its mask."""
    slots = torch.arange(max(1, int(counts.max())), device=rows.device)
    mask = slots < counts[:, None]
    padded = rows.new_zeros(*mask.shape, *rows.shape[1:])
    padded[mask] = rows[(starts[:, None] + slots)[mask]]
    return padded, mask


def kept_rows(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The long rows of some subjects, and where each subject starts among those."""
    own = counts.cumsum(0) - counts
    return (starts - own).repeat_interleave(counts) + torch.arange(int(counts.sum())), own


class Triangles(NamedTuple):
    """An orthogonal rotation splits a subject's rows into q that its own coefficients reach and the rest."""

    random: Tensor  # (q, q, subjects): R, with zero rows where the visits do not determine all of b
    reached: Tensor  # (p + 1, q, subjects): the fixed design and the marker on those q rows
    leftover: Tensor  # (r + 1, rows, subjects): the same on the rest, for the r fixed directions that get there

    def select(self, index: Tensor | slice) -> Triangles:
        """Some of the subjects."""
        return Triangles(*(field[..., index].contiguous() for field in self))

    def at(self, weights: Weights) -> Evidence:
        """Apply the parameters."""
        assert weights.within is not None
        residual = combine(weights.reached, self.reached)[:, :, None].unbind(1)
        return Evidence(self.random[:, :, None, None], residual, combine(weights.within, self.leftover).square().sum(1))


class Patterns(NamedTuple):
    """Which times of the grid each subject has."""

    slots: Tensor  # (patterns, longest): places on the grid, and -1 for padding
    owner: Tensor  # (subjects,): each subject's pattern

    def whitening(self, correlation: Tensor, dtype: torch.dtype) -> Tensor:
        """Each subject's inverse Cholesky factor (chains, subjects, longest, longest), from (chains, times, times)."""
        slots, identity = self.slots, torch.eye(self.slots.shape[1], dtype=torch.float64, device=self.slots.device)
        real = (slots[:, :, None] >= 0) & (slots[:, None] >= 0)
        own = correlation[:, slots[:, :, None], slots[:, None]].where(real, identity)
        factor = torch.linalg.cholesky_ex(own + JITTER * identity).L
        return torch.linalg.solve_triangular(factor, identity, upper=False).to(dtype)[:, self.owner]


class PaddedRows(NamedTuple):
    """Visits in time order, padded with zeros."""

    random: Tensor  # (q, longest, subjects)
    fixed: Tensor  # (p + 1, longest, subjects): the fixed design and the marker
    mask: Tensor  # (longest, subjects)
    spans: Tensor  # (q, subjects): 1 where a random column adds a direction to those before it
    variance: Tensor | None  # (s, longest, subjects)
    gaps: Tensor | None  # (longest, subjects): for AR(1), typical gaps since the last visit; zero at the first
    patterns: Patterns | None  # for unstructured residuals

    def whiten(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """The random design and the residual (q + 1, chains, longest, subjects), made independent with the subject's
        own variance; and the factor (chains, longest, subjects) by which each visit's own value enters."""
        residual = combine(weights.reached, self.fixed)
        columns = torch.cat([self.random[:, None].expand(-1, *residual.shape), residual[None]])
        gain = torch.ones_like(residual)
        if self.variance is not None and weights.variance is not None:
            gain = (-0.5 * combine(weights.variance, self.variance)).exp()
            columns = columns * gain
        if self.gaps is not None and weights.residual is not None:
            decay, follows = -weights.residual.to(gain.dtype)[:, :, None] * self.gaps, self.gaps > 0
            # 1 - exp(-2 decay), without cancellation at short gaps.
            own = (0.5 + 0.5 / decay.where(follows, 1).tanh()).sqrt().where(follows, 1)
            earlier = torch.cat([torch.zeros_like(columns[:, :, :1]), columns[:, :, :-1]], 2)
            return (columns - (-decay).exp() * follows * earlier) * own, gain * own
        if self.patterns is not None and weights.residual is not None:
            inverse = self.patterns.whitening(weights.residual, gain.dtype)
            return torch.einsum("cnij,kcjn->kcin", inverse, columns), gain * inverse.diagonal(dim1=2, dim2=3).mT
        return columns, gain

    def at(self, weights: Weights) -> Evidence:
        """Whiten, then reduce by modified Gram-Schmidt."""
        columns, gain = self.whiten(weights)
        rows, residual = [], []
        for index, spans in enumerate(self.spans):
            unit = columns[0] * (spans * (columns[0].square().sum(1) + (1 - spans)).rsqrt())[:, None]
            row = (columns * unit).sum(2, keepdim=True)
            columns = columns[1:] - row[1:] * unit
            rows.append(torch.cat([*[torch.zeros_like(row[:1])] * index, row[:-1]]))
            residual.append(row[-1])
        random = torch.stack(rows) if rows else gain.new_zeros(0, 0, 1, 1, 1)
        floor_gain = (gain.square() * self.mask).sum(1) / self.mask.sum(0).clamp(min=1)
        # The compiled kernel adds up in sequence, and over thousands of visits float32 would lose these two.
        squares, log_gain = (each.sum(1, dtype=torch.float64) for each in (columns[0].square(), gain.log()))
        return Evidence(random, tuple(residual), squares.to(gain.dtype), log_gain, floor_gain)


class Rows(NamedTuple):
    """Visits in long form, sorted by subject and time, to be padded a few subjects at a time."""

    random: Tensor  # (visits, q)
    fixed: Tensor  # (visits, p + 1)
    variance: Tensor | None  # (visits, s)
    gaps: Tensor | None  # (visits,)
    slots: Tensor | None  # (visits,): places on the grid
    starts: Tensor  # (subjects,)
    counts: Tensor  # (subjects,)

    def select(self, index: Tensor | slice) -> Rows:
        """Some of the subjects."""
        return self._replace(starts=self.starts[index], counts=self.counts[index])

    def gather(self, rows: Tensor) -> Tensor:
        """Any long rows (visits, ...) of these subjects, padded to (..., longest, subjects)."""
        padded = pad(rows, self.starts, self.counts)[0]
        return padded.permute(*reversed(range(padded.dim()))).contiguous()

    def compact(self) -> Rows:
        """Without the other rows."""
        kept, starts = kept_rows(self.starts, self.counts)
        return Rows._make([*map_tensors(lambda each: each[kept], self[:-2]), starts, self.counts])

    def padded(self) -> PaddedRows:
        """All these subjects, padded to the longest."""
        mask, gather = pad(self.fixed[:, 0], self.starts, self.counts)[1], self.gather
        random, patterns = gather(self.random), None
        if self.slots is not None:
            patterns = Patterns(*gather(self.slots).T.where(mask, -1).unique(dim=0, return_inverse=True))
        variance, gaps = (None if rows is None else gather(rows) for rows in (self.variance, self.gaps))
        return PaddedRows(random, gather(self.fixed), mask.T.double(), _spans(random), variance, gaps, patterns)


def _spans(random: Tensor) -> Tensor:
    """Whitening does not change which columns depend on those before them, so that is settled once."""
    spans, left = torch.zeros_like(random[:, 0]), random
    for index, size in enumerate(random.norm(dim=1)):
        spans[index] = (length := left[0].norm(dim=0)) > SPAN_TOLERANCE * size
        unit = left[0] * spans[index] / (length + (1 - spans[index]))
        left = left[1:] - (left[1:] * unit).sum(1, keepdim=True) * unit
    return spans
