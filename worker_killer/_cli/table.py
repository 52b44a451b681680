"""Plain-text tables."""

import shutil
import sys
from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as text, truncated to a terminal's width. A `header` starting with ">" aligns its column right."""
    titles = [title.lstrip(">") for title in header]
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    aligned = [str.rjust if title.startswith(">") else str.ljust for title in header]
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    cells = (zip(aligned, row, widths, strict=True) for row in (titles, *rows))
    lines = ("  ".join(align(cell, width) for align, cell, width in row) for row in cells)
    return "\n".join(line.rstrip()[:max_width] for line in lines)
