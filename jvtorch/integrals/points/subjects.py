"""What the points need of each subject, in working units: long rows, and the same padded for a chunk."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import Traits
from jvtorch.integrals.points.lattice import scramble, uniforms
from jvtorch.markers.series import PaddedRows, Rows, kept_rows
from jvtorch.outcomes.survival.causes import FollowUp
from jvtorch.runtime.tensors import map_tensors, to_device

RIDGE = 0.03  # of a subject's own least squares, whose terms have a mean square of one
PADDING_SHARE = 0.1  # of a chunk's greatest size: so much padding is worth another call
LOG_NOTHING = -1e4


class VisitTerms(NamedTuple):
    """What `Rows` lack: long (visits, ...), or padded (..., longest, subjects). See `VisitDesigns` and `Reading`."""

    own_variance: Tensor | None = None
    between: Tensor | None = None
    side: Tensor | None = None
    bend: Tensor | None = None
    extent: Tensor | None = None


class PaddedMarker(NamedTuple):
    """See `MarkerSubjects`. The rows' mask says how many visits each stands for."""

    rows: PaddedRows
    terms: VisitTerms
    visits: Tensor
    floor: Tensor
    traits: Traits
    projection: Tensor  # (q, longest, subjects): gives a subject's least-squares coefficients
    variance_projection: Tensor | None  # (1 + r, longest, subjects): the same for the log variance


class MarkerSubjects(NamedTuple):
    """One marker. A plain normal one may have a few rows that stand for all of a subject's visits."""

    rows: Rows
    terms: VisitTerms
    visits: Tensor  # (subjects,)
    floor: Tensor  # (subjects,): the least variance believed
    traits: Traits

    def select(self, index: Tensor | slice) -> MarkerSubjects:
        """Some of the subjects."""
        own = self.visits[index], self.floor[index], self.traits.select(index)
        return MarkerSubjects(self.rows.select(index), self.terms, *own)

    def compact(self) -> MarkerSubjects:
        """Without the rows of subjects that were not selected."""
        kept = kept_rows(self.rows.starts, self.rows.counts)[0]
        return self._replace(rows=self.rows.compact(), terms=map_tensors(lambda each: each[kept], self.terms))

    def padded(self) -> PaddedMarker:
        """To the longest."""
        rows, terms = self.rows.padded(), map_tensors(self.rows.gather, self.terms)
        rows = rows._replace(mask=rows.mask * self.visits / self.rows.counts.clamp(min=1))
        of_variance = torch.cat([rows.mask[None], *([] if terms.own_variance is None else [terms.own_variance])])
        projections = _projection(rows.random), None if rows.variance is None else _projection(of_variance)
        return PaddedMarker(rows, terms, self.visits, self.floor, self.traits, *projections)


def _projection(design: Tensor) -> Tensor:
    rows = design.permute(2, 0, 1)
    return torch.linalg.solve(rows @ rows.mT + RIDGE * torch.eye(len(design)), rows).permute(1, 2, 0).contiguous()


class OutcomeSubjects(NamedTuple):
    """One outcome."""

    observed: Tensor  # (rows, subjects): see `Family.observe`; harmless where unknown
    known: Tensor  # (subjects,): 1 or 0
    covariates: Tensor  # (k, subjects): see `OutcomeParameters.standardise`


class CourseRows(NamedTuple):
    """A `Course` at some times, in the user's units: long (nodes, ...), or padded (..., longest, subjects)."""

    fixed: Tensor  # `reached` turns it into the population's; for a log variance, so do its coefficients and a 1
    own: Tensor  # the weights of the subject's coefficients, or of its slopes in the log variance
    between: Tensor | None


class HazardRows(NamedTuple):
    """One cause, at the same times. See `MovingHazard.rows`."""

    covariates: Tensor | None  # None if they do not change
    integrals: Tensor
    splines: Tensor


class Stretch(NamedTuple):
    """The nodes of one part of follow-up."""

    courses: tuple[CourseRows, ...]
    hazards: tuple[HazardRows, ...]
    log_weight: Tensor  # in log time


