"""What a fit found. Nothing here is about any one subject, so all of it can be saved and shared."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.data.composite import AnyCohort, AnyEncoding
from jvtorch.effects.traits import Traits
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint
from jvtorch.fitting.hazard_nodes import TOLERANCE
from jvtorch.fitting.wald import Maximum
from jvtorch.inference.diagnostics import MAX_PARETO_K, MAX_R_HAT, MIN_ESS, chain_diagnostics
from jvtorch.integrals.base import Integrator, Quadrature
from jvtorch.joint.composite import PartPrior
from jvtorch.joint.spread import Spread, population_spread
from jvtorch.outcomes.parameters import OutcomeParameters, OutcomePrior
from jvtorch.parameters.blocks import BlockPrior, Population
from jvtorch.parameters.prefixes import prefixed

PRIOR_SENSITIVITY = 0.75


@dataclass(frozen=True)
class DataUsed:
    """Counts of what a fit used and left out."""

    subjects: int
    visits: int
    without_visits: int
    with_outcome: int
    classes: list[int]  # the subjects in each class of the outcome; the event is the second of two
    floored: int
    visits_left_out: dict[str, int]  # by cause
    outcomes_left_out: dict[str, int]  # subjects kept in the marker model only, by cause
    date_columns: list[str]
    fingerprint: dict[str, str]  # a digest of each column as used
    subjects_left_out: dict[str, int] = field(default_factory=dict)  # altogether, by cause
    censored: int = 0  # visits
    parts: tuple[DataUsed, ...] = ()  # of a composite model: each marker's counts, then each outcome's

    @classmethod
    def count(cls, encoding: AnyEncoding, cohort: AnyCohort, floored: tuple[int, ...]) -> DataUsed:
        """Count a cohort, of whose markers so many subjects are `floored`."""
        parts = zip([*encoding.markers, *encoding.outcomes], [*cohort.markers, *cohort.outcomes], strict=True)
        counted = [
            cls._part(*part, own) for part, own in zip(parts, [*floored, *[0] * len(cohort.outcomes)], strict=True)
        ]
        first = replace(counted[0], fingerprint=cohort.tables.fingerprint())
        if isinstance(encoding, Encoding):
            return first
        return replace(
            first,
            visits=int(cohort.counts.sum()),
            without_visits=int((cohort.counts == 0).sum()),
            with_outcome=int(cohort.outcome.isfinite().sum()),
            date_columns=cohort.tables.date_columns,
            parts=tuple(counted),
        )

    @classmethod
    def _part(cls, encoding: Encoding, cohort: Cohort, floored: int) -> DataUsed:
        tables = cohort.tables
        missing = encoding.outcome_needs(tables).isna()
        first_cause = (missing & (missing.cumsum(axis=1) == 1)).sum()
        return cls(
            subjects=len(cohort.counts),
            visits=len(cohort.marker),
            without_visits=int((cohort.counts == 0).sum()),
            with_outcome=int(cohort.outcome.isfinite().sum()),
            classes=[int((cohort.outcome == code).sum()) for code in range(len(encoding.outcome_levels))],
            floored=floored,
            visits_left_out=tables.left_out,
            outcomes_left_out={f"missing {name}": int(count) for name, count in first_cause.items() if count},
            date_columns=tables.date_columns,
            fingerprint={},
            subjects_left_out=tables.subjects_left_out,
            censored=int((~cohort.is_exact).sum()),
        )


@dataclass(frozen=True)
class RunRecord:
    """How the draws were made."""

    method: str
    seed: int
    device: str
    compiled: bool
    rule: Quadrature
    quadrature_error: float
    warmup: int  # iterations of HMC's warm-up, steps of SVI, or rounds of ML
    settled: bool = True  # whether SVI or ML met its stopping rule
    modes: int = 1
    pareto_k: float | None = None
    options: dict[str, Any] | None = None  # those of `fit` that repeat it


class OutcomeResult(NamedTuple):
    """One outcome's part in a result."""

    place: int
    encoding: Encoding
    block: OutcomeParameters
    data: DataUsed
    undetermined: Tensor  # (predictors, columns): the coefficients that have no interval, as under separation


