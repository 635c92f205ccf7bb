"""Predictive checks: the paper's, which reuse each subject's fitted effects, and sharper ones on new subjects."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.checks.advice import with_advice
from jvtorch.analysis.checks.table import PILES, TAILS, Rows, check_table
from jvtorch.analysis.least_squares import SubjectRegression
from jvtorch.analysis.occasions import NO_ORDER, Occasions, stand_in
from jvtorch.analysis.simulation.simulator import Simulator, seeded
from jvtorch.data.cohort import Cohort, Encoding
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.pilot import prepare
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import enough
from jvtorch.outcomes.checks import Check, Fitted
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Population
from jvtorch.values.disclosure import round_quantiles

REPLICATES, USUAL_VISITS = 200, 10  # a longer series counts as several subjects
OVERLAID, OVERLAY_BINS = 30, 40
DRAWS_TOGETHER = 10
STRAYS = 0.1  # a floor is still one with this many values below it for each that is on it
IN_ORDER = ("serial correlation", "variance, last visit less first")
WITHIN = ("skew within subjects", "heavy tails within subjects", "correlation of level and variance")


@dataclass(frozen=True)
class Checks:
    """The tables of `Fit.check`."""

    summary: pd.DataFrame
    subjects: pd.DataFrame | None
    marker: pd.DataFrame
    of_outcome: list[Check] = field(default_factory=list)  # what those rows of `summary` are about


def posterior_checks(result: Result, cohort: Cohort, seed: int) -> Checks:
    """All the checks of a fit."""
    blueprint, population = result.blueprint, result.population(_replicates(cohort))
    p_values, pairs = torch.zeros_like(cohort.outcome), []
    with seeded(seed) as random:
        simulator = Simulator(blueprint.with_outcome(OutcomeParameters()), cohort, random)
        statistics = _Statistics(blueprint, cohort, blueprint.joint.marker.mean(population.mean).mean(0))
        overlay, observed = _Overlay(blueprint, cohort), statistics.shape(cohort.marker)
        outcomes = _OutcomeChecks(blueprint, cohort, random)
        # Under a survival outcome, who has which visits depends on the effects, so new subjects would not compare.
        keeps_effects = blueprint.encoding.model.has_follow_up
        for draw, effects, tails in _fitted_effects(result, cohort, population, random):
            p_values += tails / len(population.mean)
            marker = overlay.add(simulator.draw(draw, effects if keeps_effects else None)[0].marker)
            found = outcomes.compare(draw, effects)
            own, replicated = ({check.name: value for check, value in each.items()} for each in found)
            pairs.append((observed | own, statistics.shape(marker) | replicated))
    p_values[cohort.counts == 0] = torch.nan
    subjects = pd.DataFrame({"visits": cohort.counts.numpy(), "p_value": p_values.numpy()}, cohort.ids)
    table = with_advice(check_table(pairs, statistics.notes, len(cohort.marker)), blueprint.encoding.model)
    return Checks(table, subjects, overlay.table(), list(found[0]))


def prior_checks(encoding: Encoding, cohort: Cohort, seed: int) -> Checks:
    """The data beside cohorts drawn from the prior."""
    blueprint = prepare(encoding, cohort)[0]
    statistics, overlay = (
        _Statistics(blueprint, cohort, blueprint.joint.marker.mean.origin),
        _Overlay(blueprint, cohort),
    )
    count = _replicates(cohort)
    name = "share with the event" if len(blueprint.encoding.outcome_levels) == 2 else "mean outcome"

    def summarise(marker: Tensor, outcome: Tensor) -> Rows:
        return statistics.scale(marker) | ({name: float(outcome.nanmean())} if blueprint.encoding.outcome else {})

    observed, pairs = summarise(cohort.marker, cohort.outcome), []
    with seeded(seed) as random:
        simulator, population = (
            Simulator(blueprint, cohort, random, exact=False),
            blueprint.prior().draw(count, random),
        )
        for index in range(count):
            data, _ = simulator.draw(population.select(slice(index, index + 1)))
            pairs.append((observed, summarise(overlay.add(data.marker), data.outcome)))
    return Checks(check_table(pairs, statistics.notes, len(cohort.marker)), None, overlay.table())


def _replicates(cohort: Cohort) -> int:
    return enough(REPLICATES, max(len(cohort.counts), len(cohort.marker) // USUAL_VISITS))


class _Statistics:
    """Summaries of a marker on the cohort's design. They use no draw of the parameters, so they are true tests."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort, mean: Tensor) -> None:
        self.regression, self.trend = SubjectRegression(blueprint, cohort), cohort.fixed @ mean
        self.spare = self.regression.freedom >= 2
        self.occasions = Occasions.of(cohort.tables, blueprint.encoding.time)
        later = self.occasions.later
        self.later = later[self.spare.numpy()[self.occasions.owner[later]]]
        self.lateness = np.zeros(len(self.occasions.owner))  # 1 at a subject's last time and -1 at its first
        self.lateness[self.later] += 1
        self.lateness[self.later - 1] -= 1
        self.notes = self._notes(blueprint.encoding)

    def _notes(self, encoding: Encoding) -> dict[str, str]:
        """Why the design rules a check out, and which column stands in for `time`."""
        notes, needed = {}, self.regression.design.shape[1] + 2
        if not (self.regression.freedom > 0).any():
            notes["median SD within subjects"] = f"needs subjects with {needed - 1} or more visits"
        if self.spare.sum() <= 2:
            notes |= dict.fromkeys(WITHIN + IN_ORDER, f"needs more subjects with {needed} or more visits")
        if encoding.time is None:
            return notes | dict.fromkeys(IN_ORDER, NO_ORDER)
        order = stand_in(encoding) if len(self.later) else f"needs visits at different values of {encoding.time}"
        return dict.fromkeys(IN_ORDER, order) | notes

    def shape(self, marker: Tensor) -> dict[str, float]:
        regression, centred = self.regression, marker - self.trend
        residual = regression.solve(centred)[1]
        squares = regression.total(residual.square()) / regression.freedom
        # A constant subject has no shape, and rounding error must not give it one.
        varies = self.spare & (squares > 1e-14 * centred.var())
        standard = (residual * squares.rsqrt()[regression.owner]).where(varies[regression.owner], 0)
        visits, standard_square = varies[regression.owner].sum(), standard.square()
        counts = np.unique(marker.numpy(), return_counts=True)[1]
        tails = np.quantile(marker.numpy(), [0.002, 0.03, 0.25, 0.75, 0.97, 0.998])
        by_time, square_by_time = (self.occasions.mean(each.numpy()) for each in (standard, standard_square))
        centred = (centred - centred.mean()) / centred.std()
        levels = regression.total(centred) / regression.counts
        with np.errstate(all="ignore"):
            return {
                "skew overall": float((centred.square() * centred).mean()),
                "skew within subjects": float((standard_square * standard).sum() / visits),
                "heavy tails within subjects": float(standard_square.square().sum() / visits),
                TAILS[0]: (tails[1] - tails[0]) / (tails[3] - tails[2]),
                PILES[0]: _pile(counts),
                TAILS[1]: (tails[5] - tails[4]) / (tails[3] - tails[2]),
                PILES[1]: _pile(counts[::-1]),
                "serial correlation": (
                    by_time[self.later - 1] @ by_time[self.later] / (len(self.later) and int(visits))
                ),
                "variance, last visit less first": (
                    square_by_time @ self.lateness / (len(self.later) and int(varies.sum()))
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


def _pile(counts: np.ndarray) -> float:
    """The largest share of visits at one value with no more than strays before it, from each value's count in order."""
    total = counts.cumsum()
    return counts[total <= (1 + STRAYS) * counts].max() / total[-1]


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.stack([first, second]).corrcoef()[0, 1]) if len(first) > 2 else np.nan


class _Overlay:
    """The densities of the observed marker and of the first replicates."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort) -> None:
        self.step, self.origin, self.name = (
            blueprint.floor.rounding,
            cohort.marker.median(),
            blueprint.encoding.marker.names[0],
        )
        self.limits, self.has_ratings = cohort.limits, blueprint.encoding.model.distribution == "ordinal"
        self.edges = _bin_edges(cohort, self.step)
        self.densities = {"observed": _density(cohort.marker, self.edges)}

    def add(self, marker: Tensor) -> Tensor:
        """Returns the replicate rounded like the data."""
        if self.step > 0 and not self.has_ratings:
            rounded = ((marker - self.origin) / self.step).round() * self.step + self.origin
            if self.limits is not None:  # only a censored value is at a limit, as the likelihood has it
                low, high = self.limits.T
                inside = rounded + self.step * (
                    (rounded <= low + 1e-6 * self.step).double() - (rounded >= high - 1e-6 * self.step).double()
                )
                rounded = inside.clamp(low, high).where((low < marker) & (marker < high), marker)
            marker = rounded
        if len(self.densities) <= OVERLAID:
            self.densities[f"replicate {len(self.densities)}"] = _density(marker, self.edges)
        return marker

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.densities, pd.Index((self.edges[1:] + self.edges[:-1]) / 2, name=self.name))


def _bin_edges(cohort: Cohort, step: float) -> np.ndarray:
    """Bins a little wider than the data's bulk, each a whole number of rounding steps."""
    marker = cohort.marker
    low, high = round_quantiles(marker.numpy(), [0.005, 0.995], cohort.tables.owner)
    if step > 0:  # onto the rounded values
        low += (float(marker.median()) - low + step / 2) % step - step / 2
    span = high - low or float(marker.std())
    width = 1.4 * span / OVERLAY_BINS
    width = max(1, round(width / step)) * step if step > 0 else width
    margin = np.ceil(0.2 * span / width)
    return low - step / 2 + width * np.arange(-margin, span / width + margin + 2)


def _density(marker: Tensor, edges: np.ndarray) -> np.ndarray:
    return np.histogram(marker.numpy(), len(edges) - 1, (edges[0], edges[-1]))[0] / (len(marker) * np.diff(edges))


def _fitted_effects(
    result: Result, cohort: Cohort, population: Population, random: np.random.Generator
) -> Iterator[tuple[Population, Tensor, Tensor]]:
    """Each draw, with one draw of every subject's (b, u) and the chi-square p-values (subjects,) there."""
    integrator = result.integrator(cohort)
    for start in range(0, len(population.mean), DRAWS_TOGETHER):
        draws = population.select(slice(start, start + DRAWS_TOGETHER))
        for index, (effects, tails) in enumerate(zip(*integrator.draw_effects(draws, random), strict=True)):
            yield draws.select(slice(index, index + 1)), effects, tails


class _OutcomeChecks:
    """Replicates the known outcomes, given each subject's fitted effects. Use it inside `seeded`."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort, random: np.random.Generator) -> None:
        self.joint, self.levels, self.random = blueprint.joint, blueprint.encoding.outcome_levels, random
        self.known = cohort.observations.known
        self.covariates = self.joint.outcome.standardise(cohort.covariates[self.known])
        self.traits, self.observed = blueprint.traits(cohort).select(self.known), cohort.observations.select(self.known)

    def compare(self, population: Population, effects: Tensor) -> list[dict[Check, float]]:
        """The statistics of the data and of one replicate, for a batch of one and (b, u) as (subjects, q + 1)."""
        outcome, family, seen = self.joint.outcome, self.joint.outcome.family, self.observed.arrays()
        if outcome.predictor is None:
            return [{}, {}]
        design = outcome.predictor.design(
            self.joint.latents(population, effects[self.known], self.traits), self.covariates
        )
        linear, planned = design @ outcome.coefficients(population)[0].T, family.replicable(self.observed, self.random)
        distribution = family.distribution(linear, outcome.own(population)[0][0], planned)
        replicate = family.with_value(planned, distribution.sample())
        fitted = Fitted(
            seen, self.levels, outcome.predictor.names, design.numpy(), linear.numpy(), distribution, self.random
        )
        with np.errstate(all="ignore"):
            return list(map(family.statistics(fitted), (seen, replicate.arrays())))
