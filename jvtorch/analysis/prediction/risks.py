"""What a subject's marker history and covariates say of its outcome."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.subject_effects import mean_and_interval
from jvtorch.data.cohort import Cohort
from jvtorch.fitting.blueprint import Reduced
from jvtorch.fitting.result import Result
from jvtorch.integrals.chunks import PLACEMENT_STEPS, enough, map_integrands
from jvtorch.integrals.integrand import Integrand
from jvtorch.integrals.quadrature import Rule, stretched_rule
from jvtorch.outcomes.table import Family

RISK_DRAWS, LEAST_NODES = 200, 15
COUNT_REACH = 3.0  # posterior SDs of u: the mean of exp(variance) over all of a lognormal would be infinite


class _Forecaster:
    """The outcomes of a chunk of subjects, given their markers. Results are (draws, subjects)."""

    def __init__(self, family: Family, integrand: Integrand, rule: Rule) -> None:
        self.family, self.integrand = family, integrand
        deviation, log_weights = rule.place(integrand)
        self.log_weights = (integrand.log_marker(integrand.node(deviation)) + log_weights).log_softmax(1)
        if family.kind == "count":
            mean = (self.log_weights.exp() * deviation).sum(1, keepdim=True)
            sd = (self.log_weights.exp() * (deviation - mean).square()).sum(1, keepdim=True).sqrt()
            deviation = deviation.minimum(mean + COUNT_REACH * sd)
        self.moments = integrand.moments(integrand.node(deviation))

    def log_probability(self, outcome: float, exposure: Tensor) -> Tensor:
        likelihood = self.integrand.likelihood_of(
            self.family.observe(exposure.new_full([len(exposure)], outcome), exposure)
        )
        value = (self.moments.log_average(self.moments.log_expected(likelihood)) + self.log_weights).logsumexp(1)
        return value if likelihood.constant is None else value + likelihood.constant

    def log_survival(self, time: Tensor) -> Tensor:
        return self.log_probability(0, torch.stack([0 * time, time.where(time > 0, 1)], 1)).where(time > 0, 0)

    def expected(self, offsets: Tensor) -> Tensor:
        mean, variance, log_weights = self.moments
        values = self.family.expected(mean, 0.0 if variance is None else variance, offsets)
        values = values if log_weights is None else (values * log_weights.exp()).sum(0)
        return (values * self.log_weights.exp()).sum(1)

    def quantities(self, exposure: Tensor) -> list[Tensor]:
        if self.family.kind == "survival":
            since, by = exposure.T
            return [-(self.log_survival(by) - self.log_survival(since)).clamp(max=0).expm1() + 0.0]
        if self.family.kind == "event":
            return [self.log_probability(1, exposure).exp()]
        if self.family.classes:
            chances = torch.stack([self.log_probability(code, exposure) for code in range(self.family.classes)])
            return list(chances.softmax(0))
        return [self.expected(exposure)]


def risks(
    result: Result, cohort: Cohort, reduced: Reduced, window: np.ndarray | None = None, owner: np.ndarray | None = None
) -> pd.DataFrame:
    """Each subject's risks or expected outcome, averaged over the posterior, with 95% intervals.

    For survival, `window` (rows, 2) gives the time survived so far and the time that the risk runs to, and
    `owner` (rows,) each row's subject if those are not the cohort's own.
    """
    family, nodes = result.blueprint.maps.family, max(result.run.nodes, LEAST_NODES)
    rows = slice(None) if owner is None else torch.from_numpy(owner)
    exposure = cohort.exposure if window is None else torch.from_numpy(window)
    names = ["expected" if family.kind in ("number", "count") else "risk", "2.5%", "97.5%"]
    if family.kind in ("ordinal", "nominal"):
        names = [
            f"risk[{level}]{end}"
            for level in result.blueprint.encoding.outcome_levels
            for end in ("", "_lower", "_upper")
        ]
    rule = stretched_rule(nodes, PLACEMENT_STEPS, torch.float64)

    def summarise(chunk: slice, integrand: Integrand) -> np.ndarray:
        quantities = _Forecaster(family, integrand, rule).quantities(exposure[chunk].nan_to_num(1))
        return np.hstack([mean_and_interval(draws) for draws in quantities])

    reduced = reduced._replace(subjects=reduced.subjects.select(rows))
    population = result.population(enough(RISK_DRAWS, result.data.subjects))
    table = map_integrands(summarise, reduced, population, nodes)
    table[(cohort.covariates[rows].isnan().any(1) | exposure.isnan().any(1)).numpy()] = np.nan
    if result.undetermined.any():  # the draws hold these coefficients still, so intervals would be too narrow
        table[:, np.arange(table.shape[1]) % 3 > 0] = np.nan
    frame = pd.DataFrame(table, cohort.ids if owner is None else cohort.ids[owner], names)
    if window is not None:
        frame = frame.assign(survival=1 - frame["risk"], since=window[:, 0], by=window[:, 1])
    return frame.assign(visits=cohort.counts[rows].numpy())
