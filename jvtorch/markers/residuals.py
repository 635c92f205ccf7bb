"""The correlation of a subject's residuals: none, AR(1) in continuous time, or unstructured over a grid of times."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from jvtorch.effects.layout import inertia_link, inertia_of
from jvtorch.errors import InputError
from jvtorch.parameters.blocks import CORRELATION, FRACTION, Block, BlockPrior, Fields, Labels, Parameter, Population
from jvtorch.parameters.correlations import MOST_ATANH, cholesky_factor, from_pairs, layout, to_pairs, to_partials
from jvtorch.parameters.priors import FLAT_SD, WITH_HALVES, Choice, StandardT, draw_lkj
from jvtorch.values.columns import label

AR1_LOGIT_SD, RESIDUAL_ETA = 1.75, 1.0  # an atanh is half a logit
DEFAULT_PRIORS = {
    "ar1": f"at the median gap between visits, its logit is normal(0, {AR1_LOGIT_SD:g})",
    "unstructured": f"lkj({RESIDUAL_ETA:g})",
}


@dataclass(frozen=True)
class Residuals(Block):
    """Samplers move the logit of AR(1)'s correlation at the typical gap, or the atanh of partial correlations."""

    kind: str = "independent"
    gap: float = 1.0  # for AR(1): the median time between visits
    grid: tuple[float, ...] = ()  # for unstructured: the times
    inertia: str = ""  # see `EffectLayout`. With it, the one parameter is the median subject's, at the typical gap

    @property
    @override
    def size(self) -> int:
        return 1 if self.kind == "ar1" else len(self.grid) * (len(self.grid) - 1) // 2

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        times = combinations([label(float(f"{time:.12g}")) for time in self.grid], 2)
        pairs = [Parameter(f"residual_corr[{first},{second}]", CORRELATION, True) for first, second in times]
        return (
            [Parameter("residual_corr", CORRELATION if self.inertia == "signed" else FRACTION)]
            if self.kind == "ar1"
            else pairs
        )

    @override
    def constrain(self, free: Tensor, found: Fields) -> None:
        found["residual"] = free

    @override
    def unconstrain(self, found: Fields) -> Tensor:
        return found["residual"]

    def working(self, free: Tensor) -> Tensor | None:
        """The log correlation at the typical gap (chains, 1), or the correlation matrix (chains, times, times)."""
        if self.kind != "unstructured":
            return logsigmoid(free) if self.kind == "ar1" else None
        factor = cholesky_factor(free, free.new_zeros(len(free), len(self.grid)), len(self.grid))[0]
        return factor @ factor.mT

    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The correlations (chains, size), AR(1)'s at one unit of time, and the log of AR(1)'s slope in `free`."""
        if self.inertia:
            logit = free * (1 + (self.inertia == "signed"))
            return inertia_of(free, self.inertia), logsigmoid(logit) + logsigmoid(-logit)
        working = self.working(free)
        if working is None or self.kind == "unstructured":
            return free if working is None else to_pairs(working), torch.zeros_like(free)
        return (working / self.gap).exp(), working / self.gap + logsigmoid(-free)

    @override
    def report(self, population: Population) -> Tensor:
        return self.with_slopes(population.residual)[0]

    @override
    def restore(self, values: Tensor) -> Fields:
        if self.kind == "unstructured":
            return {"residual": to_partials(torch.linalg.cholesky(from_pairs(values, len(self.grid), len(self.grid))))}
        if self.inertia:
            return {"residual": inertia_link(values, self.inertia)}
        return {"residual": (values**self.gap).logit(1e-15)}

    @override
    def outward(self, free: Tensor) -> Tensor:
        return free.sign()

    @override
    def inside(self, free: Tensor) -> Tensor:
        return free.clamp(-2 * MOST_ATANH if self.kind == "ar1" else -MOST_ATANH, MOST_ATANH)

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> _ResidualPrior:
        choice, *others = {each.choice(choices) for each in parameters} or [None]
        powers, times = None, len(self.grid)
        if self.grid:
            if others or (choice and choice.family != "lkj"):
                raise InputError("Unstructured correlations share one prior: write lkj(eta) under residual_corr.")
            choice = choice or Choice("lkj", (RESIDUAL_ETA,))
            powers = layout(times, times, torch.device("cpu")).partial_powers + 2 * (choice.values[0] - 1)
        elif choice:
            choice.require("AR(1)'s residual_corr", WITH_HALVES)
        sd = FLAT_SD if choice else AR1_LOGIT_SD / (1 + (self.inertia == "signed"))
        standard = StandardT.normal(sd**2 * torch.eye(self.size, dtype=torch.float64))
        return _ResidualPrior(standard, self, choice, powers, StandardT.chosen([None if self.grid else choice]))

    def slots(self, time: Tensor) -> Tensor:
        """The nearest place on the grid."""
        grid = time.new_tensor(self.grid)
        return torch.searchsorted((grid[1:] + grid[:-1]) / 2, time.contiguous())

    def own_correlation(self, effect: Tensor, time: Tensor) -> Tensor:
        """At times (subjects, visits), for the effect (..., subjects) behind each one's inertia."""
        gaps = (time[..., :, None] - time[..., None, :]).abs() / self.gap
        return carried_over(effect[..., None, None], self.inertia, gaps)

    def correlation(self, values: Tensor, time: Tensor) -> Tensor:
        """At times (..., visits), for reported values (chains, size): (chains, ..., visits, visits)."""
        distance = (time[..., :, None] - time[..., None, :]).abs()
        if self.kind == "ar1":
            return values.view(-1, *[1] * distance.dim()) ** distance
        if self.kind == "independent":
            return torch.eye(time.shape[-1], dtype=time.dtype).expand(len(values), *distance.shape)
        slots = self.slots(time)
        return from_pairs(values, len(self.grid), len(self.grid))[:, slots[..., :, None], slots[..., None, :]]


def carried_over(effect: Tensor, kind: str, gaps: Tensor) -> Tensor:
    """AR(1)'s correlation so many typical gaps apart. A negative one alternates, as a cosine does."""
    if kind != "signed":
        return (logsigmoid(effect) * gaps).exp()
    size = ((effect.tanh().square() + 1e-30).log() / 2 * gaps).exp()
    return size.where(effect >= 0, size * (torch.pi * gaps).cos())


@dataclass(frozen=True)
class _ResidualPrior(BlockPrior):
    block: Residuals
    choice: Choice | None  # the user's for AR(1), or LKJ for unstructured residuals
    powers: Tensor | None  # of each unstructured partial correlation's sech
    stated: StandardT  # of AR(1)'s correlation

    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        free = population.residual
        if self.powers is not None:
            return [free], [-free.cosh().log() @ self.powers]
        return [free], [self.stated.log_density_through(*self.block.with_slopes(free))] if self.choice else []

    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        if self.choice is None:
            found["residual"] = self.standard.draw(count, random)
        elif times := len(self.block.grid):
            found["residual"] = to_partials(torch.from_numpy(draw_lkj(self.choice.values[0], times, count, random)))
        else:
            least = -(self.block.inertia == "signed")
            found |= self.block.restore(torch.from_numpy(self.choice.draw(least, 1, count, random))[:, None])
