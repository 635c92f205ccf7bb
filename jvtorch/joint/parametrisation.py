"""From the unconstrained position that samplers move to the population's parameters.

Inside, the marker is a standardised residual and the designs are orthonormal ("working" units). The subject
effects are b, then u. Without a random variance u keeps its place, with an SD of 1 that nothing uses.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from jvtorch.effects.traits import Shifts, Traits
from jvtorch.markers.residuals import Residuals
from jvtorch.outcomes.table import Family
from jvtorch.parameters.correlations import cholesky_factor, from_pairs, to_pairs, triangular_factor


class Blocks[Block](NamedTuple):
    """A position's blocks in order, or their lengths."""

    mean: Block
    log_variance: Block  # its mean at the cohort's average covariates, then its slopes
    shift: Block  # of the subject effects' means, by covariates
    log_sd: Block  # of the subject effects
    partial: Block  # their partial correlations, through atanh
    residual: Block
    ancillary: Block
    outcome: Block


class Population(NamedTuple):
    """Population parameters in working units, for a batch of chains."""

    mean: Tensor  # (chains, p)
    log_variance: Tensor  # (chains, 1 + s)
    shift: Tensor  # (chains, f): see `Shifts`
    scale_tril: Tensor  # (chains, q + 1, q + 1): the Cholesky factor of the effects' covariance
    residual: Tensor  # (chains, ...): see `Residuals`
    ancillary: Tensor  # (chains, a): see `Family`
    outcome: Tensor  # (chains, columns): for each linear predictor in turn

    @property
    def covariance(self) -> Tensor:
        """The covariance of (b, u), (chains, q + 1, q + 1)."""
        return self.scale_tril @ self.scale_tril.mT

    @property
    def reached(self) -> Tensor:
        """The weights (chains, p + 1) that turn a fixed design and the marker into residuals."""
        return pad(-self.mean, (0, 1), value=1)

    def select(self, chains: slice) -> Population:
        """Some of the batch."""
        return Population(*(field[chains] for field in self))


class Recentring(NamedTuple):
    """Ties the outcome's intercept to the population mean of b and of level, whatever value that takes.

    With an uncentred covariate in the marker formula, b0's mean is a far extrapolation. An outcome intercept
    taken at any fixed b0 would then swing with it, and a prior on that intercept would depend on the origin.
    """

    weights: Tensor  # (p, m): the mean of m of those, less the pilot's, is mean @ weights + offset
    offset: Tensor  # (m,)
    shear: Tensor  # (columns, m columns): what a unit shift in each adds to the coefficients of the terms without b

    def __call__(self, mean: Tensor, outcome: Tensor) -> Tensor:
        """Centred less plain coefficients, (chains, columns). Either kind may be given, since they differ only
        in terms that play no part here."""
        shift = torch.addmm(self.offset, mean, self.weights)
        return (shift[:, None] @ (outcome @ self.shear).unflatten(1, (len(self.offset), -1))).squeeze(1)


