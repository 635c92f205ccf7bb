"""A fit in words."""

import math
from collections.abc import Mapping

import pandas as pd

from jvtorch.analysis.left_out import left_out_coefficients
from jvtorch.data.composite import competing_places, ignored_events
from jvtorch.fitting.composite import CompositeBlueprint
from jvtorch.fitting.pilot import confounding
from jvtorch.fitting.result import OutcomeResult, Result
from jvtorch.markers.ordinal import RatingScale
from jvtorch.report.answer import answer, opening
from jvtorch.report.equations import (
    coefficient_meanings,
    course_meanings,
    further_meanings,
    marker_options,
    section,
    with_prefix,
)
from jvtorch.report.wording import WIDTH, wrapped


def _outcome_rows(part: OutcomeResult) -> dict[str, str]:
    data, encoding, (levels, model) = part.data, part.encoding, (part.encoding.outcome_levels, part.encoding.model)
    name = model.outcome_response.text  # type: ignore[union-attr]
    if len(levels) == 2:
        is_condition = model.interval or name not in model.response_variables
        event = name if is_condition and levels == ("0", "1") else f"{name} = {levels[1]} (against {levels[0]})"
        rows = {"outcome": f"the event is {event}: {data.classes[1]:,} of {data.with_outcome:,} subjects"}
    else:
        counts = [f"{level} ({count:,})" for level, count in zip(levels, data.classes, strict=True)]
        order = " < ".join(counts) if encoding.model.family_type.is_ordered else ", ".join(counts)
        rows = {"outcome": f"{name} of {data.with_outcome:,} subjects" + f": {order}" * bool(levels)}
    rows["outcomes left out"] = _causes(data.outcomes_left_out) + " (kept in the marker model)" * bool(
        data.outcomes_left_out
    )
    for text, knots in part.block.knots.items():
        rows[f"knots of {text.split(',')[0].removesuffix(')' * (',' not in text))})"] = ", ".join(
            f"{knot:.4g}" for knot in knots
        )
    if knots := getattr(part.block.family, "knots", []):
        rows["knots of the baseline"] = ", ".join(f"{math.exp(knot):.4g}" for knot in knots)
    return rows


def _causes(counts: dict[str, int]) -> str:
    return "; ".join(f"{count:,} {cause}" for cause, count in counts.items()) or "none"


def data_rows(result: Result) -> dict[str, str]:
    """The data used and left out."""
    data, encoding, rows = result.data, result.blueprint.encoding, dict[str, str]()
    for prefix, marker in result.markers.items():
        rows |= with_prefix(prefix, _marker_rows(marker))
    if data.subjects_left_out:
        rows["subjects left out"] = _causes(data.subjects_left_out)
    for prefix, outcome in result.outcomes.items():
        rows |= with_prefix(prefix, _outcome_rows(outcome))
    for group in (group for group in competing_places(encoding) if len(group) > 1):
        rows["; ".join([*result.outcomes][place][:-1] for place in group)] = "compete: each ends the others' follow-up"
    if isinstance(result.blueprint, CompositeBlueprint):
        covariates = {name for each in encoding.model.outcomes.values() for name in each.covariates}
        for name in encoding.changing:
            is_running = name in encoding.rates and name not in covariates
            rows[f"{name} changes"] = (
                f"runs on with {encoding.time}" if is_running else "its last value is carried forward"
            )
    if not encoding.model.time:
        rows["order of visits"] = f"by {encoding.time}, for want of `time`" if encoding.time else "none, without `time`"
    if data.date_columns:
        rows["dates"] = f"{', '.join(data.date_columns)}: in days since 1970-01-01"
    return rows


