"""The user's frames to two tidy tables, one of usable visits and one of subjects."""

import ast
import datetime
import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jvtorch.data import columns
from jvtorch.data.ordering import sort_rows
from jvtorch.data.outcomes import read_follow_up
from jvtorch.data.specification import PICK, Specification, is_latent, source_column
from jvtorch.data.syntax import variables
from jvtorch.errors import InputError, unknown

TOTALS = r"\s*(grand |sub)?(totals?|sum|mean|average):?\s*"


@dataclass(frozen=True)
class Tables:
    """Both tables are indexed and sorted by subject id. No order of the user's rows survives in them."""

    visits: pd.DataFrame  # only those that can be used
    subjects: pd.DataFrame  # every subject, with NaN for what is unknown
    owner: np.ndarray  # (visits,): each visit's row in `subjects`
    left_out: dict[str, int]  # the number of visits left out, by cause
    date_columns: list[str]
    rows: np.ndarray  # (visits,): each visit's row in the user's frame
    row_owner: np.ndarray  # (rows of the user's frame,): its row in `subjects`, or -1
    traits: pd.DataFrame  # every subject's marker predictors: those at a usable visit, or else any that are known
    subjects_left_out: dict[str, int] = field(default_factory=dict)

    def select(self, keep: np.ndarray) -> Tables:
        """The subjects where `keep` (subjects,) is true."""
        places, tables = np.append(np.where(keep, keep.cumsum() - 1, -1), -1), self.select_visits(keep[self.owner])
        tables = replace(tables, subjects=self.subjects[keep], traits=self.traits[keep])
        return replace(tables, owner=places[tables.owner], row_owner=places[self.row_owner])

    def select_visits(self, keep: np.ndarray) -> Tables:
        """All the subjects, with the visits where `keep` (visits,) is true."""
        return replace(self, visits=self.visits[keep], owner=self.owner[keep], rows=self.rows[keep])

    def time_order(self, time: str | None) -> np.ndarray:
        """The visits by subject, then by time."""
        return sort_rows(self.owner, [self.visits[time]] if time else [])

    def varying(self) -> list[str]:
        """The columns of `visits` that change within some subject."""
        same_subject = self.owner[1:] == self.owner[:-1]
        arrays = {str(name): column.array for name, column in self.visits.items()}
        return [name for name, each in arrays.items() if (same_subject & np.asarray(each[1:] != each[:-1])).any()]

    def never_repeats(self, name: str) -> bool:
        """Whether a numeric column of `visits` tells every subject's visits apart."""
        values = self.visits[name].to_numpy()[self.time_order(name)]
        return not ((self.owner[1:] == self.owner[:-1]) & (values[1:] == values[:-1])).any()

    def fingerprint(self) -> dict[str, str]:
        """A digest of each column as it is used. It tells whether data are the same, and nothing about them."""
        digests = {"size": f"{len(self.visits):,} visits of {len(self.subjects):,} subjects"}
        digests["the visits per subject"] = _digest(self.owner.astype("<i8"))
        for kind, table in (("visits", self.visits), ("subjects", self.subjects)):
            for name, column in table.items():
                if columns.is_text(column):
                    labels = column.cat.remove_unused_categories().cat
                    digest = _digest(labels.codes.to_numpy("<i8"), "\n".join(labels.categories))
                else:
                    digest = _digest(np.nan_to_num(column.to_numpy("<f8"), nan=np.inf) + 0.0)
                digests[f"column {name!r} of the {kind}"] = digest
        return digests


def _digest(values: np.ndarray, text: str = "") -> str:
    return hashlib.sha256(values.tobytes() + text.encode()).hexdigest()[:32]


