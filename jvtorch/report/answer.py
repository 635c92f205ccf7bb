"""What a fit found, in a sentence and in the user's words."""

import math
import re
from collections.abc import Mapping

import torch

from jvtorch.analysis.checks.advice import PILE_FIRST
from jvtorch.analysis.contrasts import in_words
from jvtorch.analysis.variability import PERCENTILES, Effect, variability_effects
from jvtorch.data.composite import AnyEncoding
from jvtorch.fitting.result import Result
from jvtorch.formulas.terms import variables
from jvtorch.report.names import Names
from jvtorch.report.wording import listed, number, with_interval


def names_of(encoding: AnyEncoding, effect: Effect, labels: Mapping[str, str] | None) -> Names:
    """For an effect's marker and outcome."""
    prefixes = [*encoding.model.markers][effect.marker], [*encoding.model.outcomes][effect.outcome]
    return Names(encoding, labels, prefixes[0][:-1], prefixes[1][:-1])


def measure(names: Names, effect: Effect) -> str:
    """`odds ratio of stroke`."""
    event = f"{names.outcome} = {effect.level} against {names.levels[0]}" if effect.level else names.event
    event = names.outcome if names.levels == ("0", "1") else event
    return f"{names.family.effect_scale} of {event}"


def on_scale(names: Names, effect: Effect) -> list[float]:
    """The estimate and its interval, as ratios where the family has those."""
    values = [effect.estimate, effect.low, effect.high]
    return [math.exp(min(each, 700)) for each in values] if names.family.effect_scale.endswith("ratio") else values


def _spreads(names: Names, sds: tuple[float, float]) -> tuple[str, str, str]:
    """The marker without its unit, what its spread is called, and the two of them with that unit."""
    unit = re.fullmatch(r"(.*?)\s+\((.*)\)", names.modelled)
    is_recorded = unit and names.modelled == names.labels.get(names.encoding.model.marker_response.variables[0])
    word = "scale" if names.encoding.model.distribution == "student_t" else "SD"
    both = f"{number(sds[0])} against {number(sds[1])}"
    return (unit[1], word, f"{both} {unit[2]}") if unit and is_recorded else (names.modelled, word, both)


def _of_effect(names: Names, effect: Effect) -> str:
    marker, word, sds = _spreads(names, effect.sds)
    others = [
        name
        for name in variables(names.of_outcome.model.outcome_terms)
        if name != effect.term and name not in effect.held
    ]
    finding = "predicts" if effect.is_clear else "does not clearly predict"
    estimate, low, high = on_scale(names, effect)
    return (
        f"How much {marker} fluctuates {finding} {names.outcome}: comparing subjects at the 90th and the 10th "
        f"percentile ({word} {sds}), the {measure(names, effect)} is "
        + with_interval(estimate, low, high, "95% interval ")
        + f" at {in_words(effect.held, names.of)}" * bool(effect.held)
        + f", adjusted for {listed([names.of(name) for name in others])}" * bool(others)
        + "."
    )


def answer(
    result: Result, labels: Mapping[str, str] | None = None, withheld: Mapping[str, set[str]] | None = None
) -> list[str]:
    """A sentence for each variability effect, or else for each marker. `withheld` are the rare predictors."""
    encoding, found = result.blueprint.encoding, []
    for effect in variability_effects(result):
        names = names_of(encoding, effect, labels)
        is_rare = not set(effect.held).isdisjoint((withheld or {}).get(names.outcome_prefix, ()))
        found.append(
            "The variability effect is that of a small group, and is withheld."
            if is_rare
            else _of_effect(names, effect)
        )
    latents = result.blueprint.joint.layout.latents
    for prefix in () if found else result.markers:
        names = Names(encoding, labels, prefix[:-1])
        if own := latents.get(f"{prefix}sd"):
            high, low = own(result.spread.quantiles(own.place, torch.tensor(PERCENTILES, dtype=torch.float64))).tolist()
            marker, word, sds = _spreads(names, (high, low))
            found.append(f"Subjects at the 90th and the 10th percentile fluctuate in {marker} with {word} {sds}.")
        else:
            found.append(f"This model gives all subjects the same variance of {names.modelled}.")
    return found


def opening(result: Result, failed: Mapping[str, str] | None) -> list[str]:
    """What must be said beside the `answer`."""
    warnings = ["NOT CONVERGED: do not report this. The reasons are below."] * bool(result.problems)
    if failed:
        notes = (
            each.removeprefix("try ")
            for note in failed.values()
            for each in note.split("; ")
            if each.startswith("try ")
        )
        options = [note.split(" or ") for note in notes if not note.startswith(PILE_FIRST)]
        likeliest = dict.fromkeys(each[0] for each in options)
        others = dict.fromkeys(other for each in options for other in each[1:] if other not in likeliest)
        warnings.append(
            f"FAILED CHECKS: the model does not reproduce the data in {listed([f"'{name}'" for name in failed])}. "
            "The result may be wrong."
            + f" Try {listed(list(likeliest))}" * bool(likeliest)
            + f"; or else {' or '.join(others)}" * bool(others)
            + "." * bool(likeliest)
        )
    return warnings
