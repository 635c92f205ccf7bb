"""Simulated cohorts with known truth, after Elliott, Sammel & Faul (2012)."""

import math
import re
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jvtorch.errors import require_known
from jvtorch.fitting.options import require_count
from jvtorch.model import JointModel

PAPER_MODEL = JointModel(
    "id", "y ~ t", random="t", outcome="w ~ b0 + b1 + variance", correlate="coefficients", time="t"
)
PAPER_VALUES = {
    "mean[Intercept]": 4.0,
    "mean[t]": -0.1,
    "log_variance[Intercept]": -0.4,
    "random_sd[b0]": math.sqrt(0.7),
    "random_sd[b1]": math.sqrt(0.12),
    "random_sd[log_variance]": math.sqrt(0.3),
    "random_corr[b0,b1]": 0.07 / math.sqrt(0.7 * 0.12),
    "outcome[Intercept]": -6.0,
    "outcome[b0]": 0.75,
    "outcome[b1]": 0.0,
    "outcome[variance]": 2.0,
}

HRS_MODEL = JointModel(
    "id",
    "y ~ t + I(t ** 2)",
    random="t + I(t ** 2)",
    outcome="w ~ b0 + b1 + b2 + rcs(variance, knots=[1, 3, 5]) + educ + race + age_group + male",
    correlate="coefficients",
    time="t",
    reference={"race": "white"},
    effect_covariates="0",
)
# The paper's estimates. It publishes neither the spread of the log variances nor the outcome's intercept:
# these give its mean variance of 0.93 and its 26% with dementia.
HRS_VALUES = {
    "mean[Intercept]": 4.38,
    "mean[t]": -0.59,
    "mean[I(t ** 2)]": -0.09,
    "log_variance[Intercept]": math.log(0.93) - 0.2,
    "random_sd[b0]": math.sqrt(1.19),
    "random_sd[b1]": math.sqrt(0.185),
    "random_sd[b2]": math.sqrt(0.015),
    "random_sd[log_variance]": math.sqrt(0.4),
    "random_corr[b0,b1]": 0.078 / math.sqrt(1.19 * 0.185),
    "random_corr[b0,b2]": -0.091 / math.sqrt(1.19 * 0.015),
    "random_corr[b1,b2]": -0.012 / math.sqrt(0.185 * 0.015),
    "outcome[Intercept]": -4.5,
    "outcome[b0]": 1.001,
    "outcome[b1]": 0.4,
    "outcome[b2]": 14.81,
    "outcome[variance]": 0.639,
    "outcome[variance']": -0.092,
    "outcome[educ[T.hs]]": 0.012,
    "outcome[educ[T.lt_hs]]": -0.14,
    "outcome[race[T.black]]": 0.024,
    "outcome[race[T.hispanic]]": -0.095,
    "outcome[race[T.other]]": 0.041,
    "outcome[age_group[T.70-74]]": -0.226,
    "outcome[age_group[T.75-79]]": -0.081,
    "outcome[age_group[T.80+]]": -0.128,
    "outcome[male]": -0.273,
}
# Its Table 1: the year of each wave, and how many of 2,352 subjects were interviewed.
HRS_INTERVIEWS = {1993: 2292, 1995: 2286, 1998: 2269, 2000: 2247, 2002: 1843, 2004: 1481, 2006: 1146, 2008: 852}
HRS_SHARES: dict[str, dict[Any, float]] = {
    "educ": {"college": 0.147, "hs": 0.52, "lt_hs": 0.333},
    "race": {"white": 0.832, "black": 0.121, "hispanic": 0.038, "other": 0.009},
    "male": {0: 0.652, 1: 0.348},
}


def paper_simulation(subjects: int = 1000, seed: int = 0) -> pd.DataFrame:
    """The design of the paper's simulation study: the marker `y` at `t` = 0, ..., 4, and the outcome `w`."""
    require_count("subjects", subjects, 2)
    design = pd.DataFrame({"id": np.repeat(np.arange(subjects), 5), "t": np.tile(np.arange(5), subjects)})
    return PAPER_MODEL.simulate(design, PAPER_VALUES, seed=seed).round({"y": 4})


