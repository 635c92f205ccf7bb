"""A model of several markers or outcomes, or with a hazard that moves, parsed and checked without any data."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Protocol

from jvtorch.errors import InputError, require_known
from jvtorch.formulas.latent import check_latent_terms
from jvtorch.formulas.parts import MarkerPart, OutcomePart, term_key
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.syntax import parse_equation
from jvtorch.formulas.terms import COURSE, Term, is_latent, source, source_column, variables
from jvtorch.outcomes.table import FAMILIES
from jvtorch.parameters.prefixes import choices_for

OF_MARKERS = (
    *("marker", "random", "variance", "random_variance", "correlate", "residual", "rounding", "distribution"),
    *("limits", "transform", "between_variance", "random_inertia", "effect_covariates"),
)
OF_OUTCOMES = ("outcome", "family", "levels", "baseline")
DEFAULTS = {each.name: getattr(Specification, each.name, None) for each in fields(Specification)}
MOST_MARKERS, MOST_OUTCOMES = 12, 12

type Model = Specification | Composite


class Specified(Protocol):
    """A `JointModel`, to the layers below it."""

    specification: Model


def specify(**arguments: Any) -> Model:
    """From the arguments of `JointModel`. It is a plain `Specification` wherever one can say the same."""
    if any(isinstance(arguments[name], Mapping) for name in (*OF_MARKERS, *OF_OUTCOMES)) or _moves(arguments):
        composite = Composite(arguments)
        if len(composite.markers) > 1 or len(composite.outcomes) > 1:
            return composite
        for group, parts in ((OF_MARKERS, composite.marker_names), (OF_OUTCOMES, composite.outcome_names)):
            arguments = arguments | {name: _own(arguments, name, next(iter(parts), "")) for name in group}
        if _moves(arguments) or any("." in name for name in composite.latent_names):
            return composite
    model = Specification(**arguments)
    check_latent_terms(model.outcome_terms)
    return model


def _moves(arguments: Mapping[str, Any]) -> bool:
    if arguments["outcome"] is None:
        return False
    left, terms = parse_equation(arguments["outcome"], "outcome")
    functions, names = {left.function, *(each.function for term in terms for each in term)}, variables(terms)
    has_clock = left.function == "Surv" and arguments["time"] in names
    return has_clock or bool(functions & {"Interval", "strata"}) or any(map(COURSE.fullmatch, names))


def _own(arguments: Mapping[str, Any], name: str, part: str) -> Any:
    value = arguments[name]
    return value.get(part, DEFAULTS[name]) if isinstance(value, Mapping) else value


@dataclass(frozen=True)
class Composite:
    """Its parts are keyed by the prefix of their parameters: a name and a dot, or nothing for a lone one."""

    given: dict[str, Any]

    def __post_init__(self) -> None:
        given = {name: dict(each) if isinstance(each, Mapping) else each for name, each in self.given.items()}
        object.__setattr__(self, "given", given)
        for name in ("reference", "priors"):
            if not isinstance(given[name], dict):
                raise InputError(f"`{name}` must be a dictionary.")
        self._check_names("marker", OF_MARKERS, MOST_MARKERS)
        self._check_names("outcome", OF_OUTCOMES, MOST_OUTCOMES)
        for name in set(self.marker_names) & set(self.outcome_names) - {""}:
            raise InputError(f"{name!r} names both a marker and an outcome. Rename one.")
        columns = [each.marker_response.variables[0] for each in self._plain_markers]
        for name in {name for name in columns if columns.count(name) > 1}:
            raise InputError(f"Two markers are made from the column {name!r}. Each needs measurements of its own.")
        for outcome in self.outcomes.values():
            check_latent_terms(outcome.outcome_terms)
        for name in self.latent_names:
            self._check_latent(name)
        self._check_unused()
        for group in self.competing:
            if len({each.text if (each := self.outcomes[name].follow_up[0]) else "" for name in group}) > 1:
                raise InputError("Outcomes on one time column compete, so they need the same entry.")
        parts = [*self.markers.values(), *self.outcomes.values()]
        require_known("column in `reference`:", given["reference"], [name for each in parts for name in each.referable])

    def _check_names(self, role: str, arguments: tuple[str, ...], most: int) -> None:
        names = list(self.given[role]) if isinstance(self.given[role], dict) else None
        if names is not None and not 1 <= len(names) <= most:
            raise InputError(f"`{role}` is a formula, or a dictionary of 1 to {most} formulas by name.")
        for name in names or ():
            if not (isinstance(name, str) and name.isidentifier()):
                raise InputError(f"The {role} name {name!r} must be one word, of letters, digits and underscores.")
        for name in (name for name in arguments if isinstance(self.given[name], dict)):
            if names is None:
                raise InputError(f"`{name}` is a dictionary by name, so `{role}` must be one too.")
            require_known(f"{role} in `{name}`:", self.given[name], names)

    def _check_latent(self, name: str) -> None:
        index, own = self.find(name)
        marker, course = self._plain_markers[index], COURSE.fullmatch(name)
        if course and own == "sd":
            if not marker.random_variance and len(marker.variance_terms) == 1:
                marker.require_effect(own, name)
        elif course or is_latent(own):
            marker.require_effect(own, name)

    def _check_unused(self) -> None:
        """One value for all goes to those that can use it, and some must."""
        for name in OF_OUTCOMES[1:]:
            value = self.given[name]
            is_used = any(getattr(each, name) != DEFAULTS[name] for each in self.outcomes.values())
            if not isinstance(value, dict) and value != DEFAULTS[name] and not is_used:
                raise InputError(f"{name}={value!r} describes an outcome, and this model has none that it could.")

    @classmethod
    def of(cls, model: Specification) -> Composite:
        """For a model whose data make its hazard move."""
        return cls(model.arguments())

    def arguments(self) -> dict[str, Any]:
        """The arguments that rebuild this model."""
        return dict(self.given)

    def changed(self, **changes: Any) -> Composite:
        """With other arguments."""
        return Composite(self.given | changes)

    @property
    def until_column(self) -> str | None:
        """See `Specification`."""
        return self._plain_markers[0].until_column

    @property
    def marker_names(self) -> list[str]:
        """As given; empty text for one without a name."""
        return list(self.given["marker"]) if isinstance(self.given["marker"], dict) else [""]

    @property
    def outcome_names(self) -> list[str]:
        """As given."""
        outcome = self.given["outcome"]
        return list(outcome) if isinstance(outcome, dict) else [""] * (outcome is not None)

    def _common(self, marker: str) -> dict[str, Any]:
        own = {name: _own(self.given, name, marker) for name in OF_MARKERS}
        return own | {name: self.given[name] for name in ("subject", "time", "until")}

    def _finished[Part: Specification](self, part: Part, prefix: str, **changes: Any) -> Part:
        part = replace(part, **changes, priors=choices_for(prefix, self.given["priors"]))
        return replace(
            part, reference={key: at for key, at in self.given["reference"].items() if key in part.referable}
        )

    @cached_property
    def _plain_markers(self) -> list[Specification]:
        return [Specification(**self._common(name)) for name in self.marker_names]

    @cached_property
    def outcomes(self) -> dict[str, Specification]:
        """By prefix."""
        parts = {}
        for name, prefix in zip(self.outcome_names, _prefixes(self.outcome_names), strict=True):
            own = {each: _own(self.given, each, name) for each in OF_OUTCOMES}
            own |= _as_survival(own["outcome"])
            is_survival = parse_equation(own["outcome"], "outcome")[0].function == "Surv"
            if is_survival and len(self.outcome_names) > 1 and not isinstance(self.given["family"], dict):
                own["family"] = DEFAULTS["family"]
            takes = FAMILIES["survival"].takes if is_survival else getattr(FAMILIES.get(own["family"]), "takes", ())
            for each in ("levels", "baseline"):
                if each not in takes and not isinstance(self.given[each], dict):
                    own[each] = DEFAULTS[each]
            own |= self._common(self.marker_names[0]) | {"effect_covariates": "0"}
            part = OutcomePart(**own, marker_names=tuple(self.marker_names))
            parts[prefix] = self._finished(part, prefix)
        return dict(parts)

    @cached_property
    def _own_effect_terms(self) -> list[list[Term]]:
        """By default they are those of each outcome, and its strata."""
        usual, parts = list[Term](), [*self._plain_markers, *self.outcomes.values()]
        later = {self.time, *(each.marker_response.variables[0] for each in parts)}
        later |= {name for each in parts if each.outcome_response for name in each.outcome_response.variables}
        for outcome in self.outcomes.values():
            usual += replace(outcome, effect_covariates=None, random="1", between_variance="1").effect_terms
            if outcome.stratum:
                usual += parse_equation(f"y ~ C({outcome.stratum.source})", "outcome")[1][1:]
        usual = [term for term in usual if later.isdisjoint(map(source_column, variables([term])))]
        return [
            each.effect_terms if each.effect_covariates is not None else usual * each.has_effects
            for each in self._plain_markers
        ]

    @cached_property
    def effect_terms(self) -> list[Term]:
        """Those that the means of any marker's effects depend on."""
        return list({term_key(term): term for terms in self._own_effect_terms for term in terms}.values())

    @cached_property
    def markers(self) -> dict[str, Specification]:
        """By prefix."""
        parts = zip(_prefixes(self.marker_names), self.marker_names, self._own_effect_terms, strict=True)
        shared = source(self.effect_terms)
        return {
            prefix: self._finished(
                MarkerPart(**self._common(name), shared_covariates=shared, own_covariates=source(terms)), prefix
            )
            for prefix, name, terms in parts
        }

    @property
    def latent_names(self) -> list[str]:
        """Those that the outcomes read."""
        names = (filter(each.is_latent, variables(each.outcome_terms)) for each in self.outcomes.values())
        return list(dict.fromkeys(name for each in names for name in each))

    def find(self, name: str) -> tuple[int, str]:
        """The marker that a latent name belongs to, and the name within it or the function around it."""
        names, course = self.marker_names, COURSE.fullmatch(name)
        marker, _, own = (course[2], "", course[1]) if course else name.rpartition(".")
        column = self._plain_markers[0].marker_response.variables[0]
        if len(names) == 1 and marker in ("", column):
            return 0, own
        if not marker:
            raise InputError(f"With several markers, {name} needs the name of one, as in {names[0]}.{name}.")
        require_known(f"marker in {name}:", [marker], [each or column for each in names])
        return names.index(marker), own

    @property
    def competing(self) -> list[list[str]]:
        """The prefixes of the survival outcomes, in groups that share a time column."""
        groups: dict[str, list[str]] = {}
        for prefix, outcome in self.outcomes.items():
            if duration := outcome.follow_up[1]:
                groups.setdefault(duration.text, []).append(prefix)
        return list(groups.values())

    @property
    def subject(self) -> str:
        """The id column."""
        return self.given["subject"]

    @property
    def time(self) -> Any:
        """The time column, or None or False."""
        return self.given["time"]

    @property
    def priors(self) -> Mapping[str, str]:
        """As given."""
        return self.given["priors"]

    @property
    def has_follow_up(self) -> bool:
        """Whether any outcome is one of survival."""
        return bool(self.competing)


def _prefixes(names: list[str]) -> list[str]:
    return [f"{name}." * (len(names) > 1) for name in names]


def _as_survival(formula: str) -> dict[str, Any]:
    """The arguments of an `OutcomePart` that stand for an Interval()."""
    left, _ = parse_equation(formula, "outcome")
    if left.function != "Interval":
        return {}
    *entry, last_free, first_seen = left.arguments
    if any(
        not isinstance(each.tree, ast.Name) or each.text != source_column(each.text) for each in left.arguments[-2:]
    ):
        raise InputError(f"In {left.text}, last_free and first_seen must be plain columns.")
    derived = [f"`{first_seen.text} or {last_free.text}`", f"`has {first_seen.text}`"]
    written = ", ".join([*(each.text if each.function else each.source.strip("{}") for each in entry), *derived])
    return {"outcome": f"Surv({written}) ~{formula.partition('~')[2]}", "ends": (last_free.text, first_seen.text)}
