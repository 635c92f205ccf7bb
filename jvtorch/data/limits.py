"""A marker's floor and ceiling, from the column's own units to those of the formula's left side."""

import numpy as np
import pandas as pd

from jvtorch.errors import InputError
from jvtorch.formulas.design import Design
from jvtorch.formulas.specification import Specification
from jvtorch.values import columns


def column_limits(model: Specification, visits: pd.DataFrame) -> np.ndarray:
    """In the column's own units, (visits, 2). They are infinite where there is none, as in a blank cell."""
    bounds = np.tile([-np.inf, np.inf], (len(visits), 1))
    for bound, limit in zip(bounds.T, model.limits or (), strict=False):
        given = visits.get(limit, np.nan) if isinstance(limit, str) else np.nan if limit is None else limit
        np.copyto(bound, given, where=~np.isnan(np.asarray(given)))
    if (crossed := bounds[:, 0] >= bounds[:, 1]).any():
        low = columns.example(pd.Series(bounds[:, 0], visits.index), crossed)
        raise InputError(f"The low one of `limits` must lie below the high one at every visit, but it is {low}.")
    return bounds


def within_limits(model: Specification, visits: pd.DataFrame) -> pd.DataFrame:
    """The visits, with each marker beyond a limit moved to it."""
    name = model.marker_response.variables[0]
    return (
        visits.assign(**{name: visits[name].to_numpy().clip(*column_limits(model, visits).T)})
        if model.limits
        else visits
    )


def modelled_limits(model: Specification, response: Design, visits: pd.DataFrame) -> np.ndarray | None:
    """On the scale of the left side, (visits, 2). A falling one, such as 30 - score, turns a ceiling into a floor."""
    if not model.limits:
        return None
    name, found = model.marker_response.variables[0], np.tile([-np.inf, np.inf], (len(visits), 1))
    for end, bound in enumerate(column_limits(model, visits).T):
        rows = np.flatnonzero(np.isfinite(bound))
        inward = (1 - 2 * end) * 1e-6 * np.abs(bound[rows]).clip(1e-3)
        try:
            at, inside = (
                response.matrix(visits.iloc[rows].assign(**{name: bound[rows] + step})) for step in (0, inward)
            )
        except InputError:  # as with log(0): the marker cannot get there, or its own value would have been refused
            continue
        found[rows, np.where(inside == at, end, inside < at)[:, 0].astype(int)] = at[:, 0]
    return found
