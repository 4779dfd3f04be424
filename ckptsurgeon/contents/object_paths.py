"""Dotted paths through inert pickled objects, resolved by structure alone.

A segment names an item or an attribute. An object that has neither may delegate to a collection in its private state,
as `nn.Module` does for its submodules and most configuration classes do for their keys.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import Instance, are_graphs_equivalent, format_key

type Replacements = Mapping[int, Any]
"""New nodes, by the `id` of the node that each replaces."""


class ObjectMember(NamedTuple):
    """An item or attribute of the node `owner`."""

    key: Any
    value: Any
    owner: Any
    collection: Any  # the dict, list or tuple that stores `value`, which may be a part of the state of `owner`
    subscript: Any  # the key or index of `value` in `collection`


type MemberChain = tuple[ObjectMember, ...]
"""The members along a path, outermost first."""


def list_members(node: Any) -> list[ObjectMember]:
    """Return the direct items and attributes of `node`."""
    if isinstance(node, dict):
        return [ObjectMember(key, value, node, node, key) for key, value in node.items()]
    if isinstance(node, (list, tuple)):
        return [ObjectMember(index, value, node, node, index) for index, value in enumerate(node)]
    if not isinstance(node, Instance):
        return []
    if node.opcode == "NEWOBJ" and not node.mutations:  # a named tuple
        return _with_owner(list_members(node.args), node)
    members = []
    for step, payload in node.mutations:
        if step == "SETITEMS":
            value_indices = range(1, len(payload), 2)
            members += [
                ObjectMember(payload[index - 1], payload[index], node, payload, index) for index in value_indices
            ]
        elif step == "APPENDS" or (step == "BUILD" and isinstance(payload, dict)):
            members += _with_owner(list_members(payload), node)
    return members


def _with_owner(members: list[ObjectMember], owner: Any) -> list[ObjectMember]:
    return [member._replace(owner=owner) for member in members]


def is_private_key(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("_")


def _list_delegates(node: Any) -> list[Any]:
    """Return the collections to which `node` may forward a lookup: private attributes, or items of a tuple state."""
    if not isinstance(node, Instance):
        return []
    if isinstance(node.state, tuple):
        candidates = list(node.state)
    else:
        candidates = [member.value for member in list_members(node) if is_private_key(member.key)]
    return [candidate for candidate in candidates if _is_collection(candidate)]


def _is_collection(node: Any) -> bool:
    if isinstance(node, Instance):
        return any(step in ("SETITEMS", "APPENDS") for step, _ in node.mutations)
    return isinstance(node, (dict, list))


def list_public_members(node: Any) -> list[ObjectMember]:
    """Return the members of `node` and of its delegates, without private attributes."""
    members = list_members(node)
    if not isinstance(node, Instance):
        return members
    for delegate in _list_delegates(node):
        members += _with_owner(list_members(delegate), node)
    return [member for member in members if not is_private_key(member.key)]


def find_members(node: Any, path: str) -> list[ObjectMember]:
    """Return the members of `node` whose key is `path` or its leading segments.

    There are several if a class stores each key as both an item and an attribute, or if keys contain dots.
    """

    def select_members(collection: Any) -> list[ObjectMember]:
        return [member for member in list_members(collection) if f"{path}.".startswith(f"{format_key(member.key)}.")]

    own_members = select_members(node)
    if own_members:
        return own_members
    candidates = [members for members in map(select_members, _list_delegates(node)) if members]
    # The submodule "0" takes precedence over the hook with the id 0.
    candidates = [members for members in candidates if isinstance(members[0].key, str)] or candidates
    return _with_owner(candidates[0], node) if len(candidates) == 1 else []


def resolve_path_prefix(root: Any, path: str, replacements: Replacements) -> list[tuple[MemberChain, str]]:
    """Resolve the longest existing prefix of `path` below `root`, as (member chain, unresolved remainder) pairs."""
    results = []
    pending: list[tuple[MemberChain, str]] = [((), path)]
    for member_chain, remainder in pending:  # a breadth-first traversal: the loop appends to `pending`
        limits.validate_limit(len(pending), limits.MAX_OBJECT_NESTING_DEPTH, "members along one path", "The checkpoint")
        node = member_chain[-1].value if member_chain else replacements.get(id(root), root)
        members = find_members(node, remainder) if remainder else []
        if not members:
            results.append((member_chain, remainder))
        for member in members:
            current = member._replace(value=replacements.get(id(member.value), member.value))
            pending.append(((*member_chain, current), remainder[len(format_key(member.key)) + 1 :]))
    return results


def iter_paths(root: Any, prefix: str, visited: set[int]) -> Iterator[str]:
    """Yield `prefix` plus each public path below `root`. Objects whose ids are in `visited` are not entered."""
    pending = [(root, prefix)]
    for node, node_prefix in pending:  # a breadth-first traversal: the loop appends to `pending`
        for member in list_public_members(node):
            path = node_prefix + format_key(member.key)
            yield path
            if id(member.value) not in visited and path.count(".") < limits.MAX_NESTING_DEPTH:
                visited.add(id(member.value))
                pending.append((member.value, f"{path}."))


def is_wrapper(member: ObjectMember) -> bool:
    """Whether `member.value` is a wrapper object: `member.owner` stores it privately, and it refers to that owner.

    The owner's code expects such an object, so a plain value cannot replace it.
    """
    attributes = list_members(member.value) if isinstance(member.value, Instance) else []
    has_parent = any(attribute.value is member.owner for attribute in attributes)
    return has_parent and any(member.collection is delegate for delegate in _list_delegates(member.owner))


def find_wrapped_member(wrapper: Instance) -> ObjectMember | None:
    """Return the attribute of `wrapper` that stores its content: its only attribute that is plain data, or None."""
    attributes = [member for member in list_members(wrapper) if not isinstance(member.value, Instance)]
    return attributes[0] if len(attributes) == 1 and is_private_key(attributes[0].key) else None


def list_wrapped_items(content: ObjectMember) -> dict[str, ObjectMember]:
    """Return the items of the wrapped collection `content.value`, by their formatted keys."""
    return {format_key(item.key): item for item in _with_owner(list_members(content.value), content.owner)}


def has_expected_value(member: ObjectMember, expected: Any) -> bool:
    """Whether the value of `member`, unwrapped if necessary, equals the plain data `expected`."""
    content = find_wrapped_member(member.value) if is_wrapper(member) else member
    if content is None:
        return False
    if not isinstance(expected, (dict, list, tuple)):
        return are_graphs_equivalent(content.value, expected)
    items = list_wrapped_items(content)
    expected_items = {format_key(item.key): item.value for item in list_members(expected)}
    return (
        isinstance(content.value, (dict, list, tuple))
        and items.keys() == expected_items.keys()
        and all(has_expected_value(items[key], value) for key, value in expected_items.items())
    )
