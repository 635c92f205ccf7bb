"""The two-stage fits and the summary measures that the joint model is compared with."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.least_squares import SubjectRegression
from jvtorch.analysis.occasions import NO_ORDER, Occasions
from jvtorch.analysis.table import Table
from jvtorch.data.cohort import Cohort
from jvtorch.errors import DataWarning, InputError
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.pilot import MarkerMode, fit_marker, scale_outcome
from jvtorch.fitting.wald import NORMAL_QUANTILE
from jvtorch.formulas.composite import Composite, Model
from jvtorch.formulas.specification import Specification
from jvtorch.integrals.base import Index
from jvtorch.outcomes.regressions import regress

COLUMNS = ["estimate", "se", "2.5%", "97.5%", "subjects"]
PER_SD = ", per SD"
MODE_SUBJECTS = 20_000  # more would not move the empirical Bayes estimates


def require_plain(model: Model, what: str) -> Specification:
    """For an analysis of one summary for each subject."""
    if isinstance(model, Composite):
        raise InputError(
            f"{what} takes one marker and one outcome, whose terms are fixed for each subject. It has no form for "
            "several, nor for value(), changing covariates, strata() or Interval()."
        )
    return model


def two_stage(encoding: Any, cohort: Any, knots: dict[str, list[float]] | None = None) -> pd.DataFrame:
    """See `JointModel.two_stage`. `knots` are those of a fit, where the table is to stand beside one."""
    if require_plain(encoding.model, "A two-stage fit").outcome is None:
        raise InputError("A two-stage fit needs a model with an outcome.")
    mode = fit_marker(encoding, cohort, MODE_SUBJECTS // (10 if encoding.model.beyond_normal else 1))
    blueprint = mode.blueprint.with_outcome(scale_outcome(mode, cohort, knots))
    regression = SubjectRegression(blueprint, cohort)
    assert blueprint.joint.outcome.predictor is not None
    names = list(blueprint.joint.outcome.predictor.names)
    designs = {
        "least squares": _least_squares_design(blueprint, cohort, mode, regression),
        "empirical Bayes": _empirical_bayes_design(blueprint, cohort, mode),
    }
    fits = {method: _second_stage(blueprint, cohort, design, names) for method, design in designs.items()}
    if further := [name for term in encoding.model.outcome_terms for factor in term for name in factor.further]:
        empty = fits["least squares"][0].assign(**dict.fromkeys(COLUMNS[:4], np.nan))
        fits["least squares"] = empty, f"a subject's own regression gives no {further[0]}"

    is_observed = ~blueprint.joint.outcome.is_latent[: len(names)].bool()
    adjusters = designs["empirical Bayes"][:, is_observed]
    observed = [name for name, keep in zip(names, is_observed, strict=True) if keep]
    mean, measures = _summary_measures(cohort, regression, encoding.time)
    for method, measure in measures.items():
        pair = torch.stack([measure, mean], 1)
        used = pair[pair.isfinite().all(1) & cohort.outcome.isfinite()]
        standard = (pair - used.mean(0)) / used.std(0).clamp(min=1e-300) if len(used) > 1 else pair
        columns = [f"{method}{PER_SD}", f"mean{PER_SD}", *observed]
        fits[method] = _second_stage(blueprint, cohort, torch.cat([standard, adjusters], 1), columns)
    if encoding.time is None:
        warnings.warn(f"ARV is left out, as {NO_ORDER}.", DataWarning, stacklevel=2)
    return methods_table(fits)


def methods_table(fits: dict[str, tuple[pd.DataFrame, str]]) -> pd.DataFrame:
    """The rows of each method, with a warning for each problem that has left estimates missing."""
    for problem in dict.fromkeys(problem for _, problem in fits.values() if problem):
        methods = "; ".join(method for method, (_, own) in fits.items() if own == problem)
        warnings.warn(f"Estimates are missing ({methods}): {problem}.", DataWarning, stacklevel=3)
    return Table(pd.concat({method: table for method, (table, _) in fits.items()}, names=["method", "parameter"]))


def _least_squares_design(
    blueprint: Blueprint, cohort: Cohort, mode: MarkerMode, regression: SubjectRegression
) -> Tensor:
    """The design at each subject's own regression; NaN for a subject with too few visits to have one."""
    joint, predictor = blueprint.joint, blueprint.joint.outcome.predictor
    assert predictor is not None
    mean = joint.marker.mean(mode.population.mean)[0]
    marker = blueprint.instrument(None).modelled(cohort.marker, mode.population)[0]
    deviations, residuals = regression.solve(marker - cohort.fixed @ mean)
    if joint.between is not None:
        widening = (cohort.between @ joint.between.report(mode.population)[0] / 2).exp()
        deviations = deviations * (cohort.counts / regression.total(widening)).nan_to_num(1)[:, None]
    floor = blueprint.floor.under(mode.statistics, float(joint.marker.unit))[0] * joint.marker.unit**2
    squares = regression.total(residuals.square()).maximum(floor)
    covariates = blueprint.joint.outcome.standardise(cohort.covariates)
    effects = joint.centre(mode.population).repeat(len(squares), 1)
    effects[:, joint.layout.coefficients] += deviations
    effects[:, joint.layout.log_variance] = (squares / regression.freedom).log()
    design = predictor.design(joint.latents(mode.population, effects, mode.integrator.traits), covariates)
    return design.where(
        ((regression.freedom >= joint.layout.random_variance) & (regression.rank == deviations.shape[1]))[:, None],
        torch.nan,
    )


