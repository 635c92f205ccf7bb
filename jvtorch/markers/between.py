"""How covariates widen or narrow the differences between subjects, as in MixWILD's between-subject variance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from jvtorch.parameters.blocks import FieldBlock, FieldPrior, Labels, Parameter
from jvtorch.parameters.priors import Choice, StandardT

DEFAULT_PRIOR = "normal(0, 1) per SD of each orthogonalised term"


@dataclass(frozen=True)
class BetweenVariance(FieldBlock):
    """A subject's deviation from the population's curve is multiplied by exp(w' alpha / 2), with w centred."""

    basis: Tensor  # (w, w): alpha is basis @ working

    field = "between"

    @property
    @override
    def size(self) -> int:
        return len(self.basis)

    @override
    def parameters(self, labels: Labels) -> list[Parameter]:
        return [Parameter(f"log_between_variance[{name}]") for name in labels.between]

    @override
    def with_slopes(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return free @ self.basis.T, torch.zeros_like(free)

    @override
    def to_free(self, values: Tensor) -> Tensor:
        return torch.linalg.solve(self.basis, values.T).T

    @override
    def prior(self, choices: Mapping[str, Choice], parameters: list[Parameter]) -> FieldPrior:
        zeros = self.basis.new_zeros(self.size)
        standard = StandardT.linear([each.choice(choices) for each in parameters], self.basis, zeros, zeros, zeros + 1)
        return FieldPrior(standard, self, {}, standard)
