"""Simulate cohorts from the full Pyro model."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor

from jvtorch.blueprint import Blueprint
from jvtorch.data import columns
from jvtorch.data.cohort import Cohort, Encoding, read_cohort
from jvtorch.data.latent import choose_knots
from jvtorch.data.specification import Specification
from jvtorch.data.syntax import Factor, variable_nodes
from jvtorch.data.tables import indexed_columns
from jvtorch.density.expressions import evaluate
from jvtorch.density.integral import Structure
from jvtorch.density.parameters import Population
from jvtorch.density.pyro_models import sample_subjects
from jvtorch.density.reduction import length_blocks, pad
from jvtorch.errors import InputError, require_known
from jvtorch.options import require_count
from jvtorch.pilot import draft_blueprint
from jvtorch.result import Result


@contextmanager
def seeded(seed: int | None) -> Iterator[np.random.Generator]:
    """Pyro draws from torch's global generator, so seed that and put it back afterwards."""
    if seed is not None:
        require_count("seed", seed, 0, 2**63 - 1)
    random = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]), pyro.validation_enabled(False), torch.no_grad():
        torch.default_generator.manual_seed(int(random.integers(2**63)))
        yield random


class Simulator:
    """Draws new subjects for a cohort's design. Use it inside `seeded`."""

    def __init__(self, blueprint: Blueprint, cohort: Cohort) -> None:
        self.cohort, self.effects = cohort, blueprint.maps.effects
        self.structure = Structure(blueprint.maps, cohort.marker.new_zeros(0, 0), blueprint.outcome_terms()[0])
        starts, rows = cohort.counts.cumsum(0) - cohort.counts, torch.arange(len(cohort.marker))
        self.blocks = []
        for block in length_blocks(cohort.counts, cohort.fixed.shape[1]):
            places, mask = pad(rows, starts[block], cohort.counts[block])
            self.blocks.append(
                (block, places[mask], blueprint.padded(cohort, block)._replace(marker=None, outcome=None))
            )

    def draw(self, population: Population, index: int = 0) -> tuple[Cohort, Tensor]:
        """A cohort from one of the population's draws, and its subjects' true (b, u), (subjects, q + 1)."""
        chosen = Population(*(field[index : index + 1] for field in population))
        marker, outcome = torch.empty_like(self.cohort.marker), torch.empty_like(self.cohort.outcome)
        effects = marker.new_empty(len(outcome), self.effects)
        for block, places, padded in self.blocks:
            effects[block], values, outcome[block] = sample_subjects(self.structure, chosen, padded)
            marker[places] = values[padded.mask]
        return replace(
            self.cohort, marker=marker, outcome=outcome.where(self.cohort.outcome.isfinite(), torch.nan)
        ), effects


def simulate_values(
    model: Specification,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    values: Mapping[str, float],
    seed: int | None,
) -> pd.DataFrame:
    """See `JointModel.simulate`."""
    outcome = model.outcome_response.text if model.outcome_response else None
    model = replace(model, reference={name: level for name, level in model.reference.items() if name != outcome})
    frame, subjects = _with_stand_ins(model, visits, subjects)
    encoding, cohort = read_cohort(model, frame, subjects)
    blueprint, population = at_values(encoding, cohort, values)
    with seeded(seed):
        return _fill(model, frame, Simulator(blueprint, cohort).draw(population)[0], ("0", "1"))


def simulate_fit(result: Result, visits: pd.DataFrame, subjects: pd.DataFrame | None, seed: int | None) -> pd.DataFrame:
    """See `Fit.simulate`."""
    encoding = result.blueprint.encoding
    frame, subjects = _with_stand_ins(encoding.model, visits, subjects)
    cohort = encoding.cohort(encoding.tables(frame, subjects, with_outcome=False))
    cohort = replace(cohort, outcome=0 * cohort.covariates.sum(1))
    with seeded(seed) as random:
        population = result.population()
        drawn, _ = Simulator(result.blueprint, cohort).draw(population, int(random.integers(len(population.mean))))
    return _fill(encoding.model, frame, drawn, encoding.outcome_levels or ("0", "1"))


