"""A cohort as tensors, and the encoding that turns any frames into one the same way."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data import columns
from jvtorch.data.design import Design
from jvtorch.data.latent import check_latent_terms, placeholders, with_placeholders
from jvtorch.data.specification import Specification, source_column
from jvtorch.data.syntax import Factor, variables
from jvtorch.data.tables import Tables, tidy_tables
from jvtorch.errors import InputError

MAX_RANDOM_TERMS = 12


@dataclass(frozen=True)
class Cohort:
    """Visits in long form, sorted by subject, in the user's units. `density.reduction.pad` pads and masks them."""

    tables: Tables
    counts: Tensor  # (subjects,): visits per subject
    marker: Tensor  # (visits,)
    fixed: Tensor  # (visits, p)
    random: Tensor  # (visits, q)
    covariates: Tensor  # (subjects, columns): the observed part of each outcome column; NaN where unknown
    outcome: Tensor  # (subjects,): NaN where it, or one of its covariates, is unknown

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids, sorted."""
        return self.tables.subjects.index

    @property
    def owner(self) -> Tensor:
        """Each visit's subject, (visits,)."""
        return torch.from_numpy(self.tables.owner)

    def select(self, keep: np.ndarray) -> "Cohort":
        """The subjects where `keep` (subjects,) is true."""
        tables, visits = self.tables, keep[self.tables.owner]
        owner = (keep.cumsum() - 1)[tables.owner[visits]]
        tables = replace(
            tables, visits=tables.visits[visits], subjects=tables.subjects[keep], owner=owner, rows=tables.rows[visits]
        )
        long = (self.marker[visits], self.fixed[visits], self.random[visits])
        return Cohort(tables, self.counts[keep], *long, self.covariates[keep], self.outcome[keep])


