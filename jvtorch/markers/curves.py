"""A learned rising curve from the marker as recorded to the scale on which it is modelled."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from jvtorch.parameters.blocks import FieldBlock, Population
from jvtorch.runtime.tensors import filled


class Reading(NamedTuple):
    """Recorded values on the modelled scale, where each is `plain` + `bend` @ (slopes - 1)."""

    plain: Tensor  # (...)
    side: Tensor | None  # (...): see `MarkerDistribution.log_visits`
    bend: Tensor | None = None  # (..., pieces)
    extent: Tensor | None = None  # (..., pieces): times the slopes, the curve's slope or half of a rating's width


@dataclass(frozen=True)
class RisingCurve(FieldBlock):
    """The curve's slope is a positive sum of pieces. Each free number is the log ratio of two neighbours' weights.

    Two of the knots stay where they are. That fixes location and scale, and keeps results near the marker's units.
    """

    knots: tuple[float, ...]
    anchors: tuple[int, int]

    field = "curve"
    has_intervals: ClassVar[bool] = False  # whether a value stands for an interval, not a point

    def integrals(self, values: Tensor) -> Tensor:
        """Of each piece from the first knot to values (...), as (..., pieces). They add up to that distance."""
        raise NotImplementedError

    def read(self, marker: Tensor, side: Tensor | None, step: float) -> Reading:
        """A marker (...) with its censoring, rounded to this step."""
        raise NotImplementedError

    def record(self, modelled: Tensor, slopes: Tensor) -> Tensor:
        """What would be recorded of values (chains, ...) on the modelled scale, for slopes (chains, pieces)."""
        raise NotImplementedError

    @cached_property
    def _at_anchors(self) -> Tensor:
        return self.integrals(torch.tensor([self.knots[each] for each in self.anchors], dtype=torch.float64))

    @cached_property
    def _spans(self) -> list[float]:
        return self._at_anchors.diff(dim=0)[0].tolist()

    def bend(self, values: Tensor) -> Tensor:
        """`integrals` from the first anchor."""
        return self.integrals(values) - self._at_anchors[0]

    def slopes(self, population: Population) -> Tensor:
        """The pieces' weights (chains, pieces)."""
        assert population.curve is not None
        return self.slopes_at(population.curve)

    def slopes_at(self, free: Tensor) -> Tensor:
        """The same, from the free numbers."""
        weights, spans = pad(free.cumsum(1), (1, 0)).exp(), filled(self._spans, free)
        return weights * (spans.sum() / (weights @ spans))[:, None]

    def at(self, values: Tensor, slopes: Tensor) -> Tensor:
        """The curve at values (count,), as (chains, count)."""
        return values + (slopes - 1) @ self.bend(values).T

    def as_recorded(self, modelled: Tensor, slopes: Tensor) -> Tensor:
        """A fitted curve on the marker's own scale. Unlike `record`, it does not round to a rating."""
        return self.record(modelled, slopes)
