"""Ratios or differences between two settings of the outcome's predictors, through splines and interactions."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.effects.layout import inertia_link, inertia_of
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.result import Result
from jvtorch.formulas.terms import VARIANCE_NAMES, variables
from jvtorch.values import columns

POWERS = {"variance": 1.0, "sd": 0.5}  # of the variance
CURVE_POINTS, INERTIA_QUANTILES = 80, 400


class Contrasts:
    """Evaluates g at settings of the predictors. What a setting leaves out stays at the population's mean,
    or at a factor's reference level."""

    def __init__(self, result: Result) -> None:
        self.blueprint, self.encoding = result.blueprint, result.blueprint.encoding
        predictor = self.blueprint.joint.outcome.predictor
        if predictor is None or self.encoding.covariates is None:
            raise InputError("This model has no outcome, so it has no effects to contrast.")
        self.predictor, self.levels = predictor, self.encoding.covariates.levels
        self.predictors, self.is_latent = variables(self.encoding.model.outcome_terms), self.encoding.model.is_latent
        joint, population = self.blueprint.joint, result.population()
        self.family, self.coefficients = joint.outcome.family, joint.outcome.coefficients(population)
        self.is_ratio = self.family.effect_scale.endswith("ratio")
        self.measure = "ratio" if self.is_ratio else "difference"
        self.spread, self.undetermined = result.spread, result.undetermined

    def _place(self, name: str) -> int:
        """A latent name's place among the latents."""
        layout = self.predictor.layout
        return (layout.linear | layout.further).get(name, layout.log_variance)

    def moments(self, name: str) -> tuple[float, float]:
        """A numeric predictor's population mean and SD."""
        if not self.is_latent(name):
            return self.encoding.typical[name]["mean"], self.encoding.typical[name]["sd"]
        place = self._place(name)
        if name == "inertia":
            values = self.quantiles(name, (np.arange(INERTIA_QUANTILES) + 0.5) / INERTIA_QUANTILES)
            return float(values.mean()), float(values.std())
        if name in POWERS:
            return self.spread.exponential_moments(place, POWERS[name])
        return float(self.spread.centre[place]), float(self.spread.covariance[place, place].sqrt())

    def quantiles(self, name: str, probabilities: Any) -> np.ndarray:
        """A latent predictor's population quantiles."""
        values = self.spread.quantiles(self._place(name), torch.tensor(probabilities, dtype=torch.float64))
        values = inertia_of(values, self.predictor.layout.inertia) if name == "inertia" else values
        return np.exp(POWERS[name] * values.numpy()) if name in POWERS else values.numpy()

    def is_continuous(self, name: str) -> bool:
        """Whether a predictor is neither a factor nor two-valued."""
        return self.is_latent(name) or (name not in self.levels and not self.encoding.typical[name]["two_valued"])

    def design(self, settings: list[Mapping[str, Any]]) -> Tensor:
        """The outcome's design (settings, columns)."""
        has_variance = any(name in VARIANCE_NAMES for name in self.predictors)
        for setting in settings:
            require_known(
                "predictor of the outcome", setting, dict.fromkeys([*self.predictors, *VARIANCE_NAMES * has_variance])
            )
        observed = pd.DataFrame(index=pd.Index(["in the contrast"] * len(settings)))
        for name in self.encoding.model.covariates:
            usual = self.levels[name][0] if name in self.levels else self.moments(name)[0]
            values = pd.Series([setting.get(name, usual) for setting in settings], observed.index, object, name)
            observed[name] = columns.tidy(values, name in self.encoding.text_columns).array
        covariates = self.blueprint.joint.outcome.standardise(
            torch.from_numpy(self.encoding.observed_columns(observed))
        )
        effects = torch.stack([self._effects(setting) for setting in settings])
        design = self.predictor.design(effects, covariates)
        if not design.isfinite().all():
            raise InputError("The outcome's terms are not finite at these values.")
        return design

    def _effects(self, setting: Mapping[str, Any]) -> Tensor:
        """The latents at which the formula's own latent names have the values set, or else their means."""
        for name in filter(self.is_latent, setting):
            value = setting[name]
            if not isinstance(value, numbers.Real) or not math.isfinite(value) or (name in POWERS and value <= 0):
                raise InputError(f"{name} must be a {'positive ' * (name in POWERS)}number; it is {value!r}.")
        effects = self.spread.centre.clone()
        given = [name for name in setting if name in VARIANCE_NAMES]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} are the same quantity. Set one of them.")
        for name in given or [name for name in self.predictors if name in VARIANCE_NAMES][:1]:
            value = setting.get(name, self.moments(name)[0])
            effects[self._place(name)] = math.log(value) / POWERS[name] if name in POWERS else value
        for name in set(self.predictors) & set(self.predictor.layout.further):
            value = effects.new_tensor(setting.get(name, self.moments(name)[0]))
            effects[self._place(name)] = (
                inertia_link(value, self.predictor.layout.inertia) if name == "inertia" else value
            )
            if not effects.isfinite().all():
                raise InputError(
                    f"inertia is a correlation, positive unless visits are evenly spaced; it is {value:g}."
                )
        if names := [name for name in self.predictors if name in self.predictor.layout.linear]:
            places = list(map(self._place, names))
            effects[places] = effects.new_tensor([setting.get(name, self.moments(name)[0]) for name in names])
            covariance = self.spread.covariance[places][:, places]
            sd = covariance.diagonal().sqrt()
            correlation, shift = covariance / sd.outer(sd), (effects - self.spread.centre)[places] / sd
            if not torch.allclose(correlation @ torch.linalg.pinv(correlation, rtol=1e-12) @ shift, shift, atol=1e-3):
                raise InputError(
                    f"{', '.join(names)} determine one another, so one cannot change while the rest stay. "
                    "Set them together."
                )
        return effects

    def differences(self, settings: list[Mapping[str, Any]], against: Mapping[str, Any]) -> np.ndarray:
        """The median and 95% interval of g at each setting less g at `against`, (settings, predictors, 3)."""
        design = self.design([*settings, against])
        draws = (self.coefficients @ (design[:-1] - design[-1]).T).numpy()
        table = np.quantile(draws, [0.5, 0.025, 0.975], axis=0).T
        is_moved = ~torch.isclose(design[:-1], design[-1], rtol=1e-9, atol=1e-12)
        table[(is_moved[:, None] & self.undetermined).any(2).numpy(), 1:] = np.nan
        return table

    def rows(self, pairs: Mapping[str, Any], at: Mapping[str, Any]) -> list[dict[str, Any]]:
        """A row of a table of effects for each linear predictor."""
        first, second = ({**at, **{name: pair[side] for name, pair in pairs.items()}} for side in (0, 1))
        table = self.differences([first], second)[0]
        with np.errstate(over="ignore"):
            table = np.exp(table) if self.is_ratio else table
        names = (self.measure, "2.5%", "97.5%")
        return [dict(zip(names, row, strict=True)) | {"scale": self.family.effect_scale} for row in table]

    def index(self, labels: Any, name: str) -> pd.Index:
        """For a row per label and linear predictor. A nominal outcome's are its classes, against the first."""
        if self.family.predictors == 1:
            return pd.Index(labels, name=name)
        return pd.MultiIndex.from_product([labels, self.encoding.outcome_levels[1:]], names=[name, "class"])


