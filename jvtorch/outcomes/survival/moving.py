"""Proportional hazards whose g may move with time, with a baseline for each stratum."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import override

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from jvtorch.outcomes.base import Forecast
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.family import Survival
from jvtorch.parameters.blocks import Parameter

STRATUM_SD = 2.5


@dataclass(frozen=True)
class MovingHazard(Survival):
    """The hazard is exp(g(t)) times that of a `Survival` baseline. The points integrate it; see `nodes`.

    The ancillary numbers are the first stratum's log shapes, then for each other one its intercept less the first's,
    and its log shapes.
    """

    strata: tuple[str, ...] = ()

    stored = f"{Survival.stored} strata"
    scales_with_ancillary = False

    @cached_property
    def plain(self) -> Survival:
        """One stratum's family."""
        return Survival(**{name: getattr(self, name) for name in Survival.stored.split()})

    @property
    def _count(self) -> int:
        return max(1, len(self.strata))

    def _by_stratum(self, ancillary: Tensor) -> Tensor:
        """(chains, strata, 1 + shapes), from (chains, a)."""
        return pad(ancillary, (1, 0)).unflatten(1, (self._count, -1))

    @property
    @override
    def ancillary_covariance(self) -> Tensor:
        one = torch.block_diag(torch.tensor(STRATUM_SD**2, dtype=torch.float64), self.plain.ancillary_covariance)
        return torch.block_diag(*[one] * self._count)[1:, 1:]

    @override
    def own_parameters(self, levels: Sequence[str]) -> list[Parameter]:
        own = self.plain.own_parameters(levels)
        return [each._replace(name=each.name.replace("[", f"[{name}][")) for name in self.strata for each in own] or own

    @override
    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        parts = [
            self.plain.report(each[:, 1:], intercept + each[:, :1]) for each in self._by_stratum(ancillary).unbind(1)
        ]
        return torch.cat([own for own, _ in parts], 1), torch.cat([slopes for _, slopes in parts], 1)

    @override
    def restore(self, own: Tensor) -> tuple[Tensor, Tensor]:
        parts = [self.plain.restore(each) for each in own.chunk(self._count, 1)]
        columns = [column for shapes, intercept in parts for column in (intercept - parts[0][1], shapes)]
        return torch.cat(columns[1:], 1), parts[0][1]

    @override
    def observe(self, observations: Observations) -> Tensor:
        return observations.value[None]

    @override
    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        """The cumulative incidence over the follow-up that the forecast was made for."""
        return [forecast.average(lambda incidence, _: incidence)]

    def least_shape(self, ancillary: Tensor) -> float:
        """Of any stratum, at any time."""
        return self.shape * float(self._by_stratum(ancillary)[..., 1:].min().exp())

    def weights(self, ancillary: Tensor) -> Tensor:
        """What multiplies the `rows`, (chains, strata * (1 + shapes))."""
        own = self._by_stratum(ancillary)
        return torch.cat([own[..., :1] + self.origin, own[..., 1:].exp()], 2).flatten(1)

    def rows(self, time: Tensor, stratum: Tensor) -> tuple[Tensor, Tensor]:
        """At times (nodes,): the bases of log H and of its slope in log time, each (nodes, `weights`)."""
        splines, integrals = self.basis(time.log())
        own = pad(self.shape * integrals, (1, 0), value=1), pad(self.shape * splines, (1, 0))
        member = one_hot(stratum.long(), self._count)[:, :, None]
        return (member * own[0][:, None]).flatten(1), (member * own[1][:, None]).flatten(1)

    def log_baseline(self, own: Tensor, time: Tensor, stratum: Tensor) -> Tensor:
        """The baseline's log hazard at times (nodes,), for own parameters (own,) in the user's units."""
        (splines, integrals), rows = self.basis(time.log()), own.view(self._count, -1)[stratum.long()]
        log_cumulative = rows[:, 0] + ((integrals - self._at_unit_time.T) * rows[:, 1:]).sum(1)
        return log_cumulative + ((splines * rows[:, 1:]).sum(1) / time).log()
