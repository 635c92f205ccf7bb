"""Summaries that can be shared, because none rests on one subject or on a very few."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

LEAST_CELL = 5  # subjects: a smaller group's summary comes too close to one subject's values


def count_subjects(owner: np.ndarray) -> int:
    """The number of subjects among rows that are sorted by subject."""
    return int(np.count_nonzero(np.diff(owner, prepend=-1)))


def holders(column: pd.Series, owner: np.ndarray) -> pd.Series:
    """How many subjects have each of a column's values."""
    levels = pd.Categorical(column)
    size, known = len(levels.categories), levels.codes >= 0
    pairs = np.sort(owner[known] * size + levels.codes[known], kind="stable")  # nearly sorted already
    return pd.Series(np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % size, minlength=size), levels.categories)


def rests_on_few(values: np.ndarray, owner: np.ndarray) -> bool:
    """Whether only a few subjects have a value, or only a few depart from the value that all the rest have."""
    known = ~np.isnan(values)
    values, owner = values[known], owner[known]
    return count_subjects(owner) < LEAST_CELL or 0 < count_subjects(owner[values != np.median(values)]) < LEAST_CELL


def round_quantiles(values: np.ndarray, probabilities: Sequence[float], owner: np.ndarray | None = None) -> np.ndarray:
    """Rising quantiles that are no subject's own value. `owner` is sorted; by default each value is a subject's.

    Each has `LEAST_CELL` subjects at or beyond it on either side and, unless that many share it, is rounded to
    between a tenth and a hundredth of the quantiles' span. Where there is no such number, it is the mean.
    """
    owner = np.arange(len(values)) if owner is None else owner
    starts = np.flatnonzero(np.diff(owner, prepend=-1))
    if len(starts) < LEAST_CELL:
        return np.full(len(probabilities), values.mean())
    low = np.sort(np.minimum.reduceat(values, starts))[LEAST_CELL - 1]
    high = np.sort(np.maximum.reduceat(values, starts))[-LEAST_CELL]
    exact = np.quantile(values, probabilities).clip(low, high)
    is_common = np.array([count_subjects(owner[values == each]) >= LEAST_CELL for each in exact])
    rounded = np.full(len(exact), values.mean())
    if low < high:
        digits = 1 - int(np.floor(np.log10(np.ptp(exact) or high - low)))
        step = 10.0**-digits
        rounded = exact.round(digits).clip(np.ceil(low / step) * step, np.floor(high / step) * step).round(digits)
    return np.sort(np.where(is_common, exact, rounded))


def typical_times(time: pd.Series, owner: np.ndarray, most: int, on_grid: bool) -> list[float]:
    """The times that enough subjects share, if the times are up to `most`; or else five `round_quantiles`.

    With `on_grid` no other time will do, so there are none where none is shared.
    """
    known = time.notna().to_numpy()
    if on_grid or time.nunique() <= most:
        counts = holders(time, owner)
        common = counts.index[counts >= LEAST_CELL].tolist()
        if on_grid or len(common) > 1 or not known.any():
            return common
    return np.unique(round_quantiles(time.to_numpy()[known], [0.1, 0.3, 0.5, 0.7, 0.9], owner[known])).tolist()
