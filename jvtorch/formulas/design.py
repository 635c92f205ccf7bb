"""Checked terms to a design matrix, through formulaic."""

import ast
import copy
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import formulaic
import numpy as np
import pandas as pd
import torch
from formulaic.errors import FormulaicError
from formulaic.parser import types as parsed
from formulaic.transforms import TRANSFORMS, stateful_transform

from jvtorch.errors import InputError
from jvtorch.formulas.conditions import NumericConditions, logic_functions
from jvtorch.formulas.operators import square_advice
from jvtorch.formulas.terms import (
    ARRAY_FUNCTIONS,
    BASES,
    LEARNING,
    SIZE_SETTINGS,
    Factor,
    Term,
    is_text_literal,
    variable_nodes,
    variables,
)
from jvtorch.outcomes.expressions import spline_column
from jvtorch.values import columns
from jvtorch.values.knots import BOUND_STEPS, anonymous_quantiles, spline

MAX_COLUMNS = 500
EDGE_STEP = 1e-6


def knot_probabilities(count: int) -> np.ndarray:
    """The quantiles at which a restricted cubic spline takes its knots by default."""
    outer = 0.1 if count == 3 else 0.05 if count < 7 else 0.025
    return np.linspace(outer, 1 - outer, count)


def check_knots(knots: Any) -> None:
    """`knots` must be a count or a list of three or more increasing numbers."""
    listed = isinstance(knots, list | tuple) and all(isinstance(knot, int | float) for knot in knots)
    if not ((isinstance(knots, int) and knots >= 3) or (listed and len(knots) >= 3 and (np.diff(knots) > 0).all())):
        raise InputError(f"rcs() needs three or more increasing knots, or their number; it has {knots}.")


def check_knots_reach(knots: Sequence[float], low: float, high: float, name: str) -> None:
    """Refuse knots that all lie outside the bulk of the values, from `low` to `high`."""
    if not any(low <= knot <= high for knot in knots):
        raise InputError(
            f"The knots {list(knots)} all miss the values of {name}, most of which lie between {low:.3g} and "
            f"{high:.3g}. Move them, or leave `knots` out to take quantiles."
        )


@stateful_transform
def _rcs(
    x: pd.Series, knots: Any = 3, *, subjects: pd.Index | None = None, _state: Any = None
) -> dict[int, np.ndarray]:
    values = np.array(x, dtype=float)
    if "knots" not in _state:
        check_knots(knots)
        if isinstance(knots, int):
            check_knots(knots := np.quantile(values, knot_probabilities(knots)).tolist())
            knots = anonymous_quantiles(knots, pd.Series(values, subjects))
        low, high = np.quantile(values, [0.005, 0.995])
        check_knots_reach(knots, low, high, "its column")
        _state["knots"] = list(knots)
    places = torch.tensor(_state["knots"], dtype=torch.float64, device="cpu")
    curves = [spline_column(torch.from_numpy(values), places, index) for index in range(len(places) - 2)]
    return dict(enumerate([values, *((curve * (places[-1] - places[0]) ** 3).numpy() for curve in curves)]))


CONTEXT = {name: getattr(np, name) for name in ARRAY_FUNCTIONS}


def _bind_transforms(
    tree: ast.expr, states: dict[str, Any], subjects: pd.Index, context: dict[str, Any], extend: bool
) -> None:
    """Point each call that learns from the data at a function, added to `context`, that holds its state.

    A state goes by the code of its call. formulaic would give it to only one of two equal calls in an expression.
    """
    for node in ast.walk(tree):  # outer calls first, while their code is still as written
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)) in LEARNING:
            state = states.setdefault(code := ast.unparse(node), {})
            function: Any = TRANSFORMS.get(name)
            if name == "rcs" or name in BOUND_STEPS:
                function = partial(_rcs if name == "rcs" else partial(spline, name), subjects=subjects)
            if name == "bs" and extend and state:
                function = partial(_extended, function)
            node.func = ast.Name(f"learned_{list(states).index(code)}_")
            context[node.func.id] = partial(function, _state=state)


def _extended(function: Any, x: Any, *settings: Any, _state: dict[str, Any], **named: Any) -> dict[Any, np.ndarray]:
    """A learned bs(), as a straight line beyond its bounds."""
    values, low, high = np.asarray(x, float), _state["lower_bound"], _state["upper_bound"]
    inside = values.clip(low, high)
    step = EDGE_STEP * (high - low)
    at, near = (
        function(each, *settings, _state=_state, **named) for each in (inside, inside - step * np.sign(values - inside))
    )
    return {key: at[key] + (at[key] - near[key]) * np.abs(values - inside) / step for key in at}


