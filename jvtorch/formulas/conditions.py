"""Conditions as the numbers 1 and 0. As NumPy's booleans, their sum would mean "or" and their negative "not"."""

import ast
import copy
from collections.abc import Callable
from typing import Any

import numpy as np


def logic_functions(is_learning: bool) -> dict[str, Callable[..., np.ndarray]]:
    """&, | and ~ on numbers, under the names that `NumericConditions` calls them by."""

    def truth(values: Any) -> np.ndarray:
        if is_learning and not np.isin(values, (0, 1)).all():
            raise ValueError("&, | and ~ take conditions, or columns of 0 and 1. Write a comparison, such as (x > 0).")
        return 1.0 * (np.asarray(values) != 0)

    return {
        "BitAnd": lambda left, right: np.minimum(truth(left), truth(right)),
        "BitOr": lambda left, right: np.maximum(truth(left), truth(right)),
        "Invert": lambda operand: 1 - truth(operand),
    }


def is_logical(node: ast.AST) -> bool:
    """Whether a node is an &, a | or a ~."""
    return isinstance(node, ast.BinOp | ast.UnaryOp) and isinstance(node.op, ast.BitAnd | ast.BitOr | ast.Invert)


def lacks_brackets(node: ast.Compare) -> bool:
    """Python reads `a & b == 0` as `(a & b) == 0`, where R and most people read `a & (b == 0)`."""
    left, right = node.left, node.comparators[-1]
    bare = [left] * (left.col_offset == node.col_offset) + [right] * (right.end_col_offset == node.end_col_offset)
    return len(node.ops) > 1 or any(map(is_logical, bare))


def unparse_with_brackets(tree: ast.AST) -> str:
    """`ast.unparse`, which keeps the brackets of `(a & b) == 0`."""
    tree = copy.deepcopy(tree)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            node.left, *node.comparators = (ast.Call(ast.Name(""), [x], []) if is_logical(x) else x for x in sides)
    return ast.unparse(tree)


class NumericConditions(ast.NodeTransformer):
    """Rewrites an expression so that every part of it is a float."""

    def visit(self, node: ast.AST) -> ast.AST:
        """The node, rewritten from its leaves up."""
        match self.generic_visit(node):
            case ast.Compare() as comparison:
                return ast.BinOp(ast.Constant(1.0), ast.Mult(), comparison)
            case ast.BinOp(left=left, op=ast.BitAnd() | ast.BitOr() as op, right=right):
                return ast.Call(ast.Name(type(op).__name__), [left, right], [])
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                return ast.Call(ast.Name("Invert"), [operand], [])
        return node
