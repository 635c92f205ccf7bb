"""The tables that follow from a fit."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.analysis import contrasts, covariance
from jvtorch.analysis.arviz_export import to_arviz
from jvtorch.analysis.checks.predictive import Checks, posterior_checks, quick_checks
from jvtorch.analysis.comparisons.comparators import two_stage
from jvtorch.analysis.comparisons.loo import pointwise_loo, summarise_loo
from jvtorch.analysis.comparisons.population_mean import population_mean
from jvtorch.analysis.marker_scale import transform_curve
from jvtorch.analysis.parts import by_part
from jvtorch.analysis.prediction.predict import Times, predict
from jvtorch.analysis.simulation.frames import simulate_fit
from jvtorch.analysis.spreadsheets import keyed, quoted
from jvtorch.analysis.subject_effects import fitted, subject_effects
from jvtorch.analysis.table import Table
from jvtorch.data.composite import AnyCohort
from jvtorch.errors import InputError, require_known
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.result import Result
from jvtorch.runtime.devices import isolated


class Analysed:
    """Posterior draws and the tables that follow from them. `Fit` adds what is printed and saved."""

    def __init__(self, result: Result, cohort: AnyCohort | None) -> None:
        self.result, self._cohort = result, cohort
        self._checks: dict[int, Checks] = {}

    @property
    def has_data(self) -> bool:
        """Whether the fitted data are attached. A loaded fit has none unless `jv.load` was given them."""
        return self._cohort is not None

    @property
    def cohort(self) -> AnyCohort:
        """The data that were fitted, as tensors."""
        if self._cohort is None:
            raise InputError("A saved fit holds no data, and this needs them. Open it with jv.load(path, visits).")
        return self._cohort

    @property
    def converged(self) -> bool:
        """Whether the estimates can be relied on. Printing the fit gives the reasons."""
        return not self.result.problems

    @property
    def seed(self) -> int:
        """The seed that was given or drawn."""
        return self.result.run.seed

    @property
    @isolated()
    def prior_led(self) -> list[str]:
        """The outcome coefficients that the prior is deciding."""
        return list(self.result.prior_led)

    def _criterion(self, name: str) -> float:
        if self.result.maximum is None:
            raise InputError(f"The {name} belongs to a fit by method='ml'. Compare other fits with jv.compare.")
        return self.result.criteria[name]

    @property
    def log_likelihood(self) -> float:
        """The maximised log likelihood of an ML fit, with all constants."""
        return self._criterion("log likelihood")

    @property
    def aic(self) -> float:
        """Akaike's information criterion, of an ML fit."""
        return self._criterion("AIC")

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, of an ML fit. It counts every visit and every outcome."""
        return self._criterion("BIC")

    @property
    def draws(self) -> pd.DataFrame:
        """Chain, draw and a column per parameter."""
        chains, draws, _ = self.result.draws.shape
        table = pd.DataFrame(self.result.draws.flatten(0, 1).numpy(), columns=self.result.names, copy=True)
        table.insert(0, "draw", np.tile(np.arange(draws), chains))
        table.insert(0, "chain", np.repeat(np.arange(chains), draws))
        return table

    def summary(self) -> pd.DataFrame:
        """A row per parameter: mean, SD, quantiles and, for HMC, Monte Carlo error, ESS and R-hat.

        For ML: the estimate as `mean`, its standard error as `sd`, its Wald interval, and `boundary`.
        """
        return Table(self.result.summary.copy())

    @cached_property
    @isolated()
    def _subject_effects(self) -> pd.DataFrame:
        return subject_effects(self.result, self.cohort)

    def subject_effects(self) -> pd.DataFrame:
        """A row per subject: the posterior mean and 95% interval of each own effect, given marker and outcome."""
        return keyed(self._subject_effects.copy())

    @isolated()
    def fitted(self) -> pd.DataFrame:
        """A row per visit: the marker as modelled, the subject's own fitted curve and the population's."""
        parts = zip(self.result.markers.items(), self.cohort.markers, strict=True)
        tables = {prefix: fitted(each, own, self._subject_effects, prefix) for (prefix, each), own in parts}
        return keyed(by_part(tables, "marker"))

    @isolated()
    def transform_curve(self) -> pd.DataFrame:
        """The learned transform between its outer knots, or a rating scale's cutpoints: median and 95% interval."""
        return keyed(transform_curve(self.result))

    @isolated()
    def within_covariance(
        self, times: Sequence[Any] | None = None, at: Mapping[str, Any] | None = None, *, correlation: bool = False
    ) -> pd.DataFrame:
        """The covariance, or the correlation, of one subject's markers at `times`, over the population of subjects.

        Other predictors stay at `at`, or else at their mean or reference level.
        """
        table = partial(covariance.within_covariance, correlation=correlation)
        return keyed(covariance.for_each_marker(table, self.result, times, at))

    @isolated()
    def icc(self, times: Sequence[Any] | None = None, at: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The intraclass correlation at `times`: the share of the marker's variance that lies between subjects."""
        return keyed(covariance.for_each_marker(covariance.intraclass_correlation, self.result, times, at))

    @isolated()
    def predict(
        self,
        visits: pd.DataFrame,
        subjects: pd.DataFrame | None = None,
        times: Times | None = None,
        *,
        horizon: float | None = None,
        event_free_at: float | str | None = None,
    ) -> pd.DataFrame:
        """Risks or expected outcomes for any subjects, from their marker history and covariates, never their outcome.

        The interval is that of the risk given the history, from the posterior of the population's parameters.
        A subject with a missing covariate gets NaN.

        With `times`, there is a row per subject and time, which uses only the visits up to that time. It also
        forecasts a new measurement there, on the scale of the marker formula's left side. `times` is a list;
        or `"visits"`, for each subject's own; or a frame of ids, times and any other predictors of the marker
        that change between visits, without which there is no forecast.

        A survival risk runs from `since`, the time that the subject is known to have reached, to `by`. That is
        `horizon` later, by default the cohort's median follow-up. `times` without a `horizon` give instead the
        subject's survival curve from its last visit on. `event_free_at`, a time or a column of times, says that
        subjects are known to have been free of every event until then, if that is later. Where events compete,
        each risk is a cumulative incidence, and `survival` is the chance of none.

        With several markers or outcomes each column has its prefix, as in `death.risk` and `death.risk_lower`.
        """
        return keyed(predict(self.result, visits, subjects, times, horizon, event_free_at))

    @isolated()
    def contrast(self, values: Mapping[str, tuple[Any, Any]], at: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The first value of each predictor against its second, on the family's `scale`: median and 95% interval.

        Other predictors stay at `at`, or else at their population mean or reference level. That matters only
        under interactions.
        """
        return quoted(contrasts.contrast(self.result, values, at))

    @isolated()
    def effects(
        self, at: Mapping[str, Any] | None = None, *, by: str | Mapping[str, Sequence[Any]] | None = None
    ) -> pd.DataFrame:
        """A `contrast` for each predictor: one population SD above its mean, or each level against the reference.

        Under an interaction, the column `at` says whose effect a row is. `by` names a predictor, and gives the effects
        that interact with it in each of its subgroups: a factor's levels, or a number's mean and one SD on either
        side. `by={"age": [50, 70]}` chooses the values.
        """
        return quoted(
            contrasts.effects(self.result, at) if by is None else contrasts.subgroup_effects(self.result, by, at)
        )

    @isolated()
    def effect_curve(self, predictor: str, at: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The linear predictor along one predictor against its population mean: posterior median and 95% band."""
        return keyed(contrasts.effect_curve(self.result, predictor, at))

    @isolated()
    def check(self, table: str = "summary", *, seed: int = 0) -> pd.DataFrame:
        """Posterior predictive checks.

        `"summary"` has a row per check, with the probability that a replicate exceeds the data and whether it
        passed; where a check cannot be made, `note` says why. `"subjects"` has each subject's chi-square discrepancy
        p-value. `"marker"` has the density of the observed marker and of some replicates.
        """
        require_known("table", [table], ("summary", "subjects", "marker"))
        return keyed(self.all_checks(seed).table(table))

    @isolated()
    def all_checks(self, seed: int = 0) -> Checks:
        """The tables of `check`, with what the figures need to know of their rows."""
        if seed not in self._checks:
            self._checks[seed] = posterior_checks(self.result, self.cohort, seed)
        return self._checks[seed]

    @cached_property
    @isolated()
    def failed_checks(self) -> dict[str, str] | None:
        """The marker's checks that fail on a quick look, each with the option to try. None if that is not known."""
        return quick_checks(self.result, self.cohort) if self.has_data else self.result.failed_checks

    @cached_property
    @isolated()
    def _loo(self) -> pd.DataFrame:
        return pointwise_loo(self.result, self.cohort)

    def loo(self, *, pointwise: bool = False) -> pd.DataFrame:
        """The leave-one-subject-out expected log predictive density, in total or by subject.

        `elpd` is of a subject's marker and outcome together, `elpd_outcome` of its outcome given its marker.
        """
        return keyed(self._loo.copy()) if pointwise else summarise_loo(self._loo)

    @isolated()
    def comparators(self, part: str | None = None) -> pd.DataFrame:
        """The simpler methods' table on this fit's data and knots, with the fit's own rows first.

        `part` is `"outcome"` for `JointModel.two_stage`, the default where there is an outcome, or `"marker"` for
        `JointModel.population_mean`.
        """
        blueprint, data = self.result.blueprint, self.result.data
        part = part or ("outcome" if blueprint.encoding.outcomes else "marker")
        require_known("part", [part], ("outcome", "marker"))
        if part == "outcome":
            knots = blueprint.joint.outcome.knots if isinstance(blueprint, Blueprint) else None
            table, subjects = two_stage(blueprint.encoding, self.cohort, knots), data.with_outcome
        else:
            table = population_mean(blueprint.encoding, self.cohort, ("independence", "exchangeable"))
            subjects = data.subjects - data.without_visits
        own = self.summary().loc[table.index.unique("parameter").intersection(self.result.names, sort=False)]
        own = own.rename(columns={"mean": "estimate", "sd": "se"}).assign(subjects=subjects)[table.columns]
        return Table(pd.concat([pd.concat({"joint": own}, names=table.index.names), table]))

    @isolated()
    def simulate(
        self, visits: pd.DataFrame, subjects: pd.DataFrame | None = None, *, seed: int | None = None
    ) -> pd.DataFrame:
        """A copy of `visits` with the marker and outcome of new subjects, drawn at one draw of the posterior."""
        return keyed(simulate_fit(self.result, visits, subjects, seed))

    @isolated()
    def to_arviz(self, *, log_likelihood: bool | None = None, individuals: bool = False) -> Any:
        """The draws and the sampler's statistics as ArviZ's container, a variable per parameter, with ÷ for any slash.

        A fit that has its data adds each subject's log likelihood, for `arviz.loo`, at evenly thinned draws: fewer as
        the cohort grows. `log_likelihood=False` leaves it out, and True computes it even above 800 MB. Subjects are
        numbered by their row of `loo(pointwise=True)`, from 0; `individuals` gives their ids instead.
        """
        wanted = self.has_data if log_likelihood is None else log_likelihood
        return to_arviz(self.result, self.cohort if wanted else None, bool(log_likelihood), individuals)
