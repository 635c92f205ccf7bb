"""From the unconstrained position that samplers move to the population's parameters.

Inside, the marker is a standardised residual and the designs are orthonormal ("working" units). A
position holds, in order: the mean's coefficients, the mean log variance, the log SDs of the subject
effects (b first, u last), their partial correlations through atanh, and the outcome's coefficients.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Population(NamedTuple):
    """Population parameters in working units, for a batch of chains."""

    mean: Tensor  # (chains, p)
    log_variance: Tensor  # (chains,)
    scale_tril: Tensor  # (chains, q + 1, q + 1): the Cholesky factor of the effects' covariance
    outcome: Tensor  # (chains, columns)

    @property
    def covariance(self) -> Tensor:
        """The covariance of (b, u), (chains, q + 1, q + 1)."""
        return self.scale_tril @ self.scale_tril.mT


class Recentring(NamedTuple):
    """Ties the outcome's intercept to the population mean of b, whatever value that takes.

    With an uncentred covariate in the marker formula, b0's mean is a far extrapolation. An outcome intercept
    taken at any fixed b0 would then swing with it, and a prior on that intercept would depend on the origin.
    """

    weights: Tensor  # (p, q): the mean of b, less the pilot's, is mean @ weights + offset
    offset: Tensor  # (q,)
    shear: Tensor  # (columns, q columns): what each b's unit shift adds to the coefficients of the terms without b

    def __call__(self, mean: Tensor, outcome: Tensor) -> Tensor:
        """Centred less plain coefficients, (chains, columns). Either kind may be given, since they differ only
        in terms that play no part here."""
        shift = torch.addmm(self.offset, mean, self.weights)
        return (shift[:, None] @ (outcome @ self.shear).view(len(mean), len(self.offset), -1)).squeeze(1)


class Parametrisation(NamedTuple):
    """The maps from a position to working units, and from those to the user's."""

    correlate: str
    mean_basis: Tensor  # (p, p): the user's coefficients are mean_origin + mean_basis @ mean
    mean_origin: Tensor  # (p,)
    twins: Tensor  # (q, p): picks each random term's population mean out of the user's coefficients
    effect_basis: Tensor  # (q + 1, q + 1): takes deviations of (b, u) to the user's units
    log_variance_origin: Tensor  # (): twice the log of the marker's working unit
    outcome_basis: Tensor  # (columns, columns): the user's coefficients are outcome_basis @ outcome
    outcome_blur: Tensor  # (columns, columns): see `_stretch`
    outcome_is_latent: Tensor  # (columns,): 1 for a column that involves subject effects
    recentring: Recentring | None = None
    recentred: tuple[int, ...] = ()  # the user's outcome coefficients that it changes

    @property
    def effects(self) -> int:
        """The number of subject effects, q + 1."""
        return len(self.effect_basis)

    @property
    def correlated(self) -> int:
        """How many of the leading subject effects are correlated."""
        return {"all": self.effects, "coefficients": self.effects - 1, "none": 0}[self.correlate]

    @property
    def sizes(self) -> list[int]:
        """The lengths of a position's five blocks."""
        pairs = self.correlated * (self.correlated - 1) // 2
        return [len(self.mean_origin), 1, self.effects, pairs, len(self.outcome_basis)]

    def constrain(self, position: Tensor) -> tuple[Population, Tensor]:
        """The population at positions (chains, dimension), and the log Jacobian (chains,) up to a constant.

        The Jacobian is that of the covariance matrix itself (Lewandowski, Kurowicka & Joe 2009).
        """
        mean, log_variance, log_sd, partial, free = position.split(self.sizes, 1)
        layout = _layout(self.effects, self.correlated, position.device)
        log_cosh = partial.cosh().log()
        shape = (-1, self.effects, self.effects)
        unit_rows = (partial.tanh() @ layout.place + layout.identity).view(shape)
        scale_tril = unit_rows * (log_sd[:, :, None] - (log_cosh @ layout.before).view(shape)).exp()
        outcome, log_stretch = self._stretch(free)
        if self.recentring is not None:
            outcome = outcome - self.recentring(mean, outcome)
        log_jacobian = log_sd @ layout.sd_powers - log_cosh @ layout.partial_powers + log_stretch
        return Population(mean, log_variance.squeeze(1), scale_tril, outcome), log_jacobian

    def _stretch(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Put the common scale of the outcome's coefficients on a log axis.

        Uncertainty about a subject's effects blurs g, so the data fix only coefficients / sqrt(1 + r^2),
        with r^2 = coefficients' outcome_blur coefficients. Sampling asinh(r) in place of r straightens the
        ridge along which all coefficients grow together.
        """
        if free.shape[1] == 0:
            return free, free.sum(1)
        radius = (((free @ self.outcome_blur) * free).sum(1, keepdim=True) + 1e-12).sqrt()
        cosh = radius.cosh()
        ratio = radius.tanh() / radius
        scales = cosh * ratio**self.outcome_is_latent
        return free * scales, (scales.log().sum(1, keepdim=True) - ratio.log()).squeeze(1)

    def user_mean(self, population: Population) -> Tensor:
        """The marker's fixed coefficients, (chains, p)."""
        return self.mean_origin + population.mean @ self.mean_basis.T

    def user_centre(self, population: Population) -> Tensor:
        """The population mean of (b, u), (chains, q + 1)."""
        log_variance = population.log_variance + self.log_variance_origin
        return torch.cat([self.user_mean(population) @ self.twins.T, log_variance[:, None]], 1)

    def user_outcome(self, population: Population) -> Tensor:
        """The outcome's coefficients, (chains, columns)."""
        return population.outcome @ self.outcome_basis.T

    def report(self, population: Population) -> Tensor:
        """The parameters that a summary lists, (chains, dimension), in a position's five blocks."""
        factor = self.effect_basis @ population.scale_tril
        sd = factor.norm(dim=2)
        correlation = factor @ factor.mT / (sd[:, :, None] * sd[:, None, :])
        first, second = torch.triu_indices(self.correlated, self.correlated, 1, device=sd.device)
        marker = [self.user_mean(population), self.user_centre(population)[:, -1:], sd, correlation[:, first, second]]
        return torch.cat([*marker, self.user_outcome(population)], 1)

    def restore(self, values: Tensor) -> Population:
        """The inverse of `report`."""
        mean, log_variance, sd, pairs, outcome = values.split(self.sizes, 1)
        correlation = torch.diag_embed(torch.ones_like(sd))
        first, second = torch.triu_indices(self.correlated, self.correlated, 1, device=sd.device)
        correlation[:, first, second] = correlation[:, second, first] = pairs
        factor = torch.linalg.solve(self.effect_basis, sd[:, :, None] * torch.linalg.cholesky(correlation))
        return Population(
            torch.linalg.solve(self.mean_basis, (mean - self.mean_origin).T).T,
            log_variance[:, 0] - self.log_variance_origin,
            triangular_factor(factor),
            torch.linalg.solve(self.outcome_basis, outcome.T).T,
        )


def triangular_factor(factor: Tensor) -> Tensor:
    """The Cholesky factor of `factor` `factor`', (..., k, k), without forming that product."""
    triangle = torch.linalg.qr(factor.mT).R.mT
    return triangle * triangle.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]


class _Layout(NamedTuple):
    """Constant matrices that turn partial correlations into a flattened Cholesky factor."""

    identity: Tensor  # (effects^2,)
    place: Tensor  # (pairs, effects^2): each partial correlation's own entry
    before: Tensor  # (pairs, effects^2): the later entries of its row
    sd_powers: Tensor  # (effects,)
    partial_powers: Tensor  # (pairs,)


@cache
def _layout(effects: int, correlated: int, device: torch.device) -> _Layout:
    rows, columns = torch.tril_indices(correlated, correlated, -1, device=device)
    entries = torch.arange(effects**2, device=device)
    in_row, column = entries // effects == rows[:, None], entries % effects - columns[:, None]
    sd_powers = torch.where(entries[:effects] < correlated, correlated + 1, 2)
    parts = (
        entries % (effects + 1) == 0,
        in_row & (column == 0),
        in_row & (column > 0),
        sd_powers,
        correlated - columns,
    )
    return _Layout(*(part.double() for part in parts))
