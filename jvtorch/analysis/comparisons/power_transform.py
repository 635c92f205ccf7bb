"""How the findings depend on the marker's power transform."""

import ast
import math
import numbers
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

from jvtorch.analysis.comparisons.comparators import require_plain
from jvtorch.analysis.contrasts import effects
from jvtorch.analysis.robustness.editing import with_counted_knots
from jvtorch.data.cohort import encode_cohort
from jvtorch.data.composite_tables import as_the_data_need
from jvtorch.data.reading import read_cohort
from jvtorch.errors import ConvergenceWarning, InputError
from jvtorch.fitting.keeper import Keeper
from jvtorch.fitting.options import Options
from jvtorch.fitting.pilot import fit_marker
from jvtorch.fitting.run import fit_cohort
from jvtorch.formulas.composite import Model
from jvtorch.formulas.specification import Specification
from jvtorch.formulas.terms import Factor
from jvtorch.markers.reduction import rounding_step
from jvtorch.outcomes.expressions import evaluate

SEARCHED = (-1.0, 3.0)
LEAST_WITH_ZEROS = 0.1
LIKELIHOOD_SUBJECTS = 20_000


def power_sensitivity(
    given: Model,
    visits: pd.DataFrame,
    subjects: pd.DataFrame | None,
    powers: Sequence[float] | None,
    options: Options,
) -> pd.DataFrame:
    """See `JointModel.power_sensitivity`."""
    model = require_plain(as_the_data_need(given, visits, subjects), "power_sensitivity")
    if model.outcome is None:
        raise InputError("The sensitivity of the outcome's effects needs a model with an outcome.")
    if model.transform or model.distribution == "ordinal":
        raise InputError("This model learns the marker's scale itself, so no power of the marker would change it.")
    own = _written_power(model.marker_response)
    raw = (plain := read_cohort(_with_power(model, 1), visits, subjects)[1].markers[0]).marker
    name, values = model.marker_response.variables[0], raw.numpy()
    if values.min() < 0:
        raise InputError(f"A power transform needs a marker of zero or more, but {name} reaches {values.min():g}.")
    is_exact = np.full(len(values), True) if plain.limits is None else (raw[:, None] != plain.limits).all(1).numpy()
    zeros, positive = int((values == 0).sum()), values[(values > 0) & is_exact]  # a censored value has no Jacobian

    @cache
    def log_likelihood(power: float) -> float:
        """Of the untransformed marker, at the marker model's mode."""
        encoding, cohort = encode_cohort(_with_power(model, power), visits, subjects)
        mode = fit_marker(encoding, cohort, LIKELIHOOD_SUBJECTS)
        jacobian = len(positive) * math.log(abs(power) or 1) + (power - 1) * np.log(positive).sum()
        # A zero stands for anything below half a rounding step, where the slope is finite on average.
        if exact_zeros := int((values[is_exact] == 0).sum()):
            jacobian += exact_zeros * (power - 1) * math.log(rounding_step(raw, None) / 2)
        return mode.log_likelihood + jacobian * float(cohort.counts[mode.sample].sum()) / len(values)

    bounds = (LEAST_WITH_ZEROS if zeros else SEARCHED[0], SEARCHED[1])
    found = minimize_scalar(
        lambda power: -log_likelihood(round(float(power), 2)), bounds=bounds, options={"xatol": 0.02}
    )
    best = round(float(found.x), 2) + 0.0
    if powers is not None and not all(isinstance(power, numbers.Real) and abs(power) <= 10 for power in powers):
        raise InputError(f"`powers` is a list of numbers from -10 to 10; it is {powers!r}.")
    chosen = sorted({*map(float, (0.5, 1, own) if powers is None else powers), best})
    if zeros and chosen[0] <= 0:
        raise InputError(f"{name} has zeros, so its powers must be positive.")

    tables = {}
    for power in chosen:
        result, _ = fit_cohort(*encode_cohort(_with_power(model, power), visits, subjects), Keeper(options))
        if result.problems:
            warnings.warn(
                f"At power {power:g} the fit has not converged: {'; '.join(result.problems)}.",
                ConvergenceWarning,
                stacklevel=4,
            )
        table = effects(result, None, percentiles=(90, 10))
        tables[power] = table.assign(
            marker_log_likelihood=log_likelihood(power), recommended=power == best, converged=not result.problems
        )
    return pd.concat(tables, names=["power"])


def _written_power(response: Factor) -> float:
    match response.tree:
        case ast.Name():
            return 1.0
        case ast.Call(func=ast.Name(id="log" | "log2" | "log10" | "sqrt" as name), args=[ast.Name()]):
            return 0.5 if name == "sqrt" else 0.0
        case ast.Call(func=ast.Name(id="I"), args=[ast.BinOp(left=ast.Name(), op=ast.Pow(), right=power)]) if (
            len(response.variables) == 1
        ):
            return float(evaluate(ast.unparse(power), {}))
    raise InputError(f"Powers are tried on a column, its log or its power, but the marker is {response.text}.")


def _with_power(model: Specification, power: float) -> Specification:
    """The model on another scale. Priors, knots and rounding given on the old scale give way to the defaults."""
    name = f"`{model.marker_response.variables[0]}`"
    left = f"log({name})" if power == 0 else f"I({'-' * (power < 0)}{name} ** {power!r})"
    outcome = with_counted_knots(str(model.outcome), model)
    return replace(model, marker=f"{left} ~{model.marker.split('~', 1)[1]}", outcome=outcome, priors={}, rounding=None)
