"""Correlation matrices from unconstrained numbers, by partial correlations (Lewandowski, Kurowicka & Joe 2009)."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

MOST_ATANH = 5.0  # a matrix further out cannot be factored


class Layout(NamedTuple):
    """Constant matrices that turn partial correlations into a flattened Cholesky factor."""

    identity: Tensor  # (size^2,)
    place: Tensor  # (pairs, size^2): each partial correlation's own entry
    before: Tensor  # (pairs, size^2): the later entries of its row
    sd_powers: Tensor  # (size,)
    partial_powers: Tensor  # (pairs,)


@cache
def layout(size: int, correlated: int, device: torch.device) -> Layout:
    """For a matrix of which the first `correlated` variables are correlated."""
    rows, columns = torch.tril_indices(correlated, correlated, -1, device=device)
    entries = torch.arange(size**2, device=device)
    in_row, column = entries // size == rows[:, None], entries % size - columns[:, None]
    sd_powers = torch.where(entries[:size] < correlated, correlated + 1, 2)
    parts = (entries % (size + 1) == 0, in_row & (column == 0), in_row & (column > 0), sd_powers, correlated - columns)
    return Layout(*(part.double() for part in parts))


def cholesky_factor(partial: Tensor, log_sd: Tensor, correlated: int) -> tuple[Tensor, Tensor]:
    """The factor (chains, size, size) of a covariance, and that matrix's log Jacobian (chains,) up to a constant.

    Takes the atanh of the partial correlations (chains, pairs), and the log SDs (chains, size).
    """
    size = log_sd.shape[1]
    constants, shape, log_cosh = (
        layout(size, correlated, partial.device),
        (len(log_sd), size, size),
        partial.cosh().log(),
    )
    unit_rows = (partial.tanh() @ constants.place + constants.identity).view(shape)
    factor = unit_rows * (log_sd[:, :, None] - (log_cosh @ constants.before).view(shape)).exp()
    return factor, log_sd @ constants.sd_powers - log_cosh @ constants.partial_powers


def to_partials(factor: Tensor) -> Tensor:
    """The `partial` (chains, pairs) that gives a factor (chains, size, size)."""
    rows, columns = torch.tril_indices(factor.shape[1], factor.shape[1], -1, device=factor.device)
    later = factor.square().flip(2).cumsum(2).flip(2)
    return (factor[:, rows, columns] / later[:, rows, columns + 1].sqrt()).asinh()


def to_pairs(correlation: Tensor) -> Tensor:
    """The entries above the diagonal of (chains, size, size), row by row."""
    first, second = torch.triu_indices(correlation.shape[1], correlation.shape[1], 1, device=correlation.device)
    return correlation[:, first, second]


def from_pairs(pairs: Tensor, size: int, correlated: int) -> Tensor:
    """The matrix (chains, size, size) whose leading block has these `to_pairs`."""
    correlation = torch.diag_embed(pairs.new_ones(len(pairs), size))
    first, second = torch.triu_indices(correlated, correlated, 1, device=pairs.device)
    correlation[:, first, second] = correlation[:, second, first] = pairs
    return correlation


def triangular_factor(factor: Tensor) -> Tensor:
    """The Cholesky factor of `factor` `factor`', (..., k, k), without forming that product."""
    triangle = torch.linalg.qr(factor.mT).R.mT
    return triangle * triangle.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]
