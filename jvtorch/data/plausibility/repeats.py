"""Visits that are in the data more than once. Copies shrink a subject's variance and overstate what is known of it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
lazy from scipy.special import pdtrc

from jvtorch.data.cohort import Cohort
from jvtorch.data.plausibility.naming import name_rows
from jvtorch.data.tables import Tables
from jvtorch.errors import InputError
from jvtorch.formulas.specification import Specification

LEAST_CASES = 20
SAMPLED_VISITS = 20_000
CLUSTERING = 30  # how much likelier than two strangers' values a subject's own two may be to tie by chance


def repeat_doubts(model: Specification, cohort: Cohort, frame: pd.DataFrame) -> Iterator[str]:
    """Tell copies from replicate readings and from ties by chance."""
    tables = cohort.tables
    same_occasion = np.diff(tables.owner, prepend=-1) == 0
    if model.time:
        same_occasion &= _as_before(tables.visits[model.time])
    tied = same_occasion.copy()  # visits are sorted by all their columns, so equal ones are neighbours
    for _, column in tables.visits.items():
        tied &= _as_before(column)
    if not tied.any():
        return
    cure = "Remove the copies, as with drop_duplicates(); look for a file read twice, or a merge that multiplied rows."
    starts = np.flatnonzero(~tied)
    copies, first = np.diff(starts, append=len(tied)), np.flatnonzero(np.diff(tables.owner[starts], prepend=-1))
    distinct, multiplied = np.diff(first, append=len(starts)), np.gcd.reduceat(copies, first) > 1
    if multiplied.all() and len(starts) >= len(first) + LEAST_CASES:
        raise InputError(
            f"Every visit is repeated: {tied.sum():,} of the {len(tied):,} rows are copies, such as "
            f"{name_rows(tables, frame, np.flatnonzero(tied)[:1])}. {cure}"
        )
    has_no_replicates = bool(model.time) and tied.sum() >= 0.9 * same_occasion.sum()
    multiplied &= distinct >= 3
    if has_no_replicates and tied.sum() >= 5:
        found = np.flatnonzero(tied)
    elif multiplied.sum() >= max(5, 0.2 * (distinct >= 3).sum()):
        found = np.flatnonzero(tied & np.isin(tables.owner, tables.owner[starts[first[multiplied]]]))
    else:
        found = _whole_copies(tables, frame, tied)
        if len(found) and not (has_no_replicates or _numbers_its_visits(model, tables, frame, same_occasion, found)):
            found = _beyond_chance(cohort, found)
    if len(found):
        yield (
            f"{len(found):,} of the {len(tied):,} visits repeat another of the same subject exactly: "
            f"{name_rows(tables, frame, found)}. Each counts as a new measurement, which makes the subject's variance "
            f"too small. {cure}"
        )


def _as_before(column: pd.Series) -> np.ndarray:
    return np.append(False, np.asarray(column.array[1:] == column.array[:-1]))


def codes(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Some rows of the user's frame, with a number for each distinct value. Columns are numbered too."""
    coded = {}
    for place, (_, column) in enumerate(frame.iloc[rows].items()):
        coded[place] = pd.factorize(column.map(str) if column.dtype == object else column)[0]  # a list has no hash
    return pd.DataFrame(coded)


def _whole_copies(tables: Tables, frame: pd.DataFrame, tied: np.ndarray) -> np.ndarray:
    """The `tied` visits that repeat another in every column of the user's frame."""
    involved = np.flatnonzero(tied | np.append(tied[1:], False))
    return involved[codes(frame, tables.rows[involved]).duplicated().to_numpy()]


def _numbers_its_visits(
    model: Specification, tables: Tables, frame: pd.DataFrame, same_occasion: np.ndarray, copies: np.ndarray
) -> bool:
    """Whether, copies aside, some column tells all the readings of an occasion apart, as a date or a counter does."""
    visits = np.delete(np.arange(len(same_occasion)), copies)[:SAMPLED_VISITS]
    occasion, marker = (~same_occasion).cumsum()[visits], tables.visits[model.marker_response.variables[0]]
    if len(visits) - len(np.unique(occasion)) < LEAST_CASES:
        return False
    for _, column in codes(frame, tables.rows[visits]).items():
        pairs = pd.DataFrame({"occasion": occasion, "marker": marker.to_numpy()[visits], "value": column})
        follows_marker = pairs.duplicated(["marker", "value"]).sum() == pairs.duplicated("marker").sum()
        if not follows_marker and not pairs.duplicated(["occasion", "value"]).any():
            return True
    return False


def _beyond_chance(cohort: Cohort, copies: np.ndarray) -> np.ndarray:
    """The `copies` of a value that no other subject has, if the marker has too many digits for so many ties."""
    value, _ = pd.factorize(cohort.marker.numpy())
    subjects = np.bincount(pd.DataFrame({"value": value, "owner": cohort.tables.owner}).drop_duplicates()["value"])
    private = copies[subjects[value[copies]] == 1]
    expected = (subjects > 1).sum() * CLUSTERING / len(cohort.counts)
    return private if len(private) and pdtrc(len(np.unique(value[private])) - 1, expected) < 1e-4 else copies[:0]
