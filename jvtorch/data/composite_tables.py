"""The user's frames as tables for each marker of a composite model, with the histories that its hazards follow."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from jvtorch.data.episodes import Episodes, interval_columns
from jvtorch.data.frames import Frames
from jvtorch.data.histories import carried, history
from jvtorch.data.picks import Readings
from jvtorch.data.responses import entry_times
from jvtorch.data.tables import Tables, column_digest, tidy_frames
from jvtorch.errors import InputError
from jvtorch.formulas.composite import Composite, Model
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import COURSE, PICK, source_column, variables
from jvtorch.values import columns

ROUNDING = 1e-4  # of the span of the times: a value this soon after entry is that at entry


@dataclass(frozen=True)
class CompositeTables:
    """All the markers' tables have the same `subjects`, where a covariate that changes has its value at entry."""

    markers: tuple[Tables, ...]
    histories: dict[str, Readings]

    @property
    def subjects(self) -> pd.DataFrame:
        """See `Tables`."""
        return self.markers[0].subjects

    @property
    def date_columns(self) -> list[str]:
        """See `Tables`."""
        return list(dict.fromkeys(name for each in self.markers for name in each.date_columns))

    def select(self, keep: np.ndarray) -> CompositeTables:
        """See `Tables`."""
        places = np.where(keep, keep.cumsum() - 1, -1)
        histories = {name: each.renumber(places) for name, each in self.histories.items()}
        return CompositeTables(tuple(each.select(keep) for each in self.markers), histories)

    def take(self, chosen: np.ndarray) -> CompositeTables:
        """See `Tables`."""
        histories = {name: each.take(chosen) for name, each in self.histories.items()}
        return CompositeTables(tuple(each.take(chosen) for each in self.markers), histories)

    def known_at(
        self, time: str | Literal[False] | None, limit: np.ndarray, with_untimed: bool = False
    ) -> CompositeTables:
        """See `Tables`."""
        histories, traits = {name: each.up_to(limit) for name, each in self.histories.items()}, self.markers[0].traits
        known = {name: carried(histories[name], np.arange(len(limit)), limit).values.array for name in histories}
        traits = traits.assign(**{name: values for name, values in known.items() if name in traits})
        markers = tuple(replace(each.known_at(time, limit, with_untimed), traits=traits) for each in self.markers)
        return CompositeTables(markers, histories)

    def fingerprint(self) -> dict[str, str]:
        """See `Tables`."""
        digests = self.markers[0].fingerprint()
        for number, tables in enumerate(self.markers[1:], 2):
            own = tables.fingerprint().items()
            digests |= {f"{name} of marker {number}": each for name, each in own if not name.endswith("subjects")}
        for name, (values, owner, time) in self.histories.items():
            digests[f"the history of {name!r}"] = "".join(
                column_digest(pd.Series(each)) for each in (values, owner, time)
            )
        return digests


def as_the_data_need(model: Model, visits: pd.DataFrame, subjects: pd.DataFrame | None) -> Model:
    """A plain survival model becomes a composite one where its data have covariates that change."""
    if isinstance(model, Composite) or not model.has_follow_up:
        return model
    if Episodes.find(model, visits, subjects):
        return Composite.of(model)
    is_moving = model.time and any(map(Frames(model, visits, subjects, ()).varies, model.covariates))
    return Composite.of(model) if is_moving else model


def followed_markers(model: Composite, outcomes: Collection[Specification]) -> list[Specification]:
    """The markers whose value(), slope(), average() or sd() these outcomes read."""
    names = (name for each in outcomes for name in variables(each.outcome_terms) if COURSE.fullmatch(name))
    return [[*model.markers.values()][index] for index in sorted({model.find(name)[0] for name in names})]


