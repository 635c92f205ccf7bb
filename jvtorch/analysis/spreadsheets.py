"""Keep users' text as text in a spreadsheet, which takes a cell that begins with =, +, - or @ for a formula."""

import re
import warnings
from typing import Any

import pandas as pd

from jvtorch.analysis.table import Table
from jvtorch.errors import DataWarning

FORMULA_START = r"\s*[-=+@]"
NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(FORMULA_START, value)) and not NUMBER.fullmatch(value)


def _quote(value: Any) -> Any:
    return f"'{value}" if _is_formula(value) else value


def _holds_formula(values: pd.Series | pd.Index) -> bool:
    if values.dtype.kind not in "OU":
        return False
    cells = pd.Series(values.array)
    return any(map(_is_formula, cells[cells.astype("str").str.match(FORMULA_START)]))


def _has_formula(table: pd.DataFrame) -> bool:
    axes = [axis.get_level_values(level) for axis in table.axes for level in range(axis.nlevels)]
    return any(_is_formula(axis.name) for axis in axes) or any(
        map(_holds_formula, [*axes, *(column for _, column in table.items())])
    )


def quoted(table: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before each label and cell that would be taken for a formula."""
    table = Table(table)
    if not _has_formula(table):
        return table
    table = table.rename(index=_quote, columns=_quote).rename_axis(index=_quote, columns=_quote)
    for position, (_, column) in enumerate(table.items()):
        if _holds_formula(column):
            table.isetitem(position, column.map(_quote).array)
    return table


class KeyedTable(Table):
    """A frame with ids or names that look like formulas. Joins need them exact, so they are quoted only in files."""

    @property
    def _constructor(self) -> type[KeyedTable]:
        return KeyedTable

    def _for_file(self) -> pd.DataFrame:
        if _has_formula(self):
            warnings.warn(
                "Text that begins with =, +, - or @ is written after an apostrophe, or a spreadsheet would take it for "
                "a formula. For another program, which needs exact ids, write pandas.DataFrame(table) instead.",
                DataWarning,
                stacklevel=3,
            )
        return quoted(self)

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        """As pandas does, once `quoted`."""
        return self._for_file().to_csv(*arguments, **options)

    def to_excel(self, *arguments: Any, **options: Any) -> None:
        """As pandas does, once `quoted`."""
        self._for_file().to_excel(*arguments, **options)


def keyed(table: pd.DataFrame) -> pd.DataFrame:
    """For a table whose text is looked up or joined on."""
    return KeyedTable(table) if _has_formula(table) else Table(table)
