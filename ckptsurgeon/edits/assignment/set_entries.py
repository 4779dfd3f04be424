"""The set command for non-tensor entries, including the attributes and items of pickled objects."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckptsurgeon.contents.changes import Added
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import Instance, format_key
from ckptsurgeon.edits.assignment.targets import PATTERN_SYNTAX, expand_selector
from ckptsurgeon.edits.names.keep_drop import remove_entries
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, translate_parse_errors
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import is_number, iter_prefixes, with_ancestors
from ckptsurgeon.names.selectors import Names
lazy from ckptsurgeon.contents.assignments import (
    anchor_assignment,
    find_container_nodes,
    get_assignment_record,
    locate_assignments,
    merge_assignments,
)
lazy from ckptsurgeon.contents.object_paths import ObjectMember, find_members, iter_paths, resolve_path_prefix
lazy from ckptsurgeon.edits.assignment.checks import (
    build_tensor_assignment_error,
    build_typo_error,
    validate_key_spelling,
    validate_value_type,
)
lazy from ckptsurgeon.edits.assignment.object_writes import ItemWrite, WritePlanner, apply_writes


def set_entries(index: Index, selector: str, value: Any, *, new: bool) -> tuple[Index, list[str]]:
    """Assign `value` to each match of `selector`, also inside pickled objects. Returns the index and the matches."""
    if _is_bare_object(index) and selector.partition(".")[0] != "value" and not selector.startswith("re:"):
        selector = f"value.{selector}"
    editor = _EntryEditor(index, new)
    with translate_parse_errors(index.label, "its content"):
        names = [editor.set_value(name, copy.deepcopy(value)) for name in _select_entries(index, selector, new)]
    edited = editor.build_index(names)
    assignments = merge_assignments(locate_assignments(index), names, copy.deepcopy(value))
    anchored = [anchor_assignment(edited, *assignment) for assignment in assignments.items()]
    return edited.with_changes(replace(get_assignment_record(index), entries=anchored)), names


def has_top_level_name(index: Index, name: str) -> bool:
    """Whether `name` is an entry or a container, or an attribute of the pickled object at the root of the file."""
    root = (
        getattr(index.entries["value"], "node", None) if _is_bare_object(index) else _find_pickled_models(index).get("")
    )
    return name in index.names.paths or bool(find_members(root, name))


def _is_bare_object(index: Index) -> bool:
    """Whether the file is one pickled object without tensors, as `training_args.bin` is."""
    entry = index.entries.get("value")
    is_bare = index.layout is not None and index.layout.is_bare and len(index.entries) == 1
    return is_bare and isinstance(entry, ValueEntry) and isinstance(entry.node, Instance)


def _select_entries(index: Index, selector: str, new: bool) -> list[str]:
    """Return the names to set. A pattern searches pickled objects only if it matches no entry and no list item."""
    if not PATTERN_SYNTAX.search(selector):
        return [selector]
    names = list(index.entries)
    if not selector.startswith("re:"):
        names += _iter_list_items(index)
    try:
        return expand_selector(selector, Names(names, index.label), new)
    except SurgeryError:
        return expand_selector(selector, Names([*names, *_iter_object_paths(index)], index.label), new)


def _iter_list_items(index: Index) -> Iterator[str]:
    """Yield a name for each item of a plain list or tuple, which the index stores as a single entry."""
    for name, entry in index.entries.items():
        if isinstance(entry, ValueEntry) and isinstance(entry.node, (list, tuple)):
            yield from (f"{name}.{item_index}" for item_index in range(len(entry.node)))


def _iter_object_paths(index: Index) -> Iterator[str]:
    visited = set(_map_container_prefixes(index))
    for prefix, node in _find_pickled_models(index).items():
        yield from iter_paths(node, prefix, visited)
    for name, entry in index.entries.items():
        if isinstance(entry, ValueEntry) and isinstance(entry.node, (Instance, dict)):
            yield from iter_paths(entry.node, f"{name}.", visited)


def _find_pickled_models(index: Index) -> dict[str, Instance]:
    """Return the pickled `nn.Module`s that have tensors, by prefix."""
    containers = index.layout.containers if index.layout else {}
    return {prefix: node for prefix, node in find_container_nodes(index).items() if containers[prefix].is_module}


def _map_container_prefixes(index: Index) -> dict[int, str]:
    """Return the prefix of each container, by the id of the node that other objects refer to."""
    nodes = find_container_nodes(index)
    return {id(getattr(node, "predecessor", None) or node): prefix for prefix, node in nodes.items()}


class _EntryEditor:
    """Sets non-tensor values in a copy of an index's entries and pickled models."""

    def __init__(self, index: Index, new: bool) -> None:
        self._index = index
        self._new = new
        self._entries = dict(index.entries)
        self._models = _find_pickled_models(index)
        self._container_prefixes = _map_container_prefixes(index)
        self._tensor_paths = with_ancestors(index.tensors)

    def build_index(self, names: Sequence[str]) -> Index:
        """Return the edited index, without the former descendants of the assigned `names`."""
        index = self._index
        layout = index.layout
        if layout and self._models:
            models = {prefix: replace(layout.containers[prefix], node=node) for prefix, node in self._models.items()}
            layout = replace(layout, containers={**layout.containers, **models})
        assigned_prefixes = {f"{name}." for name in names}
        replaced = [name for name in self._entries if not assigned_prefixes.isdisjoint(iter_prefixes(name))]
        added = Added([name for name in self._entries if name not in index.entries])
        return remove_entries(index.with_changes(added, entries=self._entries, layout=layout), dict.fromkeys(replaced))

    def set_value(self, name: str, value: Any) -> str:
        """Assign `value` to `name`, and return the name that was assigned.

        That name differs from `name` if `name` resolves to another entry through a reference in a pickled object.
        """
        if not name or name in self._tensor_paths:
            raise build_tensor_assignment_error(name, is_selectable=True)
        prefix = None if name in self._index.names.paths else self._find_enclosing_object(name)
        if prefix is None:
            self._set_entry(name, value)
            return name
        return self._set_member(prefix, name[len(prefix) :], value)

    def _find_enclosing_object(self, name: str) -> str | None:
        """Return the prefix of the entry or pickled model that contains `name`, or None for a plain container."""
        containers = self._index.layout.containers if self._index.layout else {}
        for prefix in iter_prefixes(name):
            if prefix in self._models or (prefix and prefix[:-1] in self._entries):
                return prefix
            if prefix in containers and prefix[:-1] in self._index.names.paths:
                break
        return None

    def _set_entry(self, name: str, value: Any) -> None:
        index = self._index
        if name not in index.names.paths:
            parent, _, key = name.rpartition(".")
            ancestor = next((path for path in with_ancestors([name]) if path in index.names.paths), "")
            self._validate_list_index(name, ancestor)
            if not self._new:
                validate_key_spelling(key, self._keys_by_parent[parent], index.label)
                self._validate_key_location(name, key, ancestor)
                self._validate_parent_exists(name, parent)
        if not self._new:
            validate_value_type(name, getattr(self._entries.get(name), "node", None), value)
        self._entries[name] = ValueEntry(value)

    def _set_member(self, prefix: str, path: str, value: Any) -> str:
        roots = self._collect_roots(prefix)
        root = roots[prefix]
        root_member = ObjectMember(prefix, root, roots, roots, prefix)
        planner = WritePlanner(prefix + path, self._index.label, self._new, self._container_prefixes)
        writes: list[ItemWrite] = []
        for member_chain, remainder in resolve_path_prefix(root, path, {}):
            alias = self._resolve_alias(member_chain, path)
            if alias:
                return self.set_value(alias, value)
            if remainder and isinstance(root, (list, tuple)):
                self._validate_list_index(prefix + path, prefix[:-1])
            writes += planner.plan_writes((root_member, *member_chain), remainder, value)
        # The dict of roots can be written to as well, since an entry that is a tuple is replaced instead of modified.
        *edited_nodes, edited_roots = apply_writes([*roots.values(), roots], writes, self._container_prefixes)
        for root_prefix, node in zip(roots, edited_nodes, strict=True):
            self._store_root(root_prefix, node if root_prefix in self._models else edited_roots[root_prefix])
        return prefix + path

    def _collect_roots(self, prefix: str) -> dict[str, Any]:
        """Return the node at `prefix`, and the other objects that may refer to a part of it, by prefix."""
        entry = self._entries.get(prefix[:-1])
        if isinstance(entry, TensorEntry) or (entry and entry.tensor_kind):
            raise build_tensor_assignment_error(prefix[:-1], is_selectable=True)
        roots: dict[str, Any] = {prefix: entry.node if entry else self._models[prefix]}
        if self._is_duplicate_entry(prefix[:-1]):
            return roots
        for name, candidate in self._entries.items():
            if (
                isinstance(candidate, ValueEntry)
                and isinstance(candidate.node, Instance)
                and not self._is_duplicate_entry(name)
            ):
                roots[f"{name}."] = candidate.node
        return self._models | roots

    def _is_duplicate_entry(self, name: str) -> bool:
        """Whether the entry `name` is a duplicate.

        A duplicate shares nodes with its source only as an optimization, so a write must affect only one of the two.
        """
        lineage = self._index.lineages.get(name)
        return lineage is not None and lineage.is_duplicate

    def _resolve_alias(self, member_chain: Sequence[ObjectMember], path: str) -> str | None:
        """Return the name of `path` in the first listed container that `member_chain` passes through, or None."""
        for member in member_chain:
            path = path[len(format_key(member.key)) + 1 :]
            prefix = self._container_prefixes.get(id(member.value))
            if prefix is not None and path:
                return prefix + path
        return None

    def _store_root(self, prefix: str, node: Any) -> None:
        if prefix in self._models:
            old_node = self._models[prefix]
            if node is not old_node:
                node.predecessor = old_node.predecessor or old_node
                self._models[prefix] = node
            return
        entry = self._entries[prefix[:-1]]
        if isinstance(entry, ValueEntry) and node is not entry.node:
            self._entries[prefix[:-1]] = replace(entry, node=node)

    @cached_property
    def _keys_by_parent(self) -> Mapping[str, list[str]]:
        children = defaultdict(list)
        for parent, _, key in (path.rpartition(".") for path in self._index.names.paths):
            children[parent].append(key)
        return children

    def _validate_key_location(self, name: str, key: str, ancestor: str) -> None:
        """Raise if `key`, the last segment of the new `name`, exists elsewhere below its nearest existing `ancestor`.

        If `optimizer.param_groups.0.lr` exists, then `lr` or `param_groups.lr` would add a key that nothing reads.
        """
        if is_number(key):
            return
        prefix = f"{ancestor}." if ancestor else ""
        matches = [path for path in self._index.names.paths if path.startswith(prefix) and path.endswith(f".{key}")]
        if matches:
            raise build_typo_error(name, self._index.label, format_name_list(matches))

    def _validate_parent_exists(self, name: str, parent: str) -> None:
        """Raise if `parent` does not exist, since the new `name` would be stored as one key that contains dots."""
        if parent and parent not in self._index.names.paths:
            raise SurgeryError(
                f"There is no {escape_control_characters(parent)} in {self._index.label} to contain "
                f"{escape_control_characters(name)}.",
                f"To add it as a single key that contains dots, use {format_option('new')}.",
            )

    def _validate_list_index(self, name: str, path: str) -> None:
        """If `path` is a list, raise for any new `name` below it, except the index that appends an item."""
        index = self._index
        prefix = f"{path}." if path else ""
        container = index.layout.containers.get(prefix) if index.layout else None
        node = getattr(index.entries.get(path), "node", None)
        if not (container and container.is_list) and not isinstance(node, (list, tuple)):
            return
        item_numbers = index.names.get_negative_indices(prefix)
        length = 1 + max(map(int, item_numbers)) if item_numbers else len(node or ())
        remainder = name[len(prefix) :]
        if container is not None and is_number(remainder) and int(remainder) <= length:
            return
        key, _, subpath = remainder.partition(".")
        all_items_pattern = f"{prefix}*.{subpath if is_number(key) else remainder}".rstrip(".")
        raise SurgeryError(
            f"{escape_control_characters(path) or index.label} is a list of length {length}, "
            f"and has no item {escape_control_characters(key)}.",
            f"Select one item by its index, or all items with {all_items_pattern!r}.",
        )
