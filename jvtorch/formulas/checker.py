"""Admit only columns, literals, arithmetic, comparisons and listed functions to a factor of a formula."""

import ast
import math

from jvtorch.errors import InputError, unknown
from jvtorch.formulas.conditions import lacks_brackets
from jvtorch.formulas.terms import ARRAY_FUNCTIONS, BASES, COURSES, PICKERS, SIZE_SETTINGS, TRANSFORMS, is_text_literal
from jvtorch.habits import foreign_punctuation

CONTRASTS = ("treatment", "sum", "helmert", "diff", "poly")
OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr)
COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
TRUTH = {"TRUE": True, "FALSE": False}
MAX_BASIS = 50


class Checker:
    """Rebuilds an expression from the permitted kinds of node, so that nothing else can get through."""

    def __init__(self, text: str, quoted: dict[str, str]) -> None:
        self.text, self.quoted = text, quoted

    def value(self, node: ast.expr) -> ast.expr:
        """An expression that gives a number for each row."""
        match node:
            case ast.Constant(value=int() | float() as number):
                return ast.Constant(float(number) if abs(number) < 1e300 else math.inf)  # no huge integer powers
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return ast.Constant(math.pi)
            case ast.Name(id=name) if name in TRUTH:
                return ast.Constant(float(TRUTH[name]))
            case ast.Name() | ast.Attribute():
                return ast.Name(self.column(node))
            case ast.BinOp(op=ast.BitXor()):
                raise InputError(f"In {self.text!r}, ^ is not a power. Write ** instead.")
            case ast.BinOp(left=left, op=op, right=right) if isinstance(op, OPERATORS):
                return ast.BinOp(self.value(left), op, self.value(right))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Invert() as op, operand=operand):
                return ast.UnaryOp(op, self.value(operand))
            case ast.Compare() if lacks_brackets(node):
                raise InputError(f"In {self.text!r}, put each comparison in brackets, as in (age > 60) & (age < 70).")
            case ast.Compare(left=left, ops=[op], comparators=[right]) if isinstance(op, COMPARISONS):
                return self.comparison(left, op, right)
            case ast.Call():
                return self.call(node)
        raise self.refuse(node)

    def comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
        """Text may only be tested for equality with a column, which is put first."""
        column, level = sorted([left, right], key=is_text_literal)
        if not is_text_literal(level):
            return ast.Compare(self.value(left), [op], [self.value(right)])
        if not isinstance(column := self.value(column), ast.Name) or not isinstance(op, ast.Eq | ast.NotEq):
            raise InputError(f"In {self.text!r}, text can only be compared with a column, by == or !=.")
        return ast.Compare(column, [op], [level])

    def column(self, node: ast.expr) -> str:
        """A column's name. Dots are part of it: there is no attribute access."""
        if isinstance(node, ast.Attribute):
            return f"{self.column(node.value)}.{node.attr}"
        if isinstance(node, ast.Name):
            return self.quoted.get(node.id, node.id)
        raise self.refuse(node)

    def call(self, node: ast.Call) -> ast.expr:
        """A call of a listed function."""
        name = self.column(node.func)
        if name.removeprefix("np.") in ARRAY_FUNCTIONS:
            name = name.removeprefix("np.")
            arity = {"minimum": 2, "maximum": 2, "clip": 3, "where": 3}.get(name, 1)
            if len(node.args) != arity or node.keywords:
                raise InputError(f"In {self.text!r}, {name}() takes {arity} unnamed argument{'s' * (arity > 1)}.")
            return ast.Call(ast.Name(name), [self.value(argument) for argument in node.args], [])
        if name in COURSES:
            if len(node.args) != 1 or node.keywords or not isinstance(node.args[0], ast.Name | ast.Attribute):
                raise InputError(f"In {self.text!r}, {name}() takes a marker's name, or a lone marker's column.")
            return ast.Name(f"{name}({self.column(node.args[0])})")
        if name not in TRANSFORMS + PICKERS:
            raise unknown("function in a formula:", name, ARRAY_FUNCTIONS + TRANSFORMS + PICKERS + COURSES)
        if not node.args:
            raise InputError(f"In {self.text!r}, {name}() needs a column as its first argument.")
        first = self.value(node.args[0])
        if name in ("C", *PICKERS) and not isinstance(first, ast.Name):
            raise InputError(f"In {self.text!r}, {name}() takes a column. For a condition, write I(age > 70).")
        if name in PICKERS and isinstance(first, ast.Name) and len(node.args) == 1 and not node.keywords:
            return ast.Name(f"{name}({first.id})")
        if name in PICKERS or any(not keyword.arg or keyword.arg.startswith("_") for keyword in node.keywords):
            raise self.refuse(node)
        if name == "C" and node.keywords:
            raise InputError(f"In {self.text!r}, set the reference level with the model's `reference` instead.")
        settings = [self.setting(argument, name) for argument in node.args[1:]]
        named = [ast.keyword(keyword.arg, self.setting(keyword.value, name, keyword.arg)) for keyword in node.keywords]
        return ast.Call(ast.Name(name), [first, *settings], named)

    def setting(self, node: ast.expr, function: str, keyword: str | None = None) -> ast.expr:
        """A transform's argument other than its data: a literal, or a named contrast."""
        if function == "C":
            if ast.unparse(node) in [f"contr.{name}" for name in CONTRASTS]:
                return node
            raise InputError(
                f"In {self.text!r}, C() takes one of contr.{', contr.'.join(CONTRASTS)}. "
                "Set a reference level with the model's `reference`."
            )
        if isinstance(node, ast.Name) and node.id in (*TRUTH, "T", "F"):
            return ast.Constant(node.id.startswith("T"))
        try:
            value = ast.literal_eval(node)
        except ValueError, TypeError:
            raise self.refuse(node) from None
        if not all(
            str(each.value).isidentifier()
            for each in ast.walk(node)
            if isinstance(each, ast.Constant) and isinstance(each.value, str | bytes)
        ):
            raise self.refuse(node)  # formulaic pastes a transform's text into code
        is_count = function in BASES and keyword in (None, *SIZE_SETTINGS)
        size = len(value) if isinstance(value, list | tuple) else value if is_count else 0
        if isinstance(size, int | float) and size > MAX_BASIS:
            raise InputError(f"{self.text!r} asks for more than {MAX_BASIS} columns, which is the limit.")
        return node

    def refuse(self, node: ast.expr) -> InputError:
        """The error for a node that is not permitted."""
        advice = "Use columns, numbers, arithmetic, comparisons and the documented functions."
        return InputError(
            f"{ast.unparse(node)!r} is not allowed in a formula. {foreign_punctuation(self.text, advice)}"
        )