def tidy_tables(
    model: Specification,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    wanted: list[str],
    text_columns: Collection[str] = (),
) -> Tables:
    """Check and tidy the frames. `wanted` names the subject-level variables to collect.

    `text_columns` stay text even if all their values here look like numbers.
    """
    frames = _Frames(model.subject, visits, subjects, text_columns)
    for name in filter(is_latent, variables(model.outcome_terms)):
        if any(name in frame.columns for frame in frames.given):
            raise InputError(
                f"The data have a column {name!r}, and in the outcome formula that name means the subject's own "
                "effect. Rename the column."
            )
    names = list(dict.fromkeys([*model.visit_variables, *filter(None, [model.time])]))
    table = pd.DataFrame({name: frames.by_visit(name).array for name in names}, index=frames.ids[frames.owner])
    for name in [*model.marker_response.variables[:1], *filter(None, [model.time])]:
        table[name] = columns.require_numbers(table[name]).array

    timing, is_empty = _timing_faults(model, frames, table), np.zeros(len(frames.ids), bool)
    if model.follow_up[1] and set(model.response_variables) <= set(wanted):
        is_empty, faults = _follow_up_faults(model, frames, table, timing)
        timing |= faults
    faults = {f"missing {name}": table[name].isna().to_numpy() for name in model.visit_variables}
    faults |= {cause: fault | faults.get(cause, False) for cause, fault in timing.items()}
    left_out, usable = {f"missing {model.subject}": frames.without_id}, np.ones(len(table), bool)
    for cause, fault in faults.items():
        left_out[cause] = int((usable & fault).sum())
        usable &= ~fault

    per_subject = _per_subject(model, frames, table, timing, wanted)
    keys = [table[name] for name in sorted(names, key=lambda name: name == model.time)]
    order = sort_rows(frames.owner, [key.cat.codes if columns.is_text(key) else key for key in keys])
    order = order[usable[order]]
    counted = {cause: count for cause, count in left_out.items() if count}
    dates = [name for name in dict.fromkeys([*names, *wanted]) if frames.holds_dates(source_column(name))]
    rows = np.flatnonzero(frames.kept[0])[order]
    traits = pd.DataFrame({name: frames.any_value(name, usable).array for name in model.marker_predictors}, frames.ids)
    owner = frames.owner[order]
    tables = Tables(table.iloc[order], per_subject, owner, counted, dates, rows, frames.row_owner, traits)
    if not is_empty.any():
        return tables
    return replace(tables.select(~is_empty), subjects_left_out={"whose follow-up ends by entry": int(is_empty.sum())})


def _per_subject(
    model: Specification, frames: _Frames, table: pd.DataFrame, timing: dict[str, np.ndarray], names: list[str]
) -> pd.DataFrame:
    """A row per subject. first() and last() see only the visits without a fault of timing."""
    in_time = ~np.any([np.zeros(len(table), bool), *timing.values()], axis=0)
    values = {
        name: frames.pick(name, table[model.time], in_time) if PICK.fullmatch(name) else frames.by_subject(name)
        for name in names
    }
    return pd.DataFrame({name: column.array for name, column in values.items()}, index=frames.ids)


