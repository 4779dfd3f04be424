"""Formatting for the terminal: counts, sizes, tables and labelled sections."""

import html
from collections.abc import Iterable, Sequence

from ckptsurgeon.errors import escape_control_characters

SPARKLINE_BARS = "▁▂▃▄▅▆▇█"

_MAX_SECTION_LINES = 12
_MAX_LINE_LENGTH = 400
_MIN_FIRST_COLUMN_WIDTH = 24


def truncate_middle(text: str, width: int) -> str:
    """Truncate the middle of `text` to fit `width` characters, since both ends of a name matter."""
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[len(text) - (width - 3 - head) :]}"


def format_count(number: int, noun: str) -> str:
    """Format `number` with `noun` in the singular or plural: "1 tensor", "1,200 tensors"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abbreviate_number(number: float, units: Sequence[str] = ("", "K", "M", "B", "T")) -> str:
    """Format `number` to three significant digits, with a unit for each power of 1,000: "137M"."""
    power = 0
    while number >= 999.5 and power < len(units) - 1:
        number /= 1000
        power += 1
    return f"{number:.3g}{units[power]}"


def format_byte_size(nbytes: int) -> str:
    return abbreviate_number(nbytes, (" B", " kB", " MB", " GB", " TB"))


def format_table(rows: Sequence[Sequence[str]], alignments: str, max_width: int | None = None) -> list[str]:
    """Return the lines of a table. Empty columns are omitted.

    Args:
        rows: The cells of each row.
        alignments: A `<` or a `>` for each column.
        max_width: The line width that the first column is truncated to fit.
    """
    escaped_rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    if max_width is not None and widths:
        other_columns_width = sum(width + 2 for width in widths[1:] if width)
        widths[0] = min(widths[0], max(_MIN_FIRST_COLUMN_WIDTH, max_width - other_columns_width))
    lines = []
    for row in escaped_rows:
        columns = zip(row, alignments, widths, strict=True)
        cells = [f"{truncate_middle(cell, width):{alignment}{width}}" for cell, alignment, width in columns if width]
        lines.append("  ".join(cells).rstrip())
    return lines


def as_html(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"


def format_section(label: str, lines: Iterable[str], max_lines: int = _MAX_SECTION_LINES) -> list[str]:
    """Indent `lines`, and prefix the first with `label`. Lines beyond `max_lines` are replaced by a count."""
    lines = [truncate_middle(line, _MAX_LINE_LENGTH) for line in lines]
    if len(lines) > max_lines + 1:
        lines[max_lines:] = [f"... and {len(lines) - max_lines:,} more"]
    return [f"  {'' if index else label:8} {line}" for index, line in enumerate(lines)]
