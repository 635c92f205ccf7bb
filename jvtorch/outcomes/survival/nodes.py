"""Times at which to evaluate a hazard, in order to integrate it.

The rule is Gauss-Legendre's in t ** (shape / 2), where a Weibull hazard of that shape is a straight line. So it
copes both with a hazard that is infinite at zero and with one that is nothing until old age.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

LEAST_SHARE = 3  # a short piece gets at least one in so many of the nodes


class Nodes(NamedTuple):
    """In order of subject and time. Each field is (nodes,)."""

    owner: np.ndarray
    time: np.ndarray
    weight: np.ndarray
    start: np.ndarray  # each node stands for a cell of time, and the cells fill the span
    end: np.ndarray


@cache
def unit_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights on (0, 1)."""
    points, weights = np.polynomial.legendre.leggauss(count)
    return (points + 1) / 2, weights / 2


def pieces(
    start: np.ndarray, end: np.ndarray, cuts: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The owner, start and end of the pieces of each subject's span (subjects,), between `cuts` (owner, time)."""
    (owner, time), spanning = cuts, np.flatnonzero(start < end)
    inside = (start[owner] < time) & (time < end[owner])
    keys = np.unique(np.concatenate([spanning + 1j * start[spanning], (owner + 1j * time)[inside]]))
    owner, low = keys.real.astype(int), keys.imag
    is_last = np.diff(owner, append=-1) != 0
    return owner, low, np.where(is_last, end[owner], np.roll(low, -1))


def place_nodes(
    start: np.ndarray, end: np.ndarray, cuts: tuple[np.ndarray, np.ndarray], shape: float, count: int
) -> Nodes:
    """About `count` for each subject whose span is not empty, and more where the hazard jumps at `cuts`."""
    (owner, low, high), power = pieces(start, end, cuts), shape / 2
    low, high = ((each / end[owner]) ** power for each in (low, high))
    shares = (high - low) / np.bincount(owner, high - low)[owner]
    counts = np.ceil(count * np.nan_to_num(shares).clip(1 / LEAST_SHARE) - 1e-9).astype(int)
    piece, firsts = np.repeat(np.arange(len(owner)), counts), counts.cumsum() - counts
    table = np.empty((3, len(piece)))
    for size in np.unique(counts):
        (points, weights), rows = unit_rule(size), firsts[counts == size, None] + np.arange(size)
        table[:, rows] = np.stack([points, weights, weights.cumsum()])[:, None]
    points, weights, edges = table
    width, whole = (high - low)[piece], end[owner][piece]

    def at(share: np.ndarray) -> np.ndarray:
        return whole * (low[piece] + width * share).clip(1e-300) ** (1 / power)

    time = at(points)
    weight = weights * width * time / (power * (low[piece] + width * points).clip(1e-300))
    return Nodes(owner[piece], time.clip(1e-30 * whole), weight, at(edges - weights), at(edges))
