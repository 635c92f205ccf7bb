"""Survival times by proportional hazards, with right censoring and delayed entry.

The log cumulative hazard is g plus a rising cubic spline in log time, as in Royston & Parmar (2002). Its slope is
a Weibull shape that changes with time: a sum of quadratic B-splines with positive weights, constant beyond the
outer knots. With no knots it is the Weibull itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, override

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
lazy from scipy.interpolate import BSpline
lazy from statsmodels.duration.hazard_regression import PHReg

from jvtorch.errors import InputError
from jvtorch.outcomes.base import Family, Forecast
from jvtorch.outcomes.checks import Fitted, Statistics
from jvtorch.outcomes.counts import PoissonKernel
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.checks import survival_statistics
from jvtorch.outcomes.survival.kaplan_meier import follow_up_ends
from jvtorch.parameters.blocks import POSITIVE, Parameter
from jvtorch.parameters.normal_rules import Points
from jvtorch.values import columns
from jvtorch.values.knots import anonymous_quantiles

KNOT_QUANTILES = {0: (0.0, 1.0), 40: (0.0, 0.5, 1.0), 400: (0.0, 1 / 3, 2 / 3, 1.0)}  # by the least number of events
SHARED_SD, OWN_SD = 1.0, 0.5  # of the log shapes
EARLY_SHARE = 0.05
INVERSION_POINTS = 2000


class _Hazard(PoissonKernel):
    def __init__(self, observed: Tensor, ancillary: Tensor | None, inner: Points | None) -> None:
        super().__init__(observed, ancillary, inner)
        assert ancillary is not None
        shapes = ancillary.exp().to(observed.dtype)
        integrals, splines, _ = observed[3:].chunk(3)
        self.count, self.shift = observed[0], (shapes @ integrals + observed[1])[:, None]
        self.constant = (self.count * (shapes @ splines).log() - 1).double()

    @staticmethod
    def at_entry(observed: Tensor) -> tuple[Tensor, Tensor]:
        _, splines, at_entry = observed[3:].chunk(3)
        return torch.cat([0 * observed[:1], observed[1:3], at_entry, splines, at_entry]), observed[2]


@dataclass(frozen=True)
class Survival(Family):
    """The ancillary numbers are the log shapes, less that of a Weibull fitted without predictors."""

    shape: float = 1.0  # of that Weibull
    centre: float = 0.0  # the log time at which g's working intercept is the log cumulative hazard
    knots: tuple[float, ...] = ()  # in log time
    delayed: bool = False
    horizon: float = 1.0  # the median follow-up

    equation, linear_name, effect_scale = "log hazard of {} - baseline", "log_hazard", "hazard ratio"
    likelihood, takes = _Hazard, ("Surv", "baseline")
    stored = "origin unit classes shape centre knots delayed horizon"
    is_continuous = hides_intercept = scales_with_ancillary = True
    default_priors: ClassVar[dict[str, str]] = {
        "baseline": f"log shapes normal about a plain Weibull's, with SD {SHARED_SD:g} shared and {OWN_SD:g} each"
    }

    @classmethod
    @override
    def levels(cls, outcome: pd.Series, given: Sequence[str] | None, reference: object | None) -> tuple[str, ...]:
        levels, name = list(columns.as_labels(outcome).cat.categories), outcome.name
        if len(levels) > 2 and len({columns.YES_NO.get(level.lower(), level) for level in levels}) > 2:
            condition = f"{name} == {levels[1] if levels[1].isdigit() else repr(levels[1])}"
            raise InputError(
                f"The event {name!r} has the codes {', '.join(levels[:6])}{', ...' * (len(levels) > 6)}, but Surv() "
                "takes two: censored and the event. For competing events, give `outcome` a dictionary with a formula "
                f"for each cause, such as Surv(..., {condition})."
            )
        if len(levels) == 1 and reference is None and columns.YES_NO.get(levels[0].lower()) == 1:
            return "0", levels[0]  # nobody is censored
        return columns.event_level(outcome, reference)

    @classmethod
    @override
    def unscaled(cls, observations: Observations, classes: int) -> Self:
        return cls(delayed=bool((observations.entry > 0).any()))

    @classmethod
    def learn(cls, observations: Observations, classes: int, baseline: str) -> Self:
        """A Weibull by profile likelihood, and knots at quantiles of the log event times."""
        outcome, _, entry, time, *_ = observations
        log_entry, log_time, followed = entry.log().numpy(), time.log().numpy(), time - entry
        events = log_time[outcome.numpy() > 0]
        (centre,) = anonymous_quantiles([np.median(events)], pd.Series(events))
        shapes = np.geomspace(0.1, 100, 70)

        def log_exposure(shape: float) -> float:
            top = log_time.max()
            return np.log((np.exp(shape * (log_time - top)) - np.exp(shape * (log_entry - top))).sum()) + shape * (
                top - centre
            )

        exposures = np.array([log_exposure(shape) for shape in shapes])
        best = int(np.argmax(np.log(shapes) + shapes * (events - centre).mean() - exposures))
        quantiles = KNOT_QUANTILES[max(least for least in KNOT_QUANTILES if least <= len(events))]
        knots = np.unique(anonymous_quantiles(np.quantile(events, np.clip(quantiles, 0.025, 0.975)), pd.Series(events)))
        # Where nobody is seen early, a shape of its own there could kill off most people before entry, unseen, and
        # so fit a skewed marker. The Weibull of the first events then runs back to zero instead.
        if np.mean(log_entry < knots[0] - math.log(2)) < EARLY_SHARE:
            knots = knots[1:]
        return cls(
            origin=math.log(len(events)) - float(exposures[best]),
            shape=float(shapes[best]),
            centre=centre,
            knots=tuple(knots.tolist()) if baseline == "spline" and len(knots) > 1 else (),
            delayed=bool((entry > 0).any()),
            horizon=anonymous_quantiles([followed.median().item()], pd.Series(followed))[0],
        )

    @property
    def truncated(self) -> bool:
        """Whether any entry is delayed."""
        return self.delayed

    @property
    @override
    def default_horizon(self) -> float:
        return self.horizon

    @property
    def ancillary_covariance(self) -> Tensor:
        """The log shapes move together more than apart."""
        return SHARED_SD**2 + OWN_SD**2 * torch.eye(len(self.knots) + 1, dtype=torch.float64)

    @cached_property
    def _splines(self) -> Any:
        return BSpline([*self.knots[:1] * 2, *self.knots, *self.knots[-1:] * 2], np.eye(len(self.knots) + 1), 2)

    def basis(self, log_time: Tensor) -> tuple[Tensor, Tensor]:
        """The B-splines at log times (times,) and their integrals from the centre, each (times, shapes)."""
        if not self.knots:
            return torch.ones_like(log_time[:, None]), log_time[:, None] - self.centre
        points = log_time.detach().cpu().numpy()
        inside, primitive = points.clip(self.knots[0], self.knots[-1]), self._splines.antiderivative()
        splines = self._splines(inside)
        integrals = primitive(inside) - primitive(self.centre) + splines * (points - inside)[:, None]
        return log_time.new_tensor(splines), log_time.new_tensor(integrals)

    @cached_property
    def _at_unit_time(self) -> Tensor:
        return self.basis(torch.zeros(1, dtype=torch.float64))[1].T

    def own_parameters(self, levels: Sequence[str]) -> list[Parameter]:
        """The log cumulative hazard at time 1, and the shapes."""
        shapes = [f"shape{index + 1}" for index in range(len(self.knots) + 1)] if self.knots else ["shape"]
        return [Parameter("baseline[Intercept]"), *(Parameter(f"baseline[{name}]", POSITIVE) for name in shapes)]

    def report(self, ancillary: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The baseline's parameters."""
        shapes = self.shape * ancillary.exp()
        at_unit_time = sum(
            each * shapes[:, index, None] for index, each in enumerate(self._at_unit_time[:, 0].tolist())
        )
        own = torch.cat([intercept + at_unit_time, shapes], 1)
        return own, torch.nn.functional.pad(ancillary, (1, 0))

    def restore(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """From the baseline's parameters."""
        return (own[:, 1:] / self.shape).log(), own[:, :1] - own[:, 1:] @ self._at_unit_time

    def observe(self, observations: Observations) -> Tensor:
        """The event, g's origin and whether entry is delayed; then the bases of log H, h / H and log H(entry)."""
        outcome, _, entry, time, *_ = observations
        splines, integrals = self.basis(time.log())
        at_entry = self.basis(entry.where(entry > 0, time).log())[1]
        flags = torch.stack([outcome, torch.full_like(time, self.origin), (entry > 0).double()])
        return torch.cat([flags, self.shape * torch.cat([integrals, splines / time[:, None], at_entry], 1).T])

    def log_cumulative(self, own: Tensor, log_time: Tensor) -> Tensor:
        """The baseline's log cumulative hazard at log times (times,), for own parameters (own,)."""
        return own[0] + (self.basis(log_time)[1] - self._at_unit_time.T) @ own[1:]

    def distribution(self, linear: Tensor, own: Tensor, observations: Observations) -> dist.TorchDistribution:
        """(event, time), where the observed time is the end of follow-up."""
        return _EventTime(self, linear[..., 0], own, observations)

    def value(self, observations: Observations) -> Tensor:
        """(event, time)."""
        return torch.stack([observations.value, observations.time], 1)

    @override
    def with_value(self, observations: Observations, value: Tensor) -> Observations:
        return observations._replace(value=value[:, 0], time=value[:, 1])

    def replicable(self, observations: Observations, random: np.random.Generator) -> Observations:
        """An event hides when follow-up would have ended, so that is drawn."""
        return observations._replace(time=torch.from_numpy(follow_up_ends(observations.arrays(), random)))

    def predict(self, forecast: Forecast, observations: Observations) -> list[Tensor]:
        """The risk by `time` of one who has survived to `entry`."""
        since, by = (
            forecast.log_probability(Observations.of(0, time=time.where(time > 0, 1))).where(time > 0, 0)
            for time in (observations.entry, observations.time)
        )
        return [-(by - since).clamp(max=0).expm1() + 0.0]

    @override
    def statistics(self, fitted: Fitted) -> Statistics:
        return survival_statistics(fitted)

    @classmethod
    def regress(cls, design: np.ndarray, seen: Any, weights: np.ndarray | None) -> Any:
        """Cox's model. statsmodels counts a subject as at risk at its very entry."""
        return PHReg(seen.time, design, seen.value, np.nextafter(seen.entry, np.inf), ties="efron").fit(maxiter=20)


class _EventTime(dist.TorchDistribution):
    """A censored time. Its density counts the hazard from zero; its draws are of those who reached their entry."""

    support = dist.constraints.real_vector
    arg_constraints: dict[str, dist.constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, family: Survival, linear: Tensor, own: Tensor, observations: Observations) -> None:
        self.family, self.linear, self.own, self.observations = family, linear, own, observations
        super().__init__(linear.shape, torch.Size([2]), validate_args=False)

    def cumulative(self, time: Tensor) -> Tensor:
        """Each subject's cumulative hazard at its time (subjects,)."""
        log_time = time.where(time > 0, 1).log()
        return (self.linear + self.family.log_cumulative(self.own, log_time)).exp().where(time > 0, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        event, time = value.T
        log_shape = (self.family.basis(time.log())[0] @ self.own[1:]).log()
        log_hazard = self.linear + self.family.log_cumulative(self.own, time.log()) + log_shape - time.log()
        return event * log_hazard - self.cumulative(time)

    def sample(self, sample_shape: object = ()) -> Tensor:
        entry, end = self.observations.entry, self.observations.time
        reached = (self.cumulative(entry) + torch.empty_like(self.linear).exponential_()).log() - self.linear
        ends = self.family.knots or (0.0,)
        # The log cumulative hazard is a line beyond the knots, so one far point on each side is exact.
        grid = self.own.new_tensor(
            np.r_[ends[0] - 700, np.linspace(ends[0], ends[-1], INVERSION_POINTS), ends[-1] + 700]
        )
        curve = self.family.log_cumulative(self.own, grid)
        time = torch.from_numpy(np.interp(reached.numpy(), curve.numpy(), grid.numpy())).exp()
        time = time.maximum(entry.nextafter(end))
        return torch.stack([(time <= end).double(), time.minimum(end)], -1)