def _empirical_bayes_design(blueprint: Blueprint, cohort: Cohort, mode: MarkerMode) -> Tensor:
    """The design's expectation given each subject's marker, at the marker model's mode."""
    predictor, covariates = blueprint.joint.outcome.predictor, blueprint.joint.outcome.standardise(cohort.covariates)
    assert predictor is not None
    population = mode.population.repeat(4)

    def expectation(chunk: Index, effects: Tensor) -> Tensor:
        latents = blueprint.joint.latents(population, effects, mode.integrator.traits.select(chunk))
        return predictor.design(latents, covariates[chunk]).mean((0, 1))

    return torch.from_numpy(mode.integrator.map_effects(expectation, population, 64, with_outcome=False))


def _summary_measures(
    cohort: Cohort, regression: SubjectRegression, time: str | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each subject's mean, and its variability by the usual measures; NaN with fewer than two visits."""
    counts = cohort.counts.double().where(cohort.counts > 1, torch.nan)
    mean = regression.total(cohort.marker) / counts
    sd = (regression.total((cohort.marker - mean[cohort.owner]).square()) / (counts - 1)).sqrt()
    measures = {"SD": sd}
    positive = mean.where(mean > 0, torch.nan)
    is_positive = (mean > 0).sum() >= 0.95 * (counts > 1).sum()  # a ratio means little on a scale without a true zero
    if is_positive:
        measures["CV"] = sd / positive
    if time is not None:
        measures["ARV"] = _average_real_variability(cohort, Occasions.of(cohort.tables, time))
    if is_positive and (varies := sd > 1e-12 * positive).sum() > 2:
        # Variability independent of the mean (Rothwell et al. 2010): SD over the power of the mean that it grows with.
        power = np.polyfit(mean[varies].log().numpy(), sd[varies].log().numpy(), 1)[0]
        measures["VIM"] = sd / (positive / positive.nanmean()) ** power
    return mean, measures


def _average_real_variability(cohort: Cohort, occasions: Occasions) -> Tensor:
    """The mean absolute change from one time to the next, of the marker's mean at each; NaN without two times."""
    means, later = occasions.mean(cohort.marker.numpy()), occasions.later
    total, count = (
        torch.from_numpy(np.bincount(occasions.owner[later], weights, len(cohort.counts))).double()
        for weights in (np.abs(means[later] - means[later - 1]), None)
    )
    return total / count


def _second_stage(blueprint: Blueprint, cohort: Cohort, design: Tensor, columns: list[str]) -> tuple[pd.DataFrame, str]:
    """A method's rows, and why any of them is missing."""
    family, used = blueprint.joint.outcome.family, design.isfinite().all(1) & cohort.outcome.isfinite()
    kept = [index for index, name in enumerate(columns) if name != "Intercept" or not family.hides_intercept]
    classes = [f"[{level}]" for level in blueprint.encoding.outcome_levels[1:]] if family.predictors > 1 else [""]
    names = [
        f"{name} {level}".strip() if name.endswith(PER_SD) else f"outcome{level}[{name}]"
        for level in classes
        for name in map(columns.__getitem__, kept)
    ]
    estimate, se, problem = regress(family, design[used][:, kept].numpy(), cohort.observations.select(used))
    if used.any() and family.predictors > 1 and len(cohort.outcome[used].unique()) <= family.predictors:
        problem = "a class of the outcome has no subject with enough visits. Merge it with another"
    if estimate.size != len(names):
        estimate = se = np.full(len(names), np.nan)
    return wald_table(estimate.T.flatten(), se.T.flatten(), names, int(used.sum())), problem


def wald_table(estimate: np.ndarray, se: np.ndarray, names: list[str], subjects: int) -> pd.DataFrame:
    """A method's rows in a table of comparators."""
    table = np.column_stack([estimate, se, estimate - NORMAL_QUANTILE * se, estimate + NORMAL_QUANTILE * se])
    return pd.DataFrame(table, names, COLUMNS[:4]).assign(subjects=subjects)
