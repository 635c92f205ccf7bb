"""first() and last(): one value for each subject, from a column that changes between visits."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jvtorch.errors import InputError
from jvtorch.values import columns


class Readings(NamedTuple):
    """A column over time. It includes the rows that lack a marker."""

    values: pd.Series  # (rows,), tidy and indexed by subject id
    owner: np.ndarray  # (rows,): each row's subject
    time: np.ndarray  # (rows,)

    def _where(self, keep: np.ndarray) -> Readings:
        return Readings(self.values[keep], self.owner[keep], self.time[keep])

    def renumber(self, places: np.ndarray) -> Readings:
        """Give each subject its new place. Those whose place is -1 are left out."""
        return self._replace(owner=places[self.owner])._where(places[self.owner] >= 0)

    def take(self, chosen: np.ndarray) -> Readings:
        """See `Tables.take`."""
        rows, owner = rows_of(self.owner, chosen)
        return Readings(self.values.iloc[rows], owner, self.time[rows])

    def up_to(self, limit: np.ndarray) -> Readings:
        """The rows no later than each subject's `limit` (subjects,)."""
        return self._where(self.time <= limit[self.owner])

    def chosen(self, name: str) -> Readings:
        """The rows of each subject's latest known value if `name` is a last(), and otherwise of its earliest."""
        known = self._where(self.values.notna().to_numpy())
        best = pd.Series(known.time).groupby(known.owner).transform("max" if name.startswith("last") else "min")
        return known._where(known.time == best.to_numpy())

    def pick(self, name: str, ids: pd.Index) -> pd.Series:
        """The value of `first(column)` or `last(column)` for each of `ids`, or NaN."""
        values, owner, _ = self.chosen(name)
        result = spread(values, owner, ids)
        if (differs := np.asarray(result.array[owner] != values.array)).any():
            raise InputError(
                f"{name} is ambiguous: {columns.example(values, differs)} shares its time with another value."
            )
        return result


def spread(column: pd.Series, owner: np.ndarray, ids: pd.Index) -> pd.Series:
    """One of each subject's values, or NaN."""
    row = np.full(len(ids), -1)
    row[owner] = np.arange(len(owner))
    return pd.Series(column.array.take(row, allow_fill=True), ids, name=column.name)


def rows_of(owner: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each of the `chosen` subjects in turn, and each row's place in `chosen`."""
    order = owner.argsort(kind="stable")
    starts, ends = (owner[order].searchsorted(chosen, side) for side in ("left", "right"))
    number = np.repeat(np.arange(len(chosen)), ends - starts)
    return order[(ends - (ends - starts).cumsum())[number] + np.arange(len(number))], number
