"""The model that users write down."""

import datetime
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, cast

import pandas as pd
import torch

from jvtorch.analysis import description
from jvtorch.analysis.checks.predictive import prior_checks
from jvtorch.analysis.comparisons import comparators
from jvtorch.analysis.comparisons.population_mean import population_mean
from jvtorch.analysis.comparisons.power_transform import power_sensitivity
from jvtorch.analysis.parts import by_part
from jvtorch.analysis.prediction import validation
from jvtorch.analysis.prediction.accuracy import accuracy
from jvtorch.analysis.simulation.frames import simulate_values
from jvtorch.analysis.spreadsheets import keyed, quoted
from jvtorch.data.composite import CompositeCohort
from jvtorch.data.reading import read_cohort
from jvtorch.density.composite_model import sample_composite
from jvtorch.density.pyro_models import full_model, sample_subjects
from jvtorch.density.renewed import PointsPosterior, posterior_of
from jvtorch.errors import ConvergenceWarning, InputError, PriorWarning, require_known
from jvtorch.fit import Fit
from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint
from jvtorch.fitting.keeper import Keeper
from jvtorch.fitting.options import Options
from jvtorch.fitting.preparing import prepare
from jvtorch.fitting.result import Result
from jvtorch.fitting.run import fit_cohort
from jvtorch.formulas.composite import specify
from jvtorch.formulas.specification import Specification
from jvtorch.inference.mode import find_mode, head_start
from jvtorch.integrals.base import Quadrature
from jvtorch.joint.prior import parse_priors
from jvtorch.parameters.blocks import Population
from jvtorch.report import printing
from jvtorch.report.equations import describe_model
from jvtorch.runtime.devices import isolated
from jvtorch.storage.checkpoint import read as read_saved
from jvtorch.storage.resuming import FileKeeper, data_difference

PYRO_NODES = 24

type ByName[Value] = Value | Mapping[str, Value]


