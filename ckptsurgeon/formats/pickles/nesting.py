"""Converting an edited index back to a graph of containers. Unedited subtrees reuse the nodes that were read."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container, Layout
from ckptsurgeon.contents.pickle_nodes import Instance, TensorNode
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.formats.pickles.containers import (
    Items,
    build_ordered_dict,
    get_mapping_items,
    get_state_dict_versions,
    rebuild_container,
)
from ckptsurgeon.names.segments import is_number, iter_prefixes, with_ancestors
lazy from ckptsurgeon.formats.pickles.numpy_arrays import (
    ArrayOrigin,
    build_array_node,
    find_array_template,
    mark_arrays_as_torch_tensors,
    validate_tensors_writable_as_arrays,
)


@dataclass
class PickleGraph:
    """The nodes to pickle."""

    root: Any = None
    # New nodes by the id of the node that each replaces. The writer also applies them to other references to the
    # old node, such as an LSTM's list of its weights.
    replacements: dict[int, Any] = field(default_factory=dict)


def build_pickle_graph(index: Index, *, keeps_arrays: bool = False) -> PickleGraph:
    """Build the graph of containers for `index`.

    With `keeps_arrays`, weights that were read as NumPy arrays become arrays again, which computes their values.
    """
    array_template = find_array_template(index) if keeps_arrays else None
    if array_template:
        validate_tensors_writable_as_arrays(index)
    return _GraphBuilder(index, array_template).build_graph()


class _GraphBuilder:
    """Inserts each entry of an index into its container, then rebuilds the containers that changed."""

    def __init__(self, index: Index, array_template: Instance | None) -> None:
        self.index = index
        self.array_template = array_template
        self.layout = index.layout or Layout()
        self.children: dict[str, dict[Hashable, Any]] = defaultdict(dict)  # by the container's prefix
        self.replacements: dict[int, Any] = {}  # by the id of the old node
        self.unchanged_ids: set[int] = set()
        self.rebuilt_containers: dict[int, tuple[Items, Any]] = {}  # by the id of the old node
        self.array_nodes: dict[object, Instance] = {}
        self.tensor_nodes: dict[tuple[object, int], TensorNode] = {}
        self.versions: dict[str, dict[str, Any]] = defaultdict(dict)
        for module, version in index.module_versions.items():
            prefix = self._find_container_prefix(module)
            self.versions[prefix][module[len(prefix) : -1]] = version

    def build_graph(self) -> PickleGraph:
        entries = self.index.entries
        if self.layout.is_bare and entries.keys() in ({"tensor"}, {"value"}):
            return PickleGraph(self._get_or_build_entry_node(*entries.values()))
        for name, entry in entries.items():
            prefix, key = self.layout.locations.get(name) or self._choose_container_and_key(name)
            self._insert_child(prefix, key, self._get_or_build_entry_node(entry))
        # No container lists the non-persistent buffers, so they are updated only through `replacements`.
        for entry in self.index.non_persistent_buffers.values():
            self._get_or_build_entry_node(entry)
        root = self._build_container("")
        replacements = {old_id: node for old_id, node in self.replacements.items() if old_id not in self.unchanged_ids}
        return PickleGraph(root, replacements)

    def _find_container_prefix(self, name: str) -> str:
        return next((prefix for prefix in iter_prefixes(name) if prefix in self.layout.containers), "")

    def _choose_container_and_key(self, name: str) -> tuple[str, Hashable]:
        """Return the container's prefix and the key for a `name` that the input did not have."""
        prefix = self._find_container_prefix(name)
        key = name[len(prefix) :]
        container = self.layout.containers.get(prefix)
        has_int_keys = container and container.items and type(container.items[0][0]) is int  # as in optimizer state
        return prefix, int(key) if has_int_keys and is_number(key) else key

    def _insert_child(self, prefix: str, key: Hashable, child: Any) -> None:
        """Add `child` to the container at `prefix`. The first child also adds that container to its parent."""
        container = self.layout.containers.get(prefix)
        if prefix not in self.children and container and container.parent is not None:
            self._insert_child(container.parent, container.key, _ContainerPlaceholder(prefix))
        siblings = self.children[prefix]
        if key not in siblings:
            siblings[key] = child
            return
        # A tensor has the same name as a container. The tensor uses the key, and the placeholder becomes its own key,
        # which makes `_build_container_items` insert its items as siblings of the tensor, under dotted keys.
        if isinstance(child, _ContainerPlaceholder):
            siblings[child] = child
        else:
            placeholder = siblings[key]
            siblings[key] = child
            siblings[placeholder] = placeholder

    def _get_or_build_entry_node(self, entry: TensorEntry | ValueEntry) -> Any:
        """Return the original node of `entry` if its data are unchanged, and otherwise a new one."""
        if isinstance(entry, ValueEntry):
            return entry.node
        if self.array_template:
            return self._get_array_node(entry, self.array_template)
        origin = entry.format_details if isinstance(entry.format_details, TensorNode) else None
        if origin is not None and origin.data is entry.data:
            self.unchanged_ids.add(id(origin))
            return origin
        identity = entry.identity
        key = identity, id(origin)
        if key not in self.tensor_nodes:
            # A fused optimizer assumes that a state tensor has the same memory format as its parameter.
            channels_last = origin is not None and origin.is_channels_last and len(entry.data.shape) in (4, 5)
            node = origin or TensorNode(entry.data)
            self.tensor_nodes[key] = replace(
                node, data=entry.data, view=None, identity=identity, channels_last=channels_last
            )
        if origin is not None:
            self.replacements.setdefault(id(origin), self.tensor_nodes[key])
        return self.tensor_nodes[key]

    def _get_array_node(self, entry: TensorEntry, template: Instance) -> Instance:
        origin = entry.format_details if isinstance(entry.format_details, ArrayOrigin) else None
        if origin is not None and origin.data is entry.data:
            self.unchanged_ids.add(id(origin.node))
            return origin.node
        if entry.identity not in self.array_nodes:
            self.array_nodes[entry.identity] = build_array_node(entry.data, template, self.layout.pickle_protocol)
        if origin is not None:
            self.replacements.setdefault(id(origin.node), self.array_nodes[entry.identity])
        return self.array_nodes[entry.identity]

    def _build_container_items(self, prefix: str) -> Items:
        items: list[tuple[Hashable, Any]] = []
        for key, child in self.children[prefix].items():
            if isinstance(key, _ContainerPlaceholder):
                key_prefix = key.prefix[len(prefix) :]
                items += [
                    (f"{key_prefix}{inner_key}", node) for inner_key, node in self._build_container_items(key.prefix)
                ]
            elif isinstance(child, _ContainerPlaceholder):
                items.append((key, self._build_container(child.prefix)))
            else:
                items.append((key, child))
        return items

    def _build_container(self, prefix: str) -> Any:
        items = self._build_container_items(prefix)
        container = self.layout.containers.get(prefix)
        if container is None or container.node is None or (container.is_embedded and not prefix):
            return build_ordered_dict(items, self.versions[prefix]) if self.versions[prefix] else dict(items)
        node = self._rebuild_container_if_changed(prefix, container, items)
        if isinstance(container.node, Instance) and container.node.predecessor:
            self.replacements.setdefault(id(container.node.predecessor), node)
        return node

    def _rebuild_container_if_changed(self, prefix: str, container: Container, items: Items) -> Any:
        """Return the original node of `container` if its items are unchanged, and otherwise a rebuilt one."""
        node = container.node
        old_versions = get_state_dict_versions(node)
        versions = None if old_versions is None else self.versions[prefix]
        if _has_same_items(items, container.items) and (
            versions is None or _has_same_items(list(versions.items()), get_mapping_items(old_versions))
        ):
            self.unchanged_ids.add(id(node))
            return node
        if container.is_embedded:
            raise self._build_embedded_edit_error(prefix, items)
        # A shared container remains shared if it has the same edits under each of its names.
        if id(node) in self.rebuilt_containers:
            cached_items, cached_node = self.rebuilt_containers[id(node)]
            if _has_same_items(items, cached_items):
                return cached_node
        new_node = rebuild_container(node, container.items, items, prefix, versions)
        self.rebuilt_containers[id(node)] = items, new_node
        self.replacements.setdefault(id(node), new_node)
        return new_node

    def _build_embedded_edit_error(self, prefix: str, items: Items) -> SurgeryError:
        tensor_ancestors = with_ancestors(name.rpartition(".")[0] for name in self.index.tensors)
        child_names = (f"{prefix}{key}" for key, _ in items)
        example_name = next((name for name in child_names if name in tensor_ancestors), prefix[:-1])
        return SurgeryError(
            f"{escape_control_characters(prefix[:-1])} is a checkpoint embedded in a bytes object, "
            "which cannot be rewritten.",
            f"Edit it separately, as with {format_step('extract', example_name)}, or exclude it from the edit.",
        )


