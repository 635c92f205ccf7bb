"""A composite model's cohort and encoding: those of each marker and each outcome, over the same subjects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort, Encoding, subject_reference
from jvtorch.data.composite_tables import CompositeReader, CompositeTables, followed_markers
from jvtorch.data.effect_covariates import EffectCovariates, without_copies_of_the_marker
from jvtorch.data.histories import carried, change_times, rate_in_time
from jvtorch.data.tables import Tables
from jvtorch.errors import InputError
from jvtorch.formulas.composite import Composite
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import COURSE, variables
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.nodes import place_nodes
from jvtorch.values import columns

type AnyTables = Tables | CompositeTables
type AnyCohort = Cohort | CompositeCohort
type AnyEncoding = Encoding | CompositeEncoding
LEARNING_NODES = 3


@dataclass(frozen=True)
class CompositeCohort:
    """An outcome's `Cohort` has the first marker's visits."""

    tables: CompositeTables
    markers: tuple[Cohort, ...]
    outcomes: tuple[Cohort, ...]

    @property
    def ids(self) -> pd.Index:
        """See `Cohort`."""
        return self.markers[0].ids

    @property
    def counts(self) -> Tensor:
        """Each subject's values of all the markers, (subjects,)."""
        return torch.stack([each.counts for each in self.markers]).sum(0)

    @property
    def outcome(self) -> Tensor:
        """A number (subjects,) that tells the outcomes' events apart; NaN where none is known."""
        values = torch.stack([each.outcome * 2**place for place, each in enumerate(self.outcomes or self.markers)])
        return values.nansum(0).where(values.isfinite().any(0), torch.nan)

    def with_observations(self, observations: list[Observations]) -> CompositeCohort:
        """One for each of `outcomes`."""
        pairs = zip(self.outcomes, observations, strict=True)
        return replace(self, outcomes=tuple(replace(each, observations=seen) for each, seen in pairs))

    def select(self, keep: np.ndarray) -> CompositeCohort:
        """See `Cohort`."""
        markers, outcomes = (tuple(each.select(keep) for each in parts) for parts in (self.markers, self.outcomes))
        return CompositeCohort(self.tables.select(keep), markers, outcomes)