class Parametrisation(NamedTuple):
    """The maps from a position to working units, and from those to the user's."""

    correlate: str
    random_variance: bool
    residuals: Residuals
    mean_basis: Tensor  # (p, p): the user's coefficients are mean_origin + mean_basis @ mean
    mean_origin: Tensor  # (p,)
    twins: Tensor  # (q, p): picks each random term's population mean out of the user's coefficients
    effect_basis: Tensor  # (q + 1, q + 1): takes deviations of (b, u) to the user's units
    log_variance_origin: Tensor  # (): twice the log of the marker's working unit
    variance_basis: Tensor  # (1 + s, 1 + s): as `mean_basis`, for the log variance
    outcome_basis: Tensor  # (columns, columns): to the coefficients of the user's design in the family's working g
    outcome_blur: Tensor  # (columns, columns): see `_stretch`
    outcome_is_latent: Tensor  # (columns,): 1 for a column that involves subject effects
    outcome_origin: Tensor  # (columns,): the family's origin at the intercept, and zeros
    shifts: Shifts
    level_fixed: Tensor  # (p,): the average subject's fixed design, averaged over the cohort's visits
    level_random: Tensor  # (q,): the same of the random design
    own_random: tuple[int, ...] = ()  # the random columns whose average differs between subjects
    family: Family = Family()
    recentring: Recentring | None = None
    recentred: tuple[int, ...] = ()  # the user's outcome coefficients that it changes

    @property
    def effects(self) -> int:
        """q + 1."""
        return len(self.effect_basis)

    @property
    def varying(self) -> int:
        """How many of the leading subject effects vary: all, or all but u."""
        return self.effects - (not self.random_variance)

    @property
    def correlated(self) -> int:
        """How many of the leading subject effects are correlated."""
        return {"all": self.varying, "coefficients": self.effects - 1, "none": 0}[self.correlate]

    @property
    def sizes(self) -> Blocks[int]:
        """The lengths of a position's blocks."""
        pairs = self.correlated * (self.correlated - 1) // 2
        means = len(self.mean_origin), len(self.variance_basis), len(self.shifts.pairs)
        rest = self.residuals.size, self.family.ancillaries, len(self.outcome_basis)
        return Blocks(*means, self.varying, pairs, *rest)

    def split(self, position: Tensor) -> Blocks[Tensor]:
        """Views of the blocks of positions (..., dimension)."""
        return Blocks(*position.split(list(self.sizes), -1))

    def constrain(self, position: Tensor) -> tuple[Population, Tensor]:
        """The population at positions (chains, dimension), and the log Jacobian (chains,) up to a constant.

        The Jacobian is that of the effects' covariance matrix and the outcome's working coefficients.
        """
        mean, log_variance, shift, log_sd, partial, residual, ancillary, free = self.split(position)
        if self.shifts.pairs:  # the position's terms are orthogonal to the shifts', which keeps the posterior round
            by_mean, by_variance = (shift @ self.shifts.carry.T).tensor_split([mean.shape[1]], 1)
            mean, log_variance = mean - by_mean, log_variance - by_variance
        log_sd = log_sd if self.random_variance else pad(log_sd, (0, 1))
        scale_tril, log_jacobian = cholesky_factor(partial, log_sd, self.correlated)
        outcome, log_stretch = self._stretch(free, ancillary)
        if self.recentring is not None:
            outcome = outcome - self.recentring(mean, outcome)
        population = Population(mean, log_variance, shift, scale_tril, residual, ancillary, outcome)
        return population, log_jacobian + log_stretch

    def _stretch(self, free: Tensor, ancillary: Tensor) -> tuple[Tensor, Tensor | float]:
        """Put the common scale of the outcome's coefficients on a log axis.

        Uncertainty about a subject's effects blurs g, so the data fix only coefficients / sqrt(1 + r^2),
        with r^2 = coefficients' outcome_blur coefficients. Sampling asinh(r) in place of r straightens the
        ridge along which all coefficients grow together. For survival that scale is the baseline's shape.
        """
        if self.family.scales_with_ancillary:
            log_scale = ancillary.mean(1)
            return free * log_scale[:, None].exp(), free.shape[1] * log_scale
        if not self.family.precision:
            return free, 0.0
        radius = (((free @ self.outcome_blur) * free).sum(1, keepdim=True) + 1e-12).sqrt()
        cosh = radius.cosh()
        ratio = radius.tanh() / radius
        scales = cosh * ratio**self.outcome_is_latent
        return free * scales, (scales.log().sum(1, keepdim=True) - ratio.log()).squeeze(1)

    def user_mean(self, population: Population) -> Tensor:
        """The marker's fixed coefficients, (chains, p)."""
        return self.mean_origin + population.mean @ self.mean_basis.T

    @property
    def variance_origin(self) -> Tensor:
        """As `mean_origin`, for the log variance: (1 + s,)."""
        return pad(self.log_variance_origin[None], (0, len(self.variance_basis) - 1))

    def user_log_variance(self, population: Population) -> Tensor:
        """The log variance's coefficients, (chains, 1 + s)."""
        return self.variance_origin + population.log_variance @ self.variance_basis.T

    def user_centre(self, population: Population) -> Tensor:
        """The population mean of (b, u), with u at the cohort's average variance covariates: (chains, q + 1)."""
        log_variance = population.log_variance[:, :1] + self.log_variance_origin
        return torch.cat([self.user_mean(population) @ self.twins.T, log_variance], 1)

    def own_centre(self, population: Population, traits: Traits) -> Tensor:
        """The mean of (b, u) for subjects with these covariates: (chains, subjects or 1, q + 1)."""
        centre, shift = self.user_centre(population)[:, None], traits.shift(self.shifts.slopes(population.shift))
        return centre if shift is None else centre + shift.permute(1, 2, 0) @ self.effect_basis.T

    @property
    def latent_twins(self) -> Tensor:
        """As `twins`, for b and level: (q + 1, p)."""
        return torch.cat([self.twins, self.level_fixed[None]])

    @property
    def latent_basis(self) -> Tensor:
        """Takes working deviations of (b, u) to the average subject's (b, level, u): (q + 2, q + 1)."""
        basis = self.effect_basis
        return torch.cat([basis[:-1], self.level_random[None] @ basis[:-1], basis[-1:]])

    def latents(self, population: Population, effects: Tensor, traits: Traits) -> Tensor:
        """All that an outcome may read, (b, level, u), from (b, u): (chains, ..., subjects, q + 1).

        For a batch of one, the effects need no axis of chains.
        """
        mean = self.user_mean(population)
        shape = [len(mean), *[1] * (effects.dim() - 3)] if effects.dim() > 2 else []
        deviations = effects[..., :-1] - (mean @ self.twins.T).view(*shape, 1, self.effects - 1)
        weights = self.level_random
        if traits.level_random is not None:
            weights = weights + torch.linalg.solve(self.effect_basis[:-1, :-1].T, traits.level_random).T
        level = (mean @ self.level_fixed)[:, None] + traits.own_level(population.reached)
        level = level.view(*shape, -1) + (deviations * weights).sum(-1)
        effects = effects.expand(*level.shape, -1)
        return torch.cat([effects[..., :-1], level[..., None], effects[..., -1:]], -1)

    def _all_outcome(self, population: Population) -> Tensor:
        return self.outcome_origin + self.family.unit * population.outcome @ self.outcome_basis.T

    def user_outcome(self, population: Population) -> Tensor:
        """The outcome's coefficients (chains, predictors, columns), with zero for a hidden intercept."""
        hidden = int(self.family.hides_intercept)
        return pad(self._all_outcome(population)[:, hidden:], (hidden, 0)).unflatten(1, (self.family.predictors, -1))

    def user_own(self, population: Population) -> tuple[Tensor, Tensor]:
        """See `Family.report`."""
        return self.family.report(population.ancillary, self._all_outcome(population)[:, :1])

    def report(self, population: Population) -> Tensor:
        """The parameters that a summary lists, (chains, dimension). The family's own come last."""
        factor = (self.effect_basis @ population.scale_tril)[:, : self.varying]
        sd = factor.norm(dim=2)
        rows = (factor / sd[:, :, None])[:, : self.correlated]
        marker = [self.user_mean(population), self.user_log_variance(population)]
        marker += [population.shift @ self.shifts.basis.T, sd, to_pairs(rows @ rows.mT)]
        outcome = [self._all_outcome(population)[:, int(self.family.hides_intercept) :], self.user_own(population)[0]]
        return torch.cat([*marker, self.residuals.report(population.residual)[0], *outcome], 1)

    def restore(self, values: Tensor) -> Population:
        """The inverse of `report`."""
        sizes, hidden, varying = self.sizes, self.family.hides_intercept, self.varying
        mean, log_variance, shift, sd, pairs, residual, outcome, own = values.split(
            [*sizes[:-2], sizes.outcome - hidden, sizes.ancillary + hidden], 1
        )
        factor = sd[:, :, None] * torch.linalg.cholesky(from_pairs(pairs, varying, self.correlated))
        ancillary, intercept = self.family.restore(own)
        outcome = outcome if intercept is None else torch.cat([intercept, outcome], 1)
        return Population(
            _solve(self.mean_basis, mean - self.mean_origin),
            _solve(self.variance_basis, log_variance - self.variance_origin),
            _solve(self.shifts.basis, shift),
            self.embed(triangular_factor(torch.linalg.solve(self.effect_basis[:varying, :varying], factor))),
            self.residuals.restore(residual),
            ancillary,
            _solve(self.outcome_basis, (outcome - self.outcome_origin) / self.family.unit),
        )

    def embed(self, factor: Tensor) -> Tensor:
        """`Population.scale_tril`, from the factor (chains, varying, varying) of the effects that vary."""
        whole = torch.eye(self.effects, dtype=factor.dtype).repeat(len(factor), 1, 1)
        whole[:, : self.varying, : self.varying] = factor
        return whole


def _solve(basis: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve(basis, values.T).T
