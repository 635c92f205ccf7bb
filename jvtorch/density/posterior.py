"""The posterior on a device: what the mode search, SVI and HMC evaluate."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, override

import pyro
import torch
from torch import Tensor

from jvtorch.density.pyro_models import collapsed_model, flat_position
from jvtorch.density.surround import Surround
from jvtorch.integrals.checked import CheckedLikelihood
from jvtorch.integrals.chunks import Precomputed
from jvtorch.integrals.collapsed import CollapsedIntegrator
from jvtorch.integrals.points.checked import PointsLikelihood
from jvtorch.integrals.shards import own_shard
from jvtorch.joint.prior import Prior
from jvtorch.parameters.blocks import Population
from jvtorch.runtime.replay import Replayed
from jvtorch.runtime.tensors import to_device


class Density:
    """The log posterior over positions (chains, dimension). Without a prior it is the plain log likelihood."""

    def __init__(
        self, likelihood: CheckedLikelihood | PointsLikelihood, prior: Prior | None, device: torch.device
    ) -> None:
        self.likelihood, self.joint, self.device = likelihood, likelihood.model.joint, device
        self.prior, self.dimension, self.size = to_device(prior, device), sum(self.joint.sizes), likelihood.size
        self.surround: Surround | None = None
        self._record_afresh()

    def _record_afresh(self) -> None:
        """Whenever the density changes other than in place."""
        is_alone_on_gpu = self.device.type == "cuda" and own_shard(self.likelihood.chunks) is self.likelihood.chunks
        self._replayed = Replayed(self._evaluate) if is_alone_on_gpu else None

    @property
    def batches(self) -> int:
        """The number of minibatches that the subjects are split into."""
        return self.likelihood.chunks.batches

    def log_likelihood(self, position: Tensor, population: Population, batch: int | None) -> Tensor:
        """(chains,), at positions and the population that they give."""
        return self.likelihood(population, batch)

    def value_and_gradient(self, position: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor]:
        """The log density (chains,) and its gradient (chains, dimension): -inf and zero where either overflows.

        This is `model`'s log density, without the cost of Pyro's handlers.
        """
        return (
            self._evaluate(position, batch) if self._replayed is None or batch is not None else self._replayed(position)
        )

    def _evaluate(self, position: Tensor, batch: int | None = None) -> tuple[Tensor, Tensor]:
        if self.surround is None or batch is not None or position.shape != self.surround.position.shape:
            return self.assemble(position, partial(self.log_likelihood, batch=batch))
        return self.surround.value_and_gradient(position, self.kernel_results(self.surround.coefficients(position)))

    def kernel_results(self, coefficients: Any) -> Sequence[Tensor]:
        """The whole cohort's log likelihood and its gradient in each coefficient, for HMC."""
        raise NotImplementedError

    def assemble(
        self, position: Tensor, log_likelihood: Callable[[Tensor, Population], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`value_and_gradient`, around any log likelihood of positions and their population."""
        with torch.enable_grad():
            position = position.detach().requires_grad_()
            population, log_jacobian = self.joint.constrain(position)
            value = log_likelihood(position, population)
            if self.prior is not None:
                value = value + self.prior.log_density(population) + log_jacobian
            (gradient,) = torch.autograd.grad(value.sum(), position)
        finite = (value.detach() + gradient.sum(1)).isfinite()
        return value.detach().where(finite, -math.inf), gradient.where(finite[:, None], 0)

    def model(self, batch: int | None = None, report: bool = False) -> Tensor:
        """The collapsed Pyro model. A minibatch's likelihood is scaled up to the whole cohort's."""
        assert self.prior is not None
        if self._replayed is not None and batch is None and not report:  # so that SVI's steps replay a graph too
            position = flat_position(self.joint)
            flat = position.reshape(-1, self.dimension)
            pyro.factor("density", Precomputed.apply(self._replayed(flat), flat).reshape(position.shape[:-1]))
            return position
        scale = 1 if batch is None else self.batches
        return collapsed_model(
            self.joint, self.prior, lambda at, each: scale * self.log_likelihood(at, each, batch), report
        )

    def inflate(self, position: Tensor, factor: float) -> Tensor:
        """Positions with the outcome's coefficients scaled up together."""
        return (position * factor).where(position.new_tensor(self.joint.is_coefficient).bool(), position)

    def refine(self, position: Tensor, margin: float = 1.0) -> bool:
        """Check the integral at these draws, and improve it if need be. Returns whether the density changed."""
        raise NotImplementedError


class Posterior(Density):
    """By the collapsed integral. `settings` are those of `CheckedLikelihood`."""

    likelihood: CheckedLikelihood

    def __init__(
        self, integrator: CollapsedIntegrator, prior: Prior | None, device: torch.device, **settings: Any
    ) -> None:
        super().__init__(CheckedLikelihood(integrator, device, prior is None, **settings), prior, device)

    @override
    def kernel_results(self, coefficients: Any) -> Sequence[Tensor]:
        return self.likelihood.chunks.with_gradients(coefficients, None)

    @override
    def refine(self, position: Tensor, margin: float = 1.0) -> bool:
        if changed := self.likelihood.refine(self.joint.constrain(position.detach())[0], margin):
            self._record_afresh()
        return changed
