"""A short rating scale: a normal marker that is seen only as the interval between two cutpoints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, override

import numpy as np
import torch
from torch import Tensor

from jvtorch.errors import InputError
from jvtorch.markers.curves import Reading, RisingCurve
from jvtorch.parameters.blocks import INCREASING, Labels, Parameter
from jvtorch.values.columns import label

MOST_RATINGS = 31
ANCHOR_SHARES = (0.15, 0.85)  # of the visits below the two cutpoints that are fixed
DEFAULT_PRIOR = "the log ratio of each gap to the last is normal(0, 1)"


@dataclass(frozen=True)
class RatingScale(RisingCurve):
    """The knots lie halfway between the ratings, and the curve moves them to the cutpoints. A piece is a gap."""

    ratings: tuple[float, ...]

    has_intervals = True

    @classmethod
    def learn(cls, marker: Tensor, name: str) -> Self:
        """Anchored where ratings are common, so that a rare extreme does not leave the whole scale in doubt."""
        ratings, counts = np.unique(marker.numpy(), return_counts=True)
        if not 3 <= len(ratings) <= MOST_RATINGS:
            advice = (
                "Two cannot show a variance." if len(ratings) < 3 else "For a long scale, use `limits` or `transform`."
            )
            raise InputError(
                f"distribution='ordinal' takes 3 to {MOST_RATINGS} ratings, and {name} has {len(ratings):,}. {advice}"
            )
        below = counts.cumsum()[:-1] / counts.sum()
        low = int(np.abs(below[:-1] - ANCHOR_SHARES[0]).argmin())
        high = low + 1 + int(np.abs(below[low + 1 :] - ANCHOR_SHARES[1]).argmin())
        return cls(tuple(((ratings[1:] + ratings[:-1]) / 2).tolist()), (low, high), tuple(ratings.tolist()))

    @classmethod
    def named(cls, values: Mapping[str, float], seen: Tensor) -> Self:
        """With its knots at the cutpoints that `values` name, between their ratings and those `seen`."""
        pairs = [
            match.groups()
            for name in values
            if (match := re.fullmatch(r"marker_cutpoint\[([-.\d]+)\|([-.\d]+)\]", name))
        ]
        ratings = sorted(
            {float(each) for pair in pairs for each in pair} | set(seen[seen.isfinite()].unique().tolist())
        )
        if len(ratings) < 3:
            raise InputError("Simulating needs values such as marker_cutpoint[1|2], which name three ratings or more.")
        knots = [values.get(_name(low, high), (low + high) / 2) for low, high in pairwise(ratings)]
        if (np.diff(knots) <= 0).any():
            raise InputError("The values of marker_cutpoint must increase.")
        return cls(tuple(knots), (0, len(knots) - 1), tuple(ratings))

    @property
    def cutpoints(self) -> dict[str, float]:
        """The name of every cutpoint, fixed or not, with its knot."""
        return {_name(*pair): knot for pair, knot in zip(pairwise(self.ratings), self.knots, strict=True)}

    @property
    def _free(self) -> list[int]:
        return [place for place in range(len(self.knots)) if place not in self.anchors]

    @property
    @override
    def size(self) -> int:
        return len(self._free)

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        return [Parameter([*self.cutpoints][place], INCREASING) for place in self._free]

    @override
    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """No prior of the user's needs the slopes."""
        knots = torch.tensor(self.knots, dtype=torch.float64)[self._free]
        return self.at(knots, self.slopes_at(free.cpu())).to(free.device), free

    @override
    def to_free(self, values: Tensor) -> Tensor:
        knots = values.new_tensor(self.knots)
        cutpoints = knots.repeat(len(values), 1).index_copy(1, torch.tensor(self._free, dtype=torch.long), values)
        return (cutpoints.diff() / knots.diff()).log().diff()

    @override
    def integrals(self, values: Tensor) -> Tensor:
        knots = values.new_tensor(self.knots)
        return (values[..., None] - knots[:-1]).relu().minimum(knots.diff())

    @override
    def read(self, marker: Tensor, side: Tensor | None, step: float) -> Reading:
        """A value that the first data lacked counts as the nearest rating."""
        knots, ratings = marker.new_tensor(self.knots), marker.new_tensor(self.ratings)
        place = torch.searchsorted((ratings[1:] + ratings[:-1]) / 2, marker.contiguous())
        low, high = knots[(place - 1).relu()], knots[place.clamp(max=len(knots) - 1)]
        side, middle = (place == len(knots)).double() - (place == 0).double(), (low + high) / 2
        return Reading(middle, side, self.bend(middle), self.integrals(high) - self.integrals(middle))

    @override
    def record(self, modelled: Tensor, slopes: Tensor) -> Tensor:
        place = torch.searchsorted(self.at(modelled.new_tensor(self.knots), slopes), modelled.flatten(1).contiguous())
        return modelled.new_tensor(self.ratings)[place].view_as(modelled)

    @override
    def as_recorded(self, modelled: Tensor, slopes: Tensor) -> Tensor:
        """Straight from cutpoint to cutpoint, and within the ratings."""
        ratings, cutpoints = np.array(self.ratings), self.at(modelled.new_tensor(self.knots), slopes)[0].numpy()
        middles = (ratings[1:] + ratings[:-1]) / 2
        reach = [cutpoints[0] - (middles[0] - ratings[0]), *cutpoints, cutpoints[-1] + (ratings[-1] - middles[-1])]
        return torch.from_numpy(np.interp(modelled.numpy(), reach, [ratings[0], *middles, ratings[-1]]))


def _name(low: float, high: float) -> str:
    return f"marker_cutpoint[{label(low)}|{label(high)}]"
