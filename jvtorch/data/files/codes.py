"""Numbers that stand for something else: codes for a missing value, and Stata's and SPSS's labelled values."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from jvtorch.values.columns import MISSING_TEXT, label

type Doubts = defaultdict[str, list[str]]  # a warning's text, and the places that it applies to

MANY_VALUES = 20  # more than a rating scale has
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?id|id[\W_].*|(p|s|pt|pat|patient|u?subj|subject|person|participant|study|record|case)"
    r"[\W_]?(id|no|nr|num|number)|subj|subject|patient|person|participant)|.*[a-z](ID|Id)"
)
NO_ANSWER = re.compile(
    r"\b(missing|refus\w*|declined|unknown|dk|n/?a|inap\w*|skip\w*|no (answer|response|data)|(don.?t|do not) know|"
    r"not (known|applicable|asked|answered|stated|measured|recorded|available|done))\b",
    re.IGNORECASE,
)
KEPT_AS_ID = "It was kept as an id. If it means that the id is missing, give `missing` by column."
MAY_BE_TRUE = (
    "A code in `missing` was blanked where it may be a true value or an id. Give the codes by column, as in "
    "missing={'smoking': [9]}."
)
READ_AS_NUMBER = (
    "A labelled code was read as a number, like the rest of its column. If it means that the value is missing, list "
    "it in `missing`."
)
MERGED = "Codes with the same label were read as one level. With labels=False they stay apart."


@dataclass(frozen=True)
class MissingCodes:
    """The reader's `missing`: a list for every column, or a list for each of some columns."""

    given: Sequence[Any] | Mapping[str, Sequence[Any]]

    def _of(self, name: Hashable) -> pd.Series:
        codes = self.given.get(str(name), []) if isinstance(self.given, Mapping) else self.given
        return pd.Series([label(code) for code in codes], dtype=object)

    def words(self, name: Hashable) -> list[str]:
        """The codes of a column that are not numbers."""
        codes = self._of(name)
        return codes[pd.to_numeric(codes, errors="coerce").isna()].tolist()

    def numbers(self, name: Hashable) -> np.ndarray:
        """The codes of a column that are numbers."""
        codes = self._of(name)
        return codes[~codes.isin(self.words(name))].to_numpy(float)

    def blank(self, column: pd.Series, is_id: bool, doubts: Doubts) -> pd.Series:
        """The column without its codes. A code meant for every column spares the id of the same number."""
        if self._of(column.name).empty or column.dtype.kind in "bmM":
            return column
        places, values = pd.factorize(column)
        codes, absent = self.numbers(column.name), np.zeros(len(values), bool)
        if types.is_numeric_dtype(column):
            numbers = values.to_numpy(float)
            if column.dtype == np.float32:  # Stata's float holds 99.9 inexactly
                codes = codes.astype(np.float32).astype(float)
        else:
            text = pd.Series([label(value) for value in values], dtype=object)
            numbers = pd.to_numeric(text, errors="coerce").to_numpy(float)
            absent = text.isin(self.words(column.name)).to_numpy()
        is_code = np.isin(numbers, codes)
        if is_code.any() and not isinstance(self.given, Mapping):
            others = np.unique(numbers[~is_code & np.isfinite(numbers)])
            for code in np.unique(numbers[is_code]):
                if is_id and code >= 0:
                    is_code &= numbers != code
                    if len(others) > MANY_VALUES and not _fits_among(code, others, reach=1):
                        doubts[KEPT_AS_ID].append(f"{column.name!r} has {code:g}, far from the other ids")
                elif _fits_among(code, others, reach=0.5 if len(others) > MANY_VALUES else None):
                    among = f"among values from {others[0]:g} to {others[-1]:g}"
                    doubts[MAY_BE_TRUE].append(f"{column.name!r} has {code:g} {among}")
        return column.mask(np.append(absent | is_code, False)[places])

    def blank_labelled(self, column: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
        """The column without the values whose labels mean missing."""
        if not labels:
            return column
        absent = {*MISSING_TEXT, *self.words(column.name)} - {"", "."}  # those two label the middle of a scale
        return column.mask(column.isin([code for code, text in labels.items() if text.strip() in absent]))


def _fits_among(code: float, others: np.ndarray, reach: float | None) -> bool:
    """Whether a code lies within sorted values, or beyond them by at most the quantile `reach` of their gaps."""
    if len(others) < 2 or code < 0 <= others[0]:
        return False
    margin = 0 if reach is None else np.quantile(np.diff(others), reach)
    return bool(others[0] - margin <= code <= others[-1] + margin)


def likely_id(columns: Sequence[pd.Series]) -> Hashable | None:
    """The column with the plainest name of an id, or else the very first if it counts 1, 2, 3 and on."""
    if named := [column.name for column in columns if ID_NAME.fullmatch(str(column.name))]:
        return min(named, key=lambda name: len(str(name)))
    first = next(column for column in columns if column.name != "")  # R's row names have no name
    counts_up = types.is_numeric_dtype(first) and first.min() in (0, 1) and first.diff().iloc[1:].isin([0, 1]).all()
    return first.name if counts_up and first.nunique() > MANY_VALUES else None


def apply_labels(column: pd.Series, labels: Mapping[Any, str], doubts: Doubts) -> pd.Series:
    """Levels in the order of their codes where most values have a label, and otherwise the values as they are."""
    names = {code: text.strip() for code, text in labels.items() if text.strip() not in MISSING_TEXT}
    if not names:
        return column
    present = sorted(code for code in column.dropna().unique().tolist() if code != "")
    labelled = [code for code in present if code in names]
    if not labelled:
        return column
    is_numeric = types.is_numeric_dtype(column)
    odd = {code for code in labelled if NO_ANSWER.search(names[code]) or (is_numeric and _is_set_apart(code, present))}
    answers, named_answers = len(present) - len(odd), len(labelled) - len(odd)
    if is_numeric and 2 * named_answers <= answers and (named_answers, answers) != (1, 2):
        plain = np.setdiff1d(present, labelled)
        doubts[READ_AS_NUMBER] += [
            f"{column.name!r} has {label(code)} ({names[code]!r})"
            for code in labelled
            if code in odd or not _fits_among(code, plain, reach=1)
        ]
        return column

    levels = pd.Series({code: names.get(code, f"code {label(code)}" if is_numeric else code) for code in present})
    if shared := levels[levels.duplicated()].unique().tolist():
        doubts[MERGED] += [f"{column.name!r} has several for {text!r}" for text in shared]
    # Of two codes, only 0 and 1 say which is the event: 1 and 2 are as often yes and no as no and yes.
    is_ranked = is_numeric and not odd and (levels.nunique() > 2 or present == [0, 1])
    return column.map(levels).astype(pd.CategoricalDtype(levels.unique(), is_ranked))


def _is_set_apart(code: float, present: list[float]) -> bool:
    """Whether a code is of the kind that surveys keep for no answer, as -9 or 99, and is not part of a scale."""
    if code < 0:
        return not {-code, 0} <= set(present) or code + 1 not in present
    return re.fullmatch(r"9|9+[6-9]|7{2,}|8{2,}", label(code)) is not None and not {code - 1, code - 4} <= set(present)
