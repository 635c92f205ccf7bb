"""Linear algebra on a matrix for each chain and subject, (chains, rows, columns, subjects or 1).

Unlike `algebra`, its number of operations grows only with the side, so it serves the effects of many markers.
"""

from typing import Any

import torch
from torch import Tensor

from jvtorch.parameters.algebra import total

FEW_ROWS = 4  # up to here, plain products fuse with their neighbours, which is worth more than BLAS


def product(left: Tensor, right: Tensor) -> Tensor:
    """The matrix product."""
    if left.shape[2] > FEW_ROWS and left.shape[3] == 1:
        return (left[..., 0] @ right.flatten(2)).unflatten(2, right.shape[2:])
    if left.shape[2] == 0:
        return right
    return total([one[:, :, None] * other[:, None] for one, other in zip(left.unbind(2), right.unbind(1), strict=True)])


def identity_like(matrix: Tensor) -> Tensor:
    """(1, side, side, 1)."""
    return torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)[None, :, :, None]


class _InverseRoot(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: Tensor, least: float) -> Tensor:
        side, columns = matrix.shape[1], []
        rest = torch.cat([matrix, identity_like(matrix).expand_as(matrix)], 1)
        for left in range(side, 0, -1):
            column = rest[:, :, 0] * rest[:, :1, 0].clamp(min=least).rsqrt()
            rest = rest[:, 1:, 1:] - column[:, 1:, None] * column[:, None, 1:left]
            columns.append(column[:, left:])
        root = torch.stack(columns, 2) if columns else matrix.clone()
        context.save_for_backward(root)
        return root

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (root,) = context.saved_tensors
        identity = identity_like(root)
        half = product(root.transpose(1, 2), upstream) * (identity.cumsum(2) - identity / 2)
        return -product(product(root, half), root.transpose(1, 2)), None


def inverse_root(matrix: Tensor, least: float) -> Tensor:
    """The upper triangular S with S S' the inverse of a symmetric matrix, whose pivots are known to reach `least`."""
    return _InverseRoot.apply(matrix, least)
