"""Reads a list of indices from a file, for an argument such as `@neurons.txt`."""

import re
from collections.abc import Sequence
from itertools import chain

from ckptsurgeon import limits
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.storage.paths import as_path, validate_local_path
from ckptsurgeon.text import truncate_middle

_INTEGER = r"-?(0|[1-9][0-9]{0,17})"  # a leading zero may follow a thousands separator, as in 1,000
_ITEM = re.compile(rf"{_INTEGER}(\.\.{_INTEGER})?")
_FLOAT = re.compile(r"-?[0-9]{1,18}(\.0?|(\.[0-9]{1,18})?[eE]\+?0?[0-9])")  # as pandas and NumPy may write an integer
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # a spreadsheet's error value, such as #REF!, is not a comment
_MAX_ITEM_LENGTH = 40  # characters in a message


def expand_index_file[Indices](indices: Indices) -> Indices | str:
    """Return the indices in the file PATH as a comma-separated list if `indices` is `@PATH`, and else `indices`.

    They are separated by commas, spaces or lines, and may be enclosed in one pair of brackets. `#` starts a comment.
    """
    if not isinstance(indices, str) or not indices.startswith("@"):
        return indices
    path = validate_local_path(as_path(indices[1:]), "a file of indices")
    label = escape_control_characters(path)
    with translate_os_errors(f"read {label}"), open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(limits.MAX_HEADER_BYTES + 1)
    limits.validate_limit(len(text), limits.MAX_HEADER_BYTES, "characters", label)
    if "\0" in text:
        raise SurgeryError(f"{label} is not UTF-8 text.", "Save the indices as UTF-8.")
    text = _COMMENT.sub("", text)
    content = _strip_brackets(text)
    rows = [
        [_parse_item(item, label, line_number) for item in line.replace(",", " ").split()]
        for line_number, line in enumerate(content.split("\n"), 1)
    ]
    rows = list(filter(None, rows))
    if not rows:
        raise SurgeryError(f"{label} contains no indices.")
    if content == text and _is_table(rows):
        raise SurgeryError(
            f"{label} is a table of {len(rows):,} rows and {len(rows[-1]):,} columns, but one list is expected.",
            "Save only the column of indices. To read all numbers as one list, enclose them in [ and ].",
        )
    return ",".join(chain.from_iterable(rows))


def _parse_item(item: str, label: str, line_number: int) -> str:
    """Return `item`, from the line `line_number` of the file `label`, as an integer or a range."""
    if item[0] == item[-1] == '"':
        item = item[1:-1]
    if _ITEM.fullmatch(item):
        return item
    if _FLOAT.fullmatch(item) and float(item).is_integer():
        return str(int(float(item)))
    raise SurgeryError(
        f"{label}, line {line_number}: {truncate_middle(item, _MAX_ITEM_LENGTH)!r} is not an index.",
        "Write integers and ranges such as 5..9, separated by commas, spaces or lines, without a header.",
    )


def _is_table(rows: Sequence[Sequence[str]]) -> bool:
    """Whether `rows` may have a column of row numbers or counts, or a list of indices for each layer."""
    column_counts = set(map(len, rows[1:]))  # the first row may be a header, such as the ",0" of pandas
    has_ranges = any(".." in item for item in chain.from_iterable(rows))
    if has_ranges or len(column_counts) != 1 or column_counts == {1}:
        return False
    return len(rows) > 2 or len(rows[0]) in column_counts


def _strip_brackets(text: str) -> str:
    """Remove the brackets of a JSON list, and retain the line numbers."""
    content = text.strip()
    if content.startswith("[") and content.endswith("]"):
        return text.replace("[", "", 1).rstrip().removesuffix("]")
    return text
