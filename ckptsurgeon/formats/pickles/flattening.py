"""Converting a graph of pickled containers to an index of dotted names."""

from collections.abc import Callable, Hashable
from collections.abc import Container as SupportsContains
from dataclasses import dataclass, field
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry, create_tie_markers
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container, Layout
from ckptsurgeon.contents.pickle_nodes import COMPOUND_TYPES, TensorNode, format_key
from ckptsurgeon.errors import translate_parse_errors
from ckptsurgeon.formats.pickles.containers import (
    ContainerKind,
    Items,
    get_buffer_keys,
    get_mapping_items,
    get_state_dict_versions,
    inspect_container,
    iter_non_persistent_buffers,
)
from ckptsurgeon.formats.pickles.known_types import describe_special_tensor
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.names.ties import Ties

Unpack = Callable[[Any], Any]
"""Returns the root node of the checkpoint that a bytes node contains, or None for any other node."""

_POSSIBLE_CONTAINER_TYPES = (*COMPOUND_TYPES, bytes)
_KINDS_REQUIRING_TENSOR = (
    ContainerKind.KEYED_BY_OBJECTS,
    ContainerKind.ATTRIBUTES,
    ContainerKind.FIELDS,
    ContainerKind.EMBEDDED,
)


@dataclass
class _Subtree:
    """A container, with totals over its descendants. A shared container has only one `_Subtree`.

    The totals allow checking the limits before any name is built.
    """

    node: Any
    items: Items
    kind: ContainerKind = ContainerKind.MAPPING
    children: dict[int, _Subtree] = field(default_factory=dict)  # by index in `items`
    entry_count: int = 0
    character_count: int = 0  # the total length of the names of all entries
    height: int = 0
    has_tensor: bool = False


class _NestingTooDeepError(Exception):
    pass


def scan_containers(root: Any, label: str, unpack: Unpack | None = None) -> _Subtree | None:
    """Return the tree of containers at `root`, or None for a single value. Raise if its names would exceed a limit."""
    try:
        return _ContainerScanner(label, unpack).visit_node(root, 0)
    except _NestingTooDeepError:
        raise limits.build_limit_error(limits.MAX_NESTING_DEPTH, "levels of nesting", label) from None


@pause_gc()
def flatten_graph(root: Any, label: str, protocol: int = 2, unpack: Unpack | None = None) -> Index:
    """Build the index of the graph at `root`.

    Args:
        label: Names the checkpoint in error messages.
        protocol: The pickle protocol that a later save uses.
        unpack: Opens the checkpoints that are embedded as bytes. Without it, they remain values.
    """
    with translate_parse_errors(label, "its content"):
        subtree = scan_containers(root, label, unpack)
        collector = _EntryCollector()
        is_bare = subtree is None and not _is_empty_mapping(root)
        if is_bare:
            is_tensor = isinstance(root, TensorNode) or describe_special_tensor(root)
            collector.add_entry("tensor" if is_tensor else "value", root)
        else:
            collector.add_subtree(subtree or _Subtree(root, []), "", None, None)
    layout = Layout(collector.containers, collector.locations, is_bare, protocol)
    index = Index(collector.entries, label, layout=layout, has_saved_order=True, module_versions=collector.versions)
    ties = Ties.from_identities((name, get_elements_key(entry.format_details)) for name, entry in index.tensors.items())
    for name, tie in create_tie_markers(ties).items():
        index.tensors[name].tie = tie
    return index


def get_elements_key(node: TensorNode) -> Hashable:
    """Return a key that `node` shares with all nodes that view the same elements of the same storage."""
    view = node.view
    if view and node.data.size:
        return view.storage, view.offset, view.strides, view.flags, node.data.shape, node.data.dtype
    return node.identity or node


