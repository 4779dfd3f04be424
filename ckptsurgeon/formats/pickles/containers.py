"""The pickled objects that act as containers: listing their items, and rebuilding them with new items."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import (
    COMPOUND_TYPES,
    Global,
    Instance,
    Mutation,
    TensorNode,
    format_key,
    is_scalar,
)
from ckptsurgeon.errors import SurgeryError, escape_control_characters, is_command_line

Items = Sequence[tuple[Hashable, Any]]

ORDERED_DICT = Global("collections", "OrderedDict")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MODULE_ATTRIBUTES = ("_parameters", "_buffers", "_modules")


class ContainerKind(Enum):
    MAPPING = auto()
    SEQUENCE = auto()
    MODULE = auto()
    NAMESPACE = auto()
    # The kinds below are containers only if they contain a tensor.
    KEYED_BY_OBJECTS = auto()  # a mapping with tuples or enums among its keys
    ATTRIBUTES = auto()
    FIELDS = auto()  # a named tuple
    EMBEDDED = auto()  # a bytes object that contains a checkpoint


def inspect_container(node: Any) -> tuple[ContainerKind, Items] | None:
    """Return the kind and items of `node`, or None if it is a single value, such as `{}` or a list of numbers."""
    kind, items = _classify_node(node)
    if kind is None or not items:
        return None
    if kind is ContainerKind.SEQUENCE and not any(isinstance(child, COMPOUND_TYPES) for _, child in items):
        return None
    object_keys = [key for key, _ in items if type(key) is not str and not is_scalar(key)]
    if not object_keys:
        return kind, items
    if kind is ContainerKind.MAPPING and all(map(_is_nameable_key, object_keys)):
        return ContainerKind.KEYED_BY_OBJECTS, items
    return None


def _is_nameable_key(key: Hashable) -> bool:
    components = key if type(key) is tuple else [key]
    return all(is_scalar(component) or isinstance(component, (bytes, Global, Instance)) for component in components)


def _classify_node(node: Any) -> tuple[ContainerKind | None, Items]:
    if isinstance(node, dict):
        return ContainerKind.MAPPING, list(node.items())
    if isinstance(node, (list, tuple)):
        has_compound_child = any(isinstance(child, COMPOUND_TYPES) for child in node)
        return ContainerKind.SEQUENCE, list(enumerate(node)) if has_compound_child else []
    if isinstance(node, Instance):
        return _classify_instance(node)
    return None, []


def _classify_instance(node: Instance) -> tuple[ContainerKind | None, Items]:
    state = node.state
    if isinstance(state, dict) and "_modules" in state and "_parameters" in state:
        return ContainerKind.MODULE, _get_module_items(state)
    mapping_items = get_mapping_items(node)
    if mapping_items:
        return ContainerKind.MAPPING, mapping_items
    appended = [child for opcode, payload in node.mutations if opcode == "APPENDS" for child in payload]
    if appended:
        return ContainerKind.SEQUENCE, list(enumerate(appended))
    if isinstance(state, dict):
        kind = ContainerKind.NAMESPACE if node.class_name in _NAMESPACES else ContainerKind.ATTRIBUTES
        return kind, list(state.items())
    if node.opcode == "NEWOBJ" and not node.mutations:
        return ContainerKind.FIELDS, list(enumerate(node.args))
    return None, []


def _get_module_items(state: Mapping[str, Any]) -> Items:
    """Return the parameters, persistent buffers and submodules in the `state` of a pickled module."""
    non_persistent_keys = _get_set_members(state.get("_non_persistent_buffers_set"))
    return [
        (key, child)
        for attribute in _MODULE_ATTRIBUTES
        for key, child in get_mapping_items(state.get(attribute))
        if child is not None and isinstance(key, str) and key not in non_persistent_keys
    ]


def get_mapping_items(node: Any) -> list[tuple[Any, Any]]:
    """Return the items of `node` if it is a dict or an instance of any dict class, or else an empty list."""
    if not isinstance(node, Instance):
        return list(node.items()) if isinstance(node, dict) else []
    items = [(key, child) for key, child in node.args[0]] if _has_items_as_argument(node) else []
    for opcode, payload in node.mutations:
        if opcode == "SETITEMS":
            items += zip(payload[::2], payload[1::2], strict=True)
    return items


def _has_items_as_argument(node: Instance) -> bool:
    """Whether `node` is an OrderedDict as Python 2 pickled it, with its items as the constructor's argument."""
    return node.constructor == ORDERED_DICT and len(node.args) == 1 and isinstance(node.args[0], list)


