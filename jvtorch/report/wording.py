"""Numbers and lists in sentences."""

import math
import textwrap
from collections.abc import Sequence

WIDTH = 100


def number(value: float) -> str:
    """To three figures."""
    if not math.isfinite(value) or not 1e-3 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def with_interval(estimate: float, low: float, high: float, name: str = "") -> str:
    """`2.10 (1.50 to 3.00)`."""
    interval = "no interval" if math.isnan(low) else f"{name}{number(low)} to {number(high)}"
    return f"{number(estimate)} ({interval})"


def listed(items: Sequence[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def wrapped(text: str, indent: str = "") -> str:
    """In lines that fit a terminal. All but the first have the `indent`."""
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
