"""Models and fits in words."""

import math
import textwrap

import pandas as pd

from jvtorch.effects import covariance
from jvtorch.fitting.pilot import confounding
from jvtorch.fitting.result import Result
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import BASES, Term, is_latent, variables
from jvtorch.joint.prior import GROUPS
from jvtorch.markers import between, coefficients, ordinal, residuals, transform
from jvtorch.markers.ordinal import RatingScale
from jvtorch.markers.table import DISTRIBUTIONS
from jvtorch.outcomes.parameters import DEFAULT_PRIOR
from jvtorch.parameters.priors import group_of
from jvtorch.values.columns import label

WIDTH = 110
MEANINGS = {
    "level": "the subject's own mean curve, averaged over the cohort's visits",
    "variance": "the subject's residual variance, in the marker's units squared",
    "sd": "the subject's residual standard deviation",
    "log_variance": "the natural log of the subject's residual variance",
}


def _sum(terms: list[Term]) -> str:
    return " + ".join(":".join(factor.text for factor in term) or "1" for term in terms)


def _section(title: str, rows: dict[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return ["", title, *(f"  {name:<{width}}  {text}" for name, text in rows.items())] if rows else []


def _options(model: Specification) -> dict[str, str]:
    """What each option of the marker does to the meaning of the estimates."""
    name, rows = model.marker_response.variables[0], {}
    if model.distribution == "student_t":
        rows["distribution"] = "Student t: `variance` and `sd` are of its scale, which is less than the SD"
    if model.distribution == "contaminated":
        rows["distribution"] = "contaminated normal: `variance` and `sd` leave out the stray values"
    if model.distribution == "ordinal":
        rows["distribution"] = "ordinal: estimates are of a normal variable that the cutpoints turn into ratings"
    if model.limits:
        ends = zip(("below", "above"), model.limits, strict=True)
        words = " and ".join(f"at or {way} {label(limit)}" for way, limit in ends if limit is not None)
        rows["limits"] = f"{name} is censored {words}; estimates are of the uncensored marker"
    if model.transform:
        rows["transform"] = "estimates are on a learned scale; transform[a|b] is its slope at b over that at a"
    if model.residual == "unstructured":
        rows["residuals"] = f"a correlation for each pair of values of {model.time}"
    elif model.random_inertia:
        rows["residuals"] = (
            f"correlated by inertia ** (median gaps in {model.time}); residual_corr is the median inertia"
        )
    elif model.residual == "ar1":
        rows["residuals"] = f"correlated by residual_corr ** (the gap in {model.time})"
    return rows


def _marker_equations(model: Specification) -> dict[str, str]:
    structure = {
        "all": "all correlated",
        "coefficients": "the coefficients correlated, log_variance independent of them",
        "none": "all independent",
    }
    widening = f" * exp(({_sum(model.between_terms)}, less its average) / 2)" * bool(model.between_terms)
    mean = f"population({_sum(model.marker_terms)})" + f" + own({_sum(model.random_terms)}){widening}" * bool(
        model.random_terms
    )
    slopes = [_sum(terms) for terms in [[term for term in model.variance_terms if term]] if terms]
    slopes += [f"own({_sum(model.own_variance_terms)})"] * bool(model.own_variance_terms)
    variance = "variance" + f" * exp({' + '.join(slopes)}, less its average)" * bool(slopes)
    left = model.marker_response.text
    left = (
        f"transform({left})"
        if model.transform
        else f"what underlies {left}"
        if model.distribution == "ordinal"
        else left
    )
    equations = {"marker": f"{left} ~ {DISTRIBUTIONS[model.distribution].equation.format(mean, variance)}"} | _options(
        model
    )
    further = ", u1, ..." * bool(model.own_variance_terms) + ", inertia" * model.random_inertia
    if model.random_terms and (model.random_variance or further):
        effects = f"(b{', log_variance' * bool(model.random_variance)}{further})"
        equations["subject"] = f"{effects} ~ Normal, {structure[model.correlate]}"
    elif model.random_terms:
        relation = "independent" if model.correlate == "none" else "correlated"
        equations["subject"] = f"b ~ Normal, {relation}; the variance is the same for all"
    else:
        effects = ("log_variance" * bool(model.random_variance) + further).removeprefix(", ")
        equations["subject"] = f"{effects} ~ Normal" if effects else "no effects of its own"
    if model.effect_terms:
        equations["their means"] = f"shift with {_sum(model.effect_terms)}; `random_sd` is the spread that is left"
    return equations


def describe_model(model: Specification, random_columns: list[str] | None = None, priors: bool = True) -> str:
    """The equations, what each latent name means, and every prior."""
    equations = _marker_equations(model)
    if model.outcome is not None:
        offsets = "".join(f" + offset({factor.text})" for factor in model.offsets)
        left = model.family_type.equation.format(model.outcome_text)
        equations["outcome"] = f"{left} = {_sum(model.outcome_terms)}{offsets}"
        equations["family"] = model.family + f", with a {model.baseline} baseline" * (model.has_follow_up)
    if model.until is not None:
        equations["visits"] = f"those with {model.time} <= {model.until}"
    used = set(filter(is_latent, variables(model.outcome_terms))) | set(
        ["variance", "log_variance"] * bool(model.random_variance)
    )
    meanings = coefficient_meanings(model, random_columns) | {
        name: text for name, text in MEANINGS.items() if name in used
    }
    meanings |= further_meanings(model, None)
    lines = _section(f"Joint model, by {model.subject}", equations)[1:] + _section("Each subject's own", meanings)
    return "\n".join(lines + _section("Priors", prior_table(model) if priors else {}))


def coefficient_meanings(model: Specification, random_columns: list[str] | None) -> dict[str, str]:
    """What b0, b1, ... are. A spline or a factor has several columns, which only the data reveal."""
    meanings = {"b0": "intercept: the value where the other random terms are zero"} if () in model.random_terms else {}
    if random_columns is not None:
        slopes = random_columns[len(meanings) :]
        return meanings | {f"b{index}": f"coefficient of {name}" for index, name in enumerate(slopes, 1)}
    terms = [term for term in model.random_terms if term]
    for index, term in enumerate(terms, 1):
        if any(factor.function in ("C", *BASES) for factor in term):
            return meanings | {f"b{index}, ...": f"coefficients of the columns of {_sum(terms[index - 1 :])}"}
        meanings[f"b{index}"] = f"coefficient of {_sum([term])}"
    return meanings


def further_meanings(model: Specification, slope_columns: list[str] | None) -> dict[str, str]:
    """What u1, u2, ... and inertia are."""
    meanings = {
        f"u{index}": f"slope of the log variance in {name}" for index, name in enumerate(slope_columns or [], 1)
    }
    if model.own_variance_terms and slope_columns is None:
        meanings["u1, ..."] = f"slopes of the log variance in the columns of {_sum(model.own_variance_terms)}"
    inertia = "residual correlation at the median gap; its random_sd is of its atanh (its logit, if gaps are uneven)"
    return meanings | ({"inertia": inertia} if model.random_inertia else {})


def prior_table(model: Specification) -> dict[str, str]:
    """Each prior in force, by the name or group that it applies to."""
    given, defaults = (
        dict(model.priors),
        coefficients.DEFAULT_PRIORS | covariance.DEFAULT_PRIORS | {"outcome": DEFAULT_PRIOR},
    )
    wishart, terms = "covariance" in given, model.random_terms
    further = len(model.own_variance_terms) + model.random_inertia
    joins_variance = (model.random_variance or further) and model.correlate == "all"
    is_alone = not terms and not (joins_variance and further + bool(model.random_variance) > 1)
    absent = {
        covariance.SPREAD: "random_sd" in given or (wishart and joins_variance) or not model.random_variance,
        "random_sd": wishart or not terms,
        "random_corr": wishart or model.correlate == "none" or is_alone or (terms == [()] and not joins_variance),
        "outcome": model.outcome is None,
        "effect_mean": not model.effect_terms,
    }
    defaults["log_variance"] += coefficients.SLOPES_DEFAULT * (len(model.variance_terms) > 1)
    if model.residual != "independent":
        defaults["residual_corr"] = residuals.DEFAULT_PRIORS[model.residual]
    if further and "random_sd" not in given and not (wishart and joins_variance):
        names = ", ".join(further_meanings(model, None))
        defaults[f"random_sd[{names}]"] = f"half_normal({covariance.FURTHER_SCALE:g}), for a slope per SD of its term"
    optional = {
        "transform": transform.DEFAULT_PRIOR * bool(model.transform),
        "marker_cutpoint": ordinal.DEFAULT_PRIOR * (model.distribution == "ordinal"),
        "log_between_variance": between.DEFAULT_PRIOR * bool(model.between_terms),
    }
    defaults |= DISTRIBUTIONS[model.distribution].default_priors | {
        name: text for name, text in optional.items() if text
    }
    if model.outcome is not None:
        defaults["outcome"] += ", for the standardised outcome" * (
            model.family_type.is_number and model.family_type.is_continuous
        )
        defaults |= model.family_type.default_priors
    table = {name: f"{text} (default)" for name, text in defaults.items() if not absent.get(name)} | given
    return dict(sorted(table.items(), key=lambda item: (list(GROUPS).index(group_of(item[0])), "[" in item[0])))


def _outcome_row(result: Result) -> str:
    data, encoding = result.data, result.blueprint.encoding
    levels, name = encoding.outcome_levels, encoding.model.outcome_response.text  # type: ignore[union-attr]
    if len(levels) == 2:
        event = f"the event is {name} = {levels[1]} (against {levels[0]})"
        return f"{event}: {data.classes[1]:,} of {data.with_outcome:,} subjects"
    counts = [f"{level} ({count:,})" for level, count in zip(levels, data.classes, strict=True)]
    order = " < ".join(counts) if encoding.model.family_type.is_ordered else ", ".join(counts)
    return f"{name} of {data.with_outcome:,} subjects" + f": {order}" * bool(levels)


def data_rows(result: Result) -> dict[str, str]:
    """The data used and left out."""
    data, encoding = result.data, result.blueprint.encoding

    def causes(counts: dict[str, int]) -> str:
        return "; ".join(f"{count:,} {cause}" for cause, count in counts.items()) or "none"

    rows = {"used": f"{data.visits:,} visits of {data.subjects:,} subjects"}
    if data.without_visits:
        rows["used"] += f", {data.without_visits:,} of them with no usable visit"
    rows["visits left out"] = causes(data.visits_left_out)
    if data.subjects_left_out:
        rows["subjects left out"] = causes(data.subjects_left_out)
    if encoding.outcome:
        rows["outcome"] = _outcome_row(result)
        rows["outcomes left out"] = causes(data.outcomes_left_out) + " (kept in the marker model)" * bool(
            data.outcomes_left_out
        )
    if data.floored:
        step = result.blueprint.floor.rounding
        rows["floored"] = (
            f"{data.floored:,} subjects vary too little to measure (the marker's rounding step is {step:.3g})"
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
    if not encoding.model.time:
        rows["order of visits"] = f"by {encoding.time}, for want of `time`" if encoding.time else "none, without `time`"
    if data.date_columns:
        rows["dates"] = f"{', '.join(data.date_columns)}: in days since 1970-01-01"
    for text, knots in result.blueprint.joint.outcome.knots.items():
        rows[f"knots of {text.split(',')[0].rstrip(')')})"] = ", ".join(f"{knot:.4g}" for knot in knots)
    if knots := getattr(result.blueprint.joint.outcome.family, "knots", []):
        rows["knots of the baseline"] = ", ".join(f"{math.exp(knot):.4g}" for knot in knots)
    return rows


def method_line(result: Result) -> str:
    """How the draws were made."""
    run, (chains, draws, _) = result.run, result.draws.shape
    how = {
        "hmc": f"HMC, {chains} chains of {draws:,} draws, seed {run.seed}",
        "svi": f"SVI, {run.warmup:,} steps, {draws:,} draws, seed {run.seed}",
        "ml": "maximum likelihood (no priors)",
    }[run.method]
    nodes = ", collapsed integral" + f" with {run.rule.nodes} nodes" * result.blueprint.joint.layout.random_variance
    if run.rule.by_points:
        nodes = f", {run.rule.nodes} {'renewed' if run.method == 'hmc' else 'fixed'} points a subject"
    return f"{how}, on {run.device}, {'compiled' if run.compiled else 'not compiled'}{nodes}"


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
    if result.blueprint.weakly_identified:
        notes.append(
            "Barely identified: only the differences among the subjects' variances tell their coefficients from their "
            f"residuals. {confounding(result.blueprint.encoding)}"
        )
    if result.maximum is not None and result.maximum.boundary:
        notes.append(
            f"On the boundary: {', '.join(result.maximum.boundary)}. Wald intervals do not hold there, and the other "
            "standard errors take it as known. Simplify the model, or use method='hmc'."
        )
    return list(filter(None, notes))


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


def describe_result(result: Result) -> str:
    """The model in brief, the data used and left out, the estimates and the verdict."""
    model = result.blueprint.encoding.model
    formulas = {"marker": model.marker} | ({"variance": model.variance} if len(model.variance_terms) > 1 else {})
    formulas |= ({"between_variance": model.between_variance} if model.between_terms else {}) | _options(model)
    if model.outcome:
        formulas["outcome"] = model.outcome
        formulas["family"] = f"{model.family}; fit.effects() gives each {model.family_type.effect_scale}"
    if result.blueprint.joint.marker.shifts.pairs:
        formulas["effect_mean"] = "how covariates shift each effect's mean; `random_sd` is the spread that is left"
    encoding = result.blueprint.encoding
    own = coefficient_meanings(model, encoding.random.names)
    own |= further_meanings(model, encoding.own_variance.names if encoding.own_variance else [])
    lines = _section(f"Joint model fitted by {method_line(result)}", formulas | own)[1:] + _section(
        "Data", data_rows(result)
    )
    with pd.option_context("display.max_colwidth", None):
        lines += ["", format_summary(result.summary).to_string()]
    notes = [
        textwrap.fill(note, WIDTH, break_long_words=False, break_on_hyphens=False)
        for note in (verdict(result), *cautions(result))
    ]
    return "\n".join([*lines, "", *notes])
