"""Numbers and tables for people."""

import math
from collections.abc import Sequence
from typing import SupportsFloat


def number(value: SupportsFloat, beside: float = 0.0) -> str:
    """With three digits or as a whole number, and with enough to show a difference of `beside`."""
    if not math.isfinite(value := float(value)):
        return "-"
    digits = 3 + (max(0, int(math.log10(abs(value) / beside))) if beside > 0 and value else 0)
    whole = 10 ** (min(digits, 9) - 1) <= abs(value) < 1e15
    return f"{value:,.0f}" if whole else f"{value + 0.0:,.{min(digits, 9)}g}"


def with_interval(mean: float, low: float, high: float) -> str:
    if math.isnan(low) or low == high:
        return number(mean)
    return f"{number(mean, high - low)} ({number(low, high - low)} to {number(high, high - low)})"


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
