"""Predictive checks: the paper's, which reuse each subject's fitted effects, and sharper ones on new subjects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.chunks import EFFECT_NODES, PLACEMENT_STEPS, integrands
from jvtorch.analysis.least_squares import SubjectRegression
from jvtorch.analysis.simulation import Simulator, seeded
from jvtorch.blueprint import Blueprint
from jvtorch.data.cohort import Cohort
from jvtorch.density.effects import draw_deviations
from jvtorch.density.integral import Integrand
from jvtorch.density.parameters import Population
from jvtorch.density.quadrature import stretched_rule
from jvtorch.result import Result

REPLICATES = 200
OVERLAID, OVERLAY_BINS = 30, 40
# A check fails only if it is extreme both by rank and by distance, so that a true model seldom fails any.
EXTREME_P, EXTREME_DISTANCE = 0.01, 3.3
DRAWS_TOGETHER = 10


@dataclass(frozen=True)
class Checks:
    """The tables of `Fit.check`."""

    summary: pd.DataFrame
    subjects: pd.DataFrame | None
    marker: pd.DataFrame


def posterior_checks(result: Result, cohort: Cohort, seed: int) -> Checks:
    """All the checks of a fit."""
    blueprint, population = result.blueprint, result.population(REPLICATES)
    mean = blueprint.maps.user_mean(population).mean(0)
    with seeded(seed) as random:
        rows, overlay = _new_subject_checks(blueprint, cohort, population, mean, about_scale=False)
        p_values, outcome_rows = _fitted_subject_checks(result, cohort, population, random)
    subjects = pd.DataFrame({"visits": cohort.counts.numpy(), "p_value": p_values.numpy()}, cohort.ids)
    return Checks(_table(rows | outcome_rows), subjects, overlay)


def prior_checks(blueprint: Blueprint, cohort: Cohort, seed: int) -> Checks:
    """The data beside cohorts drawn from the prior."""
    with seeded(seed) as random:
        population = blueprint.draw_prior(REPLICATES, random)
        rows, overlay = _new_subject_checks(blueprint, cohort, population, blueprint.maps.mean_origin, about_scale=True)
    return Checks(_table(rows), None, overlay)


def _table(rows: dict[str, tuple[np.ndarray, np.ndarray]]) -> pd.DataFrame:
    """From each statistic's observed value (one, or one per replicate) and its replicates."""
    table = {}
    for name, (observed, replicated) in rows.items():
        usable = np.isfinite(replicated - observed)
        if usable.sum() < 10:
            continue
        observed, replicated = np.broadcast_to(observed, replicated.shape)[usable], replicated[usable]
        excess = replicated - observed
        p_value = (excess > 0).mean() + (excess == 0).mean() / 2
        low, middle, high = np.quantile(replicated, [0.025, 0.5, 0.975])
        inner = np.quantile(excess, [0.16, 0.5, 0.84])
        failed = min(p_value, 1 - p_value) < EXTREME_P and abs(inner[1]) > EXTREME_DISTANCE * (inner[2] - inner[0]) / 2
        table[name] = [observed.mean(), middle, low, high, p_value, not failed]
    names = ["observed", "replicated", "2.5%", "97.5%", "p_value", "passed"]
    return pd.DataFrame(list(table.values()), pd.Index(list(table), name="check"), names)


class _Statistics:
    """Summaries of a marker on the cohort's design. They use no draw of the parameters, so they are true tests."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort, mean: Tensor) -> None:
        self.regression, self.trend = SubjectRegression(blueprint, cohort), cohort.fixed @ mean
        self.spare = self.regression.freedom >= 2
        self.usable = self.spare[cohort.owner]
        time = blueprint.encoding.time
        order = torch.from_numpy(cohort.tables.time_order(time))
        follows = (cohort.owner[1:] == cohort.owner[:-1]) & self.usable[1:] & (time is not None)
        self.earlier, self.later = order[:-1][follows], order[1:][follows]
        self.lateness = torch.zeros_like(self.trend)  # 1 at a subject's last visit and -1 at its first
        self.lateness[self.later] += 1
        self.lateness[self.earlier] -= 1

    def shape(self, marker: Tensor) -> dict[str, float]:
        regression, centred = self.regression, marker - self.trend
        residual = regression.solve(centred)[1]
        squares = regression.total(residual.square()) / regression.freedom
        # A constant subject has no shape, and rounding error must not give it one.
        varies = self.spare & (squares > 1e-14 * centred.var())
        standard = (residual * squares.rsqrt()[regression.owner]).where(varies[regression.owner], 0)
        visits, standard_square = varies[regression.owner].sum(), standard.square()
        tails = np.quantile(marker.numpy(), [0.002, 0.03, 0.25, 0.75, 0.97, 0.998])
        centred = (centred - centred.mean()) / centred.std()
        levels = regression.total(centred) / regression.counts
        with np.errstate(all="ignore"):
            return {
                "skew overall": float((centred.square() * centred).mean()),
                "skew within subjects": float((standard_square * standard).sum() / visits),
                "heavy tails within subjects": float(standard_square.square().sum() / visits),
                "floor: length of the lower tail": (tails[1] - tails[0]) / (tails[3] - tails[2]),
                "ceiling: length of the upper tail": (tails[5] - tails[4]) / (tails[3] - tails[2]),
                "serial correlation": float(
                    (standard[self.earlier] * standard[self.later]).sum() / (len(self.later) and visits)
                ),
                "variance, last visit less first": float(
                    standard_square @ self.lateness / (len(self.later) and varies.sum())
                ),
                "correlation of level and variance": _correlation(levels[varies], squares[varies].log()),
            }

    def scale(self, marker: Tensor) -> dict[str, float]:
        regression = self.regression
        squares = regression.total(regression.solve(marker - self.trend)[1].square()) / regression.freedom
        within = squares[regression.freedom > 0].median().sqrt()
        return {
            "marker mean": float(marker.mean()),
            "marker SD": float(marker.std()),
            "median SD within subjects": float(within),
        }


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.stack([first, second]).corrcoef()[0, 1]) if len(first) > 2 else np.nan


def _new_subject_checks(
    blueprint: Blueprint, cohort: Cohort, population: Population, mean: Tensor, about_scale: bool
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], pd.DataFrame]:
    statistics, simulator = _Statistics(blueprint, cohort, mean), Simulator(blueprint, cohort)

    def summarise(data: Cohort) -> dict[str, float]:
        if not about_scale:
            return statistics.shape(data.marker)
        return statistics.scale(data.marker) | {"share with the event": float(data.outcome.nanmean())}

    step, origin = blueprint.rounding, cohort.marker.median()
    edges = _bin_edges(cohort.marker, step)
    replicates, densities = [], {"observed": _density(cohort.marker, edges)}
    for index in range(len(population.mean)):
        data, _ = simulator.draw(population, index)
        if step > 0:
            data.marker.sub_(origin).div_(step).round_().mul_(step).add_(origin)
        replicates.append(summarise(data))
        if index < OVERLAID:
            densities[f"replicate {index + 1}"] = _density(data.marker, edges)
    rows = {
        name: (np.array(value), np.array([each[name] for each in replicates]))
        for name, value in summarise(cohort).items()
    }
    return rows, pd.DataFrame(
        densities, pd.Index((edges[1:] + edges[:-1]) / 2, name=blueprint.encoding.marker.names[0])
    )


def _bin_edges(marker: Tensor, step: float) -> np.ndarray:
    """Bins a little wider than the data's bulk, each a whole number of rounding steps."""
    low, high = np.quantile(marker.numpy(), [0.005, 0.995], method="nearest")
    span = high - low or float(marker.std())
    width = 1.4 * span / OVERLAY_BINS
    width = max(1, round(width / step)) * step if step > 0 else width
    margin = np.ceil(0.2 * span / width)
    return low - step / 2 + width * np.arange(-margin, span / width + margin + 2)


