"""A formula's operators join terms, and do no arithmetic. Find where they were meant to, and a term would be lost.

These work on formulaic's syntax tree, in which plain names stand in for the factors. `texts` gives their own words.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from formulaic.parser.types import ASTNode

from jvtorch.errors import InputError

MAX_TERMS = 500
NUMBER_ADVICE = "A number cannot multiply or shift a term in a formula. Write I(2 * x) or I(x - 60)."


def count_terms(node: Any, texts: Mapping[str, str]) -> float:
    """An upper bound on the terms that a formula expands to, found without expanding it."""
    if not isinstance(node, ASTNode):
        return 1
    counts = [count_terms(argument, texts) for argument in node.args]
    symbol = node.operator.symbol
    if symbol in ("^", "**"):
        base, power = (_written(each, texts) for each in node.args)
        if counts[0] == 1:
            raise InputError(f"In a formula, {base}{symbol}{power} means {base} alone. Write I({base} ** {power}).")
        if not power.isdigit():
            raise InputError(f"In a formula, {symbol} takes a whole number from 1. Write I({base} ** {power}).")
        # The parser forms every ordered product before it merges the equal ones.
        if int(power) * math.log(counts[0]) > math.log(100 * MAX_TERMS):
            return math.inf
        return sum(math.comb(int(counts[0]), size) for size in range(1, int(power) + 1))
    return {":": math.prod(counts), "*": math.prod(counts) + sum(counts)}.get(symbol, sum(counts))


def square_advice(text: str) -> str:
    """What to say of a number that is multiplied by itself."""
    return f"In a formula, {text} times itself means {text} alone. For its square, write I({text} ** 2)."


def find_doubts(node: Any, texts: Mapping[str, str], outermost: bool = True) -> Iterator[tuple[list[str], str]]:
    """Refuse what cannot be meant, and yield factors with what is wrong if they all turn out to be measurements.

    Only the data tell `t * t`, which loses a square, from `sex * sex`, which loses nothing.
    """
    if not isinstance(node, ASTNode):
        if str(node).isdigit() and str(node) != "1":
            raise InputError(NUMBER_ADVICE)
        return
    symbol, operands = node.operator.symbol, node.args
    if symbol == "~":
        if len(operands) == 2 and isinstance(operands[0], ASTNode):
            written = _written(operands[0], texts)
            raise InputError(f"The left side of a formula is one column or expression. Write I{written}.")
        yield from find_doubts(operands[-1], texts)
        return
    for place, operand in enumerate(operands[:1] if symbol in ("^", "**") else operands):
        yield from find_doubts(operand, texts, outermost and place == 0 and symbol in ("+", "-"))
    if symbol == "-" and not (outermost and str(operands[-1]) == "1"):
        _require_present(node, texts)
    elif symbol not in ("+", "-") and any("1" in term for term in _expand(node)):
        raise InputError(NUMBER_ADVICE)
    elif symbol in ("^", "**"):
        if str(operands[1]) != "1" and set(terms := _expand(operands[0])) == set(_expand(node)):
            yield sorted(set[str]().union(*terms)), square_advice(_written(operands[0], texts))
    elif symbol in ("*", ":", "/", "in"):
        left, right = map(_expand, operands)
        if len(left) > 1 and set(left) == set(right) and symbol in ("*", ":"):
            return  # (a + b) * (a + b) is the long way to write (a + b) ** 2
        names = [sorted(texts.keys() & set[str]().union(*side)) for side in (left, right)]
        for first, second in itertools.product(*names):
            if first == second:
                yield [first], square_advice(texts[first])
            elif symbol == "/":
                above, below = texts[first], texts[second]
                meaning = f"In a formula, {above} / {below} means {above} + {above}:{below}."
                yield [first, second], f"{meaning} Write that, or for a ratio I({above} / {below})."


def _require_present(node: ASTNode, texts: Mapping[str, str]) -> None:
    """A minus must find the terms that it takes out."""
    present = _expand(node.args[0]) if len(node.args) == 2 else []
    for term in _expand(node.args[-1]):
        if term in present:
            continue
        if "1" in term:
            raise InputError(f"{NUMBER_ADVICE} To leave out the intercept, put 0 + first, outside any brackets.")
        shown = ":".join(texts[name] for name in sorted(term))
        raise InputError(
            f"In a formula, a minus takes a term out, and there is no {shown} before it to take out. "
            f"To subtract, write I(... - {shown})."
        )


def _expand(node: Any) -> list[frozenset[str]]:
    return [frozenset(factor.expr for factor in term.factors) for term in node.to_terms()]


def _written(node: Any, texts: Mapping[str, str]) -> str:
    if not isinstance(node, ASTNode):
        return texts.get(str(node), str(node))
    symbol = {"^": "**", ":": "*"}.get(node.operator.symbol, node.operator.symbol)
    parts = [_written(each, texts) for each in node.args]
    return f"({f' {symbol} '.join(parts)})" if len(parts) > 1 else f"({symbol}{parts[0]})"
