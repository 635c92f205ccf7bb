"""Priors as users write them, the defaults, and how the two make a `Prior`."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.density.parameters import Parametrisation
from jvtorch.density.prior import NORMAL_FREEDOM, Prior
from jvtorch.errors import InputError, require_known

ARGUMENTS = {
    "normal": ("m", "sd"),
    "student_t": ("df", "m", "scale"),
    "half_normal": ("s",),
    "half_student_t": ("df", "s"),
    "gamma_precision": ("shape", "rate"),
    "lkj": ("eta",),
    "inverse_wishart": ("k", "s"),
}
ON_THE_LINE = ("normal", "student_t")
GROUPS = {
    "mean": ON_THE_LINE,
    "log_variance": ON_THE_LINE,
    "random_sd": (*ON_THE_LINE, "half_normal", "half_student_t", "gamma_precision"),
    "random_corr": ("lkj",),
    "covariance": ("inverse_wishart",),
    "outcome": ON_THE_LINE,
}
SPREAD = "random_sd[log_variance]"

# The defaults, in working units.
MEAN_SD, LOG_VARIANCE_MEAN, LOG_VARIANCE_SD, OBSERVED_SD, LATENT_SD = 2.5, -1.0, 2.0, 2.5, 1.0
SD_FREEDOM, SPREAD_SCALE, LKJ_ETA = 3.0, 1.0, 2.0
DEFAULTS = {
    "mean": f"normal(0, {MEAN_SD:g}) marker SDs per SD of each orthogonalised term",
    "log_variance": f"normal({LOG_VARIANCE_MEAN:g}, {LOG_VARIANCE_SD:g}) for the standardised marker",
    "random_sd": f"half_student_t({SD_FREEDOM:g}, 1) marker SDs per SD of each orthogonalised term",
    SPREAD: f"half_normal({SPREAD_SCALE:g})",
    "random_corr": f"lkj({LKJ_ETA:g})",
    "outcome": f"normal(0, {LATENT_SD:g}) per SD of each orthogonalised latent term, else normal(0, {OBSERVED_SD:g})",
}


class Choice(NamedTuple):
    """A parsed prior."""

    family: str
    values: tuple[float, ...]

    def as_t(self) -> tuple[float, float, float]:
        """Degrees of freedom, location and scale, for the normal and t families and their halves."""
        freedom = self.values[0] if "student_t" in self.family else NORMAL_FREEDOM
        return freedom, 0.0 if self.family.startswith("half") else self.values[-2], self.values[-1]


def group_of(name: str) -> str:
    """`mean` for `mean[age]`."""
    return name.split("[")[0]


def parse_priors(priors: Mapping[str, str]) -> dict[str, Choice]:
    """Check each prior's spelling, numbers and kind. Parameter names are checked once there are data."""
    choices = {}
    for key, text in priors.items():
        require_known("prior name", [group_of(str(key))], GROUPS)
        match = re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text) if isinstance(text, str) else None
        if match is None:
            raise InputError(f"The prior for {key} must be text such as 'normal(0, 1)'; it is {text!r}.")
        family = match[1]
        require_known("prior family", [family], ARGUMENTS)
        if family not in GROUPS[group_of(key)]:
            raise InputError(f"{key} cannot have a {family} prior. It takes {' or '.join(GROUPS[group_of(key)])}.")
        try:
            values = dict(zip(ARGUMENTS[family], map(float, match[2].split(",")), strict=True))
        except ValueError:
            raise InputError(
                f"The prior for {key} is {text!r}; write {family}({', '.join(ARGUMENTS[family])})."
            ) from None
        for argument, value in values.items():
            if not math.isfinite(value) or (argument != "m" and value <= 0):
                raise InputError(
                    f"In the prior for {key}, {text}, {argument} must be finite{' and positive' * (argument != 'm')}."
                )
        choices[key] = Choice(family, tuple(values.values()))
    return choices


def build_prior(choices: Mapping[str, Choice], names: list[str], maps: Parametrisation, flat_mean: Tensor) -> Prior:
    """Combine the user's priors with the defaults for the rest.

    `names` lists the parameters as `Parametrisation.report` does. `flat_mean` (p,) holds the working
    coefficients of a constant at the marker's average, where the default prior on the mean is centred.
    """
    require_known("prior name", choices, [*names, *GROUPS])
    chosen = {name: choices.get(name, choices.get(group_of(name))) for name in names}

    def of(group: str) -> list[Choice | None]:
        return [choice for name, choice in chosen.items() if group_of(name) == group]

    one = flat_mean.new_ones(1)
    outcome_sd = OBSERVED_SD + (LATENT_SD - OBSERVED_SD) * maps.outcome_is_latent
    covariance = _covariance_terms(covariance_choices(choices, names, maps), maps.correlated)
    blocks = [
        _linear_block(of("mean"), maps.mean_basis, maps.mean_origin, flat_mean, MEAN_SD * torch.ones_like(flat_mean)),
        _linear_block(
            of("log_variance"),
            one[None],
            maps.log_variance_origin * one,
            LOG_VARIANCE_MEAN * one,
            LOG_VARIANCE_SD * one,
        ),
        _linear_block(of("outcome"), maps.outcome_basis, 0 * outcome_sd, 0 * outcome_sd, outcome_sd),
        covariance[:3],
    ]
    recentring = None if any(of("outcome")[index] for index in maps.recentred) else maps.recentring
    whitening, offset, freedom = zip(*blocks, strict=True)
    return Prior(torch.block_diag(*whitening), torch.cat(offset), torch.cat(freedom), *covariance[3:-1], recentring)


