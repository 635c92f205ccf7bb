"""Numbers that are no measurements: codes for a missing value, and slips of the decimal point."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jvtorch.data.cohort import Cohort
from jvtorch.data.limits import column_limits
from jvtorch.data.plausibility.naming import listed, name_rows, name_subjects
from jvtorch.formulas.specification import Specification
from jvtorch.values import columns

_REPEATED = [int(digit * length) for digit in "789" for length in range(2, 9)]
_NINES = [10**length - less for length in range(2, 9) for less in (2, 3)] + [99.9, 99.99, 999.9, 999.99, 9999.9]
LONG_CODES = np.array([sign * code for code in _REPEATED + _NINES for sign in (1, -1)])
SHORT_CODES = np.array([*range(-9, 1), 9])
LEAST_DISTINCT = 20


def value_doubts(model: Specification, cohort: Cohort, frame: pd.DataFrame) -> Iterator[str]:
    """Look through the marker, the times, the covariates and the outcome."""
    tables, marker = cohort.tables, model.marker_response.variables[0]
    times = {model.time, *(name for factor in filter(None, model.follow_up) for name in factor.variables)}
    classes = model.outcome_response.variables if model.outcome_response and not model.family_type.is_number else []
    skipped = [*tables.visits.columns, *classes, *model.interval]
    subjects = tables.subjects.filter(model.subject_variables).drop(columns=skipped, errors="ignore")
    for table in (tables.visits, subjects):
        for name, column in table.items():
            if columns.is_text(column) or name in tables.date_columns or name in model.limit_columns:
                continue
            values = column.to_numpy()
            coded = np.isin(values, _missing_codes(values, name in times))
            stray = np.zeros(len(values), bool)
            if name == marker:
                coded &= (values[:, None] != column_limits(model, table)).all(1)
                stray[~coded] = _tenfold(values[~coded], tables.owner[~coded])
            stray[~coded] |= _far_apart((cohort.marker.numpy() if name == marker else values)[~coded])
            for found, kind, cure in (
                (coded, "a code for a missing value", "If so, set it to NaN, or read the file with `missing`."),
                (stray, "a typing error or another unit", "Correct it, or set it to NaN."),
            ):
                if found.any():
                    places, rest = np.flatnonzero(found), values[~(coded | stray)]
                    where = (
                        name_subjects(table.index[places]) if table is subjects else name_rows(tables, frame, places)
                    )
                    shown = pd.unique(values[places])
                    yield (
                        f"Column {name!r} has {listed((f'{value:.8g}' for value in shown), len(shown))} in "
                        f"{len(places):,} of its {len(values):,} values, which looks like {kind}: {where}. The rest "
                        f"run from {np.nanmin(rest):g} to {np.nanmax(rest):g}. {cure}"
                    )


def _missing_codes(values: np.ndarray, is_time: bool) -> list[float]:
    """The usual codes that stand apart from the other values, or are far more common than their neighbours."""
    known = LONG_CODES if is_time else np.append(LONG_CODES, SHORT_CODES)  # a visit at -1 or 9 may well be planned
    if not np.isin(values, known).any():
        return []
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_code, found = np.isin(distinct, known), []
    can_be_real = ~is_code | ((distinct >= 0) & (distinct < 10))
    for place in np.flatnonzero(is_code):
        code, count, share = distinct[place], counts[place], counts[place] / counts.sum()
        others = can_be_real & (distinct != code)
        if others.sum() < (LEAST_DISTINCT if code == 0 else 2):
            continue
        rest = distinct[others]
        gap, spread, step = max(rest[0] - code, code - rest[-1]), rest[-1] - rest[0], np.median(np.diff(rest))
        if code == 0:
            is_apart = share < 0.05 and gap > spread / 3
        elif code == 9:
            is_apart = share < 0.2 and count > 1 and gap >= spread
        elif code < 0 <= rest[0]:
            is_apart = code < -9 or (share < 0.2 and (count > 1 or code in (-1, -9)))
        else:
            is_apart = gap > spread / (2 if count > 1 else 1)
        neighbours = np.delete(counts, place)[max(0, place - 5) : place + 5]
        is_heaped = abs(code) >= 99 and len(rest) >= LEAST_DISTINCT and count >= 5 * neighbours.max() + 2
        if (is_apart and gap > 3 * step) or is_heaped:
            found.append(code)
    return found


def _tenfold(values: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Values of a positive marker that are many times their subject's median, or a small part of it, as few are."""
    if (values > 0).mean() < 0.99:
        return np.zeros(len(values), bool)
    usual = pd.Series(values).groupby(owner).transform("median").to_numpy()
    usual = np.where(np.bincount(owner)[owner] >= 3, usual, np.median(values))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.nan_to_num(np.abs(np.log(values / usual)), posinf=0)
    if not (found := ratio > np.log(5)).any():
        return found
    distance = np.abs(values - usual)
    found &= (ratio > 3 * np.quantile(ratio, 0.95)) & (distance > 3 * np.quantile(distance, 0.95))
    # An honest tail thins out: it has many more values on the way there, on the same side.
    on_the_way = (ratio > np.log(2.5)) & (ratio <= np.log(5))
    for side in (values > usual, values < usual):
        if (on_the_way & side).sum() > (found & side).sum() / 2:
            found &= ~side
    return found


def _far_apart(values: np.ndarray) -> np.ndarray:
    """The few values, if any, that lie ten times as far from the median as all the others."""
    known = values[~np.isnan(values)]
    if len(pd.unique(known[:10_000])) < LEAST_DISTINCT:
        return np.zeros(len(values), bool)
    centre, most = np.median(known), max(2, len(known) // 50)
    furthest = np.sort(np.partition(np.abs(known - centre), -most - 1)[-most - 1 :])
    gaps = np.flatnonzero((furthest[1:] > 10 * furthest[:-1]) & (furthest[:-1] > 0))
    return np.abs(values - centre) > (furthest[gaps[0]] if len(gaps) else np.inf)
