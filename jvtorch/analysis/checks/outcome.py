"""Statistics of the outcome that a predictive check compares with their replicates, for each kind of outcome."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.joint.parametrisation import Population
from jvtorch.outcomes.survival.kaplan_meier import at_risk, follow_up_ends, kaplan_meier
from jvtorch.values.disclosure import round_quantiles

SURVIVAL_TIMES = 8
KAPLAN_MEIER, DECILE = "Kaplan-Meier at ", " decile "


class _Fitted(NamedTuple):
    """The subjects with an outcome, at one draw of the parameters and of their own effects."""

    design: np.ndarray  # (subjects, columns)
    linear: np.ndarray  # (subjects, predictors)
    distribution: torch.distributions.Distribution
    random: np.random.Generator

    @property
    def standard_design(self) -> np.ndarray:
        """Without its intercept."""
        return (self.design[:, 1:] - self.design[:, 1:].mean(0)) / self.design[:, 1:].std(0)

    def deciles(self, name: str, score: np.ndarray) -> Callable[[np.ndarray], dict[str, float]]:
        """A function that sums values by decile of `score`. Ties are broken at random."""
        shuffled = self.random.permutation(len(score))
        order, decile = shuffled[score[shuffled].argsort()], np.arange(len(score)) * 10 // len(score)
        names = [f"{name}{DECILE}{number}" for number in range(1, 11)]
        return lambda values: dict(zip(names, np.bincount(decile, values[order], 10), strict=True))


type Statistics = Callable[[np.ndarray, np.ndarray], dict[str, float]]  # of outcomes and their exposure


class OutcomeChecks:
    """Replicates the known outcomes, given each subject's fitted effects. Use it inside `seeded`."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort, random: np.random.Generator) -> None:
        self.maps, self.levels, self.random = blueprint.maps, blueprint.encoding.outcome_levels, random
        self.predictor, self.columns = blueprint.outcome_terms()
        self.known = cohort.outcome.isfinite()
        self.covariates = blueprint.standard_covariates(cohort.covariates[self.known])
        self.traits = blueprint.traits(cohort).select(self.known)
        self.outcome, self.exposure = cohort.outcome[self.known].numpy(), cohort.exposure[self.known].numpy()

    def compare(self, population: Population, effects: Tensor) -> tuple[dict[str, float], dict[str, float]]:
        """The statistics of the data and of one replicate, for a batch of one and (b, u) as (subjects, q + 1)."""
        assert self.predictor is not None
        family, effects, exposure = self.maps.family, effects[self.known], self.exposure
        design = self.predictor.design(self.maps.latents(population, effects, self.traits), self.covariates)
        linear = design @ self.maps.user_outcome(population)[0].T
        if family.kind == "survival":
            exposure = follow_up_ends(self.outcome, exposure, self.random)
        distribution = family.distribution(linear, self.maps.user_own(population)[0][0], torch.from_numpy(exposure))
        replicate = family.split_value(distribution.sample(), torch.from_numpy(exposure))
        fitted = _Fitted(design.numpy(), linear.numpy(), distribution, self.random)
        statistics: Statistics = getattr(self, f"_{family.kind}")(fitted)
        with np.errstate(all="ignore"):
            return statistics(self.outcome, self.exposure), statistics(*(each.numpy() for each in replicate))

    def _event(self, fitted: _Fitted) -> Statistics:
        by_decile = fitted.deciles("events in risk", fitted.linear[:, 0])
        return lambda outcome, _: {"events in all": outcome.sum()} | by_decile(outcome)

    def _class_counts(self, outcome: np.ndarray) -> dict[str, float]:
        return {f"subjects in class {level}": (outcome == code).sum() for code, level in enumerate(self.levels)}

    def _ordinal(self, fitted: _Fitted) -> Statistics:
        by_decile, design = fitted.deciles("classes above the first in", fitted.linear[:, 0]), fitted.standard_design
        cuts = np.arange(len(self.levels) - 1)
        above = 1 - fitted.distribution.probs.numpy().cumsum(1)[:, :-1]  # type: ignore[attr-defined]
        trend = (cuts - cuts.mean()) / (above * (1 - above)).mean(0)

        def statistics(outcome: np.ndarray, _: np.ndarray) -> dict[str, float]:
            # How each predictor's slope would drift from the lowest cutpoint to the highest.
            drifts = ((outcome[:, None] > cuts) - above) @ trend @ design / len(outcome)
            slopes = dict(zip([f"proportional odds: {name}" for name in self.columns[1:]], drifts, strict=True))
            return self._class_counts(outcome) | slopes | by_decile(outcome)

        return statistics

    def _nominal(self, fitted: _Fitted) -> Statistics:
        risks = fitted.distribution.probs.numpy()  # type: ignore[attr-defined]
        by_decile = fitted.deciles(f"subjects not in class {self.levels[0]} in risk", -risks[:, 0])
        likeliest = risks >= np.quantile(risks, 0.8, axis=0)

        def statistics(outcome: np.ndarray, _: np.ndarray) -> dict[str, float]:
            tops = {
                f"class {level} in its top fifth of risk": (outcome[likeliest[:, code]] == code).sum()
                for code, level in enumerate(self.levels)
            }
            return self._class_counts(outcome) | tops | by_decile(outcome > 0)

        return statistics

    def _number(self, fitted: _Fitted) -> Statistics:
        mean = fitted.linear[:, 0]
        by_decile, share = fitted.deciles("mean outcome in", mean), min(1, 10 / len(mean))

        def statistics(outcome: np.ndarray, _: np.ndarray) -> dict[str, float]:
            standard = (outcome - mean) / (outcome - mean).std()
            shape = {
                "outcome: skew": (standard**3).mean(),
                "outcome: heavy tails": (standard**4).mean(),
                "outcome: spread against mean": np.corrcoef(abs(standard), mean)[0, 1],
            }
            return shape | by_decile(outcome * share)

        return statistics

    def _count(self, fitted: _Fitted) -> Statistics:
        mean, variance = fitted.distribution.mean.numpy(), fitted.distribution.variance.numpy()
        by_decile = fitted.deciles("count in", mean)

        def statistics(outcome: np.ndarray, _: np.ndarray) -> dict[str, float]:
            pearson = ((outcome - mean) ** 2 / variance).mean()
            shape = {
                "count in all": outcome.sum(),
                "outcome: zeros": (outcome == 0).sum(),
                "outcome: dispersion": pearson,
            }
            return shape | by_decile(outcome)

        return statistics

    def _survival(self, fitted: _Fitted) -> Statistics:
        entry, event_times = self.exposure[:, 0], np.sort(self.exposure[self.outcome > 0, 1])
        start = np.quantile(entry, 0.1)  # before it, too few are at risk for Kaplan-Meier
        times = np.unique(round_quantiles(event_times, np.linspace(0.1, 0.95, SURVIVAL_TIMES).tolist()))
        events, hazard = self._event(fitted), np.exp(fitted.linear[:, :1] - fitted.linear.max())
        design = fitted.standard_design

        def statistics(outcome: np.ndarray, exposure: np.ndarray) -> dict[str, float]:
            time, is_event = exposure[:, 1], outcome > 0
            steps, survival = kaplan_meier(entry, time, is_event & (time > start))
            curve = {f"{KAPLAN_MEIER}{each:.5g}": survival[steps.searchsorted(each, "right")] for each in times}
            # Schoenfeld's residuals against the rank of time.
            sums = at_risk(entry, time, time[is_event], hazard * np.column_stack([np.ones_like(time), design]))
            lateness = event_times.searchsorted(time[is_event]) / len(event_times)
            trends = (lateness - lateness.sum() / len(lateness)) @ (design[is_event] - sums[:, 1:] / sums[:, :1])
            names = [f"proportional hazards: {name}" for name in self.columns[1:]]
            return dict(zip(names, trends / len(event_times), strict=True)) | curve | events(outcome, exposure)

        return statistics
