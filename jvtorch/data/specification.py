"""A model's arguments, parsed and checked without any data."""

import datetime
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from jvtorch.data.columns import is_iso_date
from jvtorch.data.syntax import Factor, Term, parse_equation, parse_terms, variables
from jvtorch.density.families import FAMILIES
from jvtorch.errors import InputError, require_known

VARIANCE_NAMES = ("variance", "sd", "log_variance")
PICK = re.compile(r"(first|last)\((.*)\)")


def is_latent(name: str) -> bool:
    """Whether a name in the outcome formula stands for a subject's own effect."""
    return name in (*VARIANCE_NAMES, "level") or re.fullmatch(r"b(0|[1-9]\d?)", name) is not None


@dataclass(frozen=True, kw_only=True)
class Specification:
    """The arguments of `JointModel`, which documents them."""

    subject: str
    marker: str
    random: str = "1"
    outcome: str | None = None
    family: str = "binary"
    correlate: str = "all"
    time: str | None = None
    until: float | str | datetime.date | None = None
    reference: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, str] = field(default_factory=dict)
    rounding: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.subject, str) or not isinstance(self.time, str | None):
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
        if not self.random_terms:
            raise InputError("`random` needs at least one term; '1' gives each subject its own level.")
        if not self.marker_terms:
            raise InputError("`marker` needs at least one term on its right side; '1' is a constant mean.")
        if self.outcome is not None and not self.outcome_terms:
            raise InputError("`outcome` needs at least one term on its right side.")
        if any(PICK.fullmatch(name) for name in self.visit_variables):
            raise InputError("first() and last() belong in the outcome formula.")
        picks = any(PICK.fullmatch(name) for name in self.subject_variables)
        if self.time is None and (self.until is not None or picks):
            raise InputError("`until`, first() and last() need the model's `time` column.")
        named = [*self.visit_variables, *map(source_column, self.subject_variables)]
        require_known("column in `reference`:", self.reference, named)

    def arguments(self) -> dict[str, Any]:
        """The arguments that rebuild this model."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _marker(self) -> tuple[Factor, list[Term]]:
        return parse_equation(self.marker, "marker")

    @cached_property
    def _outcome(self) -> tuple[Factor | None, list[Term]]:
        return (None, []) if self.outcome is None else parse_equation(self.outcome, "outcome")

    @cached_property
    def random_terms(self) -> list[Term]:
        """The terms that vary by subject."""
        return parse_terms(self.random, "random")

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
        """The left side of the outcome formula."""
        return self._outcome[0]

    @property
    def outcome_terms(self) -> list[Term]:
        """The terms of the outcome's linear predictor."""
        return self._outcome[1]

    @property
    def until_column(self) -> str | None:
        """`until`, if it names a column and is not itself a time."""
        return self.until if isinstance(self.until, str) and not is_iso_date(self.until) else None

    @property
    def visit_variables(self) -> list[str]:
        """The columns that a visit needs, the marker's first."""
        return variables([(self.marker_response,), *self.marker_terms, *self.random_terms])

    @property
    def covariates(self) -> list[str]:
        """The observed predictors of the outcome."""
        return [name for name in variables(self.outcome_terms) if not is_latent(name)]

    @property
    def subject_variables(self) -> list[str]:
        """The outcome's own columns, then its observed predictors."""
        response = self.outcome_response.variables if self.outcome_response else []
        return list(dict.fromkeys([*response, *self.covariates]))


def source_column(name: str) -> str:
    """The column behind a variable: `age` for both `age` and `first(age)`."""
    return match[2] if (match := PICK.fullmatch(name)) else name