def _without(at: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    same = VARIANCE_NAMES if name in VARIANCE_NAMES else (name,)
    return {key: value for key, value in (at or {}).items() if key not in same}


def _show(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def contrast(result: Result, pairs: Mapping[str, Any], at: Mapping[str, Any] | None) -> pd.DataFrame:
    """See `Fit.contrast`."""
    if not isinstance(pairs, Mapping) or not pairs or any(np.shape(pair) != (2,) for pair in pairs.values()):
        raise InputError("A contrast gives each predictor two values, as in {'variance': (2.5, 0.5)}.")
    if both := set(pairs) & set(at or {}):
        raise InputError(f"{both.pop()} is both contrasted and held fixed by `at`.")
    words = [f"{name} {_show(pair[0])} vs {_show(pair[1])}" for name, pair in pairs.items()]
    words += [f"at {name} = {_show(value)}" for name, value in (at or {}).items()]
    contrasts = Contrasts(result)
    return pd.DataFrame(contrasts.rows(pairs, at or {}), contrasts.index([", ".join(words)], "contrast"))


class Step(NamedTuple):
    """The two values of a predictor that a row of `effects` contrasts."""

    predictor: str
    value: Any
    against: Any
    per: str  # in words
    is_one_sd: bool = False


def effect_steps(contrasts: Contrasts, percentiles: tuple[float, float] | None = None) -> dict[str, Step]:
    """By row. With `percentiles`, latent predictors go from the second of them to the first."""
    steps: dict[str, Step] = {}
    for name in contrasts.predictors:
        if name in contrasts.levels:
            reference, *others = contrasts.levels[name]
            steps |= {f"{name}[{each}]": Step(name, each, reference, f"{each} against {reference}") for each in others}
        elif not contrasts.is_continuous(name):
            high, low = (contrasts.encoding.typical[name][end] for end in ("high", "low"))
            steps[name] = Step(name, high, low, f"{columns.label(high)} against {columns.label(low)}")
        elif percentiles and contrasts.is_latent(name):
            high, low = contrasts.quantiles(name, np.divide(percentiles, 100)).tolist()
            steps[name] = Step(name, high, low, "percentile {:g} against {:g}".format(*percentiles))
        else:
            mean, sd = contrasts.moments(name)
            steps[name] = Step(name, mean + sd, mean, f"1 population SD of {name} ({sd:.3g}) above its mean", True)
    return steps


def effects(
    result: Result, at: Mapping[str, Any] | None, percentiles: tuple[float, float] | None = None
) -> pd.DataFrame:
    """See `Fit.effects` and `effect_steps`."""
    contrasts = Contrasts(result)
    steps = effect_steps(contrasts, percentiles)
    rows = [
        row | {"per": per, "value": value, "against": against}
        for name, value, against, per, _ in steps.values()
        for row in contrasts.rows({name: (value, against)}, _without(at, name))
    ]
    return pd.DataFrame(rows, contrasts.index(list(steps), "predictor"))


def effect_curve(result: Result, name: str, at: Mapping[str, Any] | None) -> pd.DataFrame:
    """See `Fit.effect_curve`."""
    contrasts = Contrasts(result)
    contrasts.design([{name: 0.5}] if contrasts.is_latent(name) or name not in contrasts.predictors else [{}])
    if not contrasts.is_continuous(name):
        raise InputError(f"{name} has levels, not a curve. fit.effects() contrasts them.")
    if contrasts.is_latent(name):
        low, high = contrasts.quantiles(name, [0.005, 0.995])
    else:
        low, high = (contrasts.encoding.typical[name][end] for end in ("low", "high"))
    mean, held = contrasts.moments(name)[0], _without(at, name)
    grid = np.union1d(np.linspace(low, high, CURVE_POINTS), [mean])
    table = contrasts.differences([held | {name: value} for value in grid], held | {name: mean})
    return pd.DataFrame(
        table.reshape(-1, 3), contrasts.index(grid, name), [contrasts.family.linear_name, "2.5%", "97.5%"]
    )
