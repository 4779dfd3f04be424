"""Assigns to a path inside an inert pickled object, copy-on-write: the nodes that were read are never modified."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckptsurgeon.contents.object_paths import (
    MemberChain,
    find_wrapped_member,
    is_private_key,
    is_wrapper,
    list_members,
    list_public_members,
    list_wrapped_items,
)
from ckptsurgeon.contents.pickle_nodes import Instance, Storage, TensorNode, describe_node, format_key, list_child_nodes
from ckptsurgeon.edits.assignment.checks import (
    build_tensor_assignment_error,
    validate_key_spelling,
    validate_value_type,
)
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import is_number

_COLLECTIONS = (dict, list, tuple)
_TORCH_LOAD_ADVICE = "Other changes require the code of its class: load the file with torch.load, edit it, and save it."


class ItemWrite(NamedTuple):
    """`collection[subscript] = value`, to be applied to a copy of `collection`."""

    collection: dict[Any, Any] | list[Any]
    subscript: Any
    value: Any


@dataclass(frozen=True)
class WritePlanner:
    """Translates the assignment to `name` into writes to dicts and lists. Raises if that is not possible."""

    name: str
    label: str
    new: bool
    boundary: Collection[int]  # the ids of the containers that the index lists by name

    def plan_writes(self, member_chain: MemberChain, remainder: str, value: Any) -> Iterator[ItemWrite]:
        """Yield the writes that assign `value` at the end of `member_chain`, which starts in a mutable collection.

        `remainder` is the part of the path that does not exist yet.
        """
        if remainder:
            yield self._plan_addition(member_chain[-1].value, remainder, value)
        elif is_wrapper(member_chain[-1]):
            yield from self._plan_wrapped_writes(member_chain, value)
        else:
            old_value = member_chain[-1].value
            self._validate_replacement(old_value, value)
            yield _plan_replacement(member_chain, _convert_keys_to_integers(value, old_value))

    def _validate_replacement(self, old_value: Any, value: Any) -> None:
        if any(isinstance(node, (TensorNode, Storage)) for node in _iter_nodes([old_value], self.boundary)):
            raise build_tensor_assignment_error(self.name, is_selectable=False)
        if self.new:
            return
        validate_value_type(self.name, old_value, value)
        if isinstance(old_value, Instance):
            raise SurgeryError(
                f"{escape_control_characters(self.name)} is a pickled "
                f"{escape_control_characters(old_value.class_name)}, not a plain value.",
                f"Set one of its attributes, or replace the object with {format_option('new')}.",
            )

    def _plan_wrapped_writes(self, member_chain: MemberChain, value: Any) -> Iterator[ItemWrite]:
        wrapper = member_chain[-1].value
        content = find_wrapped_member(wrapper)
        problem = f"{escape_control_characters(self.name)} is a pickled {escape_control_characters(wrapper.class_name)}"
        if content is None:
            raise SurgeryError(f"{problem}, which does not contain plain data.", _TORCH_LOAD_ADVICE)
        if not isinstance(content.value, _COLLECTIONS) and not isinstance(value, _COLLECTIONS):
            self._validate_replacement(content.value, value)
            yield ItemWrite(content.collection, content.subscript, value)
            return
        items = list_wrapped_items(content)
        new_items = {format_key(item.key): item.value for item in list_members(value)}
        if items.keys() != new_items.keys() or isinstance(value, dict) != isinstance(content.value, dict) or not items:
            expected = f"the items {format_name_list(items)}" if items else "the same structure"
            raise SurgeryError(
                f"{problem}, so the new value must have {expected}. Got {value!r:.80}.", _TORCH_LOAD_ADVICE
            )
        for key, item in items.items():
            yield from self.plan_writes((*member_chain, content, item), "", new_items[key])

    def _plan_addition(self, node: Any, key: str, value: Any) -> ItemWrite:
        parent = escape_control_characters(self.name.removesuffix(key).removesuffix(".") or self.label)
        keys = [format_key(member.key) for member in list_public_members(node)]
        if not self.new:
            validate_key_spelling(key.partition(".")[0], keys, parent)
        write = None if "." in key else _plan_new_member(node, key, value)
        if write is None:
            kind = f"a pickled {node.class_name}" if isinstance(node, Instance) else describe_node(node)
            raise SurgeryError(
                f"{parent} is {escape_control_characters(kind)}, and has no member {escape_control_characters(key)}.",
                f"Its members are {format_name_list(keys)}." if keys else "",
                _TORCH_LOAD_ADVICE if isinstance(node, Instance) else f"Assign a new value to {parent} instead.",
            )
        if isinstance(node, Instance) and not self.new:  # its class may never read a new attribute
            raise SurgeryError(
                f"{parent} has no attribute {escape_control_characters(key)}. "
                f"Its members are {format_name_list(keys)}.",
                f"To add it anyway, use {format_option('new')}.",
            )
        return write


def _plan_new_member(node: Any, key: str, value: Any) -> ItemWrite | None:
    """Return the write that adds an item or attribute to `node`, or None if only the code of its class could."""
    if isinstance(node, dict):
        is_integer_key = _has_integer_keys(node) and is_number(key)
        return ItemWrite(node, int(key) if is_integer_key else key, value)
    if not isinstance(node, Instance):
        return None
    for step, payload in node.mutations:
        if step == "SETITEMS":
            return ItemWrite(payload, slice(len(payload), None), [key, value])
    if isinstance(node.state, dict) and not all(map(is_private_key, node.state)):
        return ItemWrite(node.state, key, value)
    return None


def _has_integer_keys(node: Any) -> bool:
    return isinstance(node, dict) and {type(key) for key in node} == {int}


def _convert_keys_to_integers(value: Any, old_value: Any) -> Any:
    """Return `value` with integer keys if the dict `old_value` has integer keys, which JSON cannot represent."""
    if isinstance(value, dict) and _has_integer_keys(old_value) and all(is_number(str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _plan_replacement(member_chain: MemberChain, value: Any) -> ItemWrite:
    """Return the write that replaces the last member of `member_chain` with `value`.

    Tuples are immutable and often shared, so each tuple at the end of the chain is rebuilt for its parent only.
    """
    *outer_members, member = member_chain
    while isinstance(member.collection, tuple):
        value = (*member.collection[: member.subscript], value, *member.collection[member.subscript + 1 :])
        if isinstance(member.owner, Instance):
            value = replace(member.owner, args=value, original=None)
        member = outer_members.pop()
    return ItemWrite(member.collection, member.subscript, value)


def _list_children(node: Any) -> Iterable[Any]:
    """Return the child nodes of `node`. A tensor is a leaf, since `set` does not edit its attributes."""
    return () if isinstance(node, TensorNode) else list_child_nodes(node)


def _iter_nodes(roots: Iterable[Any], boundary: Collection[int]) -> Iterator[Any]:
    """Yield `roots`, and each node reachable from them without passing a node whose id is in `boundary`."""
    pending = list(roots)
    visited = {id(root) for root in pending}
    for node in pending:  # a breadth-first traversal: the loop appends to `pending`
        yield node
        for child in _list_children(node):
            if id(child) not in visited and id(child) not in boundary:
                visited.add(id(child))
                pending.append(child)


def apply_writes(roots: Sequence[Any], writes: Sequence[ItemWrite], boundary: Collection[int]) -> list[Any]:
    """Return `roots` after `writes`. Each node that reaches a written collection is copied, so all references update.

    References to the nodes whose ids are in `boundary` are neither traversed nor updated.
    """
    affected = _find_referrers(roots, [write.collection for write in writes], boundary)
    copies = {node_id: copy.copy(node) for node_id, node in affected.items() if not isinstance(node, tuple)}

    def get_copy(node: Any) -> Any:
        if id(node) not in affected or id(node) in boundary:
            return node
        if id(node) not in copies:
            copies[id(node)] = tuple(map(get_copy, node))
        return copies[id(node)]

    for node_id, node in affected.items():
        if not isinstance(node, tuple):
            _relink_children(node, copies[node_id], get_copy)
    for collection, subscript, value in writes:
        copies[id(collection)][subscript] = value
    return [copies[id(root)] if id(root) in copies else get_copy(root) for root in roots]


def _relink_children(node: Any, node_copy: Any, get_copy: Callable[[Any], Any]) -> None:
    """Make `node_copy`, a shallow copy of `node`, refer to the copies of its children."""
    if isinstance(node, list):
        node_copy[:] = map(get_copy, node)
    elif isinstance(node, dict):
        node_copy.clear()
        node_copy.update((get_copy(key), get_copy(child)) for key, child in node.items())
    elif isinstance(node, Instance):
        node_copy.args = get_copy(node.args)
        node_copy.mutations = [(step, get_copy(payload)) for step, payload in node.mutations]
        node_copy.original = None


def _find_referrers(roots: Sequence[Any], collections: Sequence[Any], boundary: Collection[int]) -> dict[int, Any]:
    """Return `collections`, and each node below `roots` from which one of them is reachable, by id."""
    parents_by_id = defaultdict(list)
    for node in _iter_nodes(roots, boundary):
        for child in _list_children(node):
            if id(child) not in boundary:
                parents_by_id[id(child)].append(node)
    referrers = {}
    pending = list(collections)
    for node in pending:  # a breadth-first traversal: the loop appends to `pending`
        if id(node) not in referrers:
            referrers[id(node)] = node
            pending += parents_by_id[id(node)]
    return referrers