@dataclass(frozen=True)
class Result[Kind: Blueprint | CompositeBlueprint = Any]:
    """Posterior draws in the user's units, with all that is needed to judge and to use them."""

    blueprint: Kind
    draws: Tensor  # (chains, draws, parameters)
    statistics: dict[str, Tensor]  # HMC's, each (chains, draws)
    data: DataUsed
    run: RunRecord
    cohort_spread: Spread | None  # where the subjects' covariates add to the effects' spread
    maximum: Maximum | None = None  # for ML, whose draws are from the estimates' normal approximation
    failed_checks: dict[str, str] | None = None  # see `quick_checks`; in a saved fit, for want of its data

    @cached_property
    def names(self) -> list[str]:
        """The parameters."""
        return self.blueprint.names

    @cached_property
    def markers(self) -> dict[str, Result[Blueprint]]:
        """Each marker's columns, as a result of its own, by prefix."""
        blueprint, found = self.blueprint, dict[str, Any]()
        if not isinstance(blueprint, CompositeBlueprint):
            return {"": cast(Result[Blueprint], self)}
        for prefix, part, data in zip(
            blueprint.encoding.model.markers, blueprint.markers, self.data.parts, strict=False
        ):
            own, whole = [self.names.index(prefixed(prefix, name)) for name in part.names], self.maximum
            maximum = whole and replace(whole, table=whole.table[own], inside=whole.inside[own])
            found[prefix] = Result(part, self.draws[..., own], {}, data, self.run, None, maximum)
        return found

    @cached_property
    def outcomes(self) -> dict[str, OutcomeResult]:
        """By prefix."""
        blueprint, found = self.blueprint, {}
        flat, counts = self.maximum.undetermined if self.maximum else [], self.data.parts[len(self.markers) :]
        for index, (prefix, block) in enumerate(
            zip(blueprint.encoding.model.outcomes, blueprint.joint.outcomes, strict=True)
        ):
            marks = [False] * block.family.hides_intercept + [
                name in flat for name in blueprint.coefficient_names(index)
            ]
            undetermined = torch.tensor(marks, dtype=torch.bool).view(block.family.predictors, -1)
            own = blueprint.encoding.outcomes[index], block, counts[index] if counts else self.data, undetermined
            found[prefix] = OutcomeResult(index, *own)
        return found

    @cached_property
    def spread(self) -> Spread:
        """Of the subject effects over the whole population."""
        return self.cohort_spread or population_spread(self.blueprint.joint.markers[0], self.population(), Traits())

    def integrator(self, cohort: Any, least_nodes: int = 0) -> Integrator:
        """For any cohort, with rules in g and b a little finer than the fit needed. A hazard has `least_nodes`."""
        blueprint: AnyBlueprint = self.blueprint
        if isinstance(blueprint, CompositeBlueprint):
            blueprint = replace(blueprint, hazard_nodes=max(least_nodes, blueprint.hazard_nodes))
        integrator, rule = blueprint.integrator(cohort), self.run.rule
        if integrator.rule.by_points != rule.by_points:  # points that were only asked for
            return integrator
        return integrator._replace(rule=rule._replace(fineness=rule.fineness + 4 * (not rule.by_points)))

    def population(self, count: int | None = None) -> Population:
        """All the draws, or up to `count` of them spread evenly, in working units."""
        flat = self.draws.flatten(0, 1)
        if count is not None and count < len(flat):
            flat = flat[torch.linspace(0, len(flat) - 1, count, dtype=torch.float64).long()]
        return self.blueprint.joint.restore(flat)

    @property
    def criteria(self) -> dict[str, float]:
        """The maximised log likelihood, AIC and BIC. BIC counts every visit and every outcome, as lme4 does."""
        assert self.maximum is not None
        value, size = self.maximum.log_likelihood, len(self.names)
        penalties = {"AIC": 2, "BIC": float(np.log(self.data.visits + self.data.with_outcome))}
        return {"log likelihood": value} | {name: each * size - 2 * value for name, each in penalties.items()}

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Moments, quantiles and, for HMC, convergence diagnostics; or estimates with their Wald intervals."""
        index = pd.Index(self.names, name="parameter")
        if self.maximum is not None:
            frame = pd.DataFrame(self.maximum.table.numpy(), index, ["mean", "sd", "2.5%", "97.5%"])
            return frame.assign(boundary=index.isin(self.maximum.boundary))
        flat = self.draws.flatten(0, 1).numpy()
        table = {"mean": flat.mean(0), "sd": flat.std(0, ddof=1)}
        table |= dict(zip(("2.5%", "50%", "97.5%"), np.quantile(flat, [0.025, 0.5, 0.975], axis=0), strict=True))
        if self.run.method == "hmc":
            table |= chain_diagnostics(self.draws.numpy())
        return pd.DataFrame(table, index)

    @cached_property
    def problems(self) -> list[str]:
        """Each reason not to rely on the estimates. None means converged."""
        found = {"hmc": self._hmc_problems, "svi": self._svi_problems, "ml": self._ml_problems}[self.run.method]()
        if self.run.settled and not self.run.quadrature_error <= self.run.rule.tolerance:
            found.append(
                f"the integral over subjects is inexact even with {self.run.rule.nodes} points "
                f"(error {self.run.quadrature_error:.2g}); "
                "look for gross outliers in the marker, or for very vague priors"
            )
        if isinstance(self.blueprint, CompositeBlueprint) and not (self.blueprint.hazard_error or 0) <= TOLERANCE:
            found.append(
                f"the hazard's integral is inexact even with {self.blueprint.hazard_nodes} nodes (error "
                f"{self.blueprint.hazard_error:.2g}); give a term that jumps in time as start and stop rows"
            )
        return found

    def _hmc_problems(self) -> list[str]:
        found = []
        r_hat = self.summary["r_hat"].fillna(np.inf)
        ess = self.summary[["ess_bulk", "ess_tail"]].fillna(0).min(axis=1)
        if r_hat.max() > MAX_R_HAT:
            found.append(f"R-hat is {r_hat.max():.3f} for {r_hat.idxmax()} (at most {MAX_R_HAT} is needed)")
        if ess.min() < MIN_ESS:
            found.append(
                f"the effective sample size is {ess.min():.0f} for {ess.idxmin()} (at least {MIN_ESS} is needed)"
            )
        if divergences := int(self.statistics["diverging"].sum()):
            found.append(f"{divergences:,} transitions diverged, so part of the posterior may be missed")
        return found

    def _svi_problems(self) -> list[str]:
        found = []
        if not self.run.settled:
            found.append(f"SVI was still moving after {self.run.warmup:,} steps")
        if not (self.run.pareto_k or 0) <= MAX_PARETO_K:
            found.append(f"Pareto k-hat is {self.run.pareto_k:.2f} (at most {MAX_PARETO_K} is needed)")
        if self.run.modes > 1:
            found.append("the posterior has more than one mode, and SVI describes only one")
        return found

    def _ml_problems(self) -> list[str]:
        assert self.maximum is not None
        found = [] if self.run.settled else ["the likelihood was still rising at the end of the search"]
        if self.maximum.undetermined:
            found.append(f"the likelihood is flat, or rises without end, in {', '.join(self.maximum.undetermined)}")
        return found

    @cached_property
    def prior_led(self) -> list[str]:
        """The outcome coefficients that the prior is deciding.

        Raising the outcome's prior to a power moves a posterior expectation at a rate equal to its covariance
        with the log prior (Kallioinen et al. 2024). A coefficient is named if, per unit of log power, its mean
        moves by 3/4 of an SD or its variance by 3/4 of itself, where the prior alone would give 1.
        """
        if not self.outcomes or self.maximum is not None:
            return []
        priors = self.blueprint.prior().blocks[-len(self.outcomes) :]
        populations = self.blueprint.joint.outcome_populations(self.population())
        return [name for own in enumerate(zip(priors, populations, strict=True)) for name in self._led(own[0], *own[1])]

    def _led(self, index: int, prior: BlockPrior, population: Population) -> list[str]:
        names, prior = self.blueprint.coefficient_names(index), prior.inner if isinstance(prior, PartPrior) else prior
        assert isinstance(prior, OutcomePrior)
        log_prior = prior.coefficients.log_density(prior.centred(population))
        effects = self.draws.flatten(0, 1)[:, list(map(self.names.index, names))]
        standard = (effects - effects.mean(0)) / effects.std(0)
        rates = (log_prior - log_prior.mean()) @ torch.stack([standard, standard.square()]) / len(standard)
        led = rates.abs().amax(0) > PRIOR_SENSITIVITY
        return [name for name, is_led in zip(names, led.tolist(), strict=True) if is_led]
