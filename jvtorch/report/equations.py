"""A model in words: its equations, its latent names and its priors."""

from collections.abc import Sequence
from itertools import zip_longest

from jvtorch.effects import covariance
from jvtorch.formulas.composite import Model
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import BASES, COURSE, Term, variables
from jvtorch.joint.prior import GROUPS
from jvtorch.markers import between, coefficients, ordinal, residuals, transform
from jvtorch.markers.table import DISTRIBUTIONS
from jvtorch.outcomes.parameters import DEFAULT_PRIOR
from jvtorch.parameters.priors import group_of
from jvtorch.report.wording import wrapped
from jvtorch.values.columns import label

MEANINGS = {
    "level": "the subject's own mean curve, averaged over the cohort's visits",
    "variance": "the subject's residual variance, in the marker's units squared",
    "sd": "the subject's residual standard deviation",
    "log_variance": "the natural log of the subject's residual variance",
}


COURSES = {
    "value": "the subject's true curve at each time, free of residuals",
    "slope": "that curve's change per unit of time, at each time",
    "average": "that curve's mean from time zero until each time",
    "sd": "the subject's residual standard deviation at each time",
}


def with_prefix(prefix: str, rows: dict[str, str]) -> dict[str, str]:
    """One marker's or outcome's rows."""
    return {prefix + name: text for name, text in rows.items()}


def _sum(terms: list[Term]) -> str:
    return " + ".join(":".join(factor.text for factor in term) or "1" for term in terms)


def section(title: str, rows: dict[str, str]) -> list[str]:
    """Lines of two columns under a title."""
    width = max(map(len, rows), default=0)
    return (
        ["", wrapped(title), *(wrapped(f"  {name:<{width}}  {text}", " " * (width + 4)) for name, text in rows.items())]
        if rows
        else []
    )


def marker_options(model: Specification) -> dict[str, str]:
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
    equations = {
        "marker": f"{left} ~ {DISTRIBUTIONS[model.distribution].equation.format(mean, variance)}"
    } | marker_options(model)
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
    if terms := list(filter(model.shifts_with, model.effect_terms)):
        equations["their means"] = f"shift with {_sum(terms)}; `random_sd` is the spread that is left"
    return equations


def describe_model(model: Model, random_columns: Sequence[list[str]] = (), priors: bool = True) -> str:
    """The equations, what each latent name means, and every prior. `random_columns` are each marker's."""
    equations, meanings = dict[str, str](), dict[str, str]()
    used = {name for each in model.outcomes.values() for name in variables(each.outcome_terms)}
    for (prefix, part), names in zip_longest(model.markers.items(), random_columns):
        equations |= with_prefix(prefix, _marker_equations(part))
        always = ["variance", "log_variance"] * bool(part.random_variance and not prefix)
        own = {name: text for name, text in MEANINGS.items() if prefix + name in used or name in always}
        meanings |= with_prefix(prefix, coefficient_meanings(part, names) | own | further_meanings(part, None))
    if len(model.markers) > 1:
        equations["markers"] = "their correlated effects correlate across markers too; their residuals do not"
    for prefix, part in model.outcomes.items():
        offsets = "".join(f" + offset({factor.text})" for factor in part.offsets)
        left = part.family_type.equation.format(
            f"Interval({', '.join(part.interval[:2])})" if part.interval else part.outcome_text
        )
        equations[f"{prefix}outcome"] = f"{left} = {_sum(part.outcome_terms)}{offsets}"
        strata = f" for each {part.stratum.text}" if part.stratum else ""
        equations[f"{prefix}family"] = part.family + f", with a {part.baseline} baseline{strata}" * part.has_follow_up
    if (until := model.arguments()["until"]) is not None:
        equations["visits"] = f"those with {model.time} <= {until}"
    lines = section(f"Joint model, by {model.subject}", equations)[1:]
    lines += section("Each subject's own", meanings | course_meanings(model))
    return "\n".join(lines + section("Priors", prior_table(model) if priors else {}))


def course_meanings(model: Model) -> dict[str, str]:
    """What value(), slope(), average() and sd() are."""
    names = (name for each in model.outcomes.values() for name in variables(each.outcome_terms))
    return {match[0]: COURSES[match[1]] for name in names if (match := COURSE.fullmatch(name))}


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


def prior_table(model: Model) -> dict[str, str]:
    """Each prior in force, by the name or group that it applies to."""
    defaults = dict[str, str]()
    for part in model.markers.values():
        defaults |= _marker_defaults(part, len(model.markers) > 1)
    for part in model.outcomes.values():
        is_standardised = part.family_type.is_number and part.family_type.is_continuous
        defaults |= {"outcome": DEFAULT_PRIOR + ", for the standardised outcome" * is_standardised}
        defaults |= part.family_type.default_priors
    table = {name: f"{text} (default)" for name, text in defaults.items()} | dict(model.priors)
    return dict(sorted(table.items(), key=lambda item: (list(GROUPS).index(group_of(item[0])), "[" in item[0])))


def _marker_defaults(model: Specification, has_others: bool) -> dict[str, str]:
    given, defaults = model.priors, coefficients.DEFAULT_PRIORS | covariance.DEFAULT_PRIORS
    wishart, terms = "covariance" in given, model.random_terms
    further = len(model.own_variance_terms) + model.random_inertia
    joins_variance = (model.random_variance or further) and model.correlate == "all"
    is_alone = not terms and not (joins_variance and further + bool(model.random_variance) > 1)
    is_alone = is_alone or (terms == [()] and not joins_variance)
    absent = {
        covariance.SPREAD: "random_sd" in given or (wishart and joins_variance) or not model.random_variance,
        "random_sd": wishart or not terms,
        "random_corr": wishart or model.correlate == "none" or (is_alone and not has_others),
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
    return {name: text for name, text in defaults.items() if not absent.get(name)}
