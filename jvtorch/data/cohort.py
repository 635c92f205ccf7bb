"""A cohort as tensors, and the encoding that turns any frames into one the same way."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.average_visit import AverageVisit
from jvtorch.data.effect_covariates import EffectCovariates
from jvtorch.data.responses import OutcomeCoding
from jvtorch.data.tables import Tables, tidy_tables
from jvtorch.errors import InputError
from jvtorch.formulas.design import Design, learn_response
from jvtorch.formulas.latent import check_latent_terms, placeholders, with_placeholders
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import source_column, variables
from jvtorch.values import columns
from jvtorch.values.disclosure import LEAST_CELL, round_quantiles, typical_times

MAX_RANDOM_TERMS = 12
MOST_TIMES = 10


@dataclass(frozen=True)
class Cohort:
    """Visits in long form, sorted by subject, in the user's units. `density.series.pad` pads and masks them."""

    tables: Tables
    counts: Tensor  # (subjects,): visits per subject
    marker: Tensor  # (visits,)
    fixed: Tensor  # (visits, p)
    random: Tensor  # (visits, q)
    variance: Tensor  # (visits, 1 + s)
    covariates: Tensor  # (subjects, columns): the observed part of each outcome column; NaN where unknown
    outcome: Tensor  # (subjects,): NaN where it, or one of its covariates, is unknown
    exposure: Tensor  # (subjects, e): offsets, or entry and time
    effect_covariates: Tensor  # (subjects, columns): centred; NaN where unknown
    average_fixed: Tensor | None  # (subjects, p): see `AverageVisit`; None where it is the same for all
    average_random: Tensor | None  # (subjects, q)

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids, sorted."""
        return self.tables.subjects.index

    @property
    def owner(self) -> Tensor:
        """Each visit's subject, (visits,)."""
        return torch.from_numpy(self.tables.owner)

    def select(self, keep: np.ndarray) -> Cohort:
        """The subjects where `keep` (subjects,) is true."""
        visits = keep[self.tables.owner]
        long = (each[visits] for each in (self.marker, self.fixed, self.random, self.variance))
        short = (each[keep] for each in (self.covariates, self.outcome, self.exposure, self.effect_covariates))
        averages = (None if each is None else each[keep] for each in (self.average_fixed, self.average_random))
        return Cohort(self.tables.select(keep), self.counts[keep], *long, *short, *averages)


