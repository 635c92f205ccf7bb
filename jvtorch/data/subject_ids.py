"""Match subjects' ids across frames, by value."""

import numpy as np
import pandas as pd
from pandas.api import types

from jvtorch.errors import InputError
from jvtorch.values import columns


def match_subjects(ids: pd.Index, given: pd.Series) -> np.ndarray:
    """The place in `ids` of each id given."""
    _, (own, codes) = match_ids([ids.to_series(), given])
    places = pd.Index(own).get_indexer(codes)
    if (places < 0).any():
        raise InputError(f"{given.name} = {columns.label(given[places < 0].iloc[0])} is not among the subjects given.")
    return places


def match_ids(given: list[pd.Series]) -> tuple[pd.Index, list[np.ndarray]]:
    """The sorted ids as given, and each row's place among them (-1 without an id).

    Ids match by their labels, so 7 is 7.0 and '7' but not '007'; where one frame has numbers and the other
    text, the text is read as numbers if that merges no two ids.
    """
    factorised = [pd.factorize(column) for column in given]
    values = [pd.Index(np.asarray(unique)) for _, unique in factorised]
    if all(types.is_numeric_dtype(each) for each in values):
        keys = values
    else:
        keys = [pd.Index([columns.label(value) for value in each], dtype=object) for each in values]
        keys = [each.where(~each.isin(columns.MISSING_TEXT)) for each in keys]
        as_numbers = [pd.to_numeric(each, errors="coerce") for each in keys]
        # With text in both frames, '7' and '007' stay apart even if each frame has only one of them.
        groups = [[0], [1]] if any(map(types.is_numeric_dtype, values)) else [list(range(len(keys)))]
        if all(_distinct(keys, group) == _distinct(as_numbers, group) for group in groups):
            keys = as_numbers
    codes, _ = pd.factorize(keys[0].append(keys[1:]), sort=True)
    _, first = np.unique(codes, return_index=True)
    ids = values[0].append(values[1:])[first[codes[first] >= 0]].rename(given[0].name)
    starts = np.cumsum([0, *map(len, values)])
    return ids, [
        np.append(codes[start : start + len(unique)], -1)[rows]
        for start, (rows, unique) in zip(starts, factorised, strict=False)
    ]


def _distinct(keys: list[pd.Index], group: list[int]) -> int:
    return keys[group[0]].append([keys[index] for index in group[1:]]).nunique()
