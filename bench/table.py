"""Results as Markdown."""

import statistics
from collections.abc import Mapping, Sequence

Cell = str | int | float | list[list[float]] | None
"""A list is the points of a curve, for a plot."""
Row = Mapping[str, Cell]


def spread(values: Sequence[float]) -> float:
    """Half the distance between the quartiles, in percent of the median."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return 50 * (high - low) / median


def format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.0f}" if abs(cell) >= 99.95 or cell == 0 else f"{cell:#.3g}"
    return "" if cell is None else str(cell)


def format_table(rows: Sequence[Row]) -> str:
    """Leaves out curves, and the columns that are empty in every row."""
    columns = [
        [name, *(format_cell(row[name]) for row in rows)]
        for name in rows[0]
        if any(not isinstance(row[name], list | None) for row in rows)
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = [" | ".join(cells) for cells in zip(*padded, strict=True)]
    lines.insert(1, " | ".join("-" * len(column[0]) for column in padded))
    return "\n".join(f"| {line} |" for line in lines)
