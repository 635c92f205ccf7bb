"""Knots and bounds of splines that give away no subject's value, since a saved fit holds them."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jvtorch.values.disclosure import LEAST_CELL

# A bound is rounded outwards by about this share of the range. Those of cc() set its period, so they move little.
BOUND_STEPS = {"bs": 1 / 20, "cr": 1 / 20, "cc": 1 / 200}


def anonymous_quantiles(quantiles: Iterable[float], column: pd.Series) -> list[float]:
    """Quantiles of a column indexed by subject. One that is a few subjects' own value moves part way to the next."""
    values, moved = column.to_numpy(), []
    for quantile in quantiles:
        if _is_personal(quantile, column) and len(others := values[~_equals(values, quantile)]):
            above = others[others > quantile]
            quantile += (above.min() - quantile) / 2 if len(above) else (others.max() - quantile) / 4
        moved.append(float(quantile))
    return sorted(moved)


def anonymous_bounds(column: pd.Series, share: float) -> tuple[float, float]:
    """The range of a column indexed by subject. An end that is a few subjects' own value goes out to a round number."""
    values = np.unique(column)
    low, high = float(values[0]), float(values[-1])
    # A step as fine as the data's own would give the value away as the bound less one step.
    least = max(share * (high - low), 1.5 * np.diff(values).min())
    digits = -math.floor(math.log10(least))
    step = next(size for each in (1, 2, 5, 10) if (size := each * 10.0**-digits) >= least)
    if _is_personal(low, column):
        low = round((math.ceil(low / step - 1e-6) - 1) * step, digits)
    if _is_personal(high, column):
        high = round((math.floor(high / step + 1e-6) + 1) * step, digits)
    return low, high


def spline(name: str, x: Any, *settings: Any, subjects: pd.Index, _state: dict[str, Any], **named: Any) -> Any:
    """formulaic's bs(), cr() or cc(). The bounds and knots that it learns are made anonymous; those given are kept."""
    transform: Any = TRANSFORMS[name]
    is_learned = bool(_state)
    basis = transform(x, *settings, _state=_state, **named)
    if is_learned or not np.isfinite(x).all() or np.ptp(x) == 0:
        return basis
    given = dict(inspect.signature(transform).bind(x, *settings, **named).arguments)
    column = pd.Series(np.asarray(given.pop("x")), subjects)
    padding = 1 + (given.get("degree", 3) if name == "bs" else 0)
    found = {key: _state[key] for key in ("lower_bound", "upper_bound")} | {"knots": _state["knots"][padding:-padding]}
    anonymous = [*anonymous_bounds(column, BOUND_STEPS[name]), anonymous_quantiles(found["knots"], column)]
    chosen = {key: value for key, value in zip(found, anonymous, strict=True) if given.get(key) is None}
    if found | chosen == found:
        return basis
    _state.clear()
    return transform(x, _state=_state, **given | chosen | {"df": None})


def _equals(values: np.ndarray, value: float) -> np.ndarray:
    return np.abs(values - value) <= 1e-9 * np.ptp(values)


def _is_personal(value: float, column: pd.Series) -> bool:
    return 0 < column.index[_equals(column.to_numpy(), value)].nunique() < LEAST_CELL