def get_buffer_keys(module: Instance) -> set[str]:
    return {key for key, _ in get_mapping_items(module.state.get("_buffers")) if isinstance(key, str)}


def iter_non_persistent_buffers(module: Instance, excluded_ids: Collection[int]) -> Iterator[tuple[str, TensorNode]]:
    """Yield the buffers of `module` and its submodules that `state_dict` omits, with their relative names.

    Submodules whose `id` is in `excluded_ids` are skipped.
    """
    pending = [("", module)]
    visited_ids = {*excluded_ids, id(module)}
    for prefix, node in pending:  # breadth-first traversal: the loop appends submodules to `pending`
        non_persistent_keys = _get_set_members(node.state.get("_non_persistent_buffers_set"))
        if non_persistent_keys:
            for key, child in get_mapping_items(node.state.get("_buffers")):
                if isinstance(key, str) and key in non_persistent_keys and type(child) is TensorNode:
                    yield prefix + key, child
        if prefix.count(".") >= limits.MAX_NESTING_DEPTH:
            continue
        for key, child in get_mapping_items(node.state.get("_modules")):
            if id(child) not in visited_ids and _classify_node(child)[0] is ContainerKind.MODULE:
                visited_ids.add(id(child))
                pending.append((f"{prefix}{format_key(key)}.", child))


def _get_set_members(node: Any) -> set[str]:
    """Return the strings in the pickled set `node`."""
    if not isinstance(node, Instance):
        return set()
    batches = [*node.args[:1], *(payload for opcode, payload in node.mutations if opcode == "ADDITEMS")]
    members: set[str] = set()
    for batch in batches:
        if isinstance(batch, list):
            members.update(member for member in batch if isinstance(member, str))
    return members


def get_state_dict_versions(node: Any) -> Any:
    """Return the `_metadata` attribute of the state_dict `node`, or None."""
    state = node.state if isinstance(node, Instance) and node.constructor == ORDERED_DICT else None
    return state.get("_metadata") if isinstance(state, dict) else None


def build_ordered_dict(items: Items, versions: Mapping[str, Any] | None = None) -> Instance:
    """Build the node of an OrderedDict of `items`, with `versions` as its `_metadata`."""
    mutations: list[Mutation] = [("SETITEMS", [part for item in items for part in item])] if items else []
    if versions is not None:
        mutations.append(("BUILD", {"_metadata": build_ordered_dict(list(versions.items()))}))
    return Instance("REDUCE", ORDERED_DICT, (), mutations)


def rebuild_container(
    node: Any, old_items: Items, items: Items, prefix: str, versions: Mapping[str, Any] | None
) -> Any:
    """Return a container of the same type as `node` that has `items` instead of `old_items`.

    Args:
        prefix: The container's dotted name, for error messages.
        versions: The new `_metadata` if `node` is a state_dict that has one.
    """
    kind, _ = _classify_node(node)
    if kind is ContainerKind.MODULE:
        return _rebuild_module(node, old_items, items, prefix)
    if kind in (ContainerKind.ATTRIBUTES, ContainerKind.NAMESPACE):
        return _copy_with_state(node, dict(items))
    if kind is ContainerKind.MAPPING:
        return _rebuild_mapping(node, old_items, items, versions)
    return _rebuild_sequence(node, len(old_items), items, is_named_tuple=kind is ContainerKind.FIELDS)