class CompositeReader:
    """Reads one pair of frames."""

    def __init__(
        self, model: Composite, visits: pd.DataFrame, subjects: pd.DataFrame | None, text_columns: Collection[str] = ()
    ) -> None:
        self.model, self.outcomes = model, list(model.outcomes.values())
        self.hazards = [each for each in self.outcomes if each.has_follow_up]
        found = (Episodes.find(each, visits, subjects, text_columns) for each in self.hazards)
        self.episodes = next(filter(None, found), None)
        subjects = self.episodes.one_row_each(subjects) if self.episodes else subjects
        self.frames = Frames(
            [*self.hazards, *self.outcomes, *model.markers.values()][0], visits, subjects, text_columns
        )

    def _in_episodes(self, name: str) -> bool:
        return self.episodes is not None and name in self.episodes.frames.given[0]

    def changing(self) -> list[str]:
        """The hazards' covariates, and the followed markers' predictors, that change within any subject."""
        names = [name for each in self.hazards for name in each.covariates if not PICK.fullmatch(name)]
        names += [name for each in followed_markers(self.model, self.hazards) for name in each.marker_predictors]

        def changes(name: str) -> bool:
            if self.episodes and self._in_episodes(name):
                return self.episodes.frames.varies(name)
            return bool(self.model.time) and self.frames.varies(name)

        return [name for name in dict.fromkeys(names) if name != self.model.time and changes(name)]

    def _history(self, name: str) -> Readings:
        frames = self.frames
        if self.episodes and self._in_episodes(name):
            own = self.episodes
            return history(own.frames.by_visit(name), own.owner(frames.ids), own.times(own.start))
        if self.model.time and name in frames.given[0]:
            time = columns.require_numbers(frames.by_visit(self.model.time)).to_numpy()
            return history(frames.by_visit(name), frames.owner, time)
        return history(frames.by_subject(name), np.arange(len(frames.ids)), np.zeros(len(frames.ids)))

    def _derive_follow_up(self, responses: Collection[str]) -> None:
        for each in self.hazards:
            with_outcome = each.follow_up[1].variables[0] in responses  # type: ignore[union-attr]
            if self.episodes and each.follow_up[0] and each.follow_up[0].text == self.episodes.start:
                self.frames.derived |= self.episodes.collapse(each, self.frames.ids, with_outcome)
            if each.interval and with_outcome:
                self.frames.derived |= interval_columns(each, self.frames)

    def entry_variables(self) -> list[str]:
        """Those of the entries that the frames have."""
        entries = [entry.variables for each in self.hazards if (entry := each.follow_up[0])]
        starts = [self.episodes.start] if self.episodes else []
        known = (names for names in entries if all(self.frames.has(source_column(name)) for name in names))
        return starts + [name for names in known for name in names]

    def tables(
        self, responses: Collection[str], changing: Collection[str], with_marker: bool = True
    ) -> CompositeTables:
        """With these of the outcomes' own columns, and the histories of `changing`."""
        self._derive_follow_up(responses)
        parts = [*self.outcomes, *self.model.markers.values()]
        wanted = list(dict.fromkeys([*responses, *(name for each in parts for name in each.subject_predictors)]))
        at_entry = [name for name in changing if any(name in each.covariates for each in self.hazards)]
        self._require_steady(at_entry)
        steady = [name for name in wanted if name not in at_entry]
        markers = [
            tidy_frames(each, self.outcomes, self.frames, steady, with_marker) for each in self.model.markers.values()
        ]
        subjects, traits = markers[0].subjects, pd.concat([each.traits for each in markers], axis=1)
        places = subjects.index.get_indexer(self.frames.ids)
        histories = {name: self._history(name).renumber(places) for name in changing}
        for name in at_entry:
            entry = np.min([entry_times(each, subjects) for each in self.hazards], axis=0)
            entry += ROUNDING * np.ptp(np.append(histories[name].time, 0)) + 1e-12
            values = carried(histories[name], np.arange(len(entry)), entry, earliest=False).values
            subjects = subjects.assign(**{name: values.array})
        shared = {"subjects": subjects, "traits": traits.loc[:, ~traits.columns.duplicated()]}
        return CompositeTables(tuple(replace(each, **shared) for each in markers), histories)

    def _require_steady(self, changing: list[str]) -> None:
        others = [name for each in self.outcomes if not each.has_follow_up for name in each.covariates]
        for marker in (each for each in self.model.markers.values() if each.effect_covariates is not None):
            others += variables(list(filter(marker.shifts_with, marker.effect_terms)))
        for name in set(changing) & set(others):
            raise InputError(
                f"{name!r} changes within a subject, which only a hazard allows. Elsewhere, use first({name})."
            )
