"""From values of a formula's left side back to its column."""

import ast
from collections.abc import Callable

import numpy as np

from jvtorch.errors import InputError
from jvtorch.formulas.terms import Factor, variable_nodes
from jvtorch.outcomes.expressions import evaluate


def invert(response: Factor, values: np.ndarray) -> np.ndarray:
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
