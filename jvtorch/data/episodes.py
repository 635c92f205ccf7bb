"""Follow-up written as start and stop rows, or as an interval, turned into one entry, time and event a subject."""

import ast
from collections.abc import Collection

import numpy as np
import pandas as pd

from jvtorch.data.frames import START_AND_STOP, Frames, indexed_columns
from jvtorch.data.picks import spread
from jvtorch.data.subject_ids import match_subjects
from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import PICK
from jvtorch.values import columns

JOIN_TOLERANCE = 1e-6  # of the longest follow-up


class Episodes:
    """The rows of either frame, each of which holds from its start to its stop."""

    def __init__(self, frames: Frames, start: str) -> None:
        self.frames, self.start = frames, start

    @classmethod
    def find(
        cls, model: Specification, visits: object, subjects: object, text_columns: Collection[str] = ()
    ) -> Episodes | None:
        """There are some if the entry in Surv() changes within a subject."""
        entry = model.follow_up[0]
        if entry is None or not isinstance(entry.tree, ast.Name) or PICK.fullmatch(entry.text):
            return None
        for frame in (each for each in (subjects, visits) if isinstance(each, pd.DataFrame) and entry.text in each):
            if (frames := Frames(model, frame, None, text_columns)).varies(entry.text):
                return cls(frames, entry.text)
        return None

    def one_row_each(self, subjects: pd.DataFrame | None) -> pd.DataFrame | None:
        """`subjects` without the columns that change, if it is what holds the rows."""
        name = self.frames.model.subject
        if subjects is None or not (subjects := indexed_columns(subjects, "subjects", name))[name].duplicated().any():
            return subjects
        if self.start not in subjects:
            return subjects
        groups = subjects.groupby(name, observed=True)
        return groups.first().loc[:, groups.nunique().max() <= 1].reset_index()

    def owner(self, ids: pd.Index) -> np.ndarray:
        """Each row's place among `ids`."""
        return match_subjects(ids, self.frames.ids.to_series())[self.frames.owner]

    def times(self, name: str) -> np.ndarray:
        """A column of times."""
        if self.frames.holds_dates(name):
            raise InputError(f"Surv() takes times since an origin, but {name!r} holds dates.")
        return columns.require_numbers(self.frames.by_visit(name)).to_numpy()

    def collapse(self, model: Specification, ids: pd.Index, with_outcome: bool) -> dict[str, pd.Series]:
        """Each subject's first start and, `with_outcome`, its last stop and the event there."""
        rows = pd.DataFrame({"owner": self.owner(ids), "start": self.times(self.start)})
        found = {self.start: pd.Series(rows.groupby("owner")["start"].min().reindex(range(len(ids))).array, ids)}
        stop, event = model.follow_up[1], model.outcome_response
        assert stop is not None
        assert event is not None
        if not with_outcome:
            return found
        if not isinstance(stop.tree, ast.Name):
            raise InputError(f"{self.start!r} changes within a subject. {START_AND_STOP}")
        rows = rows.assign(stop=self.times(stop.text)).dropna().sort_values(["owner", "start", "stop"])
        _require_joined(rows.drop_duplicates(), ids, self.start, stop.text)
        is_last = (rows == rows.groupby("owner").transform("last").assign(owner=rows["owner"])[rows.columns]).all(
            axis=1
        )
        for name in (name for name in (stop.text, *event.variables) if self.frames.varies(name)):
            column = self.frames.by_visit(name).iloc[rows.index]
            if name != stop.text and (earlier := column[~is_last.to_numpy()]).nunique() > 1:
                rare = (earlier != earlier.mode().iloc[0]) & earlier.notna()
                raise InputError(
                    f"{name!r} has {columns.example(earlier, rare.to_numpy())} before the subject's last row. "
                    "Follow-up ends at the first event, so remove the rows after it."
                )
            found[name] = spread(column[is_last.to_numpy()], rows["owner"][is_last].to_numpy(), ids)
        return found


def _require_joined(rows: pd.DataFrame, ids: pd.Index, start: str, stop: str) -> None:
    before = rows.groupby("owner")["stop"].shift()
    for broken, words in (
        (rows["stop"] < rows["start"], "has a row that stops before it starts"),
        ((rows["start"] - before).abs() > JOIN_TOLERANCE * rows["stop"].max(), "has rows that overlap or leave a gap"),
    ):
        if broken.any():
            row = rows[broken].iloc[0]
            raise InputError(
                f"Subject {columns.label(ids[int(row['owner'])])} {words}, at {start} = {row['start']:g}. Each row "
                f"must begin at the {stop!r} of the one before."
            )


def interval_columns(model: Specification, frames: Frames) -> dict[str, pd.Series]:
    """The time, the event and the gap that stand for Interval(last_free, first_seen)."""
    *ends, gap = model.interval
    for name in filter(frames.holds_dates, ends):
        raise InputError(f"Interval() takes times since an origin, but {name!r} holds dates.")
    for place, frame in enumerate(frames.given):  # R writes a censored interval's end as NA or as Inf
        if ends[1] in frame:
            frames.given[place] = frame.assign(**{ends[1]: frame[ends[1]].replace(np.inf, np.nan)})
    free, seen = (columns.require_numbers(frames.by_subject(name)) for name in ends)
    if (seen < free).any():
        raise InputError(f"In Interval(), {ends[1]} is before {ends[0]}: it has {columns.example(seen, seen < free)}.")
    time = seen.fillna(free)
    event, unseen = seen.notna().astype(float).where(time.notna()), time - free.fillna(0)
    names = model.follow_up[1].text, model.outcome_response.text, gap  # type: ignore[union-attr]
    return {name: column.rename(name) for name, column in zip(names, (time, event, unseen), strict=True)}