def hrs_like(subjects: int = 2352, seed: int = 0) -> pd.DataFrame:
    """A cohort like the paper's from the Health and Retirement Study, which is not public.

    `y` is transformed word recall at up to eight waves, `t` is standardised age and `w` is dementia.
    """
    require_count("subjects", subjects, 50)
    require_count("seed", seed, 0, 2**63 - 1)
    random = np.random.default_rng([seed, 1])
    people = pd.DataFrame({"id": np.arange(subjects), "entry": np.minimum(65 + random.gamma(5.1, 2.04, subjects), 95)})
    for name, shares in HRS_SHARES.items():
        people[name] = random.choice(list(shares), subjects, p=list(shares.values()))
        people.loc[: len(shares) - 1, name] = list(shares)  # every level occurs, however small the cohort
    people.loc[:3, "entry"] = [77.0, 67.0, 72.0, 82.0]
    groups = np.array(["65-69", "70-74", "75-79", "80+"])
    people["age_group"] = groups[np.searchsorted([70, 75, 80], people["entry"], side="right")]

    years = np.array(list(HRS_INTERVIEWS))
    followed = random.random((subjects, 1)) < np.array(list(HRS_INTERVIEWS.values())) / 2352
    skipped = (random.random(followed.shape) < 0.03) & (followed.sum(1, keepdims=True) > 6)
    rows, wave = np.nonzero((followed | (years <= 2000)) & ~skipped)
    design = people.iloc[rows].reset_index(drop=True)
    design.insert(1, "wave", years[wave])
    design.insert(2, "age", (design.pop("entry") + years[wave] - 1993).round(2))
    design.insert(3, "t", ((design["age"] - 81.0496) / 5.8487).round(4))
    return HRS_MODEL.simulate(design, HRS_VALUES, seed=seed).round({"y": 4})


PBC_MODEL = JointModel(
    "id",
    {"bili": "log(bili) ~ year", "albumin": "albumin ~ year"},
    random="year",
    time="year",
    outcome={
        "death": "Surv(years, status == 2) ~ value(bili) + value(albumin) + bili.log_variance + age",
        "transplant": "Surv(years, status == 1) ~ value(bili) + age",
    },
    baseline="weibull",
    effect_covariates="0",
)
# Rounded from a fit to the Mayo Clinic's trial in primary biliary cholangitis (Murtaugh et al. 1994).
PBC_EFFECTS = {"bili.b0": 1.0, "bili.b1": 0.18, "bili.log_variance": 0.9}
PBC_EFFECTS |= {"albumin.b0": 0.35, "albumin.b1": 0.06, "albumin.log_variance": 0.7}
PBC_CORRELATIONS = (0.5, 0.4, -0.55, -0.45, 0.3, 0.6, -0.45, -0.75, 0.4, -0.4, -0.5, 0.4, 0.25, -0.2, -0.3)
PBC_VALUES = {
    "bili.mean[Intercept]": 0.5,
    "bili.mean[year]": 0.19,
    "bili.log_variance[Intercept]": -2.3,
    "albumin.mean[Intercept]": 3.55,
    "albumin.mean[year]": -0.11,
    "albumin.log_variance[Intercept]": -2.5,
    **{f"random_sd[{name}]": sd for name, sd in PBC_EFFECTS.items()},
    **{f"random_corr[{a},{b}]": r for (a, b), r in zip(combinations(PBC_EFFECTS, 2), PBC_CORRELATIONS, strict=True)},
    "death.outcome[value(bili)]": 1.0,
    "death.outcome[value(albumin)]": -2.0,
    "death.outcome[bili.log_variance]": 0.0,
    "death.outcome[age]": 0.05,
    "death.baseline[Intercept]": -0.8,
    "death.baseline[shape]": 1.1,
    "transplant.outcome[value(bili)]": 1.1,
    "transplant.outcome[age]": -0.08,
    "transplant.baseline[Intercept]": -2.9,
    "transplant.baseline[shape]": 1.4,
}


def pbc_like(subjects: int = 500, seed: int = 0) -> pd.DataFrame:
    """A cohort like the PBC trial's: `bili` and `albumin` at each `year`, and a `status` after so many `years`.

    `status` is 1 for a transplant and 2 for death. Neither depends on how much the markers fluctuate.
    """
    require_count("subjects", subjects, 10)
    require_count("seed", seed, 0, 2**63 - 1)
    random = np.random.default_rng([seed, 3])
    people = pd.DataFrame({"id": np.arange(subjects), "age": random.normal(50, 10, subjects).round()})
    design = people.assign(years=random.uniform(4, 14, subjects)).merge(
        pd.DataFrame({"year": [0, 0.5, *range(1, 14)]}), how="cross"
    )
    visits = PBC_MODEL.simulate(design[design["year"] < design["years"]], PBC_VALUES, seed=seed).dropna()
    return (
        visits.assign(years=np.ceil(1000 * visits["years"]) / 1000, bili=visits["bili"].clip(lower=1e-4))
        .round({"bili": 4, "albumin": 2})
        .astype({"status": int})
    )


