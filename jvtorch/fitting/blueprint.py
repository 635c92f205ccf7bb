"""A model made concrete by its first data: names, working units, knots and priors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.density.pyro_models import PaddedCohort
from jvtorch.effects.traits import Traits
from jvtorch.fitting.covariance_design import grid_slots, visit_gaps
from jvtorch.fitting.effect_means import subject_traits
from jvtorch.formulas.latent import build_predictor, latent_values
from jvtorch.formulas.terms import variables
from jvtorch.integrals.structure import Structure
from jvtorch.joint.parametrisation import Parametrisation, Population
from jvtorch.joint.prior import Prior
from jvtorch.joint.prior_choices import build_prior, covariance_choices, parse_priors
from jvtorch.joint.prior_draws import draw_prior
from jvtorch.markers.reduction import reduce_visits
from jvtorch.markers.series import Rows, Subjects, pad
from jvtorch.outcomes.predictor import Predictor
from jvtorch.values.columns import label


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
    rounding: float  # the marker's rounding step
    heavily_tied: bool  # whether so many visits share one value that even the shortest series need a floor
    exact_floor: float | None  # the mean square granted to a subject whose marker is fitted exactly, in working units
    covariate_scaling: Tensor  # (2, observed columns): their means and SDs
    knots: dict[str, list[float]]
    weakly_identified: bool = False  # whether only the spread of the subjects' variances tells b from the residuals

    @property
    def coefficient_names(self) -> list[str]:
        """b0, b1, ... Without a random intercept there is no b0."""
        random = self.encoding.random
        return [f"b{index + (() not in random.terms)}" for index in range(len(random.names))]

    @property
    def effect_names(self) -> list[str]:
        """The subject effects that vary."""
        return self.coefficient_names + ["log_variance"] * self.maps.random_variance

    @property
    def coefficient_weights(self) -> dict[str, Tensor]:
        """b0, b1, ... and level, each as weights (q + 1,) on (b, level)."""
        names = self.coefficient_names
        return dict(zip([*names, "level"], torch.eye(len(names) + 1).double(), strict=True)) if names else {}

    def named_effects(self, latents: Tensor) -> dict[str, Tensor]:
        """The value of every latent name that varies by subject, from (b, level, u) on the last axis."""
        values = latent_values(latents, self.coefficient_weights)
        return {
            name: each for name, each in values.items() if self.maps.random_variance or name in self.coefficient_weights
        }

    def without_outcome(self) -> Blueprint:
        """A draft's marker model alone."""
        return replace(self, encoding=replace(self.encoding, covariates=None, outcome=None))

    def outcome_terms(self) -> tuple[Predictor | None, list[str]]:
        """The outcome's predictor and the names of its columns."""
        design, model = self.encoding.covariates, self.encoding.model
        if design is None:
            return None, []
        centre, spread = self.covariate_scaling
        mixing = torch.cat([centre[:, None], spread.diag()[:, spread > 0]], 1)
        own_level = self.encoding.average_visit is not None
        return build_predictor(model.outcome_terms, design, mixing, self.coefficient_weights, self.knots, own_level)

    @property
    def outcome_names(self) -> list[str]:
        """The outcome's coefficients, less a hidden intercept."""
        family = self.maps.family
        groups = (
            [f"outcome[{level}]" for level in self.encoding.outcome_levels[1:]]
            if family.predictors > 1
            else ["outcome"]
        )
        return [f"{group}[{name}]" for group in groups for name in self.outcome_terms()[1][family.hides_intercept :]]

    @property
    def names(self) -> list[str]:
        """The parameters, in the order of `Parametrisation.report`."""
        effects, residuals = self.effect_names, self.maps.residuals
        covariates = self.encoding.effect_covariates.names if self.encoding.effect_covariates else []
        return [
            *(f"mean[{name}]" for name in self.encoding.fixed.names),
            *(f"log_variance[{name}]" for name in self.encoding.variance.names),
            *(f"effect_mean[{effects[effect]}][{covariates[column]}]" for effect, column in self.maps.shifts.pairs),
            *(f"random_sd[{name}]" for name in effects),
            *(f"random_corr[{first},{second}]" for first, second in combinations(effects[: self.maps.correlated], 2)),
            *residuals.names([label(float(f"{time:.12g}")) for time in residuals.grid]),
            *self.outcome_names,
            *self.maps.family.own_names(self.encoding.outcome_levels),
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
        position = self.flat_mean.new_zeros(sum(self.maps.sizes))
        blocks = self.maps.split(position)
        blocks.log_variance[0], blocks.log_sd[:] = -1.0, -0.7
        return position

    def standard_covariates(self, covariates: Tensor) -> Tensor:
        """`Cohort.covariates` as ones and the standardised columns that vary, (subjects, k); zero where unknown."""
        centre, spread = self.covariate_scaling
        standard = ((covariates - centre) / spread)[:, spread > 0].nan_to_num(0)
        return torch.cat([standard.new_ones(len(standard), 1), standard], 1)

    def traits(self, cohort: Cohort) -> Traits:
        """What a cohort's covariates say of its subjects' effects."""
        return subject_traits(self.encoding, cohort, self.maps)

    def _working(self, random: Tensor, fixed: Tensor, marker: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps, unit = self.maps, (self.maps.log_variance_origin / 2).exp()
        designs = random @ maps.effect_basis[:-1, :-1] / unit, fixed @ maps.mean_basis / unit
        return *designs, (marker - fixed @ maps.mean_origin) / unit

    def reduce(self, cohort: Cohort) -> Reduced:
        """Any cohort in this blueprint's working units."""
        maps, step = self.maps, self.rounding / float((self.maps.log_variance_origin / 2).exp())
        random, fixed, marker = self._working(cohort.random, cohort.fixed, cohort.marker)
        reduction = reduce_visits(random, fixed, marker, cohort.counts, step, self.exact_floor)
        structure = Structure(maps, reduction.within_basis, None)
        traits = self.traits(cohort)
        if "level" not in variables(self.encoding.model.outcome_terms):  # fewer kinds of kernel to compile
            traits = traits._replace(level_fixed=None, level_random=None)
        subjects = reduction.subjects._replace(traits=traits)
        if self.heavily_tied:
            subjects = subjects._replace(floor=subjects.floor.clamp(min=step**2 / 12) * (cohort.counts > 0))
        if not maps.random_variance:  # one subject cannot pull a shared variance to zero
            subjects = subjects._replace(floor=0 * subjects.floor)
        if maps.residuals.size or len(maps.variance_basis) > 1:
            structure = structure._replace(within_basis=None)
            subjects = subjects._replace(series=self._rows(cohort, random, torch.cat([fixed, marker[:, None]], 1)))
        floored = reduction.floored * maps.random_variance
        return self.with_outcome(Reduced(structure, subjects, floored, reduction.exact_floor), cohort)

    def _rows(self, cohort: Cohort, random: Tensor, fixed: Tensor) -> Rows:
        residuals, time = self.maps.residuals, str(self.encoding.model.time)
        variance = (cohort.variance @ self.maps.variance_basis)[:, 1:] if cohort.variance.shape[1] > 1 else None
        gaps = visit_gaps(cohort, time) / residuals.gap if residuals.size else None
        slots = grid_slots(residuals, cohort.tables.visits[time]) if residuals.grid else None
        starts = cohort.counts.cumsum(0) - cohort.counts
        return Rows(random, fixed, variance, gaps if slots is None else None, slots, starts, cohort.counts)

    def with_outcome(self, reduced: Reduced, cohort: Cohort) -> Reduced:
        """Add the cohort's outcomes and covariates to its reduced visits."""
        predictor = self.outcome_terms()[0]
        if predictor is None:
            return reduced
        subjects = reduced.subjects._replace(
            outcome=self.maps.family.observe(*harmless_outcomes(cohort)),
            has_outcome=cohort.outcome.isfinite().double(),
            covariates=self.standard_covariates(cohort.covariates).T.contiguous(),
        )
        structure = Structure(self.maps, reduced.structure.within_basis, predictor)
        return reduced._replace(structure=structure, subjects=subjects)

    def padded(self, cohort: Cohort, blocks: Iterable[Tensor]) -> Iterator[PaddedCohort]:
        """Blocks of a cohort's subjects, as the full Pyro model takes them."""
        starts, time = cohort.counts.cumsum(0) - cohort.counts, 0 * cohort.marker
        if self.maps.residuals.size:
            time = torch.tensor(cohort.tables.visits[self.encoding.model.time].to_numpy())
        traits, (outcome, exposure) = self.traits(cohort), harmless_outcomes(cohort)
        for block in blocks:
            (fixed, mask), (random, _), (variance, _), (when, _), (marker, _) = (
                pad(rows, starts[block], cohort.counts[block])
                for rows in (cohort.fixed, cohort.random, cohort.variance, time, cohort.marker)
            )
            covariates, known = self.standard_covariates(cohort.covariates[block]), cohort.outcome[block].isfinite()
            own = covariates, traits.select(block), exposure[block], known
            yield PaddedCohort(mask, fixed, random, variance, when, *own, marker, outcome[block])


def harmless_outcomes(cohort: Cohort) -> tuple[Tensor, Tensor]:
    """The outcomes and exposures, with values that every family can take where they are unknown."""
    stand_in = torch.arange(cohort.exposure.shape[1], dtype=torch.float64)
    return cohort.outcome.nan_to_num(0), cohort.exposure.where(
        cohort.exposure.isfinite().all(1, keepdim=True), stand_in
    )
