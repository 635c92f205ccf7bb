"""Parse formulas, and admit only columns, literals, arithmetic, comparisons and listed functions.

formulaic evaluates Python, and formulas arrive in configs and saved fits, so nothing reaches it unchecked.
"""

import ast
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize as split_tokens
from formulaic.parser.types import ASTNode

from jvtorch.errors import InputError, unknown

ARRAY_FUNCTIONS = (
    *("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos"),
    *("floor", "round", "minimum", "maximum", "clip", "where"),
)
BASES = ("poly", "bs", "cr", "cc", "rcs")
SIZE_SETTINGS = ("df", "degree", "knots")
TRANSFORMS = ("I", "C", "center", "scale", *BASES)
PICKERS = ("first", "last")
SPECIALS = {"Surv": (2, 3), "offset": (1,)}  # and their numbers of arguments
CONTRASTS = ("treatment", "sum", "helmert", "diff", "poly")
OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr)
COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
MAX_CHARACTERS = 4000
MAX_TERMS = 500
MAX_BASIS = 50


@dataclass(frozen=True)
class Factor:
    """One factor of a term. In `tree`, a name is a whole column name, or a pick such as `first(age)`."""

    text: str
    tree: ast.expr
    arguments: tuple[Factor, ...] = ()  # of Surv() and offset()

    @cached_property
    def variables(self) -> list[str]:
        """The columns and latent values that it reads."""
        return list(dict.fromkeys(node.id for node in variable_nodes(self.tree)))

    @property
    def function(self) -> str | None:
        """The name of the outermost function, if there is one."""
        return ast.unparse(self.tree.func) if isinstance(self.tree, ast.Call) else None

    @property
    def degree(self) -> float:
        """The highest power that it is written with."""
        powers = [
            node.right.value
            for node in ast.walk(self.tree)
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and isinstance(node.right, ast.Constant)
        ]
        return max((power for power in powers if isinstance(power, int | float)), default=1)


type Term = tuple[Factor, ...]  # empty for the intercept


def is_text_literal(node: ast.AST) -> bool:
    """Whether a node is text in quotes."""
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def variable_nodes(tree: ast.AST) -> list[ast.Name]:
    """The names in a checked tree that stand for data."""
    skipped = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    skipped |= {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and id(node) not in skipped]


def variables(terms: list[Term]) -> list[str]:
    """All that some terms read."""
    return list(dict.fromkeys(name for term in terms for factor in term for name in factor.variables))


def parse_equation(text: object, role: str) -> tuple[Factor, list[Term]]:
    """The response and the terms of `response ~ terms`."""
    formula, factors = _parse(text, role, "degree")
    if not hasattr(formula, "lhs"):
        raise InputError(f"`{role}` needs a left side, as in 'y ~ {text}'.")
    left = _terms(formula.lhs, factors)
    if len(left) != 1 or len(left[0]) != 1:
        raise InputError(f"The left side of `{role}` must be one column or expression; put arithmetic inside I().")
    return left[0][0], _terms(formula.rhs, factors)


def parse_terms(text: object, role: str) -> list[Term]:
    """The terms of a formula's right side in the order written, the intercept first."""
    formula, factors = _parse(text, role, "none")
    if hasattr(formula, "lhs"):
        raise InputError(f"`{role}` is the right side of a formula only: leave out what is before the ~.")
    return sorted(_terms(formula, factors), key=bool)