def spline_argument(factor: Factor) -> str:
    """The x of `rcs(x, ...)`, which names the spline's columns."""
    assert isinstance(factor.tree, ast.Call)
    return ast.unparse(factor.tree.args[0])


@dataclass
class Design:
    """Terms, and what was learned from the data that they first saw: levels, knots, centres and scales."""

    terms: list[Term]
    levels: dict[str, list[str]] = field(default_factory=dict)
    transform_state: dict[str, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)  # the term that each column comes from

    @classmethod
    def learn(cls, terms: list[Term], frame: pd.DataFrame, reference: Mapping[str, object]) -> Design:
        """Fit the terms to a tidy frame without missing values, indexed by subject."""
        design = cls(terms)
        for factor in (factor for term in terms for factor in term):
            _require_outer_factor(factor)
            for name in _categorical_uses(factor):
                column = frame[name]
                declared = (
                    factor.function == "C"
                    or name in reference
                    or (columns.is_text(column) and not _is_factor_form(factor))
                )
                if columns.is_text(column) and not declared:
                    columns.refuse_disguised_numbers(column)
                    columns.warn_of_spellings(column)
                if declared or columns.is_text(column):
                    design.levels[name] = _levels(column, reference.get(name))
        if sum(math.prod(map(design._width, term)) for term in terms) > 2 * MAX_COLUMNS:
            raise _too_wide(design)
        design.matrix(frame)
        if len(design.names) > MAX_COLUMNS:
            raise _too_wide(design)
        design._settle_doubts(frame)
        return design

    def _settle_doubts(self, frame: pd.DataFrame) -> None:
        """Refuse a formula whose operators were meant as arithmetic, such as `t * t` or `weight / height`."""
        doubts = [doubt for term in self.terms for factor in term for doubt in factor.doubts]
        for pair in (pair for term in self.terms for pair in itertools.combinations(term, 2)):
            if ast.dump(pair[0].tree) == ast.dump(pair[1].tree):  # one factor in two spellings
                doubts.append((pair[:1], square_advice(pair[0].text)))
        used = {factor.text for term in self.terms for factor in term}
        for factors, message in dict.fromkeys(doubts):
            if all(factor.text in used and self._is_measurement(factor, frame) for factor in factors):
                raise InputError(message)

    def _is_measurement(self, factor: Factor, frame: pd.DataFrame) -> bool:
        """Whether a factor is a number with more than two values, whose square would add something."""
        if _is_factor_form(factor) and factor.variables[0] in self.levels:
            return False
        return len(pd.unique(Design([(factor,)], self.levels).matrix(frame)[:, 0])) > 2

    def _width(self, factor: Factor) -> int:
        """Roughly how many columns a factor makes, known before any is built."""
        if isinstance(factor.tree, ast.Call) and factor.function in BASES:
            named = [each.value for each in factor.tree.keywords if each.arg in SIZE_SETTINGS]
            settings = [ast.literal_eval(node) for node in factor.tree.args[1:] + named]
            sizes = [len(each) if isinstance(each, list | tuple) else each for each in settings]
            return max([1, *(size for size in sizes if isinstance(size, int))])
        return max(1, *(len(self.levels.get(name, ())) - 1 for name in factor.variables))

    def matrix(self, frame: pd.DataFrame, extend: bool = False) -> np.ndarray:
        """The design (rows, columns) for a tidy frame without missing values. `extend` lets bs() pass its bounds."""
        if len(frame) == 0 or not self.terms:
            return np.zeros((len(frame), len(self.names)))
        data: dict[str, Any] = {}
        trees = {factor.text: self._rewrite(factor, frame, data) for term in self.terms for factor in term}
        keys = {text: ast.unparse(tree) for text, tree in trees.items()}
        states, context = copy.deepcopy(self.transform_state), CONTEXT | logic_functions(is_learning=not self.names)
        for tree in trees.values():
            _bind_transforms(tree, states, frame.index, context, extend)
        codes = {text: ast.unparse(NumericConditions().visit(tree)) for text, tree in trees.items()}
        terms = [
            parsed.Term([parsed.Factor(codes[factor.text], eval_method="python") for factor in term] or [_ONE])
            for term in self.terms
        ]
        formula = formulaic.SimpleFormula(terms, _ordering="none")
        spec = formulaic.ModelSpec(formula=formula, na_action="ignore", output="numpy")
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                result = spec.get_model_matrix(pd.DataFrame(data, index=range(len(frame))), context=context)
        except (FormulaicError, ValueError, TypeError) as error:
            culprits = [text for text, code in codes.items() if f"`{code}`" in str(error)] or list(codes)
            raise InputError(f"Cannot evaluate {', '.join(culprits)}: {error.__cause__ or error}") from None
        if not self.names:
            self.transform_state = states
            self._name_columns(result.model_spec, codes, keys)
        matrix = np.array(result, dtype=float)
        for name, column in zip(self.names, matrix.T, strict=True):
            if not np.isfinite(column).all():
                shown = columns.example(pd.Series(column, frame.index), ~np.isfinite(column))
                raise InputError(f"{name} is not a finite number in every row: it has {shown}.")
        return matrix

    def _rewrite(self, factor: Factor, frame: pd.DataFrame, data: dict[str, Any]) -> ast.expr:
        """A factor's tree under neutral column names, which it adds to `data`.

        A column's own name might not be valid Python, or might hide a function such as `scale`.
        """
        tree, order = copy.deepcopy(factor.tree), variables(self.terms)
        compared = {id(comparison.left): comparison for comparison in _text_comparisons(tree)}
        for node in variable_nodes(tree):
            name = node.id
            if comparison := compared.get(id(node)):
                # By code, since formulaic pastes a transform's text into Python.
                level, levels = ast.literal_eval(comparison.comparators[0]), self.levels.get(name, [])
                if level not in levels:
                    raise InputError(f"{level!r} is not a level of {name!r}, which has {levels or 'numbers'}.")
                comparison.comparators = [ast.Constant(levels.index(level))]
                kind, values = "codes", self._encode(frame[name]).cat.codes
            elif name in self.levels and _is_factor_form(factor):
                kind, values = "levels", self._encode(frame[name])
            else:
                kind, values = "numbers", columns.require_numbers(frame[name])
            node.id = f"{kind}_{order.index(name)}_"
            data[node.id] = values.array
        return tree

    def _encode(self, column: pd.Series) -> pd.Series:
        labels, levels = columns.as_labels(column), self.levels[str(column.name)]
        if (unseen := ~labels.isin(levels)).any():
            shown = columns.example(labels, unseen)
            raise InputError(
                f"Column {column.name!r} has the level {shown}, which the fit never saw. It knows {levels}."
            )
        return labels.cat.set_categories(levels)

    def _name_columns(self, spec: formulaic.ModelSpec, codes: dict[str, str], keys: dict[str, str]) -> None:
        for index, (term, structure) in enumerate(zip(self.terms, spec.structure or [], strict=True)):
            for name in structure.columns:
                for factor in sorted(term, key=lambda each: -len(codes[each.text])):
                    code = codes[factor.text]
                    if factor.function == "rcs":
                        for column in range(len(self.transform_state[keys[factor.text]]["knots"]) - 1):
                            name = name.replace(f"{code}[{column}]", spline_argument(factor) + "'" * column)
                    name = name.replace(code, factor.text)
                self.names.append(name)
                self.owners.append(index)


