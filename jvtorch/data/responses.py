"""An outcome's columns to numbers: classes, counts, measurements, or events with their times."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jvtorch.errors import InputError
from jvtorch.formulas.design import Design, learn_response
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import Factor, source_column
from jvtorch.outcomes.observations import Observations
from jvtorch.values import columns

MOST_CODES = 10


@dataclass(frozen=True)
class OutcomeCoding:
    """What a model learned of its outcome from its first data."""

    levels: tuple[str, ...]  # the classes in order, or the non-event and the event; empty for numbers
    response: Design | None  # for an outcome that is an expression, not a column
    offset: Design | None
    entry: Design | None
    duration: Design | None
    strata: Design | None = None  # a column for each level
    unseen: str | None = None  # the column of `Observations.unseen`
    censored_codes: tuple[str, ...] = ()  # where the event is some codes of a column: the others

    @classmethod
    def learn(
        cls, model: Specification, subjects: pd.DataFrame, levels: tuple[str, ...] | None = None
    ) -> OutcomeCoding:
        """From tidy subjects without missing values. Given its `levels`, the outcome itself need not be there."""
        factor, offsets = model.outcome_response, model.offsets
        assert factor is not None
        is_expression = factor.text not in subjects and set(factor.variables) <= set(subjects)
        response = learn_response(factor, subjects) if is_expression else None
        entry, duration = (_learn_numbers([each], subjects) if each else None for each in model.follow_up)
        coding = cls(levels or (), response, _learn_numbers(offsets, subjects) if offsets else None, entry, duration)
        coding = replace(coding, unseen=next((name for name in model.interval[2:] if name in subjects), None))
        if model.stratum and model.stratum.text in subjects:
            coding = replace(coding, strata=Design.learn([(_as_factor(model.stratum),)], subjects, {}))
        if levels is not None:
            return coding
        reference = model.reference.get(source_column(factor.text))
        values = coding._values(model, subjects)
        coding = replace(coding, levels=model.family_type.levels(values, model.levels, reference))
        if not (model.has_follow_up and response and len(factor.variables) == 1):
            return coding
        others = subjects[factor.variables[0]][coding.outcome(model, subjects) == 0].drop_duplicates().sort_values()
        return replace(coding, censored_codes=tuple(map(columns.label, others)) * (len(others) <= MOST_CODES))

    @property
    def stratum_names(self) -> list[str]:
        """The levels of strata()."""
        return next(iter(self.strata.levels.values())) if self.strata else []

    def with_terms(self, model: Specification) -> OutcomeCoding:
        """Give the designs of a stored coding their terms again."""
        entry, duration = model.follow_up
        factors: dict[str, Sequence[Factor | None]] = {"response": [model.outcome_response], "offset": model.offsets}
        factors |= {"entry": [entry], "duration": [duration], "strata": [model.stratum and _as_factor(model.stratum)]}
        designs = {name: getattr(self, name) for name in factors}
        return replace(
            self,
            **{name: replace(each, terms=[(one,) for one in factors[name]]) for name, each in designs.items() if each},
        )

    def _values(self, model: Specification, subjects: pd.DataFrame) -> pd.Series:
        assert model.outcome_response is not None
        text = model.outcome_response.text
        if self.response is None:
            return subjects[text]
        return pd.Series(self.response.matrix(subjects)[:, 0], subjects.index, name=text)

    def outcome(self, model: Specification, subjects: pd.DataFrame) -> np.ndarray:
        """The outcome of subjects without missing values: a number, a class's place, or 1 for an event."""
        values = self._values(model, subjects)
        if not self.levels:
            return columns.require_numbers(values).to_numpy()
        if len(self.levels) == 2:
            return columns.event_indicator(values, (self.levels[0], self.levels[1]))
        labels = columns.as_labels(values)
        columns.require_among(labels, self.levels)
        return labels.cat.set_categories(self.levels).cat.codes.to_numpy(float)

    def observations(self, subjects: pd.DataFrame, value: np.ndarray | float = np.nan) -> Observations:
        """Each subject's offset, entry and time, with NaN where those are unknown, beside any `value`."""
        designs = {"offset": self.offset, "entry": self.entry, "time": self.duration}
        found = {name: _where_known(design, subjects).sum(1) for name, design in designs.items() if design}
        for name in ("entry", "time"):
            if (design := designs[name]) and (found[name] < 0).any():
                shown = columns.example(pd.Series(found[name], subjects.index), found[name] < 0)
                raise InputError(f"Times in Surv() count from zero, but {design.names[0]} has {shown}.")
        if self.strata:
            found["stratum"] = _where_known(self.strata, subjects) @ np.arange(len(self.strata.names))
        if self.unseen in subjects:
            found["unseen"] = np.minimum(subjects[self.unseen].to_numpy(), found["time"] - found.get("entry", 0))
        return Observations.of(value + np.zeros(len(subjects)), **found)


def entry_times(model: Specification, subjects: pd.DataFrame) -> np.ndarray:
    """Of tidy subjects: zero unless entry is delayed, and known."""
    entry = model.follow_up[0]
    if entry is None:
        return np.zeros(len(subjects))
    return np.nan_to_num(_where_known(Design([(entry,)], names=[entry.text]), subjects)[:, 0])


def _as_factor(column: Factor) -> Factor:
    return Factor(f"C({column.text})", ast.Call(ast.Name("C"), [column.tree], []))


def read_follow_up(model: Specification, subjects: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Whether each subject's follow-up ends by its entry, and the time of its event (NaN without one)."""
    known = subjects.notna().all(axis=1).to_numpy()
    is_empty, event_time = np.zeros(len(known), bool), np.full(len(known), np.nan)
    if known.any():
        coding = OutcomeCoding.learn(model, subjects[known])
        _, _, entry, time, *_ = coding.observations(subjects[known]).arrays()
        is_empty[known] = time <= entry
        event_time[known] = np.where(coding.outcome(model, subjects[known]) > 0, time, np.nan)
    return is_empty, event_time


def _learn_numbers(factors: list[Factor], subjects: pd.DataFrame) -> Design:
    for factor in factors:
        if isinstance(factor.tree, ast.Name):
            columns.require_numbers(subjects[factor.text])
        learn_response(factor, subjects)
    return Design.learn([(factor,) for factor in factors], subjects, {})


def _where_known(design: Design, subjects: pd.DataFrame) -> np.ndarray:
    names = list(dict.fromkeys(name for (factor,) in design.terms for name in factor.variables))
    known = subjects.reindex(columns=names).notna().all(axis=1).to_numpy()
    matrix = np.full((len(subjects), len(design.names)), np.nan)
    matrix[known] = design.matrix(subjects[known])
    return matrix
