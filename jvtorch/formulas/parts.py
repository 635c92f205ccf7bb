"""One marker and one outcome of a composite model, each as a model of its own."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import override

from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification, is_special
from jvtorch.formulas.syntax import parse_terms
from jvtorch.formulas.terms import COURSE, Factor, Term, variables
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.survival.moving import MovingHazard

OWN_NAME = re.compile(r"b(0|[1-9]\d?)|u[1-9]\d?|level|variance|sd|log_variance|inertia")


@dataclass(frozen=True, kw_only=True)
class MarkerPart(Specification):
    """All the markers share one design of effect covariates, of which each uses its own terms."""

    shared_covariates: str = "0"
    own_covariates: str = "0"

    @cached_property
    @override
    def effect_terms(self) -> list[Term]:
        return _terms(self.shared_covariates) if self.has_effects and self.own_covariates != "0" else []

    @override
    def shifts_with(self, term: Term) -> bool:
        return term_key(term) in map(term_key, _terms(self.own_covariates))


@dataclass(frozen=True, kw_only=True)
class OutcomePart(Specification):
    """It has the first marker's formulas. An Interval() is written as a Surv() of columns that are derived from it."""

    marker_names: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()  # the columns of last_free and first_seen

    @override
    def _check_latents(self) -> None:
        """`Composite` checks each against its marker."""
        strata = [term[0] for term in self._outcome[1] if is_special(term, "strata")]
        for name in (*filter(COURSE.fullmatch, variables(self.outcome_terms)), *(each.text for each in strata)):
            if not self.has_follow_up:
                raise InputError(f"{name} is for a hazard, and {self.outcome_text} is not a survival outcome.")
            if not self.time and COURSE.fullmatch(name):
                raise InputError(f"{name} follows the marker through follow-up, so it needs the model's `time` column.")
        if len(strata) > 1 or (self.stratum and (self.stratum.variables != [self.stratum.text])):
            raise InputError("A hazard takes one strata(), of one column. Make a column that joins them.")
        if self.stratum and self.is_latent(self.stratum.text):
            raise InputError(f"{self.stratum.text} is the subject's own effect, so it cannot make strata.")
        if self.stratum and [self.stratum.text] in (variables([term]) for term in self.outcome_terms):
            raise InputError(
                f"Each level of {self.stratum.text} has a baseline of its own, so the column cannot be a term too. "
                "It may be part of an interaction."
            )

    @override
    def is_latent(self, name: str) -> bool:
        marker, _, own = name.partition(".")
        return super().is_latent(name) or (marker in self.marker_names and bool(OWN_NAME.fullmatch(own)))

    @override
    def _is_further(self, name: str) -> bool:
        return self.is_latent(name)

    @property
    @override
    def family_type(self) -> type[Family]:
        return MovingHazard if self.family == "survival" else super().family_type

    @property
    @override
    def outcome_predictors(self) -> list[str]:
        """In a hazard, the `time` column is the clock itself."""
        return [name for name in super().outcome_predictors if not (self.has_follow_up and name == self.time)]

    @property
    @override
    def stratum(self) -> Factor | None:
        return next((term[0].arguments[0] for term in self._outcome[1] if is_special(term, "strata")), None)

    @property
    @override
    def interval(self) -> list[str]:
        return [*self.ends, f"{self.ends[1]} - {self.ends[0]}"] if self.ends else []


def _terms(text: str) -> list[Term]:
    return list(filter(None, parse_terms(text, "effect_covariates", strict=False)))


def term_key(term: Term) -> frozenset[str]:
    """The same for a term in any order."""
    return frozenset(factor.text for factor in term)
