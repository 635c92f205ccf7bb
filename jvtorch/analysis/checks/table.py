"""Whether the data's statistics lie among those of their replicates."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

# A check fails only if it is extreme both by rank and by distance, so that a true model seldom fails any.
EXTREME_P, EXTREME_DISTANCE = 0.01, 3.3
LEAST_REPLICATES = 10
PILES = ("floor: share at the lowest value", "ceiling: share at the highest value")
TAILS = ("floor: length of the lower tail", "ceiling: length of the upper tail")
LEAST_PILE, LEAST_PILED_VISITS = 0.01, 4  # a smaller excess is a few chance ties

type Rows = dict[str, float]


def check_table(
    pairs: list[tuple[Rows, Rows]], notes: Mapping[str, str], visits: int, distance: float = EXTREME_DISTANCE
) -> pd.DataFrame:
    """A row per check, from the statistics of the data and of a replicate at each draw.

    `notes` has what the design says of a check, such as why it cannot be made. Such a check has no `passed`.
    """
    rows = {}
    for name in pairs[0][0]:
        observed, replicated = np.array([(own[name], other[name]) for own, other in pairs], float).T
        usable = np.isfinite(observed) & np.isfinite(replicated)
        if usable.sum() < max(LEAST_REPLICATES, len(usable) / 2):
            rows[name] = _not_finite(name, observed, replicated, notes.get(name))
            continue
        observed, replicated = observed[usable], replicated[usable]
        p_value = (replicated > observed).mean() + (replicated == observed).mean() / 2
        failed = min(p_value, 1 - p_value) < EXTREME_P and _is_far(name, observed, replicated, visits, distance)
        lost = f"{(~usable).sum()} of {len(usable)} replicates are not finite" * (not usable.all())
        note = "; ".join(filter(None, [notes.get(name), lost]))
        rows[name] = [observed.mean(), *np.quantile(replicated, [0.5, 0.025, 0.975]), p_value, not failed, note]
    names = ["observed", "replicated", "2.5%", "97.5%", "p_value", "passed", "note"]
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="check"), names).astype({"passed": "boolean"})


def _is_far(name: str, observed: np.ndarray, replicated: np.ndarray, visits: int, distance: float) -> bool:
    low, middle, high = np.quantile(replicated - observed, [0.16, 0.5, 0.84])
    if name in PILES and -middle <= max(LEAST_PILE, LEAST_PILED_VISITS / visits):
        return False
    if name in TAILS and observed.max() == 0 < replicated.min():
        return True  # a length can be no shorter, however much the replicates vary
    return abs(middle) > distance * (high - low) / 2


def _not_finite(name: str, observed: np.ndarray, replicated: np.ndarray, reason: str | None) -> list[object]:
    """The row of a statistic that the data or the replicates mostly lack. If just one of them does, they differ."""
    own, other = (each[np.isfinite(each)] for each in (observed, replicated))
    has_own, has_other = 2 * len(own) >= len(observed), 2 * len(other) >= len(observed)
    numbers = [own.mean() if has_own else np.nan]
    numbers += [*(np.quantile(other, [0.5, 0.025, 0.975]) if has_other else [np.nan] * 3), np.nan]
    if name in TAILS and min(len(own), len(other)) < len(observed) > abs(len(own) - len(other)):
        # Coarse rounding can close the quartiles by chance, in the data and in replicates alike.
        return [*numbers, None, "half of the values are the same"]
    if has_own != has_other:
        return [*numbers, False, "not finite in most replicates" if has_own else "not finite in the data alone"]
    return [*numbers, None, "too few draws" if has_own else reason or "not finite in the data or the replicates"]
