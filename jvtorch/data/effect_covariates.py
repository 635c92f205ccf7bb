"""The subject-level covariates that the means of the subject effects depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jvtorch.data.tables import Tables
from jvtorch.errors import InputError
from jvtorch.formulas.design import Design
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import Term, variables

NO_VARIANCE = 1e-12  # an eigenvalue of a correlation matrix
COPY_SHARE = 0.9


@dataclass(frozen=True)
class Whitened:
    """Covariates as uncorrelated scores. One that a subject lacks is taken as normal, given those that it has."""

    scores: np.ndarray  # (subjects, k): their expectations
    patterns: np.ndarray  # (subjects,): which covariates each subject lacks, as a row of `covariances`
    covariances: np.ndarray  # (patterns, k, k): what is left unknown of the scores


@dataclass(frozen=True)
class EffectCovariates:
    """Their design, with its mean and covariance over subjects."""

    design: Design  # its first column is the intercept, which is left out of all else
    stand_ins: dict[str, Any]  # a value of each variable at which the design can be evaluated
    centre: np.ndarray  # (columns,)
    root: np.ndarray  # (columns, k): the centred columns are root @ scores

    @classmethod
    def learn(cls, terms: list[Term], tables: Tables, reference: Mapping[str, Any]) -> EffectCovariates | None:
        """None where the means depend on nothing."""
        if not terms:
            return None
        subjects = tables.subjects[variables(terms)]
        if subjects.notna().all(axis=1).sum() < 2:
            missing = subjects.isna().sum()
            raise InputError(
                f"Too few subjects have all of `effect_covariates`: {missing.max():,} lack {missing.idxmax()!r}."
            )
        design = Design.learn([(), *terms], subjects.ffill().bfill(), reference)
        stand_ins = {
            name: design.levels[name][0] if name in design.levels else float(subjects[name].mean())
            for name in variables(terms)
        }
        values = _evaluate(design, stand_ins, subjects)
        centred = values - (centre := np.nanmean(values, axis=0))
        complete = centred[~np.isnan(centred).any(1)]
        covariance = complete.T @ complete / len(complete)
        # One step of EM brings in the other subjects, among whom alone some level may occur.
        filled, patterns, unknown = _condition(centred, covariance)
        covariance = (filled.T @ filled + np.tensordot(np.bincount(patterns), unknown, 1)) / len(filled)
        sd = np.sqrt(covariance.diagonal()) * (np.nanmax(values, axis=0) > np.nanmin(values, axis=0))
        variances, axes = np.linalg.eigh(covariance * np.outer(*[_reciprocal(sd)] * 2))
        kept = variances > NO_VARIANCE
        return cls(design, stand_ins, centre, sd[:, None] * axes[:, kept] * np.sqrt(variances[kept]))

    def with_terms(self, model: Specification) -> EffectCovariates:
        """See `Encoding.with_terms`."""
        terms = [term for term in model.effect_terms if set(variables([term])) <= set(self.stand_ins)]
        return replace(self, design=replace(self.design, terms=[(), *terms]))

    @property
    def names(self) -> list[str]:
        """The columns."""
        return self.design.names[1:]

    def columns(self, subjects: pd.DataFrame) -> np.ndarray:
        """The centred columns (subjects, columns) of tidy subjects, with NaN for those that a subject lacks."""
        return _evaluate(self.design, self.stand_ins, subjects) - self.centre

    def whiten(self, centred: np.ndarray) -> Whitened:
        """From `columns`."""
        filled, patterns, unknown = _condition(centred, self.root @ self.root.T)
        scale = _reciprocal(np.linalg.norm(self.root, axis=1))
        inverse = np.linalg.pinv(self.root * scale[:, None]) * scale
        return Whitened(filled @ inverse.T, patterns, inverse @ unknown @ inverse.T)


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def _evaluate(design: Design, stand_ins: Mapping[str, Any], subjects: pd.DataFrame) -> np.ndarray:
    lacks, filled = subjects[list(stand_ins)].isna(), subjects[list(stand_ins)]
    for name in lacks.columns[lacks.any()]:
        is_level = name in design.levels
        filled[name] = filled[name].astype(object if is_level else float).fillna(stand_ins[name])
    values = design.matrix(filled)
    for column, owner in zip(values.T, design.owners, strict=True):
        column[lacks[variables([design.terms[owner]])].any(axis=1).to_numpy()] = np.nan
    return values[:, 1:]


def _condition(centred: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows with each NaN at its conditional mean, each row's pattern of NaNs, and each pattern's covariance."""
    lacks, filled = np.isnan(centred), np.nan_to_num(centred)
    groups = pd.DataFrame(np.packbits(lacks, axis=1)).pipe(lambda frame: frame.groupby(list(frame))).indices
    patterns, unknown = np.zeros(len(lacks), int), np.zeros((len(groups), *covariance.shape))
    scale = _reciprocal(np.sqrt(covariance.diagonal()))
    for index, rows in enumerate(groups.values()):
        patterns[rows], missing = index, lacks[rows[0]]
        if missing.any():
            seen = np.outer(scale * ~missing, scale * ~missing)
            slopes = covariance @ (np.linalg.pinv(covariance * seen, NO_VARIANCE, hermitian=True) * seen)
            filled[np.ix_(rows, missing)] = filled[rows] @ slopes[missing].T
            unknown[index] = (covariance - slopes @ covariance) * np.outer(missing, missing)
    return filled, patterns, unknown


def without_copies_of_the_marker(terms: list[Term], model: Specification, tables: Tables) -> list[Term]:
    """A baseline value of the marker comes from the subject's effects, so their means cannot depend on it."""
    numbers = tables.subjects[variables(terms)].select_dtypes(float)
    if numbers.columns.empty or model.marker_response.variables[0] not in tables.visits:
        return terms
    order = tables.time_order(model.time or None)
    marker, owner = tables.visits[model.marker_response.variables[0]].to_numpy()[order], tables.owner[order]
    by_subject = pd.Series(marker).groupby(owner)
    summaries = by_subject.agg(["first", "last", "mean"] if model.time else ["mean"])
    for name, column in numbers.items():
        values = column.to_numpy()
        known = ~np.isnan(values[summaries.index])
        equals = [np.isclose(values[summaries.index], each) for _, each in summaries.items()]
        if not model.time and len(np.unique(values[~np.isnan(values)])) > 2:  # any visit may be the first
            equals.append(pd.Series(np.isclose(values[owner], marker)).groupby(owner).any().to_numpy())
        if known.any() and max(each[known].mean() for each in equals) > COPY_SHARE:
            if model.effect_covariates is not None and any(
                model.shifts_with(term) for term in terms if name in variables([term])
            ):
                raise InputError(
                    f"{name} repeats the marker's own values, which the subject's effects give rise to. "
                    "Leave it out of `effect_covariates`."
                )
            terms = [term for term in terms if name not in variables([term])]
    return terms
