"""The duplicate command, which copies entries to new names along with their containers and quantization scales."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.changes import Copied
from ckptsurgeon.contents.entries import TensorEntry, TieMarker, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.names.container_moves import copy_containers
from ckptsurgeon.edits.names.rename import add_scale_moves, rename_module_versions
from ckptsurgeon.edits.new_entries import build_collision_error, merge_entries
from ckptsurgeon.edits.selection import build_partial_weight_error, find_implicitly_matched_state
from ckptsurgeon.names.part_rules import plan_part_renames
from ckptsurgeon.names.patterns import expand_braces

type Copies = Sequence[Mapping[str, str]]
"""For each copy of a part of the checkpoint, a mapping from source names to new names."""


def duplicate_entries(index: Index, old: str, new: str) -> Index:
    """Copy the entries that `old` matches to each name that `new` expands to. A target tied to its source is untied."""
    copies = _plan_copies(index, old, new)
    quantized = index.roles.quantized
    for name in copies[0]:
        if name in quantized and quantized[name].codes not in copies[0]:
            raise build_partial_weight_error(quantized[name], name)
    _validate_duplicate_names(index, copies)
    return add_duplicate_entries(index, Copied(copies))


def _plan_copies(index: Index, old: str, new: str) -> Copies:
    target_patterns = [text for text, _ in expand_braces(new, with_ranges=True)]
    moves_by_copy = plan_part_renames(index.names, old, target_patterns)
    implicit_state = find_implicitly_matched_state(index, moves_by_copy[0])
    source_names = [name for name in index.entries if name in moves_by_copy[0] and name not in implicit_state]
    copies = []
    for moves in moves_by_copy:
        targets = {name: moves[name] for name in source_names}
        add_scale_moves(index, targets)
        copies.append(targets)
    return copies


def _validate_duplicate_names(index: Index, copies: Copies) -> None:
    """Raise if a new name occurs twice, or already exists without being tied to its source."""
    ties = index.find_ties(copies[0])
    used_targets: set[str] = set()
    for targets in copies:
        for name, target in targets.items():
            if target in used_targets or (target in index.entries and target not in ties.get(name, ())):
                raise build_collision_error(target)
            used_targets.add(target)


def add_duplicate_entries(index: Index, change: Copied) -> Index:
    """Add the entries that `change` describes, with their containers and module versions."""
    entries = merge_entries(index.entries, copy_entries(index, change.copies), change.source_names)
    versions: dict[str, Any] = {}
    for targets in change.copies:
        versions |= rename_module_versions(index, targets)
    return index.with_changes(
        change,
        entries=entries,
        layout=copy_containers(index, change.copies),
        module_versions={**versions, **index.module_versions},
    )


def copy_entries(
    index: Index, copies: Copies, shared_names: Collection[str] = ()
) -> dict[str, TensorEntry | ValueEntry]:
    """Return the entries of `copies` by their new names.

    Ties within one copy are preserved. A copy is tied to its source only if the source is in `shared_names`.
    """
    with limits.translate_output_limit_errors("Reduce the number of copies."):
        limits.validate_limit(len(index.entries) + sum(map(len, copies)), limits.MAX_ENTRIES, "entries", "")
    entries: dict[str, TensorEntry | ValueEntry] = {}
    for targets in copies:
        copies_by_identity: dict[object, TensorEntry] = {}
        for name, target in targets.items():
            entry = index.entries[name]
            if isinstance(entry, ValueEntry) or name in shared_names:
                entries[target] = replace(entry)
            elif entry.identity in copies_by_identity:
                first_copy = copies_by_identity[entry.identity]
                first_copy.tie = first_copy.tie or TieMarker()
                entries[target] = replace(first_copy)
            else:
                # The torch writer would deduplicate two entries with the same lazy tensor and format details.
                first_copy = TensorEntry(
                    entry.data.slice_flat(0, entry.data.shape), None, copy.copy(entry.format_details)
                )
                copies_by_identity[entry.identity] = first_copy
                entries[target] = first_copy
    return entries
