"""The outcomes' densities given the subjects' effects. Shapes are as in `markers`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jvtorch.integrals.points.markers import Effects, MarkerIntegrand
from jvtorch.integrals.points.model import OutcomeWeights, PointsKind
from jvtorch.integrals.points.subjects import LOG_NOTHING, Padded, Stretch
from jvtorch.markers.series import combine
from jvtorch.outcomes.base import Likelihood
from jvtorch.outcomes.predictor import covariate_rows
from jvtorch.outcomes.survival.causes import FollowUp
from jvtorch.parameters.algebra import dot, total

MOST_LOG_HAZARD = 30.0  # a point with more has no weight, and must not overflow
LEAST_HAZARD = 1e-30


class OutcomeIntegrand:
    """At some points."""

    def __init__(
        self,
        kind: PointsKind,
        weights: Sequence[OutcomeWeights],
        subjects: Padded,
        markers: Sequence[MarkerIntegrand],
        effects: Effects,
    ) -> None:
        self.kind, self.weights, self.subjects = kind, weights, subjects
        self.markers = [(marker, marker.own(effects)) for marker in markers]
        owners = [(marker, place, own) for marker, own in self.markers for place in range(len(own) + 1)]
        self.steady = len(owners)  # the courses come after so many latents
        read = {latent.place for each in kind.outcomes for _, latent in each.read if latent.place < self.steady}
        self.latents = {place: owners[place][0].latent(*owners[place][1:]) for place in sorted(read)}

    def _lines(self, index: int, latents: dict[int, Tensor], rows: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        kind, terms = self.kind.outcomes[index], self.kind.markers[0].layout.terms
        factors = kind.curves.at({name: latent(latents[latent.place]) for name, latent in kind.read})
        return kind.curves.lines(factors, rows, terms)

    def linear(self, index: int) -> Tensor:
        """g in working units, of an outcome that does not move. Several linear predictors are stacked in front."""
        marker, own = self.markers[0]
        b = own[marker.kind.layout.coefficients]
        if self.kind.outcomes[index].curves.own_level:
            b.append(marker.own_level(own))
        rows = covariate_rows(self.weights[index].rows, self.subjects.outcomes[index].covariates)
        lines = self._lines(index, self.latents, rows)
        linear = [offset if slopes is None else offset + dot(slopes.unbind(), b) for offset, slopes in lines]
        return linear[0] if len(linear) == 1 else torch.stack(linear)

    def likelihood_of(self, index: int, observed: Tensor) -> Likelihood:
        """That of any values of such an outcome, as `Family.observe` gives them."""
        likelihood = self.kind.outcomes[index].likelihood
        assert likelihood is not None
        return likelihood(observed.to(self.subjects.shifts.dtype), self.weights[index].ancillary, None)

    def log_masses(self, group: Sequence[int], stretch: Stretch) -> list[Tensor]:
        """Each cause's hazard times the nodes' weights."""
        latents, found = {place: each[:, :, None] for place, each in self.latents.items()}, []
        for place, (course, rows) in enumerate(zip(self.kind.courses, stretch.courses, strict=True), self.steady):
            marker, own = self.markers[course.marker]
            latents[place] = marker.course(rows, course.function == "sd", own)
        for index, (covariates, integrals, splines) in zip(group, stretch.hazards, strict=True):
            weights, baseline = self.weights[index]
            assert baseline is not None
            covariates = self.subjects.outcomes[index].covariates[:, None] if covariates is None else covariates
            ((linear, _),) = self._lines(index, latents, covariate_rows(weights, covariates))
            log_baseline = combine(baseline, integrals) + combine(baseline, splines).log() + stretch.log_weight
            found.append((linear + log_baseline[:, None]).clamp(max=MOST_LOG_HAZARD))
        return found

    def _cumulative(self, group: Sequence[int], stretch: Stretch) -> Tensor:
        pairs = zip(group, self.log_masses(group, stretch), strict=True)
        return total([self.subjects.outcomes[index].known * each.exp().sum(2) for index, each in pairs])

    def _log_follow_up(self, group: Sequence[int], parts: FollowUp[Stretch], until_entry: bool) -> list[Tensor]:
        survived = [parts.before] if until_entry else [parts.before, parts.free]
        terms = [-self._cumulative(group, each) for each in survived if each]
        if until_entry:
            return terms
        if parts.end:
            is_seen = parts.end.log_weight[0] > LOG_NOTHING / 2
            for index, log_hazard in zip(group, self.log_masses(group, parts.end), strict=True):
                own = self.subjects.outcomes[index]
                terms.append(is_seen * own.known * own.observed[0] * log_hazard[:, :, 0])
        if parts.unseen:
            log_chance = (-(-LEAST_HAZARD - self._cumulative(group, parts.unseen)).expm1()).log()
            terms.append((parts.unseen.log_weight[0] > LOG_NOTHING / 2) * log_chance)
        return terms

    def log_density(self, until_entry: bool) -> tuple[Tensor, Tensor]:
        """log p(w | effects), or the log chance of reaching one's entry: the part that varies, and the constant."""
        varying, constant = [], []
        for group, parts in zip(self.kind.competing, self.subjects.follow_ups, strict=False):
            varying += self._log_follow_up(group, parts, until_entry)
        for index, (kind, own) in enumerate(zip(self.kind.outcomes, self.subjects.outcomes, strict=False)):
            if kind.likelihood is not None and (kind.truncated or not until_entry):
                observed, counts = kind.likelihood.at_entry(own.observed) if until_entry else (own.observed, 1)
                likelihood, counts = self.likelihood_of(index, observed), counts * own.known
                varying.append(counts * likelihood.log_density(self.linear(index)))
                constant += [] if likelihood.constant is None else [counts * likelihood.constant]
        return total(varying), total(constant)

    def incidences(self, group: Sequence[int], parts: FollowUp[Stretch]) -> list[Tensor]:
        """Each cause's chance of coming first after entry. A node's events are shared out by its hazards."""
        if parts.free is None:
            return [torch.zeros(())] * len(group)
        masses = [each.exp() for each in self.log_masses(group, parts.free)]
        whole = total(masses) + LEAST_HAZARD
        before = torch.nn.functional.pad(whole[:, :, :-1].cumsum(2), (0, 0, 1, 0))
        per_mass = (-before).exp() * -(-whole).expm1() / whole
        return [(per_mass * each).sum(2) for each in masses]
