"""The outcome's linear predictor g.

Each column of the outcome's design is a product of three parts, any of which may be 1: a curve in the subject's
effects, an affine function of its coefficients b and its level, and an observed covariate.
"""

from collections.abc import Mapping
from functools import reduce
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from jvtorch.effects.layout import Layout, variance_names
from jvtorch.outcomes.expressions import evaluate, spline_column
from jvtorch.parameters.algebra import total


class CurveFactor(NamedTuple):
    """An expression in the subject's effects, or one nonlinear spline column of it."""

    expression: str
    knots: Tensor | None = None  # (knots,)
    column: int = 0

    def __call__(self, names: dict[str, Tensor]) -> Tensor:
        """Evaluate, elementwise."""
        value = evaluate(self.expression, names)
        return value if self.knots is None else spline_column(value, self.knots.to(value.dtype), self.column)


class Curves(NamedTuple):
    """The curves in g, which is the sum over parts of curve (offset + slopes' b)."""

    factors: tuple[CurveFactor, ...]
    parts: tuple[tuple[int, ...], ...]  # each part's curve, as a product of factors
    has_slopes: tuple[bool, ...]  # whether each part has slopes
    bent: tuple[str, ...]  # which of b0, b1, ... and level the factors read
    own_level: bool = False  # whether g reads a level to which the subject's covariates add a part of their own

    def __call__(self, log_variance: Tensor, variance: Tensor, bent: Mapping[str, Tensor]) -> list[list[Tensor]]:
        """The factors of each part's curve. `bent` has the values of all the other names."""
        return self.at(variance_names(log_variance, variance) | dict(bent))

    def at(self, names: dict[str, Tensor]) -> list[list[Tensor]]:
        """The same, from the values of all the names."""
        values = [factor(names) for factor in self.factors]
        return [[values[index] for index in part] for part in self.parts]

    def lines(self, factors: list[list[Tensor]], rows: Tensor, terms: int) -> list[tuple[Tensor, Tensor | None]]:
        """Each linear predictor's offset and slopes, from `Predictor.weights` times the covariates, (rows, ...).

        The slopes are in the q deviations of b, and then in an own level. They are None if there are none.
        """
        sloped = [curve for curve, has_slopes in zip(factors, self.has_slopes, strict=True) if has_slopes]
        sizes, lines = [len(factors), *[terms + self.own_level] * len(sloped)], []
        for offsets, *slopes in (each.split(sizes) for each in rows.split(sum(sizes))):
            offset = total([reduce(mul, curve, each) for curve, each in zip(factors, offsets.unbind(), strict=True)])
            parts = [reduce(mul, curve, slope) for curve, slope in zip(sloped, slopes, strict=True)]
            lines.append((offset, total(parts) if parts else None))
        return lines


class Predictor(NamedTuple):
    """The structure of g, in the user's units."""

    names: tuple[str, ...]  # of the design's columns
    layout: Layout
    curves: Curves
    membership: Tensor  # (parts, columns): 1 where the column belongs to the part
    loadings: Tensor  # (columns, q + 2): a column's affine function is loadings @ [1, b, level]
    mixing: Tensor  # (columns, k): a column's covariate is mixing @ `Subjects.covariates`
    directions: Tensor  # (names, q + 1): each of `Curves.bent` as weights on (b, level)
    has_coefficients: Tensor  # (columns,): true where b enters, by a slope or by a curve

    def design(self, latents: Tensor, covariates: Tensor) -> Tensor:
        """The design (..., columns) at latents (..., q + 2) and covariates (..., k)."""
        coefficients, log_variance = (
            latents[..., [*self.layout.linear.values()]],
            latents[..., self.layout.log_variance],
        )
        bent = dict(zip(self.curves.bent, (coefficients @ self.directions.T).unbind(-1), strict=True))
        bent |= self.layout.further_named(latents.unbind(-1))
        one = torch.ones_like(log_variance)
        curves = [reduce(mul, factors, one) for factors in self.curves(log_variance, log_variance.exp(), bent)]
        affine = self.loadings[:, 0] + coefficients @ self.loadings[:, 1:].T
        return (torch.stack(curves, -1) @ self.membership) * affine * (covariates @ self.mixing.T)

    def weights(self, effects: Tensor, centre: Tensor, basis: Tensor) -> Tensor:
        """Collect g by part, around (b, level) = centre + basis @ deviation.

        Takes the outcome's coefficients (chains, predictors * columns), `centre` (chains, q + 1), `basis` (q + 1, q).
        Returns (chains, rows, k) weights on the covariates: for each predictor, a row for each part's offset, then
        for each part with slopes q rows of them, and one for an own level. Uncentred terms cancel here, in float64.
        """
        effects = effects.view(len(effects), -1, 1, len(self.loadings))
        at_centre = torch.addmm(self.loadings[:, 0], centre, self.loadings[:, 1:].T)[:, None, None]
        directions = (self.loadings[:, 1:] @ basis).T
        if self.curves.own_level:
            directions = torch.cat([directions, self.loadings[None, :, -1]])
        rows = [effects * (at_centre * self.membership)]
        for member, has_slopes in zip(self.membership, self.curves.has_slopes, strict=True):
            if has_slopes:
                rows.append(effects * (member * directions))
        return torch.cat(rows, 2).flatten(1, 2) @ self.mixing


def covariate_rows(weights: Tensor, covariates: Tensor) -> Tensor:
    """`Predictor.weights` times covariates (k, ...), as (rows, chains, 1, ...)."""
    weights = weights.to(covariates.dtype).transpose(0, 1)
    return (weights.flatten(0, 1) @ covariates.flatten(1)).view(*weights.shape[:2], 1, *covariates.shape[1:])
