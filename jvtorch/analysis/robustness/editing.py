"""Change a model's arguments, whether or not its markers and outcomes have names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from jvtorch.formulas.composite import DEFAULTS, Model
from jvtorch.formulas.design import spline_argument
from jvtorch.formulas.latent import is_latent_factor, knot_setting
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.syntax import parse_equation
from jvtorch.parameters.priors import group_of


class Variant(NamedTuple):
    """All that a refit needs. Each method gives a changed copy."""

    arguments: dict[str, Any]
    visits: pd.DataFrame
    subjects: pd.DataFrame | None
    prior_width: float = 1.0

    def changed(self, **changes: Any) -> Variant:
        """With other values of whole arguments."""
        return self._replace(arguments=self.arguments | changes)

    def own(self, role: str, place: int, name: str) -> Any:
        """An argument's value for one marker or outcome."""
        value = self.arguments[name]
        return value.get([*self.arguments[role]][place], DEFAULTS[name]) if isinstance(value, dict) else value

    def with_own(self, role: str, place: int, **changes: Any) -> Variant:
        """With other values for one marker or outcome."""
        if not isinstance(names := self.arguments[role], dict):
            return self.changed(**changes)
        every = {name: {key: self.own(role, at, name) for at, key in enumerate(names)} for name in changes}
        return self.changed(**{name: every[name] | {[*names][place]: value} for name, value in changes.items()})

    def with_terms(self, role: str, place: int, name: str, terms: Sequence[str]) -> Variant:
        """With more terms in one formula."""
        return self.with_own(role, place, **{name: " + ".join([self.own(role, place, name), *terms])})

    def with_free_knots(self, model: Model) -> Variant:
        """For a changed marker model, under which knots that were given may miss the subjects' effects."""
        variant = self
        for place, part in enumerate(model.outcomes.values()):
            variant = variant.with_own(
                "outcome", place, outcome=with_counted_knots(variant.own("outcome", place, "outcome"), part)
            )
        return variant

    def with_more_effects(self) -> Variant:
        """Without the priors that were written for the old number of them."""
        priors = self.arguments["priors"].items()
        return self.changed(
            priors={
                key: text
                for key, text in priors
                if group_of(key) != "covariance" and not key.startswith("random_corr[")
            }
        )


def with_counted_knots(formula: str, part: Specification) -> str:
    """An outcome's formula, with the number of knots in place of those given for a spline in own effects."""
    splines = (
        each for term in part.outcome_terms for each in term if each.function == "rcs" and is_latent_factor(each)
    )
    counted = {
        each.text: (spline_argument(each), knots)
        for each in splines
        if not isinstance(knots := knot_setting(each), int)
    }
    if not counted:
        return formula
    words = {text: f"rcs({argument}, knots={len(knots)})" for text, (argument, knots) in counted.items()}
    left, terms = parse_equation(formula, "outcome")
    written = [":".join(words.get(factor.text, factor.source) for factor in term) or "1" for term in terms]
    return f"{left.source} ~ 0 + {' + '.join(written)}"