def learn_response(factor: Factor, frame: pd.DataFrame) -> Design:
    """The design of a formula's left side."""
    design = Design.learn([(factor,)], frame, {})
    if len(design.names) != 1:
        raise InputError(f"The left side {factor.text} must give one number per row.")
    return design


_ONE = parsed.Factor("1", eval_method="literal")


def _text_comparisons(tree: ast.AST) -> list[ast.Compare]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Compare) and is_text_literal(node.comparators[0])]


def _is_factor_form(factor: Factor) -> bool:
    return isinstance(factor.tree, ast.Name) or factor.function == "C"


def _require_outer_factor(factor: Factor) -> None:
    """Within another function, C() would take its levels from whatever data it is given."""
    if any(isinstance(node, ast.Call) and ast.unparse(node.func) == "C" for node in list(ast.walk(factor.tree))[1:]):
        raise InputError(f"In {factor.text}, C() must be outermost. Join it to other columns by a colon: C(site):age.")


def _categorical_uses(factor: Factor) -> list[str]:
    """The variables that a factor can take as levels: alone, in C(), or compared with text."""
    if _is_factor_form(factor):
        return factor.variables
    return [node.id for comparison in _text_comparisons(factor.tree) for node in variable_nodes(comparison)]


def _levels(column: pd.Series, reference: object | None) -> list[str]:
    levels = list(columns.as_labels(column).cat.categories)
    if len(levels) == 1:
        raise InputError(f"Column {column.name!r} is {levels[0]!r} in every row that is used, so it cannot be a term.")
    if reference is not None and columns.label(reference) not in levels:
        raise InputError(f"The reference level {reference!r} is not among those of {column.name!r}: {levels[:20]}.")
    return sorted(levels, key=lambda level: reference is None or level != columns.label(reference))


def _too_wide(design: Design) -> InputError:
    largest = max(design.levels, key=lambda name: len(design.levels[name]), default=None)
    hint = f" Column {largest!r} has {len(design.levels[largest]):,} levels." if largest else ""
    return InputError(f"A design has more than {MAX_COLUMNS} columns, which is the limit.{hint}")
