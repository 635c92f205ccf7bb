"""A frame that prints whole."""

import pandas as pd

WIDTH, MOST_ROWS, LONG_ROWS = 100, 200, 10


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


class Table(pd.DataFrame):
    """pandas hides the columns that do not fit the screen, and cuts long text. This goes on in a second block."""

    @property
    def _constructor(self) -> type[Table]:
        return Table

    def __repr__(self) -> str:
        is_long = len(self) > MOST_ROWS
        with pd.option_context("display.max_colwidth", None):
            text = self.to_string(
                line_width=WIDTH - 2,
                float_format=_number,
                max_rows=LONG_ROWS if is_long else None,
                show_dimensions=is_long,
            )
        return "\n".join(line.rstrip() for line in text.splitlines())
