"""The change record of `set`, from which a save verifies that each value is in its output."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptsurgeon.contents.changes import Change
from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.segments import iter_prefixes


class AnchoredValue(NamedTuple):
    """A value that was set at or below an entry or a pickled model."""

    # The `ValueEntry`, or the model's node. It is looked up by identity, so later edits may rename or drop it.
    anchor: Any
    path: str  # relative to `anchor`; empty if the `ValueEntry` itself was set
    value: Any


@dataclass(eq=False, repr=False)
class ValuesAssigned(Change):
    """All assignments up to this edit that have not been overridden. Only the last such record is used."""

    entries: Sequence[AnchoredValue] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # file name -> path in it -> value


def get_assignment_record(index: Index) -> ValuesAssigned:
    return next((change for change in reversed(index.changes) if isinstance(change, ValuesAssigned)), ValuesAssigned())


def locate_assignments(index: Index) -> dict[str, Any]:
    """Return the assigned values by their current names, except those that a later edit removed or replaced."""
    assignments = get_assignment_record(index).entries
    if not assignments:
        return {}
    prefixes_by_anchor = defaultdict(list)
    for name, entry in index.entries.items():
        prefixes_by_anchor[id(entry)].append(f"{name}.")
    for prefix, node in find_container_nodes(index).items():
        prefixes_by_anchor[id(node)].append(prefix)
    return {
        prefix + path if path else prefix[:-1]: value
        for anchor, path, value in assignments
        for prefix in prefixes_by_anchor[id(anchor)]
    }


def anchor_assignment(index: Index, name: str, value: Any) -> AnchoredValue:
    """Express the assignment of `value` to `name` relative to the innermost entry or container of `name`."""
    containers = index.layout.containers if index.layout else {}
    for prefix in iter_prefixes(f"{name}."):
        entry = index.entries.get(prefix[:-1])
        if isinstance(entry, ValueEntry):
            return AnchoredValue(entry, name[len(prefix) :], value)
        if prefix in containers and len(prefix) <= len(name):
            return AnchoredValue(containers[prefix].node, name[len(prefix) :], value)
    raise KeyError(name)


def find_container_nodes(index: Index) -> dict[str, Any]:
    """Return the nodes of the containers that still have entries, by prefix."""
    containers = index.layout.containers if index.layout else {}
    return {
        prefix: container.node
        for prefix, container in containers.items()
        if container.node is not None and (not prefix or prefix[:-1] in index.names.paths)
    }


def merge_assignments(earlier: Mapping[str, Any], names: Collection[str], value: Any) -> dict[str, Any]:
    """Return `earlier` with `value` assigned to each of `names`, and without their ancestors and descendants."""
    assigned_prefixes = {f"{name}." for name in names}
    ancestors = {prefix for name in names for prefix in iter_prefixes(name)}
    retained = {
        name: earlier_value
        for name, earlier_value in earlier.items()
        if f"{name}." not in ancestors and assigned_prefixes.isdisjoint(iter_prefixes(name))
    }
    return retained | dict.fromkeys(names, value)
