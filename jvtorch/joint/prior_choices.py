"""Priors as users write them, the defaults, and how the two make a `Prior`."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.errors import InputError, require_known
from jvtorch.joint.parametrisation import Parametrisation
from jvtorch.joint.prior import NORMAL_FREEDOM, Prior, Stated
from jvtorch.parameters.correlations import layout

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
POSITIVE = (*ON_THE_LINE, "half_normal", "half_student_t")
GROUPS = {
    "mean": ON_THE_LINE,
    "log_variance": ON_THE_LINE,
    "effect_mean": ON_THE_LINE,
    "covariance": ("inverse_wishart",),
    "random_sd": (*POSITIVE, "gamma_precision"),
    "random_corr": ("lkj",),
    "residual_corr": (*POSITIVE, "lkj"),
    "outcome": ON_THE_LINE,
    "cutpoint": ON_THE_LINE,
    "outcome_sd": POSITIVE,
    "outcome_dispersion": POSITIVE,
    "baseline": POSITIVE,
}
OWN_GROUPS = ("cutpoint", "outcome_sd", "outcome_dispersion", "baseline")
SPREAD = "random_sd[log_variance]"

# The defaults, in working units.
MEAN_SD, LOG_VARIANCE_MEAN, LOG_VARIANCE_SD, OBSERVED_SD, LATENT_SD = 2.5, -1.0, 2.0, 2.5, 1.0
SD_FREEDOM, SPREAD_SCALE, LKJ_ETA = 3.0, 1.0, 2.0
VARIANCE_SLOPE_SD, SHIFT_SD, AR1_LOGIT_SD, RESIDUAL_ETA = 1.0, 1.0, 1.75, 1.0
FLAT_SD = 1e4  # for a number whose prior is stated elsewhere
RESIDUAL_DEFAULTS = {
    "ar1": f"at the median gap between visits, its logit is normal(0, {AR1_LOGIT_SD:g})",
    "unstructured": f"lkj({RESIDUAL_ETA:g})",
}
SLOPES_DEFAULT = f"; slopes normal(0, {VARIANCE_SLOPE_SD:g}) per SD of each orthogonalised term"
DEFAULTS = {
    "mean": f"normal(0, {MEAN_SD:g}) marker SDs per SD of each orthogonalised term",
    "log_variance": f"normal({LOG_VARIANCE_MEAN:g}, {LOG_VARIANCE_SD:g}) for the standardised marker",
    "effect_mean": f"normal(0, {SHIFT_SD:g}) marker SDs, or units of log variance, per SD of each orthogonalised term",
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
    for key in choices:
        if group_of(key) in ("residual_corr", *OWN_GROUPS) and group_of(key) not in map(group_of, names):
            raise InputError(f"This model has no {key}, so it cannot have a prior.")
    chosen = {name: choices.get(name, choices.get(group_of(name))) for name in names}

    def of(group: str) -> list[Choice | None]:
        return [choice for name, choice in chosen.items() if group_of(name) == group]

    sizes, family, ones = maps.sizes, maps.family, flat_mean.new_ones
    hidden = int(family.hides_intercept)
    own = list(chosen.values())[len(names) - sizes.ancillary - hidden :]
    stated, residual_powers = _stated_priors(of("residual_corr"), own, maps)
    outcome, outcome_sd = (
        [None] * hidden + of("outcome"),
        OBSERVED_SD + (LATENT_SD - OBSERVED_SD) * maps.outcome_is_latent,
    )
    if hidden and own[0]:
        outcome_sd[0] = FLAT_SD
    residual_sd = FLAT_SD if residual_powers is not None or any(of("residual_corr")) else AR1_LOGIT_SD
    flat = flat_mean.new_tensor([FLAT_SD**2 * bool(choice) for choice in own[hidden:]]).diag()
    free = torch.block_diag(residual_sd**2 * ones(sizes.residual).diag(), family.ancillary_covariance + flat)
    covariance = _covariance_terms(covariance_choices(choices, names, maps), maps.correlated)
    blocks = [
        _marker_block(of("mean") + of("log_variance") + of("effect_mean"), maps, flat_mean),
        _linear_block(outcome, family.unit * maps.outcome_basis, maps.outcome_origin, 0 * outcome_sd, outcome_sd),
        (torch.linalg.cholesky(free).inverse(), 0 * ones(len(free)), NORMAL_FREEDOM * ones(len(free))),
        covariance[:3],
    ]
    recentring = None if any(outcome[index] for index in maps.recentred) else maps.recentring
    whitening, offset, freedom = zip(*blocks, strict=True)
    whole = covariance._replace(
        whitening=torch.block_diag(*whitening), offset=torch.cat(offset), freedom=torch.cat(freedom)
    )
    return whole._replace(recentring=recentring, residual_powers=residual_powers, stated=stated)


def _marker_block(chosen: list[Choice | None], maps: Parametrisation, flat_mean: Tensor) -> tuple[Tensor, ...]:
    """`_linear_block` for the mean, the log variance and the effect means together.

    The defaults take the effect means' terms as orthogonal to the others, which frees them of the time origin.
    """
    sizes, shifts, full = maps.sizes, maps.shifts, flat_mean.new_full
    slopes, held = sizes.log_variance - 1, sizes.mean + sizes.log_variance
    centre = torch.cat([flat_mean, full([1], LOG_VARIANCE_MEAN), full([slopes + sizes.shift], 0)])
    counts = [(sizes.mean, MEAN_SD), (1, LOG_VARIANCE_SD), (slopes, VARIANCE_SLOPE_SD), (sizes.shift, SHIFT_SD)]
    orthogonal = torch.eye(len(centre), dtype=centre.dtype)
    orthogonal[:held, held:] = shifts.carry
    basis = torch.block_diag(maps.mean_basis, maps.variance_basis, shifts.basis) @ orthogonal.inverse()
    origin = torch.cat([maps.mean_origin, maps.variance_origin, full([sizes.shift], 0)])
    whitening, *rest = _linear_block(chosen, basis, origin, centre, torch.cat([full([n], sd) for n, sd in counts]))
    return whitening @ orthogonal, *rest


def _stated_priors(
    residual: list[Choice | None], own: list[Choice | None], maps: Parametrisation
) -> tuple[Stated | None, Tensor | None]:
    """`Prior.stated` and `Prior.residual_powers`."""
    powers = None
    if maps.residuals.kind == "unstructured":
        if len(set(residual)) > 1 or (residual[0] and residual[0].family != "lkj"):
            raise InputError("Unstructured correlations share one prior: write lkj(eta) under residual_corr.")
        eta, times = residual[0].values[0] if residual[0] else RESIDUAL_ETA, len(maps.residuals.grid)
        powers, residual = (
            layout(times, times, torch.device("cpu")).partial_powers + 2 * (eta - 1),
            [None] * len(residual),
        )
    elif residual and residual[0] and residual[0].family == "lkj":
        raise InputError(f"AR(1)'s residual_corr cannot have an lkj prior. It takes {' or '.join(POSITIVE)}.")
    if maps.family.kind == "ordinal" and len(set(own)) > 1:
        raise InputError("The cutpoints share one prior: write it under cutpoint.")
    if maps.family.kind == "survival" and own[0] and own[0].family not in ON_THE_LINE:
        raise InputError(f"baseline[Intercept] may be negative, so it takes {' or '.join(ON_THE_LINE)}.")
    given = {place: choice.as_t() for place, choice in enumerate(residual + own) if choice}
    settings = maps.mean_origin.new_tensor(list(given.values()))
    return Stated(maps, torch.tensor(list(given)), *settings.T) if given else None, powers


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

    basis: Tensor  # (varying, varying)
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
    q = maps.effects - 1
    basis = maps.effect_basis if lkj or any(given[:q]) else torch.eye(maps.effects, dtype=torch.float64)
    basis = basis[: maps.varying, : maps.varying]
    defaults = [Choice("half_student_t", (SD_FREEDOM, float(row.norm()))) for row in basis[:q]]
    defaults += [Choice("half_normal", (SPREAD_SCALE,))] * maps.random_variance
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
        raise InputError("A `covariance` prior needs correlated effects, and this model has none. Use `random_sd`.")
    if wishart.values[0] <= size - 1:
        raise InputError(
            f"inverse_wishart with k = {wishart.values[0]:g} is improper for {size} correlated effects; "
            f"k must exceed {size - 1}."
        )
    for key in choices:
        if key in spreads[:size] or group_of(key) == "random_corr" or (key == "random_sd" and size == len(spreads)):
            raise InputError(f"The `covariance` prior already covers {key}. Give one or the other.")
    return size
