"""Many fixed points for each subject, and more where they disagree: what the analyses work on."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.integrals.chunks import even_groups
from jvtorch.integrals.points.integrand import PointIntegrand, Sites
from jvtorch.integrals.points.lattice import lattice
from jvtorch.integrals.points.markers import Effects
from jvtorch.integrals.points.model import PointCoefficients, PointsKind
from jvtorch.integrals.points.sites import learn_sites
from jvtorch.integrals.points.subjects import Padded, PointSubjects
from jvtorch.runtime.tensors import map_tensors

CALL_ENTRIES, MOST_ENTRIES = 200_000, 2_000_000  # draws times points times rows: the aim, and the most
KEPT_POINTS = 2_000_000  # draws times points times subjects
COUNTS = (32, 128, 512, 2048)  # a subject gets the first at which its estimate passes the check
CHECKS = 4  # independent estimates
LEAST_ANCHORED, ANCHORED_SHARE = 64, 16  # points at each draw, where an anchor has all: at least, and one in so many


class Weighed(NamedTuple):
    """Some subjects' points, at some draws of the population."""

    integrand: PointIntegrand
    effects: Effects
    log_weights: Tensor  # (draws, points, subjects): with the markers' likelihood, less its constant

    @classmethod
    def of(cls, integrand: PointIntegrand, sites: Sites, count: int, shifts: Tensor) -> Weighed:
        """For shifts (d, draws or 1, subjects)."""
        points = lattice(count, len(sites.pull)).to(integrand.dtype)
        effects, log_weights = integrand.place(sites, points, shifts.to(integrand.dtype))
        *effects, log_weights = torch.broadcast_tensors(*effects, log_weights + integrand.log_marker(effects))
        return cls(integrand, effects, log_weights)

    def of_kind(self, kind: PointsKind) -> Weighed:
        """The marker's points, ready for an outcome."""
        integrand = copy.copy(self.integrand)
        integrand.kind = kind
        return self._replace(integrand=integrand)

    def log_likelihood(self) -> Tensor:
        """(draws, subjects), of the markers with all that the kind knows of the outcomes."""
        varying, constant = self.integrand.log_outcome(self.effects)
        total = (self.log_weights + varying).logsumexp(1).double() - math.log(self.log_weights.shape[1])
        return total + constant + self.integrand.log_constant()

    def draw(self, levels: Tensor) -> Effects:
        """Effects (draws, count, subjects), chosen by weight at uniform levels (draws, count, subjects or 1)."""
        cumulative = (self.log_weights + self.integrand.log_outcome(self.effects)[0]).softmax(1).cumsum(1)
        levels = levels.to(cumulative).expand(-1, -1, cumulative.shape[2])
        chosen = torch.searchsorted(cumulative.mT.contiguous(), levels.mT.contiguous()).mT
        return [each.gather(1, chosen.clamp(max=cumulative.shape[1] - 1)) for each in self.effects]


class Piece(NamedTuple):
    """Some subjects who need the same number of points, with their sites for one kind of integrand."""

    subjects: PointSubjects
    padded: Padded
    kind: PointsKind
    sites: Sites
    points: int

    def weigh(self, coefficients: PointCoefficients, salts: Tensor, count: int) -> Iterator[Weighed]:
        """A few draws at a time. `salts` (draws or 1,) choose the points."""
        salts, most = salts.expand(len(coefficients.factor)), CALL_ENTRIES // (count * self.padded.entries)
        for own, chosen in even_groups((coefficients, salts), most):
            shifts = self.subjects.shifts(self.kind.size, chosen[:1] if salts.stride(0) == 0 else chosen)
            yield Weighed.of(PointIntegrand(self.kind, own, self.padded), self.sites, count, shifts)

    def anchored(self, coefficients: PointCoefficients, centre: PointCoefficients) -> Iterator[Weighed]:
        """All the points at the centre, then a few at the centre, then the same few at the draws.

        Those few err by nearly the same at every draw, so the first two take the error out: see `corrected`.
        """
        few, salt = (
            max(min(self.points, LEAST_ANCHORED), self.points // ANCHORED_SHARE),
            torch.zeros(1, dtype=torch.long),
        )
        for own, count in ((centre, self.points), (centre, few), (coefficients, few)):
            yield from self.weigh(own, salt, count)

    def log_selection(self, coefficients: PointCoefficients, centre: PointCoefficients) -> Tensor | float:
        """See `PointIntegrand`. It is anchored in the same way."""
        if (entry := self.kind.entry) is None:
            return 0.0
        few = self.kind._replace(entry=lattice(LEAST_ANCHORED, self.kind.size).to(entry))
        groups = even_groups(coefficients, CALL_ENTRIES // (LEAST_ANCHORED * self.padded.entries))
        pairs = (self.kind, centre), *((few, each) for each in (centre, *groups))
        return corrected([torch.as_tensor(PointIntegrand(*pair, self.padded).log_selection()) for pair in pairs])


def corrected(values: Sequence[Tensor]) -> Tensor:
    """From values (draws, ...) at each of `Piece.anchored`."""
    return torch.cat(list(values[2:])) + (values[0] - values[1])


def pieces(
    subjects: PointSubjects,
    kinds: Sequence[PointsKind],
    centre: PointCoefficients,
    dtype: torch.dtype,
    tolerance: float,
    least: int,
    draws: int,
) -> Iterator[tuple[Tensor, list[Piece]]]:
    """The places of some subjects, and a piece of them for each kind. `tolerance` is for the SD of a log estimate."""
    sites, waiting = (
        [learn_sites(kind, centre, subjects, dtype, None) for kind in kinds],
        torch.arange(len(subjects.keys)),
    )
    repeated = map_tensors(lambda each: each.expand(CHECKS, *each.shape[1:]), centre)

    def split(index: Tensor, count: int, most: int) -> Iterator[tuple[Tensor, list[Piece]]]:
        most = min(most, MOST_ENTRIES // (count * max(1, int(subjects.visits.max()))))
        for some in filter(len, index.split(max(1, most))):
            padded = (few := subjects.select(some)).ready(kinds[0].size, dtype)
            yield (
                some,
                [Piece(few, padded, kind, own.select(some), count) for kind, own in zip(kinds, sites, strict=True)],
            )

    def fails(piece: Piece) -> Tensor:
        estimates = [each.log_likelihood() for each in piece.weigh(repeated, -1 - torch.arange(CHECKS), piece.points)]
        return torch.cat(estimates).std(0) > tolerance

    for count in (each for each in COUNTS if each >= least):
        is_left = torch.zeros(len(subjects.keys), dtype=torch.bool)
        for some, parts in split(waiting, count, len(waiting)) if count < COUNTS[-1] else ():
            is_left[some] = torch.stack(list(map(fails, parts))).any(0)
        yield from split(waiting[~is_left[waiting]], count, KEPT_POINTS // (draws * max(LEAST_ANCHORED, count // 8)))
        waiting = waiting[is_left[waiting]]
