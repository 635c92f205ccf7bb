"""Whether two ways of computing the same tensors agree."""

from collections.abc import Sequence

from torch import Tensor

SINGLE_PRECISION = 2e-3  # float32's rounding is far less


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = SINGLE_PRECISION) -> bool:
    """To within that share of each tensor's length, wherever a finite number is expected."""

    def is_close(one: Tensor, other: Tensor) -> bool:
        finite = other.isfinite()
        return bool((one - other)[finite].norm() <= tolerance * (1 + other[finite].norm()))

    return all(map(is_close, found, expected, strict=True))
