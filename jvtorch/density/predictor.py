"""The outcome's linear predictor g.

Each column of the outcome's design is a product of three parts, any of which may be 1: a function of the
subject's variance, an affine function of the subject's coefficients b, and an observed covariate.
"""

from functools import reduce
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.density.expressions import evaluate, spline_column


class VarianceFactor(NamedTuple):
    """An expression in `variance`, `sd` and `log_variance`, or one nonlinear spline column of it."""

    expression: str
    knots: Tensor | None = None  # (knots,)
    column: int = 0

    def __call__(self, names: dict[str, Tensor]) -> Tensor:
        """Evaluate, elementwise."""
        value = evaluate(self.expression, names)
        return value if self.knots is None else spline_column(value, self.knots.to(value.dtype), self.column)


class Curves(NamedTuple):
    """The functions of the variance in g, which is the sum over parts of curve(u) (offset + slopes' b)."""

    factors: tuple[VarianceFactor, ...]
    parts: tuple[tuple[int, ...], ...]  # each part's curve, as a product of factors
    has_slopes: tuple[bool, ...]  # whether b enters each part

    def __call__(self, log_variance: Tensor, variance: Tensor) -> list[list[Tensor]]:
        """The factors of each part's curve."""
        names = {"log_variance": log_variance, "variance": variance, "sd": variance.sqrt()}
        values = [factor(names) for factor in self.factors]
        return [[values[index] for index in part] for part in self.parts]


class Predictor(NamedTuple):
    """The structure of g, in the user's units."""

    family: str
    curves: Curves
    membership: Tensor  # (parts, columns): 1 where the column belongs to the part
    loadings: Tensor  # (columns, 1 + q): a column's affine function is loadings @ [1, b]
    mixing: Tensor  # (columns, k): a column's covariate is mixing @ `Subjects.covariates`

    def design(self, coefficients: Tensor, log_variance: Tensor, covariates: Tensor) -> Tensor:
        """The design (..., columns) at coefficients (..., q), log variance (...) and covariates (..., k)."""
        one = torch.ones_like(log_variance)
        curves = [reduce(mul, factors, one) for factors in self.curves(log_variance, log_variance.exp())]
        affine = self.loadings[:, 0] + coefficients @ self.loadings[:, 1:].T
        return (torch.stack(curves, -1) @ self.membership) * affine * (covariates @ self.mixing.T)

    def weights(self, effects: Tensor, centre: Tensor, basis: Tensor) -> Tensor:
        """Collect g by part, around b = centre + basis @ deviation.

        Takes the outcome's coefficients (chains, columns), `centre` (chains, q) and `basis` (q, q). Returns
        (chains, rows, k) weights on the covariates: a row for each part's offset, then q rows of slopes
        for each part that has them. Uncentred terms cancel here, in float64.
        """
        at_centre = effects * (self.loadings[:, 0] + centre @ self.loadings[:, 1:].T)
        directions = (self.loadings[:, 1:] @ basis).T
        rows = [at_centre[:, None] * self.membership]
        for member, has_slopes in zip(self.membership, self.curves.has_slopes, strict=True):
            if has_slopes:
                rows.append(effects[:, None] * (member * directions))
        return torch.cat(rows, 1) @ self.mixing