@dataclass(frozen=True)
class CompositeEncoding:
    """See `Encoding`."""

    model: Composite
    markers: tuple[Encoding, ...]
    outcomes: tuple[Encoding, ...]
    changing: list[str]  # see `CompositeReader`
    rates: dict[str, float]  # of the markers' predictors that run with the clock

    @classmethod
    def learn(
        cls, model: Composite, tables: CompositeTables, levels: list[tuple[str, ...]] | None = None
    ) -> CompositeEncoding:
        """A design that is to be filled gives each outcome's `levels`."""
        parts, histories = list(zip(model.markers.values(), tables.markers, strict=True)), tables.histories
        terms = [term for term in model.effect_terms if histories.keys().isdisjoint(variables([term]))]
        for part, own in parts:
            terms = without_copies_of_the_marker(terms, part, own)
        reference = {name: level for part, _ in parts for name, level in subject_reference(part).items()}
        shared = EffectCovariates.learn(terms, tables.markers[0], reference)
        markers = tuple(
            replace(_learn_marker(part, own, levels is None), effect_covariates=shared if part.effect_terms else None)
            for part, own in parts
        )
        followed = [
            name for each in followed_markers(model, model.outcomes.values()) for name in each.marker_predictors
        ]
        rates = {name: rate_in_time(histories[name], model.time) for name in histories if name in followed}
        encoding = cls(model, markers, (), list(histories), {name: rate for name, rate in rates.items() if rate})
        encoding._require_steady_widening()
        given = zip(model.outcomes.values(), levels or repeat(None), strict=False)
        return replace(encoding, outcomes=tuple(encoding._learn_outcome(part, tables, own) for part, own in given))

    def _require_steady_widening(self) -> None:
        """A slope or an average is linear in the designs only while `between_variance` stands still."""
        moving = {"slope": [self.model.time, *self.rates], "average": [self.model.time, *self.changing]}
        for name in filter(COURSE.fullmatch, self.model.latent_names):
            index, function = self.model.find(name)
            for column in set(moving.get(function, ())) & set(variables(self.markers[index].model.between_terms)):
                raise InputError(f"{name} cannot go with a `between_variance` that changes with {column}.")

    def _learn_outcome(self, part: Specification, tables: CompositeTables, levels: tuple[str, ...] | None) -> Encoding:
        needed = [name for each in followed_markers(self.model, [part]) for name in each.marker_predictors]
        for index, own in map(self.model.find, filter(part.is_latent, variables(part.outcome_terms))):
            if own == "level" and (average := self.markers[index].average_visit):
                needed += average.steady
        needed = [name for name in dict.fromkeys(needed) if name != part.time]
        changing = self.moving_covariates(part)
        for name in (name for name in changing if name != part.time):
            if (late := tables.subjects[name].isna().mean()) > 0.5:
                raise InputError(
                    f"{name!r} is not yet known at entry for {late:.0%} of the subjects, and a later value cannot "
                    "stand for it. Start each follow-up when it is first known, with Surv(entry, time, event)."
                )
        encoding = replace(self.markers[0], model=part, effect_covariates=None, needed_traits=tuple(needed))
        over_time = partial(self.over_time, part, tables) if changing else None
        return encoding.with_outcome(tables.subjects.filter(part.outcome_variables), levels, over_time)

    def moving_covariates(self, part: Specification) -> list[str]:
        """Those of a hazard that change, the clock included."""
        return [name for name in part.covariates if name in (*self.changing, part.time) and part.has_follow_up]

    def over_time(
        self, part: Specification, tables: CompositeTables, seen: Observations, subjects: pd.DataFrame
    ) -> pd.DataFrame:
        """The subjects at entry, and at a few times of follow-up."""
        own = tables.take(tables.subjects.index.get_indexer(subjects.index))
        nodes = place_nodes(seen.entry.numpy(), seen.time.numpy(), self.cuts(own), 2, LEARNING_NODES)
        rows = self.covariates_at(part, own, nodes.owner, nodes.time)
        rows = subjects.iloc[nodes.owner].assign(**{name: column.array for name, column in rows.items()})
        clock = {name: np.median(nodes.time) for name in rows if name not in subjects}
        return pd.concat([subjects.assign(**clock), rows])

    def cuts(self, tables: CompositeTables) -> tuple[np.ndarray, np.ndarray]:
        """The subjects and times at which a hazard may jump."""
        covariates = {name for each in self.model.outcomes.values() for name in each.covariates}
        jumping = (name for name in self.changing if name not in self.rates or name in covariates)
        return change_times([tables.histories[name] for name in jumping])

    def _at(
        self,
        steady: pd.DataFrame,
        rates: dict[str, float],
        tables: CompositeTables,
        owner: np.ndarray,
        time: np.ndarray,
    ) -> pd.DataFrame:
        rows = steady.iloc[owner]
        for name in (name for name in self.changing if name in rows):
            values, _, since = carried(tables.histories[name], owner, time)
            values = values + rates[name] * (time - since) if name in rates else values
            rows = rows.assign(
                **{name: values.set_axis(rows.index).where(values.notna().to_numpy(), rows[name].array).array}
            )
        return rows.assign(**{self.model.time: time}) if self.model.time else rows

    def covariates_at(
        self, part: Specification, tables: CompositeTables, owner: np.ndarray, time: np.ndarray
    ) -> pd.DataFrame:
        """A hazard's covariates for some subjects and times: the last value, carried forward."""
        return self._at(tables.subjects.filter(part.covariates), {}, tables, owner, time)

    def predictors_at(self, index: int, tables: CompositeTables, owner: np.ndarray, time: np.ndarray) -> pd.DataFrame:
        """The same of one marker's predictors, except that those in `rates` run on."""
        traits = tables.markers[index].traits[self.markers[index].model.marker_predictors]
        return self._at(traits, self.rates, tables, owner, time)

    @property
    def time(self) -> str | None:
        """See `Encoding`."""
        return self.markers[0].time

    @property
    def text_columns(self) -> set[str]:
        """See `Encoding`."""
        return {name for each in (*self.markers, *self.outcomes) for name in each.text_columns}

    def with_terms(self) -> CompositeEncoding:
        """See `Encoding`."""
        markers, outcomes = (tuple(each.with_terms() for each in parts) for parts in (self.markers, self.outcomes))
        return replace(self, markers=markers, outcomes=outcomes)

    def tables(self, visits: pd.DataFrame, subjects: pd.DataFrame | None, with_outcome: bool) -> CompositeTables:
        """See `Encoding`."""
        reader = CompositeReader(self.model, visits, subjects, self.text_columns)
        for name in (name for name in reader.changing() if name not in self.changing):
            raise InputError(f"{name!r} changes within a subject here, as it never did in the data that were fitted.")
        return reader.tables(
            response_variables(self.model) if with_outcome else reader.entry_variables(), self.changing
        )

    def cohort(self, tables: CompositeTables, with_marker: bool = True) -> CompositeCohort:
        """See `Encoding`."""
        markers = tuple(each.cohort(own, with_marker) for each, own in zip(self.markers, tables.markers, strict=True))
        arrays = (each.outcome_arrays(tables.markers[0]) for each in self.outcomes)
        outcomes = [replace(markers[0], covariates=torch.from_numpy(own), observations=seen) for own, seen in arrays]
        for group in competing_places(self):
            if (twice := sum(outcomes[place].outcome.nan_to_num(0) for place in group).numpy() > 1).any():  # type: ignore[union-attr]
                raise InputError(
                    f"Outcomes on one time column compete, yet subject {columns.label(markers[0].ids[twice][0])} has "
                    "more than one of them. Give each subject the one cause that ended its follow-up."
                )
        return CompositeCohort(tables, markers, tuple(outcomes))


