"""A subject's visits given its effects: their designs, how they are read, and their Pyro distribution."""

from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from jvtorch.markers.base import MarkerDistribution
from jvtorch.markers.curves import Reading, RisingCurve
from jvtorch.parameters.blocks import Population


class VisitDesigns(NamedTuple):
    """Each is (..., columns), in the user's units."""

    fixed: Tensor  # p
    random: Tensor  # q
    variance: Tensor  # 1 + s
    own_variance: Tensor  # r, centred: the terms of a subject's own slopes in the log variance
    between: Tensor  # w, centred


class Instrument(NamedTuple):
    """What stands between a value on the modelled scale and its record."""

    curve: RisingCurve | None
    limits: Tensor | None  # (..., 2): infinite where there is none
    step: float  # of rounding

    def read(self, marker: Tensor) -> Reading:
        """Recorded values (...)."""
        side = None
        if self.limits is not None:
            side = (marker >= self.limits[..., 1]).double() - (marker <= self.limits[..., 0]).double()
        return Reading(marker, side) if self.curve is None else self.curve.read(marker, side, self.step)

    def modelled(self, marker: Tensor, population: Population) -> Tensor:
        """Recorded values (...) on the modelled scale, (chains or 1, ...)."""
        plain, _, bend, _ = self.read(marker)
        if self.curve is None or bend is None:
            return plain[None]
        return plain + (bend @ (self.curve.slopes(population) - 1).T).movedim(-1, 0)

    def record(self, modelled: Tensor, population: Population) -> Tensor:
        """What would be recorded of values (chains, ...)."""
        values = modelled if self.curve is None else self.curve.record(modelled, self.curve.slopes(population))
        return values if self.limits is None else values.clamp(self.limits[..., 0], self.limits[..., 1])


class Visits(dist.TorchDistribution):
    """Padded series (..., subjects, visits), for a population with a batch of one. Only those in `mask` count.

    Residuals are independent ones times the Cholesky factor of any `correlation`, (..., subjects, visits, visits).
    """

    support = dist.constraints.real_vector
    arg_constraints: dict[str, dist.constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        noise: MarkerDistribution,
        instrument: Instrument,
        population: Population,
        moments: tuple[Tensor, Tensor],
        correlation: Tensor | None,
        mask: Tensor,
    ) -> None:
        self.noise, self.instrument, self.population, self.is_real = noise, instrument, population, mask
        (self.centre, self.scale), self.own = torch.broadcast_tensors(*moments), noise.constants(population)[0]
        self.factor = None if correlation is None else torch.linalg.cholesky(among_real(correlation, mask))
        super().__init__(self.centre.shape[:-1], self.centre.shape[-1:], validate_args=False)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Recorded values."""
        scores = self.noise.draw(self.shape(sample_shape), self.own)
        scores = scores if self.factor is None else (self.factor @ scores[..., None])[..., 0]
        return self.instrument.record((self.centre + self.scale * scores).detach()[None], self.population)[0]

    def log_prob(self, value: Tensor) -> Tensor:
        """A density for exact values, and a probability for censored ones and ratings."""
        curve, reading, reach = self.instrument.curve, self.instrument.read(value), None
        score = (self.instrument.modelled(value, self.population)[0] - self.centre) / self.scale
        log_gain = self.own[0] - self.scale.log()
        if curve is not None and reading.extent is not None:
            extent = reading.extent @ curve.slopes(self.population)[0]
            reach, log_gain = (
                (extent / self.scale, log_gain) if curve.has_intervals else (None, log_gain + extent.log())
            )
        if self.factor is not None:
            score = torch.linalg.solve_triangular(self.factor, score[..., None], upper=False)[..., 0]
            log_gain = log_gain - self.factor.diagonal(dim1=-2, dim2=-1).log()
        return self.noise.log_visits(score, log_gain, self.own, reading.side, reach).where(self.is_real, 0).sum(-1)


def among_real(correlation: Tensor, mask: Tensor) -> Tensor:
    """Correlations (..., subjects, visits, visits), with the visits outside `mask` made independent."""
    return correlation.where(mask[:, :, None] & mask[:, None], torch.eye(mask.shape[1], dtype=correlation.dtype))