def _density(marker: Tensor, edges: np.ndarray) -> np.ndarray:
    return np.histogram(marker.numpy(), len(edges) - 1, (edges[0], edges[-1]))[0] / (len(marker) * np.diff(edges))


def _fitted_subject_checks(
    result: Result, cohort: Cohort, population: Population, random: np.random.Generator
) -> tuple[Tensor, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Each subject's chi-square p-value, and the outcome's counts in all and by decile of risk."""
    reduced, maps = result.blueprint.reduce(cohort), result.blueprint.maps
    predictor, nodes = reduced.structure.predictor, max(EFFECT_NODES, result.run.nodes)
    generator = torch.Generator().manual_seed(int(random.integers(2**63)))
    known, p_values, counts = cohort.outcome.isfinite(), torch.zeros_like(cohort.outcome), []
    for fields in zip(*(field.split(DRAWS_TOGETHER) for field in population), strict=True):
        draws = Population(*fields)
        rule = stretched_rule(
            nodes, PLACEMENT_STEPS, result.run.dtype, torch.from_numpy(random.random(len(draws.mean)) - 0.5)
        )
        linear = p_values.new_zeros(len(draws.mean), len(p_values))
        for chunk, integrand in integrands(reduced, draws, nodes, dtype=result.run.dtype):
            deviations = draw_deviations(integrand, rule, 1, generator, shared=False)[:, 0]
            p_values[chunk] += _chi_square_tail(integrand, deviations).sum(0) / len(population.mean)
            if predictor is not None:
                effects = maps.user_centre(draws)[:, None] + deviations.double() @ maps.effect_basis.T
                design = predictor.design(effects[..., :-1], effects[..., -1], reduced.subjects.covariates[:, chunk].T)
                linear[:, chunk] = (design * maps.user_outcome(draws)[:, None]).sum(2)
        if predictor is not None:
            counts += [
                _decile_counts(each.sigmoid().numpy(), cohort.outcome[known].numpy(), random)
                for each in linear[:, known]
            ]
    p_values[cohort.counts == 0] = torch.nan
    if predictor is None:
        return p_values, {}
    observed, replicated = np.stack(counts, 2)
    rows = {f"events in risk decile {decile + 1}": (observed[decile], replicated[decile]) for decile in range(10)}
    return p_values, {"events in all": (observed.sum(0), replicated.sum(0))} | rows


def _chi_square_tail(integrand: Integrand, deviations: Tensor) -> Tensor:
    """P(a replicate's discrepancy exceeds the data's) at effects (draws, subjects, q + 1)."""
    own = torch.einsum("ijn,dnj->idn", integrand.subjects.random, deviations[..., :-1])
    squares = integrand.squares[:, 0] + (torch.stack(integrand.residual)[:, :, 0] - own).square().sum(0)
    discrepancy = squares * (-integrand.mu[:, 0] - deviations[..., -1]).exp()
    return torch.special.gammaincc(integrand.subjects.visits.clamp(min=1) / 2, discrepancy / 2)


def _decile_counts(risk: np.ndarray, outcome: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Observed and replicated events by decile of risk, (2, 10). Ties are broken at random."""
    shuffled = random.permutation(len(risk))
    order, decile = shuffled[risk[shuffled].argsort()], np.arange(len(risk)) * 10 // len(risk)
    return np.stack([np.bincount(decile, events[order], 10) for events in (outcome, random.random(len(risk)) < risk)])