@dataclass(frozen=True)
class Encoding:
    """What a model learned from its first data, in order to read other data alike."""

    model: Specification
    marker: Design
    fixed: Design
    random: Design
    varying: list[str]  # the columns that change within a subject, the marker's own aside
    covariates: Design | None = None
    response: Design | None = None  # for an outcome that is an expression, not a column
    outcome_levels: tuple[str, str] | None = None  # the non-event and the event
    typical: dict[str, dict[str, float]] = field(default_factory=dict)  # summaries of the numeric outcome covariates

    @classmethod
    def learn(cls, model: Specification, tables: Tables) -> "Encoding":
        """Learn levels, knots and scales from the rows that the fit will use."""
        if tables.visits.empty:
            causes = "; ".join(f"{count:,} {cause}" for cause, count in tables.left_out.items())
            raise InputError(f"No visit can be used ({causes or 'there are no rows'}).")
        reference = dict(model.reference)
        marker = _learn_response(model.marker_response, tables.visits)
        fixed = Design.learn(model.marker_terms, tables.visits, reference)
        random = Design.learn(model.random_terms, tables.visits, reference)
        if len(random.names) > MAX_RANDOM_TERMS:
            raise InputError(f"`random` has {len(random.names)} columns; the limit is {MAX_RANDOM_TERMS}.")
        varying = [name for name in tables.varying() if name not in model.marker_response.variables]
        if model.outcome_response is None:
            return cls(model, marker, fixed, random, varying)

        complete = _with_ones(model, tables.subjects.dropna())
        if complete.empty:
            missing = tables.subjects.isna().sum()
            raise InputError(
                f"No subject has the outcome and all its covariates: {missing.max():,} lack {missing.idxmax()!r}."
            )
        named = {name: source_column(name) for name in model.subject_variables}
        reference = {name: reference[column] for name, column in named.items() if column in reference}
        text = model.outcome_response.text
        response = None if text in complete else _learn_response(model.outcome_response, complete)
        levels = columns.event_level(_outcome_values(text, response, complete), reference.get(text))
        covariates = Design.learn(with_placeholders(model.outcome_terms), complete, reference)
        numeric = [name for name in model.covariates if name not in covariates.levels]
        typical = {name: _summarise(columns.require_numbers(complete[name])) for name in numeric}
        return cls(model, marker, fixed, random, varying, covariates, response, levels, typical)

    @property
    def time(self) -> str | None:
        """The model's time column or, without one, the first number that changes within subjects."""
        factors = self.fixed.levels | self.random.levels
        candidates = [name for name in variables(self.model.random_terms) + self.varying if name in self.varying]
        return self.model.time or next((name for name in candidates if name not in factors), None)

    def observed_columns(self, subjects: pd.DataFrame) -> np.ndarray:
        """The observed part of the outcome's design, for tidy subjects without missing values."""
        assert self.covariates is not None
        return self.covariates.matrix(_with_ones(self.model, subjects))

    def with_terms(self) -> "Encoding":
        """Give the designs of a stored encoding their terms again, from the model's formulas."""
        model = self.model
        terms = {
            "marker": [(model.marker_response,)],
            "fixed": model.marker_terms,
            "random": model.random_terms,
            "covariates": with_placeholders(model.outcome_terms),
            "response": [(model.outcome_response,)],
        }
        check_latent_terms(model.outcome_terms)
        return replace(
            self,
            **{name: replace(design, terms=each) for name, each in terms.items() if (design := getattr(self, name))},
        )

    @property
    def text_columns(self) -> set[str]:
        """The columns learned as text. One patient's '01' must stay that level, though alone it reads as a number."""
        designs = filter(None, [self.fixed, self.random, self.covariates])
        return {source_column(name) for design in designs for name, levels in design.levels.items() if _is_text(levels)}

    def tables(self, visits: pd.DataFrame, subjects: pd.DataFrame | None, with_outcome: bool) -> Tables:
        """Tidy other frames. Without `with_outcome`, the outcome's columns are never read."""
        wanted = self.model.subject_variables if with_outcome else self.model.covariates
        return tidy_tables(self.model, visits, subjects, wanted, self.text_columns)

    def cohort(self, tables: Tables) -> Cohort:
        """Evaluate the designs."""
        size = len(tables.subjects)
        covariates, outcome = np.zeros((size, 0)), np.full(size, np.nan)
        if self.covariates and self.model.outcome_response and self.outcome_levels:
            has_response = set(self.model.subject_variables) <= set(tables.subjects.columns)
            known = tables.subjects.notna().all(axis=1).to_numpy()
            rows = tables.subjects[known]
            covariates = np.full((size, len(self.covariates.names)), np.nan)
            covariates[known] = self.observed_columns(rows)
            if has_response:
                values = _outcome_values(self.model.outcome_response.text, self.response, rows)
                outcome[known] = columns.event_indicator(values, self.outcome_levels)
        marker, fixed, random = (design.matrix(tables.visits) for design in (self.marker, self.fixed, self.random))
        arrays = (np.bincount(tables.owner, minlength=size), marker[:, 0], fixed, random, covariates, outcome)
        return Cohort(tables, *(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))


def read_cohort(model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> tuple[Encoding, Cohort]:
    """Check, tidy and encode a model's first data."""
    tables = tidy_tables(model, visits, subjects, model.subject_variables)
    encoding = Encoding.learn(model, tables)
    return encoding, encoding.cohort(tables)


def _summarise(column: pd.Series) -> dict[str, float]:
    low, high = column.quantile([0.025, 0.975])
    summary = {"mean": column.mean(), "sd": column.std(), "low": low, "high": high, "two_valued": column.nunique() == 2}
    if summary["two_valued"]:
        summary["low"], summary["high"] = column.min(), column.max()
    return {name: float(value) for name, value in summary.items()}


def _is_text(levels: list[str]) -> bool:
    values = columns.tidy(pd.Series(levels))
    return columns.is_text(values) or list(map(columns.label, values)) != levels


def _with_ones(model: Specification, subjects: pd.DataFrame) -> pd.DataFrame:
    return subjects.assign(**dict.fromkeys(placeholders(model.outcome_terms), 1.0))


def _learn_response(factor: Factor, frame: pd.DataFrame) -> Design:
    design = Design.learn([(factor,)], frame, {})
    if len(design.names) != 1:
        raise InputError(f"The left side {factor.text} must give one number per row.")
    return design


def _outcome_values(text: str, response: Design | None, subjects: pd.DataFrame) -> pd.Series:
    return subjects[text] if response is None else pd.Series(response.matrix(subjects)[:, 0], subjects.index, name=text)
