"""Predictive checks: the paper's, which reuse each subject's fitted effects, and sharper ones on new subjects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from jvtorch.analysis.checks.advice import with_advice
from jvtorch.analysis.checks.markers import MarkerStatistics, Overlay
from jvtorch.analysis.checks.outcomes import OutcomeChecks
from jvtorch.analysis.checks.table import EXTREME_DISTANCE, Rows, check_table
from jvtorch.analysis.parts import by_part
from jvtorch.analysis.simulation.simulator import Simulator, seeded, simulator_of
from jvtorch.data.cohort import Cohort
from jvtorch.data.composite import AnyCohort, AnyEncoding
from jvtorch.fitting.blueprint import Blueprint
from jvtorch.fitting.composite import evenly
from jvtorch.fitting.preparing import prepare
from jvtorch.fitting.result import Result
from jvtorch.integrals.base import enough
from jvtorch.outcomes.checks import Check
from jvtorch.outcomes.parameters import OutcomeParameters
from jvtorch.parameters.blocks import Population

REPLICATES, USUAL_VISITS = 200, 10  # a longer series counts as several subjects
DRAWS_TOGETHER = 10
QUICK_REPLICATES, QUICK_VISITS, QUICK_DISTANCE = 24, 25_000, 4.5  # fewer replicates measure their own spread less well


class MarkerChecks(NamedTuple):
    """One marker's tables."""

    summary: pd.DataFrame
    subjects: pd.DataFrame
    marker: pd.DataFrame


class OutcomeTable(NamedTuple):
    """One outcome's."""

    summary: pd.DataFrame
    about: list[Check]  # its rows


@dataclass(frozen=True)
class Checks:
    """By prefix."""

    markers: dict[str, MarkerChecks]
    outcomes: dict[str, OutcomeTable]

    def table(self, name: str = "summary") -> pd.DataFrame:
        """See `Fit.check`."""
        if name != "summary":
            return by_part({prefix: getattr(each, name).copy() for prefix, each in self.markers.items()}, "marker")
        parts: list[tuple[str, MarkerChecks | OutcomeTable]] = [*self.markers.items(), *self.outcomes.items()]
        return pd.concat([each.summary.add_prefix(prefix, axis=0) for prefix, each in parts])


