"""Parse formulas into terms of checked factors.

formulaic evaluates Python, and formulas arrive in configs and saved fits, so nothing reaches it unchecked.
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize as split_tokens

from jvtorch.errors import InputError
from jvtorch.formulas.checker import Checker
from jvtorch.formulas.conditions import unparse_with_brackets
from jvtorch.formulas.operators import MAX_TERMS, NUMBER_ADVICE, count_terms, find_doubts
from jvtorch.formulas.terms import SPECIALS, Factor, Term, is_latent
from jvtorch.habits import foreign_function, foreign_punctuation

MAX_CHARACTERS = 4000


def parse_equation(text: object, role: str, strict: bool = True) -> tuple[Factor, list[Term]]:
    """The response and the terms of `response ~ terms`. Unless `strict`, operators may lose terms, as in R."""
    formula, factors = _parse(text, role, "degree", strict)
    if not hasattr(formula, "lhs"):
        raise InputError(f"`{role}` needs a left side, as in 'y ~ {str(text).lstrip('~ ')}'.")
    left = _terms(formula.lhs, factors)
    if len(left) != 1 or len(left[0]) != 1:
        raise InputError(f"The left side of `{role}` must be one column or expression; put arithmetic inside I().")
    return left[0][0], _terms(formula.rhs, factors)


def parse_terms(text: object, role: str, strict: bool = True) -> list[Term]:
    """The terms of a formula's right side in the order written, the intercept first."""
    formula, factors = _parse(text, role, "none", strict)
    if hasattr(formula, "lhs"):
        raise InputError(f"`{role}` is the right side of a formula only: leave out what is before the ~.")
    return sorted(_terms(formula, factors), key=bool)


def _parse(text: object, role: str, ordering: str, strict: bool) -> tuple[Any, dict[str, Factor]]:
    """formulaic's formula, in which plain names stand in for the factors, and what each stands for."""
    if not isinstance(text, str):
        raise InputError(f"`{role}` must be a formula in a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"`{role}` has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    if advice := foreign_function(text):
        raise InputError(f"In `{role}`, {advice}")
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
                advice = foreign_punctuation(text, "Put arithmetic and comparisons inside I().")
                raise InputError(f"Cannot read {word!r} in `{role}` = {text!r}. {advice}")
            words.append("%in%" if word == "in" and token.kind.value == "operator" else word)
        tree = DefaultFormulaParser().get_ast(" ".join(words))
        texts = {word: factor.text for word, factor in factors.items()}
        if count_terms(tree, texts) > MAX_TERMS:
            raise InputError(f"`{role}` expands to more than {MAX_TERMS} terms, which is the limit.")
        if strict:
            factors = _with_doubts(factors, find_doubts(tree, texts), role)
        return formulaic.Formula(" ".join(words), _ordering=ordering), factors
    except (FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        reason = re.sub(r"\x1b\[[0-9;]*m|[⧛⧚]", "", str(error)).split("\n")[0]
        raise InputError(f"Cannot read `{role}` = {text!r}: {reason} {foreign_punctuation(text)}".strip()) from None


def _with_doubts(factors: dict[str, Factor], doubts: Iterable[tuple[list[str], str]], role: str) -> dict[str, Factor]:
    """Leave each doubt with a factor, for `Design.learn` to settle. A subject's own effects are always measurements."""
    marked = dict(factors)
    for words, message in doubts:
        observed = [word for word in words if role != "outcome" or not any(map(is_latent, factors[word].variables))]
        if not observed:
            raise InputError(message)
        first = marked[observed[0]]
        marked[observed[0]] = replace(
            first, doubts=(*first.doubts, (tuple(factors[word] for word in observed), message))
        )
    return marked


def _terms(formula: Any, factors: dict[str, Factor]) -> list[Term]:
    names = [[factor.expr for factor in term.factors] for term in formula]
    if any(term != ["1"] and name not in factors for term in names for name in term):
        raise InputError(NUMBER_ADVICE)
    return [() if term == ["1"] else tuple(factors[name] for name in term) for term in names]


def _factor(text: str, kind: str) -> Factor:
    if kind == "name":
        return Factor(text, ast.Name(text))
    quoted: dict[str, str] = {}

    def stand_in(match: re.Match[str]) -> str:
        quoted[name := f"quoted_{len(quoted)}_"] = match[1]
        return name

    def checked(node: ast.expr) -> Factor:
        tree = Checker(text, quoted).value(node)
        shown = re.sub(r"quoted_\d+_", lambda match: f"`{quoted.get(match[0])}`", unparse_with_brackets(node))
        return Factor(tree.id if isinstance(tree, ast.Name) else shown, tree)

    try:
        written = ast.parse(re.sub(r"`([^`]*)`", stand_in, text).strip(), mode="eval").body
        if isinstance(written, ast.Call) and (name := ast.unparse(written.func)) in SPECIALS:
            arguments = tuple(map(checked, written.args))
            counts, usage = SPECIALS[name]
            if len(arguments) not in counts or written.keywords or not all(each.variables for each in arguments):
                raise InputError(f"Cannot read {text!r}. Write {usage}, with columns.")
            tree = ast.Call(ast.Name(name), [each.tree for each in arguments], [])
            return Factor(f"{name}({', '.join(each.text for each in arguments)})", tree, arguments)
        factor = checked(written)
    except (SyntaxError, RecursionError) as error:
        raise InputError(f"Cannot read {text!r}: {error}. {foreign_punctuation(text)}".strip()) from None
    if not factor.variables:
        raise InputError(f"{text!r} in a formula names no column. To scale a column, write I(2 * x).")
    return factor
