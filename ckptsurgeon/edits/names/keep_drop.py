"""The keep and drop commands, which remove entries."""

from collections.abc import Collection
from dataclasses import replace

from ckptsurgeon.contents.changes import Removed
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.selection import build_partial_weight_error, find_implicitly_matched_state
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.selectors import MatchKind, Selection


def drop_selection(index: Index, selection: Selection) -> Index:
    """Remove the entries in `selection`. The scales of a quantized weight are removed with its codes."""
    implicit_state = find_implicitly_matched_state(index, selection.selected)
    names = dict.fromkeys(name for name in selection.selected if name not in implicit_state)
    for weight in index.roles.quantized.weights:
        selected_scales = [name for name in weight.scales if name in names]
        if weight.codes in names:
            # Scales that are only inferred may have another use, so they must be selected explicitly.
            if weight.is_inferred and len(selected_scales) < len(weight.scales):
                raise build_partial_weight_error(weight, weight.codes)
            names |= dict.fromkeys(name for name in weight.names if name not in selection.excluded)
        elif selected_scales:
            raise build_partial_weight_error(weight, selected_scales[0])
    return remove_entries(index.with_exclusions(selection, changes_values=False), names)


def keep_selection(index: Index, selection: Selection) -> Index:
    """Remove all entries that are not in `selection`. The scales of a quantized weight are retained with its codes."""
    names = set(selection.selected)
    for weight in index.roles.quantized.weights:
        if weight.codes not in names:
            continue
        for name in weight.scales:
            if name in selection.excluded:
                raise build_partial_weight_error(weight, name)
        names.update(name for name in weight.names if name not in selection.excluded)
    # A retained optimizer loses state only through propagation, not because `exclude` happens to match it.
    implicit_state = find_implicitly_matched_state(index, selection.excluded)
    if implicit_state and any("param_groups." in name for name in names):
        names |= implicit_state
    removal = Selection(dict.fromkeys(index.entries.keys() - names, MatchKind.INDIRECT), excluded=names)
    return retain_entries(index.with_exclusions(removal, changes_values=False), names)


def remove_entries(index: Index, names: Collection[str]) -> Index:
    """Remove exactly `names`. Raises if no entry would remain."""
    entries = {name: entry for name, entry in index.entries.items() if name not in names}
    if not entries:
        raise SurgeryError(f"The edit would remove every entry of {index.label}.", "Select fewer entries.")
    return index.with_changes(Removed(names), entries=entries) if names else index


def retain_entries(index: Index, names: Collection[str]) -> Index:
    """Remove all entries except exactly `names`, and restrict a directory's output to the remaining tensors."""
    if index.directory is not None:
        index = replace(index, directory=replace(index.directory, is_narrowed=True))
    return remove_entries(index, dict.fromkeys(name for name in index.entries if name not in names))
