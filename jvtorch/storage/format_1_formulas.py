"""Reword the formulas of a format-1 file, so that they say what was computed when it was fitted.

Then a sum of conditions meant "or", a negated one "not", and an operator could lose a term without a word.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

from formulaic.parser.algos.tokenize import tokenize

from jvtorch.errors import DataWarning, InputError
from jvtorch.formulas.conditions import is_logical, lacks_brackets, unparse_with_brackets
from jvtorch.formulas.syntax import parse_equation, parse_terms
from jvtorch.formulas.terms import Term
from jvtorch.storage.schema import Stored


def upgrade_formulas(encoding: dict[str, Any]) -> None:
    """Change the fields of an `Encoding`, in place. Parameters keep their names."""
    model = encoding["model"].fields
    for role in ("marker", "random", "variance", "outcome"):
        if (written := model[role]) is not None:
            model[role] = _without_lost_terms(_with_conditions_reworded(written), role)
            if model[role] != written:
                warnings.warn(
                    f"This fit's `{role}` was written as {written!r} and fitted as {model[role]!r}. It keeps those "
                    "numbers. If that is not the model that you meant, fit it again.",
                    DataWarning,
                    stacklevel=2,
                )
    for design in _designs(encoding):
        states = design["transform_state"].items()
        design["transform_state"] = {
            ast.unparse(_BooleanArithmetic().visit(ast.parse(key))): each for key, each in states
        }


def _designs(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for part in fields.values():
        if isinstance(part, Stored):
            yield from [part.fields] if part.name == "design" else _designs(part.fields)


def _with_conditions_reworded(formula: str) -> str:
    for token in tokenize(formula):
        if token.kind and token.kind.value == "python":
            formula = re.sub(rf"(?<![\w.]){re.escape(token.token)}", _reword(token.token).replace("\\", r"\\"), formula)
    return formula


def _reword(code: str) -> str:
    """An expression with its conditions as they were computed; the same text where that is what it says."""
    quoted = re.findall(r"`[^`]*`", code)
    plain = re.sub(r"`[^`]*`", lambda match: f"quoted_{quoted.index(match[0])}_", code)
    tree = ast.parse(plain.strip(), mode="eval")
    is_ambiguous = any(isinstance(node, ast.Compare) and lacks_brackets(node) for node in ast.walk(tree))
    before = ast.dump(tree)
    if ast.dump(_BooleanArithmetic().visit(tree)) == before and not is_ambiguous:
        return code
    return re.sub(r"quoted_(\d+)_", lambda match: quoted[int(match[1])], unparse_with_brackets(tree))


class _BooleanArithmetic(ast.NodeTransformer):
    """Keeps the shape of the tree, by which a design numbers its columns in the names of its states."""

    def visit(self, node: ast.AST) -> ast.AST:
        match self.generic_visit(node):
            case ast.BinOp(left=left, op=ast.Add(), right=right) if _is_boolean(left) and _is_boolean(right):
                return ast.BinOp(left, ast.BitOr(), right)
            case ast.UnaryOp(op=ast.USub(), operand=operand) if _is_boolean(operand):
                return ast.UnaryOp(ast.Invert(), operand)
        return node


def _is_boolean(node: ast.expr) -> bool:
    """Whether pandas kept an expression as booleans."""
    match node:
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _is_boolean(operand)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return _is_boolean(left) and _is_boolean(right)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
            keeps = name in ("I", "abs", "floor", "round", "minimum", "maximum", "clip", "where")
            return keeps and all(map(_is_boolean, arguments[name == "where" :]))
    return isinstance(node, ast.Compare) or is_logical(node)


def _without_lost_terms(formula: str, role: str) -> str:
    """The formula, or its terms written out if it would be refused."""
    is_equation = role in ("marker", "outcome")
    try:
        (parse_equation if is_equation else parse_terms)(formula, role)
    except InputError:
        if not is_equation:
            return _sum(parse_terms(formula, role, strict=False))
        response, terms = parse_equation(formula, role, strict=False)
        return f"{response.source} ~ {_sum(terms)}"
    return formula


def _sum(terms: list[Term]) -> str:
    words = [":".join(factor.source for factor in term) for term in terms if term]
    return " + ".join(words or ["1"] if () in terms else ["0", *words])
