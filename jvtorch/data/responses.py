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
from jvtorch.values import columns

MAX_CLASSES = 30


@dataclass(frozen=True)
class OutcomeCoding:
    """What a model learned of its outcome from its first data."""

    levels: tuple[str, ...]  # the classes in order, or the non-event and the event; empty for numbers
    response: Design | None  # for an outcome that is an expression, not a column
    offset: Design | None
    entry: Design | None
    duration: Design | None

    @classmethod
    def learn(cls, model: Specification, subjects: pd.DataFrame) -> OutcomeCoding:
        """From tidy subjects without missing values."""
        coding = cls.learn_response(model, subjects)
        return replace(coding, offset=_learn_numbers(model.offsets, subjects)) if model.offsets else coding

    @classmethod
    def learn_response(cls, model: Specification, subjects: pd.DataFrame) -> OutcomeCoding:
        """`learn`, for the left side alone."""
        factor = model.outcome_response
        assert factor is not None
        response = None if factor.text in subjects else learn_response(factor, subjects)
        entry, duration = (_learn_numbers([each], subjects) if each else None for each in model.follow_up)
        coding = cls((), response, None, entry, duration)
        reference = model.reference.get(source_column(factor.text))
        return replace(coding, levels=_LEVELS[model.kind](model, coding._values(model, subjects), reference))

    def with_terms(self, model: Specification) -> OutcomeCoding:
        """Give the designs of a stored coding their terms again."""
        entry, duration = model.follow_up
        factors: dict[str, Sequence[Factor | None]] = {"response": [model.outcome_response], "offset": model.offsets}
        factors |= {"entry": [entry], "duration": [duration]}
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
        _require_among(labels, self.levels)
        return labels.cat.set_categories(self.levels).cat.codes.to_numpy(float)

    def exposure(self, subjects: pd.DataFrame) -> np.ndarray:
        """Each subject's offsets, or its entry and time: (subjects, e). NaN where those are unknown."""
        if self.duration is None:
            return _where_known(self.offset, subjects) if self.offset else np.zeros((len(subjects), 0))
        entry = _where_known(self.entry, subjects) if self.entry else np.zeros((len(subjects), 1))
        times = np.hstack([entry, _where_known(self.duration, subjects)])
        for design, column in zip((self.entry, self.duration), times.T, strict=True):
            if design and (column < 0).any():
                shown = columns.example(pd.Series(column, subjects.index), column < 0)
                raise InputError(f"Times in Surv() count from zero, but {design.names[0]} has {shown}.")
        return times


def read_follow_up(model: Specification, subjects: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Whether each subject's follow-up ends by its entry, and the time of its event (NaN without one)."""
    known = subjects.notna().all(axis=1).to_numpy()
    is_empty, event_time = np.zeros(len(known), bool), np.full(len(known), np.nan)
    if known.any():
        coding = OutcomeCoding.learn_response(model, subjects[known])
        entry, time = coding.exposure(subjects[known]).T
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


def _require_among(labels: pd.Series, levels: tuple[str, ...]) -> None:
    if (stray := ~labels.isin(levels)).any():
        raise InputError(
            f"The outcome {labels.name!r} has {columns.example(labels, stray)}, not one of {list(levels)}."
        )


def _event_levels(model: Specification, outcome: pd.Series, reference: object | None) -> tuple[str, ...]:
    return columns.event_level(outcome, reference)


def _survival_levels(model: Specification, outcome: pd.Series, reference: object | None) -> tuple[str, ...]:
    levels, name = list(columns.as_labels(outcome).cat.categories), outcome.name
    if len(levels) > 2 and len({columns.YES_NO.get(level.lower(), level) for level in levels}) > 2:
        condition = f"{name} == {levels[1] if levels[1].isdigit() else repr(levels[1])}"
        raise InputError(
            f"The event {name!r} has the codes {', '.join(levels[:6])}{', ...' * (len(levels) > 6)}, but Surv() takes "
            "two: censored and the event. For competing events fit one cause at a time, with the others as censored: "
            f"Surv(..., {condition}) gives cause-specific hazard ratios."
        )
    if len(levels) == 1 and reference is None and columns.YES_NO.get(levels[0].lower()) == 1:
        return "0", levels[0]  # nobody is censored
    return columns.event_level(outcome, reference)


def _class_levels(model: Specification, outcome: pd.Series, reference: object | None) -> tuple[str, ...]:
    labels, name = columns.as_labels(outcome), outcome.name
    levels = tuple(columns.ranked_levels(labels) if model.kind == "ordinal" else labels.cat.categories)
    if model.levels is not None:
        given = tuple(map(columns.label, model.levels))
        _require_among(labels, given)
        if absent := [level for level in given if level not in levels]:
            raise InputError(f"No subject that can be used has {name} = {absent[0]!r}. Take it out of `levels`.")
        levels = given
    if not 3 <= len(levels) <= MAX_CLASSES:
        advice = "With two, use family='binary'." if len(levels) < 3 else "Group them, or use another family."
        raise InputError(
            f"The outcome {name!r} has {len(levels)} classes, and family={model.family!r} takes 3 to {MAX_CLASSES}. "
            + advice
        )
    if model.kind == "ordinal" and model.levels is None and not (labels.cat.ordered or columns.are_numbers(levels)):
        raise InputError(f"Give the order of {name!r}, from the lowest class: levels=[...], with {list(levels)}.")
    if reference is None:
        return levels
    if model.kind == "ordinal":
        raise InputError(f"The ordinal outcome {name!r} has no reference level. Give its order with `levels`.")
    if columns.label(reference) not in levels:
        raise InputError(f"The reference level {reference!r} is not a value of {name!r}: {list(levels)}.")
    return tuple(sorted(levels, key=lambda level: level != columns.label(reference)))


def _no_levels(model: Specification, outcome: pd.Series, reference: object | None) -> tuple[str, ...]:
    values = columns.require_numbers(outcome)
    if model.kind == "count" and (odd := (values < 0) | (values % 1 != 0)).any():
        raise InputError(
            f"The outcome {values.name!r} has {columns.example(values, odd)}, but a count is a whole number from zero. "
            "For a rate, model the count with offset(log(exposure))."
        )
    if values.nunique() < 2:
        raise InputError(f"The outcome {values.name!r} is {values.iloc[0]:g} for every subject that can be used.")
    return ()


_LEVELS = {
    "event": _event_levels,
    "survival": _survival_levels,
    "ordinal": _class_levels,
    "nominal": _class_levels,
    "number": _no_levels,
    "count": _no_levels,
}
