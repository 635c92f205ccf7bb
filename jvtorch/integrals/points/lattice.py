"""Standard scores for the points: a mirrored lattice, shifted by random numbers that are remade from counters.

Any shift gives an unbiased estimate. The scores are logistic, whose tails bound the weights and make the integrand
smooth and periodic, which is where a lattice is far more exact than random points.
"""

import math
from functools import cache, reduce
from operator import mul

import numpy as np
import torch
from torch import Tensor

from jvtorch.parameters.algebra import total

SCALES = {
    0: 0.57,
    8: 0.61,
    16: 0.66,
    32: 0.7,
    128: 0.77,
    256: 0.9,
    1024: 1.1,
}  # of the logistic, by the least number of points
FEW_DIMENSIONS = 3  # with more, wide points are wasted sooner
EDGE = 2.0**-24
CANDIDATES = 120  # generators that are tried
_ODD, _FIRST, _SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@cache
def lattice(count: int, dimensions: int) -> Tensor:
    """(dimensions + 1, count): a Korobov lattice of half as many points twice over, then each one's signed scale."""
    half = count // 2
    odd = np.arange(1, max(2, half // 2), 2)

    def points(generator: int) -> np.ndarray:
        return (
            np.outer([pow(int(generator), power, half) for power in range(dimensions)], np.arange(half)) % half / half
        )

    def error(generator: int) -> float:
        return (1 + 6 * (points(generator) ** 2 - points(generator) + 1 / 6)).prod(0).sum()

    best = min(np.random.default_rng(0).permutation(odd)[:CANDIDATES], key=error)
    scale = SCALES[max(least for least in SCALES if least <= count * min(1, FEW_DIMENSIONS / max(1, dimensions)) ** 3)]
    return torch.from_numpy(np.vstack([np.tile(points(best), 2), np.repeat([scale, -scale], half)]))


def scores(points: Tensor, shifts: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each dimension's scores (chains, points, subjects), from shifts (dimensions, chains, subjects).

    Also the log of what each point counts for: the normal's constant over the scores' density.
    """
    *rows, scales = points[:, :, None].unbind()
    uniforms = [(row + shift[:, None]).frac().clamp(EDGE, 1 - EDGE) for row, shift in zip(rows, shifts, strict=True)]
    densities = [each * (1 - each) for each in uniforms]  # one logarithm serves three; more could underflow
    log_density = total([reduce(mul, densities[start : start + 3]).log() for start in range(0, len(rows), 3)])
    log_volume = len(rows) * (scales.abs() / math.sqrt(2 * math.pi)).log() - log_density
    return [scales * (each / (1 - each)).log() for each in uniforms], log_volume


def scramble(numbers: Tensor) -> Tensor:
    """SplitMix64's hash of int64 numbers (Steele, Lea & Flood 2014)."""
    numbers = numbers * _ODD + _FIRST
    for shift, multiplier in ((30, _FIRST), (27, _SECOND), (31, 1)):
        numbers = (numbers ^ (numbers >> shift) & (2 ** (64 - shift) - 1)) * multiplier
    return numbers


def uniforms(keys: Tensor, count: int) -> Tensor:
    """Independent float32 uniforms (count, ...) for each different key (...). One hash gives two."""
    rounds = torch.arange((count + 1) // 2, device=keys.device).view(-1, *[1] * keys.dim())
    hashed = scramble(keys + rounds * _SECOND)
    return (torch.cat([hashed, hashed >> 32])[:count] & (2**24 - 1)).float() * EDGE
