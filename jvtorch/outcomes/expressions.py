"""Arithmetic on a subject's latent values, and the restricted cubic spline."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS = ("log", "log2", "log10", "log1p", "exp", "sqrt")


@cache
def parse(expression: str) -> ast.expr:
    """The syntax tree of one expression."""
    return ast.parse(expression.strip(), mode="eval").body


def evaluate(expression: str, values: Mapping[str, Tensor]) -> Tensor:
    """Evaluate arithmetic on the named tensors. A name may be in quotes. Anything else raises `NotImplementedError`."""
    return _visit(parse(expression), values)


def names_in(expression: str) -> list[str]:
    """Its names, with those of its functions."""
    nodes = list(ast.walk(parse(expression)))
    quoted = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return [node.id for node in nodes if isinstance(node, ast.Name)] + quoted


def _visit(node: ast.expr, values: Mapping[str, Tensor]) -> Any:
    # Not a closure: one that calls itself would keep `values` alive until a full garbage collection.
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=name) | ast.Constant(value=str() as name):
            return values[name]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_visit(left, values), _visit(right, values))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_visit(operand, values))
        case ast.Call(func=ast.Name(id="I"), args=[argument], keywords=[]):
            return _visit(argument, values)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[argument], keywords=[]) if (
            name in FUNCTIONS
        ):
            value = _visit(argument, values)
            return getattr(torch if isinstance(value, Tensor) else math, name)(value)
    raise NotImplementedError(ast.unparse(node))


def spline_column(x: Tensor, knots: Tensor, index: int) -> Tensor:
    """The restricted cubic spline's nonlinear column that starts at `knots[index]`, over the knots' span cubed.

    Working in spans keeps the cubes in range in float32, and the linear tail is computed as a line since
    three large cubes would cancel there.
    """
    inverse_span = 1 / (knots[-1] - knots[0])
    start, bend = (knots[index] - knots[-1]) * inverse_span, (knots[-2] - knots[-1]) * inverse_span
    position = (x - knots[-1]) * inverse_span
    inside = position.clamp(max=0)
    cubes = (inside - start).relu() ** 3 - start / bend * (inside - bend).relu() ** 3
    return cubes + 3 * start * (start - bend) * (position - inside)