class _Replicates:
    """Gathers one marker's."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort, mean: Tensor, of_shape: bool) -> None:
        self.blueprint, self.cohort, self.statistics = blueprint, cohort, MarkerStatistics(blueprint, cohort, mean)
        self.measure, self.overlay = (
            self.statistics.shape if of_shape else self.statistics.scale,
            Overlay(blueprint, cohort),
        )
        self.observed, self.pairs = self.measure(cohort.marker), list[tuple[Rows, Rows]]()

    def add(self, replicate: Cohort) -> None:
        self.pairs.append((self.observed, self.measure(self.overlay.add(replicate.marker))))

    def tables(self, p_values: Tensor, distance: float = EXTREME_DISTANCE) -> MarkerChecks:
        counts, table = (
            self.cohort.counts,
            check_table(self.pairs, self.statistics.notes, len(self.cohort.marker), distance),
        )
        subjects = {"visits": counts.numpy(), "p_value": p_values.where(counts > 0, torch.nan).numpy()}
        table = with_advice(table, self.blueprint.encoding.model)
        return MarkerChecks(table, pd.DataFrame(subjects, self.cohort.ids), self.overlay.table())


def posterior_checks(result: Result, cohort: AnyCohort, seed: int) -> Checks:
    """All the checks of a fit."""
    blueprint, joint, population = result.blueprint, result.blueprint.joint, result.population(_replicates(cohort))
    p_values, compared = torch.zeros(len(cohort.ids), len(cohort.markers), dtype=torch.float64), []
    with seeded(seed) as random:
        simulators, markers = _marker_replicates(result, cohort, population, random)
        outcomes = OutcomeChecks(blueprint, cohort, random)
        # Under a survival outcome, who has which visits depends on the effects, so new subjects would not compare.
        keeps_effects = blueprint.encoding.model.has_follow_up
        for draw, effects, tails in _fitted_effects(result, cohort, population, random):
            p_values += tails / len(population.mean)
            for index, own in enumerate(joint.split_effects(effects)):
                markers[index].add(
                    simulators[index].draw(joint.marginal(draw, index), own if keeps_effects else None)[0]
                )
            compared.append(outcomes.compare(draw, effects))
    return Checks(
        {prefix: each.tables(own) for prefix, each, own in zip(result.markers, markers, p_values.T, strict=True)},
        {prefix: _outcome_table([each[place] for each in compared]) for place, prefix in enumerate(result.outcomes)},
    )


def quick_checks(result: Result, cohort: AnyCohort) -> dict[str, str]:
    """The markers' checks that fail on a few replicates of some subjects, each with its note."""
    if (count := len(cohort.ids) * QUICK_VISITS // int(cohort.counts.sum())) < len(cohort.ids):
        cohort = cohort.select(evenly(np.ones(len(cohort.ids), bool), max(1, count)))
    joint, population = result.blueprint.joint, result.population(min(REPLICATES, QUICK_REPLICATES))
    with seeded(0) as random:
        simulators, markers = _marker_replicates(result, cohort, population, random)
        fitted = None
        if result.blueprint.encoding.model.has_follow_up:
            fitted = result.integrator(cohort).draw_effects(population, random)[0]
        for at in range(len(population.mean)):
            draw = population.select(slice(at, at + 1))
            for index, (simulator, marker) in enumerate(zip(simulators, markers, strict=True)):
                own = None if fitted is None else joint.split_effects(fitted[at])[index]
                marker.add(simulator.draw(joint.marginal(draw, index), own)[0])
    tables = [each.tables(torch.tensor(torch.nan), QUICK_DISTANCE) for each in markers]
    return failed_notes(Checks(dict(zip(result.markers, tables, strict=True)), {}).table())


def failed_notes(table: pd.DataFrame) -> dict[str, str]:
    """From the table of `Fit.check`."""
    return table.loc[~table["passed"].fillna(True), "note"].to_dict()


def _marker_replicates(
    result: Result, cohort: AnyCohort, population: Population, random: np.random.Generator
) -> tuple[list[Simulator], list[_Replicates]]:
    simulators, markers, draws = [], [], result.blueprint.joint.marker_populations(population)
    for part, own, each in zip(result.blueprint.markers, cohort.markers, draws, strict=True):
        simulators.append(Simulator(part.with_outcome(OutcomeParameters()), own, random))
        markers.append(_Replicates(part, own, part.joint.marker.mean(each.mean).mean(0), of_shape=True))
    return simulators, markers


def _outcome_table(pairs: list[list[dict[Check, float]]]) -> OutcomeTable:
    named = [[{check.name: value for check, value in each.items()} for each in pair] for pair in pairs]
    return OutcomeTable(check_table([(own, other) for own, other in named], {}, 0), list(pairs[0][0]))


def prior_checks(encoding: AnyEncoding, cohort: AnyCohort, seed: int) -> Checks:
    """The data beside cohorts drawn from the prior."""
    blueprint, count, drawn = prepare(encoding, cohort)[0], _replicates(cohort), []
    parts = zip(blueprint.markers, cohort.markers, strict=True)
    markers = [_Replicates(part, own, part.joint.marker.mean.origin, of_shape=False) for part, own in parts]

    def outcomes(data: AnyCohort) -> list[dict[Check, float]]:
        names = (
            "share with the event" if len(each.outcome_levels) == 2 else "mean outcome" for each in encoding.outcomes
        )
        return [{Check(name): float(own.outcome.nanmean())} for name, own in zip(names, data.outcomes, strict=True)]

    with seeded(seed) as random:
        simulator, population = simulator_of(blueprint, cohort, random, False), blueprint.prior().draw(count, random)
        for index in range(count):
            data, _ = simulator.draw(population.select(slice(index, index + 1)))
            drawn.append(outcomes(data))
            for each, own in zip(markers, data.markers, strict=True):
                each.add(own)
    observed = enumerate(zip(encoding.model.outcomes, outcomes(cohort), strict=True))
    return Checks(
        {
            prefix: each.tables(torch.tensor(torch.nan))
            for prefix, each in zip(encoding.model.markers, markers, strict=True)
        },
        {prefix: _outcome_table([[own, each[place]] for each in drawn]) for place, (prefix, own) in observed},
    )


def _replicates(cohort: AnyCohort) -> int:
    return enough(REPLICATES, max(len(cohort.counts), int(cohort.counts.sum()) // USUAL_VISITS))


def _fitted_effects(
    result: Result, cohort: AnyCohort, population: Population, random: np.random.Generator
) -> Iterator[tuple[Population, Tensor, Tensor]]:
    """Each draw, with one draw of every subject's (b, u) and the chi-square p-values (subjects, markers) there."""
    integrator = result.integrator(cohort)
    for start in range(0, len(population.mean), DRAWS_TOGETHER):
        draws = population.select(slice(start, start + DRAWS_TOGETHER))
        for index, (effects, tails) in enumerate(zip(*integrator.draw_effects(draws, random), strict=True)):
            yield draws.select(slice(index, index + 1)), effects, tails
