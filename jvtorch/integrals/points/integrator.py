"""The `Integrator` of any marker: many fixed points for each subject, and more where they disagree."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.traits import AnyTraits, MarkerTraits
from jvtorch.integrals.base import Index, Quadrature, Table
from jvtorch.integrals.points.forecasts import forecasts
from jvtorch.integrals.points.integrand import PointIntegrand
from jvtorch.integrals.points.markers import Effects
from jvtorch.integrals.points.model import PointCoefficients, PointsKind, PointsModel
from jvtorch.integrals.points.subjects import PointSubjects
from jvtorch.integrals.points.weighed import Piece, Weighed, corrected, pieces
from jvtorch.joint.composite import CompositeParameters, Joint
from jvtorch.parameters.algebra import total
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.threads import in_threads

GROUP_VISITS = 4096
FEW_EFFECTS = 3  # with more, the same points are less exact
TOLERANCE, DRAWING_TOLERANCE = 0.01, 0.05  # see `pieces`
LEAST_POINTS = 128  # of a likelihood or a forecast

type Both = tuple[PointCoefficients, PointCoefficients]


class PointsIntegrator(NamedTuple):
    """See `Integrator`."""

    model: PointsModel
    subjects: PointSubjects
    floored: tuple[int, ...]
    rule: Quadrature = Quadrature(False, 8, 64, True)

    @property
    def joint(self) -> Joint:
        """See `Integrator`."""
        return self.model.joint

    @property
    def traits(self) -> AnyTraits:
        """See `Integrator`."""
        shared = self.subjects.traits
        own = tuple(
            each.traits._replace(scores=shared.scores, doubt=shared.doubt, doubts=shared.doubts)
            for each in self.subjects.markers
        )
        return MarkerTraits(own) if isinstance(self.joint, CompositeParameters) else own[0]

    def select(self, index: Index) -> PointsIntegrator:
        """See `Integrator`."""
        subjects = self.subjects.select(index)
        return self._replace(subjects=subjects._replace(numbers=torch.arange(len(subjects.keys))))

    def _kind(self, dtype: torch.dtype) -> PointsKind:
        return self.model.kind(2 * self.rule.fineness, dtype)

    @torch.no_grad()
    def _map(
        self,
        function: Callable[..., Table],
        population: Population,
        kinds: Sequence[PointsKind],
        dtype: torch.dtype,
        is_drawing: bool = False,
    ) -> np.ndarray:
        """Of some subjects' places, the coefficients at the draws and at their centre, and a `Piece` of each kind."""
        coefficients = self.model.coefficients(population), self.model.coefficients(population.average())
        tolerance = (DRAWING_TOLERANCE if is_drawing else TOLERANCE) * max(1, kinds[0].size / FEW_EFFECTS) ** 0.5
        settings = kinds, coefficients[1], dtype, tolerance, 0 if is_drawing else LEAST_POINTS, len(population.mean)

        @torch.no_grad()
        def visit(group: Tensor) -> list[tuple[Tensor, np.ndarray]]:
            found = pieces(self.subjects.select(group), *settings)
            return [(group[some], np.asarray(function(group[some], coefficients, *parts))) for some, parts in found]

        table = None
        for parts in in_threads(visit, self.subjects.chunks(GROUP_VISITS)):
            for index, rows in parts:
                table = np.empty((len(self.subjects.keys), *rows.shape[1:]), rows.dtype) if table is None else table
                table[index.numpy()] = rows
        return table

    def _deviations(self, weighed: Weighed, effects: Effects) -> Tensor:
        """All the effects less their population mean, in the user's units: (draws, count, subjects, effects)."""
        found = []
        for marker, part in zip(self.joint.markers, weighed.integrand.markers, strict=True):
            rows = torch.broadcast_tensors(*part.own(effects), *effects[:1], part.subjects.visits)[: marker.layout.size]
            found.append(torch.stack(rows, -1).double() @ marker.effects.basis.T)
        return torch.cat(found, -1)

    def _centre(self, population: Population) -> Tensor:
        parts = zip(self.joint.markers, self.joint.marker_populations(population), strict=True)
        return torch.cat([marker.centre(own) for marker, own in parts], 1)[:, None, None]

    def map_effects(
        self, function: Callable[[Index, Tensor], Table], population: Population, count: int, with_outcome: bool
    ) -> np.ndarray:
        """See `Integrator`. Each draw has points of its own, so that their errors average out."""
        draws, centre = torch.arange(len(population.mean)), self._centre(population)
        levels = ((torch.arange(count) + (0.5 + 0.6180339887 * draws[:, None]) % 1) / count)[..., None]

        def visit(chunk: Tensor, coefficients: Both, piece: Piece) -> Table:
            found, left = [], levels
            for each in piece.weigh(coefficients[0], draws, piece.points):
                own, left = left.tensor_split([len(each.log_weights)])
                found.append(self._deviations(each, each.draw(own)))
            return function(chunk, (centre + torch.cat(found)).expand(-1, count, -1, -1))

        kind = self._kind(dtype := self.rule.dtype if with_outcome else torch.float64)
        return self._map(visit, population, [kind if with_outcome else kind.without_outcome()], dtype, True)

    def map_forecasts(self, function: Callable[..., Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        families, kind = [each.family for each in self.joint.outcomes], self._kind(torch.float64)

        def visit(chunk: Tensor, coefficients: Both, piece: Piece) -> Table:
            return function(chunk, *forecasts(families, kind, piece.anchored(*coefficients)))

        known = kind._replace(until_entry=True) if kind.competing else kind.without_outcome()
        return self._map(visit, population, [known], torch.float64)

    def map_likelihoods(self, function: Callable[[Tensor, Tensor], Table], population: Population) -> np.ndarray:
        """See `Integrator`."""
        kind = self._kind(self.rule.dtype)
        alone = kind.without_outcome() if kind.entry is None else kind._replace(until_entry=True)

        def visit(chunk: Tensor, coefficients: Both, *parts: Piece) -> Table:
            values = [corrected([each.log_likelihood() for each in part.anchored(*coefficients)]) for part in parts]
            selection = parts[0].log_selection(*coefficients)
            return function((values[0] - selection).T, (values[-1] - selection).T)

        return self._map(visit, population, [kind, alone][: 1 + bool(kind.outcomes)], self.rule.dtype)

    def draw_effects(self, population: Population, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """See `Integrator`."""
        seed, dtype = int(random.integers(2**62)), self.rule.dtype
        salts = torch.from_numpy(random.integers(2**62, size=len(population.mean)))

        def visit(chunk: Tensor, coefficients: Both, piece: Piece) -> Table:
            own, found = np.random.default_rng([seed, int(chunk[0])]), []
            for each in piece.weigh(coefficients[0], salts, piece.points):
                effects = each.draw(torch.from_numpy(own.random((len(each.log_weights), 1, len(chunk)))))
                tails = [
                    marker.chi_square_tail(marker.own(effects), own)[..., None] for marker in each.integrand.markers
                ]
                found.append(torch.cat([self._deviations(each, effects), *tails], 3))
            return torch.cat(found)[:, 0].transpose(0, 1)

        # Subjects with the same marker must not share their points here.
        unlike = self._replace(subjects=self.subjects._replace(keys=self.subjects.keys + self.subjects.numbers))
        table = torch.from_numpy(unlike._map(visit, population, [self._kind(dtype)], dtype, True)).transpose(0, 1)
        deviations, tails = table.tensor_split([-len(self.joint.markers)], 2)
        return self._centre(population)[:, 0] + deviations, tails

    def corrections(self, population: Population, effects: Tensor) -> dict[str, Tensor]:
        """`floor` raises a variance that lies below it, and `entry` divides by the chance of reaching that."""
        joint, kind, floor = self.joint, self.model.kind(8 * self.rule.fineness, torch.float64), []
        integrand = PointIntegrand(kind, self.model.coefficients(population), self.subjects.ready(kind.size))
        parts = joint.markers, joint.marker_populations(population), joint.split_effects(effects), integrand.markers
        for marker, own, values, part in zip(*parts, strict=True):
            working = (values - marker.centre(own)) @ torch.linalg.pinv(marker.effects.basis, rtol=0).T
            rows = list(working.reshape(1, -1, *working.shape[-2:]).unbind(-1))
            floor.append(part.log_marker(rows) - part.log_marker(rows, 0 * part.subjects.floor))
        factors = {"floor": total(floor).sum(-1).view(effects.shape[:-2])}
        return factors | ({} if kind.entry is None else {"entry": -torch.as_tensor(integrand.log_selection()).sum()})