def _rebuild_sequence(node: Any, old_length: int, items: Items, *, is_named_tuple: bool) -> Any:
    """Return a copy of the sequence `node` with `items`, or a dict if their keys are not valid indices.

    Retaining the names takes precedence over retaining the container's type.
    """
    children_by_key = {int(key) if isinstance(key, str) and key.isdecimal() else key: child for key, child in items}
    indices = [key for key in children_by_key if type(key) is int and key < old_length + len(items)]
    if len(indices) < len(items):
        return dict(items)
    length = old_length if is_named_tuple else max(indices) + 1
    # A missing index becomes None, so that the other items retain their indices, and therefore their names.
    children = [children_by_key.get(index) for index in range(length)]
    if not isinstance(node, Instance):
        return type(node)(children)
    if not is_named_tuple:
        return _copy_with_mutation(node, "APPENDS", children)
    if max(indices) >= old_length:
        return dict(items)
    return replace(node, args=tuple(children), original=None)


def _rebuild_mapping(node: Any, old_items: Items, items: Items, versions: Mapping[str, Any] | None) -> Any:
    mapping = _copy_with_items(node, items)
    if versions is not None:
        return _copy_with_state(mapping, {**node.state, "_metadata": build_ordered_dict(list(versions.items()))})
    state = node.state if isinstance(node, Instance) else None
    old_children = dict(old_items)
    if not old_children or not isinstance(state, dict) or not old_children.keys() <= state.keys():
        return mapping
    # The class duplicates its items as attributes, and unpickling applies the attributes last.
    attributes = {key: value for key, value in state.items() if key not in old_children}
    for key, child in items:
        is_unchanged = key in old_children and child is old_children[key]
        attributes[key] = state[key] if is_unchanged else child
    return _copy_with_state(mapping, attributes)


def _copy_with_mutation(node: Instance, kind: Any, payload: Any) -> Instance:
    """Return a copy of `node` in which one mutation with `payload` replaces all its mutations of that `kind`."""
    mutations = [(kind, payload), *(mutation for mutation in node.mutations if mutation[0] != kind)]
    return replace(node, mutations=mutations, original=None)


def _copy_with_items(node: Any, items: Items) -> Any:
    if not isinstance(node, Instance):
        return dict(items)
    node = replace(node, args=()) if _has_items_as_argument(node) else node
    return _copy_with_mutation(node, "SETITEMS", [part for item in items for part in item])


def _copy_with_state(node: Instance, state: Mapping[Any, Any]) -> Instance:
    return replace(
        node,
        mutations=[(kind, state if kind == "BUILD" else payload) for kind, payload in node.mutations],
        original=None,
    )


def format_state_dict_conversion() -> str:
    return "`convert --state-dict`" if is_command_line.get() else ".convert(state_dict=True)"


def _rebuild_module(node: Instance, old_items: Items, items: Items, prefix: str) -> Instance:
    """Return a copy of the pickled `nn.Module` `node` with `items`. Items may be changed or removed, but not added."""
    old_keys = dict(old_items).keys()
    new_children = dict(items)
    added_keys = [key for key in new_children if key not in old_keys]
    if added_keys:
        raise SurgeryError(
            f"{escape_control_characters(prefix + str(added_keys[0]))} would be a new name inside a pickled "
            f"{escape_control_characters(node.class_name)}, whose code defines only the existing names.",
            f"Save as .safetensors, or add {format_state_dict_conversion()} to write the model as a plain state_dict.",
        )
    state = dict(node.state)
    for attribute in _MODULE_ATTRIBUTES:
        old_members = get_mapping_items(state.get(attribute))
        members = []
        for key, child in old_members:
            if key not in old_keys:
                members.append((key, child))
            elif key in new_children:
                members.append((key, new_children[key]))
            elif attribute != "_modules":
                # A dropped tensor becomes None, as with `bias=False`. A dropped submodule is removed.
                members.append((key, None))
        if old_members:
            state[attribute] = _copy_with_items(state[attribute], members)
    return _copy_with_state(node, state)
