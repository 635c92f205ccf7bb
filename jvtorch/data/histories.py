"""Columns that change between visits, at any time of follow-up."""

import numpy as np
import pandas as pd

from jvtorch.data.picks import Readings
from jvtorch.errors import InputError
from jvtorch.values import columns

UNEXPLAINED = 1e-3  # the share of a column's variance within subjects that rounding may leave
LEAST_DISTINCT = 4  # with fewer values, a column may be a step that all take at once


def history(values: pd.Series, owner: np.ndarray, time: np.ndarray) -> Readings:
    """The known values, in order of subject and time."""
    rows = np.flatnonzero(values.notna().to_numpy() & ~np.isnan(time))
    rows = rows[np.lexsort([time[rows], owner[rows]])]
    found = Readings(values.iloc[rows], owner[rows], time[rows])
    if (clashes := np.append(False, (np.diff(found.time) == 0) & _changes(found)[1:])).any():
        raise InputError(
            f"The hazard follows {values.name!r} through time, but {columns.example(found.values, clashes)} shares "
            "its time with another value."
        )
    return found


def _changes(readings: Readings) -> np.ndarray:
    """Whether each value differs from the subject's one before."""
    values, changes = readings.values.array, np.zeros(len(readings.owner), bool)
    changes[1:] = (np.diff(readings.owner) == 0) & np.asarray(values[1:] != values[:-1])
    return changes


def change_times(histories: list[Readings]) -> tuple[np.ndarray, np.ndarray]:
    """The subject and the time of each change."""
    pairs = [(each.owner[changes], each.time[changes]) for each in histories for changes in [_changes(each)]]
    owners, times = zip((np.zeros(0, int), np.zeros(0)), *pairs, strict=True)
    return np.concatenate(owners), np.concatenate(times)


def carried(readings: Readings, owner: np.ndarray, time: np.ndarray, earliest: bool = True) -> Readings:
    """The last row strictly before each time, since one at an event's own time may be its result.

    Before any row it is the subject's first if `earliest`, and otherwise missing.
    """
    rows = np.searchsorted(readings.owner + 1j * readings.time, owner + 1j * time) - 1
    owners = np.append(readings.owner, -1)
    rows = np.where(earliest & (owners[rows] != owner), rows + 1, rows)
    rows = np.where(owners[rows] == owner, rows, -1)
    values = pd.Series(readings.values.array.take(rows, allow_fill=True), name=readings.values.name)
    return Readings(values, owner, np.append(readings.time, np.nan)[rows])


def rate_in_time(readings: Readings, clock: str) -> float | None:
    """How fast a column runs with the clock, as age does. None if it is no function of time."""
    if columns.is_text(readings.values) or readings.values.nunique() < LEAST_DISTINCT:
        return None
    time = (readings.time - readings.time.mean()) / readings.time.std()
    table = pd.DataFrame({"value": readings.values.to_numpy(), 1: time, 2: time**2, 3: time**3})
    within = (table - table.groupby(readings.owner).transform("mean")).to_numpy()

    def fitted(degree: int) -> tuple[float, bool]:
        slopes = np.linalg.lstsq(within[:, 1 : 1 + degree], within[:, 0])[0]
        left = within[:, 0] - within[:, 1 : 1 + degree] @ slopes
        return slopes[0] / readings.time.std(), left @ left < UNEXPLAINED * within[:, 0] @ within[:, 0]

    rate, is_line = fitted(1)
    if not is_line and fitted(3)[1]:
        raise InputError(
            f"{readings.values.name!r} is a curve in {clock!r}, and the hazard needs it between visits too. Write it "
            f"in the marker's formulas as a function of {clock}, such as I({clock} ** 2)."
        )
    return float(rate) if is_line else None
