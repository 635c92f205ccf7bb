"""The outcome formula's terms in a subject's own effects."""

import ast
import copy
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jvtorch.effects.layout import POWERS, EffectLayout, Layout
from jvtorch.errors import InputError
from jvtorch.formulas.design import Design, check_knots, check_knots_reach, knot_probabilities, spline_argument
from jvtorch.formulas.terms import VARIANCE_NAMES, Factor, Term, is_latent, variable_nodes, variables
from jvtorch.outcomes.expressions import evaluate
from jvtorch.outcomes.predictor import CurveFactor, Curves, Predictor

SAMPLE_POINTS = 2048


def is_latent_factor(factor: Factor) -> bool:
    """Whether a factor reads any of the subject's own effects."""
    return bool(factor.further) or any(map(is_latent, factor.variables))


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
    """Refuse a function of the subject's effects that cannot be evaluated."""
    for factor in (factor for term in terms for factor in term if is_latent_factor(factor)):
        if not all(map(is_latent, set(factor.variables) - set(factor.further))):
            raise InputError(f"{factor.text} mixes own effects and columns. Join them by a colon, as in sd:I(1 / age).")
        if factor.function == "rcs":
            check_knots(knot_setting(factor))
        try:
            evaluate(_expression(factor), dict.fromkeys(factor.variables, torch.ones((), dtype=torch.float64)))
        except NotImplementedError, ArithmeticError, ValueError, TypeError:
            raise InputError(
                f"Cannot use {factor.text}: own effects take only arithmetic, log, exp, sqrt and an outer rcs()."
            ) from None


def _is_affine(factor: Factor) -> bool:
    return not set(factor.variables) & {*VARIANCE_NAMES, *factor.further} and _degree(factor.tree) <= 1


def bent_names(terms: list[Term]) -> tuple[str, ...]:
    """Coefficients that, once given, leave the outcome linear in the rest. Each costs a dimension of quadrature."""
    latent = [list(filter(is_latent_factor, term)) for term in terms]
    bent = {name for term in latent for factor in term if not _is_affine(factor) for name in factor.variables}
    for term in latent:
        for factor in [factor for factor in term if not set(factor.variables) <= bent][:-1]:
            bent.update(factor.variables)
    return tuple(sorted(bent - {*VARIANCE_NAMES, *(name for term in terms for each in term for name in each.further)}))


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
    """For `evaluate`."""
    tree = copy.deepcopy(factor.tree.args[0] if factor.function == "rcs" else factor.tree)  # type: ignore[attr-defined]
    for node in variable_nodes(tree):
        node.id = node.id if node.id.isidentifier() else repr(node.id)
    return ast.unparse(tree)


def knot_setting(factor: Factor) -> int | list[float]:
    """The knots of `rcs(...)`, or their number."""
    assert isinstance(factor.tree, ast.Call)
    settings = factor.tree.args[1:] + [keyword.value for keyword in factor.tree.keywords]
    if len(settings) > 1 or any(keyword.arg != "knots" for keyword in factor.tree.keywords):
        raise InputError(f"In {factor.text}, rcs() takes one setting, `knots`.")
    return ast.literal_eval(settings[0]) if settings else 3


def choose_knots(terms: list[Term], centre: Tensor, covariance: Tensor, layout: EffectLayout) -> dict[str, list[float]]:
    """The knots of each spline in own effects: those given, or quantiles over Normal(`centre`, `covariance`)."""
    uniforms = torch.quasirandom.SobolEngine(len(centre)).draw(SAMPLE_POINTS, dtype=torch.float64)
    sd = covariance.diagonal().sqrt().clamp(min=1e-150)
    variances, axes = torch.linalg.eigh(covariance / sd.outer(sd))
    scale = sd[:, None] * axes * variances.relu().sqrt()
    # The first one's quantiles are exact.
    order = torch.tensor([layout.log_variance, *reversed(layout.linear.values()), *layout.further.values()])
    root = torch.linalg.qr(scale[order].T).R.T
    root = root * torch.where(root.diagonal() < 0, -1, 1)
    deviations = (torch.special.ndtri(uniforms + 0.5 / SAMPLE_POINTS) @ root.T)[:, order.argsort()]
    return knots_over(terms, centre, deviations, layout)


