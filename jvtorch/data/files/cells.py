"""The cells of a text file or a workbook to numbers, where they are numbers."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jvtorch.data.files.codes import Doubts, MissingCodes
from jvtorch.errors import InputError
from jvtorch.values.columns import MISSING_TEXT, label

_WHOLE = r"[-+]?\d+"
_WHICH_MARK = "Give decimal=',' if the point separates thousands, or decimal='.' if it is the decimal mark."


def _grouped(separators: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"


def convert(
    table: pd.DataFrame, missing: MissingCodes, decimal: str | None, delimiter: str | None, doubts: Doubts
) -> list[pd.Series]:
    """The columns of a table of cells. `decimal` is None if the user gave none, and `delimiter` in a workbook."""
    distinct = [_distinct(column, missing.words(name), decimal) for name, column in table.items()]
    texts = [text for _, text in distinct]
    if decimal is None and delimiter != ",":
        _check_points(texts, missing, delimiter, doubts)
    return [_values(text, decimal).reindex(places).set_axis(table.index) for places, text in distinct]


def _distinct(column: pd.Series, missing: list[str], decimal: str | None) -> tuple[np.ndarray, pd.Series]:
    """Each row's place among a column's distinct values, and the text of those that are not missing, by place."""
    places, values = pd.factorize(column)
    # A workbook's true numbers are written as its text cells would be.
    cells = [
        label(each).replace(".", decimal or ".") if isinstance(each, float) else label(each) for each in values.tolist()
    ]
    text = pd.Series(cells, dtype="str", name=column.name)
    return places, text[~text.isin([*MISSING_TEXT, *missing])]


def _values(text: pd.Series, decimal: str | None) -> pd.Series:
    """Text becomes numbers where that loses nothing, so the id 007 stays text."""
    separators = " '’\u00a0\u202f" + {None: "", ".": ",", ",": "."}[decimal]
    signed = text.str.replace("−", "-")
    is_grouped = signed.str.fullmatch(rf"{_grouped(separators)}(?:{re.escape(decimal or '.')}\d+)?")
    plain = signed.mask(is_grouped, signed[is_grouped].str.replace(f"[{separators}]", "", regex=True))
    dotted = plain.str.replace(decimal or ".", ".")
    try:
        numbers = dotted.astype("float64[pyarrow]").astype(float)
    except ValueError:
        return text
    if decimal == "," and (stray := text[plain.str.contains(".", regex=False)]).size:
        raise InputError(
            f"Column {text.name!r} has {stray.iloc[0]!r}, but the decimal mark is a comma. Correct the value, or "
            "give decimal='.'."
        )
    whole = dotted.str.fullmatch(_WHOLE)
    if (whole & dotted.str.fullmatch(r"0\d+|.{16,}")).any() or numbers.nunique() < dotted.nunique():
        return dotted
    return numbers.astype(int) if whole.all() else numbers


def _check_points(texts: Sequence[pd.Series], missing: MissingCodes, delimiter: str | None, doubts: Doubts) -> None:
    """Stop 1.065 from being read as a little over one where it may mean 1065."""
    unclear, has_decimal_point = [], False
    for text in texts:
        pointed = text[text.str.fullmatch(r"[-+]?\d*\.\d+")]
        if not pointed.str.fullmatch(_grouped(".")).all():
            has_decimal_point = True
        elif len(pointed):
            whole = text[text.str.fullmatch(_WHOLE)].astype(float)
            sizes = whole[~whole.isin(missing.numbers(text.name))].abs()
            # Numbers of 1000 or more would have a separator, if the point were one.
            if 10 * pointed.astype(float).abs().min() < sizes.max() < 1000 and sizes.size >= pointed.size / 200:
                raise InputError(
                    f"Column {text.name!r} has {pointed.iloc[0]!r} beside {text[sizes.idxmax()]!r}. {_WHICH_MARK}"
                )
            unclear.append(f"{text.name!r} has {pointed.iloc[0]!r}")
    if unclear and delimiter == ";" and not has_decimal_point:
        doubts[f"The point was read as a decimal mark, though three digits always follow it. {_WHICH_MARK}"] += unclear
