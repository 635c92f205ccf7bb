"""Ratios or differences between two settings of the outcome's predictors, through splines and interactions."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.parts import by_part, share_out
from jvtorch.effects.layout import POWERS
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.result import Result
from jvtorch.formulas.terms import variables
from jvtorch.values import columns

CURVE_POINTS, INERTIA_QUANTILES = 80, 400


class Contrasts:
    """Evaluates g at settings of the predictors. What a setting leaves out stays at the population's mean,
    or at a factor's reference level."""

    def __init__(self, result: Result, prefix: str = "") -> None:
        if not result.outcomes:
            raise InputError("This model has no outcome, so it has no effects to contrast.")
        place, self.encoding, self.outcome, _, self.undetermined = result.outcomes[prefix]
        assert self.outcome.predictor is not None
        assert self.encoding.covariates is not None
        self.predictor, self.levels = self.outcome.predictor, self.encoding.covariates.levels
        self.predictors, self.is_latent = variables(self.encoding.model.outcome_terms), self.encoding.model.is_latent
        population = result.blueprint.joint.outcome_populations(result.population())[place]
        self.family, self.coefficients = self.outcome.family, self.outcome.coefficients(population)
        self.latents, self.spread = self.predictor.layout.latents, result.spread
        self.is_ratio = self.family.effect_scale.endswith("ratio")
        self.measure = "ratio" if self.is_ratio else "difference"

    @classmethod
    def of_each(cls, result: Result) -> dict[str, Contrasts]:
        """By prefix."""
        return {prefix: cls(result, prefix) for prefix in result.outcomes or [""]}

    def synonyms(self, name: str) -> list[str]:
        """All the names of one quantity, such as `sd` and `variance`."""
        if not self.is_latent(name):
            return [name]
        return [other for other, each in self.latents.items() if each.place == self.latents[name].place]

    @property
    def settable(self) -> list[str]:
        """The predictors, by any of their names."""
        return list(
            dict.fromkeys([*self.predictors, *(other for name in self.predictors for other in self.synonyms(name))])
        )

    def moments(self, name: str) -> tuple[float, float]:
        """A numeric predictor's population mean and SD."""
        if not self.is_latent(name):
            return self.encoding.typical[name]["mean"], self.encoding.typical[name]["sd"]
        place, link = self.latents[name]
        if link in POWERS:
            return self.spread.exponential_moments(place, POWERS[link])
        if link:
            values = self.quantiles(name, (np.arange(INERTIA_QUANTILES) + 0.5) / INERTIA_QUANTILES)
            return float(values.mean()), float(values.std())
        return float(self.spread.centre[place]), float(self.spread.covariance[place, place].sqrt())

    def quantiles(self, name: str, probabilities: Any) -> np.ndarray:
        """A latent predictor's population quantiles."""
        latent = self.latents[name]
        return latent(self.spread.quantiles(latent.place, torch.tensor(probabilities, dtype=torch.float64))).numpy()

    def is_continuous(self, name: str) -> bool:
        """Whether a predictor is neither a factor nor two-valued."""
        return self.is_latent(name) or (name not in self.levels and not self.encoding.typical[name]["two_valued"])

    def design(self, settings: list[Mapping[str, Any]]) -> Tensor:
        """The outcome's design (settings, columns)."""
        require_known("predictor of the outcome", [name for setting in settings for name in setting], self.settable)
        observed = pd.DataFrame(index=pd.Index(["in the contrast"] * len(settings)))
        for name in self.encoding.model.covariates:
            values = pd.Series(
                [setting.get(name, self.usual(name)) for setting in settings], observed.index, object, name
            )
            observed[name] = columns.tidy(values, name in self.encoding.text_columns).array
        covariates = torch.from_numpy(self.encoding.observed_columns(observed))
        design = self.outcome.design(torch.stack([self._effects(setting) for setting in settings]), covariates)
        if not design.isfinite().all():
            raise InputError("The outcome's terms are not finite at these values.")
        return design

    def _effects(self, setting: Mapping[str, Any]) -> Tensor:
        """The latents at which the formula's own latent names have the values set, or else their means."""
        effects = self.spread.centre.clone()
        for name in [*reversed([*filter(self.is_latent, self.predictors)]), *filter(self.is_latent, setting)]:
            latent, value = self.latents[name], setting[name] if name in setting else self.moments(name)[0]
            is_positive = latent.link in POWERS
            if not isinstance(value, numbers.Real) or not math.isfinite(value) or (is_positive and value <= 0):
                raise InputError(f"{name} must be a {'positive ' * is_positive}number; it is {value!r}.")
            if len(given := [other for other in setting if other in self.synonyms(name)]) > 1:
                raise InputError(f"{' and '.join(given)} are the same quantity. Set one of them.")
            effects[latent.place] = latent.inverse(effects.new_tensor(value))
            if not effects.isfinite().all():
                raise InputError(f"{name} is a correlation, positive unless visits are evenly spaced; it is {value:g}.")
        if names := [name for name in self.predictors if name in self.predictor.layout.linear]:
            places = [self.latents[name].place for name in names]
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
        names, words = (self.measure, "2.5%", "97.5%"), {"scale": self.family.effect_scale}
        if self.has_interactions:
            words["at"] = in_words(self.held(pairs, at))
        return [dict(zip(names, row, strict=True)) | words for row in table]

    @property
    def has_interactions(self) -> bool:
        """Whether any predictor's effect depends on another."""
        return any(self.held([name], {}) for name in self.predictors)

    def usual(self, name: str) -> Any:
        """Where a predictor stays unless it is set."""
        return self.levels[name][0] if name in self.levels else self.moments(name)[0]

    def held(self, names: Collection[str], at: Mapping[str, Any]) -> dict[str, Any]:
        """The other predictors on which the effect of these depends, and where they stay."""
        own = {other for name in names for other in self.synonyms(name)}
        terms = (variables([term]) for term in self.encoding.model.outcome_terms)
        found: dict[str, Any] = {}
        for name in (name for term in terms if own & set(term) for name in term if name not in own):
            found |= {key: at[key] for key in self.synonyms(name) if key in at} or {name: self.usual(name)}
        return found

    def subgroups(self, name: str) -> list[Any]:
        """A factor's levels, both of two values, or else the mean and one SD on either side."""
        if name in self.levels:
            return list(self.levels[name])
        if not self.is_continuous(name):
            return [self.encoding.typical[name][end] for end in ("low", "high")]
        if self.is_latent(name):
            return self.quantiles(name, [0.16, 0.5, 0.84]).tolist()
        mean, sd = self.moments(name)
        return [float(f"{mean + way * sd:.4g}") for way in (-1, 0, 1)]

    def index(self, labels: Any, name: str) -> pd.Index:
        """For a row per label and linear predictor. A nominal outcome's are its classes, against the first."""
        if self.family.predictors == 1:
            return pd.Index(labels, name=name)
        return pd.MultiIndex.from_product([labels, self.encoding.outcome_levels[1:]], names=[name, "class"])

    def without(self, at: Mapping[str, Any], name: str) -> dict[str, Any]:
        """The settings of the other predictors."""
        return {key: value for key, value in at.items() if key not in self.synonyms(name)}