def _linear_block(
    chosen: list[Choice | None], basis: Tensor, origin: Tensor, centre: Tensor, sd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Whitening, offset and freedom for working coefficients x, where the user's are `origin + basis @ x`.

    Coefficients without a prior of their own keep the default, Normal(centre, sd), conditional on the rest.
    """
    given = [index for index, choice in enumerate(chosen) if choice]
    freedom, location, scale = basis.new_tensor([choice.as_t() for choice in chosen if choice]).reshape(-1, 3).T
    others = torch.linalg.qr((basis[given] * sd).T, mode="complete").Q.T[len(given) :] / sd
    return (
        torch.cat([basis[given] / scale[:, None], others]),
        torch.cat([(origin[given] - location) / scale, -others @ centre]),
        torch.cat([freedom, basis.new_full([len(others)], NORMAL_FREEDOM)]),
    )


class CovarianceChoices(NamedTuple):
    """The prior on the covariance of `basis` times the working effects."""

    basis: Tensor  # (q + 1, q + 1)
    sds: list[Choice]  # for each effect; an inverse Wishart for each that it covers
    eta: float  # of the LKJ prior


def covariance_choices(choices: Mapping[str, Choice], names: list[str], maps: Parametrisation) -> CovarianceChoices:
    """Fill in the defaults, and refuse priors that contradict each other."""
    spreads = [name for name in names if group_of(name) == "random_sd"]
    named_pairs = [key for key in choices if key.startswith("random_corr[")]
    if named_pairs and maps.correlated > 2:
        raise InputError(f"The correlations share one prior: write it under random_corr, not {named_pairs[0]}.")
    lkj = choices.get(next(iter(named_pairs), "random_corr"))
    given = [choices.get(name, choices.get("random_sd")) for name in spreads]
    if wishart := choices.get("covariance"):
        size = _wishart_size(wishart, choices, spreads, maps)
        given[:size] = [wishart] * size
    # Defaults alone act on the orthogonalised effects, which makes them free of the time origin.
    basis = maps.effect_basis if lkj or any(given[:-1]) else torch.eye(maps.effects, dtype=torch.float64)
    defaults = [Choice("half_student_t", (SD_FREEDOM, float(row.norm()))) for row in basis[:-1]]
    defaults.append(Choice("half_normal", (SPREAD_SCALE,)))
    sds = [choice or default for choice, default in zip(given, defaults, strict=True)]
    return CovarianceChoices(basis, sds, lkj.values[0] if lkj else LKJ_ETA)


def _covariance_terms(chosen: CovarianceChoices, correlated: int) -> Prior:
    """The prior on the covariance alone."""
    inverse_scale, offset, rate, variance_power, pivot_power, wishart = chosen.basis.new_zeros(6, len(chosen.sds))
    freedom = torch.ones_like(offset)
    for index, choice in enumerate(chosen.sds):
        if choice.family == "inverse_wishart":
            pivot_power[index], wishart[index] = -(choice.values[0] + correlated + 1), choice.values[1]
            continue
        size, eta = (correlated, chosen.eta) if index < correlated else (1, 1.0)
        variance_power[index], pivot_power[index] = 1 - eta - size / 2, 2 * (eta - 1)
        if choice.family == "gamma_precision":
            variance_power[index] -= choice.values[0] + 0.5
            rate[index] = choice.values[1]
        else:
            freedom[index], location, scale = choice.as_t()
            inverse_scale[index], offset[index] = 1 / scale, -location / scale
    root = torch.linalg.inv(chosen.basis) * wishart.sqrt() if wishart.any() else None
    powers = torch.cat([variance_power, pivot_power])
    return Prior(inverse_scale.diag(), offset, freedom, chosen.basis, powers, rate if rate.any() else None, root)


def _wishart_size(wishart: Choice, choices: Mapping[str, Choice], spreads: list[str], maps: Parametrisation) -> int:
    size = maps.correlated
    if size == 0:
        raise InputError("A `covariance` prior needs correlated effects. With correlate='none', use `random_sd`.")
    if wishart.values[0] <= size - 1:
        raise InputError(
            f"inverse_wishart with k = {wishart.values[0]:g} is improper for {size} correlated effects; "
            f"k must exceed {size - 1}."
        )
    for key in choices:
        if key in spreads[:size] or group_of(key) == "random_corr" or (key == "random_sd" and size == len(spreads)):
            raise InputError(f"The `covariance` prior already covers {key}. Give one or the other.")
    return size