def _follow_up_faults(
    model: Specification, frames: _Frames, table: pd.DataFrame, timing: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The subjects whose follow-up ends by their entry, and the visits that a survival outcome rules out."""
    for factor in filter(None, model.follow_up):
        if isinstance(factor.tree, ast.Name) and frames.holds_dates(source_column(factor.text)):
            raise InputError(
                f"Surv() takes times since an origin, but {factor.text!r} holds dates. "
                f"Write {factor.text} - start, with the column of the dates at which the clock starts."
            )
    is_empty, event_time = read_follow_up(model, _per_subject(model, frames, table, timing, model.response_variables))
    faults = {"of subjects whose follow-up ends by entry": is_empty[frames.owner]}
    if model.time:
        if frames.holds_dates(model.time):
            raise InputError(f"`time` must be on the clock of Surv(), but {model.time!r} holds dates.")
        time, limit, unknown_time = table[model.time].to_numpy(), event_time[frames.owner], f"missing {model.time}"
        faults[unknown_time] = (np.isnan(time) & ~np.isnan(limit)) | timing.get(unknown_time, False)
        faults["after the event"] = time > limit
    return is_empty, faults


def visit_columns(
    model: Specification,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    names: list[str],
    text_columns: Collection[str] = (),
) -> pd.DataFrame:
    """Tidy columns for every row of `visits` that has an id, indexed by its place there."""
    frames = _Frames(model.subject, visits, subjects, text_columns)
    return pd.DataFrame({name: frames.by_visit(name).array for name in names}, np.flatnonzero(frames.kept[0]))


def _timing_faults(model: Specification, frames: _Frames, table: pd.DataFrame) -> dict[str, np.ndarray]:
    if model.until is None:
        return {}
    if model.until_column is not None:
        limit = columns.require_numbers(frames.by_subject(model.until_column)).to_numpy()[frames.owner]
        limit_is_date = frames.holds_dates(model.until_column)
    else:
        limit = np.full(len(table), columns.tidy(pd.Series([model.until])).iloc[0])
        limit_is_date = isinstance(model.until, str | datetime.date)
    if not np.isnan(limit).all() and limit_is_date != frames.holds_dates(str(model.time)):
        raise InputError(f"`until` ({model.until}) and the time column {model.time!r} must both be dates, or neither.")
    time = table[model.time].to_numpy()
    return {f"missing {model.time}": np.isnan(time) & ~np.isnan(limit), f"after {model.until}": time > limit}


class _Frames:
    """Looks a column up in whichever frame has it, with subjects matched by value."""

    def __init__(self, subject: str, visits: object, subjects: object, text_columns: Collection[str]) -> None:
        self.text_columns = text_columns
        self.given = [indexed_columns(visits, "visits", subject)]
        if subjects is not None:
            self.given.append(indexed_columns(subjects, "subjects", subject))
        self.ids, codes = _match_ids([frame[subject] for frame in self.given])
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
        if subjects is not None:
            if (repeated := pd.Series(self.codes[1]).duplicated().to_numpy()).any():
                shown = columns.label(self.ids[self.codes[1][repeated][0]])
                raise InputError(f"`subjects` has more than one row with {subject} = {shown}.")
            if len(self.owner) and not np.isin(self.owner, self.codes[1]).any():
                raise InputError(
                    f"No value of {subject!r} in `visits`, such as {self.ids[self.owner[0]]!r}, is in `subjects`."
                )

    def has(self, name: str) -> bool:
        return any(name in frame.columns for frame in self.given)

    def holds_dates(self, name: str) -> bool:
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
        parts = self._tidy(name)
        column, codes = parts[-1]
        if len(parts) == 2:
            codes = np.concatenate([part[1] for part in parts])
            column = pd.concat([part[0] for part in parts])
            column = columns.as_labels(column) if types.is_object_dtype(column) else column
        known = column.notna().to_numpy()
        column, codes = column[known], codes[known]
        result = self._spread(column, codes)
        if (differs := np.asarray(result.array[codes] != column.array)).any():
            other = columns.label(result.iloc[codes[differs][0]])
            raise InputError(
                f"Column {name!r} must have one value per subject, but has both {other!r} and "
                f"{columns.example(column, differs)}. In the outcome formula, first({name}) or last({name}) takes one."
            )
        return result

    def any_value(self, name: str, preferred: np.ndarray) -> pd.Series:
        """One of each subject's known values, from a visit where `preferred` (visits,) is true if it has one."""
        column, codes = self._tidy(name)[0]
        rows = np.flatnonzero(column.notna())
        if name in self.given[0].columns:
            rows = np.concatenate([rows, rows[preferred[rows]]])
        return self._spread(column.iloc[rows], codes[rows])

    def pick(self, name: str, time: pd.Series, in_time: np.ndarray) -> pd.Series:
        """`first(column)` or `last(column)`: each subject's earliest or latest known value."""
        column, when = self.by_visit(source_column(name)), time.to_numpy() * (1 if name.startswith("last") else -1)
        known = in_time & column.notna().to_numpy() & ~np.isnan(when)
        column, codes, when = column[known], self.owner[known], when[known]
        latest = when == pd.Series(when).groupby(codes).transform("max").to_numpy()
        column, codes = column[latest], codes[latest]
        result = self._spread(column, codes)
        if (differs := np.asarray(result.array[codes] != column.array)).any():
            raise InputError(
                f"{name} is ambiguous: {columns.example(column, differs)} shares its time with another value."
            )
        return result

    def _spread(self, column: pd.Series, codes: np.ndarray) -> pd.Series:
        """One of each subject's values, or NaN."""
        row = np.full(len(self.ids), -1)
        row[codes] = np.arange(len(codes))
        return pd.Series(column.array.take(row, allow_fill=True), self.ids, name=column.name)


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


def match_subjects(ids: pd.Index, given: pd.Series) -> np.ndarray:
    """The place in `ids` of each id given."""
    _, (own, codes) = _match_ids([ids.to_series(), given])
    places = pd.Index(own).get_indexer(codes)
    if (places < 0).any():
        raise InputError(f"{given.name} = {columns.label(given[places < 0].iloc[0])} is not among the subjects given.")
    return places


def _match_ids(given: list[pd.Series]) -> tuple[pd.Index, list[np.ndarray]]:
    """The sorted ids as given, and each row's place among them (-1 without an id).

    Ids match by their labels, so 7 is 7.0 and '7' but not '007'; where one frame has numbers and the other
    text, the text is read as numbers if that merges no two ids.
    """
    factorised = [pd.factorize(column) for column in given]
    values = [pd.Index(np.asarray(unique)) for _, unique in factorised]
    if all(types.is_numeric_dtype(each) for each in values):
        keys = values
    else:
        keys = [pd.Index([columns.label(value) for value in each], dtype=object) for each in values]
        keys = [each.where(~each.isin(columns.MISSING_TEXT)) for each in keys]
        as_numbers = [pd.to_numeric(each, errors="coerce") for each in keys]
        # With text in both frames, '7' and '007' stay apart even if each frame has only one of them.
        groups = [[0], [1]] if any(map(types.is_numeric_dtype, values)) else [list(range(len(keys)))]
        if all(_distinct(keys, group) == _distinct(as_numbers, group) for group in groups):
            keys = as_numbers
    codes, _ = pd.factorize(keys[0].append(keys[1:]), sort=True)
    _, first = np.unique(codes, return_index=True)
    ids = values[0].append(values[1:])[first[codes[first] >= 0]].rename(given[0].name)
    starts = np.cumsum([0, *map(len, values)])
    return ids, [
        np.append(codes[start : start + len(unique)], -1)[rows]
        for start, (rows, unique) in zip(starts, factorised, strict=False)
    ]


def _distinct(keys: list[pd.Index], group: list[int]) -> int:
    return keys[group[0]].append([keys[index] for index in group[1:]]).nunique()
