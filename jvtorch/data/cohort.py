"""A cohort as tensors, and the encoding that turns any frames into one the same way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.average_visit import AverageVisit
from jvtorch.data.effect_covariates import EffectCovariates, without_copies_of_the_marker
from jvtorch.data.limits import modelled_limits, within_limits
from jvtorch.data.responses import OutcomeCoding
from jvtorch.data.tables import Tables, tidy_tables
from jvtorch.effects.layout import Layout
from jvtorch.errors import InputError
from jvtorch.formulas.design import Design, learn_response
from jvtorch.formulas.latent import build_predictor, check_latent_terms, placeholders, with_placeholders
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import Term, source_column, variables
from jvtorch.markers.visits import VisitDesigns
from jvtorch.outcomes.base import Family
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.predictor import Predictor
from jvtorch.values import columns
from jvtorch.values.disclosure import LEAST_CELL, round_quantiles, typical_times

MAX_RANDOM_TERMS = 12
MOST_TIMES = 10


@dataclass(frozen=True)
class Cohort:
    """Visits in long form, sorted by subject, in the user's units. `markers.series.pad` pads and masks them."""

    tables: Tables
    counts: Tensor  # (subjects,): visits per subject
    marker: Tensor  # (visits,); NaN in a design that is still to be filled
    fixed: Tensor  # (visits, p)
    random: Tensor  # (visits, q)
    variance: Tensor  # (visits, 1 + s)
    own_variance: Tensor  # (visits, r): see `VisitDesigns`
    between: Tensor  # (visits, w)
    covariates: Tensor  # (subjects, columns): the observed part of each outcome column; NaN where unknown
    observations: Observations
    effect_covariates: Tensor  # (subjects, columns): centred; NaN where unknown
    average_fixed: Tensor | None = None  # (subjects, p): see `AverageVisit`; None where it is the same for all
    average_random: Tensor | None = None  # (subjects, q)
    limits: Tensor | None = None  # (visits, 2): see `Instrument`

    @property
    def visit_designs(self) -> VisitDesigns:
        """All the designs of the marker."""
        return VisitDesigns._make(getattr(self, name) for name in VisitDesigns._fields)

    @property
    def is_exact(self) -> Tensor:
        """Whether each visit lies within its limits, (visits,)."""
        limits = self.fixed[:, :0] if self.limits is None else self.limits
        return (self.marker[:, None] != limits).all(1)

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids, sorted."""
        return self.tables.subjects.index

    @property
    def owner(self) -> Tensor:
        """Each visit's subject, (visits,)."""
        return torch.from_numpy(self.tables.owner)

    @property
    def outcome(self) -> Tensor:
        """`Observations.value`."""
        return self.observations.value

    @property
    def markers(self) -> tuple[Cohort, ...]:
        """As a `CompositeCohort` has them."""
        return (self,)

    @property
    def outcomes(self) -> tuple[Cohort, ...]:
        """See `markers`."""
        return (self,) * bool(self.covariates.shape[1])

    def with_observations(self, observations: list[Observations]) -> Cohort:
        """One for each of `outcomes`."""
        return replace(self, observations=observations[0])

    def select(self, keep: np.ndarray) -> Cohort:
        """The subjects where `keep` (subjects,) is true."""
        visits = keep[self.tables.owner]
        long = ("marker", "limits", *VisitDesigns._fields)
        changed = {name: each[visits] for name in long if (each := getattr(self, name)) is not None}
        short = ("counts", "covariates", "effect_covariates", "average_fixed", "average_random")
        changed |= {name: each[keep] for name in short if (each := getattr(self, name)) is not None}
        return replace(self, tables=self.tables.select(keep), observations=self.observations.select(keep), **changed)


