"""Normal residuals with a few strays, such as typing errors: Tukey's contaminated normal.

A Student t takes strays too, but only by widening its shoulders, which hides differences between subjects' variances.
"""

import math
from typing import ClassVar, override

import torch
from torch import Tensor

from jvtorch.markers.base import MarkerDistribution
from jvtorch.markers.normal import LOG_TWO_PI
from jvtorch.parameters.blocks import Labels, Parameter, Population, Support
from jvtorch.parameters.normal_tail import log_normal_cdf
from jvtorch.runtime.tensors import filled

MOST_SHARE, LEAST_RATIO = 0.5, 2  # beyond these, strays could not be told from the rest
USUAL_LOGIT, USUAL_EXCESS = -3.0, 6.0
FARTHEST_FREE = 20.0
BISECTIONS = 50
SHARE = Support(
    0, MOST_SHARE, lambda value: (value / MOST_SHARE).logit(1e-16), lambda free: MOST_SHARE * free.sigmoid()
)
RATIO = Support(LEAST_RATIO, math.inf, lambda value: (value - LEAST_RATIO).log(), lambda free: LEAST_RATIO + free.exp())


class ContaminatedMarker(MarkerDistribution):
    """A share of the values have an SD that is a ratio times the subject's own."""

    equation = "Normal({}, {}), but for a share of strays whose SD is a ratio times as great"
    default_priors: ClassVar[dict[str, str]] = {
        "marker_stray": "normal(-3, 1.5) on logit(2 share), and normal(log 6, 1.5) on log(ratio - 2)"
    }
    prior_sd = 1.5

    @property
    @override
    def size(self) -> int:
        return 2

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        return [Parameter("marker_stray[share]", SHARE), Parameter("marker_stray[ratio]", RATIO)]

    @override
    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        logit, log_excess = (self.inside(free) + filled([USUAL_LOGIT, math.log(USUAL_EXCESS)], free)).unbind(1)
        values = torch.stack([SHARE.unlink(logit), RATIO.unlink(log_excess)], 1)
        return values, torch.stack([-2 * (logit / 2).cosh().log(), log_excess], 1)

    @override
    def to_free(self, values: Tensor) -> Tensor:
        share, ratio = values.unbind(1)
        return torch.stack([SHARE.link(share) - USUAL_LOGIT, RATIO.link(ratio) - math.log(USUAL_EXCESS)], 1)

    @override
    def outward(self, free: Tensor) -> Tensor:
        return free.sign()

    @override
    def inside(self, free: Tensor) -> Tensor:
        return free.clamp(-FARTHEST_FREE, FARTHEST_FREE)

    @override
    def constants(self, population: Population) -> Tensor:
        """Then the share, the ratio's inverse, and the strays' part of the density at zero."""
        share, ratio = self.report(population).unbind(1)
        height = 1 - share + share / ratio
        return torch.stack([height.log() - LOG_TWO_PI / 2, share, 1 / ratio, share / ratio / height], 1)

    @staticmethod
    @override
    def log_kernel(score: Tensor, own: Tensor) -> Tensor:
        usual = -0.5 * score.square()
        stray = usual * own[2].square()
        return stray + (own[3] + (1 - own[3]) * (usual - stray).exp()).log()

    @classmethod
    @override
    def log_below(cls, score: Tensor, own: Tensor) -> Tensor:
        usual, stray = log_normal_cdf(score), log_normal_cdf(score * own[2])
        return stray + (own[1] + (1 - own[1]) * (usual - stray).exp()).log()

    @staticmethod
    @override
    def normal_score(score: Tensor, own: Tensor) -> Tensor:
        tail = ContaminatedMarker.log_below(-score.abs().double(), own).exp().clamp(min=1e-300)
        return -score.sign() * torch.special.ndtri(tail)

    @staticmethod
    @override
    def quantile(probability: Tensor, own: Tensor) -> Tensor:
        near = torch.special.ndtri(probability) * torch.ones_like(own[2])
        far = near / own[2]
        for _ in range(BISECTIONS):
            middle = (near + far) / 2
            is_beyond = (ContaminatedMarker.log_below(middle, own).exp() - probability) * middle > 0
            near, far = near.where(is_beyond, middle), middle.where(is_beyond, far)
        return near

    @staticmethod
    @override
    def draw(shape: torch.Size, own: Tensor) -> Tensor:
        scores = torch.randn(shape, dtype=own.dtype)
        return scores.where(torch.rand(shape, dtype=own.dtype) >= own[1], scores / own[2])

    @override
    def variance(self, population: Population) -> Tensor:
        share, ratio = self.report(population).unbind(1)
        return 1 - share + share * ratio.square()
