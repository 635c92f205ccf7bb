"""A model's arguments, parsed and checked without any data."""

import datetime
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

from jvtorch.errors import InputError, require_known
from jvtorch.formulas.syntax import parse_equation, parse_terms
from jvtorch.formulas.terms import COURSE, PICK, VARIANCE_NAMES, Factor, Term, is_latent, source_column, variables
from jvtorch.markers.table import DISTRIBUTIONS
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.table import FAMILIES
from jvtorch.values.columns import is_iso_date, label


@dataclass(frozen=True, kw_only=True)
class Specification:
    """The arguments of `JointModel`, which documents them."""

    subject: str
    marker: str
    random: str = "1"
    outcome: str | None = None
    family: str = "binary"
    variance: str = "1"
    random_variance: bool | str = True
    correlate: str = "all"
    time: str | Literal[False] | None = None
    residual: str = "independent"
    until: float | str | datetime.date | None = None
    reference: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, str] = field(default_factory=dict)
    rounding: float | None = None
    levels: Sequence[Any] | None = None
    baseline: str = "spline"
    effect_covariates: str | None = None
    distribution: str = "normal"
    limits: Sequence[float | str | None] | None = None
    transform: str | None = None
    between_variance: str = "1"
    random_inertia: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.subject, str) or not (isinstance(self.time, str | None) or self.time is False):
            raise InputError("`subject` and `time` are column names, in strings.")
        for name in ("reference", "priors"):
            if not isinstance(getattr(self, name), Mapping):
                raise InputError(f"`{name}` must be a dictionary.")
            object.__setattr__(self, name, dict(getattr(self, name)))
        require_known("family", [self.family], FAMILIES)
        require_known("`correlate` option", [self.correlate], ("all", "coefficients", "none"))
        if self.rounding is not None and not (isinstance(self.rounding, numbers.Real) and 0 <= self.rounding < 1e300):
            raise InputError(f"`rounding` is the marker's rounding step, zero or more; it is {self.rounding!r}.")
        if not isinstance(self.until, numbers.Real | str | datetime.date | None) or self.until != self.until:
            raise InputError(f"`until` is a time or the name of a column; it is {self.until!r}.")
        require_known("`residual` option", [self.residual], ("independent", "ar1", "unstructured"))
        require_known("`baseline` option", [self.baseline], ("spline", "weibull"))
        self._check_marker()
        if self.residual != "independent" and not self.time:
            raise InputError(f"residual={self.residual!r} needs the model's `time` column.")
        if () not in self.variance_terms:
            raise InputError("`variance` needs its intercept, which is the mean log variance. Leave out the 0.")
        if not self.marker_terms:
            raise InputError("`marker` needs at least one term on its right side; '1' is a constant mean.")
        on_the_right = [*self.marker_terms, *self.random_terms, *self.variance_terms, *self.outcome_terms]
        on_the_right += [*self.effect_terms, *self.own_variance_terms, *self.between_terms]
        for factor in [self.marker_response, *(factor for term in on_the_right for factor in term)]:
            if factor.arguments:
                is_left = factor.function in ("Surv", "Interval")
                place = "the left side" if is_left else "a term of its own on the right side"
                raise InputError(f"{factor.text} belongs in `outcome`, as {place}.")
        if self.outcome is not None:
            self._check_outcome()
        else:
            for name in ("family", "levels", "baseline"):
                if getattr(self, name) != getattr(Specification, name):
                    raise InputError(
                        f"{name}={getattr(self, name)!r} describes the outcome, and this model has none. Give "
                        f"`outcome`, or leave `{name}` out. The marker's own is `distribution`."
                    )
        for name in filter(self._follows_from_effects, variables(self.effect_terms)):
            raise InputError(f"`effect_covariates` takes what is known of a subject beforehand, and {name} is not.")
        if self.effect_terms and self.effect_covariates and not self.has_effects:
            raise InputError("With random='0' and random_variance=False, `effect_covariates` has no effect to shift.")
        if any(PICK.fullmatch(name) for name in self.visit_variables):
            raise InputError("first() and last() belong in the outcome formula.")
        picks = any(PICK.fullmatch(name) for name in self.subject_variables)
        if not self.time and (self.until is not None or picks):
            raise InputError("`until`, first() and last() need the model's `time` column.")
        for name in filter(COURSE.fullmatch, self.visit_variables):
            raise InputError(f"{name} belongs in the formula of a survival outcome.")
        require_known("column in `reference`:", self.reference, self.referable)

    @property
    def referable(self) -> list[str]:
        """The columns that may have a reference level."""
        return [*self.visit_variables, *map(source_column, self.subject_variables)]

    def _check_marker(self) -> None:
        require_known("distribution", [self.distribution], DISTRIBUTIONS)
        require_known("transform", [self.transform] * (self.transform is not None), ["spline"])
        if not isinstance(self.random_variance, bool | str):
            raise InputError(f"`random_variance` is true or false, or a formula; it is {self.random_variance!r}.")
        if isinstance(self.random_variance, str):
            if (terms := parse_terms(self.random_variance, "random_variance")) and () not in terms:
                raise InputError("`random_variance` needs its intercept, the subject's log variance. Leave out the 0.")
            object.__setattr__(self, "random_variance", self.random_variance if len(terms) > 1 else bool(terms))
        if not isinstance(self.random_inertia, bool):
            raise InputError(f"`random_inertia` is true or false; it is {self.random_inertia!r}.")
        if self.random_inertia and self.residual != "ar1":
            raise InputError("`random_inertia` is each subject's own serial correlation, so it needs residual='ar1'.")
        if self.between_terms and not self.random_terms:
            raise InputError("With random='0' subjects share one curve, so `between_variance` has nothing to widen.")
        object.__setattr__(self, "limits", _parse_limits(self.limits))
        if self.distribution == "ordinal" and (self.limits or self.transform):
            raise InputError(
                "distribution='ordinal' learns its own ends and spacing, so it takes no `limits` or `transform`."
            )
        if self.residual != "independent" and (self.limits or self.distribution == "ordinal"):
            raise InputError(
                f"{'`limits`' if self.limits else 'An ordinal marker'} cannot go with residual={self.residual!r}: a "
                "value known only to lie in a range leaves no residual to carry over."
            )

    def _check_outcome(self) -> None:
        left = self._outcome[0]
        assert left is not None
        if left.function == "Surv" and self.family == "binary":
            object.__setattr__(self, "family", "survival")
        if (left.function == "Surv") != ("Surv" in self.family_type.takes) or left.function in ("offset", "strata"):
            raise InputError(
                f"family={self.family!r} does not go with the outcome {left.text}. A survival outcome, and no other, "
                "is written Surv(time, event) or Surv(entry, time, event)."
            )
        if self.has_follow_up and self.time is None:
            raise InputError(
                "A survival outcome needs `time`, the column of the visits' times on the clock of Surv(), so that "
                "visits after the event are left out. If every visit came before follow-up began, say time=False."
            )
        if not self.outcome_terms:
            raise InputError("`outcome` needs at least one term on its right side.")
        if self.family_type.hides_intercept and () not in self.outcome_terms:
            raise InputError(f"family={self.family!r} takes care of the intercept itself. Leave out the 0.")
        if self.offsets and "offset" not in self.family_type.takes:
            raise InputError(f"offset() is for counts, not for family={self.family!r}.")
        if self.baseline != "spline" and "baseline" not in self.family_type.takes:
            raise InputError(f"`baseline` is for a survival outcome, not for family={self.family!r}.")
        if self.levels is not None:
            if "levels" not in self.family_type.takes:
                raise InputError(f"`levels` is for an ordinal or nominal outcome, not for family={self.family!r}.")
            if not isinstance(self.levels, list | tuple) or len(set(map(label, self.levels))) < len(self.levels):
                raise InputError(f"`levels` is a list of the outcome's classes, each once; it is {self.levels!r}.")
            object.__setattr__(self, "levels", list(map(label, self.levels)))
        for name in filter(self.is_latent, [*left.variables, *variables([tuple(self.offsets)])]):
            raise InputError(f"{name} is the subject's own effect, so it can only be a predictor.")
        self._check_latents()

    def _check_latents(self) -> None:
        for name in filter(is_latent, variables(self.outcome_terms)):
            self.require_effect(name, name)

    def require_effect(self, own_name: str, written: str) -> None:
        """Refuse a latent name whose kind of effect this marker's subjects lack."""
        if own_name in VARIANCE_NAMES and not self.random_variance:
            raise InputError(f"The outcome uses {written}, but with random_variance=False all subjects have the same.")
        if own_name not in VARIANCE_NAMES and not self.random_terms:
            raise InputError(f"The outcome uses {written}, but with random='0' subjects have no coefficients.")

    def is_latent(self, name: str) -> bool:
        """Whether a name in the outcome formula is a subject's own effect. u1 and inertia need their option."""
        is_slope = bool(self.own_variance_terms) and re.fullmatch(r"u[1-9]\d?", name) is not None
        return is_latent(name) or is_slope or (self.random_inertia and name == "inertia")

    def _is_further(self, name: str) -> bool:
        return self.is_latent(name) and not is_latent(name)

    def shifts_with(self, term: Term) -> bool:
        """Whether the means of this marker's effects depend on one of `effect_terms`."""
        return True

    @property
    def markers(self) -> dict[str, Specification]:
        """By prefix, as a `Composite` has them."""
        return {"": self}

    @property
    def outcomes(self) -> dict[str, Specification]:
        """By prefix."""
        return {} if self.outcome is None else {"": self}

    @property
    def stratum(self) -> Factor | None:
        """What is inside strata()."""
        return None

    @property
    def interval(self) -> list[str]:
        """For an event that is not seen when it happens: the columns of last_free and first_seen, and their gap."""
        return []

    @property
    def has_effects(self) -> bool:
        """Whether subjects have any of their own."""
        return bool(self.random_terms or self.random_variance or self.random_inertia)

    @property
    def beyond_normal(self) -> list[str]:
        """The arguments in use that rule out the collapsed integral."""
        names = ("distribution", "limits", "transform", "random_inertia")
        changed = [name for name in names if getattr(self, name) != getattr(Specification, name)]
        return (
            changed
            + ["between_variance"] * bool(self.between_terms)
            + ["random_variance"] * bool(self.own_variance_terms)
        )

    @property
    def limit_columns(self) -> list[str]:
        """Those that `limits` names."""
        return [each for each in self.limits or () if isinstance(each, str)]

    @property
    def family_type(self) -> type[Family]:
        """The class of the outcome's family."""
        return FAMILIES[self.family]

    @property
    def has_follow_up(self) -> bool:
        """Whether the outcome is written with Surv()."""
        return self.follow_up[1] is not None

    def arguments(self) -> dict[str, Any]:
        """The arguments that rebuild this model."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def changed(self, **changes: Any) -> Specification:
        """With other arguments."""
        return replace(self, **changes)

    @cached_property
    def _marker(self) -> tuple[Factor, list[Term]]:
        return parse_equation(self.marker, "marker")

    @cached_property
    def _outcome(self) -> tuple[Factor | None, list[Term]]:
        if self.outcome is None:
            return None, []

        def marked(factor: Factor) -> Factor:
            return replace(factor, further=tuple(filter(self._is_further, factor.variables)))

        left, terms = parse_equation(self.outcome, "outcome")
        return left, [tuple(map(marked, term)) for term in terms]

    @cached_property
    def random_terms(self) -> list[Term]:
        """The terms that vary by subject."""
        return parse_terms(self.random, "random")

    @cached_property
    def variance_terms(self) -> list[Term]:
        """The terms of the log residual variance."""
        return parse_terms(self.variance, "variance")

    @cached_property
    def own_variance_terms(self) -> list[Term]:
        """The terms whose slopes in the log variance vary by subject."""
        is_formula = isinstance(self.random_variance, str)
        return list(filter(None, parse_terms(str(self.random_variance), "random_variance"))) if is_formula else []

    @cached_property
    def between_terms(self) -> list[Term]:
        """The terms of the log variance between subjects, without an intercept."""
        return list(filter(None, parse_terms(self.between_variance, "between_variance")))

    @cached_property
    def effect_terms(self) -> list[Term]:
        """The terms that the effects' means depend on, without an intercept.

        By default they are the outcome's observed terms, and covariates that it has only in an interaction.
        """
        if self.effect_covariates is not None:
            return list(filter(None, parse_terms(self.effect_covariates, "effect_covariates")))
        terms: list[Term] = []
        for term in sorted(self.outcome_terms, key=lambda term: any(map(self.is_latent, variables([term])))):
            part = tuple(factor for factor in term if not any(map(self._follows_from_effects, factor.variables)))
            if part and (part == term or not set(variables([part])) <= set(variables(terms))):
                terms.append(part)
        return terms if self.has_effects else []

    def _follows_from_effects(self, name: str) -> bool:
        event = self.outcome_response.variables if self.outcome_response else []
        return self.is_latent(name) or source_column(name) in [self.marker_response.variables[0], *event]

    @property
    def marker_response(self) -> Factor:
        """The left side of the marker formula."""
        return self._marker[0]

    @property
    def marker_terms(self) -> list[Term]:
        """The terms of the population mean."""
        return self._marker[1]

    @property
    def outcome_response(self) -> Factor | None:
        """The left side of the outcome formula, or the event within Surv()."""
        left = self._outcome[0]
        return left.arguments[-1] if left and left.arguments else left

    @property
    def outcome_text(self) -> str:
        """The left side of the outcome formula, whole."""
        return self._outcome[0].text if self._outcome[0] else ""

    @property
    def follow_up(self) -> tuple[Factor | None, Factor | None]:
        """The entry and the time within Surv()."""
        left = self._outcome[0]
        *_, entry, time = None, None, *(left.arguments[:-1] if left else ())
        return entry, time

    @property
    def outcome_terms(self) -> list[Term]:
        """The terms of the outcome's linear predictor."""
        return [term for term in self._outcome[1] if not (is_special(term, "offset") or is_special(term, "strata"))]

    @property
    def offsets(self) -> list[Factor]:
        """What is inside each offset()."""
        return [term[0].arguments[0] for term in self._outcome[1] if is_special(term, "offset")]

    @property
    def until_column(self) -> str | None:
        """`until`, if it names a column and is not itself a time."""
        return self.until if isinstance(self.until, str) and not is_iso_date(self.until) else None

    @property
    def visit_variables(self) -> list[str]:
        """The columns that a visit needs, the marker's first."""
        return list(dict.fromkeys([*self.marker_response.variables, *self.marker_predictors]))

    @property
    def spread_terms(self) -> list[Term]:
        """The terms of the variances within and between subjects."""
        return [*self.variance_terms, *self.own_variance_terms, *self.between_terms]

    @property
    def marker_predictors(self) -> list[str]:
        """The columns that a visit's distribution depends on."""
        names = variables([*self.marker_terms, *self.random_terms, *self.spread_terms])
        return list(dict.fromkeys([*names, *[str(self.time)] * (self.residual != "independent")]))

    @property
    def covariates(self) -> list[str]:
        """The observed predictors of the outcome, offsets included."""
        return [name for name in variables([*self.outcome_terms, tuple(self.offsets)]) if not self.is_latent(name)]

    @property
    def response_variables(self) -> list[str]:
        """The columns on the outcome formula's left side."""
        return [*self._outcome[0].variables, *self.interval[2:]] if self._outcome[0] else []

    @property
    def outcome_predictors(self) -> list[str]:
        """The columns that the outcome's distribution depends on."""
        return list(dict.fromkeys([*self.covariates, *(self.stratum.variables if self.stratum else [])]))

    @property
    def outcome_variables(self) -> list[str]:
        """The outcome's own columns, then its observed predictors: what a subject needs for its outcome to count."""
        return list(dict.fromkeys([*self.response_variables, *self.outcome_predictors]))

    @property
    def subject_predictors(self) -> list[str]:
        """The observed predictors of the outcome and of the subject effects."""
        return list(dict.fromkeys([*self.outcome_predictors, *variables(self.effect_terms)]))

    @property
    def subject_variables(self) -> list[str]:
        """The outcome's own columns, then the subject-level predictors."""
        return list(dict.fromkeys([*self.response_variables, *self.subject_predictors]))


def is_special(term: Term, function: str) -> bool:
    """Whether a term is a call of this function, alone."""
    return len(term) == 1 and term[0].function == function


def _parse_limits(limits: Any) -> list[float | str | None] | None:
    """An infinite limit is none, which is how a config says so."""
    if limits is None:
        return None
    is_pair = isinstance(limits, list | tuple) and len(limits) == 2
    if not is_pair or any(not isinstance(each, numbers.Real | str | None) or isinstance(each, bool) for each in limits):
        raise InputError(f"`limits` is (low, high), each a number, a column or None; it is {limits!r}.")
    low, high = (each if isinstance(each, str | None) else float(each) for each in limits)
    least, most = (each if isinstance(each, float) else end for each, end in ((low, -math.inf), (high, math.inf)))
    if not least < most:
        raise InputError(f"`limits` is (low, high), with the low one below the high one; it is {limits!r}.")
    pair = [None if each in (-math.inf, math.inf) else each for each in (low, high)]
    return None if pair == [None, None] else pair