class Span(NamedTuple):
    """A long `Stretch`."""

    rows: Stretch
    starts: Tensor  # (subjects,)
    counts: Tensor  # (subjects,)

    def select(self, index: Tensor | slice) -> Span:
        """Some of the subjects."""
        return Span(self.rows, self.starts[index], self.counts[index])

    def compact(self) -> Span:
        """Without the other rows, but for one to pad with."""
        kept, starts = kept_rows(self.starts, self.counts)
        kept = torch.nn.functional.pad(kept, (0, 1))
        return Span(map_tensors(lambda each: each[kept], self.rows), starts, self.counts)

    def padded(self) -> Stretch:
        """With real rows of no weight, since a hazard's terms need not be finite at zero."""
        slots = torch.arange(max(1, int(self.counts.max())))[:, None]
        places = (self.starts + slots.minimum(self.counts - 1)).clamp(0, len(self.rows.log_weight) - 1)
        rows = map_tensors(lambda each: each.movedim(0, -1)[..., places].contiguous(), self.rows)
        return rows._replace(log_weight=rows.log_weight.where(slots < self.counts, LOG_NOTHING))


class Padded(NamedTuple):
    """A chunk of subjects, as `PointIntegrand` takes them."""

    markers: tuple[PaddedMarker, ...]
    outcomes: tuple[OutcomeSubjects, ...]
    follow_ups: tuple[FollowUp[Stretch], ...]
    traits: Traits  # those that shift the effects' means
    shifts: Tensor  # (d, 1, subjects): of the lattice, fixed by the subject's own data

    @property
    def entries(self) -> int:
        """How many visits and nodes each point is evaluated at."""
        nodes = (part.log_weight for each in self.follow_ups for part in each if part)
        return sum(each.numel() for each in (*(marker.rows.mask for marker in self.markers), *nodes))


class PointSubjects(NamedTuple):
    """A cohort, or some of it."""

    markers: tuple[MarkerSubjects, ...]
    outcomes: tuple[OutcomeSubjects, ...]
    follow_ups: tuple[FollowUp[Span], ...]
    traits: Traits
    keys: Tensor  # (subjects,): a hash of the markers, which fixes the points of analyses
    numbers: Tensor  # (subjects,): places in the whole cohort

    @property
    def visits(self) -> Tensor:
        """Each subject's rows and nodes, (subjects,)."""
        nodes = (part.counts for each in self.follow_ups for part in each if part)
        return torch.stack([*(each.rows.counts for each in self.markers), *nodes]).sum(0)

    def select(self, index: Tensor | slice) -> PointSubjects:
        """Some of the subjects."""
        return PointSubjects(
            tuple(each.select(index) for each in self.markers),
            map_tensors(lambda each: each[..., index].contiguous(), self.outcomes),
            tuple(FollowUp._make(part and part.select(index) for part in each) for each in self.follow_ups),
            self.traits.select(index),
            self.keys[index],
            self.numbers[index],
        )

    def compact(self) -> PointSubjects:
        """Without the rows of subjects that were not selected."""
        follow_ups = tuple(FollowUp._make(part and part.compact() for part in each) for each in self.follow_ups)
        return self._replace(markers=tuple(each.compact() for each in self.markers), follow_ups=follow_ups)

    def shifts(self, dimensions: int, salts: Tensor) -> Tensor:
        """Independent shifts (dimensions, salts, subjects) that depend on no other subject."""
        return uniforms(self.keys + scramble(salts)[:, None], dimensions)

    def ready(
        self, dimensions: int, dtype: torch.dtype = torch.float64, device: torch.device | None = None, salt: int = 0
    ) -> Padded:
        """For so many effects that vary."""
        padded = Padded(
            tuple(each.padded() for each in self.markers),
            self.outcomes,
            tuple(FollowUp._make(part and part.padded() for part in each) for each in self.follow_ups),
            self.traits,
            self.shifts(dimensions, torch.tensor([salt])),
        )
        return to_device(map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, padded), device)

    def chunks(self, entries: int) -> Iterator[Tensor]:
        """Subjects of like length, with up to so many padded visits."""
        counts, order = self.visits.clamp(min=1).sort(stable=True)
        start = 0
        while start < len(order):
            lengths = counts[start : start + entries].numpy()
            padded = lengths * np.arange(1, len(lengths) + 1)
            size = max(1, int(((padded <= entries) & (padded - lengths.cumsum() <= PADDING_SHARE * entries)).sum()))
            yield order[start : start + size]
            start += size
