"""Reduce each subject's visits to a few numbers that give the same likelihood."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.markers.series import Triangles, pad
from jvtorch.runtime.threads import in_threads

RANK_TOLERANCE = 1e-7
EXACT_FIT_SHARE, TIED_SHARE = 0.01, 0.2
BLOCK_ENTRIES = 1_000_000


class SufficientStatistics(NamedTuple):
    """All that the likelihood needs of independent normal visits of one variance."""

    triangles: Triangles
    within_basis: Tensor  # (p, r): takes the mean's coefficients to those of `Triangles.leftover`
    counts: Tensor  # (subjects,): visits
    freedom: Tensor  # (subjects,): those that the subject's own coefficients leave
    squares: Tensor  # (subjects,): its residual sum of squares at the pooled fixed coefficients
    is_exact: Tensor  # (subjects,): whether some fixed coefficients leave it no residual, with freedom to spare


class Floor(NamedTuple):
    """The least sums of squares believed. One of zero would make the posterior of the variances' spread improper."""

    rounding: float = 0.0  # the marker's rounding step
    heavily_tied: bool = False  # whether so many visits share one value that even the shortest series need a floor
    exact: float = 0.0  # the mean square granted to a subject whose marker is fitted exactly, in working units

    @classmethod
    def learn(cls, marker: Tensor, rounding: float, statistics: SufficientStatistics) -> Floor:
        """From a model's first data."""
        counts, (*_, freedom, squares, is_exact) = np.unique(marker.numpy(), return_counts=True)[1], statistics
        varying = (freedom > 0) & ~is_exact & (squares > RANK_TOLERANCE**2)
        if is_exact.any() and not varying.any():
            raise InputError(
                "The marker does not vary within any subject beyond its own trend, so there is no variance to model."
            )
        exact = EXACT_FIT_SHARE * float((squares / freedom)[varying].median()) if varying.any() else 0.0
        return cls(rounding, int(counts.max()) > max(1, TIED_SHARE * len(marker)), exact)

    def variances(self, statistics: SufficientStatistics, unit: float) -> Tensor:
        """Each subject's least variance, in working units of this size."""
        return (statistics.is_exact.double() * self.exact).clamp(min=(self.rounding / unit) ** 2 / 12)

    def under(self, statistics: SufficientStatistics, unit: float) -> tuple[Tensor, int]:
        """Each subject's floor in working units of this size, and how many subjects it holds up."""
        (*_, counts, freedom, squares, is_exact), least = statistics, (self.rounding / unit) ** 2 / 12
        floor = freedom * self.variances(statistics, unit)
        floored = int(((freedom > 0) & (is_exact | (squares < floor))).sum())
        return floor.clamp(min=least) * (counts > 0) if self.heavily_tied else floor, floored


def rounding_step(marker: Tensor, given: float | None) -> float:
    """If not `given`, the least gap between the marker's values; where most recur, between those, ignoring strays."""
    values, counts = np.unique(marker.numpy(), return_counts=True)
    if given is not None or len(values) < 2:
        return float(given or 0)
    recurring = counts > 1
    if recurring.sum() > 1 and counts[recurring].sum() > 0.9 * counts.sum():
        values = values[recurring]
    gaps = np.diff(values)
    return float(gaps[gaps > 1e-9 * gaps.sum()].min())


def reduce_visits(random: Tensor, fixed: Tensor, marker: Tensor, counts: Tensor) -> SufficientStatistics:
    """Reduce long designs (visits, q) and (visits, p) and a marker (visits,), sorted by subject, with `counts` each."""
    q, p, size = random.shape[1], fixed.shape[1], len(counts)
    rows = torch.cat([random, fixed, marker[:, None]], 1)
    starts = counts.cumsum(0) - counts
    triangles, rank = rows.new_zeros(size, q, q + p + 1), counts.new_zeros(size)
    blocks = length_blocks(counts, rows.shape[1])

    def split(block: Tensor) -> tuple[Tensor, Tensor]:
        triangles[block], tail, rank[block] = _split(pad(rows, starts[block], counts[block])[0], q)
        return tail, torch.linalg.qr(tail[..., :p].flatten(0, 1), mode="r").R

    tails, pooled = zip(*in_threads(split, blocks), strict=True)

    # Most fixed terms are random too, or constant within a subject, and so leave nothing over.
    _, spread, directions = torch.linalg.svd(torch.cat(pooled), full_matrices=False)
    within_basis = directions[spread > RANK_TOLERANCE * len(marker) ** 0.5].T.contiguous()
    width = within_basis.shape[1] + 1
    leftover = rows.new_zeros(size, max(1, min(width, int(counts.max()))), width)

    def narrow(tail: Tensor) -> Tensor:
        return torch.linalg.qr(torch.cat([tail[..., :p] @ within_basis, tail[..., p:]], 2), mode="r").R

    for block, triangle in zip(blocks, in_threads(narrow, tails), strict=True):
        kept = min(triangle.shape[1], leftover.shape[1])
        leftover[block, :kept] = triangle[:, :kept]

    fields = (triangles[..., :q].permute(1, 2, 0), triangles[..., q:].permute(2, 1, 0), leftover.permute(2, 1, 0))
    own = counts, counts - rank, *_misfit(leftover, counts - rank)
    return SufficientStatistics(Triangles(*fields).select(slice(None)), within_basis, *own)


def length_blocks(counts: Tensor, width: int) -> list[Tensor]:
    """Group subjects of similar length, so that one long series does not pad the rest."""
    length_class = counts.clamp(min=1).double().log2().ceil()
    blocks: list[Tensor] = []
    for value in length_class.unique().tolist():
        members = (length_class == value).nonzero()[:, 0]
        blocks.extend(members.split(max(1, BLOCK_ENTRIES // (width * max(width, int(2**value))))))
    return blocks


def _split(padded: Tensor, q: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate rows (subjects, visits, width) into the q that the random design reaches and the rest."""
    triangle = torch.linalg.qr(padded, mode="r").R
    triangle = torch.nn.functional.pad(triangle, (0, 0, 0, max(0, q - triangle.shape[1])))
    rotation, singular, _ = torch.linalg.svd(triangle[:, :q, :q])
    head = rotation.mT @ triangle[:, :q]
    reached = (singular > RANK_TOLERANCE * singular[:, :1])[:, :, None]
    tail = torch.cat([head * ~reached, triangle[:, q:]], 1)[..., q:]
    return head * reached, tail, reached.sum((1, 2))


def _misfit(leftover: Tensor, freedom: Tensor) -> tuple[Tensor, Tensor]:
    """`SufficientStatistics.squares` and `is_exact`."""
    design, marker = leftover[..., :-1], leftover[..., -1:]
    pooled = torch.linalg.pinv(design.flatten(0, 1)) @ marker.flatten(0, 1)
    squares = (marker - design @ pooled).square().sum((1, 2))
    rotation, singular, _ = torch.linalg.svd(design, full_matrices=False)
    spans = singular > RANK_TOLERANCE
    own = marker - rotation @ (rotation.mT @ marker * spans[:, :, None])
    return squares, (freedom > spans.sum(1)) & (own.square().sum((1, 2)) <= RANK_TOLERANCE**2 * freedom)
