"""Stores an optimizer's new groups and state in the index that contains the optimizer."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ckptsurgeon.contents.changes import Added, Removed, TensorChange
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container, Layout
from ckptsurgeon.contents.saved_optimizers import SavedOptimizer, StateKey, group_entries_by_prefix
from ckptsurgeon.names.segments import iter_prefixes
from ckptsurgeon.propagation.optimizer.parameter_state import ParameterState

type _Entries = dict[str, TensorEntry | ValueEntry]


class GroupMember(NamedTuple):
    """One parameter of a parameter group."""

    key: StateKey | None  # None for a new parameter
    name: str | None  # None unless the optimizer saves parameter names
    state: ParameterState
    steps: tuple[TensorChange, ...] = ()  # the edits that were applied to `state`
    added_weight: str | None = None  # its name in the checkpoint, if it was inserted or duplicated


def rewrite_optimizer(file_index: Index, optimizer: SavedOptimizer, groups: Sequence[Sequence[GroupMember]]) -> Index:
    """Return `file_index` with the groups and state of `optimizer` replaced by `groups`."""
    group_keys = _assign_state_keys(optimizer, groups)
    states = {
        key: member.state
        for key, member in zip(chain(*group_keys), chain(*groups), strict=True)
        if member.state.entries
    }
    obsolete_names = _list_state_names(optimizer)
    entries = _replace_state_entries(file_index.entries, optimizer, states, obsolete_names)
    if optimizer.is_flat:
        entries = _replace_flat_groups(entries, optimizer, groups)
    else:
        for group, keys, members in zip(optimizer.groups, group_keys, groups, strict=True):
            entries[f"{group.prefix}params"] = ValueEntry(keys)
            if f"{group.prefix}param_names" in entries:
                entries[f"{group.prefix}param_names"] = ValueEntry([member.name for member in members])

    removed = Removed(file_index.entries.keys() - entries.keys())
    added = Added(entries.keys() - file_index.entries.keys())
    layout = file_index.layout and _update_layout(file_index.layout, optimizer, states, obsolete_names)
    return replace(file_index.with_changes(removed, added, entries=entries, layout=layout), report=file_index.report)


def _assign_state_keys(optimizer: SavedOptimizer, groups: Sequence[Sequence[GroupMember]]) -> list[list[StateKey]]:
    """Assign a state key to each member of `groups`, preserving the key scheme: consecutive integers or names."""
    old_keys = list(optimizer.state)
    if old_keys == list(range(len(old_keys))):
        numbers = itertools.count()
        return [[next(numbers) for _ in members] for members in groups]
    if all(isinstance(key, str) for key in old_keys):
        return [[member.name or member.key or "" for member in members] for members in groups]
    unused_keys = itertools.count(1 + max(key for key in old_keys if isinstance(key, int)))
    return [[next(unused_keys) if member.key is None else member.key for member in members] for members in groups]


def _list_state_names(optimizer: SavedOptimizer) -> set[str]:
    """List the entry names of the per-parameter state, including those that an empty dict would have."""
    names = {f"{optimizer.prefix}state"}
    for key, entries in optimizer.state.items():
        prefix = optimizer.get_state_prefix(key)
        names.add(prefix[:-1])
        names.update(prefix + name for name in entries)
    return names


def _replace_state_entries(
    entries: Mapping[str, TensorEntry | ValueEntry],
    optimizer: SavedOptimizer,
    states: Mapping[StateKey, ParameterState],
    obsolete_names: Collection[str],
) -> _Entries:
    """Remove `obsolete_names`, and insert `states` at the first of them or before `param_groups`."""
    state_prefix = f"{optimizer.prefix}state."
    groups_prefix = f"{optimizer.prefix}param_groups."
    pending: _Entries = {}
    for key, state in states.items():
        prefix = optimizer.get_state_prefix(key)
        pending.update((prefix + name, entry) for name, entry in state.entries.items())
    has_other_state = any(name.startswith(state_prefix) and name not in obsolete_names for name in entries)
    if not (pending or has_other_state or optimizer.is_flat):
        pending[state_prefix[:-1]] = ValueEntry({})

    new_entries: _Entries = {}
    for name, entry in entries.items():
        if name in obsolete_names or name.startswith(groups_prefix):
            new_entries.update(pending)
            pending.clear()
        if name not in obsolete_names:
            new_entries[name] = entry
    return new_entries


def _replace_flat_groups(
    entries: Mapping[str, TensorEntry | ValueEntry], optimizer: SavedOptimizer, groups: Sequence[Sequence[GroupMember]]
) -> _Entries:
    """Replace the `param_groups` entries of a flattened optimizer, where each member repeats its group's settings."""
    groups_prefix = f"{optimizer.prefix}param_groups."
    settings_by_group = group_entries_by_prefix((group.prefix for group in optimizer.groups), entries, groups_prefix)
    new_entries = {name: entry for name, entry in entries.items() if not name.startswith(groups_prefix)}
    for group_entries, members in zip(settings_by_group.values(), groups, strict=True):
        if "param_names" in group_entries:
            group_entries["param_names"] = ValueEntry([member.name for member in members])
        for member in members:
            for key, entry in group_entries.items():
                new_entries[f"{groups_prefix}{member.name}.{key}"] = entry
    return new_entries


def _update_layout(
    layout: Layout,
    optimizer: SavedOptimizer,
    states: Mapping[StateKey, ParameterState],
    obsolete_names: Collection[str],
) -> Layout:
    """Move the containers of each state in `states` from its source prefix to the prefix of its new key."""
    state_prefix = f"{optimizer.prefix}state."
    old_prefixes = {optimizer.get_state_prefix(key) for key in optimizer.state}
    containers = {
        prefix: container
        for prefix, container in layout.containers.items()
        if old_prefixes.isdisjoint(iter_prefixes(prefix))
    }
    locations = {name: location for name, location in layout.locations.items() if name not in obsolete_names}
    for key, state in states.items():
        source_layout = state.source_layout
        source_prefix = state.source_prefix
        if source_layout is None or source_prefix not in source_layout.containers:
            continue
        target_prefix = optimizer.get_state_prefix(key)
        containers.setdefault(state_prefix, Container({}, [], optimizer.prefix, "state"))
        container = source_layout.containers[source_prefix]
        container_key = str(key) if isinstance(container.key, str) else key
        containers[target_prefix] = replace(container, parent=state_prefix, key=container_key)
        for name in state.entries:
            parent_prefix, key_in_parent = source_layout.locations.get(source_prefix + name, ("", None))
            if parent_prefix.startswith(source_prefix):
                locations[target_prefix + name] = (target_prefix + parent_prefix[len(source_prefix) :], key_in_parent)
            containers.update(_move_nested_containers(source_layout, parent_prefix, source_prefix, target_prefix))
    return replace(layout, containers=containers, locations=locations)


def _move_nested_containers(
    layout: Layout, innermost_prefix: str, source_prefix: str, target_prefix: str
) -> dict[str, Container]:
    """Return the containers below `source_prefix`, down to `innermost_prefix`, moved to `target_prefix`."""
    offset = len(source_prefix)
    moved = {}
    for prefix in reversed(list(iter_prefixes(innermost_prefix))):
        if len(prefix) > offset and prefix in layout.containers:
            container = layout.containers[prefix]
            parent = target_prefix + (container.parent or "")[offset:]
            moved[target_prefix + prefix[offset:]] = replace(container, parent=parent)
    return moved
