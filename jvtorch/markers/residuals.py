"""The correlation of a subject's residuals: none, AR(1) in continuous time, or unstructured over a grid of times."""

from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from jvtorch.parameters.correlations import cholesky_factor, from_pairs, to_pairs, to_partials


class Residuals(NamedTuple):
    """Samplers move the logit of AR(1)'s correlation at the typical gap, or the atanh of partial correlations."""

    kind: str = "independent"
    gap: float = 1.0  # for AR(1): the median time between visits
    grid: tuple[float, ...] = ()  # for unstructured: the times

    @property
    def size(self) -> int:
        """The number of parameters."""
        return 1 if self.kind == "ar1" else len(self.grid) * (len(self.grid) - 1) // 2

    def names(self, labels: list[str]) -> list[str]:
        """The parameters, given a label for each time of the grid."""
        pairs = [f"residual_corr[{first},{second}]" for first, second in combinations(labels, 2)]
        return ["residual_corr"] if self.kind == "ar1" else pairs

    def working(self, free: Tensor) -> Tensor | None:
        """The log correlation at the typical gap (chains, 1), or the correlation matrix (chains, times, times)."""
        if self.kind != "unstructured":
            return logsigmoid(free) if self.kind == "ar1" else None
        factor = cholesky_factor(free, free.new_zeros(len(free), len(self.grid)), len(self.grid))[0]
        return factor @ factor.mT

    def report(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The correlations (chains, size), AR(1)'s at one unit of time, and the log of AR(1)'s slope in `free`."""
        working = self.working(free)
        if working is None or self.kind == "unstructured":
            return free if working is None else to_pairs(working), torch.zeros_like(free)
        return (working / self.gap).exp(), working / self.gap + logsigmoid(-free)

    def restore(self, values: Tensor) -> Tensor:
        """The inverse of `report`."""
        if self.kind == "unstructured":
            return to_partials(torch.linalg.cholesky(from_pairs(values, len(self.grid), len(self.grid))))
        return (values**self.gap).logit(1e-15)

    def slots(self, time: Tensor) -> Tensor:
        """The nearest place on the grid."""
        grid = time.new_tensor(self.grid)
        return torch.searchsorted((grid[1:] + grid[:-1]) / 2, time.contiguous())

    def correlation(self, values: Tensor, time: Tensor) -> Tensor:
        """At times (..., visits), for reported values (chains, size): (chains, ..., visits, visits)."""
        distance = (time[..., :, None] - time[..., None, :]).abs()
        if self.kind == "ar1":
            return values.view(-1, *[1] * distance.dim()) ** distance
        if self.kind == "independent":
            return torch.eye(time.shape[-1], dtype=time.dtype).expand(len(values), *distance.shape)
        slots = self.slots(time)
        return from_pairs(values, len(self.grid), len(self.grid))[:, slots[..., :, None], slots[..., None, :]]
