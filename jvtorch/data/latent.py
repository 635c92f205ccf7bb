"""The outcome formula's terms in a subject's own effects."""

import ast
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jvtorch.data.design import Design, check_knots, check_knots_reach, knot_probabilities, spline_argument
from jvtorch.data.specification import VARIANCE_NAMES, is_latent
from jvtorch.data.syntax import Factor, Term
from jvtorch.density.expressions import evaluate
from jvtorch.density.predictor import Curves, Predictor, VarianceFactor
from jvtorch.errors import InputError


def is_latent_factor(factor: Factor) -> bool:
    """Whether a factor reads any of the subject's own effects."""
    return any(map(is_latent, factor.variables))


def with_placeholders(terms: list[Term]) -> list[Term]:
    """The terms with each latent factor as a column of its own, for formulaic to name and to code around.

    Filled with ones, these leave each design column holding its observed part alone.
    """
    return [
        tuple(
            Factor(_placeholder(each), ast.Name(_placeholder(each))) if is_latent_factor(each) else each
            for each in term
        )
        for term in terms
    ]


def _placeholder(factor: Factor) -> str:
    return f"<{factor.text}>"


def placeholders(terms: list[Term]) -> list[str]:
    """The columns that `with_placeholders` expects to be ones."""
    return [_placeholder(factor) for term in terms for factor in term if is_latent_factor(factor)]


def check_latent_terms(terms: list[Term]) -> None:
    """Refuse an outcome that is not linear in the subject's coefficients."""
    for term in terms:
        latent = list(filter(is_latent_factor, term))
        for factor in latent:
            _check_factor(factor)
        if sum(not _is_variance(factor) for factor in latent) > 1:
            raise _not_linear(":".join(factor.text for factor in term))


def _is_variance(factor: Factor) -> bool:
    return all(name in VARIANCE_NAMES for name in factor.variables)


def _not_linear(text: str) -> InputError:
    return InputError(
        f"The outcome must be linear in b0, b1, ... and level, but has {text}. Any curve in the variance is fine."
    )


def _check_factor(factor: Factor) -> None:
    if not _is_variance(factor) and any(not is_latent(name) or name in VARIANCE_NAMES for name in factor.variables):
        raise InputError(f"Write {factor.text} as an interaction, with colons: {':'.join(factor.variables)}.")
    if factor.function == "rcs":
        check_knots(knot_setting(factor))
    try:
        evaluate(_expression(factor), dict.fromkeys(factor.variables, torch.ones((), dtype=torch.float64)))
    except (NotImplementedError, ArithmeticError, ValueError, TypeError):
        raise InputError(
            f"Cannot use {factor.text}: own effects take only arithmetic, log, exp, sqrt and an outer rcs()."
        ) from None
    if not _is_variance(factor) and _degree(factor.tree) > 1:
        raise _not_linear(factor.text)


def _degree(node: ast.expr) -> float:
    """0 for a constant, 1 for an affine function of the names, and more for anything else."""
    match node:
        case ast.Constant():
            return 0
        case ast.Name():
            return 1
        case ast.UnaryOp(operand=inner) | ast.Call(func=ast.Name(id="I"), args=[inner]):
            return _degree(inner)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub(), right=right):
            return max(_degree(left), _degree(right))
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return _degree(left) + _degree(right)
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _degree(left) + 2 * _degree(right)
        case ast.BinOp(left=left, right=right):
            return 2 * (_degree(left) + _degree(right))
        case ast.Call(args=[inner, *_]):
            return 2 * _degree(inner)
    return 2


def _expression(factor: Factor) -> str:
    return spline_argument(factor) if factor.function == "rcs" else ast.unparse(factor.tree)


def knot_setting(factor: Factor) -> int | list[float]:
    """The knots of `rcs(...)`, or their number."""
    assert isinstance(factor.tree, ast.Call)
    settings = factor.tree.args[1:] + [keyword.value for keyword in factor.tree.keywords]
    if len(settings) > 1 or any(keyword.arg != "knots" for keyword in factor.tree.keywords):
        raise InputError(f"In {factor.text}, rcs() takes one setting, `knots`.")
    return ast.literal_eval(settings[0]) if settings else 3


