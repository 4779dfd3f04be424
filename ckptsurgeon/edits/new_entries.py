"""Orders new entries among the existing ones, since a torch file lists its tensors in the order of its model."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.segments import get_common_path, is_number, iter_prefixes
from ckptsurgeon.names.selectors import Names

_BEFORE = -1
_AFTER = 1


class _SortKey(NamedTuple):
    anchor_index: int  # the index of an existing entry
    side: int = 0  # `_BEFORE` or `_AFTER` that entry; 0 for the entry itself
    distance: int = 0  # an entry of a more deeply nested module sorts closer to the anchor
    layer_number: int = 0


def build_collision_error(name: str) -> SurgeryError:
    return SurgeryError(
        f"Duplicate name: {escape_control_characters(name)} would be the name of two entries.",
        "Choose another name, or drop the existing entry first.",
    )


def merge_entries(
    entries: Mapping[str, TensorEntry | ValueEntry],
    new_entries: Mapping[str, TensorEntry | ValueEntry],
    source_names: Mapping[str, str],
) -> dict[str, TensorEntry | ValueEntry]:
    """Return `entries` and `new_entries` in the likely order of their model.

    A numbered module is sorted by its number. Any other module is inserted directly after its source module,
    according to `source_names` (new name -> source name), or else last in its parent.
    """
    entry_indices = _find_enclosing_module_entry_indices(entries, new_entries)
    spans = _find_prefix_spans(entry_indices)
    existing_names = Names(entry_indices, "")

    def compute_sort_key(name: str) -> _SortKey:
        parent = next(prefix for prefix in iter_prefixes(name) if prefix in spans or not prefix)
        child = name[len(parent) :].partition(".")[0]
        sibling_numbers = existing_names.get_negative_indices(parent) if is_number(child) else ()
        if sibling_numbers:
            lower_numbers = [number for number in sibling_numbers if int(number) < int(child)]
            if lower_numbers:
                return _SortKey(spans[f"{parent}{lower_numbers[-1]}."].stop - 1, _AFTER, -len(parent), int(child))
            return _SortKey(spans[f"{parent}{next(iter(sibling_numbers))}."].start, _BEFORE, len(parent), int(child))
        anchor_prefix = parent
        source_name = source_names.get(name, "")
        if source_name and source_name.startswith(parent):
            anchor_prefix += source_name[len(parent) :].partition(".")[0] + "."
        return _SortKey(spans.get(anchor_prefix, range(0)).stop - 1, _AFTER, -len(parent))

    sort_keys = {name: compute_sort_key(name) for name in new_entries}
    sort_keys |= {name: _SortKey(entry_index) for entry_index, name in enumerate(entries)}
    all_entries = {**entries, **new_entries}
    return {name: all_entries[name] for name in sorted(sort_keys, key=sort_keys.__getitem__)}


def _find_enclosing_module_entry_indices(names: Collection[str], new_names: Collection[str]) -> dict[str, int]:
    """Return the indices of the `names` in the innermost existing module that will contain all of `new_names`."""
    candidates = iter_prefixes(get_common_path(name.split(".") for name in new_names))
    module = next((prefix for prefix in candidates if any(name.startswith(prefix) for name in names)), "")
    return {name: entry_index for entry_index, name in enumerate(names) if name.startswith(module)}


def _find_prefix_spans(entry_indices: Mapping[str, int]) -> dict[str, range]:
    """Return, for each prefix, the first contiguous range of indices whose names start with it."""
    spans: dict[str, range] = {}
    for name, entry_index in entry_indices.items():
        for prefix in iter_prefixes(f"{name}."):
            span = spans.get(prefix, range(entry_index, entry_index))
            if span.stop == entry_index:
                spans[prefix] = range(span.start, entry_index + 1)
    return spans
