"""The order of a subject's visits, as far as the data give one."""

from typing import NamedTuple

import numpy as np

from jvtorch.data.cohort import Encoding
from jvtorch.data.tables import Tables

NO_ORDER = "the visits have no order: give the model's `time`"


class Occasions(NamedTuple):
    """Each subject's distinct times, in order. Visits at one time have no order, and one without a time has no place.

    The order of the rows of `Tables.visits` says nothing: at a tied or missing time it follows the marker.
    """

    visits: np.ndarray  # (timed visits,): the rows that have a time, by subject and time
    place: np.ndarray  # (timed visits,): the occasion of each
    owner: np.ndarray  # (occasions,)
    time: np.ndarray  # (occasions,)

    @classmethod
    def of(cls, tables: Tables, time: str | None) -> Occasions:
        """Without a `time` there are none."""
        values = tables.visits[time].to_numpy(float) if time else np.full(len(tables.owner), np.nan)
        order = tables.time_order(time)
        visits = order[~np.isnan(values[order])]
        owner, values = tables.owner[visits], values[visits]
        is_new = (np.diff(owner, prepend=-1) != 0) | (np.diff(values, prepend=np.nan) != 0)
        return cls(visits, is_new.cumsum() - 1, owner[is_new], values[is_new])

    @property
    def later(self) -> np.ndarray:
        """The occasions that follow another of the same subject."""
        return np.flatnonzero(self.owner[1:] == self.owner[:-1]) + 1

    @property
    def number(self) -> np.ndarray:
        """Each occasion's number within its subject, from zero."""
        return np.arange(len(self.owner)) - np.searchsorted(self.owner, self.owner)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Values (visits,) averaged by occasion."""
        return np.bincount(self.place, values[self.visits]) / np.bincount(self.place)


def stand_in(encoding: Encoding) -> str:
    """Says which column orders the visits, where the model has no `time`; or else is empty."""
    return f"visits ordered by {encoding.time}" if encoding.time and not encoding.model.time else ""