def at_values(encoding: Encoding, cohort: Cohort, values: Mapping[str, float]) -> tuple[Blueprint, Population]:
    """A blueprint and a population for parameters given by name. Correlations left out are zero."""
    try:
        values = {name: float(value) for name, value in dict(values).items()}
    except (TypeError, ValueError):
        raise InputError("The values must be a mapping from parameter names to numbers.") from None
    draft = draft_blueprint(encoding, cohort)
    spread = values.get("log_variance[Intercept]", 0.0), values.get("random_sd[log_variance]", 1.0)
    draft = replace(draft, knots=choose_knots(encoding.model.outcome_terms, *spread))
    identity = torch.eye(len(draft.outcome_terms()[1]), dtype=torch.float64)
    maps = draft.maps._replace(outcome_basis=identity, outcome_blur=0 * identity, outcome_is_latent=identity.diagonal())
    names = draft.names
    require_known("parameter", values, names)
    if missing := [name for name in names if name not in values and not name.startswith("random_corr")]:
        raise InputError(f"Simulating needs a value for {', '.join(missing)}.")
    for name, value in values.items():
        if not math.isfinite(value) or (name.startswith("random_sd") and value <= 0):
            raise InputError(f"{name} cannot be {value}.")
    try:
        population = maps.restore(identity.new_tensor([[values.get(name, 0.0) for name in names]]))
    except torch.linalg.LinAlgError:
        raise InputError("The values of random_corr do not form a correlation matrix.") from None
    return replace(draft, maps=maps), population


def _with_stand_ins(
    model: Specification, visits: pd.DataFrame, subjects: pd.DataFrame | None
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The design with harmless values in the columns to be simulated. A marker that is missing stays missing."""
    frame = indexed_columns(visits, "visits", model.subject).copy()
    name = model.marker_response.variables[0]
    stand_in = _invert(model.marker_response, 1 + np.arange(len(frame)) / max(1, len(frame)))
    observed = columns.tidy(frame[name]).notna() if name in frame else np.False_
    frame[name] = np.where(observed, stand_in, np.nan) if observed.any() else stand_in
    if model.outcome_response is not None:
        if not isinstance(model.outcome_response.tree, ast.Name):
            raise InputError(f"Simulating needs a column as the outcome, not {model.outcome_response.text}.")
        outcome = model.outcome_response.text
        frame[outcome] = pd.factorize(frame[model.subject])[0] % 2
        subjects = subjects.drop(columns=outcome, errors="ignore") if isinstance(subjects, pd.DataFrame) else subjects
    return frame, subjects


def _fill(model: Specification, frame: pd.DataFrame, cohort: Cohort, levels: tuple[str, str]) -> pd.DataFrame:
    marker = np.full(len(frame), np.nan)
    marker[cohort.tables.rows] = _invert(model.marker_response, cohort.marker.numpy())
    frame[model.marker_response.variables[0]] = marker
    if model.outcome_response is not None:
        codes = np.append(cohort.outcome.nan_to_num(-1).long(), -1)[cohort.tables.row_owner]
        coded = pd.Series(levels, dtype="str")
        if pd.to_numeric(coded, errors="coerce").notna().all():
            coded = pd.to_numeric(coded)
        frame[model.outcome_response.text] = coded.reindex(codes).array
    return frame


def _invert(response: Factor, values: np.ndarray) -> np.ndarray:
    """The column that gives these values of the formula's left side. Below a root's or power's range it is zero."""
    node = response.tree
    while not isinstance(node, ast.Name):
        match node:
            case ast.Call(func=ast.Name(id=name), args=[node]) if name in _INVERSES:
                values = _INVERSES[name](values)
            case ast.UnaryOp(op=ast.USub(), operand=node):
                values = -values
            case ast.BinOp(left=left, op=op, right=right) if (
                type(op) in _UNDO and not variable_nodes(right) and (number := _number(right))
            ):
                node, values = left, _UNDO[type(op)](values, number)
            case ast.BinOp(left=ast.Constant(value=float() as number), op=ast.Add() | ast.Mult() as op, right=node):
                values = _UNDO[type(op)](values, number)
            case _:
                raise InputError(f"Cannot simulate through {response.text}. Make it a column of its own.")
    return values


def _number(node: ast.expr) -> float:
    return float(evaluate(ast.unparse(node), {}))


_INVERSES: dict[str, Callable[..., np.ndarray]] = {
    "I": np.positive,
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda values: 10**values,
    "log1p": np.expm1,
    "sqrt": lambda values: values.clip(0) ** 2,
}
_UNDO: dict[type, Callable[..., np.ndarray]] = {
    ast.Add: np.subtract,
    ast.Sub: np.add,
    ast.Mult: np.divide,
    ast.Div: np.multiply,
    ast.Pow: lambda values, power: np.power(values.clip(0 if power > 0 else 1e-12), 1 / power),
}
