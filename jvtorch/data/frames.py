"""Look columns up in the user's frames, by visit or by subject."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jvtorch.data.picks import Readings, spread
from jvtorch.data.subject_ids import match_ids
from jvtorch.errors import InputError, unknown
from jvtorch.formulas.specification import Specification
from jvtorch.values import columns

TOTALS = r"\s*(grand |sub)?(totals?|sum|mean|average):?\s*"
SHARED_IDS = "If different people share an id, as when each site counts from 1, join the site to the id."
START_AND_STOP = "For start and stop rows, write Surv(start, stop, event), with plain columns for the two times."


class Frames:
    """Looks a column up in whichever frame has it, with subjects matched by value."""

    def __init__(self, model: Specification, visits: object, subjects: object, text_columns: Collection[str]) -> None:
        self.model, self.text_columns, subject = model, text_columns, model.subject
        self.derived: dict[str, pd.Series] = {}  # columns by subject, which stand in for any given
        self.given = [indexed_columns(visits, "visits", subject)]
        if subjects is not None:
            self.given.append(indexed_columns(subjects, "subjects", subject))
        self.ids, codes = match_ids([frame[subject] for frame in self.given])
        self.without_id = int((codes[0] < 0).sum())
        if (
            not types.is_numeric_dtype(self.ids)
            and (totals := self.ids[self.ids.astype(str).str.fullmatch(TOTALS, case=False)]).size
        ):
            raise InputError(
                f"A row has {subject} = {totals[0]!r}, which looks like a table's summary line. Remove it."
            )
        self.row_owner = codes[0]
        self.kept = [code >= 0 for code in codes]
        self.codes = [code[code >= 0] for code in codes]
        self.owner = self.codes[0]
        is_mostly_blank = 2 * self.without_id >= len(self.owner) > 1 and np.bincount(self.owner).max() == 1
        if is_mostly_blank and self.given[0][~self.kept[0]].notna().any(axis=None):
            raise InputError(
                f"Each {subject!r} stands on one row, and {self.without_id:,} rows have none. If the id is "
                "written on a subject's first row only, fill it down."
            )
        if subjects is not None:
            if (repeated := pd.Series(self.codes[1]).duplicated().to_numpy()).any():
                shown = columns.label(self.ids[self.codes[1][repeated][0]])
                advice = [START_AND_STOP] * (model.has_follow_up) + [SHARED_IDS]
                raise InputError(f"`subjects` has more than one row with {subject} = {shown}. {' '.join(advice)}")
            if len(self.owner) and not np.isin(self.owner, self.codes[1]).any():
                raise InputError(
                    f"No value of {subject!r} in `visits`, such as {self.ids[self.owner[0]]!r}, is in `subjects`."
                )

    def has(self, name: str) -> bool:
        """Whether a column was given or derived."""
        return name in self.derived or any(name in frame.columns for frame in self.given)

    def varies(self, name: str) -> bool:
        """Whether a column of the visits has two values for any subject."""
        if name not in self.given[0].columns:
            return False
        column = self.by_visit(name)
        known = column.notna().to_numpy()
        return bool(
            np.any(spread(column[known], self.owner[known], self.ids).array[self.owner[known]] != column.array[known])
        )

    def holds_dates(self, name: str) -> bool:
        """Whether a column is read as dates."""
        return any(columns.holds_dates(frame[name]) for frame in self.given if name in frame.columns)

    def _tidy(self, name: str) -> list[tuple[pd.Series, np.ndarray]]:
        """A column from each frame that has it, with its rows' subjects."""
        if not self.has(name):
            raise unknown("column", name, (column for frame in self.given for column in frame.columns))
        found = []
        for frame, kept, codes in zip(self.given, self.kept, self.codes, strict=True):
            if name in frame.columns:
                column = columns.tidy(_one_column(frame, name)[kept], name in self.text_columns)
                column.index = self.ids[codes]
                if not columns.is_text(column) and np.isinf(column).any():
                    raise InputError(
                        f"Column {name!r} has an infinite value: {columns.example(column, np.isinf(column))}."
                    )
                found.append((column, codes))
        return found

    def by_visit(self, name: str) -> pd.Series:
        """A column with a value for each visit."""
        return self._tidy(name)[0][0] if name in self.given[0].columns else self.by_subject(name).iloc[self.owner]

    def by_subject(self, name: str) -> pd.Series:
        """A column with one value for each subject, which may be written on any of its rows."""
        if name in self.derived:
            return self.derived[name]
        parts = self._tidy(name)
        column, codes = parts[-1]
        if len(parts) == 2:
            codes = np.concatenate([part[1] for part in parts])
            column = pd.concat([part[0] for part in parts])
            column = columns.as_labels(column) if types.is_object_dtype(column) else column
        known = column.notna().to_numpy()
        column, codes = column[known], codes[known]
        result = spread(column, codes, self.ids)
        if (differs := np.asarray(result.array[codes] != column.array)).any():
            other = columns.label(result.iloc[codes[differs][0]])
            raise InputError(
                f"Column {name!r} must have one value per subject, but has both {other!r} and "
                f"{columns.example(column, differs)}. {self._advice(name)} {SHARED_IDS}"
            )
        return result

    def _advice(self, name: str) -> str:
        """What to do about a column that changes within a subject, where it may not."""
        model = self.model
        if name in model.response_variables and model.has_follow_up:
            return START_AND_STOP
        if name in model.response_variables or name == model.until_column:
            return "Give the same value on each of a subject's rows, or on one of them."
        if model.has_follow_up:
            return f"A term of the hazard may change if the model has `time`. Elsewhere, use first({name})."
        if model.offsets:
            return f"In the outcome formula, first({name}) takes the earliest."
        return f"In the outcome formula, first({name}) or last({name}) takes one."

    def any_value(self, column: pd.Series, preferred: np.ndarray) -> pd.Series:
        """Each subject's known value of a column `by_visit`, if possible at a `preferred` (visits,) visit."""
        if column.name not in self.given[0].columns:
            return self.by_subject(str(column.name))
        rows = np.flatnonzero(column.notna())
        rows = np.concatenate([rows, rows[preferred[rows]]])
        return spread(column.iloc[rows], self.owner[rows], self.ids)

    def readings(self, name: str, time: np.ndarray, in_time: np.ndarray) -> Readings:
        """A column at the visits `in_time`, for first() and last() to pick from."""
        kept = in_time & ~np.isnan(time)
        return Readings(self.by_visit(name)[kept], self.owner[kept], time[kept])


def indexed_columns(frame: Any, role: str, subject: str) -> pd.DataFrame:
    """The frame with any named index as columns, once it is known to be a frame with the subject column."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"`{role}` must be a pandas DataFrame, not {type(frame).__name__}. jv.read(path) reads a file."
        )
    if named_levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(level=named_levels)
    if subject not in frame.columns:
        raise unknown(f"subject column in `{role}`:", subject, frame.columns)
    _one_column(frame, subject)
    return frame


def _one_column(frame: pd.DataFrame, name: str) -> pd.Series:
    if list(frame.columns).count(name) > 1:
        raise InputError(f"The data have more than one column named {name!r}.")
    return frame[name]