@dataclass(frozen=True)
class Centred:
    """A design without its intercept, less its mean over the first data's visits."""

    design: Design
    centre: np.ndarray  # (columns,)

    @classmethod
    def learn(cls, terms: list[Term], visits: pd.DataFrame, reference: dict[str, object]) -> Centred | None:
        """None without terms."""
        if not terms:
            return None
        design = Design.learn([(), *terms], visits, reference)
        return cls(design, design.matrix(visits).mean(0)[1:])

    @property
    def names(self) -> list[str]:
        """The columns."""
        return self.design.names[1:]

    def matrix(self, frame: pd.DataFrame, extend: bool = False) -> np.ndarray:
        """See `Design.matrix`."""
        return self.design.matrix(frame, extend)[:, 1:] - self.centre

    def with_terms(self, terms: list[Term]) -> Centred:
        """See `Encoding.with_terms`."""
        return replace(self, design=replace(self.design, terms=[(), *terms]))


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
    own_variance: Centred | None = None
    between: Centred | None = None
    needed_traits: tuple[str, ...] = ()  # the markers' predictors behind what a composite's outcome reads

    @classmethod
    def learn(cls, model: Specification, tables: Tables, levels: tuple[str, ...] | None = None) -> Encoding:
        """Learn levels, knots and scales from the rows that the fit will use.

        A design that is to be filled gives the outcome's `levels`, and needs neither marker nor outcome.
        """
        encoding, reference = cls.learn_marker(model, tables, levels is None), subject_reference(model)
        if model.outcome_response is not None:
            encoding = encoding.with_outcome(tables.subjects.filter(model.outcome_variables), levels)
        terms = without_copies_of_the_marker(model.effect_terms, model, tables)
        return replace(encoding, effect_covariates=EffectCovariates.learn(terms, tables, reference))

    @classmethod
    def learn_marker(cls, model: Specification, tables: Tables, has_values: bool) -> Encoding:
        """All but the outcome and the effect covariates."""
        if tables.visits.empty:
            causes = "; ".join(f"{count:,} {cause}" for cause, count in tables.left_out.items())
            raise InputError(f"No visit can be used ({causes or 'there are no rows'}).")
        reference = dict(model.reference)
        marker = Design([(model.marker_response,)], names=[model.marker_response.text])
        marker = learn_response(model.marker_response, within_limits(model, tables.visits)) if has_values else marker
        fixed = Design.learn(model.marker_terms, tables.visits, reference)
        random = Design.learn(model.random_terms, tables.visits, reference)
        if len(random.names) > MAX_RANDOM_TERMS:
            raise InputError(f"`random` has {len(random.names)} columns; the limit is {MAX_RANDOM_TERMS}.")
        variance = Design.learn(model.variance_terms, tables.visits, reference)
        varying = [name for name in tables.varying() if name in (*model.marker_predictors, model.time)]
        varying = [name for name in varying if name not in model.marker_response.variables]
        numbers = tables.visits[model.marker_predictors].select_dtypes(float)
        encoding = cls(model, marker, fixed, random, variance, varying, numbers.mean().to_dict())
        own, between = (
            Centred.learn(terms, tables.visits, reference) for terms in (model.own_variance_terms, model.between_terms)
        )
        encoding = replace(
            encoding, own_variance=own, between=between, time=model.time or encoding._stand_in_for_time(tables)
        )
        if encoding.time:
            times = typical_times(
                tables.visits[encoding.time], tables.owner, MOST_TIMES, model.residual == "unstructured"
            )
            encoding = replace(encoding, typical_times=times)
        if random.terms:
            moving = [*tables.varying(), *filter(None, [model.time or None])]
            designs, curved = [fixed, random, *([between.design] if between else [])], variables(model.between_terms)
            encoding = replace(encoding, average_visit=AverageVisit.learn(designs, tables.visits, moving, curved))
        return encoding

    def with_outcome(
        self,
        subjects: pd.DataFrame,
        levels: tuple[str, ...] | None,
        over_time: Callable[[Observations, pd.DataFrame], pd.DataFrame] | None = None,
    ) -> Encoding:
        """Learn the outcome. For covariates that change, `over_time` turns subjects into rows through follow-up."""
        model = self.model
        complete = _with_ones(model, subjects.dropna())
        if complete.empty:
            missing = subjects.isna().sum()
            raise InputError(
                f"No subject has the outcome and all its covariates: {missing.max():,} lack {missing.idxmax()!r}."
            )
        outcome = OutcomeCoding.learn(model, complete, levels)
        rows = over_time(outcome.observations(complete), complete) if over_time else complete
        covariates = Design.learn(with_placeholders(model.outcome_terms), rows, subject_reference(model))
        numeric = [name for name in model.covariates if name not in covariates.levels]
        is_steady = {name: name in complete and rows[name].equals(complete[name].loc[rows.index]) for name in numeric}
        typical = {
            name: _summarise(columns.require_numbers((complete if is_steady[name] else rows)[name])) for name in numeric
        }
        return replace(self, covariates=covariates, outcome=outcome, typical=typical)

    @property
    def outcome_levels(self) -> tuple[str, ...]:
        """The outcome's classes in order, or the non-event and the event; empty for numbers and without an outcome."""
        return self.outcome.levels if self.outcome else ()

    @property
    def marker_levels(self) -> dict[str, list[str]]:
        """The levels of the marker's factors."""
        return {name: levels for design in self._marker_designs for name, levels in design.levels.items()}

    @property
    def _marker_designs(self) -> list[Design]:
        return [
            self.fixed,
            self.random,
            self.variance,
            *(each.design for each in (self.own_variance, self.between) if each),
        ]

    def visit_designs(self, visits: pd.DataFrame, extend: bool = False) -> VisitDesigns:
        """Of tidy visits without missing values. See `Design.matrix`."""
        designs = (getattr(self, name) for name in VisitDesigns._fields)
        matrices = (design.matrix(visits, extend) if design else np.zeros((len(visits), 0)) for design in designs)
        return VisitDesigns._make(torch.from_numpy(np.ascontiguousarray(each)) for each in matrices)

    def _stand_in_for_time(self, tables: Tables) -> str | None:
        """The first number in the formulas that never repeats within a subject, those of `random` first."""
        candidates = [name for name in variables(self.model.random_terms) + self.varying if name in self.varying]
        numeric = (name for name in candidates if not columns.is_text(tables.visits[name]))
        return next(filter(tables.never_repeats, numeric), None)

    def observed_columns(self, subjects: pd.DataFrame) -> np.ndarray:
        """The observed part of the outcome's design, for tidy subjects without missing values."""
        assert self.covariates is not None
        clock = {name: self.typical[name]["mean"] for name in self.model.covariates if name not in subjects}
        return self.covariates.matrix(_with_ones(self.model, subjects.assign(**clock)), extend=self.model.has_follow_up)

    def predictor(self, layout: Layout, scaling: Tensor, knots: dict[str, list[float]]) -> Predictor:
        """The outcome's, for observed columns with these means and SDs."""
        assert self.covariates is not None
        own_level = self.average_visit is not None and bool(layout.linear)
        return build_predictor(self.model.outcome_terms, self.covariates, scaling, layout, knots, own_level)

    def learn_family(self, cohort: Cohort) -> Family:
        """Freeze the scales of the outcome's family."""
        known = cohort.observations.select(cohort.observations.known)
        family = self.model.family_type.learn(known, len(self.outcome_levels), self.model.baseline)
        if () in self.model.outcome_terms:
            return self.stratified(family)
        # No coefficient could take the origin back.
        return replace(family, origin=0.0, unit=math.hypot(family.unit, family.origin * family.is_continuous))

    def stratified(self, family: Family) -> Family:
        """With a baseline for each level of any strata()."""
        names = tuple(self.outcome.stratum_names) if self.outcome else ()
        return replace(family, strata=names) if names else family  # type: ignore[call-arg]

    @property
    def markers(self) -> tuple[Encoding, ...]:
        """As a `CompositeEncoding` has them."""
        return (self,)

    @property
    def outcomes(self) -> tuple[Encoding, ...]:
        """See `markers`."""
        return (self,) * bool(self.outcome)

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
            own_variance=self.own_variance and self.own_variance.with_terms(model.own_variance_terms),
            between=self.between and self.between.with_terms(model.between_terms),
            outcome=self.outcome and self.outcome.with_terms(model),
            **{name: replace(design, terms=each) for name, each in terms.items() if (design := getattr(self, name))},
        )

    @property
    def designs(self) -> list[Design]:
        """Those of all the formulas' right sides."""
        effects = self.effect_covariates and self.effect_covariates.design
        strata = self.outcome and self.outcome.strata
        return [design for design in (*self._marker_designs, self.covariates, effects, strata) if design]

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
        needs = tables.subjects[self.model.outcome_variables if with_response else self.model.outcome_predictors]
        steady = (
            self.average_visit.steady if self.average_visit and "level" in variables(self.model.outcome_terms) else []
        )
        return needs.assign(
            **{name: tables.traits[name] for name in (*steady, *self.needed_traits) if name not in needs}
        )

    def outcome_arrays(self, tables: Tables) -> tuple[np.ndarray, Observations]:
        """The `covariates` and the `observations` of a `Cohort`."""
        size = len(tables.subjects)
        covariates = np.full((size, len(self.covariates.names) if self.covariates else 0), np.nan)
        outcome = np.full(size, np.nan)
        if not self.outcome:
            return covariates, Observations.of(outcome)
        has_response = set(self.model.outcome_variables) <= set(tables.subjects.columns)
        known = self.outcome_needs(tables, has_response).notna().all(axis=1).to_numpy()
        covariates[known] = self.observed_columns(tables.subjects[known])
        if has_response:
            outcome[known] = self.outcome.outcome(self.model, tables.subjects[known])
        return covariates, self.outcome.observations(tables.subjects, outcome)

    def cohort(self, tables: Tables, with_marker: bool = True) -> Cohort:
        """Evaluate the designs."""
        size, visits, (covariates, observations) = len(tables.subjects), tables.visits, self.outcome_arrays(tables)
        arrays = {
            "counts": np.bincount(tables.owner, minlength=size),
            "marker": self.marker.matrix(within_limits(self.model, visits))[:, 0]
            if with_marker
            else np.full(len(visits), np.nan),
            "limits": modelled_limits(self.model, self.marker, visits),
            "covariates": covariates,
            "effect_covariates": self.effect_covariates.columns(tables.subjects)
            if self.effect_covariates
            else covariates[:, :0],
        }
        if self.average_visit:
            arrays["average_fixed"] = self.average_visit.means(self.fixed, tables.traits)
            arrays["average_random"] = self.average_visit.means(self.random, tables.traits)
        return Cohort(
            tables,
            observations=observations,
            **self.visit_designs(visits)._asdict(),
            **{name: torch.from_numpy(np.ascontiguousarray(each)) for name, each in arrays.items() if each is not None},
        )


def encode_cohort(model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> tuple[Encoding, Cohort]:
    """Tidy and encode a model's first data."""
    tables = tidy_tables(model, visits, subjects, model.subject_variables)
    encoding = Encoding.learn(model, tables)
    return encoding, encoding.cohort(tables)


def subject_reference(model: Specification) -> dict[str, object]:
    """The reference levels by subject-level variable, such as `first(site)`."""
    named = {name: source_column(name) for name in model.subject_variables}
    return {name: model.reference[column] for name, column in named.items() if column in model.reference}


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
