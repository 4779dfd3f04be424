"""Updates a nested file's layout for renames and copies. A container moves if all its entries move to one prefix."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container, Layout
from ckptsurgeon.names.segments import is_number, iter_prefixes


def rename_containers(index: Index, moves: Mapping[str, str]) -> Layout | None:
    """Return the layout after `moves`. An entry that moves without its container is saved under a flat, dotted key."""
    if index.layout is None:
        return None
    return _move_containers(index.layout, moves, _count_entries(index, index.layout))


def copy_containers(index: Index, copies: Sequence[Mapping[str, str]]) -> Layout | None:
    """Return the layout with a new container for each one whose entries are all copied by one of `copies`."""
    if index.layout is None:
        return None
    if len(index.layout.containers) <= 1:
        return index.layout
    containers = dict(index.layout.containers)
    locations = dict(index.layout.locations)
    entry_counts = _count_entries(index, index.layout)
    for targets in copies:
        moved = _move_containers(_restrict_layout(index.layout, [*targets, *targets.values()]), targets, entry_counts)
        added = _find_added_containers(moved, containers)
        containers |= added
        for name in targets.values():
            parent = moved.locations.get(name, ("",))[0]
            if parent in added and added[parent].node is not None:
                locations[name] = moved.locations[name]
    return replace(index.layout, containers=containers, locations=locations)


def _find_added_containers(moved: Layout, existing_prefixes: Collection[str]) -> dict[str, Container]:
    """Return the containers of `moved` that are not at `existing_prefixes`.

    A pickled model is copied as a plain dict, since two models would share everything outside their state_dicts.
    """
    added: dict[str, Container] = {}
    for prefix, container in moved.containers.items():
        parent = container.parent or ""
        if prefix in existing_prefixes or moved.containers[parent].is_module:
            continue
        if parent not in existing_prefixes and parent not in added:
            continue
        if container.is_module or container.is_embedded:
            added[prefix] = Container(node=None, items=[], parent=container.parent, key=container.key)
        else:
            added[prefix] = container
    return added


def _count_entries(index: Index, layout: Layout) -> Counter[str]:
    """Count the entries below each container other than the root."""
    names = index.entries if len(layout.containers) > 1 else ()
    return Counter(prefix for name in names for prefix in iter_prefixes(name) if prefix and prefix in layout.containers)


def _restrict_layout(layout: Layout, names: Collection[str]) -> Layout:
    """Return the part of `layout` that describes `names` and their ancestors."""
    ancestors = {prefix for name in names for prefix in iter_prefixes(name)}
    outermost_first = sorted(ancestors, key=lambda prefix: (len(prefix), prefix))
    containers = {prefix: layout.containers[prefix] for prefix in outermost_first if prefix in layout.containers}
    locations = {name: layout.locations[name] for name in names if name in layout.locations}
    return replace(layout, containers=containers, locations=locations)


def _move_containers(layout: Layout, moves: Mapping[str, str], entry_counts: Counter[str]) -> Layout:
    new_prefixes = _plan_container_moves(layout, moves, entry_counts)
    if not new_prefixes:
        return layout
    stale_prefixes = {*new_prefixes, *new_prefixes.values()}
    containers = {prefix: container for prefix, container in layout.containers.items() if prefix not in stale_prefixes}
    containers |= {new: layout.containers[old] for old, new in new_prefixes.items()}
    _update_parents(containers, new_prefixes)
    containers = _without_orphans(containers)
    locations = {name: location for name, location in layout.locations.items() if location[0] not in stale_prefixes}
    for name, new_name in moves.items():
        parent, key = layout.locations.get(name, ("", None))
        if parent in new_prefixes:
            locations[new_name] = (new_prefixes[parent], key)
    locations = {name: location for name, location in locations.items() if location[0] in containers}
    return replace(layout, containers=containers, locations=locations)


def _update_parents(containers: dict[str, Container], new_prefixes: Mapping[str, str]) -> None:
    """Set the parent and key of each moved container in `containers`, which is keyed by the new prefixes."""
    for old, new in new_prefixes.items():
        container = containers[new]
        old_parent = container.parent or ""
        if old_parent in new_prefixes and new_prefixes[old_parent] + old[len(old_parent) :] == new:
            containers[new] = replace(container, parent=new_prefixes[old_parent])
        else:
            parent = next(prefix for prefix in iter_prefixes(new[:-1]) if prefix in containers)
            containers[new] = replace(container, parent=parent, key=_parse_key(new[len(parent) : -1], container))


def _without_orphans(containers: Mapping[str, Container]) -> dict[str, Container]:
    """Return `containers`, outermost first, omitting each container whose parent prefix no longer exists."""
    retained: dict[str, Container] = {}
    for prefix in sorted(containers, key=len):
        if not prefix or containers[prefix].parent in retained:
            retained[prefix] = containers[prefix]
    return retained


def _plan_container_moves(layout: Layout, moves: Mapping[str, str], entry_counts: Counter[str]) -> dict[str, str]:
    """Map the old prefix of each container whose entries all move together to its new prefix."""
    if not entry_counts:
        return {}
    candidates = {}
    for old, new in _find_common_target_prefixes(moves, entry_counts).items():
        # Renaming `a` to `a.b` does not move the dict `a`. It prepends `b.` to its keys, as in a state_dict.
        only_prefixes_keys = new.startswith(old) and _has_string_keys(layout.containers[old])
        if new != old and not only_prefixes_keys:
            candidates[old] = new
    # Rejecting one move can block further moves, so repeat until no more are rejected.
    while True:
        accepted = _exclude_conflicting_moves(layout, candidates, entry_counts)
        if len(accepted) == len(candidates):
            return accepted
        candidates = accepted


def _find_common_target_prefixes(moves: Mapping[str, str], entry_counts: Counter[str]) -> dict[str, str]:
    """Map each container whose entries all move below one prefix, with unchanged relative names, to that prefix."""
    targets: dict[str, str | None] = {}  # None if the entries move to different prefixes
    moved_counts = Counter[str]()
    for name, new_name in moves.items():
        for prefix in iter_prefixes(name):
            if prefix not in entry_counts:
                continue
            moved_counts[prefix] += 1
            suffix = name[len(prefix) :]
            target = new_name[: -len(suffix)] if suffix and new_name.endswith("." + suffix) else None
            targets[prefix] = target if targets.get(prefix, target) == target else None
    return {old: new for old, new in targets.items() if new and moved_counts[old] == entry_counts[old]}


def _exclude_conflicting_moves(
    layout: Layout, candidates: Mapping[str, str], entry_counts: Counter[str]
) -> dict[str, str]:
    # A container cannot replace one that does not move. Its entries are added to that container instead.
    occupied = {prefix for prefix in candidates.values() if prefix in entry_counts and prefix not in candidates}
    accepted: dict[str, str] = {}
    for old in sorted(candidates, key=len):
        new = candidates[old]
        parent = layout.containers[old].parent or ""
        # A submodule of a pickled model moves only with the model, which is treated as one flat state_dict.
        if new not in occupied and (parent in accepted or not layout.containers[parent].is_module):
            accepted[old] = new
            occupied.add(new)
    return accepted


def _has_string_keys(container: Container) -> bool:
    return all(isinstance(key, str) for key, _ in container.items)


def _parse_key(text: str, container: Container) -> Hashable:
    """Return the key in its parent of a `container` renamed to `text`. An int key remains an int if possible."""
    return int(text) if type(container.key) is int and is_number(text) else text
