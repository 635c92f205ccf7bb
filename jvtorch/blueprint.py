"""A model made concrete by its first data: names, working units, knots and priors."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.latent import build_predictor
from jvtorch.density.integral import Structure
from jvtorch.density.parameters import Parametrisation, Population
from jvtorch.density.predictor import Predictor
from jvtorch.density.prior import Prior
from jvtorch.density.prior_choices import build_prior, covariance_choices, parse_priors
from jvtorch.density.prior_draws import draw_prior
from jvtorch.density.pyro_models import PaddedCohort
from jvtorch.density.reduction import Subjects, pad, reduce_visits


class Reduced(NamedTuple):
    """A cohort in the form that the integral takes."""

    structure: Structure
    subjects: Subjects
    floored: int
    exact_floor: float


@dataclass(frozen=True)
class Blueprint:
    """All that is frozen before sampling. It holds nothing of any one subject."""

    encoding: Encoding
    maps: Parametrisation
    flat_mean: Tensor  # (p,): the working coefficients of a constant at the marker's average
    average_random: Tensor  # (q,): the cohort's average random design, which defines `level`
    rounding: float  # the marker's rounding step
    heavily_tied: bool  # whether so many visits share one value that even the shortest series need a floor
    exact_floor: float | None  # the mean square granted to a subject whose marker is fitted exactly, in working units
    covariate_scaling: Tensor  # (2, observed columns): their means and SDs
    knots: dict[str, list[float]]

    @property
    def effect_names(self) -> list[str]:
        """b0, b1, ... and log_variance. Without a random intercept there is no b0."""
        random = self.encoding.random
        first = 1 if random.terms[0] else 0
        return [*(f"b{first + index}" for index in range(len(random.names))), "log_variance"]

    @property
    def coefficient_weights(self) -> dict[str, Tensor]:
        """b0, b1, ... and level, each as weights (q,) on b."""
        units = torch.eye(len(self.average_random), dtype=torch.float64)
        return dict(zip(self.effect_names[:-1], units, strict=True)) | {"level": self.average_random}

    def without_outcome(self) -> "Blueprint":
        """A draft's marker model alone."""
        return replace(self, encoding=replace(self.encoding, covariates=None))

    def outcome_terms(self) -> tuple[Predictor | None, list[str]]:
        """The outcome's predictor and the names of its columns."""
        design, model = self.encoding.covariates, self.encoding.model
        if design is None:
            return None, []
        centre, spread = self.covariate_scaling
        mixing = torch.cat([centre[:, None], spread.diag()[:, spread > 0]], 1)
        return build_predictor(model.family, model.outcome_terms, design, mixing, self.coefficient_weights, self.knots)

    @property
    def names(self) -> list[str]:
        """The parameters, in the order of `Parametrisation.report`."""
        effects = self.effect_names
        return [
            *(f"mean[{name}]" for name in self.encoding.fixed.names),
            "log_variance[Intercept]",
            *(f"random_sd[{name}]" for name in effects),
            *(f"random_corr[{first},{second}]" for first, second in combinations(effects[: self.maps.correlated], 2)),
            *(f"outcome[{name}]" for name in self.outcome_terms()[1]),
        ]

    def prior(self) -> Prior:
        """The user's priors, and the defaults for the rest."""
        return build_prior(parse_priors(self.encoding.model.priors), self.names, self.maps, self.flat_mean)

    def draw_prior(self, count: int, random: np.random.Generator) -> Population:
        """Independent draws from the prior."""
        covariance = covariance_choices(parse_priors(self.encoding.model.priors), self.names, self.maps)
        return draw_prior(self.maps, self.prior(), covariance, count, random)

    def neutral_position(self) -> Tensor:
        """Where to start a search: the least-squares mean, middling spreads, and no effects on the outcome."""
        blocks = zip(self.maps.sizes, (0.0, -1.0, -0.7, 0.0, 0.0), strict=True)
        return torch.cat([self.flat_mean.new_full([size], value) for size, value in blocks])

    def standard_covariates(self, covariates: Tensor) -> Tensor:
        """`Cohort.covariates` as ones and the standardised columns that vary, (subjects, k); zero where unknown."""
        centre, spread = self.covariate_scaling
        standard = ((covariates - centre) / spread)[:, spread > 0].nan_to_num(0)
        return torch.cat([standard.new_ones(len(standard), 1), standard], 1)

    def reduce(self, cohort: Cohort) -> Reduced:
        """Any cohort in this blueprint's working units."""
        maps, unit = self.maps, float((self.maps.log_variance_origin / 2).exp())
        reduction = reduce_visits(
            cohort.random @ maps.effect_basis[:-1, :-1] / unit,
            cohort.fixed @ maps.mean_basis / unit,
            (cohort.marker - cohort.fixed @ maps.mean_origin) / unit,
            cohort.counts,
            self.rounding / unit,
            self.exact_floor,
        )
        structure, subjects = Structure(maps, reduction.within_basis, None), reduction.subjects
        if self.heavily_tied:
            subjects = subjects._replace(
                floor=subjects.floor.clamp(min=(self.rounding / unit) ** 2 / 12) * (cohort.counts > 0)
            )
        return self.with_outcome(Reduced(structure, subjects, reduction.floored, reduction.exact_floor), cohort)

    def with_outcome(self, reduced: Reduced, cohort: Cohort) -> Reduced:
        """Add the cohort's outcomes and covariates to its reduced visits."""
        subjects = reduced.subjects._replace(
            outcome=cohort.outcome.nan_to_num(0),
            has_outcome=cohort.outcome.isfinite().double(),
            covariates=self.standard_covariates(cohort.covariates).T.contiguous(),
        )
        structure = Structure(self.maps, reduced.structure.within_basis, self.outcome_terms()[0])
        return reduced._replace(structure=structure, subjects=subjects)

    def padded(self, cohort: Cohort, subjects: Tensor) -> PaddedCohort:
        """Some of a cohort's subjects, as the full Pyro model takes them."""
        starts = cohort.counts.cumsum(0) - cohort.counts
        (fixed, mask), (random, _), (marker, _) = (
            pad(rows, starts[subjects], cohort.counts[subjects])
            for rows in (cohort.fixed, cohort.random, cohort.marker)
        )
        outcome, covariates = cohort.outcome[subjects], self.standard_covariates(cohort.covariates[subjects])
        return PaddedCohort(mask, fixed, random, covariates, outcome.isfinite(), marker, outcome.nan_to_num(0))
