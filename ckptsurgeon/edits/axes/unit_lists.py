"""Selects the items of a numbered list that has one module for each unit, such as `experts.0` to `experts.7`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ckptsurgeon.contents.changes import LayersRepeated
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.names.duplicate import add_duplicate_entries
from ckptsurgeon.edits.names.keep_drop import remove_entries
from ckptsurgeon.edits.names.rename import rename_entries
from ckptsurgeon.tensors.byte_sources import Array

_ITEM_SUFFIX = re.compile(r"([0-9]+)(\..*)?")


def plan_item_names(names: Iterable[str], prefix: str, units: Array) -> tuple[list[str], dict[str, str]]:
    """Return the `names` in the list at `prefix`, and the source of each name in the list of the items `units`."""
    suffixes_by_number = defaultdict(list)
    old_names = []
    for name in names:
        match = _ITEM_SUFFIX.fullmatch(name, len(prefix)) if name.startswith(prefix) else None
        if match:
            old_names.append(name)
            suffixes_by_number[int(match[1])].append(match[2] or "")
    sources_by_name = {
        f"{prefix}{number}{suffix}": f"{prefix}{unit}{suffix}"
        for number, unit in enumerate(units.tolist())
        for suffix in suffixes_by_number[unit]
    }
    return old_names, sources_by_name


def select_list_items(index: Index, units_by_prefix: Mapping[str, Array]) -> Index:
    """Rebuild the list at each prefix from its old items with the numbers in `units_by_prefix`."""
    old_names: list[str] = []
    moves: dict[str, str] = {}
    copies: dict[int, dict[str, str]] = defaultdict(dict)  # by the number of earlier copies of the same item
    copy_counts: dict[str, int] = defaultdict(int)
    for prefix, units in units_by_prefix.items():
        item_names, sources_by_name = plan_item_names(index.entries, prefix, units)
        old_names += item_names
        for name, source in sources_by_name.items():
            if moves.setdefault(source, name) != name:
                copies[copy_counts[source]][moves[source]] = name
                copy_counts[source] += 1
    if not old_names:
        return index
    index = remove_entries(index, dict.fromkeys(name for name in old_names if name not in moves))
    index = rename_entries(index, moves)
    return add_duplicate_entries(index, LayersRepeated(list(copies.values()))) if copies else index