def _marker_rows(result: Result) -> dict[str, str]:
    data, encoding = result.data, result.blueprint.encoding
    rows = {"used": f"{data.visits:,} visits of {data.subjects:,} subjects"}
    if data.without_visits:
        rows["used"] += f", {data.without_visits:,} of them with no usable visit"
    rows["visits left out"] = _causes(data.visits_left_out)
    if data.floored:
        step = result.blueprint.floor.rounding
        rows["floored"] = (
            f"{data.floored:,} {'subject varies' if data.floored == 1 else 'subjects vary'} too little to measure "
            f"(the marker's rounding step is {step:.3g})"
        )
    if data.censored:
        rows["censored"] = f"{data.censored:,} visits ({data.censored / data.visits:.0%}) are at or beyond `limits`"
    if isinstance(curve := result.blueprint.joint.curve, RatingScale):
        fixed = [[*curve.cutpoints.items()][place] for place in curve.anchors]
        rows["fixed, to set the scale"] = ", ".join(f"{name} = {knot:g}" for name, knot in fixed)
    elif curve:
        rows["fixed, to set the scale"] = "the transform keeps {:g} and {:g}".format(
            *(curve.knots[at] for at in curve.anchors)
        )
    if encoding.model.random_inertia:
        own = result.blueprint.joint.residuals
        spacing = (
            "visits are evenly spaced, so inertia" if own.inertia == "signed" else "gaps are uneven, so no inertia"
        )
        rows["median gap"] = f"{own.gap:.4g}; {spacing} may be negative"
    return rows


def method_line(result: Result) -> str:
    """How the draws were made."""
    run, (chains, draws, _) = result.run, result.draws.shape
    how = {
        "hmc": f"HMC, {chains} chains of {draws:,} draws, seed {run.seed}",
        "svi": f"SVI, {run.warmup:,} steps, {draws:,} draws, seed {run.seed}",
        "ml": "maximum likelihood (no priors)",
    }[run.method]
    has_nodes = result.blueprint.joint.markers[0].layout.random_variance
    nodes = ", collapsed integral" + f" with {run.rule.nodes} nodes" * has_nodes
    if run.rule.by_points:
        nodes = f", {run.rule.nodes} {'renewed' if run.method == 'hmc' else 'fixed'} points a subject"
    if isinstance(result.blueprint, CompositeBlueprint) and result.blueprint.encoding.model.competing:
        nodes += f", {result.blueprint.hazard_nodes} nodes in the hazard"
    return f"{how}, on {run.device}, {'compiled' if run.compiled else 'not compiled'}{nodes}"


def repeating(result: Result) -> str:
    """The options that give the same draws, where the fit has kept them."""
    options = ", ".join(f"{name}={value!r}" for name, value in (result.run.options or {}).items())
    return options and f"To repeat it: {options}"


def verdict(result: Result) -> str:
    """Whether to rely on the estimates, and what to do if not."""
    table, is_hmc = result.summary, result.run.method == "hmc"
    if result.problems and is_hmc:
        return (
            f"NOT CONVERGED: {'; '.join(result.problems)}. Do not report these estimates. Ask for more draws "
            "(with a checkpoint that extends this run), simplify the model or tighten its priors."
        )
    if result.problems:
        return f"NOT CONVERGED, and cannot be trusted: {'; '.join(result.problems)}. Use method='hmc'."
    if result.maximum is not None:
        criteria = ", ".join(f"{name} {value:,.3f}" for name, value in result.criteria.items())
        return f"Converged: {criteria}. `mean` is the estimate and `sd` its standard error; intervals are Wald's."
    if is_hmc:
        return (
            f"Converged: R-hat is at most {table['r_hat'].max():.3f}, bulk ESS at least {table['ess_bulk'].min():,.0f} "
            f"and tail ESS at least {table['ess_tail'].min():,.0f}, with no divergences."
        )
    return (
        f"Converged: Pareto k-hat is {result.run.pareto_k:.2f}. SVI is an approximation; use HMC for numbers to report."
    )


def cautions(result: Result) -> list[str]:
    """What a reader must know of a fit, even if it has converged."""
    notes = [prior_note(result)]
    for marker in (each for each in result.blueprint.markers if each.weakly_identified):
        notes.append(
            "Barely identified: only the differences among the subjects' variances tell their coefficients from their "
            f"residuals. {confounding(marker.encoding)}"
        )
    if result.maximum is not None and result.maximum.boundary:
        notes.append(
            f"On the boundary: {', '.join(result.maximum.boundary)}. Wald intervals do not hold there, and the other "
            "standard errors take it as known. Simplify the model, or use method='hmc'."
        )
    return list(filter(None, notes))