def choose_knots(terms: list[Term], log_variance_mean: float, log_variance_sd: float) -> dict[str, list[float]]:
    """The knots of each spline in the variance: those given, or quantiles over the population of subjects."""
    scores = torch.special.ndtri((torch.arange(2000, dtype=torch.float64) + 0.5) / 2000)
    log_variance = log_variance_mean + log_variance_sd * scores
    knots = {}
    for factor in (factor for term in terms for factor in term if _is_variance(factor)):
        curves = Curves((VarianceFactor(_expression(factor)),), ((0,),), (False,))
        values = curves(log_variance, log_variance.exp())[0][0].numpy()
        if not np.isfinite(values).all():
            raise InputError(f"{factor.text} is not a finite number at every variance that subjects may have.")
        if factor.function == "rcs":
            setting = knot_setting(factor)
            chosen = np.quantile(values, knot_probabilities(setting)).tolist() if isinstance(setting, int) else setting
            low, high = np.quantile(values, [0.005, 0.995])
            check_knots_reach(chosen, low, high, _expression(factor))
            knots[factor.text] = [float(knot) for knot in chosen]
    return knots


@dataclass(frozen=True)
class _Option:
    """One column of one latent factor."""

    name: str
    curve: tuple[str, str, int] | None = None  # (expression, its spline's text or "", spline column)
    loadings: Tensor | None = None  # (1 + q,)
    multiplier: float = 1.0


def _options(factor: Factor, knots: dict[str, list[float]], meanings: dict[str, Tensor]) -> list[_Option]:
    expression = _expression(factor)
    if not _is_variance(factor):
        for name in factor.variables:
            if name not in meanings:
                raise InputError(f"The outcome uses {name}, but the random terms give only {', '.join(meanings)}.")
        values = evaluate(expression, meanings)  # at b = 0, then at each unit vector
        return [_Option(factor.text, loadings=torch.cat([values[:1], values[1:] - values[0]]))]
    if factor.function != "rcs":
        return [_Option(factor.text, (expression, "", 0))]
    places = knots[factor.text]
    bends = [
        _Option(expression + "'" * (index + 1), (expression, factor.text, index), None, (places[-1] - places[0]) ** 3)
        for index in range(len(places) - 2)
    ]
    return [_Option(expression, (expression, "", 0)), *bends]


def build_predictor(
    family: str,
    terms: list[Term],
    design: Design,
    mixing: Tensor,
    effects: dict[str, Tensor],
    knots: dict[str, list[float]],
) -> tuple[Predictor, list[str]]:
    """The predictor and its columns' names.

    `design` holds the observed parts, which `mixing` (its columns, k) recovers from standardised covariates.
    `effects` gives b0, b1, ... and level as weights (q,) on b.
    """
    meanings = {name: torch.cat([weights.new_zeros(1), weights]) for name, weights in effects.items()}
    constant = torch.eye(len(meanings["level"]), dtype=torch.float64)[0]
    names, sources, products, loadings = [], [], [], []
    for source, (name, owner) in enumerate(zip(design.names, design.owners, strict=True)):
        latent = list(filter(is_latent_factor, terms[owner]))
        for options in itertools.product(*(_options(factor, knots, meanings) for factor in latent)):
            filled = name
            for factor, option in zip(latent, options, strict=True):
                filled = filled.replace(_placeholder(factor), option.name)
            affine = next((option.loadings for option in options if option.loadings is not None), constant)
            names.append(filled)
            sources.append(source)
            products.append(tuple(sorted(option.curve for option in options if option.curve)))
            loadings.append(affine * float(np.prod([option.multiplier for option in options])))

    parts = sorted(set(products))
    factors = sorted({curve for part in parts for curve in part})
    membership = torch.tensor([[product == part for product in products] for part in parts], dtype=torch.float64)
    has_slopes = membership @ torch.stack(loadings)[:, 1:].abs().sum(1) > 0
    curves = Curves(
        tuple(
            VarianceFactor(expression, torch.tensor(knots[spline], dtype=torch.float64) if spline else None, column)
            for expression, spline, column in factors
        ),
        tuple(tuple(map(factors.index, part)) for part in parts),
        tuple(has_slopes.tolist()),
    )
    return Predictor(family, curves, membership, torch.stack(loadings), mixing[sources]), names