class _ContainerScanner:
    """Determines which nodes are containers, and counts their entries. Each node is visited once."""

    def __init__(self, label: str, unpack: Unpack | None) -> None:
        self._label = label
        self._unpack = unpack
        # By node id. None marks a single value, and a node that is being visited, so that cycles terminate.
        self._subtrees: dict[int, _Subtree | None] = {}

    def visit_node(self, node: Any, depth: int) -> _Subtree | None:
        """Return the subtree at `node`, or None if `node` is a single value."""
        if id(node) in self._subtrees:
            return self._subtrees[id(node)]
        self._subtrees[id(node)] = None
        container = inspect_container(node) or self._inspect_embedded_checkpoint(node)
        if not container:
            return None
        kind, items = container
        requires_tensor = kind in _KINDS_REQUIRING_TENSOR
        try:
            subtree = self._scan_items(node, kind, items, depth)
        except _NestingTooDeepError:
            if requires_tensor:
                return None  # a long chain of objects is a single value
            raise
        if subtree.items and (subtree.has_tensor or not requires_tensor):
            self._subtrees[id(node)] = subtree
        return self._subtrees[id(node)]

    def _inspect_embedded_checkpoint(self, node: Any) -> tuple[ContainerKind, Items] | None:
        container = inspect_container(self._unpack(node)) if self._unpack else None
        if container is None:
            return None
        _, items = container
        return ContainerKind.EMBEDDED, items

    def _scan_items(self, node: Any, kind: ContainerKind, items: Items, depth: int) -> _Subtree:
        if depth >= limits.MAX_NESTING_DEPTH:
            raise _NestingTooDeepError
        limits.validate_limit(len(items), limits.MAX_ENTRIES, "entries", self._label)
        listed_items: list[tuple[Hashable, Any]] = []
        subtree = _Subtree(node, listed_items, kind)
        for key, child in items:
            has_tensor = type(child) is TensorNode or describe_special_tensor(child) is not None
            child_tree = None
            if not has_tensor and isinstance(child, _POSSIBLE_CONTAINER_TYPES):
                child_tree = self.visit_node(child, depth + 1)
                has_tensor = child_tree is not None and child_tree.has_tensor
            if kind is ContainerKind.MODULE and not has_tensor:
                continue
            entry_count = 1
            if child_tree:
                entry_count = child_tree.entry_count
                subtree.children[len(listed_items)] = child_tree
                subtree.height = max(subtree.height, child_tree.height + 1)
                subtree.character_count += child_tree.character_count
            listed_items.append((key, child))
            subtree.entry_count += entry_count
            subtree.character_count += (len(format_key(key)) + 1) * entry_count
            subtree.has_tensor |= has_tensor
        self._validate_limits(subtree, depth)
        return subtree

    def _validate_limits(self, subtree: _Subtree, depth: int) -> None:
        if depth + subtree.height >= limits.MAX_NESTING_DEPTH:
            raise _NestingTooDeepError
        if subtree.has_tensor or depth == 0:
            label = self._label
            limits.validate_limit(
                subtree.entry_count, limits.MAX_ENTRIES, "entries, counting each name of a shared part", label
            )
            limits.validate_limit(subtree.character_count, limits.MAX_NAME_CHARACTERS, "characters of names", label)


class _EntryCollector:
    """Traverses subtrees, and assigns each tensor and value its dotted name."""

    def __init__(self) -> None:
        self.entries: dict[str, TensorEntry | ValueEntry] = {}
        self.containers: dict[str, Container] = {}
        self.locations: dict[str, tuple[str, Hashable]] = {}  # by name: the container's prefix, and the key in it
        self.versions: dict[str, Any] = {}
        self._collision_count = 0

    def add_subtree(self, subtree: _Subtree, prefix: str, parent_prefix: str | None, key_in_parent: Hashable) -> None:
        self.containers[prefix] = _build_container(subtree, parent_prefix, key_in_parent)
        limits.validate_limit(len(self.containers), limits.MAX_ENTRIES, "containers", "The checkpoint")
        for module, version in get_mapping_items(get_state_dict_versions(subtree.node)):
            if isinstance(module, str):
                self.versions[f"{prefix}{module}." if module else prefix] = version
        for item_index, (key, child) in enumerate(subtree.items):
            name = prefix + format_key(key)
            child_tree = subtree.children.get(item_index)
            if child_tree:
                self.add_subtree(child_tree, self._build_unique_name(name, ".", self.containers), prefix, key)
            else:
                name = self._build_unique_name(name, "", self.entries)
                self.locations[name] = prefix, key
                self.add_entry(name, child)

    def _build_unique_name(self, name: str, suffix: str, used_names: SupportsContains[str]) -> str:
        """Return `name + suffix`, with "~N" between them after a collision, as in `{"a.b": x, "a": {"b": y}}`."""
        unique_name = name + suffix
        while unique_name in used_names:
            self._collision_count += 1
            unique_name = f"{name}~{self._collision_count}{suffix}"
        return unique_name

    def add_entry(self, name: str, node: Any) -> None:
        if type(node) is TensorNode:
            self.entries[name] = TensorEntry(node.data, None, node)
        else:
            self.entries[name] = ValueEntry(node, *describe_special_tensor(node) or ())


def _build_container(subtree: _Subtree, parent_prefix: str | None, key_in_parent: Hashable) -> Container:
    is_module = subtree.kind is ContainerKind.MODULE
    is_sequence = subtree.kind in (ContainerKind.SEQUENCE, ContainerKind.FIELDS)
    is_embedded = subtree.kind is ContainerKind.EMBEDDED
    non_persistent = {}
    if is_module:
        # A submodule that is a container lists its own non-persistent buffers.
        child_ids = [id(child_tree.node) for child_tree in subtree.children.values()]
        for name, node in iter_non_persistent_buffers(subtree.node, child_ids):
            non_persistent[name] = TensorEntry(node.data, None, node)
    return Container(
        subtree.node,
        subtree.items,
        parent_prefix,
        key_in_parent,
        is_sequence,
        is_module,
        is_embedded,
        get_buffer_keys(subtree.node) if is_module else (),
        non_persistent,
    )


def _is_empty_mapping(node: Any) -> bool:
    return node == {} or (getattr(node, "class_name", "") == "collections.OrderedDict" and not get_mapping_items(node))
