"""What a fit found. Nothing here is about any one subject, so all of it can be saved and shared."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.blueprint import Blueprint
from jvtorch.data.cohort import Cohort
from jvtorch.density.parameters import Population
from jvtorch.density.posterior import TOLERANCE
from jvtorch.inference.diagnostics import MAX_PARETO_K, MAX_R_HAT, MIN_ESS, chain_diagnostics

PRIOR_SENSITIVITY = 0.75


@dataclass(frozen=True)
class DataUsed:
    """Counts of what a fit used and left out."""

    subjects: int
    visits: int
    without_visits: int
    with_outcome: int
    events: int
    floored: int
    visits_left_out: dict[str, int]  # by cause
    outcomes_left_out: dict[str, int]  # subjects kept in the marker model only, by cause
    date_columns: list[str]
    fingerprint: dict[str, str]  # a digest of each column as used

    @classmethod
    def count(cls, cohort: Cohort, floored: int) -> "DataUsed":
        """Count a cohort."""
        tables = cohort.tables
        missing = tables.subjects.isna()
        first_cause = (missing & (missing.cumsum(axis=1) == 1)).sum()
        return cls(
            subjects=len(cohort.counts),
            visits=len(cohort.marker),
            without_visits=int((cohort.counts == 0).sum()),
            with_outcome=int(cohort.outcome.isfinite().sum()),
            events=int(cohort.outcome.nansum()),
            floored=floored,
            visits_left_out=tables.left_out,
            outcomes_left_out={f"missing {name}": int(count) for name, count in first_cause.items() if count},
            date_columns=tables.date_columns,
            fingerprint=tables.fingerprint(),
        )


@dataclass(frozen=True)
class RunRecord:
    """How the draws were made."""

    method: str
    seed: int
    device: str
    compiled: bool
    double: bool  # whether the nodes needed float64
    nodes: int
    quadrature_error: float
    warmup: int  # iterations of HMC's warm-up, or steps of SVI
    settled: bool = True  # whether SVI met its stopping rule
    modes: int = 1
    pareto_k: float | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the nodes needed."""
        return torch.float64 if self.double else torch.float32


@dataclass(frozen=True)
class Result:
    """Posterior draws in the user's units, with all that is needed to judge and to use them."""

    blueprint: Blueprint
    draws: Tensor  # (chains, draws, parameters)
    statistics: dict[str, Tensor]  # HMC's, each (chains, draws)
    data: DataUsed
    run: RunRecord

    @cached_property
    def names(self) -> list[str]:
        """The parameters."""
        return self.blueprint.names

    def population(self, count: int | None = None) -> Population:
        """All the draws, or up to `count` of them spread evenly, in working units."""
        flat = self.draws.flatten(0, 1)
        if count is not None and count < len(flat):
            flat = flat[torch.linspace(0, len(flat) - 1, count, dtype=torch.float64).long()]
        return self.blueprint.maps.restore(flat)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Moments, quantiles and, for HMC, convergence diagnostics."""
        flat = self.draws.flatten(0, 1).numpy()
        table = {"mean": flat.mean(0), "sd": flat.std(0, ddof=1)}
        table |= dict(zip(("2.5%", "50%", "97.5%"), np.quantile(flat, [0.025, 0.5, 0.975], axis=0), strict=True))
        if self.run.method == "hmc":
            table |= chain_diagnostics(self.draws.numpy())
        return pd.DataFrame(table, index=pd.Index(self.names, name="parameter"))

    @cached_property
    def problems(self) -> list[str]:
        """Each reason not to rely on the estimates. None means converged."""
        found = self._hmc_problems() if self.run.method == "hmc" else self._svi_problems()
        if self.run.settled and not self.run.quadrature_error <= TOLERANCE:
            found.append(
                f"the integral over subjects is inexact even with {self.run.nodes} nodes "
                f"(error {self.run.quadrature_error:.2g}); "
                "look for gross outliers in the marker, or for very vague priors"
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

    @cached_property
    def prior_led(self) -> list[str]:
        """The outcome coefficients that the prior is deciding.

        Raising the outcome's prior to a power moves a posterior expectation at a rate equal to its covariance
        with the log prior (Kallioinen et al. 2024). A coefficient is named if, per unit of log power, its mean
        moves by 3/4 of an SD or its variance by 3/4 of itself, where the prior alone would give 1.
        """
        columns = self.blueprint.maps.sizes[-1]
        if columns == 0:
            return []
        log_prior = self.blueprint.prior().outcome_log_density(self.population())
        effects = self.draws.flatten(0, 1)[:, -columns:]
        standard = (effects - effects.mean(0)) / effects.std(0)
        rates = (log_prior - log_prior.mean()) @ torch.stack([standard, standard.square()]) / len(standard)
        led = rates.abs().amax(0) > PRIOR_SENSITIVITY
        return [name for name, is_led in zip(self.names[-columns:], led.tolist(), strict=True) if is_led]