class JointModel:
    """A repeated marker with a subject's own trend and variance, and an outcome that these predict.

    `marker` and `outcome` may each be a dictionary of formulas by name. Any argument that describes one is then a
    single value for all, or a dictionary by the same names. Survival outcomes on one time column compete.

    Parameters
    ----------
    subject
        The id column.
    marker
        A formula for the marker's population mean, such as `"sbp ~ years + sex"`. Its left side may be a
        transform, such as `log(sbp)`.
    random
        The right side of a formula for the terms that vary by subject. Their coefficients are `b0` (the
        intercept), `b1`, ... in the order written. `"0"` gives none.
    outcome
        A formula in subject-level columns and in `b0`, `b1`, ..., `level`, `variance`, `sd` and
        `log_variance`; with several markers, as in `sbp.sd`. None fits the marker alone. A count may have a term
        `offset(log(exposure))`. A survival outcome is written `Surv(time, event)`, `Surv(entry, time, event)` or
        `Interval(last_free, first_seen)`. Its terms may follow a marker through time, as `value(sbp)`,
        `slope(sbp)`, `average(sbp)` and `sd(sbp)`; its covariates may change; and it may have `strata(column)`.
    family
        The outcome's distribution: `"binary"` (logit), `"probit"`, `"cloglog"`, `"ordinal"`, `"nominal"`,
        `"gaussian"`, `"poisson"`, `"negative_binomial"` or `"survival"`.
    variance
        The right side of a formula for the log residual variance.
    random_variance
        Whether each subject has a variance of its own. False gives the ordinary mixed model. The right side of a
        formula gives each subject its own slopes in the log variance too, named `u1`, `u2`, ...
    correlate
        `"all"` correlates the coefficients and the log variance; `"coefficients"` keeps the log variance
        independent of them; `"none"` keeps all independent.
    time
        The time column, for `until`, `first()`, `last()`, `residual`, tables and plots. A survival outcome needs it,
        on the clock of `Surv`, and visits after the event are left out; False says that all came before follow-up.
    residual
        The correlation of a subject's residuals: `"independent"`, `"ar1"` in continuous time, or `"unstructured"`.
    until
        A time, or a subject-level column of times. Later visits are left out.
    reference
        Column to its reference level. For the outcome, that is the level that is not the event.
    priors
        Parameter or group name to a prior in the user's units, such as `{"outcome": "normal(0, 1)"}`.
    rounding
        The step to which the marker was rounded, on the scale of the formula's left side. Inferred if None.
    levels
        The classes of an ordinal or nominal outcome, in order. Numbers and ordered categoricals need none.
    baseline
        A survival outcome's baseline hazard: `"spline"` or `"weibull"`.
    effect_covariates
        The right side of a formula in subject-level columns, on which the means of all the subject effects depend.
        By default it is the outcome's observed terms; `"0"` gives none.
    distribution
        Of the marker: `"normal"`; `"student_t"`, where `variance` is the square of the scale; `"contaminated"`,
        a normal with a few stray values; or `"ordinal"`, a cumulative probit for a short rating scale.
    limits
        `(low, high)` in the marker column's own units, each a number, a column or None. A value at or beyond one is
        censored there.
    transform
        `"spline"` learns a smooth rising transform of the marker, along with the rest.
    between_variance
        The right side of a formula for the log of the variance between subjects.
    random_inertia
        With `residual="ar1"`, whether each subject has a serial correlation of its own, named `inertia`.
    """

    def __init__(
        self,
        subject: str | None = None,
        marker: ByName[str | None] = None,
        *,
        random: ByName[str] = "1",
        outcome: ByName[str | None] = None,
        family: ByName[str] = "binary",
        variance: ByName[str] = "1",
        random_variance: ByName[bool | str] = True,
        correlate: ByName[str] = "all",
        time: str | Literal[False] | None = None,
        residual: ByName[str] = "independent",
        until: float | str | datetime.date | None = None,
        reference: Mapping[str, Any] | None = None,
        priors: Mapping[str, str] | None = None,
        rounding: ByName[float | None] = None,
        levels: ByName[Sequence[Any] | None] = None,
        baseline: ByName[str] = "spline",
        effect_covariates: ByName[str | None] = None,
        distribution: ByName[str] = "normal",
        limits: ByName[Sequence[float | str | None] | None] = None,
        transform: ByName[str | None] = None,
        between_variance: ByName[str] = "1",
        random_inertia: ByName[bool] = False,
        **misspelt: Any,
    ) -> None:
        require_known("model argument", misspelt, [each.name for each in fields(Specification)])
        if subject is None or marker is None:
            raise InputError("A model needs `subject`, the id column, and `marker`, a formula such as 'sbp ~ years'.")
        self.specification = specify(
            subject=subject,
            marker=marker,
            random=random,
            outcome=outcome,
            family=family,
            variance=variance,
            random_variance=random_variance,
            correlate=correlate,
            time=time,
            residual=residual,
            until=until,
            reference={} if reference is None else reference,
            priors={} if priors is None else priors,
            rounding=rounding,
            levels=levels,
            baseline=baseline,
            effect_covariates=effect_covariates,
            distribution=distribution,
            limits=limits,
            transform=transform,
            between_variance=between_variance,
            random_inertia=random_inertia,
        )
        parse_priors(self.specification.priors)

    def __repr__(self) -> str:
        return describe_model(self.specification)

    def replace(self, **changes: Any) -> JointModel:
        """A model like this one, with some arguments changed."""
        return JointModel(**self.specification.arguments() | changes)

    def fit(
        self,
        visits: pd.DataFrame,
        subjects: pd.DataFrame | None = None,
        *,
        method: str = "hmc",
        device: str | torch.device = "auto",
        seed: int | None = None,
        chains: int | None = None,
        draws: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Fit[JointModel]:
        """Fit the model. A fit that has not converged says so in a `ConvergenceWarning`.

        Parameters
        ----------
        visits
            A row per visit.
        subjects
            A row per subject. Without it, the outcome and its covariates are read from `visits`.
        method
            `"hmc"` for the final answer, `"svi"` for a quick look, or `"ml"` for maximum likelihood.
        device
            `"auto"` takes CUDA where there is one; or `"cpu"`, `"cuda"`, `"cuda:1"`.
        seed
            With `compile`, it fixes the result on one machine. If None, one is drawn and printed.
        chains
            For HMC. By default 8, or on a GPU up to 64 where the cohort is small for the card.
        draws
            Draws kept per chain. If None, HMC runs until it has converged, up to `max_draws` (5,000).
        checkpoint
            A file to save the run in, every `checkpoint_every` seconds (10). The same call resumes from it.
            With `max_time`, the run is saved and raises `Stopped` after that many seconds.
        progress
            Whether to show a progress bar.
        **options
            `max_draws`, `checkpoint_every`, `max_time`; `compile`: true or false, where the default goes by size; and
            `points`, which integrates over the subject effects by so many renewed points, whatever the model.
        """
        named = {"method": method, "device": device, "seed": seed, "chains": chains, "draws": draws}
        settings = Options.from_mapping(named | {"checkpoint": checkpoint, "progress": progress} | options)
        keeper = Keeper(settings) if checkpoint is None else FileKeeper(settings)
        result, cohort = fit_cohort(*isolated()(read_cohort)(self.specification, visits, subjects), keeper)
        fit = Fit(result, cohort, self, (visits, subjects))
        if not fit.converged:
            warnings.warn(printing.verdict(result), ConvergenceWarning, stacklevel=2)
        for note in isolated()(printing.cautions)(result):
            warnings.warn(note, PriorWarning, stacklevel=2)
        return fit

    @isolated()
    def describe(
        self,
        visits: pd.DataFrame,
        subjects: pd.DataFrame | None = None,
        *,
        by: str = "wave",
        wave: str | None = None,
        min_visits: int | None = None,
        columns: Sequence[str] = (),
    ) -> pd.DataFrame:
        """The cohort table: counts, means, SDs and percentages of the model's variables, a column per wave.

        Waves are the values of the column `wave`; without it, the times if those are few, or else the visits'
        numbers. With `min_visits`, subjects who have fewer are set beside the rest as `excluded`.
        `columns` adds variables that the model does not use.

        `by="outcome"` gives a paper's Table 1 instead: a column for each class or cause of the first outcome, where
        each subject counts once.
        """
        encoding, cohort = read_cohort(self.specification, visits, subjects)
        require_known("value of `by`:", [by], ("wave", "outcome"))
        if by == "outcome":
            if wave is not None or min_visits is not None:
                raise InputError("`wave` and `min_visits` are for the table by wave.")
            extra = description.read_columns(encoding.markers[0], cohort.markers[0], visits, subjects, columns)
            return quoted(description.table_one(encoding, cohort, description.outcome_groups(encoding, cohort), extra))
        tables = {}
        for prefix, part, own in zip(encoding.model.markers, encoding.markers, cohort.markers, strict=True):
            waves, extra = description.read_waves(part, own, visits, subjects, wave, columns)
            tables[prefix] = description.describe(part, own, waves, extra, min_visits, outcomes=encoding.outcomes)
        return quoted(by_part(tables, "marker"))

    @isolated()
    def two_stage(self, visits: pd.DataFrame, subjects: pd.DataFrame | None = None) -> pd.DataFrame:
        """The outcome's coefficients by the simpler methods, indexed by method and parameter.

        `least squares` and `empirical Bayes` put each subject's estimated effects into the outcome formula.
        `SD`, `CV`, `ARV` and `VIM` are per SD, adjusted for the subject's mean and the observed covariates.
        """
        return comparators.two_stage(*read_cohort(self.specification, visits, subjects))

    @isolated()
    def population_mean(
        self,
        visits: pd.DataFrame,
        subjects: pd.DataFrame | None = None,
        *,
        working: Sequence[str] = ("independence", "exchangeable"),
    ) -> pd.DataFrame:
        """The marker formula by naive least squares and by GEE, indexed by method and parameter.

        `working` lists GEE's working correlations, which may also be `"ar1"` and `"unstructured"`. Its standard
        errors are robust. Those of least squares take all visits as independent, and so are wrong.
        """
        return population_mean(*read_cohort(self.specification, visits, subjects), working)

    @isolated()
    def power_sensitivity(
        self,
        visits: pd.DataFrame,
        subjects: pd.DataFrame | None = None,
        *,
        powers: Sequence[float] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Refit with the marker raised to each of `powers` (0 is the log), and to the one that its likelihood favours.

        Latent predictors are contrasted at their 90th against their 10th percentile, which means the same on
        every scale. Priors and knots in the marker's units cannot carry over, so all these fits use the defaults.
        `options` are those of `fit`.
        """
        return quoted(power_sensitivity(self.specification, visits, subjects, powers, Options.for_refits(options)))

    @isolated()
    def cross_validate(
        self,
        visits: pd.DataFrame,
        subjects: pd.DataFrame | None = None,
        *,
        folds: int = 5,
        predictions: bool = False,
        landmark: float | None = None,
        horizon: float | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """The `jv.accuracy` of predictions for held-out subjects: for risks, AUC, Brier score and calibration.

        With `predictions`, those predictions themselves, for `jv.accuracy` and `jv.plots.calibration`. For survival,
        each subject is predicted at `landmark` after its entry, from the visits until then, for the next `horizon`.
        `options` are those of `fit`.
        """
        settings, data = Options.for_refits(options), read_cohort(self.specification, visits, subjects)
        held_out = validation.held_out_risks(*data, folds, settings, landmark, horizon)
        return keyed(held_out) if predictions else accuracy(held_out)

    @isolated()
    def check_priors(
        self, visits: pd.DataFrame, subjects: pd.DataFrame | None = None, *, table: str = "summary", seed: int = 0
    ) -> pd.DataFrame:
        """The data's scale and event rate beside those of cohorts drawn from the prior. See `Fit.check`."""
        require_known("table", [table], ("summary", "marker"))
        encoding, cohort = read_cohort(self.specification, visits, subjects)
        return keyed(prior_checks(encoding, cohort, seed).table(table))

    @isolated()
    def simulate(
        self,
        visits: pd.DataFrame,
        values: Mapping[str, float],
        subjects: pd.DataFrame | None = None,
        *,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """A copy of `visits` with the marker and the outcome drawn from the model.

        `visits` gives the ids, times and covariates. `values` gives each parameter, named as in a summary;
        correlations and `effect_mean` left out are zero. A survival outcome is simulated from a Weibull baseline,
        and censored at the time in `visits` or, without that column, at each subject's last visit.
        """
        return keyed(simulate_values(self.specification, visits, subjects, values, seed))

    @isolated()
    def pyro_model(
        self, visits: pd.DataFrame, subjects: pd.DataFrame | None = None, *, form: str = "full"
    ) -> tuple[Callable[[], Any], list[str]]:
        """The model on these data as a Pyro model of no arguments, and the names of its parameters.

        Both forms have the unconstrained latent site `position`, and the deterministic site `parameters` in the
        user's units. `"collapsed"` integrates the subject effects out. `"full"` is generative: it also has a site for
        each parameter, under its name, then `effects` (subjects, effects), `marker` and `outcome`. Those two have
        their prefixes where there are several, and causes that compete share one, as in `death.transplant.outcome`.
        """
        require_known("form", [form], ("full", "collapsed"))
        encoding, cohort = read_cohort(self.specification, visits, subjects)
        blueprint, integrator, start = prepare(encoding, cohort)
        if isinstance(blueprint, CompositeBlueprint):  # no fit will check the hazard's integral
            blueprint = replace(blueprint, hazard_nodes=PYRO_NODES, hazard_shape=1.0)
            integrator = blueprint.integrator(cast(CompositeCohort, cohort))
        if form == "collapsed":
            posterior = posterior_of(integrator, blueprint.prior(), torch.device("cpu"))
            # Another algorithm will not ask the integral to check itself.
            if isinstance(posterior, PointsPosterior):
                posterior.centre_on(find_mode(posterior, head_start(posterior, start)).approximation.centre)
            by_points = integrator.rule.by_points
            posterior.likelihood.use_rule(Quadrature(False, 256, 256, True) if by_points else Quadrature(True, 47, 21))
            return partial(posterior.model, report=True), blueprint.names
        return partial(
            full_model, integrator, blueprint.prior(), blueprint.names, _sites(blueprint, cohort)
        ), blueprint.names


def _sites(blueprint: AnyBlueprint, cohort: Any) -> Callable[[Population], torch.Tensor]:
    """The subjects' part of the full Pyro model."""
    everyone = [torch.arange(len(cohort.counts))]
    markers = [next(part.padded(own, everyone)) for part, own in zip(blueprint.markers, cohort.markers, strict=True)]
    if isinstance(blueprint, CompositeBlueprint):
        return partial(sample_composite, blueprint.joint, markers, blueprint.outcomes(cohort))
    return lambda population: sample_subjects(blueprint.joint, population, markers[0])[0]


@isolated()
def load(
    path: str | os.PathLike[str], visits: pd.DataFrame | None = None, subjects: pd.DataFrame | None = None
) -> Fit[JointModel]:
    """Open a saved fit. Give the data that it was fitted to for subject effects, checks and LOO."""
    result = read_saved(path)
    if not isinstance(result, Result):
        raise InputError(f"{path} is a checkpoint, not a saved fit. Resume it with model.fit(visits, checkpoint=path).")
    encoding = result.blueprint.encoding
    model = JointModel(**encoding.model.arguments())
    if visits is None:
        return Fit(result, None, model)
    tables = encoding.tables(visits, subjects, with_outcome=True)
    if difference := data_difference(result.data.fingerprint, tables.fingerprint()):
        raise InputError(f"{path} was fitted to other data: {difference}. For new subjects, use fit.predict(visits).")
    return Fit(result, encoding.cohort(tables), model, (visits, subjects))