def readings(result: Result) -> list[str]:
    """How the model's own terms could mislead, however well it is estimated."""
    encoding, notes = result.blueprint.encoding, []
    for prefix, term, name, correlation in left_out_coefficients(result):
        cure = " or the marker's value()" * bool(encoding.model.outcomes[prefix].has_follow_up and encoding.model.time)
        notes.append(
            f"Caution: the {prefix.replace('.', ' ')}outcome has {term} but not {name}, which is correlated with the "
            f"log variance ({correlation:.2f}). {term} may be taking the credit for {name}. "
            f"Add {name}{cure}, and compare."
        )
    for ignored in filter(None, (ignored_events(encoding, group) for group in competing_places(encoding))):
        notes.append(
            f"Caution: {ignored} is taken as censoring. Hazard ratios are then cause-specific, and risks are of a "
            "world without it. For cumulative incidence, give `outcome` a formula for each cause."
        )
    return notes


def prior_note(result: Result) -> str:
    """Names the coefficients that the prior is deciding; empty if there are none."""
    if not result.prior_led:
        return ""
    names = ", ".join(result.prior_led)
    return f"The prior is deciding {names}: another prior would change these estimates or their intervals materially."


def format_summary(summary: pd.DataFrame) -> pd.DataFrame:
    """A summary as text, each row to three digits of its SD."""
    rows = {}
    for name, row in summary.iterrows():
        digits = 2 - math.floor(math.log10(row["sd"])) if 0 < row["sd"] < math.inf else 3
        style = f",.{max(digits, 0)}f" if digits <= 7 else ".2e"
        styles = dict.fromkeys(["mean", "sd", "2.5%", "97.5%"], style) | {
            "ess_bulk": ",.0f",
            "ess_tail": ",.0f",
            "r_hat": ".3f",
        }
        rows[name] = {
            column: format(row[column], style).replace("nan", "-") for column, style in styles.items() if column in row
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def describe_result(result: Result, failed: Mapping[str, str] | None) -> str:
    """The answer and any `failed` checks, then the model in brief, the data, the estimates and the verdict."""
    model, formulas, own = result.blueprint.encoding.model, dict[str, str](), dict[str, str]()
    for prefix, marker in result.markers.items():
        encoding, part = marker.blueprint.encoding, marker.blueprint.encoding.model
        rows = {"marker": part.marker} | ({"variance": part.variance} if len(part.variance_terms) > 1 else {})
        rows |= {"between_variance": part.between_variance} if part.between_terms else {}
        formulas |= with_prefix(prefix, rows | marker_options(part))
        slopes = further_meanings(part, encoding.own_variance.names if encoding.own_variance else [])
        own |= with_prefix(prefix, coefficient_meanings(part, encoding.random.names) | slopes)
    written = model.arguments()["outcome"]
    for (prefix, part), text in zip(
        model.outcomes.items(), written.values() if isinstance(written, dict) else [written], strict=False
    ):
        formulas[f"{prefix}outcome"] = text
        formulas[f"{prefix}family"] = f"{part.family}; fit.effects() gives each {part.family_type.effect_scale}"
    if any(each.marker.shifts.pairs for each in result.blueprint.joint.markers):
        formulas["effect_mean"] = "how covariates shift each effect's mean; `random_sd` is the spread that is left"
    lines = section(f"Joint model fitted by {method_line(result)}", formulas | own | course_meanings(model))[1:]
    lines += section("Data", data_rows(result))
    lines += ["", *_within_width(format_summary(result.summary))]
    first, last = [*answer(result), *opening(result, failed)], [verdict(result), *cautions(result), *readings(result)]
    last += filter(None, [repeating(result)])
    return "\n".join([*map(wrapped, first), "", *lines, "", *map(wrapped, last)])


@pd.option_context("display.max_colwidth", None)
def _within_width(table: pd.DataFrame) -> list[str]:
    """Long names push out the ESS columns, whose least values the verdict gives."""
    for column in ("ess_tail", "ess_bulk"):
        if len(table.to_string().partition("\n")[0]) > WIDTH - 2:
            table = table.drop(columns=column, errors="ignore")
    return [line.rstrip() for line in table.to_string(line_width=WIDTH).splitlines()]
