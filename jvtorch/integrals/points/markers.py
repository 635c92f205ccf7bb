"""One marker's density given the subjects' effects, and the latents that outcomes read of it.

Effects are deviations from the population's mean, in a list of tensors (chains, points, subjects). Values by visit
are (chains, points, visits, subjects), with 1 on any axis that they do not vary along.
"""

import numpy as np
import torch
from torch import Tensor

from jvtorch.integrals.points.model import MarkerKind, MarkerWeights
from jvtorch.integrals.points.subjects import CourseRows, PaddedMarker
from jvtorch.markers.residuals import carried_over
from jvtorch.markers.series import combine
from jvtorch.parameters.algebra import dot

type Effects = list[Tensor]

FARTHEST_LOG_VARIANCE = 25.0  # in working units: a point further out has no weight, and must not overflow


class MarkerIntegrand:
    """For a chunk of subjects and a batch of chains. Its methods take the marker's `own` effects."""

    def __init__(self, kind: MarkerKind, coefficients: MarkerWeights, subjects: PaddedMarker) -> None:
        self.kind, self.coefficients, self.subjects = kind, coefficients, subjects
        self.rows, self.terms, self.dtype = subjects.rows, subjects.terms, subjects.visits.dtype
        self.noise = coefficients.noise.to(self.dtype).T[:, :, None, None, None]
        self.residual = combine(coefficients.reached, self.rows.fixed)[:, None]
        self.extent, self.widening = None, self._widening(self.terms.between)
        if coefficients.slopes is not None and self.terms.bend is not None and self.terms.extent is not None:
            self.residual = self.residual + combine(coefficients.slopes - 1, self.terms.bend)[:, None]
            self.extent = combine(coefficients.slopes, self.terms.extent)[:, None] + (1 - self.rows.mask)
        self.mu = coefficients.log_variance[:, :1, None].to(self.dtype)
        self.log_variance = self.mu[..., None]
        if self.rows.variance is not None:
            slopes = combine(coefficients.log_variance[:, 1:], self.rows.variance)
            self.log_variance = self.log_variance + slopes[:, None]

    def _widening(self, terms: Tensor | None) -> Tensor | None:
        between = self.coefficients.between
        return None if between is None or terms is None else (combine(between, terms)[:, None] / 2).exp()

    def own(self, effects: Effects) -> Effects:
        """All of its `EffectLayout`, from the whole model's that vary."""
        fixed = [torch.zeros_like(self.mu)] * (not self.kind.layout.random_variance)
        return [effects[place] for place in self.kind.places] + fixed

    def origin(self) -> Effects:
        """Roughly where the subject's own visits put the effects that vary."""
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

    def visit_scores(self, effects: Effects, floor: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments of `MarkerDistribution.log_visits`: independent scores, their log gain, and any reach."""
        layout, by_visit = self.kind.layout, [each[:, :, None] for each in effects]
        own = dot(self.rows.random.unbind(), by_visit[layout.coefficients])
        log_variance = self.log_variance + by_visit[layout.log_variance]
        if self.terms.own_variance is not None:
            log_variance = log_variance + dot(self.terms.own_variance.unbind(), by_visit[layout.variance_slopes])
        floor = self.subjects.floor if floor is None else floor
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
        return (self.kind.noise.log_visits(score, log_gain, self.noise, self.terms.side, reach) * self.rows.mask).sum(2)

    def log_constant(self) -> Tensor | float:
        """The part of log p(y | effects) that is free of them, in the user's units: (chains, subjects), in float64."""
        if self.kind.has_intervals:
            return 0.0
        is_exact, count = self.rows.mask, self.subjects.visits
        if self.terms.side is not None:
            count = (is_exact := is_exact * (self.terms.side == 0)).sum(0)
        constant = count.double() * (self.coefficients.noise[:, :1] - self.kind.log_squared_unit / 2)
        return constant if self.extent is None else constant + (is_exact * self.extent[:, 0].log()).sum(1)

    def own_level(self, effects: Effects) -> Tensor:
        """What a subject's covariates add to its `level`."""
        traits, b = self.subjects.traits, effects[self.kind.layout.coefficients]
        own, weights = traits.own_level(self.coefficients.reached), traits.own_weights(self.coefficients.between)
        own = own[:, None] if isinstance(own, Tensor) else torch.zeros_like(self.mu)
        return own if weights is None else own + dot(weights[:, :, None].unbind(), b)

    def latent(self, place: int, effects: Effects) -> Tensor:
        """In the user's units."""
        kind, centre = self.kind, self.coefficients.centre
        if place == kind.layout.log_variance:
            u = (self.mu + effects[place]).clamp(-FARTHEST_LOG_VARIANCE, FARTHEST_LOG_VARIANCE)
            return u + kind.log_squared_unit.to(self.dtype)
        assert centre is not None
        value = centre[:, place, None, None].to(self.dtype) + dot(kind.basis[place].to(self.dtype).unbind(), effects)
        return value + self.own_level(effects) if place == kind.layout.level else value

    def course(self, rows: CourseRows, is_variance: bool, effects: Effects) -> Tensor:
        """In the user's units, (chains, points, nodes, subjects)."""
        layout, by_node = self.kind.layout, [each[:, :, None] for each in effects]
        if is_variance:
            weights = torch.nn.functional.pad(self.coefficients.log_variance, (0, 1), value=1)
            own = by_node[layout.log_variance] + dot(rows.own.unbind(), by_node[layout.variance_slopes])
            return combine(weights, rows.fixed)[:, None] + own
        own, widening = dot(rows.own.unbind(), by_node[layout.coefficients]), self._widening(rows.between)
        return combine(self.coefficients.reached, rows.fixed)[:, None] + (own if widening is None else own * widening)

    def chi_square_tail(self, effects: Effects, random: np.random.Generator) -> Tensor:
        """P(a replicate's discrepancy exceeds the data's), in normal scores. A censored one is drawn from its range."""
        (score, _, reach), side, noise = self.visit_scores(effects), self.terms.side, self.kind.noise
        normal = noise.normal_score(score, self.noise).double()
        if side is not None:
            half = 0 * score if reach is None else reach * (side == 0)
            low, high = (
                torch.special.ndtr(noise.normal_score(score + way * half, self.noise).double()) for way in (-1, 1)
            )
            level = low.where(side >= 0, 0).lerp(high.where(side <= 0, 1), torch.from_numpy(random.random(score.shape)))
            normal = torch.special.ndtri(level.clamp(1e-15, 1 - 1e-15))
        discrepancy = (normal.square() * self.rows.mask).sum(2)
        return torch.special.gammaincc(self.subjects.visits.double().clamp(min=1) / 2, discrepancy / 2)
