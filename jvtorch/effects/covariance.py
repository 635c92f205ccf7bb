"""The covariance of the subject effects, and its prior."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import override

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.joined import JoinedLayout
from jvtorch.effects.layout import EffectLayout
from jvtorch.errors import InputError
from jvtorch.parameters.blocks import CORRELATION, POSITIVE, Block, BlockPrior, Fields, Labels, Parameter, Population
from jvtorch.parameters.correlations import (
    MOST_ATANH,
    cholesky_factor,
    from_pairs,
    to_pairs,
    to_partials,
    triangular_factor,
)
from jvtorch.parameters.priors import Choice, StandardT, draw_lkj, draw_wishart, group_of

SD_FREEDOM, SPREAD_SCALE, LKJ_ETA = 3.0, 1.0, 2.0
FURTHER_SCALE = 0.5  # of the slopes in the log variance, and of the inertia
ORTHOGONALISED = ("coefficient", "slope")
LEAST_LOG_SD = -6.0
SPREAD = "random_sd[log_variance]"
DEFAULT_PRIORS = {
    "random_sd": f"half_student_t({SD_FREEDOM:g}, 1) marker SDs per SD of each orthogonalised term",
    SPREAD: f"half_normal({SPREAD_SCALE:g})",
    "random_corr": f"lkj({LKJ_ETA:g})",
}


@dataclass(frozen=True)
class EffectCovariance[Kind: EffectLayout | JoinedLayout](Block):
    """The free numbers are the log SDs, then the atanh of the partial correlations."""

    layout: Kind
    basis: Tensor  # (q + 1, q + 1): takes deviations of (b, u) to the user's units

    @property
    def coefficient_basis(self: EffectCovariance[EffectLayout]) -> Tensor:
        """The part of `basis` for b, (q, q)."""
        return self.basis[self.layout.coefficients, self.layout.coefficients]

    @property
    @override
    def size(self) -> int:
        return self.layout.varying + self.layout.correlated * (self.layout.correlated - 1) // 2

    def _split(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([self.layout.varying], -1)

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        pairs = combinations(labels.effects[: self.layout.correlated], 2)
        sds = [Parameter(f"random_sd[{name}]", POSITIVE) for name in labels.effects]
        return sds + [Parameter(f"random_corr[{first},{second}]", CORRELATION, True) for first, second in pairs]

    @override
    def start(self) -> Tensor:
        free = 0.7 * self.outward(super().start())
        free[[place for place, kind in enumerate(self.layout.kinds) if kind in ("slope", "inertia")]] *= 2
        return free

    def constrain(self, free: Tensor, found: Fields) -> Tensor:
        """The Jacobian is that of the covariance matrix."""
        log_sd, partial = self._split(free)
        log_sd = log_sd if self.layout.varying == self.layout.size else torch.nn.functional.pad(log_sd, (0, 1))
        found["scale_tril"], log_jacobian = cholesky_factor(partial, log_sd, self.layout.correlated)
        return log_jacobian

    @override
    def unconstrain(self, found: Fields) -> Tensor:
        factor, correlated = found["scale_tril"], slice(self.layout.correlated)
        log_sd = factor.norm(dim=2).log()[:, : self.layout.varying]
        return torch.cat([log_sd, to_partials(factor[:, correlated, correlated])], 1)

    @override
    def report(self, population: Population) -> Tensor:
        factor = (self.basis @ population.scale_tril)[:, : self.layout.varying]
        sd = factor.norm(dim=2)
        rows = (factor / sd[:, :, None])[:, : self.layout.correlated]
        return torch.cat([sd, to_pairs(rows @ rows.mT)], 1)

    @override
    def restore(self, values: Tensor) -> Fields:
        (sd, pairs), varying = self._split(values), self.layout.varying
        factor = sd[:, :, None] * torch.linalg.cholesky(from_pairs(pairs, varying, self.layout.correlated))
        return _working(self.layout, self.basis[:varying, :varying], factor)

    @override
    def outward(self, free: Tensor) -> Tensor:
        log_sd, partial = self._split(free)
        return torch.cat([-torch.ones_like(log_sd), partial.sign()], -1)

    @override
    def inside(self, free: Tensor) -> Tensor:
        log_sd, partial = self._split(free)
        return torch.cat([log_sd.clamp(min=LEAST_LOG_SD), partial.clamp(-MOST_ATANH, MOST_ATANH)], -1)

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> BlockPrior:
        layout, spreads = self.layout, parameters[: self.layout.varying]
        named_pairs = [key for key in choices if key.startswith("random_corr[")]
        if named_pairs and layout.correlated > 2:
            raise InputError(f"The correlations share one prior: write it under random_corr, not {named_pairs[0]}.")
        lkj, given = choices.get(next(iter(named_pairs), "random_corr")), [each.choice(choices) for each in spreads]
        if wishart := choices.get("covariance"):
            _check_wishart(wishart, choices, [each.name for each in spreads], layout.correlated)
            given[: layout.correlated] = [wishart] * layout.correlated
        # Defaults alone act on the orthogonalised effects, which makes them free of the time origin.
        is_stated = lkj or any(each for each, kind in zip(given, layout.kinds, strict=True) if kind in ORTHOGONALISED)
        basis = self.basis if is_stated else torch.eye(layout.size, dtype=torch.float64)
        basis = basis[: layout.varying, : layout.varying]
        defaults = [_default(kind, float(row.norm())) for kind, row in zip(layout.kinds, basis, strict=True)]
        sds = [choice or default for choice, default in zip(given, defaults, strict=True)]
        return _CovariancePrior.of(layout, basis, sds, lkj.values[0] if lkj else LKJ_ETA)


def _default(kind: str, unit: float) -> Choice:
    if kind == "coefficient":
        return Choice("half_student_t", (SD_FREEDOM, unit))
    return Choice("half_normal", (SPREAD_SCALE if kind == "log_variance" else FURTHER_SCALE * unit,))


def _working(layout: EffectLayout | JoinedLayout, basis: Tensor, factor: Tensor) -> Fields:
    """From any factor (chains, varying, varying) of the covariance of `basis` times the effects that vary."""
    whole = torch.eye(layout.size, dtype=factor.dtype).repeat(len(factor), 1, 1)
    whole[:, : layout.varying, : layout.varying] = triangular_factor(torch.linalg.solve(basis, factor))
    return {"scale_tril": whole}


def _check_wishart(wishart: Choice, choices: Mapping[str, Choice], spreads: list[str], size: int) -> None:
    if size == 0:
        raise InputError("A `covariance` prior needs correlated effects, and this model has none. Use `random_sd`.")
    if wishart.values[0] <= size - 1:
        raise InputError(
            f"inverse_wishart with k = {wishart.values[0]:g} is improper for {size} correlated effects; "
            f"k must exceed {size - 1}."
        )
    for key in choices:
        if key in spreads[:size] or group_of(key) == "random_corr" or (key == "random_sd" and size == len(spreads)):
            raise InputError(f"The `covariance` prior already covers {key}. Give one or the other.")


@dataclass(frozen=True)
class _CovariancePrior(BlockPrior):
    """On the covariance of `basis` times the working effects, whose SDs are the numbers of `standard`.

    It adds powers of the variances and Cholesky pivots (LKJ, and the change from SDs and correlations),
    `-sd_rate / variance` (a gamma prior on a precision) and a trace (the inverse Wishart).
    """

    layout: EffectLayout | JoinedLayout
    basis: Tensor  # (varying, varying)
    sds: list[Choice]  # for each effect; an inverse Wishart for each that it covers
    eta: float  # of the LKJ prior
    powers: Tensor  # (2 varying,): of the variances, then of the pivots
    sd_rate: Tensor | None  # (varying,)
    wishart_root: Tensor | None  # (varying, varying): sqrt(wishart_scale) basis^-1

    @classmethod
    def of(cls, layout: EffectLayout | JoinedLayout, basis: Tensor, sds: list[Choice], eta: float) -> _CovariancePrior:
        rate, variance_power, pivot_power, wishart = basis.new_zeros(4, len(sds))
        for index, choice in enumerate(sds):
            if choice.family == "inverse_wishart":
                pivot_power[index], wishart[index] = -(choice.values[0] + layout.correlated + 1), choice.values[1]
                continue
            size, own_eta = (layout.correlated, eta) if index < layout.correlated else (1, 1.0)
            variance_power[index], pivot_power[index] = 1 - own_eta - size / 2, 2 * (own_eta - 1)
            if choice.family == "gamma_precision":
                variance_power[index] -= choice.values[0] + 0.5
                rate[index] = choice.values[1]
        standard = StandardT.chosen(
            [None if each.family in ("inverse_wishart", "gamma_precision") else each for each in sds]
        )
        root = torch.linalg.inv(basis) * wishart.sqrt() if wishart.any() else None
        powers = torch.cat([variance_power, pivot_power])
        return cls(standard, layout, basis, sds, eta, powers, rate if rate.any() else None, root)

    def terms(self, population: Population) -> tuple[list[Tensor], list[Tensor]]:
        factor, varying = population.scale_tril, len(self.basis)
        factor = factor if varying == factor.shape[1] else factor[:, :varying, :varying]
        variance = (self.basis @ factor).square().sum(2)
        further = [torch.cat([variance, factor.diagonal(dim1=1, dim2=2)], 1).log() @ self.powers]
        if self.sd_rate is not None:
            further.append(-variance.reciprocal() @ self.sd_rate)
        if self.wishart_root is not None:
            solved = torch.linalg.solve_triangular(factor, self.wishart_root, upper=False)
            further.append(-0.5 * solved.square().sum((1, 2)))
        return [variance.sqrt()], further

    def draw(self, count: int, random: np.random.Generator, found: Fields) -> None:
        factor, size = np.tile(np.eye(len(self.sds)), (count, 1, 1)), self.layout.correlated
        if size and (first := self.sds[0]).family == "inverse_wishart":
            freedom, scale = first.values
            factor[:, :size, :size] = np.linalg.inv(draw_wishart(freedom, size, count, random)).mT * scale**0.5
        else:
            factor[:, :size, :size] = draw_lkj(self.eta, size, count, random)
        for index, choice in enumerate(self.sds):
            if choice.family != "inverse_wishart":
                factor[:, index] *= choice.draw(0, np.inf, count, random)[:, None]
        found |= _working(self.layout, self.basis, torch.from_numpy(factor))
