"""What a cohort's hazards read at their nodes: in the user's units, and as the points take it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.data.composite import CompositeCohort, CompositeEncoding
from jvtorch.data.picks import rows_of
from jvtorch.effects.joined import Course
from jvtorch.integrals.points.subjects import LOG_NOTHING, CourseRows, HazardRows, Span, Stretch
from jvtorch.joint.composite import CompositeParameters
from jvtorch.joint.parameters import JointParameters
from jvtorch.joint.timeline import Timeline
from jvtorch.markers.visits import VisitDesigns
from jvtorch.outcomes.observations import Observations
from jvtorch.outcomes.survival.causes import FollowUp, first_events
from jvtorch.outcomes.survival.moving import MovingHazard
from jvtorch.outcomes.survival.nodes import Nodes, place_nodes
from jvtorch.runtime.tensors import list_tensors, map_tensors

INSTANT = 1e-6  # of the median follow-up
LEAST_AVERAGED, MOST_AVERAGED = 12, 48  # times that an average is taken over
AVERAGE_BLOCK = 20_000  # nodes
CELLS = 32  # in which to draw an event
BLOCK_SUBJECTS, KEPT_BLOCKS = 25_000, 4


class Timelines:
    """Of one group of causes that compete."""

    def __init__(
        self,
        encoding: CompositeEncoding,
        joint: CompositeParameters,
        cohort: CompositeCohort,
        causes: Sequence[int],
        most_shape: float = math.inf,
    ) -> None:
        self.encoding, self.joint, self.cohort, self.causes = encoding, joint, cohort, tuple(causes)
        self.seen = [cohort.outcomes[index].observations for index in causes]
        self.first, self.cuts = first_events(self.seen), encoding.cuts(cohort.tables)
        self.families = [cast(MovingHazard, joint.outcomes[index].family) for index in causes]
        self.shape = min(most_shape, *(each.shape for each in self.families))
        self.instant = INSTANT * self.families[0].horizon
        self._kept: dict[object, FollowUp[Timeline]] = {}

    def between(self, start: Tensor, end: Tensor, count: int) -> Timeline | None:
        """With about `count` nodes in each subject's span (subjects,), if any has one."""
        low, high = (each.where(self.first.known, 0).numpy() for each in (start, end))
        nodes = place_nodes(low, high, self.cuts, self.shape, count)
        return self._at(nodes, count) if len(nodes.owner) else None

    def moment(self, time: Tensor, count: int = 0) -> Timeline | None:
        """One node for each subject, unless its time (subjects,) is NaN."""
        owner = (self.first.known & time.isfinite()).nonzero()[:, 0].numpy()
        times = time.numpy()[owner]
        return self._at(Nodes(owner, times, np.ones(len(owner)), times, times), count) if len(owner) else None

    def at_entry(self) -> Timeline:
        """An instant after it."""
        found = self.moment(self.first.entry + self.instant)
        assert found is not None
        return found

    @cached_property
    def cells(self) -> Cells:
        """Of all of follow-up."""
        return Cells(self, self.first.entry, self.first.time)

    def follow_up(self, first: Observations, count: int) -> FollowUp[Timeline]:
        """For these `first_events`. The last one is kept, since a sampler asks for it again and again."""
        if (key := (count, torch.stack(first).numpy().tobytes())) not in self._kept:
            self._kept = {key: self._follow_up(first, count)}
        return self._kept[key]

    def _follow_up(self, first: Observations, count: int) -> FollowUp[Timeline]:
        last_free, is_seen = first.time - first.unseen, (first.value > 0) & (first.unseen == 0)
        spans = (first.entry, last_free), (last_free, first.time), (0 * first.entry, first.entry)
        end = self.moment(first.time.where(is_seen, torch.nan), count)
        return FollowUp(end, *(self.between(*span, count) for span in spans))

    def _at(self, nodes: Nodes, count: int) -> Timeline:
        fields = [torch.from_numpy(np.ascontiguousarray(each)) for each in nodes]
        courses = tuple(self._course(each, nodes.owner, nodes.time, count) for each in self.joint.layout.courses)
        covariates = tuple(self._covariates(index, nodes) for index in self.causes)
        strata = torch.stack([each.stratum.nan_to_num(0)[fields[0]] for each in self.seen], 1)
        known = torch.stack([each.known[fields[0]] for each in self.seen], 1)
        return Timeline._make([self.causes, *fields, courses, covariates, strata, known])

    def _covariates(self, index: int, nodes: Nodes) -> Tensor:
        part = self.encoding.outcomes[index]
        if not self.encoding.moving_covariates(part.model):
            return self.cohort.outcomes[index].covariates[nodes.owner]
        rows = self.encoding.covariates_at(part.model, self.cohort.tables, nodes.owner, nodes.time)
        return _where_complete(lambda each: torch.from_numpy(part.observed_columns(each)), rows)

    def _designs(self, index: int, rows: pd.DataFrame) -> VisitDesigns:
        return _where_complete(partial(self.encoding.markers[index].visit_designs, extend=True), rows)

    def _course(self, course: Course, owner: np.ndarray, time: np.ndarray, count: int) -> VisitDesigns:
        rows = self.encoding.predictors_at(course.marker, self.cohort.tables, owner, time)
        designs = self._designs(course.marker, rows)
        if course.function == "slope":
            fixed, random = self._slopes(course.marker, rows, designs, np.minimum(self.instant, time / 2))
        elif course.function == "average":
            blocks = np.array_split(np.arange(len(owner)), 1 + len(owner) // AVERAGE_BLOCK)
            count = min(MOST_AVERAGED, max(LEAST_AVERAGED, count))
            parts = [self._averages(course.marker, owner[each], time[each], count) for each in blocks]
            fixed, random = map(torch.cat, zip(*parts, strict=True))
        else:
            return designs
        return designs._replace(fixed=fixed, random=random)

    def _slopes(self, index: int, rows: pd.DataFrame, designs: VisitDesigns, step: np.ndarray) -> list[Tensor]:
        """The lesser of the differences on either side, so that a step in the trend has no slope."""
        rates, sides = self.encoding.rates | {self.encoding.model.time: 1.0}, []
        for signed in (step, -step):
            moved = rows.assign(**{name: rows[name] + rate * signed for name, rate in rates.items() if name in rows})
            pairs = zip(self._designs(index, moved)[:2], designs[:2], strict=True)
            sides.append([(there - here) / torch.from_numpy(signed)[:, None] for there, here in pairs])
        return [later.where(later.abs() < earlier.abs(), earlier) for later, earlier in zip(*sides, strict=True)]

    def _averages(self, index: int, owner: np.ndarray, time: np.ndarray, count: int) -> list[Tensor]:
        cuts, whose = rows_of(self.cuts[0], owner)
        inner = place_nodes(0 * time, time, (whose, self.cuts[1][cuts]), 2, count)
        rows = self.encoding.predictors_at(index, self.cohort.tables, owner[inner.owner], inner.time)
        weights, places = torch.from_numpy(inner.weight / time[inner.owner])[:, None], torch.from_numpy(inner.owner)
        return [
            each.new_zeros(len(time), each.shape[1]).index_add(0, places, each * weights)
            for each in self._designs(index, rows)[:2]
        ]

    def spans(self, count: int) -> FollowUp[Span]:
        """The cohort's own follow-up, in working units. The user's units take far more memory, so it goes by blocks."""
        size = len(self.first.time)
        blocks = [
            [
                each and (self._stretch(each), each.owner.int())
                for each in self._follow_up(_only(self.first, start), count)
            ]
            for start in range(0, size, BLOCK_SUBJECTS)
        ]
        return FollowUp._make(_joined([*filter(None, parts)], size) for parts in zip(*blocks, strict=True))

    def _stretch(self, timeline: Timeline) -> Stretch:
        joint, hazards = self.joint, []
        courses = tuple(
            _course_rows(joint.markers[course.marker], course.function == "sd", designs)
            for course, designs in zip(joint.layout.courses, timeline.courses, strict=True)
        )
        for index, family, own, stratum in zip(
            self.causes, self.families, timeline.covariates, timeline.strata.T, strict=True
        ):
            moves = self.encoding.moving_covariates(self.encoding.outcomes[index].model)
            covariates = joint.outcomes[index].standardise(own) if moves else None
            hazards.append(HazardRows(covariates, *family.rows(timeline.time, stratum)))
        return Stretch(courses, tuple(hazards), (timeline.weight / timeline.time).log().clamp(min=LOG_NOTHING / 4))


def _only[Tree](subjects: Tree, start: int) -> Tree:
    """Tensors (subjects,), zero outside the block that starts here."""

    def masked(each: Tensor) -> Tensor:
        found = torch.zeros_like(each)
        found[start : start + BLOCK_SUBJECTS] = each[start : start + BLOCK_SUBJECTS]
        return found

    return map_tensors(masked, subjects)


def _joined(blocks: list[tuple[Stretch, Tensor]], size: int) -> Span | None:
    """From each block's nodes and their owners."""
    if not blocks:
        return None
    joined = (torch.cat(parts) for parts in zip(*map(list_tensors, blocks), strict=True))
    rows, owner = map_tensors(lambda _: next(joined), blocks[0])
    counts = owner.bincount(minlength=size)
    return Span(rows, counts.cumsum(0) - counts, counts)


class Cells:
    """Each subject's span (subjects,), cut finely enough to draw an event in.

    They take about 25 kB a subject while they are made, so they come a block at a time, and only a few are kept.
    """

    def __init__(self, timelines: Timelines, start: Tensor, end: Tensor) -> None:
        self.timelines, self.start, self.end, self._kept = timelines, start, end, dict[int, Timeline | None]()

    def __bool__(self) -> bool:
        return bool((self.timelines.first.known & (self.start < self.end)).any())

    def __iter__(self) -> Iterator[Timeline]:
        for block, start in enumerate(range(0, len(self.start), BLOCK_SUBJECTS)):
            if block in self._kept:
                found = self._kept[block]
            else:
                found = self.timelines.between(*_only((self.start, self.end), start), CELLS)
            if block < KEPT_BLOCKS:
                self._kept[block] = found
            if found:
                yield found


def _where_complete[Arrays](function: Callable[[pd.DataFrame], Arrays], rows: pd.DataFrame) -> Arrays:
    """A row with a missing value belongs to a hazard that does not count, so it gets another's numbers, or ones."""
    is_complete = rows.notna().all(axis=1).to_numpy()
    if is_complete.all():
        return function(rows)
    places = torch.from_numpy(is_complete.cumsum() - 1).clamp(min=0)
    return map_tensors(
        lambda each: torch.cat([each, each.new_ones(1, each.shape[1])])[places], function(rows[is_complete])
    )


def _course_rows(joint: JointParameters, is_variance: bool, designs: VisitDesigns) -> CourseRows:
    if is_variance:
        (basis, origin), slopes = joint.marker.log_variance, joint.layout.variance_slopes
        fixed = designs.variance @ torch.column_stack([basis, origin])
        return CourseRows(fixed, designs.own_variance @ joint.effects.basis[slopes, slopes], None)
    basis, origin = joint.marker.mean
    between = designs.between @ joint.between.basis if joint.between else None
    own = designs.random @ joint.effects.coefficient_basis
    return CourseRows(designs.fixed @ torch.column_stack([-basis, origin]), own, between)