@dataclass(frozen=True)
class _ContainerPlaceholder:
    """A placeholder for the container at `prefix`, which is not built yet."""

    prefix: str


def _has_same_items(items: Items, other_items: Items) -> bool:
    """Whether `items` and `other_items` have equal keys and identical children."""
    return len(items) == len(other_items) and all(
        child is other_child and key == other_key
        for (key, child), (other_key, other_child) in zip(items, other_items, strict=True)
    )


def convert_to_state_dict(index: Index) -> Index:
    """Return `index` with each pickled `nn.Module` replaced by a plain state_dict that has the same names.

    Weights that are NumPy arrays become torch tensors.
    """
    index = mark_arrays_as_torch_tensors(index)
    if index.layout is None:
        return index
    containers: dict[str, Container] = {}
    flattened_prefixes: set[str] = set()
    for prefix, container in index.layout.containers.items():
        if container.parent in flattened_prefixes:
            flattened_prefixes.add(prefix)
        elif container.is_module:
            flattened_prefixes.add(prefix)
            containers[prefix] = replace(
                container, node=build_ordered_dict([("", None)]), items=[], is_module=False, non_persistent_buffers={}
            )
        else:
            containers[prefix] = container
    locations = {
        name: location for name, location in index.layout.locations.items() if location[0] not in flattened_prefixes
    }
    return replace(index, layout=replace(index.layout, containers=containers, locations=locations))
