"""The joint density of a subject's data and effects, at importance points that follow the parameters.

The effects are shift + C x, with x standard normal in the population. A Gaussian "site" stands in for the subject's
likelihood. With that normal it gives the points' mean and scale, whatever the population's parameters are.

Effects are deviations from the population's mean, in a list of tensors (chains, points, subjects). Values by visit
are (chains, points, visits, subjects), with 1 on any axis that they do not vary along.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.integrand import LEAST_LOG_SELECTION
from jvtorch.integrals.points.lattice import scores
from jvtorch.integrals.points.model import Padded, PointCoefficients, PointsKind
from jvtorch.markers.residuals import carried_over
from jvtorch.markers.series import PaddedRows, combine
from jvtorch.outcomes.base import Likelihood, log_sum
from jvtorch.outcomes.predictor import covariate_rows
from jvtorch.parameters.algebra import ShiftedSystem, dot, total

type Effects = list[Tensor]
FARTHEST_LOG_VARIANCE = 25.0  # in working units: a point further out has no weight, and must not overflow


class Sites(NamedTuple):
    """log likelihood = pull' e - e' precision e / 2, roughly, for effects e less `PointIntegrand.origin`."""

    precision: Tensor  # (d, d, subjects)
    pull: Tensor  # (d, subjects)

    def select(self, index: Tensor) -> Sites:
        """Some of the subjects."""
        return Sites(self.precision[..., index], self.pull[..., index])


class PointIntegrand:
    """For a chunk of subjects and a batch of chains."""

    def __init__(self, kind: PointsKind, coefficients: PointCoefficients, subjects: Padded) -> None:
        self.kind, self.coefficients, self.common, self.terms = kind, coefficients, subjects.common, subjects.terms
        assert isinstance(subjects.common.series, PaddedRows)
        self.subjects, self.rows, self.dtype = subjects, subjects.common.series, subjects.common.visits.dtype
        self.own = coefficients.noise.to(self.dtype).T[:, :, None, None, None]
        self.residual = combine(coefficients.reached, self.rows.fixed)[:, None]
        self.extent = self.widening = None
        if coefficients.slopes is not None and self.terms.bend is not None and self.terms.extent is not None:
            self.residual = self.residual + combine(coefficients.slopes - 1, self.terms.bend)[:, None]
            self.extent = combine(coefficients.slopes, self.terms.extent)[:, None] + (1 - self.rows.mask)
        if coefficients.between is not None and self.terms.between is not None:
            self.widening = (combine(coefficients.between, self.terms.between)[:, None] / 2).exp()
        self.mu = coefficients.log_variance[:, :1, None].to(self.dtype)
        self.log_variance = self.mu[..., None]
        if self.rows.variance is not None:
            self.log_variance = (
                self.log_variance + combine(coefficients.log_variance[:, 1:], self.rows.variance)[:, None]
            )
        shift, zero = self.common.traits.shift(coefficients.shift), torch.zeros_like(self.mu)
        self.shift = [zero] * kind.layout.varying if shift is None else [*shift[: kind.layout.varying, :, None]]
        self.factor = self._factor()

    def _factor(self) -> list[list[Tensor]]:
        """The rows of C, up to the diagonal."""
        factor, traits, size = self.coefficients.factor, self.common.traits, self.kind.layout.varying
        if traits.doubt is None:
            return [
                [factor[:, row, column, None, None].to(self.dtype) for column in range(row + 1)] for row in range(size)
            ]
        covariance = traits.covariance((factor[:, :, None] * factor[:, None]).sum(3), self.coefficients.shift)[
            :, :, :, None
        ]
        system = ShiftedSystem(
            [covariance[row, : row + 1].unbind() for row in range(size)], 1e-12 + 0 * covariance[0, 0]
        )
        sds = [pivot.rsqrt() for pivot in system.inverse_pivots]
        return [
            [(each * sd).to(self.dtype) for each, sd in zip([*row, torch.ones_like(sds[0])], sds, strict=False)]
            for row in system.lower
        ]

    def origin(self) -> Effects:
        """Roughly where the subject's own visits put its effects. Sites are taken from here, so they move with it."""
        layout, projection = self.kind.layout, self.subjects.variance_projection
        residual = self.residual if self.widening is None else self.residual / self.widening
        origin = [(row * residual).sum(2) for row in self.subjects.projection]
        if layout.random_variance and projection is not None:
            origin += [-(row * self.log_variance).sum(2) for row in projection]
        elif layout.random_variance:
            origin += [-self.mu, *[torch.zeros_like(self.mu)] * layout.slopes]
        if layout.inertia and self.coefficients.residual is not None:
            origin.append(-self.coefficients.residual[:, :, None].to(self.dtype))
        return origin

    def effects(self, standard: Effects) -> Effects:
        """All the effects, at values of x."""
        varying = [shift + dot(row, standard[: len(row)]) for shift, row in zip(self.shift, self.factor, strict=True)]
        return varying + [torch.zeros_like(self.mu)] * (not self.kind.layout.random_variance)

    def place(self, sites: Sites, points: Tensor, shifts: Tensor) -> tuple[Effects, Tensor]:
        """The effects at each point, and its log weight before the data: the population's density over its own."""
        size, (standard, log_volume) = len(self.shift), scores(points, shifts)
        precision = [row.unbind() for row in sites.precision]
        away = [origin - shift for origin, shift in zip(self.origin(), self.shift, strict=True)]
        pull = [own + dot(row, away) for own, row in zip(sites.pull, precision, strict=True)]
        columns = [[row[index] for row in self.factor[index:]] for index in range(size)]
        spread = [[dot(row[index:], column) for row in precision] for index, column in enumerate(columns)]
        gram = [[dot(spread[row][index:], columns[index]) for index in range(row + 1)] for row in range(size)]
        system = ShiftedSystem(gram, one := torch.ones_like(self.mu))
        swept = system.sweep([dot(column, pull[index:]) for index, column in enumerate(columns)])
        pivots = system.inverse_pivots
        x = system.solve([each + z * pivot.rsqrt() for each, z, pivot in zip(swept, standard, pivots, strict=True)])
        return self.effects(x), log_volume + 0.5 * (system.log_shrinkage(one) - dot(x, x))

    def visit_scores(self, effects: Effects, floor: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments of `MarkerDistribution.log_visits`: independent scores, their log gain, and any reach."""
        layout, by_visit = self.kind.layout, [each[:, :, None] for each in effects]
        own = dot(self.rows.random.unbind(), by_visit[layout.coefficients])
        log_variance = self.log_variance + by_visit[layout.log_variance]
        if self.terms.own_variance is not None:
            log_variance = log_variance + dot(self.terms.own_variance.unbind(), by_visit[layout.variance_slopes])
        floor = self.common.floor if floor is None else floor
        floor = floor if self.extent is None or self.kind.has_intervals else floor * self.extent.square()
        # The root of the summed squares is a smooth maximum.
        squared = (2 * log_variance.clamp(-FARTHEST_LOG_VARIANCE, FARTHEST_LOG_VARIANCE)).exp() + floor.square()
        log_gain, gain = -0.25 * squared.log(), squared.sqrt().rsqrt()
        score = (self.residual - (own if self.widening is None else own * self.widening)) * gain
        reach = self.extent * gain if self.extent is not None and self.kind.has_intervals else None
        return *self._independent(score, log_gain, by_visit), reach

    def _independent(self, score: Tensor, log_gain: Tensor, effects: Effects) -> tuple[Tensor, Tensor]:
        layout, residual, gaps = self.kind.layout, self.coefficients.residual, self.rows.gaps
        if residual is not None and gaps is not None:
            effect = residual.to(self.dtype)[:, :, None, None]
            effect = effect + effects[layout.further["inertia"]] if layout.inertia else effect
            carried = carried_over(effect, layout.inertia, gaps) * (gaps > 0)
            left = (1 - carried.square()).clamp(min=torch.finfo(self.dtype).eps)
            earlier = torch.cat([torch.zeros_like(score[:, :, :1]), score[:, :, :-1]], 2)
            return (score - carried * earlier) * left.rsqrt(), log_gain - 0.5 * left.log()
        if residual is not None and self.rows.patterns is not None:
            inverse = self.rows.patterns.whitening(residual, self.dtype)
            own = inverse.diagonal(dim1=2, dim2=3).mT[:, None].log()
            return (inverse @ score.permute(0, 3, 2, 1)).permute(0, 3, 2, 1), log_gain + own
        return score, log_gain

    def log_marker(self, effects: Effects, floor: Tensor | None = None) -> Tensor:
        """log p(y | effects), less `log_constant`."""
        score, log_gain, reach = self.visit_scores(effects, floor)
        return (self.kind.noise.log_visits(score, log_gain, self.own, self.terms.side, reach) * self.rows.mask).sum(2)

    def log_constant(self) -> Tensor | float:
        """The part of log p(y | effects) that is free of them, in the user's units: (chains, subjects), in float64."""
        if self.kind.has_intervals:
            return 0.0
        is_exact = self.rows.mask if self.terms.side is None else self.rows.mask * (self.terms.side == 0)
        constant = is_exact.sum(0).double() * (self.coefficients.noise[:, :1] - self.kind.log_squared_unit / 2)
        return constant if self.extent is None else constant + (is_exact * self.extent[:, 0].log()).sum(1)

    def linear(self, effects: Effects) -> Tensor:
        """g in working units. Several linear predictors are stacked in front."""
        kind, coefficients, traits = self.kind, self.coefficients, self.common.traits
        assert kind.curves is not None
        assert coefficients.outcome is not None
        b, values = effects[kind.layout.coefficients], {}
        if kind.curves.own_level:
            own, weights = traits.own_level(coefficients.reached), traits.own_weights(coefficients.between)
            own = own[:, None] if isinstance(own, Tensor) else torch.zeros_like(self.mu)
            b = [*b, own if weights is None else own + dot(weights[:, :, None].unbind(), b)]
        if kind.directions is not None and coefficients.bent is not None:
            centres = coefficients.bent.T.to(self.dtype)[..., None, None]
            for name, centre, direction in zip(kind.curves.bent, centres, kind.directions.to(self.dtype), strict=True):
                own_part = b[kind.layout.terms :] * (name == "level")
                values[name] = total([centre, dot(direction.unbind(), b[: kind.layout.terms]), *own_part])
        if coefficients.centre is not None:
            rows = zip(coefficients.centre.T.to(self.dtype)[..., None, None], kind.basis.to(self.dtype), strict=True)
            values |= kind.layout.further_named([centre + dot(row.unbind(), effects) for centre, row in rows])
        u = self.mu + effects[kind.layout.log_variance]
        u = u.clamp(-FARTHEST_LOG_VARIANCE, FARTHEST_LOG_VARIANCE) + kind.log_squared_unit.to(self.dtype)
        by_covariate = covariate_rows(coefficients.outcome, self.common.covariates)
        lines = kind.curves.lines(kind.curves(u, u.exp(), values), by_covariate, kind.layout.terms)
        linear = [offset if slopes is None else offset + dot(slopes.unbind(), b) for offset, slopes in lines]
        return linear[0] if len(linear) == 1 else torch.stack(linear)

    def likelihood_of(self, observed: Tensor) -> Likelihood:
        """The likelihood of any outcomes, as `Family.observe` gives them."""
        assert self.kind.likelihood is not None
        return self.kind.likelihood(observed.to(self.dtype), self.coefficients.ancillary, None)

    def log_outcome(self, effects: Effects, at_entry: bool = False) -> tuple[Tensor | float, Tensor | float]:
        """log p(w | effects), or the log chance of reaching one's entry: the part that varies, and the constant."""
        if self.kind.likelihood is None:
            return 0.0, 0.0
        observed, counts = self.kind.likelihood.at_entry(self.common.outcome) if at_entry else (self.common.outcome, 1)
        likelihood, counts = self.likelihood_of(observed), counts * self.common.has_outcome
        constant = 0.0 if likelihood.constant is None else counts * likelihood.constant
        return counts * likelihood.log_density(self.linear(effects)), constant

    def log_selection(self) -> Tensor | float:
        """The log probability (chains, subjects) that a member of the population reaches each subject's entry."""
        if self.kind.entry is None:
            return 0.0
        x, log_volume = scores(self.kind.entry, self.subjects.shifts)
        log_weights, (varying, constant) = log_volume - 0.5 * dot(x, x), self.log_outcome(self.effects(x), True)
        log_chance = log_sum(log_weights + varying, -2) - log_sum(log_weights, -2)
        return (log_chance.double() + constant).clamp(min=LEAST_LOG_SELECTION)

    def log_total(self, sites: Sites, points: Tensor, shifts: Tensor) -> Tensor:
        """The log of the sum over the points, which estimates their number times the likelihood: (chains, subjects)."""
        effects, log_weights = self.place(sites, points, shifts)
        varying, constant = self.log_outcome(effects)
        value = log_sum(log_weights + self.log_marker(effects) + varying, 1).double()
        return value + (constant + self.log_constant() - self.log_selection())
