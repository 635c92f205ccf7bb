"""Reduce each subject's visits to a few numbers that give the same likelihood."""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.markers.series import Subjects, Triangles, pad
from jvtorch.runtime.threads import in_threads

RANK_TOLERANCE = 1e-7
EXACT_FIT_SHARE = 0.01
BLOCK_ENTRIES = 1_000_000


class Reduction(NamedTuple):
    """The result of `reduce_visits`."""

    subjects: Subjects  # without outcomes
    within_basis: Tensor  # (p, r): takes the mean's coefficients to those of `leftover`
    floored: int  # how many subjects the floor holds up
    exact_floor: float  # the mean square granted to a subject whose marker is fitted exactly


def reduce_visits(
    random: Tensor, fixed: Tensor, marker: Tensor, counts: Tensor, rounding: float, exact_floor: float | None
) -> Reduction:
    """Reduce long designs (visits, q) and (visits, p) and a marker (visits,), all sorted by subject.

    `counts` (subjects,) gives each subject's number of visits; `rounding` is the marker's rounding step.
    `exact_floor` is taken from these subjects if None.
    """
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

    floor, floored, exact_floor = _floor(leftover, counts - rank, rounding, exact_floor)
    nothing = rows.new_zeros(size)
    fields = (triangles[..., :q].permute(1, 2, 0), triangles[..., q:].permute(2, 1, 0), leftover.permute(2, 1, 0))
    subjects = Subjects(
        Triangles(*fields), counts.to(rows.dtype), floor, nothing[None], nothing, rows.new_ones(1, size)
    )
    return Reduction(subjects.select(slice(None)), within_basis, floored, exact_floor)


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


def _floor(leftover: Tensor, freedom: Tensor, rounding: float, exact_floor: float | None) -> tuple[Tensor, int, float]:
    """The floor under each subject's sum of squares, how many subjects it holds up, and `exact_floor`.

    A sum of squares of zero would make the posterior of the variances' spread improper.
    """
    design, marker = leftover[..., :-1], leftover[..., -1:]
    pooled = torch.linalg.pinv(design.flatten(0, 1)) @ marker.flatten(0, 1)
    squares = (marker - design @ pooled).square().sum((1, 2))
    # A subject is fitted exactly if some fixed coefficients leave it no residual, with freedom to spare.
    rotation, singular, _ = torch.linalg.svd(design, full_matrices=False)
    spans = singular > RANK_TOLERANCE
    own = marker - rotation @ (rotation.mT @ marker * spans[:, :, None])
    exact = (freedom > spans.sum(1)) & (own.square().sum((1, 2)) <= RANK_TOLERANCE**2 * freedom)

    if exact_floor is None:
        varying = (freedom > 0) & ~exact & (squares > RANK_TOLERANCE**2)
        if exact.any() and not varying.any():
            raise InputError(
                "The marker does not vary within any subject beyond its own trend, so there is no variance to model."
            )
        exact_floor = EXACT_FIT_SHARE * float((squares / freedom)[varying].median()) if varying.any() else 0.0
    floor = freedom * (exact.double() * exact_floor).clamp(min=rounding**2 / 12)
    return floor, int(((freedom > 0) & (exact | (squares < floor))).sum()), exact_floor