@dataclass(frozen=True)
class Encoding:
    """What a model learned from its first data, in order to read other data alike."""

    model: Specification
    marker: Design
    fixed: Design
    random: Design
    variance: Design
    varying: list[str]  # the columns that change within a subject, the marker's own aside
    typical_visit: dict[str, float]  # the means of the marker's numeric predictors
    time: str | None = None  # what orders the visits: the model's `time`, or else a column that can stand for it
    typical_times: list[float] = field(default_factory=list)  # the times if they are few, or else some quantiles
    covariates: Design | None = None
    outcome: OutcomeCoding | None = None
    typical: dict[str, dict[str, float]] = field(default_factory=dict)  # summaries of the numeric outcome covariates
    effect_covariates: EffectCovariates | None = None
    average_visit: AverageVisit | None = None

    @classmethod
    def learn(cls, model: Specification, tables: Tables) -> Encoding:
        """Learn levels, knots and scales from the rows that the fit will use."""
        if tables.visits.empty:
            causes = "; ".join(f"{count:,} {cause}" for cause, count in tables.left_out.items())
            raise InputError(f"No visit can be used ({causes or 'there are no rows'}).")
        reference = dict(model.reference)
        marker = learn_response(model.marker_response, tables.visits)
        fixed = Design.learn(model.marker_terms, tables.visits, reference)
        random = Design.learn(model.random_terms, tables.visits, reference)
        if len(random.names) > MAX_RANDOM_TERMS:
            raise InputError(f"`random` has {len(random.names)} columns; the limit is {MAX_RANDOM_TERMS}.")
        variance = Design.learn(model.variance_terms, tables.visits, reference)
        varying = [name for name in tables.varying() if name not in model.marker_response.variables]
        numbers = tables.visits[model.marker_predictors].select_dtypes(float)
        encoding = cls(model, marker, fixed, random, variance, varying, numbers.mean().to_dict())
        encoding = replace(encoding, time=model.time or encoding._stand_in_for_time(tables))
        if encoding.time:
            times = typical_times(
                tables.visits[encoding.time], tables.owner, MOST_TIMES, model.residual == "unstructured"
            )
            encoding = replace(encoding, typical_times=times)
        if random.terms:
            moving = [*tables.varying(), *filter(None, [model.time or None])]
            encoding = replace(encoding, average_visit=AverageVisit.learn([fixed, random], tables.visits, moving))
        named = {name: source_column(name) for name in model.subject_variables}
        reference = {name: reference[column] for name, column in named.items() if column in reference}
        if model.outcome_response is not None:
            encoding = encoding._with_outcome(tables.subjects[model.outcome_variables], reference)
        return replace(encoding, effect_covariates=EffectCovariates.learn(model, tables, reference))

    def _with_outcome(self, subjects: pd.DataFrame, reference: dict[str, object]) -> Encoding:
        model = self.model
        complete = _with_ones(model, subjects.dropna())
        if complete.empty:
            missing = subjects.isna().sum()
            raise InputError(
                f"No subject has the outcome and all its covariates: {missing.max():,} lack {missing.idxmax()!r}."
            )
        outcome = OutcomeCoding.learn(model, complete)
        covariates = Design.learn(with_placeholders(model.outcome_terms), complete, reference)
        numeric = [name for name in model.covariates if name not in covariates.levels]
        typical = {name: _summarise(columns.require_numbers(complete[name])) for name in numeric}
        return replace(self, covariates=covariates, outcome=outcome, typical=typical)

    @property
    def outcome_levels(self) -> tuple[str, ...]:
        """The outcome's classes in order, or the non-event and the event; empty for numbers and without an outcome."""
        return self.outcome.levels if self.outcome else ()

    @property
    def marker_levels(self) -> dict[str, list[str]]:
        """The levels of the marker's factors."""
        return self.fixed.levels | self.random.levels | self.variance.levels

    def _stand_in_for_time(self, tables: Tables) -> str | None:
        """The first number in the formulas that never repeats within a subject, those of `random` first."""
        candidates = [name for name in variables(self.model.random_terms) + self.varying if name in self.varying]
        numeric = (name for name in candidates if not columns.is_text(tables.visits[name]))
        return next(filter(tables.never_repeats, numeric), None)

    def observed_columns(self, subjects: pd.DataFrame) -> np.ndarray:
        """The observed part of the outcome's design, for tidy subjects without missing values."""
        assert self.covariates is not None
        return self.covariates.matrix(_with_ones(self.model, subjects))

    def with_terms(self) -> Encoding:
        """Give the designs of a stored encoding their terms again, from the model's formulas."""
        model = self.model
        terms = {
            "marker": [(model.marker_response,)],
            "fixed": model.marker_terms,
            "random": model.random_terms,
            "covariates": with_placeholders(model.outcome_terms),
            "variance": model.variance_terms,
        }
        check_latent_terms(model.outcome_terms)
        return replace(
            self,
            effect_covariates=self.effect_covariates and self.effect_covariates.with_terms(model),
            outcome=self.outcome and self.outcome.with_terms(model),
            **{name: replace(design, terms=each) for name, each in terms.items() if (design := getattr(self, name))},
        )

    @property
    def designs(self) -> list[Design]:
        """Those of all the formulas' right sides."""
        effects = self.effect_covariates and self.effect_covariates.design
        return [design for design in (self.fixed, self.random, self.variance, self.covariates, effects) if design]

    @property
    def text_columns(self) -> set[str]:
        """The columns learned as text. One patient's '01' must stay that level, though alone it reads as a number."""
        factors = (item for design in self.designs for item in design.levels.items())
        return {source_column(name) for name, levels in factors if _is_text(levels)}

    def tables(self, visits: pd.DataFrame, subjects: pd.DataFrame | None, with_outcome: bool) -> Tables:
        """Tidy other frames. Without `with_outcome`, the outcome's columns are never read."""
        wanted = self.model.subject_variables if with_outcome else self.model.subject_predictors
        given = [frame for frame in (visits, subjects) if isinstance(frame, pd.DataFrame)]
        entry = self.model.follow_up[0]
        if entry and all(any(source_column(name) in frame for frame in given) for name in entry.variables):
            wanted = list(dict.fromkeys([*wanted, *entry.variables]))
        return tidy_tables(self.model, visits, subjects, wanted, self.text_columns)

    def outcome_needs(self, tables: Tables, with_response: bool = True) -> pd.DataFrame:
        """The columns without which a subject's outcome has no distribution: its own, and those behind `level`."""
        needs = tables.subjects[self.model.outcome_variables if with_response else self.model.covariates]
        if self.average_visit and "level" in variables(self.model.outcome_terms):
            return needs.assign(**{name: tables.traits[name] for name in self.average_visit.steady})
        return needs

    def cohort(self, tables: Tables) -> Cohort:
        """Evaluate the designs."""
        size = len(tables.subjects)
        covariates, outcome, exposure = np.zeros((size, 0)), np.full(size, np.nan), np.zeros((size, 0))
        if self.covariates and self.outcome:
            has_response = set(self.model.outcome_variables) <= set(tables.subjects.columns)
            known = self.outcome_needs(tables, has_response).notna().all(axis=1).to_numpy()
            rows = tables.subjects[known]
            covariates, exposure = (
                np.full((size, len(self.covariates.names)), np.nan),
                self.outcome.exposure(tables.subjects),
            )
            covariates[known] = self.observed_columns(rows)
            if has_response:
                outcome[known] = self.outcome.outcome(self.model, rows)
        marker, *designs = (
            each.matrix(tables.visits) for each in (self.marker, self.fixed, self.random, self.variance)
        )
        arrays = (np.bincount(tables.owner, minlength=size), marker[:, 0], *designs, covariates, outcome, exposure)
        shifting = self.effect_covariates.columns(tables.subjects) if self.effect_covariates else np.zeros((size, 0))
        averages = (
            self.average_visit and torch.from_numpy(self.average_visit.means(design, tables.traits))
            for design in (self.fixed, self.random)
        )
        tensors = (torch.from_numpy(np.ascontiguousarray(array)) for array in (*arrays, shifting))
        return Cohort(tables, *tensors, *averages)


def encode_cohort(model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> tuple[Encoding, Cohort]:
    """Tidy and encode a model's first data."""
    tables = tidy_tables(model, visits, subjects, model.subject_variables)
    encoding = Encoding.learn(model, tables)
    return encoding, encoding.cohort(tables)


def _summarise(column: pd.Series) -> dict[str, float]:
    low, high = round_quantiles(column.to_numpy(), [0.025, 0.975])
    # Two values a unit apart are codes. Others are named only if enough subjects have each.
    two_valued = column.nunique() == 2 and (np.ptp(column) == 1 or column.value_counts().min() >= LEAST_CELL)
    summary = {"mean": column.mean(), "sd": column.std(), "low": low, "high": high, "two_valued": two_valued}
    if summary["two_valued"]:
        summary["low"], summary["high"] = column.min(), column.max()
    return {name: float(value) for name, value in summary.items()}


def _is_text(levels: list[str]) -> bool:
    values = columns.tidy(pd.Series(levels))
    return columns.is_text(values) or list(map(columns.label, values)) != levels


def _with_ones(model: Specification, subjects: pd.DataFrame) -> pd.DataFrame:
    return subjects.assign(**dict.fromkeys(placeholders(model.outcome_terms), 1.0))
