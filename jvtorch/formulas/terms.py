"""The terms of a formula, and the words that they may use."""

import ast
import keyword
import re
from dataclasses import dataclass, field
from functools import cached_property

ARRAY_FUNCTIONS = (
    *("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos"),
    *("floor", "round", "minimum", "maximum", "clip", "where"),
)
BASES = ("poly", "bs", "cr", "cc", "rcs")
SIZE_SETTINGS = ("df", "degree", "knots")
LEARNING = ("center", "scale", *BASES)
TRANSFORMS = ("I", "C", *LEARNING)
PICKERS = ("first", "last")
SPECIALS = {  # their numbers of arguments, and their use
    "Surv": ((2, 3), "Surv(time, event) or Surv(entry, time, event)"),
    "Interval": ((2, 3), "Interval(last_free, first_seen) or Interval(entry, last_free, first_seen)"),
    "offset": ((1,), "offset(log(exposure))"),
    "strata": ((1,), "strata(column)"),
}
COURSES = ("value", "slope", "average", "sd")  # of a marker, in a hazard
COURSE = re.compile(rf"({'|'.join(COURSES)})\((.*)\)")
VARIANCE_NAMES = ("variance", "sd", "log_variance")
PICK = re.compile(r"(first|last)\((.*)\)")


@dataclass(frozen=True)
class Factor:
    """One factor of a term. In `tree`, a name is a whole column name, or a pick such as `first(age)`."""

    text: str
    tree: ast.expr
    arguments: tuple[Factor, ...] = ()  # of any of `SPECIALS`
    # Factors, and what is wrong with the formula if the data show them all to be measurements.
    doubts: tuple[tuple[Term, str], ...] = field(default=(), compare=False)
    further: tuple[str, ...] = field(default=(), compare=False)  # its latent variables that are looked up by name

    @cached_property
    def variables(self) -> list[str]:
        """The columns and latent values that it reads."""
        return list(dict.fromkeys(node.id for node in variable_nodes(self.tree)))

    @property
    def function(self) -> str | None:
        """The name of the outermost function, if there is one."""
        return ast.unparse(self.tree.func) if isinstance(self.tree, ast.Call) else None

    @property
    def source(self) -> str:
        """Words that give this factor when they are put into a formula."""
        if not isinstance(self.tree, ast.Name):
            return self.text if self.function else f"{{{self.text}}}"
        pick = PICK.fullmatch(self.text)
        name = pick[2] if pick else self.text
        quoted = name if name.isidentifier() and not (pick and keyword.iskeyword(name)) else f"`{name}`"
        return f"{pick[1]}({quoted})" if pick else quoted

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


def is_latent(name: str) -> bool:
    """Whether a name in the outcome formula stands for a subject's own effect."""
    return name in (*VARIANCE_NAMES, "level") or bool(re.fullmatch(r"b(0|[1-9]\d?)", name) or COURSE.fullmatch(name))


def source(terms: list[Term]) -> str:
    """The right side of a formula that gives these terms."""
    return " + ".join(":".join(factor.source for factor in term) or "1" for term in terms) or "0"


def source_column(name: str) -> str:
    """The column behind a variable: `age` for both `age` and `first(age)`."""
    return match[2] if (match := PICK.fullmatch(name)) else name
