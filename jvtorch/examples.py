"""Simulated cohorts with known truth, after Elliott, Sammel & Faul (2012)."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.model import JointModel
from jvtorch.options import require_count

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
