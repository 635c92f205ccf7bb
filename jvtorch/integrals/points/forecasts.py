"""Each outcome's `Forecast`, from a subject's points."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.base import UNBOUNDED_REACH
from jvtorch.integrals.points.model import PointsKind
from jvtorch.integrals.points.outcomes import OutcomeIntegrand
from jvtorch.integrals.points.weighed import Weighed, corrected
from jvtorch.outcomes.base import Family, Forecast
from jvtorch.outcomes.observations import Observations
from jvtorch.parameters.algebra import total

LEAST = 1e-300


class _Given(NamedTuple):
    """Points given the markers and, under hazards with nodes, that subjects have reached their entry."""

    log_weights: Tensor  # (draws, points, subjects)
    outcomes: OutcomeIntegrand
    bounded: OutcomeIntegrand  # see `UNBOUNDED_REACH`

    @classmethod
    def of(cls, weighed: Weighed) -> _Given:
        integrand, effects, log_weights = weighed.integrand, list(weighed.effects), weighed.log_weights
        if integrand.kind.competing:
            log_weights = log_weights + integrand.log_outcome(effects, True)[0]
        weights, outcomes = (log_weights := log_weights.log_softmax(1)).exp(), integrand.outcomes(effects)
        for each in (each for each in integrand.kind.markers if each.layout.random_variance):
            u = effects[place := each.places[each.layout.log_variance]]
            mean = (weights * u).sum(1, keepdim=True)
            effects[place] = u.minimum(mean + UNBOUNDED_REACH * (weights * (u - mean).square()).sum(1, True).sqrt())
        return cls(log_weights, outcomes, integrand.outcomes(effects))

    def average(self, values: Tensor) -> Tensor:
        return (values * self.log_weights.exp()).sum(1)


def forecasts(families: list[Family], kind: PointsKind, anchored: Iterable[Weighed]) -> list[Forecast]:
    """From `Piece.anchored`."""
    given, incidences = [_Given.of(each.of_kind(kind)) for each in anchored], dict[int, Tensor]()
    for place, group in enumerate(kind.competing):
        logs = []
        for each in given:
            own = [
                each.average(one) for one in each.outcomes.incidences(group, each.outcomes.subjects.follow_ups[place])
            ]
            logs.append(torch.stack([*own, 1 - total(own)], 1).clamp(min=LEAST).log())
        shares = corrected(logs).softmax(1)
        incidences |= dict(zip(group, shares.where(shares > 1e-200, 0).unbind(1), strict=False))
    return [_Forecast(family, index, given, incidences.get(index)) for index, family in enumerate(families)]


class _Forecast(NamedTuple):
    """See `Forecast`. For a hazard with nodes, what `average` takes in place of g is the cause's incidence."""

    family: Family
    place: int
    given: list[_Given]
    incidence: Tensor | None

    def log_probability(self, observations: Observations) -> Tensor:
        observed, values = self.family.observe(observations), []
        for log_weights, outcomes, _ in self.given:
            likelihood = outcomes.likelihood_of(self.place, observed)
            value = (likelihood.log_density(outcomes.linear(self.place)) + log_weights).logsumexp(1)
            values.append(value if likelihood.constant is None else value + likelihood.constant)
        return corrected(values).clamp(max=0)

    def average(self, function: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
        if self.incidence is not None:
            return function(self.incidence, 0.0)
        if not self.family.has_log_link:
            return corrected([each.average(function(each.outcomes.linear(self.place), 0.0)) for each in self.given])
        return corrected(
            [each.average(function(each.bounded.linear(self.place), 0.0)).log() for each in self.given]
        ).exp()
