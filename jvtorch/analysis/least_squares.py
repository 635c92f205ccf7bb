"""Ordinary least squares within each subject, for any marker on one design."""

import torch
from torch import Tensor

from jvtorch.data.cohort import Cohort
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.markers.reduction import RANK_TOLERANCE, length_blocks
from jvtorch.markers.series import pad


class SubjectRegression:
    """Regresses long vectors (visits,) on each subject's own random design."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort) -> None:
        self.owner, self.counts = cohort.owner, cohort.counts
        self.basis = blueprint.joint.effects.coefficient_basis
        self.design = cohort.random @ self.basis
        self.inverse, self.rank = torch.zeros_like(self.design), torch.zeros_like(self.counts)
        starts, rows = self.counts.cumsum(0) - self.counts, torch.arange(len(self.owner))
        for block in length_blocks(self.counts, self.design.shape[1] + 1):
            places, mask = pad(rows, starts[block], self.counts[block])
            padded = self.design[places] * mask[:, :, None]
            inverse = torch.linalg.pinv(padded, rtol=RANK_TOLERANCE).mT
            self.inverse[places[mask]], self.rank[block] = inverse[mask], (inverse * padded).sum((1, 2)).round().long()
        self.freedom = self.counts - self.rank

    def total(self, values: Tensor) -> Tensor:
        """Sum long values (visits, ...) by subject."""
        return values.new_zeros(len(self.counts), *values.shape[1:]).index_add_(0, self.owner, values)

    def solve(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each subject's coefficients (subjects, q) in the user's units, and the residuals (visits,)."""
        working = self.total(self.inverse * values[:, None])
        return working @ self.basis.T, values - (self.design * working[self.owner]).sum(1)
