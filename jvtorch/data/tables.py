"""The user's frames to two tidy tables, one of usable visits and one of subjects."""

import ast
import datetime
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from jvtorch.data.frames import Frames
from jvtorch.data.ordering import sort_rows
from jvtorch.data.picks import Readings, rows_of
from jvtorch.data.responses import read_follow_up
from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import PICK, source_column, variables
from jvtorch.values import columns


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
    picks: dict[str, Readings]  # what each first() and last() among the predictors picked from
    traits: pd.DataFrame  # every subject's marker predictors: those at a usable visit, or else any that are known
    subjects_left_out: dict[str, int] = field(default_factory=dict)

    @property
    def markers(self) -> tuple[Tables, ...]:
        """As `CompositeTables` have them."""
        return (self,)

    @property
    def histories(self) -> dict[str, Readings]:
        """None: see `CompositeTables`."""
        return {}

    def select(self, keep: np.ndarray) -> Tables:
        """The subjects where `keep` (subjects,) is true."""
        places, tables = np.append(np.where(keep, keep.cumsum() - 1, -1), -1), self.select_visits(keep[self.owner])
        return replace(
            tables,
            subjects=self.subjects[keep],
            traits=self.traits[keep],
            owner=places[tables.owner],
            row_owner=places[self.row_owner],
            picks={name: readings.renumber(places) for name, readings in self.picks.items()},
        )

    def take(self, chosen: np.ndarray) -> Tables:
        """A subject for each of `chosen`, which may repeat. They are numbered in that order."""
        rows, owner = rows_of(self.owner, chosen)
        ids = pd.RangeIndex(len(chosen), name=self.subjects.index.name)
        subjects, traits = (each.iloc[chosen].set_axis(ids) for each in (self.subjects, self.traits))
        picks = {name: readings.take(chosen) for name, readings in self.picks.items()}
        visits = self.visits.iloc[rows].set_axis(ids[owner])
        return replace(
            self, visits=visits, subjects=subjects, traits=traits, owner=owner, rows=self.rows[rows], picks=picks
        )

    def select_visits(self, keep: np.ndarray) -> Tables:
        """All the subjects, with the visits where `keep` (visits,) is true."""
        return replace(self, visits=self.visits[keep], owner=self.owner[keep], rows=self.rows[keep])

    def known_at(self, time: str | Literal[False] | None, limit: np.ndarray, with_untimed: bool = False) -> Tables:
        """The visits, and the predictors' first() and last(), as they stood at each subject's `limit` (subjects,)."""
        if not time:
            return self
        picks = {name: readings.up_to(limit) for name, readings in self.picks.items()}
        values = {name: readings.pick(name, self.subjects.index) for name, readings in picks.items()}
        tables = self.select_visits(
            self.visits[time].fillna(-np.inf if with_untimed else np.inf).to_numpy() <= limit[self.owner]
        )
        return replace(tables, subjects=self.subjects.assign(**values), picks=picks)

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
                digests[f"column {name!r} of the {kind}"] = column_digest(column)
        return digests


def column_digest(column: pd.Series) -> str:
    """Of a tidy column."""
    if columns.is_text(column):
        labels = column.cat.remove_unused_categories().cat
        return _digest(labels.codes.to_numpy("<i8"), "\n".join(labels.categories))
    return _digest(np.nan_to_num(column.to_numpy("<f8"), nan=np.inf) + 0.0)


def _digest(values: np.ndarray, text: str = "") -> str:
    return hashlib.sha256(values.tobytes() + text.encode()).hexdigest()[:32]


def tidy_tables(
    model: Specification,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    wanted: list[str],
    text_columns: Collection[str] = (),
    with_marker: bool = True,
) -> Tables:
    """Check and tidy the frames. `wanted` names the subject-level variables to collect.

    `text_columns` stay text even if all their values here look like numbers.
    """
    return tidy_frames(model, [model], Frames(model, visits, subjects, text_columns), wanted, with_marker)