@contextmanager
def naming(marker: Specification) -> Iterator[None]:
    """Say which marker an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"For {marker.marker_response.text}: {error}") from None


def _learn_marker(part: Specification, tables: Tables, has_values: bool) -> Encoding:
    with naming(part):
        return Encoding.learn_marker(part, tables, has_values)


def competing_places(encoding: AnyEncoding) -> list[list[int]]:
    """The places of the survival outcomes, in groups that compete."""
    groups: dict[str, list[int]] = {}
    for place, outcome in enumerate(encoding.model.outcomes.values()):
        if duration := outcome.follow_up[1]:
            groups.setdefault(duration.text, []).append(place)
    return list(groups.values())


def ignored_events(encoding: AnyEncoding, group: list[int]) -> str:
    """In words, the codes that a competing group takes as censoring, if there is more than one."""
    parts = [encoding.outcomes[place] for place in group]
    codes = [part.outcome.censored_codes for part in parts if part.outcome]
    left = [code for code in codes[0] if all(code in others for others in codes)]
    name = parts[0].model.outcome_response.variables[0]  # type: ignore[union-attr]
    return f"any competing event among {name} = {', '.join(left)}" * (len(left) > 1)


def response_variables(model: Composite) -> list[str]:
    """Those of all the outcomes."""
    return list(dict.fromkeys(name for each in model.outcomes.values() for name in each.response_variables))


def encode_composite(
    model: Composite, visits: pd.DataFrame, subjects: pd.DataFrame | None
) -> tuple[CompositeEncoding, CompositeCohort]:
    """Tidy and encode a model's first data."""
    reader = CompositeReader(model, visits, subjects)
    tables = reader.tables(response_variables(model), reader.changing())
    encoding = CompositeEncoding.learn(model, tables)
    return encoding, encoding.cohort(tables)
