"""The parts of a fit that a shared report leaves out, because they rest on one subject or on a very few."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.checks.predictive import Checks
from jvtorch.analysis.contrasts import Contrasts
from jvtorch.formulas.design import Design
from jvtorch.formulas.latent import placeholders
from jvtorch.formulas.terms import variables
from jvtorch.markers.ordinal import RatingScale
from jvtorch.values.columns import as_labels
from jvtorch.values.disclosure import LEAST_CELL, holders, rests_on_few

DECILES = 10


class Withheld:
    """Finds the parameters of rare levels, values, times and classes. With `individuals` it withholds nothing.

    All but the classes' sizes are known only from the data.
    """

    def __init__(self, fit: Analysed, individuals: bool) -> None:
        result, encoding = fit.result, fit.result.blueprint.encoding
        self.individuals, self.with_outcome = individuals, result.data.with_outcome
        self.has_rare_class = not individuals and min(result.data.classes, default=LEAST_CELL) < LEAST_CELL
        self.parameters: set[str] = set()
        self.columns: set[str] = set()  # of the outcome's design
        self.predictors: set[str] = set()  # the rows of `Fit.effects`
        if individuals or not fit.has_data:
            return
        cohort, tables = fit.cohort, fit.cohort.tables
        for group, design, matrix in (
            ("mean", encoding.fixed, cohort.fixed),
            ("log_variance", encoding.variance, cohort.variance),
        ):
            rare = _rare_columns(design, matrix.numpy(), tables.visits, tables.owner)
            self.parameters |= {f"{group}[{name}]" for name in rare}
        if encoding.between:
            matrix = encoding.between.design.matrix(tables.visits)
            rare = _rare_columns(encoding.between.design, matrix, tables.visits, tables.owner)
            self.parameters |= {f"log_between_variance[{name}]" for name in rare}
        if isinstance(scale := result.blueprint.joint.curve, RatingScale):
            is_rare = holders(pd.Series(cohort.marker.numpy()), tables.owner).to_numpy() < LEAST_CELL
            beside = is_rare[:-1] | is_rare[1:]
            self.parameters |= {name for name, rare in zip(scale.cutpoints, beside, strict=True) if rare} & set(
                result.names
            )
        if grid := result.blueprint.joint.residuals.grid:
            slots = result.blueprint.joint.residuals.slots(cohort.marker.new_tensor(tables.visits[encoding.time].array))
            is_rare = holders(pd.Series(slots.numpy()), tables.owner).to_numpy() < LEAST_CELL
            pairs = np.logical_or(*(is_rare[each] for each in np.triu_indices(len(grid), 1)))
            names = [name for name in result.names if name.startswith("residual_corr[")]
            self.parameters |= {name for name, rare in zip(names, pairs, strict=True) if rare}
        if encoding.effect_covariates:
            design = encoding.effect_covariates.design
            known = cohort.effect_covariates.isfinite().all(1).numpy() & (cohort.counts > 0).numpy()
            columns = np.column_stack([np.ones(known.sum()), cohort.effect_covariates[known]])
            rare = _rare_columns(design, columns, tables.subjects[known], np.flatnonzero(known))
            self.parameters |= {
                f"effect_mean[{own}][{name}]" for own in result.blueprint.joint.layout.names for name in rare
            }
        if encoding.covariates:
            self._outcome(fit, encoding.covariates)

    def _outcome(self, fit: Analysed, design: Design) -> None:
        known = fit.cohort.outcome.isfinite().numpy()
        subjects, owner = fit.cohort.tables.subjects[known], np.flatnonzero(known)
        self.predictors = set(_rare_predictors(design, subjects, owner))
        encoding, columns = fit.result.blueprint.encoding, Contrasts(fit.result).predictor.names
        for name in _rare_columns(design, fit.cohort.covariates[known].numpy(), subjects, owner):
            pattern = re.escape(name)
            for placeholder in placeholders(encoding.model.outcome_terms):  # one may stand for a spline's columns
                pattern = pattern.replace(re.escape(placeholder), ".+")
            self.columns |= {column for column in columns if re.fullmatch(pattern, column)}
        endings = tuple(f"[{name}]" for name in self.columns)
        self.parameters |= {name for name in fit.result.names if name.startswith("outcome") and name.endswith(endings)}

    def text(self, text: str) -> str:
        """A sentence without the names of the withheld parameters."""
        for name in self.parameters:
            text = text.replace(name, "a withheld parameter")
        return text

    def rows(self, table: pd.DataFrame, level: int = 0) -> pd.DataFrame:
        """A table of parameters or of effects without the withheld ones."""
        return table[~table.index.isin(self.parameters | self.predictors, level)]

    def checks(self, found: Checks) -> pd.DataFrame:
        """`Fit.check` without the checks of a withheld column, of a rare class, or of deciles of a few subjects."""
        is_small = not self.individuals and self.with_outcome < DECILES * LEAST_CELL
        rare = {
            "class": self.has_rare_class,
            "survival": self.has_rare_class,
            "decile": self.has_rare_class or is_small,
        }
        return found.summary.drop(
            [each.name for each in found.of_outcome if rare.get(each.about, each.at in self.columns)]
        )


def _rare_predictors(design: Design, table: pd.DataFrame, owner: np.ndarray) -> Iterator[str]:
    """The numbers that rest on a few subjects, and as `name[level]` the levels that do, or whose reference does."""
    for name in filter(table.__contains__, variables(design.terms)):
        if name in design.levels:
            counts, (reference, *others) = holders(as_labels(table[name]), owner), design.levels[name]
            rare = [each for each in design.levels[name] if counts.get(each, 0) < LEAST_CELL]
            yield from [name] * (reference in rare)
            yield from (f"{name}[{each}]" for each in (others if reference in rare else rare))
        elif rests_on_few(table[name].to_numpy(), owner):
            yield name


def _rare_columns(design: Design, matrix: np.ndarray, table: pd.DataFrame, owner: np.ndarray) -> set[str]:
    """The columns (of `matrix`, with a row for each of `table`) whose coefficients describe a few subjects."""
    rare = {name for name, values in zip(design.names, matrix.T, strict=True) if rests_on_few(values, owner)}
    whole = set(_rare_predictors(design, table, owner))
    for name, term in zip(design.names, design.owners, strict=True):
        if used := whole.intersection(variables([design.terms[term]])):
            rare.add(name)
            if not used.isdisjoint(design.levels):
                rare.add("Intercept")  # it is the rare reference level's own value
    return rare