DIARY_MODEL = JointModel(
    "id",
    "mood ~ weekend",
    time="day",
    variance="weekend",
    residual="ar1",
    outcome="symptoms ~ level + log_variance + female",
    family="gaussian",
    effect_covariates="0",
)
DIARY_VALUES = {
    "mean[Intercept]": 60.0,
    "mean[weekend]": 4.0,
    "log_variance[Intercept]": 4.2,
    "log_variance[weekend]": 0.3,
}
DIARY_VALUES |= {"random_sd[b0]": 10.0, "random_sd[log_variance]": 0.7, "random_corr[b0,log_variance]": -0.3}
DIARY_VALUES |= {"residual_corr": 0.35, "outcome[Intercept]": 17.0, "outcome[level]": -0.2, "outcome_sd": 4.0}
DIARY_VALUES |= {"outcome[log_variance]": 2.0, "outcome[female]": 1.0}


def diary(subjects: int = 250, seed: int = 0) -> pd.DataFrame:
    """Four weeks of daily `mood`, with a fifth of the days missed, and a later score of depressive `symptoms`."""
    require_count("subjects", subjects, 10)
    require_count("seed", seed, 0, 2**63 - 1)
    random = np.random.default_rng([seed, 4])
    people = pd.DataFrame({"id": np.arange(subjects), "female": np.arange(subjects) % 2})
    days = people.merge(pd.DataFrame({"day": np.arange(28), "weekend": 1 * (np.arange(28) % 7 > 4)}), how="cross")
    visits = DIARY_MODEL.simulate(days[random.random(len(days)) > 0.2], DIARY_VALUES, seed=seed)
    return visits.round({"mood": 0, "symptoms": 0}).reset_index(drop=True)


class Case(NamedTuple):
    """A model, and the true values of its parameters."""

    model: JointModel
    values: dict[str, float]


def _case(coefficients: dict[str, float], own: dict[str, float], without: str = "^$", **arguments: Any) -> Case:
    """A variation on one marker model. Parameters whose names match `without` are absent."""
    values = {"mean[Intercept]": 4.0, "mean[t]": -0.1, "log_variance[Intercept]": -0.7, "random_sd[b0]": 0.9}
    values |= {"random_sd[b1]": 0.3, "random_sd[log_variance]": 0.6, "random_corr[b0,b1]": 0.2}
    values |= {"random_corr[b0,log_variance]": 0.3, "random_corr[b1,log_variance]": 0.0}
    values = {name: value for name, value in values.items() if not re.search(without, name)}
    settings: dict[str, Any] = {"random": "t", "time": "t", "outcome": "w ~ b0 + log_variance + z"} | arguments
    return Case(
        JointModel("id", "y ~ t", effect_covariates="0", **settings),
        values | {f"outcome[{name}]": value for name, value in coefficients.items()} | own,
    )


_SLOPES = {"b0": 0.5, "log_variance": 0.6, "z": -0.3}
_PLAIN = {"Intercept": -2.0} | _SLOPES
_COUNTS = "w ~ b0 + log_variance + z + offset(log(years))"
_CLASSES = ["none", "mild", "severe"]
_BY_CLASS = {"mild": (-2.0, 0.5, 0.0, 0.3), "severe": (-1.0, 0.3, 0.9, -0.4)}
_WEIBULL = {"baseline[Intercept]": -4.7, "baseline[shape]": 1.5}
CASES = {
    "binary": _case(_PLAIN, {}),
    "probit": _case(_PLAIN, {}, family="probit"),
    "ordinal": _case(
        _SLOPES, {"cutpoint[none|mild]": 1.0, "cutpoint[mild|severe]": 2.5}, family="ordinal", levels=_CLASSES
    ),
    "nominal": _case(
        {
            f"{level}][{name}": value
            for level, row in _BY_CLASS.items()
            for name, value in zip(_PLAIN, row, strict=True)
        },
        {},
        family="nominal",
        levels=_CLASSES,
    ),
    "gaussian": _case(_PLAIN, {"outcome_sd": 1.0}, family="gaussian"),
    "poisson": _case(_PLAIN, {}, family="poisson", outcome=_COUNTS),
    "negative_binomial": _case(_PLAIN, {"outcome_dispersion": 0.6}, family="negative_binomial", outcome=_COUNTS),
    "survival": _case(_SLOPES, _WEIBULL, outcome="Surv(end, w) ~ b0 + log_variance + z"),
    "delayed_entry": _case(
        _SLOPES, _WEIBULL, outcome="Surv(entry, end, w) ~ b0 + log_variance + z", baseline="weibull", time=False
    ),
    "curved": _case(
        {"Intercept": 3.0, "b0": -2.4, "b1": 3.0, "I(b0 ** 2)": 0.4, "log_variance": 0.6, "b0:b1": -0.5},
        {},
        outcome="w ~ b0 * b1 + I(b0 ** 2) + log_variance",
    ),
    "variance": _case(_PLAIN, {"log_variance[t]": 0.1, "log_variance[z]": -0.3}, variance="t + z"),
    "ar1": _case(_PLAIN, {"residual_corr": 0.4}, "b1", random="1", residual="ar1"),
    "unstructured": _case(
        {"Intercept": 0.0, "log_variance": 0.8, "z": -0.3},
        {
            f"residual_corr[{first},{second}]": 0.3 + 0.5 ** (second - first + 1)
            for first, second in combinations(range(6), 2)
        },
        "b[01]",
        random="0",
        residual="unstructured",
        outcome="w ~ log_variance + z",
    ),
    "mixed": _case(
        {"Intercept": -2.0, "b0": 0.5, "b1": 1.0}, {}, "log_variance]", random_variance=False, outcome="w ~ b0 + b1"
    ),
    "least_squares": _case(
        {}, {"residual_corr": 0.5}, "random", random="0", random_variance=False, residual="ar1", outcome=None
    ),
}

