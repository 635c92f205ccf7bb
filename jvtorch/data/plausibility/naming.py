"""Point a user to the rows that a message is about."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd

from jvtorch.data.tables import Tables
from jvtorch.values.columns import label

MOST_NAMED = 8


def listed(items: Iterable[object], count: int) -> str:
    """The first few of `count` items."""
    more = f" and {count - MOST_NAMED:,} more" * (count > MOST_NAMED)
    return ", ".join(map(label, islice(items, MOST_NAMED))) + more


def name_subjects(ids: pd.Index) -> str:
    """Subjects by id, each once."""
    ids = ids.unique()
    return f"subject{'s' * (len(ids) > 1)} {listed(ids, len(ids))}"


def name_rows(tables: Tables, frame: pd.DataFrame, visits: np.ndarray) -> str:
    """Some `visits` (places in `tables.visits`) by the index of the user's frame, and their subjects."""
    rows = listed(frame.index[tables.rows[visits]], len(visits))
    return f"row{'s' * (len(visits) > 1)} {rows} ({name_subjects(tables.visits.index[visits])})"
