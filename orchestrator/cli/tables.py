"""Tables for a terminal."""

from collections.abc import Sequence

import click


def table(heading: Sequence[str], rows: list[list[str]]) -> list[str]:
    """Return its lines, after an empty one. A table without rows has none."""
    if not rows:
        return []
    cells = [[click.style(title, dim=True) for title in heading], *rows]
    widths = [max(len(click.unstyle(cell)) for cell in column) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (width - len(click.unstyle(cell))) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    )
    return ["", *("  ".join(row).rstrip() for row in padded)]
