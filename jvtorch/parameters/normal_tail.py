"""The normal distribution's tail, in operations that vectorise. `scripts/fit_logistic_constants.py` fits it."""

import torch
from torch import Tensor

TAIL_STRETCH = 0.3
TAIL_POLYNOMIAL = (
    0.119623263,
    0.120845523,
    0.099347172,
    0.130416286,
    -0.057167031,
    0.210118013,
    -0.159378081,
    0.036194799,
)


def tail_over_bell(distance: Tensor) -> Tensor:
    """Phi(-distance) / exp(-distance^2 / 2) for distance >= 0, to float32's precision."""
    t = 1 / (1 + TAIL_STRETCH * distance)
    polynomial = TAIL_POLYNOMIAL[-1] * t
    for coefficient in TAIL_POLYNOMIAL[-2::-1]:
        polynomial = (polynomial + coefficient) * t
    return polynomial


def log_normal_cdf(score: Tensor) -> Tensor:
    """log Phi(score). torch's own is not vectorised, so float32 takes the tail's polynomial."""
    if score.dtype == torch.float64:
        return torch.special.log_ndtr(score)
    distance = score.where(score > 0, -score)
    log_tail = tail_over_bell(distance).log() - 0.5 * score.square()
    return log_tail.where(score <= 0, (1 - log_tail.clamp(min=-60).exp()).log())