def _parse(text: object, role: str, ordering: str) -> tuple[Any, dict[str, Factor]]:
    """formulaic's formula, in which plain names stand in for the factors, and what each stands for."""
    if not isinstance(text, str):
        raise InputError(f"`{role}` must be a formula in a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"`{role}` has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        # Even parsing evaluates parts of a formula, so the parser sees none of the user's own words.
        words, factors = [], {}
        stand_ins: dict[str, str] = {}
        for token in split_tokens(text):
            word = token.token
            if token.kind.value in ("name", "python") and word != ".":
                factor = _factor(word, token.kind.value)
                word = stand_ins.setdefault(factor.text, f"factor{len(stand_ins)}")
                factors[word] = factor
            elif "|" in word:
                advice = "For (1 + t | id), write subject='id' and random='t', and leave it out here."
                raise InputError(f"`{role}` has a | in it. {advice}")
            elif word == ".":
                raise InputError(f"`{role}` uses '.' for all other columns. Name them instead.")
            elif not re.fullmatch(r"[-+*/:^~()\s]+|\d+|in", word):
                raise InputError(f"Cannot read {word!r} in `{role}` = {text!r}. Put arithmetic inside I().")
            words.append("%in%" if word == "in" and token.kind.value == "operator" else word)
        if _count_terms(DefaultFormulaParser().get_ast(" ".join(words)), factors) > MAX_TERMS:
            raise InputError(f"`{role}` expands to more than {MAX_TERMS} terms, which is the limit.")
        return formulaic.Formula(" ".join(words), _ordering=ordering), factors
    except (FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        reason = re.sub(r"\x1b\[[0-9;]*m|[⧛⧚]", "", str(error)).split("\n")[0]
        raise InputError(f"Cannot read `{role}` = {text!r}: {reason}") from None


def _count_terms(node: Any, factors: dict[str, Factor]) -> float:
    """An upper bound on the terms that a formula expands to, found without expanding it."""
    if not isinstance(node, ASTNode):
        return 1
    counts = [_count_terms(argument, factors) for argument in node.args]
    symbol = node.operator.symbol
    if symbol in ("^", "**"):
        base, power = (factors[str(each)].text if str(each) in factors else each for each in node.args)
        if counts[0] == 1:
            raise InputError(f"In a formula, {base}{symbol}{power} means {base} alone. Write I({base} ** {power}).")
        order = int(str(power)) if str(power).isdigit() else 1
        # The parser forms every ordered product before it merges the equal ones.
        if order * math.log(counts[0]) > math.log(100 * MAX_TERMS):
            return math.inf
        return sum(math.comb(int(counts[0]), size) for size in range(1, order + 1))
    return {":": math.prod(counts), "*": math.prod(counts) + sum(counts)}.get(symbol, sum(counts))


def _terms(formula: Any, factors: dict[str, Factor]) -> list[Term]:
    names = [[factor.expr for factor in term.factors] for term in formula]
    if any(term != ["1"] and name not in factors for term in names for name in term):
        raise InputError("A number cannot multiply a term in a formula. To scale a column, write I(2 * x).")
    return [() if term == ["1"] else tuple(factors[name] for name in term) for term in names]


def _factor(text: str, kind: str) -> Factor:
    if kind == "name":
        return Factor(text, ast.Name(text))
    quoted: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        quoted[name := f"quoted_{len(quoted)}_"] = match[1]
        return name

    def checked(node: ast.expr) -> Factor:
        tree = _Checker(text, quoted).value(node)
        shown = re.sub(r"quoted_\d+_", lambda match: f"`{quoted.get(match[0])}`", ast.unparse(node))
        return Factor(tree.id if isinstance(tree, ast.Name) else shown, tree)

    try:
        written = ast.parse(re.sub(r"`([^`]*)`", stand_in, text).strip(), mode="eval").body
        if isinstance(written, ast.Call) and (name := ast.unparse(written.func)) in SPECIALS:
            arguments = tuple(map(checked, written.args))
            if (
                len(arguments) not in SPECIALS[name]
                or written.keywords
                or not all(each.variables for each in arguments)
            ):
                usage = "Surv(time, event) or Surv(entry, time, event)" if name == "Surv" else "offset(log(exposure))"
                raise InputError(f"Cannot read {text!r}. Write {usage}, with columns.")
            tree = ast.Call(ast.Name(name), [each.tree for each in arguments], [])
            return Factor(f"{name}({', '.join(each.text for each in arguments)})", tree, arguments)
        factor = checked(written)
    except (SyntaxError, RecursionError) as error:
        raise InputError(f"Cannot read {text!r}: {error}") from None
    if not factor.variables:
        raise InputError(f"{text!r} in a formula names no column. To scale a column, write I(2 * x).")
    return factor


class _Checker:
    """Rebuilds an expression from the permitted kinds of node, so that nothing else can get through."""

    def __init__(self, text: str, quoted: dict[str, str]) -> None:
        self.text, self.quoted = text, quoted

    def value(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(value=int() | float() as number):
                return ast.Constant(float(number) if abs(number) < 1e300 else math.inf)  # no huge integer powers
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return ast.Constant(math.pi)
            case ast.Name() | ast.Attribute():
                return ast.Name(self.column(node))
            case ast.BinOp(op=ast.BitXor()):
                raise InputError(f"In {self.text!r}, ^ is not a power. Write ** instead.")
            case ast.BinOp(left=left, op=op, right=right) if isinstance(op, OPERATORS):
                return ast.BinOp(self.value(left), op, self.value(right))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Invert() as op, operand=operand):
                return ast.UnaryOp(op, self.value(operand))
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
        name = self.column(node.func)
        if name.removeprefix("np.") in ARRAY_FUNCTIONS:
            name = name.removeprefix("np.")
            arity = {"minimum": 2, "maximum": 2, "clip": 3, "where": 3}.get(name, 1)
            if len(node.args) != arity or node.keywords:
                raise InputError(f"In {self.text!r}, {name}() takes {arity} unnamed argument{'s' * (arity > 1)}.")
            return ast.Call(ast.Name(name), [self.value(argument) for argument in node.args], [])
        if name not in TRANSFORMS + PICKERS:
            raise unknown("function in a formula:", name, ARRAY_FUNCTIONS + TRANSFORMS + PICKERS)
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
        return InputError(
            f"{ast.unparse(node)!r} is not allowed in a formula. "
            "Use columns, numbers, arithmetic, comparisons and the documented functions."
        )