def tidy_frames(
    model: Specification, outcomes: Sequence[Specification], frames: Frames, wanted: list[str], with_marker: bool
) -> Tables:
    """See `tidy_tables`. The marker is that of `model`. Its visits end at any event among `outcomes`."""
    for name in (name for each in outcomes for name in variables(each.outcome_terms) if each.is_latent(name)):
        if any(name in frame.columns for frame in frames.given):
            raise InputError(
                f"The data have a column {name!r}, and in the outcome formula that name means the subject's own "
                "effect. Rename the column."
            )
    needed, time = model.visit_variables if with_marker else model.marker_predictors, [model.time] if model.time else []
    names = list(dict.fromkeys([*needed, *time, *model.limit_columns]))
    table = pd.DataFrame({name: frames.by_visit(name).array for name in names}, index=frames.ids[frames.owner])
    for name in [*model.marker_response.variables[:with_marker], *time, *model.limit_columns]:
        table[name] = columns.require_numbers(table[name]).array

    timing, is_empty = _timing_faults(model, frames, table), np.zeros(len(frames.ids), bool)
    fitted, before = [each for each in outcomes if set(each.response_variables) <= set(wanted)], dict(timing)
    for outcome in (each for each in fitted if each.has_follow_up):
        ends_by_entry, faults = _follow_up_faults(outcome, frames, table, before)
        is_empty |= ends_by_entry
        timing |= {cause: fault | timing.get(cause, False) for cause, fault in faults.items()}
    faults = {f"missing {name}": table[name].isna().to_numpy() for name in needed}
    faults |= {cause: fault | faults.get(cause, False) for cause, fault in timing.items()}
    left_out, usable = {f"missing {model.subject}": frames.without_id}, np.ones(len(table), bool)
    for cause, fault in faults.items():
        left_out[cause] = int((usable & fault).sum())
        usable &= ~fault

    per_subject, picks = _per_subject(model, frames, table, timing, wanted)
    responses = {name for each in fitted for name in each.response_variables if name not in each.covariates}
    picks = {name: picks[name] for name in picks if name not in responses}
    keys = [table[name] for name in sorted(names, key=lambda name: name == model.time)]
    order = sort_rows(frames.owner, [key.cat.codes if columns.is_text(key) else key for key in keys])
    order = order[usable[order]]
    counted = {cause: count for cause, count in left_out.items() if count}
    dates = [name for name in dict.fromkeys([*names, *wanted]) if frames.holds_dates(source_column(name))]
    rows = np.flatnonzero(frames.kept[0])[order]
    traits = {name: frames.any_value(table[name], usable).array for name in model.marker_predictors}
    by_subject = picks, pd.DataFrame(traits, frames.ids)
    tables = Tables(
        table.iloc[order], per_subject, frames.owner[order], counted, dates, rows, frames.row_owner, *by_subject
    )
    if not is_empty.any():
        return tables
    return replace(tables.select(~is_empty), subjects_left_out={"whose follow-up ends by entry": int(is_empty.sum())})


def _per_subject(
    model: Specification, frames: Frames, table: pd.DataFrame, timing: dict[str, np.ndarray], names: list[str]
) -> tuple[pd.DataFrame, dict[str, Readings]]:
    """A row per subject, and what first() and last() picked from: the visits without a fault of timing."""
    in_time = ~np.any([np.zeros(len(table), bool), *timing.values()], axis=0)
    picked = filter(PICK.fullmatch, names)
    picks = {name: frames.readings(source_column(name), table[model.time].to_numpy(), in_time) for name in picked}
    values = {name: picks[name].pick(name, frames.ids) if name in picks else frames.by_subject(name) for name in names}
    return pd.DataFrame({name: column.array for name, column in values.items()}, index=frames.ids), picks


def _follow_up_faults(
    model: Specification, frames: Frames, table: pd.DataFrame, timing: dict[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The subjects whose follow-up ends by their entry, and the visits that a survival outcome rules out."""
    for factor in filter(None, model.follow_up):
        if isinstance(factor.tree, ast.Name) and frames.holds_dates(source_column(factor.text)):
            raise InputError(
                f"Surv() takes times since an origin, but {factor.text!r} holds dates. "
                f"Write {factor.text} - start, with the column of the dates at which the clock starts."
            )
    responses, _ = _per_subject(model, frames, table, timing, model.response_variables)
    is_empty, event_time = read_follow_up(model, responses)
    faults = {"of subjects whose follow-up ends by entry": is_empty[frames.owner]}
    if model.time:
        if frames.holds_dates(model.time):
            raise InputError(f"`time` must be on the clock of Surv(), but {model.time!r} holds dates.")
        time, limit, unknown_time = table[model.time].to_numpy(), event_time[frames.owner], f"missing {model.time}"
        faults[unknown_time] = np.isnan(time) & ~np.isnan(limit)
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
    frames = Frames(model, visits, subjects, text_columns)
    return pd.DataFrame({name: frames.by_visit(name).array for name in names}, np.flatnonzero(frames.kept[0]))


def _timing_faults(model: Specification, frames: Frames, table: pd.DataFrame) -> dict[str, np.ndarray]:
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
