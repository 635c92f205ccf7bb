"""A subject's designs averaged over the cohort's visits, which define its `level`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.linalg import qr

from jvtorch.formulas.design import Design
from jvtorch.formulas.terms import Term, variables

LEAST_GROUPS, GROUPS_PER_COLUMN, LEAST_GROUP_SIZE = 32, 4, 5
RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class AverageVisit:
    """A few made-up visits whose weighted sum stands for the mean over all the cohort's, whoever the subject.

    It is exact for a term that is a function of the subject times a function of the visit. For others, such as a
    spline in `age + t`, it is a quadrature. Each is the mean of many real visits, so none is any one subject's.
    """

    steady: list[str]  # the designs' variables that change within no subject
    visits: dict[str, list[Any]]  # the other variables
    weights: list[float]

    @classmethod
    def learn(
        cls, designs: list[Design], visits: pd.DataFrame, varying: list[str], curved: list[str]
    ) -> AverageVisit | None:
        """None where the designs' plain means serve everyone. The variables in `curved` act through an exponential."""
        terms = [term for design in designs for term in design.terms]
        steady = [name for name in variables(terms) if name not in varying]
        moving = [name for name in variables(terms) if name in varying]
        if not steady and not curved:
            return None
        if not moving:
            return cls(steady, {}, [1.0])
        parts: dict[tuple[str, ...], Term] = {(): ()}
        for term in terms:
            part = tuple(factor for factor in term if set(factor.variables) <= set(moving))
            parts[tuple(sorted(factor.text for factor in part))] = part
        factors = {name: levels for design in designs for name, levels in design.levels.items() if name in moving}
        features = Design.learn(list(parts.values()), visits, {name: levels[0] for name, levels in factors.items()})
        target = features.matrix(visits).mean(0)
        groups = min(max(LEAST_GROUPS, GROUPS_PER_COLUMN * len(target)), math.ceil(len(visits) / LEAST_GROUP_SIZE))
        nodes, weights = _group_means(visits[moving], list(factors), groups)
        rows = features.matrix(nodes)
        sizes = np.abs(rows).max(0).clip(min=1e-300)
        rows, target = rows / sizes, target / sizes
        is_product = all(
            set(f.variables) <= set(moving) or set(f.variables) <= set(steady) for term in terms for f in term
        )
        if is_product and not set(curved) & set(moving):
            triangle, pivots = qr(rows.T, mode="r", pivoting=True)  # so few are enough
            kept = pivots[: (np.abs(triangle.diagonal()) > RANK_TOLERANCE).sum()]
            nodes, weights, rows = nodes.iloc[kept], weights[kept], rows[kept]
        weights = weights + np.linalg.lstsq(rows.T, target - weights @ rows, RANK_TOLERANCE)[0]
        return cls(steady, {name: nodes[name].tolist() for name in moving}, weights.tolist())

    def means(self, design: Design, traits: pd.DataFrame) -> np.ndarray:
        """A design's mean (subjects, columns) at each subject's own steady variables; NaN where it lacks one."""
        kinds, rows = self._rows(design, traits)
        total = sum(weight * each for weight, each in zip(self.weights, rows, strict=True))
        return np.asarray(total)[kinds]

    def rows(self, design: Design, traits: pd.DataFrame) -> np.ndarray:
        """The design at each made-up visit, (visits, subjects, columns)."""
        kinds, rows = self._rows(design, traits)
        return np.stack([each[kinds] for each in rows])

    def _rows(self, design: Design, traits: pd.DataFrame) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Each subject's kind, and at each made-up visit a row for each kind, then one of NaN."""
        kinds = traits.groupby(self.steady or np.zeros(len(traits)), observed=True).ngroup().fillna(-1).to_numpy(int)
        found, first = np.unique(kinds, return_index=True)
        distinct, unknown = traits.iloc[first[found >= 0]][self.steady], np.full(len(design.names), np.nan)
        frames = (
            distinct.assign(**{name: at[index] for name, at in self.visits.items()})
            for index in range(len(self.weights))
        )
        return kinds, (np.vstack([design.matrix(frame), unknown]) for frame in frames)


def _group_means(visits: pd.DataFrame, factors: list[str], groups: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Cut the visits by their factors and by quantiles of their numbers. Gives each cell's mean visit and its share."""
    numbers = [name for name in visits if name not in factors]
    visits, cuts = visits.reset_index(drop=True), max(2, math.ceil(groups ** (1 / max(1, len(numbers)))))
    ranks = [(visits[name].rank(method="first") - 1) * cuts // len(visits) for name in numbers]
    cells = visits.groupby([*(visits[name] for name in factors), *ranks], observed=True)
    nodes = cells.agg(dict.fromkeys(factors, "first") | dict.fromkeys(numbers, "mean")).reset_index(drop=True)
    # A mean of equal values may round away from them, past a spline's end or a condition such as t == 0.1.
    for name in numbers:
        nodes[name] = nodes[name].clip(cells[name].min().to_numpy(), cells[name].max().to_numpy())
    return nodes, cells.size().to_numpy() / len(visits)