MARKER_CASES = {
    "student_t": _case(_PLAIN, {"marker_df": 4.0}, distribution="student_t"),
    "contaminated": _case(
        _PLAIN, {"marker_stray[share]": 0.02, "marker_stray[ratio]": 8.0}, distribution="contaminated"
    ),
    "limits": _case(_PLAIN, {}, limits=(2, 5)),
    "student_t_limits": _case(_PLAIN, {"marker_df": 4.0}, distribution="student_t", limits=(None, 5)),
    "ratings": _case(
        _PLAIN,
        {f"marker_cutpoint[{low}|{low + 1}]": at for low, at in enumerate([1.2, 2.5, 3.2, 4.1, 5.5], 1)},
        distribution="ordinal",
    ),
    "transform": _case(
        _PLAIN, {"transform[1|3]": 0.5, "transform[3|4]": 0.8, "transform[4|7]": 0.5}, transform="spline"
    ),
    "between_variance": _case(
        _PLAIN, {"log_between_variance[z]": 0.5, "log_between_variance[t]": -0.2}, between_variance="z + t"
    ),
    "variance_slope": _case(
        _PLAIN | {"u1": 2.0},
        {"log_variance[t]": 0.1, "random_sd[u1]": 0.3},
        "b1",
        random="1",
        variance="t",
        random_variance="t",
        outcome="w ~ b0 + log_variance + z + u1",
    ),
    "inertia": _case(
        _PLAIN | {"inertia": 1.0},
        {"residual_corr": 0.2, "random_sd[inertia]": 0.5},
        "b1",
        outcome="w ~ b0 + log_variance + z + inertia",
        random="1",
        residual="ar1",
        random_inertia=True,
    ),
}


def design(subjects: int = 500, seed: int = 0) -> pd.DataFrame:
    """Visits at `t` = 0, ..., 5 with gaps. Each subject has a covariate `z`, `years` of exposure, `entry` and `end`."""
    require_count("subjects", subjects, 10)
    require_count("seed", seed, 0, 2**63 - 1)
    random = np.random.default_rng([seed, 2])
    people = pd.DataFrame({"id": np.arange(subjects), "z": random.normal(size=subjects)})
    people = people.assign(years=random.uniform(1, 4, subjects), entry=random.uniform(0, 5, subjects))
    people = people.assign(end=random.uniform(5, 10, subjects)).round(2)
    people["end"] += 0.01
    visits = people.merge(pd.DataFrame({"t": np.arange(6)}), how="cross")
    return visits[(visits["t"] == 0) | (random.random(len(visits)) > 0.1)]


def cohort(case: str, subjects: int = 500, seed: int = 0) -> pd.DataFrame:
    """The `design` with a marker `y` and an outcome `w`, simulated from one of `CASES` or `MARKER_CASES`."""
    require_known("case", [case], CASES | MARKER_CASES)
    model, values = (CASES | MARKER_CASES)[case]
    return model.simulate(design(subjects, seed), values, seed=seed).dropna(subset="y").reset_index(drop=True)
