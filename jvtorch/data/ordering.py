"""Sort a long table's rows by subject."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jvtorch.runtime.threads import in_threads

BLOCK_ROWS = 16_384


def sort_rows(owner: np.ndarray, keys: Sequence[ArrayLike]) -> np.ndarray:
    """`np.lexsort([*keys, owner])`, in blocks of whole subjects, which is several times faster for millions of rows."""
    order, arrays = owner.argsort(kind="stable"), [*map(np.asarray, keys), owner]
    starts = np.unique(owner.searchsorted(owner[order[BLOCK_ROWS::BLOCK_ROWS]], sorter=order))

    def sort(rows: np.ndarray) -> np.ndarray:
        return rows[np.lexsort([each[rows] for each in arrays])]

    return np.concatenate(list(in_threads(sort, np.split(order, starts))))
