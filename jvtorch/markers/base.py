"""What every distribution of the marker's residuals provides."""

from dataclasses import dataclass
from typing import ClassVar, override

import torch
from torch import Tensor

from jvtorch.parameters.blocks import FieldBlock, Population
from jvtorch.parameters.normal_tail import log_normal_cdf


@dataclass(frozen=True)
class MarkerDistribution(FieldBlock):
    """A symmetric distribution of a "score", which is a residual over its scale. It may have parameters of its own.

    `own` is a row of `constants` for each, shaped to broadcast against the scores.
    """

    field = "noise"
    equation: ClassVar[str]  # with a {} for the mean and one for the variance
    default_priors: ClassVar[dict[str, str]] = {}

    @property
    @override
    def size(self) -> int:
        return 0

    def constants(self, population: Population) -> Tensor:
        """(chains, k), in float64. The first is the log of the density at zero."""
        raise NotImplementedError

    @staticmethod
    def log_kernel(score: Tensor, own: Tensor) -> Tensor:
        """The log density less that at zero."""
        raise NotImplementedError

    @staticmethod
    def normal_score(score: Tensor, own: Tensor) -> Tensor:
        """The standard normal's quantile at the same probability."""
        raise NotImplementedError

    @classmethod
    def log_below(cls, score: Tensor, own: Tensor) -> Tensor:
        """The log of the share that lies below a score."""
        return log_normal_cdf(cls.normal_score(score, own))

    @staticmethod
    def quantile(probability: Tensor, own: Tensor) -> Tensor:
        """The score below which this share lies."""
        raise NotImplementedError

    @staticmethod
    def draw(shape: torch.Size, own: Tensor) -> Tensor:
        """Scores, from torch's global generator."""
        raise NotImplementedError

    def variance(self, population: Population) -> Tensor:
        """Of a score, (chains,)."""
        return torch.ones_like(population.mean[:, 0])

    @classmethod
    def log_visits(
        cls, score: Tensor, log_gain: Tensor, own: Tensor, side: Tensor | None, reach: Tensor | None
    ) -> Tensor:
        """Each visit's log likelihood. That of an exact value lacks the density at zero.

        `log_gain` is the log slope of the score in the marker. `side` is 1 where the true value is at or above the
        one given, -1 at or below, and otherwise 0. With `reach`, the others lie within so many scores of it.
        """
        if side is None:
            return cls.log_kernel(score, own) + log_gain
        if reach is None:
            log_tail = cls.log_below(-side * score, own)
            return log_tail.where(side != 0, cls.log_kernel(score, own) + log_gain)
        # Subtract in the smaller tail.
        near = cls.log_below(torch.where(side != 0, -side * score, reach - score.abs()), own)
        far = cls.log_below(-reach - score.abs(), own)
        return near + (1 - (side == 0) * (far - near).clamp(max=-4 * torch.finfo(near.dtype).eps).exp()).log()