def _involved(
    result: Result, names: Collection[str], at: Mapping[str, Any] | None
) -> dict[str, tuple[Contrasts, dict]]:
    """The outcomes that have any of `names`, or all without any, each with its share of `at`."""
    parts = Contrasts.of_each(result)
    known, kind = {prefix: each.settable for prefix, each in parts.items()}, "predictor of the outcome"
    own, held = share_out(dict.fromkeys(names), known, kind), share_out(at, known, kind)
    return {prefix: (each, held[prefix]) for prefix, each in parts.items() if own[prefix] or not names}


def _show(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def in_words(settings: Mapping[str, Any], label: Callable[[str], str] = str) -> str:
    """`sex = female, age = 64.2`."""
    return ", ".join(f"{label(name)} = {_show(value)}" for name, value in settings.items())


def contrast(result: Result, pairs: Mapping[str, Any], at: Mapping[str, Any] | None) -> pd.DataFrame:
    """See `Fit.contrast`."""
    if not isinstance(pairs, Mapping) or not pairs or any(np.shape(pair) != (2,) for pair in pairs.values()):
        raise InputError("A contrast gives each predictor two values, as in {'variance': (2.5, 0.5)}.")
    if both := set(pairs) & set(at or {}):
        raise InputError(f"{both.pop()} is both contrasted and held fixed by `at`.")
    words = [f"{name} {_show(pair[0])} vs {_show(pair[1])}" for name, pair in pairs.items()]
    words += [f"at {name} = {_show(value)}" for name, value in (at or {}).items()]
    tables = {}
    for prefix, (contrasts, held) in _involved(result, pairs, at).items():
        rows = contrasts.rows({name: pair for name, pair in pairs.items() if name in contrasts.settable}, held)
        tables[prefix] = pd.DataFrame(rows, contrasts.index([", ".join(words)], "contrast"))
    return by_part(tables, "outcome")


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
    parts = _involved(result, (), at).items()
    return by_part({prefix: outcome_effects(*part, percentiles) for prefix, part in parts}, "outcome")


def subgroup_effects(
    result: Result, by: str | Mapping[str, Sequence[Any]], at: Mapping[str, Any] | None
) -> pd.DataFrame:
    """See `Fit.effects`."""
    if not (
        isinstance(by, str) or (isinstance(by, Mapping) and len(by) == 1 and np.ndim(next(iter(by.values()))) == 1)
    ):
        raise InputError(
            f"`by` is a predictor of the outcome, or one with its values, as in {{'age': [50, 70]}}; it is {by!r}."
        )
    name, tables = by if isinstance(by, str) else next(iter(by)), {}
    for prefix, (contrasts, held) in _involved(result, [name], at).items():
        steps = effect_steps(contrasts)
        varying = [
            row
            for row, step in steps.items()
            if set(contrasts.synonyms(name)) & set(contrasts.held([step.predictor], {}))
        ]
        if varying:
            values = contrasts.subgroups(name) if isinstance(by, str) else by[name]
            groups = {
                value: outcome_effects(contrasts, contrasts.without(held, name) | {name: value}).loc[varying]
                for value in values
            }
            tables[prefix] = pd.concat(groups, names=[name]).swaplevel(0, 1).loc[varying]
    if not tables:
        raise InputError(
            f"No term of the outcome interacts with {name}, so this model gives every subgroup the same effects. "
            f"Fit one with a term such as log_variance:{name}."
        )
    return by_part(tables, "outcome")


def outcome_effects(
    contrasts: Contrasts, at: Mapping[str, Any], percentiles: tuple[float, float] | None = None
) -> pd.DataFrame:
    """The `effects` on one outcome."""
    steps = effect_steps(contrasts, percentiles)
    rows = [
        row | {"per": per, "value": value, "against": against}
        for name, value, against, per, _ in steps.values()
        for row in contrasts.rows({name: (value, against)}, contrasts.without(at, name))
    ]
    return pd.DataFrame(rows, contrasts.index(list(steps), "predictor"))


def effect_curve(result: Result, name: str, at: Mapping[str, Any] | None) -> pd.DataFrame:
    """See `Fit.effect_curve`."""
    parts = _involved(result, [name], at).items()
    return by_part({prefix: outcome_curve(contrasts, name, held) for prefix, (contrasts, held) in parts}, "outcome")


def outcome_curve(contrasts: Contrasts, name: str, at: Mapping[str, Any]) -> pd.DataFrame:
    """The `effect_curve` of one outcome."""
    require_known("predictor of the outcome", [name], contrasts.settable)
    if not contrasts.is_continuous(name):
        raise InputError(f"{name} has levels, not a curve. fit.effects() contrasts them.")
    if contrasts.is_latent(name):
        low, high = contrasts.quantiles(name, [0.005, 0.995])
    else:
        low, high = (contrasts.encoding.typical[name][end] for end in ("low", "high"))
    mean, held = contrasts.moments(name)[0], contrasts.without(at, name)
    grid = np.union1d(np.linspace(low, high, CURVE_POINTS), [mean])
    table = contrasts.differences([held | {name: value} for value in grid], held | {name: mean})
    curve = pd.DataFrame(
        table.reshape(-1, 3), contrasts.index(grid, name), [contrasts.family.linear_name, "2.5%", "97.5%"]
    )
    return curve.assign(at=in_words(others)) if (others := contrasts.held([name], held)) else curve
