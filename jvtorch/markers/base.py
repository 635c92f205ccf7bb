"""What every distribution of the marker provides."""

from typing import ClassVar

import pyro.distributions as dist
from torch import Tensor


class MarkerDistribution:
    """A subject's visits given its effects, through a mean and an SD at each visit."""

    equation: ClassVar[str]  # with a {} for the mean and one for the variance

    def visits(self, mean: Tensor, sd: Tensor, correlation: Tensor | None, mask: Tensor) -> dist.TorchDistribution:
        """Of padded series (..., subjects, visits), where `mask` marks the real visits, and only those count.

        `correlation` is (subjects, visits, visits), or None for independent residuals.
        """
        raise NotImplementedError

    def standard_quantile(self, probability: Tensor) -> Tensor:
        """Of a residual over its SD."""
        raise NotImplementedError
