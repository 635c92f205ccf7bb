"""The parts of a fit that a shared report leaves out, because they rest on one subject or on a very few."""

import re
from collections.abc import Iterator
from typing import cast

import numpy as np
import pandas as pd

from jvtorch.analysis.analysed import Analysed
from jvtorch.analysis.checks.predictive import Checks, OutcomeTable
from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import CompositeCohort, CompositeEncoding
from jvtorch.fitting.result import OutcomeResult, Result
from jvtorch.formulas.design import Design
from jvtorch.formulas.latent import placeholders
from jvtorch.formulas.terms import variables
from jvtorch.markers.ordinal import RatingScale
from jvtorch.outcomes.checks import Check
from jvtorch.parameters.prefixes import prefixed
from jvtorch.values.columns import as_labels
from jvtorch.values.disclosure import LEAST_CELL, holders, rests_on_few

DECILES = 10


class Withheld:
    """Finds the parameters of rare levels, values, times and classes. With `individuals` it withholds nothing.

    All but the classes' sizes are known only from the data.
    """

    def __init__(self, fit: Analysed, individuals: bool) -> None:
        result, self.individuals = fit.result, individuals
        self.data = {prefix: each.data for prefix, each in result.outcomes.items()}
        self.parameters: set[str] = set()
        self.columns = {prefix: set[str]() for prefix in self.data}  # of each outcome's design
        self.predictors = {prefix: set[str]() for prefix in self.data}  # the rows of `Fit.effects`
        if individuals or not fit.has_data:
            return
        for (prefix, marker), cohort in zip(result.markers.items(), fit.cohort.markers, strict=True):
            self.parameters |= {prefixed(prefix, name) for name in self._of_marker(marker, cohort)}
        for prefix, part in result.outcomes.items():
            self._outcome(fit, prefix, part)

    def has_rare_class(self, prefix: str) -> bool:
        """Of one outcome."""
        return not self.individuals and min(self.data[prefix].classes, default=LEAST_CELL) < LEAST_CELL

    @staticmethod
    def _of_marker(result: Result, cohort: Cohort) -> set[str]:
        encoding, tables, found = result.blueprint.encoding, cohort.tables, set[str]()
        for group, design, matrix in (
            ("mean", encoding.fixed, cohort.fixed),
            ("log_variance", encoding.variance, cohort.variance),
        ):
            rare = _rare_columns(design, matrix.numpy(), tables.visits, tables.owner)
            found |= {f"{group}[{name}]" for name in rare}
        if encoding.between:
            matrix = encoding.between.design.matrix(tables.visits)
            rare = _rare_columns(encoding.between.design, matrix, tables.visits, tables.owner)
            found |= {f"log_between_variance[{name}]" for name in rare}
        if isinstance(scale := result.blueprint.joint.curve, RatingScale):
            is_rare = holders(pd.Series(cohort.marker.numpy()), tables.owner).to_numpy() < LEAST_CELL
            beside = is_rare[:-1] | is_rare[1:]
            found |= {name for name, rare in zip(scale.cutpoints, beside, strict=True) if rare} & set(result.names)
        if grid := result.blueprint.joint.residuals.grid:
            slots = result.blueprint.joint.residuals.slots(cohort.marker.new_tensor(tables.visits[encoding.time].array))
            is_rare = holders(pd.Series(slots.numpy()), tables.owner).to_numpy() < LEAST_CELL
            pairs = np.logical_or(*(is_rare[each] for each in np.triu_indices(len(grid), 1)))
            names = [name for name in result.names if name.startswith("residual_corr[")]
            found |= {name for name, rare in zip(names, pairs, strict=True) if rare}
        if encoding.effect_covariates:
            design = encoding.effect_covariates.design
            known = cohort.effect_covariates.isfinite().all(1).numpy() & (cohort.counts > 0).numpy()
            columns = np.column_stack([np.ones(known.sum()), cohort.effect_covariates[known]])
            rare = _rare_columns(design, columns, tables.subjects[known], np.flatnonzero(known))
            found |= {f"effect_mean[{own}][{name}]" for own in result.blueprint.joint.layout.names for name in rare}
        return found

    def _outcome(self, fit: Analysed, prefix: str, part: OutcomeResult) -> None:
        whole, encoding, cohort = fit.result.blueprint.encoding, part.encoding, fit.cohort.outcomes[part.place]
        known, design, names = cohort.observations.known, encoding.covariates, fit.result.names
        assert design is not None
        assert part.block.predictor is not None
        rows = cohort.tables.subjects[known.numpy()]
        if strata := encoding.model.stratum:
            counts = as_labels(rows[strata.text]).value_counts()
            starts = tuple(f"{prefix}baseline[{level}]" for level in counts.index[counts < LEAST_CELL])
            self.parameters |= {name for name in names if name.startswith(starts)}
        if isinstance(whole, CompositeEncoding) and whole.moving_covariates(encoding.model):
            rows = whole.over_time(
                encoding.model, cast(CompositeCohort, fit.cohort).tables, cohort.observations.select(known), rows
            )
            rows = rows.iloc[cohort.ids.get_indexer(rows.index).argsort(kind="stable")]
        owner, columns = cohort.ids.get_indexer(rows.index), part.block.predictor.names
        self.predictors[prefix] = set(_rare_predictors(design, rows, owner))
        for name in _rare_columns(design, encoding.observed_columns(rows), rows, owner):
            pattern = re.escape(name)
            for placeholder in placeholders(encoding.model.outcome_terms):  # one may stand for a spline's columns
                pattern = pattern.replace(re.escape(placeholder), ".+")
            self.columns[prefix] |= {column for column in columns if re.fullmatch(pattern, column)}
        endings = tuple(f"[{name}]" for name in self.columns[prefix])
        self.parameters |= {name for name in names if name.startswith(f"{prefix}outcome") and name.endswith(endings)}

    def text(self, text: str) -> str:
        """A sentence without the names of the withheld parameters."""
        for name in self.parameters:
            text = text.replace(name, "a withheld parameter")
        return text

    def rows(self, table: pd.DataFrame, level: int = 0) -> pd.DataFrame:
        """A table of parameters without the withheld ones."""
        return table[~table.index.isin(self.parameters, level)]

    def checks(self, prefix: str, found: OutcomeTable) -> tuple[list[Check], pd.DataFrame]:
        """An outcome's, without those of a withheld column, of a rare class, or of deciles of a few subjects."""
        is_rare = self.has_rare_class(prefix)
        is_small = not self.individuals and self.data[prefix].with_outcome < DECILES * LEAST_CELL
        rare = {"class": is_rare, "survival": is_rare, "decile": is_rare or is_small}
        kept = [each for each in found.about if not rare.get(each.about, each.at in self.columns[prefix])]
        return kept, found.summary.loc[[each.name for each in kept]]

    def all_checks(self, found: Checks) -> pd.DataFrame:
        """`Fit.check` without those."""
        kept = {prefix: OutcomeTable(*self.checks(prefix, each)[::-1]) for prefix, each in found.outcomes.items()}
        return Checks(found.markers, kept).table()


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
