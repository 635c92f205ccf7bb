"""A smooth transform of the marker, learned with the rest of the model."""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import Self, override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from jvtorch.errors import InputError
from jvtorch.markers.curves import Reading, RisingCurve
from jvtorch.parameters.blocks import POSITIVE, Labels, Parameter
from jvtorch.values.columns import label
from jvtorch.values.disclosure import round_quantiles

KNOT_SCORES = {0: (2.0, 5), 1000: (2.5, 7), 10_000: (3.0, 9)}  # by the least number of visits: the outermost, how many
LEAST_STEPS = 2.5  # of rounding, between knots
DEFAULT_PRIOR = "its log is normal(0, 1)"


class SplineTransform(RisingCurve):
    """A quadratic spline: its slope runs straight from knot to knot, and is constant beyond them."""

    @classmethod
    def on(cls, knots: Collection[float]) -> Self:
        """Anchored at the knots on either side of the middle one."""
        if len(knots := sorted(set(knots))) < 3:
            raise InputError(
                "transform='spline' needs a marker with a spread of values. For a short rating scale, use "
                "distribution='ordinal'."
            )
        return cls(tuple(knots), (len(knots) // 2 - 1, len(knots) // 2 + 1))

    @classmethod
    def learn(cls, marker: Tensor, owner: np.ndarray, step: float) -> Self:
        """Knots at the quantiles of evenly spaced normal scores, which are evenly spaced once the marker is normal.

        Takes the uncensored values, and their rounding step.
        """
        outermost, count = KNOT_SCORES[max(least for least in KNOT_SCORES if least <= len(marker))]
        shares = torch.special.ndtr(torch.linspace(-outermost, outermost, count)).tolist()
        # Each is rounded beside its neighbours alone, so that a long tail does not merge the rest.
        knots = [round_quantiles(marker.numpy(), shares[index : index + 2], owner)[0] for index in range(count - 1)]
        knots.append(round_quantiles(marker.numpy(), shares[-2:], owner)[1])
        # Knots at neighbouring values would let the curve turn each of them into a spike.
        apart = knots[:1]
        for knot in knots[1:-1]:
            if min(knot - apart[-1], knots[-1] - knot) > LEAST_STEPS * step:
                apart.append(knot)
        return cls.on([float(f"{knot:.12g}") for knot in (*apart, knots[-1])])

    @classmethod
    def named(cls, names: Collection[str]) -> Self:
        """From the names of its parameters."""
        pairs = [
            match.groups() for name in names if (match := re.fullmatch(r"transform\[([-+.e\d]+)\|([-+.e\d]+)\]", name))
        ]
        if len(pairs) < 2:
            raise InputError("Simulating needs values such as transform[1|2] and transform[2|4], which name the knots.")
        return cls.on([float(knot) for pair in pairs for knot in pair])

    @property
    @override
    def size(self) -> int:
        return len(self.knots) - 1

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        """The slope at the second knot over that at the first."""
        return [Parameter(f"transform[{low}|{high}]", POSITIVE) for low, high in pairwise(map(label, self.knots))]

    @override
    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return free.exp(), free

    @override
    def to_free(self, values: Tensor) -> Tensor:
        return values.log()

    def _shares(self, values: Tensor) -> Tensor:
        """How much of each gap between knots lies below the values."""
        knots = values.new_tensor(self.knots)
        return ((values[..., None] - knots[:-1]) / knots.diff()).clamp(0, 1)

    @override
    def integrals(self, values: Tensor) -> Tensor:
        knots, shares = values.new_tensor(self.knots), self._shares(values)
        rising = shares.square() / 2 * knots.diff()
        below, above = (values - knots[0]).clamp(max=0)[..., None], (values - knots[-1]).relu()[..., None]
        return torch.cat([below, rising], -1) + torch.cat([shares * knots.diff() - rising, above], -1)

    @override
    def read(self, marker: Tensor, side: Tensor | None, step: float) -> Reading:
        """The slope is averaged over a rounding step, or it could peak at each tied value for nothing."""
        step = max(step, 1e-6 * min(np.diff(self.knots)))
        extent = (self.integrals(marker + step / 2) - self.integrals(marker - step / 2)) / step
        return Reading(marker, side, self.bend(marker), extent)

    @override
    def record(self, modelled: Tensor, slopes: Tensor) -> Tensor:
        knots, flat = modelled.new_tensor(self.knots), modelled.flatten(1).contiguous()
        heights = self.at(knots, slopes)
        passed = torch.searchsorted(heights, flat)
        start, curvature = (passed - 1).relu(), pad(slopes.diff() / knots.diff(), (1, 1)).gather(1, passed)
        rise, slope = flat - heights.gather(1, start), slopes.gather(1, start)
        return (knots[start] + 2 * rise / (slope + (slope.square() + 2 * curvature * rise).relu().sqrt())).view_as(
            modelled
        )