def knots_over(terms: list[Term], centre: Tensor, deviations: Tensor, layout: Layout) -> dict[str, list[float]]:
    """`choose_knots`, over a sample (size, latents) of deviations from `centre`."""
    sample, widened = (layout.named(centre + width * deviations) for width in (1, 2))
    variances = {each.place for each in layout.latents.values() if each.link in POWERS}
    reached = widened | {name: sample[name] for name in sample if layout.latents[name].place in variances}
    knots, offered = {}, ", ".join(name for name, each in layout.latents.items() if each.place not in variances)
    for factor in (factor for term in terms for factor in term if is_latent_factor(factor)):
        for name in factor.variables:
            if name not in sample:
                raise InputError(f"The outcome uses {name}, but the random terms give only {offered}.")
        values = evaluate(_expression(factor), sample).numpy()
        if not evaluate(_expression(factor), reached).isfinite().all() or _divides_by_zero(factor, reached):
            raise InputError(f"{factor.text} is not a finite number at every value that subjects may have.")
        if factor.function == "rcs":
            setting = knot_setting(factor)
            chosen = np.quantile(values, knot_probabilities(setting)).tolist() if isinstance(setting, int) else setting
            low, high = np.quantile(values, [0.005, 0.995])
            check_knots_reach(chosen, low, high, spline_argument(factor))
            knots[factor.text] = [float(knot) for knot in chosen]
    return knots


def _divides_by_zero(factor: Factor, values: dict[str, Tensor]) -> bool:
    for node in ast.walk(ast.parse(_expression(factor))):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.Pow):
            left, right = (torch.as_tensor(evaluate(ast.unparse(side), values)) for side in (node.left, node.right))
            divisor = right if isinstance(node.op, ast.Div) else left if right.min() < 0 else right.new_ones(())
            if divisor.min() < 0 < divisor.max():
                return True
    return False


@dataclass(frozen=True)
class _Option:
    """One column of one latent factor."""

    name: str
    curve: tuple[str, str, int] | None = None  # (expression, its spline's text or "", spline column)
    loadings: Tensor | None = None  # (q + 2,)
    multiplier: float = 1.0


def _options(
    factor: Factor, knots: dict[str, list[float]], meanings: dict[str, Tensor], bent: tuple[str, ...]
) -> list[_Option]:
    expression = _expression(factor)
    if _is_affine(factor) and not set(factor.variables) <= set(bent):
        values = evaluate(expression, meanings)  # at b = 0, then at each unit vector
        return [_Option(factor.text, loadings=torch.cat([values[:1], values[1:] - values[0]]))]
    if factor.function != "rcs":
        return [_Option(factor.text, (expression, "", 0))]
    places, name = knots[factor.text], spline_argument(factor)
    bends = [
        _Option(name + "'" * (index + 1), (expression, factor.text, index), None, (places[-1] - places[0]) ** 3)
        for index in range(len(places) - 2)
    ]
    return [_Option(name, (expression, "", 0)), *bends]


def build_predictor(
    terms: list[Term],
    design: Design,
    scaling: Tensor,
    layout: Layout,
    knots: dict[str, list[float]],
    own_level: bool,
) -> Predictor:
    """`design` holds the observed parts, with their means and SDs in `scaling`. See `Curves` for `own_level`."""
    mixing = torch.cat([scaling[0][:, None], scaling[1].diag()[:, scaling[1] > 0]], 1)
    effects = dict(zip(layout.linear, torch.eye(len(layout.linear), dtype=torch.float64), strict=True))
    meanings = {name: torch.cat([weights.new_zeros(1), weights]) for name, weights in effects.items()}
    size, bent = len(effects), bent_names(terms)
    constant = torch.eye(1 + size, dtype=torch.float64)[0]
    names, sources, products, loadings, has_coefficients = [], [], [], [], []
    for source, (name, owner) in enumerate(zip(design.names, design.owners, strict=True)):
        latent = list(filter(is_latent_factor, terms[owner]))
        for options in itertools.product(*(_options(factor, knots, meanings, bent) for factor in latent)):
            filled = name
            for factor, option in zip(latent, options, strict=True):
                filled = filled.replace(_placeholder(factor), option.name)
            affine = next((option.loadings for option in options if option.loadings is not None), constant)
            names.append(filled)
            sources.append(source)
            has_coefficients.append(any(name in effects for factor in latent for name in factor.variables))
            products.append(tuple(sorted(option.curve for option in options if option.curve)))
            loadings.append(affine * float(np.prod([option.multiplier for option in options])))

    parts = sorted(set(products))
    factors = sorted({curve for part in parts for curve in part})
    membership = torch.tensor([[product == part for product in products] for part in parts], dtype=torch.float64)
    has_slopes = membership @ torch.stack(loadings)[:, 1:].abs().sum(1) > 0
    curves = Curves(
        tuple(
            CurveFactor(expression, torch.tensor(knots[spline], dtype=torch.float64) if spline else None, column)
            for expression, spline, column in factors
        ),
        tuple(tuple(map(factors.index, part)) for part in parts),
        tuple(has_slopes.tolist()),
        bent,
        own_level and "level" in variables(terms),
    )
    directions = torch.cat([constant.new_zeros(0, size), *(effects[name][None] for name in bent)])
    fields = torch.stack(loadings), mixing[sources], directions, torch.tensor(has_coefficients)
    return Predictor(tuple(names), layout, curves, membership, *fields)
